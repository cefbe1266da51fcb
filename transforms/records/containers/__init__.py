"""The file formats that hold a dataset's records."""
