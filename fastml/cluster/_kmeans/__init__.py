"""k-means: initialization, Lloyd's algorithm, and the dense and dot-product datasets on which they run."""
