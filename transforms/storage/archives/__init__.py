"""Members of tar and zip archives as files, under paths such as `corpus.tar.gz!/en/train.txt`."""
