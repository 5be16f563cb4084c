"""The mean silhouette of labeled images."""

from functools import partial

import numpy as np
import pytest
import sklearn.metrics

from fastml.metrics import silhouette_score
from tests.real_data import load_fashion_mnist


def compute_silhouette_with_numpy(X, labels, n_rows):
    """Return the mean silhouette of the first `n_rows` rows of `X`."""
    squared_norms = (X * X).sum(axis=1)
    membership = (labels[:, None] == np.arange(10)).astype(X.dtype)
    distances = np.sqrt(np.maximum(squared_norms[:n_rows, None] - 2 * X[:n_rows] @ X.T + squared_norms, 0))
    mean_distances = distances @ membership / (membership.sum(axis=0) - membership[:n_rows])
    is_member = membership[:n_rows] == 1
    intra_cluster = mean_distances[is_member]
    inter_cluster = np.where(is_member, np.inf, mean_distances).min(axis=1)
    return np.mean((inter_cluster - intra_cluster) / np.maximum(intra_cluster, inter_cluster))


def test_silhouette(compare_runtimes):
    X, labels = (values[:20_000] for values in load_fashion_mnist("train"))
    X = X.astype(np.float32)
    scores = {}

    def check_score(score, library):
        scores[library] = score
        assert score == pytest.approx(scores["fastml"], abs=1e-6)

    compare_runtimes(
        "Silhouette, 20,000 x 784 float32",
        partial(silhouette_score, X, labels),
        {"scikit-learn": partial(sklearn.metrics.silhouette_score, X, labels)},
        unranked={"numpy": (partial(compute_silhouette_with_numpy, X, labels, 2000), 0.1)},
        check=check_score,
        target=3,
        rounds=1,
    )
