"""Batched exact search on high-dimensional data. All times include `fit`."""

from functools import partial

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from benchmarks import data
from benchmarks.searches import (
    BRUTE_FORCE_BASELINES,
    make_neighbor_check,
    search_with_faiss,
    search_with_fastml,
    search_with_numpy,
    search_with_scikit_learn,
)


def compare_with_float32_baselines(compare_runtimes, job, X, Q, target, metric="euclidean"):
    """Compare fastml on `X` and `Q` with the baselines on float32 copies, whose conversion is not timed.

    For cosine, the copies are normalized, so that the baselines' fastest search, the Euclidean, gives the same order.
    """
    X_float32, Q_float32 = (normalize(rows) if metric == "cosine" else rows.astype(np.float32) for rows in (X, Q))
    compare_runtimes(
        job,
        partial(search_with_fastml, X, Q, metric),
        {name: partial(search, X_float32, Q_float32) for name, search in BRUTE_FORCE_BASELINES.items()},
        unranked={"numpy": (partial(search_with_numpy, X_float32, Q_float32[:2000]), 2000 / len(Q))},
        check=make_neighbor_check(X, Q, metric),
        target=target,
    )


@pytest.mark.parametrize("dtype", ["uint8", "standardized"])
@pytest.mark.parametrize("dataset", ["Fashion-MNIST", "MNIST"])
def test_search_images(compare_runtimes, dataset, dtype):
    compare_with_float32_baselines(
        compare_runtimes, f"10,000 queries, {dataset}, {dtype}", *data.load_images(dataset, dtype), target=4
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("n_features", [32, 128])
def test_search_gaussian(compare_runtimes, n_features, metric):
    X = data.make_gaussian(200_000, n_features)
    Q = data.make_gaussian(10_000, n_features, seed=1)
    compare_with_float32_baselines(
        compare_runtimes, f"10,000 queries, Gaussian 200,000 x {n_features}, {metric}", X, Q, 3, metric
    )


def test_search_with_mixed_feature_scales(compare_runtimes):
    Q, X = np.split(np.random.default_rng(0).permutation(data.load_protein_homology()), [10_000])
    compare_runtimes(
        "10,000 queries, protein_homology, float64",
        partial(search_with_fastml, X, Q),
        {"scikit-learn": partial(search_with_scikit_learn, X, Q)},
        unranked={"numpy": (partial(search_with_numpy, X, Q[:2000]), 0.2)},
        check=make_neighbor_check(X, Q),
        target=2,
    )


def test_search_manhattan(compare_runtimes):
    X, Q = data.load_images("Fashion-MNIST")
    Q = Q[:1000]
    X_float32 = X.astype(np.float32)
    Q_float32 = Q.astype(np.float32)
    compare_runtimes(
        "1,000 queries, Fashion-MNIST, manhattan",
        partial(search_with_fastml, X, Q, "manhattan"),
        {
            "faiss": partial(search_with_faiss, X_float32, Q_float32, "manhattan"),
            "scikit-learn": partial(search_with_scikit_learn, X_float32, Q_float32, "manhattan"),
        },
        unranked={"numpy": (partial(search_with_numpy, X_float32, Q_float32[:10], "manhattan"), 0.01)},
        check=make_neighbor_check(X, Q, "manhattan"),
        target=3,
    )
