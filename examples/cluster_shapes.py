"""Plots four clustering methods on noisy rings, moons, and blobs of mixed density. Requires matplotlib.

python examples/cluster_shapes.py [output.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import DBSCAN, MiniBatchKMeans
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.preprocessing import scale

from fastml.cluster import MSTClustering

# Each is (X, n_clusters).
DATASETS = [
    (make_circles(1500, factor=0.45, noise=0.08, random_state=0)[0], 2),
    (make_moons(1500, noise=0.1, random_state=0)[0], 2),
    (make_blobs(1500, cluster_std=[1, 2.5, 0.5], random_state=170)[0], 3),
]
METHODS = {
    "Mini-batch k-means": lambda n_clusters: MiniBatchKMeans(n_clusters, random_state=0),
    "DBSCAN, eps = 0.15": lambda n_clusters: DBSCAN(0.15),
    "Single linkage": lambda n_clusters: MSTClustering(n_clusters, balance_power=0, size_power=0),
    "MSTClustering": MSTClustering,
}

figure, axes_grid = plt.subplots(3, 4, figsize=(11, 8), layout="constrained")
for axes_row, (X, n_clusters) in zip(axes_grid, DATASETS, strict=True):
    for axes, (name, make_model) in zip(axes_row, METHODS.items(), strict=True):
        labels = make_model(n_clusters).fit_predict(scale(X))
        axes.scatter(*X.T, s=4, c=np.where(labels < 0, "black", [f"C{label % 10}" for label in labels]))
        axes.set(title=name, xticks=[], yticks=[])

if len(sys.argv) > 1:
    figure.savefig(sys.argv[1], dpi=75)
else:
    plt.show()
