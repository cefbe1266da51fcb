"""The versions in a dataset's folder: finding, comparing, rolling back and pruning them."""
