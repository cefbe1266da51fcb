"""Numba kernels and array helpers that several stages share."""
