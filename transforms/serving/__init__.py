"""Applying a version's stored recipe to new rows, without Beam."""
