"""Tests of the minimum cluster size and the automatic number of clusters of MSTClustering."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs, make_circles
from sklearn.metrics import adjusted_rand_score

from fastml.cluster import MSTClustering

OUTLIERS = [[-999, 0], [-1000, 1], [0, 1e6]]


def make_blob_grid(n_blobs, blob_size, spacing=30.0):
    """Return (rows, labels) of unit blobs on a square grid."""
    centers = spacing * np.column_stack(np.divmod(np.arange(n_blobs), round(n_blobs**0.5)))
    return make_blobs(n_blobs * blob_size, centers=centers, random_state=0)


@pytest.mark.parametrize("n_clusters", [3, "auto"])
@pytest.mark.parametrize("weight", [None, 1, 1 / 603, 1e-200])
def test_outliers_join_the_nearest_cluster(n_clusters, weight):
    X, expected = make_blob_grid(3, 200, spacing=10.0)
    labels = MSTClustering(n_clusters).fit_predict(np.r_[X, OUTLIERS], sample_weight=weight)
    assert adjusted_rand_score(labels[:600], expected) == 1


def test_min_cluster_size_of_one_separates_an_outlier():
    X, _ = make_blob_grid(3, 200, spacing=10.0)
    labels = MSTClustering(3, min_cluster_size=1).fit_predict(np.r_[X, OUTLIERS[:1]])
    assert np.bincount(labels).tolist() == [400, 200, 1]


def test_outlier_among_duplicates_is_a_cluster_only_on_request():
    X = np.r_[np.eye(2).repeat(100, axis=0), OUTLIERS[:1]]
    assert MSTClustering().fit(X).n_clusters_ == 2
    assert np.bincount(MSTClustering(3).fit_predict(X)).tolist() == [100, 100, 1]


@pytest.mark.parametrize(("n_blobs", "blob_size"), [(2, 1), (3, 1), (3, 2), (3, 4), (9, 3), (100, 2), (100, 4)])
def test_default_finds_requested_number_of_tiny_clusters(n_blobs, blob_size):
    X, expected = make_blob_grid(n_blobs, blob_size, spacing=100.0)
    assert adjusted_rand_score(MSTClustering(n_blobs).fit_predict(X), expected) == 1


def test_cuts_are_nested_up_to_one_cluster_per_row():
    X = np.random.default_rng(0).standard_t(2, (80, 2))
    model = MSTClustering().fit(X)
    all_cut_edges = MSTClustering(80).fit(X).cut_edges_
    for n_clusters in 1, 2, 5, 11, 30, 80:
        expected = MSTClustering(n_clusters).fit(X)
        assert_array_equal(expected.cut_edges_, all_cut_edges[: n_clusters - 1])
        assert_array_equal(model.labels_for(n_clusters), expected.labels_)


@pytest.mark.parametrize("powers", [(1.5, 1), (0, 0)])
def test_explicit_min_cluster_size_is_never_lowered(powers):
    X, expected = make_blob_grid(3, 150)
    model = MSTClustering("auto", *powers, min_cluster_size=100).fit(X)
    assert adjusted_rand_score(model.labels_, expected) == 1
    with pytest.raises(ValueError, match=r"n_clusters must be at most 3 with min_cluster_size=100, .*; got 4"):
        model.labels_for(4)
    assert MSTClustering("auto", *powers, min_cluster_size=10**400).fit(X).n_clusters_ == 1


@pytest.mark.parametrize("min_cluster_size", [0, 2.5, "five", None])
def test_invalid_min_cluster_size_is_rejected(min_cluster_size):
    with pytest.raises((TypeError, ValueError), match="min_cluster_size"):
        MSTClustering(min_cluster_size=min_cluster_size).fit(np.eye(3))


@pytest.mark.parametrize("n_clusters", [4, "auto"])
def test_integer_weights_match_repeated_rows(n_clusters):
    X = np.r_[make_blob_grid(4, 40, spacing=5.0)[0], OUTLIERS]
    weights = np.random.default_rng(0).integers(4, size=len(X))
    expected = MSTClustering(n_clusters).fit_predict(X.repeat(weights, axis=0))
    assert_array_equal(MSTClustering(n_clusters).fit_predict(X, sample_weight=weights).repeat(weights), expected)


@pytest.mark.parametrize("powers", [(1.5, 1), (0.5, 1), (0, 0)])
@pytest.mark.parametrize(("n_blobs", "blob_size"), [(3, 4), (120, 20), (150, 6), (1000, 20)])
def test_auto_counts_any_number_of_separated_blobs(powers, n_blobs, blob_size):
    X, _ = make_blob_grid(n_blobs, blob_size)
    assert MSTClustering("auto", *powers).fit(X).n_clusters_ == n_blobs


@pytest.mark.parametrize("powers", [(1.5, 1), (0, 1)])
def test_auto_evaluates_few_cuts_of_noise(powers):
    X = np.random.default_rng(0).normal(size=(20_000, 2))
    assert len(MSTClustering("auto", *powers).fit(X).cut_edges_) <= 240


@pytest.mark.parametrize("distribution", ["normal", "uniform", "lognormal", "exponential", "laplace"])
@pytest.mark.parametrize("shape", [(100, 1), (1000, 1), (100, 2), (1000, 2), (500, 5), (300, 20), (60, 500)])
def test_auto_finds_one_cluster_in_unimodal_samples(distribution, shape):
    draw_samples = getattr(np.random.default_rng(0), distribution)
    cluster_counts = [MSTClustering().fit(draw_samples(size=shape)).n_clusters_ for _ in range(10)]
    assert cluster_counts.count(1) >= 9


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "precomputed"])
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize(("separation", "expected"), [(0, 1), (4.5, 2)])
def test_auto_separates_overlapping_blobs_despite_outlier(metric, scale, separation, expected):
    X, _ = make_blobs(600, centers=[[0, 0, 100], [separation, 0, 100]], cluster_std=[[1, 1, 0]] * 2, random_state=0)
    X = np.r_[X, [[-9999, 9999, 0]]]
    if metric == "precomputed":
        X = cdist(X, X)
    assert MSTClustering(metric=metric).fit(scale * X).n_clusters_ == expected


@pytest.mark.parametrize("n_rows", [300, 2000])
def test_auto_separates_noisy_concentric_rings(n_rows):
    X, _ = make_circles(n_rows, factor=0.4, noise=0.09, random_state=0)
    assert MSTClustering().fit(X).n_clusters_ == 2


@pytest.mark.filterwarnings("error")
def test_auto_accepts_input_whose_rows_are_all_outliers():
    X = [[0], [1], [2.1], [3], [1000]]
    assert MSTClustering(min_cluster_size=2).fit(X).n_clusters_ == 1


@pytest.mark.parametrize(("values", "expected"), [([0, 1, 2.1, 3], 1), ([0, 1, 10, 11], 2), (range(100), 1)])
def test_auto_requires_a_clear_gap_in_evenly_spaced_rows(values, expected):
    assert MSTClustering().fit(np.reshape(values, (-1, 1))).n_clusters_ == expected
