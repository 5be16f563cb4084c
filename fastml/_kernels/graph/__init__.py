"""Kernels of minimum spanning trees."""
