"""Plots Canopy, DensityCanopy, and k-means initialized from DensityCanopy. Requires matplotlib.

python examples/canopies.py [output.png]
"""

import sys

import matplotlib.pyplot as plt
from sklearn.datasets import make_blobs

from fastml.cluster import Canopy, DensityCanopy, KMeans

X, _ = make_blobs(900, centers=[(0, 0), (12, 1), (5, 11)], cluster_std=[1.2, 0.9, 1.3], random_state=0)
canopy = Canopy(t1=8.5, t2=6).fit(X)
density_canopy = DensityCanopy().fit(X)
kmeans = KMeans("canopy").fit(X)

figure, axes_grid = plt.subplots(1, 3, figsize=(12, 4.4), sharex=True, sharey=True, layout="constrained")
for axes, model, colors, title in [
    (axes_grid[0], canopy, canopy.labels_, "Canopy: t1 (solid) and t2 (dotted)"),
    (axes_grid[1], density_canopy, density_canopy.labels_, "Density Canopy: clusters and medoids"),
    (axes_grid[2], kmeans, kmeans.labels_, "k-means from those clusters"),
]:
    axes.scatter(*X.T, c=colors, cmap="tab10", vmin=0, vmax=9, s=7)
    axes.scatter(*model.cluster_centers_.T, c="black", marker="X", s=90, edgecolors="white")
    axes.set(title=title, aspect="equal", xticks=[], yticks=[])
for center in canopy.cluster_centers_:
    axes_grid[0].add_patch(plt.Circle(center, canopy.t1_, fill=False, color="gray"))
    axes_grid[0].add_patch(plt.Circle(center, canopy.t2_, fill=False, color="gray", linestyle=":"))

if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=80)
else:
    plt.show()
