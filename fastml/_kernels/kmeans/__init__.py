"""Kernels of k-means and Canopy clustering."""
