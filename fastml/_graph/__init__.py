"""Minimum spanning trees by Boruvka's algorithm."""
