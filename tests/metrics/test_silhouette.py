import numpy as np
import pytest
import scipy.sparse
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fastml.metrics import silhouette_samples, silhouette_score


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
@pytest.mark.parametrize(("n_rows", "n_features", "n_clusters"), [(5, 1, 2), (700, 3, 2), (700, 40, 9), (900, 30, 500)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-4)])
def test_silhouette_samples_match_precomputed_reference(metric, n_rows, n_features, n_clusters, dtype, tolerance):
    rng = np.random.default_rng(n_rows)
    labels = rng.integers(n_clusters, size=n_rows)
    X = (rng.standard_normal((n_rows, n_features)) + labels[:, None] % 3).astype(dtype)
    distance_matrix = cdist(X, X, metric) * ~np.eye(n_rows, dtype=bool)
    expected = sklearn.metrics.silhouette_samples(distance_matrix, labels, metric="precomputed")
    actual = silhouette_samples(X, labels, metric=metric)
    assert_allclose(actual, expected, atol=tolerance)
    assert_array_equal(silhouette_samples(X, labels, metric=metric, n_jobs=1), actual)


@pytest.mark.parametrize(
    "X", [1.7e9 + np.array([[0], [1], [5]]), 6e37 * np.float32([[-3], [-2], [2]]) * np.ones(9, "f4")]
)
def test_silhouette_samples_are_accurate_with_large_offset_or_float32_overflow(X):
    assert_allclose(silhouette_samples(X, ["a", "a", "b"]), [0.8, 0.75, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("convert_input", "metric"),
    [
        (np.array, "euclidean"),
        (scipy.sparse.csr_array, "euclidean"),
        (np.array, "canberra"),
        (lambda X: cdist(X, X), "precomputed"),
    ],
)
def test_silhouette_score_with_sample_size_matches_scikit_learn(convert_input, metric):
    X = convert_input(np.random.default_rng(0).random((200, 4)))
    labels = np.arange(200) % 3
    parameters = {"metric": metric, "sample_size": 50, "random_state": 1}
    expected = sklearn.metrics.silhouette_score(X, labels, **parameters)
    assert_allclose(silhouette_score(X, labels, **parameters), expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 0, 0], "distinct values; got 1"),
        ([0, 1, 2], "distinct values; got 3"),
        ([0, 1], "shape"),
        ([0, 0, np.nan], "NaN"),
    ],
)
def test_silhouette_score_rejects_invalid_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        silhouette_score(np.eye(3), labels)
