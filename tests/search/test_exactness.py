"""Every exact search is bit-identical to a float64 brute-force reference."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastml.neighbors import NearestNeighbors
from tests import data_generators, reference

SEEDS = range(int(os.environ.get("FASTML_TEST_SEEDS", "1")))


def make_random_case(seed, generator, metric):
    """Return (rng, X, Q, p) with random shapes and, for the Minkowski metric, a random `p`."""
    rng = np.random.default_rng(
        [seed, data_generators.DATA_GENERATORS.index(generator), data_generators.METRICS.index(metric)]
    )
    n_rows = rng.choice([1, 7, 64, 65, 300, 900, 2500])
    n_queries = rng.choice([1, 3, 6, 13, 29])
    n_features = 2 if metric == "haversine" else rng.choice([1, 2, 3, 5, 8, 9, 16, 17, 33, 70])
    p = rng.choice([0.5, 1.2, 1.5, 3, 7, 40]) if metric == "minkowski" else 2
    if metric == "minkowski":
        n_rows = min(n_rows, 600)  # The reference calls pow once per value.
    X, Q = data_generators.make_rows_and_queries(rng, generator, n_rows, n_queries, n_features)
    if metric == "haversine":
        X = wrap_to_radians(X)
        Q = wrap_to_radians(Q)
    return rng, X, Q, p


def wrap_to_radians(X):
    """Return `X` in its own dtype, with each (latitude, longitude) row reduced to the valid range."""
    return np.fmod(X, [np.pi / 2, 2 * np.pi]).astype(X.dtype)


def assert_knn_matches(model, Q, distance_matrix, k):
    """Assert that `model.kneighbors(Q, k)` matches `distance_matrix`, or raises if a distance overflows."""
    expected_distances, expected_indices = reference.select_nearest(distance_matrix, k, query_is_train=Q is None)
    if np.isinf(expected_distances).any():
        with pytest.raises(ValueError, match="too large for float64"):
            model.kneighbors(Q, k)
        return
    actual_distances, actual_indices = model.kneighbors(Q, k)
    assert_array_equal(actual_indices, expected_indices)
    assert_array_equal(actual_distances, expected_distances)


def assert_radius_matches(model, Q, distance_matrix, radius):
    """Assert that `model.radius_neighbors(Q, radius)` matches `distance_matrix` in every output mode."""
    for sort_results in (False, True):
        distances, indices = model.radius_neighbors(Q, radius, sort_results=sort_results)
        for query, row in enumerate(distance_matrix):
            order = np.argsort(row, kind="stable") if sort_results else np.arange(len(row))
            expected = order[(row[order] <= radius) & ((order != query) | (Q is not None))]
            assert np.array_equal(indices[query], expected)
            assert np.array_equal(distances[query], row[expected])
        if not sort_results:
            indices_only = model.radius_neighbors(Q, radius, return_distance=False)
            assert all(map(np.array_equal, indices_only, indices, strict=True))


@pytest.mark.parametrize("metric", data_generators.METRICS)
@pytest.mark.parametrize("generator", data_generators.DATA_GENERATORS)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_algorithm_matches_reference(seed, generator, metric, instruction_set):
    rng, X, Q, p = make_random_case(seed, generator, metric)
    distance_matrix = reference.compute_distances(Q, X, metric, p)
    for algorithm in ("auto", "brute", "kd_tree", "ball_tree"):
        leaf_size = rng.choice([1, 5, 30, 200])
        model = NearestNeighbors(algorithm=algorithm, metric=metric, p=p, leaf_size=leaf_size).fit(X)
        for k in {1, min(len(X), 10), rng.integers(len(X)) + 1}:
            assert_knn_matches(model, Q, distance_matrix, k)
        # The radius equals one of the distances, which tests that the boundary is inclusive.
        radius = np.sort(distance_matrix, axis=None)[int(distance_matrix.size * rng.random() ** 3)]
        assert_radius_matches(model, Q, distance_matrix, radius)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("generator", data_generators.DATA_GENERATORS)
@pytest.mark.parametrize("seed", SEEDS)
def test_query_without_input_excludes_self(seed, generator, metric):
    rng = np.random.default_rng([seed, data_generators.DATA_GENERATORS.index(generator)])
    X = generator(rng, 400, rng.choice([2, 6, 20]))
    distance_matrix = reference.compute_distances(X, X, metric)
    for algorithm in ("brute", "kd_tree", "ball_tree"):
        model = NearestNeighbors(algorithm=algorithm, metric=metric).fit(X)
        for k in (1, 12, 399):
            assert_knn_matches(model, None, distance_matrix, k)
        assert_radius_matches(model, None, distance_matrix, np.quantile(distance_matrix, 0.05, method="lower"))


@pytest.mark.parametrize(
    "generator",
    [
        data_generators.make_gaussian,
        data_generators.make_distant_clusters,
        data_generators.make_sorted_rows,
        data_generators.make_small_integers,
    ],
)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_results_do_not_depend_on_thread_count_or_batch_size(generator, metric):
    """The input spans many blocks, exceeds false-positive budgets, and makes small batches parallelize over rows."""
    X, Q = data_generators.make_rows_and_queries(np.random.default_rng(0), generator, 70_001, 600, 130)
    model = NearestNeighbors(algorithm="brute", metric=metric, n_jobs=1).fit(X)
    distances, indices = model.kneighbors(Q)
    assert_array_equal(indices[:4], reference.select_nearest(reference.compute_distances(Q[:4], X, metric), 5)[1])
    for batch_size in (1, 2, 7, 23, 600):
        actual_distances, actual_indices = model.set_params(n_jobs=2).kneighbors(Q[:batch_size])
        assert_array_equal(actual_distances, distances[:batch_size])
        assert_array_equal(actual_indices, indices[:batch_size])


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
@pytest.mark.parametrize("generator", data_generators.DATA_GENERATORS)
def test_deep_trees_match_brute_force(generator, algorithm):
    X, Q = data_generators.make_rows_and_queries(np.random.default_rng(1), generator, 60_000, 300, 3)
    expected = NearestNeighbors(algorithm="brute").fit(X).kneighbors(Q)
    assert_array_equal(NearestNeighbors(algorithm=algorithm).fit(X).kneighbors(Q), expected)


@pytest.mark.parametrize("n_features", [65_536, 65_537])
def test_kneighbors_matches_reference_at_int8_dimension_limit(n_features, instruction_set):
    """Full-range values, at the largest `n_features` for which int8 sums cannot overflow and at one more."""
    rng = np.random.default_rng(0)
    X = np.where(rng.random((9, n_features)) < np.linspace(0, 1, 9)[:, None], 255, 0).astype(np.uint8)
    assert_knn_matches(NearestNeighbors(algorithm="brute").fit(X), X, reference.compute_distances(X, X), 3)


@pytest.mark.parametrize("metric", data_generators.METRICS)
@pytest.mark.parametrize("generator", data_generators.DATA_GENERATORS)
@pytest.mark.parametrize("use_exact_scan", [False, True])
def test_filtered_and_exact_scans_match_reference(use_exact_scan, generator, metric, instruction_set, monkeypatch):
    monkeypatch.setattr("fastml._search.brute_force.is_exact_scan_cheaper", lambda *_: use_exact_scan)
    rng, X, Q, p = make_random_case(100, generator, metric)
    X = X[:700]
    Q = np.tile(Q, (4, 1))[:13]
    model = NearestNeighbors(algorithm="brute", metric=metric, p=p).fit(X)
    distance_matrix = reference.compute_distances(Q, X, metric, p)
    for k in {min(len(X), 3), rng.integers(len(X)) + 1}:
        assert_knn_matches(model, Q, distance_matrix, k)
    assert_radius_matches(model, Q, distance_matrix, np.quantile(distance_matrix, 0.3, method="lower"))


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_radius_search_matches_reference_when_most_rows_are_within_radius(algorithm):
    X = np.random.default_rng(0).integers(0, 6, (600, 3))
    assert_radius_matches(NearestNeighbors(algorithm=algorithm).fit(X), None, reference.compute_distances(X, X), 5)
