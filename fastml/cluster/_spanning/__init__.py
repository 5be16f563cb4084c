"""The public minimum spanning tree, and clustering and image segmentation by cutting it."""
