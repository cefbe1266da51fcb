"""Fetch and decode the files of the `load` step: images, audio and NumPy arrays."""
