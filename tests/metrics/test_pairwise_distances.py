import numpy as np
import pytest
import scipy.sparse
import sklearn.metrics
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix

from fastml.metrics import pairwise_distances
from tests import data_generators, reference


def assert_within_tolerance(actual, expected):
    """Assert the documented accuracy for the dtype of `actual`, and that distances of 0 are exact."""
    float_info = np.finfo(actual.dtype)
    with np.errstate(over="ignore"):
        expected = np.where(expected > float_info.max, np.inf, expected)
    relative_tolerance = 1e-4 if actual.dtype == np.float32 else 1e-9
    assert_allclose(actual, expected, rtol=relative_tolerance, atol=float_info.smallest_subnormal)
    assert not actual[expected == 0].any()


@pytest.mark.parametrize("metric", data_generators.METRICS[:-1])
@pytest.mark.parametrize("make_data", data_generators.DATA_GENERATORS)
def test_distances_match_reference(make_data, metric, instruction_set):
    seed = [data_generators.DATA_GENERATORS.index(make_data), data_generators.METRICS.index(metric)]
    rng = np.random.default_rng(seed)
    n_features = rng.choice([1, 5, 24, 33, 130])
    n_queries = rng.choice([1, 9, 37])
    metric_params = {"p": 3} if metric == "minkowski" else {}
    X, queries = data_generators.make_rows_and_queries(rng, make_data, 150, n_queries, n_features)
    actual = pairwise_distances(queries, X, metric, **metric_params)
    assert_within_tolerance(actual, reference.compute_distances(queries, X, metric, **metric_params))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_features", [24, 100, 5000])
def test_distances_meet_tolerance_at_every_degree_of_cancellation(metric, dtype, n_features, instruction_set):
    """Equal terms make rounding errors accumulate.

    Each query has one near-duplicate row, which is too few to trigger the fallback from the dot-product tile.
    """
    rng = np.random.default_rng(n_features)
    X = rng.choice([-1, 1], (120, n_features)) * rng.uniform(1, 2, (120, 1))
    perturbations = np.geomspace(1e-7, 2, 60)[:, None] * (np.arange(n_features) % 2)
    queries = (X[:60] * (1 + perturbations)).astype(dtype)
    X = X.astype(dtype)
    actual = pairwise_distances(queries, X, metric)
    assert actual.dtype == dtype
    assert_within_tolerance(actual, reference.compute_distances(queries, X, metric))


@pytest.mark.parametrize(
    "make_data",
    [data_generators.make_gaussian, data_generators.make_distant_clusters, data_generators.make_scaled_float32],
)
@pytest.mark.parametrize("n_features", [3, 40, 100])
def test_distance_matrix_of_single_input_is_symmetric(make_data, n_features):
    X = make_data(np.random.default_rng(0), 1100, n_features).astype(np.float32)
    actual = pairwise_distances(X)
    assert_array_equal(actual, actual.T)
    assert_within_tolerance(actual[::50], reference.compute_distances(X[::50], X))


def test_uncompiled_metric_matches_scikit_learn():
    X = np.random.default_rng(0).random((20, 4))
    expected = sklearn.metrics.pairwise_distances(X, None, "canberra")
    assert_array_equal(pairwise_distances(X, metric="canberra"), expected)


def test_sparse_input_matches_dense_input():
    X = np.random.default_rng(0).random((20, 4))
    assert_allclose(pairwise_distances(scipy.sparse.csr_array(X), X), pairwise_distances(X), atol=1e-7)


@pytest.mark.parametrize(
    ("Y", "message"), [([[1, 2, 3]], "Y must have 2 features, as X does; got 3"), ([[1, np.nan]], "Y contains NaN")]
)
def test_pairwise_distances_rejects_invalid_second_input(Y, message):
    with pytest.raises(ValueError, match=message):
        pairwise_distances([[0, 0]], Y)


@pytest.mark.parametrize("container", [np.array, csr_matrix])
@pytest.mark.parametrize(("keywords", "expected"), [({"ensure_all_finite": True}, 5), ({"squared": True}, 25)])
def test_distances_stay_exact_with_scikit_learn_keywords(container, keywords, expected):
    assert pairwise_distances(container([[1e9, 0], [1e9 + 3, 4]]), **keywords)[0, 1] == expected
