"""This package reads JSON lines and JSON arrays."""
