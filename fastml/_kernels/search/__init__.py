"""Kernels of exact search: scans, spatial trees, reducers and distance matrices."""
