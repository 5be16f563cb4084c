"""The search for a number of clusters that `DensityCanopy(radius="auto")` and `KMeans("canopy")` use."""
