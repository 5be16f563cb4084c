"""Kernels that all others build on: metrics, points, encodings, buffers and the SIMD dispatch."""
