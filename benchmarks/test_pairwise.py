"""The full distance matrix."""

import numpy as np
import sklearn.metrics
import torch
from scipy.spatial.distance import cdist

from benchmarks import data
from fastml.metrics import pairwise_distances


def test_pairwise_distances(compare_runtimes):
    X, Q = data.load_images("Fashion-MNIST", "standardized")
    X = X[:20_000]
    Q = Q[:2000]
    expected = cdist(Q[::100], X)

    def compute_distances_with_numpy():
        squared_distances = (Q * Q).sum(axis=1)[:, None] - 2 * Q @ X.T + (X * X).sum(axis=1)
        return np.sqrt(np.maximum(squared_distances, 0, out=squared_distances), out=squared_distances)

    def check_distances(distances, library):
        np.testing.assert_allclose(distances[::100], expected, rtol=1e-4 if library == "fastml" else 0.01)

    compare_runtimes(
        "pairwise_distances, 2,000 x 20,000 x 784 float32",
        lambda: pairwise_distances(Q, X),
        {
            "scikit-learn": lambda: sklearn.metrics.pairwise_distances(Q, X),
            "torch": lambda: torch.cdist(torch.from_numpy(Q), torch.from_numpy(X)).numpy(),
        },
        unranked={"numpy": (compute_distances_with_numpy, 1)},
        check=check_distances,
        target=2,
        rounds=5,
    )
