"""Exact search on low-dimensional data, which suits a k-d tree. All times include building the tree."""

from functools import partial

import numpy as np
import pytest
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree

from benchmarks.searches import K, make_neighbor_check, search_with_fastml, search_with_numpy


def make_tree_baselines(X, Q):
    """Return the k-d tree searches by name. If `Q` is `X`, each excludes the first neighbor, the query itself."""
    n_skipped = 1 if Q is X else 0
    k = K + n_skipped
    X_float32 = X.astype(np.float32)
    Q_float32 = Q.astype(np.float32)
    return {
        "pykdtree": lambda: KDTree(X_float32).query(Q_float32, k)[1][:, n_skipped:],
        "cKDTree": lambda: cKDTree(X, balanced_tree=False).query(Q, k, workers=-1)[1][:, n_skipped:],
    }


def sample_points(distribution, shape):
    """Return float64 values that are exact in float32, so that every library receives the same points."""
    rng = np.random.default_rng(0)
    return (rng.random if distribution == "uniform" else rng.standard_normal)(shape, np.float32).astype(np.float64)


def test_search_three_features(compare_runtimes):
    Q, X = np.split(sample_points("uniform", (1_200_000, 3)), [200_000])
    compare_runtimes(
        "200,000 queries, uniform 1M x 3",
        partial(search_with_fastml, X, Q),
        make_tree_baselines(X, Q),
        unranked={"numpy": (partial(search_with_numpy, X, Q[:200]), 0.001)},
        check=make_neighbor_check(X, Q),
        target=2,
    )


@pytest.mark.parametrize("distribution", ["uniform", "Gaussian"])
def test_neighbor_graph(compare_runtimes, distribution):
    X = sample_points(distribution, (200_000, 8))
    compare_runtimes(
        f"Neighbor graph, {distribution} 200,000 x 8",
        partial(search_with_fastml, X, None),
        make_tree_baselines(X, X),
        unranked={"numpy": (partial(search_with_numpy, X, X[:1000]), 0.005)},
        check=make_neighbor_check(X, X, query_is_train=True),
        target=2,
    )
