"""The number of clusters from DensityCanopy(radius="auto") and KMeans("canopy")."""

import numpy as np
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline

from fastml._kernels.kmeans.density_peaks import select_density_peaks
from fastml.cluster import DensityCanopy, KMeans
from tests.real_data import get_shared_path

CONVEX_SUITE_NAMES = [
    *(f"sipu.{name}" for name in ["s1", "s2", "s3", "s4", "a1", "a2", "a3", "r15", "d31", "unbalance"]),
    *(f"fcps.{name}" for name in ["hepta", "tetra", "twodiamonds"]),
]


def make_three_blobs(n_rows=300):
    return make_blobs(n_rows, centers=[[0, 0], [10, 0], [0, 10]], random_state=0)


def count_clusters(X, sample_weight=None):
    return DensityCanopy().fit(X, sample_weight=sample_weight).n_clusters_


@pytest.mark.parametrize("radius", [0.02, 0.1, 0.6])
def test_density_peaks_match_exhaustive_selection(radius):
    rng = np.random.default_rng(0)
    X = rng.random((203, 2))
    weights = rng.integers(1, 4, len(X)).astype(np.float32)
    distances = cdist(X, X).astype(np.float32)
    is_neighbor = distances <= np.float32(radius)
    is_remaining = np.ones(len(X), bool)
    expected = []
    while (is_candidate := is_remaining & ((is_neighbor & is_remaining).sum(axis=1) > 1)).any():
        densities = is_candidate * ((is_neighbor & is_remaining) @ weights)
        expected.append((densities.argmax(), densities.max()))
        is_remaining &= ~is_neighbor[densities.argmax()]
    assert list(zip(*select_density_peaks(distances, weights, radius), strict=True)) == expected


@pytest.mark.parametrize("name", CONVEX_SUITE_NAMES)
def test_count_is_correct_on_convex_suite(name):
    suite = np.load(get_shared_path("clustering/clustering_suite.npz"))
    assert KMeans("canopy").fit(suite[f"{name}.X"]).n_clusters_ == suite[f"{name}.labels"][0].max()


@pytest.mark.parametrize(("n_rows", "n_blobs", "max_samples"), [(300, 10, 5000), (1500, 150, 5000), (1800, 150, 300)])
def test_separated_blobs_are_found_even_with_few_sampled_rows_each(n_rows, n_blobs, max_samples):
    centers = 100 * np.random.default_rng(0).normal(size=(n_blobs, 10))
    X, y = make_blobs(n_rows, centers=centers, random_state=0)
    assert adjusted_rand_score(y, DensityCanopy(max_samples).fit(X).labels_) == 1


@pytest.mark.parametrize("distribution", ["normal", "uniform", "lognormal", "laplace"])
@pytest.mark.parametrize("shape", [(500, 1), (500, 2), (200, 20), (30, 3000)])
def test_unimodal_data_is_one_cluster(distribution, shape):
    model = DensityCanopy().fit(getattr(np.random.default_rng(0), distribution)(size=shape))
    assert model.n_clusters_ == 1
    assert model.radius_ == np.inf


@pytest.mark.parametrize("sizes", [[900, 50, 50], [20_000, 20, 20]])
def test_small_distant_clusters_are_found(sizes):
    X, y = make_blobs(sizes, centers=100 * np.eye(3), random_state=0)
    assert adjusted_rand_score(y, DensityCanopy(500).fit(X).labels_) == 1


def test_nested_clusters_are_found():
    X, _ = make_three_blobs()
    assert count_clusters(np.vstack([X, X + 1e4])) == 6


@pytest.mark.parametrize(
    ("X", "expected_count"),
    [
        ([[3, 4]], 1),
        (np.ones((90, 3)), 1),
        (np.eye(70), 1),
        ([[0], [1], [10], [11]], 2),
        (np.repeat([[0], [1], [2]], 20, axis=0), 3),
        (make_blobs(600, centers=30, cluster_std=0, random_state=0)[0], 30),
        (np.random.default_rng(0).normal(0, 3, (2000, 1)).round(), 1),
        (make_three_blobs(3000)[0].round(), 3),
        (make_three_blobs()[0].repeat(10, axis=0), 3),
        (np.vstack([make_three_blobs()[0] + 50, np.zeros((300, 2))]), 4),
    ],
)
def test_count_is_correct_for_small_repeated_and_rounded_data(X, expected_count):
    assert count_clusters(X) == KMeans("canopy").fit(X).n_clusters_ == expected_count


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e-200), (0, 1e160)])
def test_labels_are_invariant_to_offset_and_scale(offset, scale):
    X, y = make_three_blobs()
    assert adjusted_rand_score(y, KMeans("canopy").fit(X * scale + offset).labels_) == 1


@pytest.mark.parametrize("outlier_value", [-999, 1e100])
def test_outlier_does_not_change_the_other_clusters(outlier_value):
    X, y = make_three_blobs()
    X = np.vstack([X, [outlier_value, 0]])
    density_canopy = DensityCanopy().fit(X)
    assert density_canopy.n_clusters_ == 3
    assert len(y) in density_canopy.outliers_
    assert adjusted_rand_score(np.append(y, 3), KMeans("canopy").fit(X).labels_) == 1


def test_kmeans_adds_no_centers_for_ordinary_rows_in_many_dimensions():
    X, y = make_blobs(30, 2000, centers=3, cluster_std=12, random_state=0)
    assert adjusted_rand_score(y, KMeans("canopy").fit(X).labels_) == 1


@pytest.mark.parametrize("model", [DensityCanopy(), DensityCanopy(radius="mean"), KMeans("canopy")], ids=repr)
def test_rows_of_zero_weight_are_ignored_when_routed(model):
    X, y = make_three_blobs()
    expected = sklearn.clone(model).fit(X[y != 2]).cluster_centers_
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(sklearn.clone(model)).fit(X, sample_weight=y != 2)
    assert_array_equal(pipeline[0].cluster_centers_, expected)


@pytest.mark.parametrize("weight_scale", [1e-200, 1, 1e200])
def test_weights_define_the_density(weight_scale):
    X = np.arange(256.0)[:, None]
    weights = np.exp(-np.square((X - [60, 190]) / 20)).sum(axis=1)
    assert count_clusters(X) == 1
    assert count_clusters(X, weight_scale * weights) == 2


def test_canopies_partition_the_rows_and_contain_their_medoids():
    X = make_three_blobs()[0].repeat(2, axis=0)
    model = DensityCanopy().fit(X)
    assert_array_equal(np.sort(np.append(model.canopies_.indices, model.outliers_)), np.arange(len(X)))
    for canopy, center in zip(model.canopies_.toarray(), model.cluster_centers_, strict=True):
        rows = X[canopy]
        assert_array_equal(center, rows[cdist(rows, rows).sum(axis=1).argmin()])


def test_result_is_independent_of_thread_count():
    X, _ = make_blobs(700, 20, centers=6, random_state=0)
    expected = DensityCanopy(300, n_jobs=1).fit(X).center_indices_
    assert_array_equal(DensityCanopy(300, n_jobs=2).fit(X).center_indices_, expected)


def test_kmeans_rejects_sparse_rows_for_canopy():
    with pytest.raises(TypeError, match="X must be dense"):
        KMeans("canopy").fit(scipy.sparse.eye(3))
