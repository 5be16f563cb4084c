"""Kernels of the inverted-file index."""
