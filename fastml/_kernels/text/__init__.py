"""Kernels that compute the code of a query over a dictionary of rows."""
