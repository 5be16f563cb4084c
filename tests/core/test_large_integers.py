"""Integers beyond 2^53 give exact distances, or an error that names the column."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from fastml.cluster import Canopy, KMeans
from fastml.metrics import pairwise_distances, silhouette_samples
from fastml.neighbors import ClusterIndex, NearestNeighbors

TIMESTAMP = 1_700_000_000_000_000_001
OFFSETS = [np.int64(TIMESTAMP), np.int64(-(2**63)), np.int64(2**63 - 2000), np.uint64(2**64 - 2000)]
INEXACT_MESSAGE = "must hold integers that float64 represents exactly"


def make_small_and_large(offset):
    """Return the same integer rows without and with `offset` in two of their three columns."""
    small = np.random.default_rng(0).integers(1000, size=(300, 3)).astype(offset.dtype)
    return small, small + np.array([offset, 0, offset], offset.dtype)


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "hamming"])
@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_neighbors_are_independent_of_a_large_offset(offset, metric, algorithm):
    small, large = make_small_and_large(offset)
    expected = NearestNeighbors(radius=90, metric=metric, algorithm=algorithm).fit(small[20:])
    actual = pickle.loads(pickle.dumps(NearestNeighbors(**expected.get_params()).fit(large[20:])))
    assert_array_equal(actual.kneighbors(large[:20]), expected.kneighbors(small[:20]))
    assert_array_equal(actual.kneighbors(), expected.kneighbors())
    assert_array_equal(
        actual.radius_neighbors_graph(large[:20], mode="distance").toarray(),
        expected.radius_neighbors_graph(small[:20], mode="distance").toarray(),
    )


@pytest.mark.parametrize("offset", OFFSETS)
def test_distance_matrix_and_silhouettes_are_independent_of_a_large_offset(offset):
    small, large = make_small_and_large(offset)
    assert_allclose(pairwise_distances(large), pairwise_distances(small), rtol=1e-9)
    assert_allclose(pairwise_distances(large[:9], large), pairwise_distances(small[:9], small), rtol=1e-9)
    labels = np.arange(len(small)) % 3
    assert_allclose(silhouette_samples(large, labels), silhouette_samples(small, labels), atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [KMeans(2), Canopy(), NearestNeighbors(metric="cosine"), NearestNeighbors(algorithm=ClusterIndex(n_probe=1))],
    ids=repr,
)
def test_estimator_that_cannot_shift_rejects_inexact_integers(model):
    with pytest.raises(ValueError, match=f"Column 0 of X {INEXACT_MESSAGE}"):
        model.fit(make_small_and_large(OFFSETS[0])[1])


@pytest.mark.parametrize(
    "X",
    [
        np.array([[0, 1], [0, TIMESTAMP]]),
        csr_array(np.array([[0, 1], [0, TIMESTAMP]])),
        [[0.5, TIMESTAMP], [0.5, TIMESTAMP + 1]],
        [[0, 2**70], [0, 2**70 + 1]],
        pd.DataFrame({"x": [0.5, 1], "time": [TIMESTAMP, TIMESTAMP + 1]}),
        pl.DataFrame({"x": [0.5, 1.0], "time": [TIMESTAMP, TIMESTAMP + 1]}),
    ],
    ids=["range", "sparse", "list", "huge", "pandas", "polars"],
)
def test_rounding_that_no_shift_avoids_is_rejected(X):
    for function in NearestNeighbors().fit, pairwise_distances:
        with pytest.raises(ValueError, match=f"Column (1|'time') of X {INEXACT_MESSAGE}"):
            function(X)


def test_cosine_silhouettes_do_not_shift_large_integers():
    X = (np.random.default_rng(0).integers(1000, size=(50, 3)) + 1000) << 50
    labels = np.arange(len(X)) % 2
    expected = silhouette_samples(X.astype(np.float64), labels, metric="cosine")
    assert_allclose(silhouette_samples(X, labels, metric="cosine"), expected)


def test_inexact_query_is_rejected():
    with pytest.raises(ValueError, match=INEXACT_MESSAGE):
        NearestNeighbors(n_neighbors=1).fit([[0], [1]]).kneighbors([[TIMESTAMP]])


def test_large_values_that_are_exact_are_accepted():
    X = pd.DataFrame({"x": [1e30, 1e30], "time": [2**60, 2**60 + 1024]})
    assert pairwise_distances(X)[0, 1] == 1024
