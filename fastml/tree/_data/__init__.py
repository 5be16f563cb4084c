"""Conversion of arrays, data frames and datasets to columns of numbers or category codes, in memory or on disk."""
