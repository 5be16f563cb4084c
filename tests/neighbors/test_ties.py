"""Rows that tie at the k-th distance share the remaining votes, so the row order does not matter."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from fastml.neighbors import (
    ClusterIndex,
    KNeighborsClassifier,
    KNeighborsClassifierCV,
    KNeighborsRegressor,
    KNeighborsTransformer,
    _ties,
)
from tests import reference


def weight_by_rank(distances):
    return np.ones_like(distances) / np.arange(1, distances.shape[-1] + 1)


def weight_by_inverse_distance(distances):
    return (distances == 0).astype(float) if distances[0] == 0 else 1 / distances


WEIGHTINGS = [("uniform", np.ones_like), ("distance", weight_by_inverse_distance), (weight_by_rank, weight_by_rank)]
# The first shape merges duplicates. The third merges them too, and has over 16 tied points, as does the last.
SHAPES = [(600, 3), (300, 9), (800, 6), (200, 40)]
SEARCHES = {
    "auto": {},
    "brute": {"algorithm": "brute"},
    "kd_tree": {"algorithm": "kd_tree"},
    "ball_tree": {"algorithm": "ball_tree"},
    "manhattan": {"algorithm": "brute", "metric": "manhattan"},
    "exact_cluster_index": {"algorithm": ClusterIndex(recall=1)},
    "sparse": {},
    "sparse_manhattan": {"metric": "manhattan"},
    "precomputed": {"metric": "precomputed"},
}


def compute_reference_outputs(distance_matrix, labels, targets, k, compute_weights):
    """Return the expected predictions and probabilities for `labels`, and the expected means of `targets`."""
    weights = np.array([reference.compute_row_weights(row, k, compute_weights) for row in distance_matrix])
    predictions = [
        reference.predict_by_vote(distances, labels, row_weights, np.bincount(labels))
        for distances, row_weights in zip(distance_matrix, weights, strict=True)
    ]
    weights /= weights.sum(axis=1, keepdims=True)
    return predictions, weights @ np.eye(labels.max() + 1)[labels], weights @ targets


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("shape", SHAPES)
def test_tied_votes_and_means_match_reference(search, shape):
    rng = np.random.default_rng([*shape, len(search)])
    X = rng.integers(0, 2, shape).astype(float)
    Q = np.vstack([rng.integers(0, 3, (30, shape[1])) / 2, np.full(shape[1], 0.5)])
    labels = np.sort(rng.integers(3, size=len(X)))
    targets = rng.standard_normal((len(X), 2))
    metric = "manhattan" if "manhattan" in search else "euclidean"
    query_distances = reference.compute_distances(Q, X, metric)
    self_distances = reference.compute_distances(X[: len(X) if search == "precomputed" else 40], X, metric)
    if search == "precomputed":
        X, Q = self_distances.copy(), query_distances
    elif "sparse" in search:
        X, Q = csr_array(X), csr_array(Q)
    np.fill_diagonal(self_distances, np.inf)

    for k, (weights, compute_weights) in zip(rng.permutation([1, 4, 40]), WEIGHTINGS, strict=True):
        classifier = KNeighborsClassifier(k, weights=weights, **SEARCHES[search]).fit(X, labels)
        regressor = KNeighborsRegressor(k, weights=weights, **SEARCHES[search]).fit(X, targets)
        # A lazy index is unbuilt for the first queries, and built for the last.
        for queries, distances in (Q[-1:], query_distances[-1:]), (None, self_distances[:40]), (Q, query_distances):
            predictions, probabilities, means = compute_reference_outputs(
                distances, labels, targets, k, compute_weights
            )
            assert_array_equal(classifier.predict(queries)[:40], predictions)
            assert_allclose(classifier.predict_proba(queries)[:40], probabilities, atol=1e-13)
            assert_allclose(regressor.predict(queries)[:40], means, atol=1e-13)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("n_features", [3, 10])
def test_probabilities_are_identical_in_any_row_order(weights, n_features):
    rng = np.random.default_rng(0)
    X, Q = np.split(rng.integers(0, 2, (800, n_features)), [600])
    y = rng.integers(3, size=(600, 2))
    order = np.argsort(y[:, 0])
    model = KNeighborsClassifier(4, weights=weights).fit(X, y)
    sorted_model = pickle.loads(pickle.dumps(KNeighborsClassifier(4, weights=weights).fit(X[order], y[order])))
    assert_array_equal(sorted_model.predict_proba(Q), model.predict_proba(Q))
    assert_array_equal(np.argmax(model.predict_proba(Q), axis=2).T, sorted_model.predict(Q))
    single_output_model = KNeighborsClassifier(4, weights=weights).fit(X, y[:, 1])
    assert_array_equal(single_output_model.predict_proba(Q), model.predict_proba(Q)[1])


@pytest.mark.parametrize(("labels", "expected"), [("abb", "b"), ("bab", "b"), ("abc", "a"), ("bac", "a")])
def test_equidistant_tied_vote_goes_to_largest_then_first_class(labels, expected):
    assert KNeighborsClassifier(1).fit([[-1], [1], [9]], list(labels)).predict([[0]]) == expected


def test_sparse_cosine_query_without_common_columns_gets_class_frequencies():
    X = csr_array(np.eye(200, 201))
    model = KNeighborsClassifier(metric="cosine").fit(X, np.arange(200) >= 50)
    assert model.predict_proba(csr_array(np.eye(201)[-1:])).tolist() == [[0.25, 0.75]]


def test_precomputed_graph_shares_votes_among_stored_neighbors():
    X = np.array([[-1], [1], [1], [5]])
    transformer = KNeighborsTransformer(n_neighbors=2).fit(X)
    model = KNeighborsClassifier(1, metric="precomputed").fit(transformer.transform(X), [0, 1, 1, 0])
    assert_allclose(model.predict_proba(transformer.transform([[0]])), [[1 / 3, 2 / 3]])
    with pytest.raises(ValueError, match="must store n_neighbors=4"):
        model.set_params(n_neighbors=4).predict(transformer.transform([[0]]))


def test_few_queries_on_partitioned_rows_share_votes(monkeypatch):
    monkeypatch.setattr(_ties, "_MIN_PARTITIONED_VALUES", 0)
    model = KNeighborsRegressor(1, algorithm="brute", n_jobs=2).fit([[-1], [1], [5]], [10, 20, 90])
    assert [model.predict([[query]]).item() for query in (0, 4)] == [15, 90]


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_integers_beyond_float64_share_votes(n_jobs, monkeypatch):
    monkeypatch.setattr(_ties, "_MIN_PARTITIONED_VALUES", 0)
    model = KNeighborsRegressor(1, algorithm="brute", n_jobs=n_jobs).fit(
        2**60 + np.array([[0], [2], [9]]), [10, 20, 90]
    )
    assert [model.predict([[2**60 + query]]).item() for query in (1, 8)] == [15, 90]


def test_heavy_ties_use_memory_independent_of_queries_times_rows():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (200_000, 3), np.uint8)
    y = rng.random(len(X)) < np.where(X[:, 0], 0.6, 0.4)
    model = KNeighborsClassifier().fit(X, y)
    tracemalloc.start()
    try:
        predictions = model.predict(X[:50_000])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(predictions, X[:50_000, 0])
    assert peak_bytes < 40e6


def test_cv_scores_on_tied_rows_match_leave_one_out_predictions():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 3, (300, 4))
    y = rng.integers(3, size=300)
    order = np.argsort(y)
    model = KNeighborsClassifierCV(range(1, 12)).fit(X[order], y[order])
    for params, score in zip(model.cv_results_["params"], model.cv_results_["mean_test_score"], strict=True):
        assert score == np.mean(KNeighborsClassifier(**params).fit(X, y).predict(None) == y)


def test_format_1_model_keeps_votes_in_row_order():
    for model in KNeighborsClassifier(1), KNeighborsRegressor(1):
        state = model.fit([[-1], [1], [1]], [0, 1, 1]).__getstate__() | {"_format_version": 1}
        del state["_shares_ties"]
        loaded_model = type(model)()
        loaded_model.__setstate__(state)
        assert loaded_model.predict([[0]]) == 0
        assert loaded_model.fit([[-1], [1], [1]], [0, 1, 1]).predict([[0]]) > 0.5
