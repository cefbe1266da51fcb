"""The kinds of file that hold a dataset's records."""
