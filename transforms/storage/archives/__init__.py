"""The members of tar and zip archives are read here as files, under paths such as `corpus.tar.gz!/en/train.txt`."""
