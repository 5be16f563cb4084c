"""Searches with fallback metrics, which scikit-learn computes, and with precomputed distances."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix
from scipy.spatial.distance import cdist

from fastml.neighbors import NearestNeighbors
from tests import reference

X, Q = np.split(np.random.default_rng(0).random((330, 5)), [300])


@pytest.mark.parametrize(
    ("metric", "params"),
    [
        ("canberra", {}),
        ("correlation", {}),
        ("mahalanobis", {"VI": np.diag([1.0, 2, 3, 4, 5])}),
        ("minkowski", {"w": np.arange(5.0)}),
        (lambda a, b: abs(a[0] - b[0]), {}),
    ],
)
def test_fallback_metrics_match_scipy(metric, params):
    model = NearestNeighbors(metric=metric, metric_params=params).fit(X)
    distance_matrix = cdist(Q, X, metric, **params)
    assert_allclose(model.kneighbors(Q), reference.select_nearest(distance_matrix, 5))
    radius = np.median(distance_matrix)
    assert_array_equal(model.radius_neighbors_graph(Q, radius).toarray(), radius >= distance_matrix)


@pytest.mark.parametrize("fit_sparse", [False, True])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_mixed_sparse_and_dense_inputs_match_reference(metric, fit_sparse):
    model = NearestNeighbors(metric=metric).fit(scipy.sparse.csc_array(X) if fit_sparse else X)
    for queries in (Q, scipy.sparse.coo_matrix(Q)):
        assert_allclose(
            model.kneighbors(queries), reference.select_nearest(reference.compute_distances(Q, X, metric), 5)
        )


def test_precomputed_matrix_matches_reference_and_is_validated():
    distance_matrix = cdist(X, X).round(1)
    model = NearestNeighbors(metric="precomputed").fit(distance_matrix)
    assert_array_equal(model.kneighbors(), reference.select_nearest(distance_matrix, 5, query_is_train=True))
    assert_array_equal(model.kneighbors(distance_matrix[:9]), reference.select_nearest(distance_matrix[:9], 5))
    with pytest.raises(ValueError, match="Negative"):
        model.kneighbors(-distance_matrix)
    with pytest.raises(ValueError, match="square"):
        model.fit(distance_matrix[:9])


def test_precomputed_graph_matches_exact_search_and_limits_k():
    exact_model = NearestNeighbors().fit(X)
    model = NearestNeighbors(metric="precomputed").fit(exact_model.kneighbors_graph(X, 8, "distance"))
    assert_array_equal(model.kneighbors(), exact_model.kneighbors())
    with pytest.raises(ValueError, match="only 7 neighbors"):
        model.kneighbors(None, 8)


@pytest.mark.parametrize(("container", "metric"), [(csr_matrix, "euclidean"), (np.array, "nan_euclidean")])
def test_fallback_euclidean_distances_avoid_cancellation(container, metric):
    model = NearestNeighbors(n_neighbors=3, metric=metric).fit(container(1.7e9 + np.array([[3.0], [1], [2]])))
    assert_array_equal(model.kneighbors([[1.7e9]]), ([[1, 2, 3]], [[1, 2, 0]]))


def test_recomputed_nan_euclidean_distance_is_scaled_for_missing_features():
    model = NearestNeighbors(n_neighbors=1, metric="nan_euclidean").fit([[1e9 + 3, np.nan, np.nan, 0]])
    assert model.kneighbors([[1e9, 5, 5, np.nan]])[0] == 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("metric", "params"), [("mahalanobis", {"V": np.eye(2)}), ("braycurtis", None), ("sokalmichener", None)]
)
def test_zero_query_has_zero_distance_to_zero_row(metric, params):
    model = NearestNeighbors(n_neighbors=1, metric=metric, metric_params=params).fit([[1.0, 1], [0, 0], [1, 0]])
    assert_array_equal(model.kneighbors([[0.0, 0]]), ([[0]], [[1]]))
