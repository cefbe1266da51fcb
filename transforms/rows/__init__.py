"""Rows travel between stages as batches, which this package defines."""
