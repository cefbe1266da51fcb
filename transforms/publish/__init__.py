"""The last phase of a build: check the results, write the version's metadata files, and make it current."""
