"""Cells of text and columns of any type to the types that a spec names."""
