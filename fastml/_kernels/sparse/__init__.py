"""Kernels over sparse rows: the inverted index and its searches."""
