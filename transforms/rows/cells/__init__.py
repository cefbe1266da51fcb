"""Conversion of column values to the spec's types."""
