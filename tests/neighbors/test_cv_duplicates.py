"""KNeighborsClassifierCV holds copies out together, and natural repeats one at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.datasets import make_blobs, make_classification

from fastml.neighbors import ClusterIndex, KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsTransformer
from tests import reference

N_ROWS = 400
ALL_X, ALL_Y = make_classification(1400, 10, n_informative=5, flip_y=0.4, class_sep=1.5, random_state=0)
X, X_test = np.split(ALL_X, [N_ROWS])
y, y_test = np.split(ALL_Y, [N_ROWS])
COPIED_ROWS = {
    "twice": np.tile(np.arange(N_ROWS), 2),
    "partial": np.r_[:N_ROWS, :100],
    "bootstrap": np.random.default_rng(0).integers(N_ROWS, size=N_ROWS),
}


def assert_scores_equal_leave_one_out(rows, labels):
    model = KNeighborsClassifierCV([1, 5, 30]).fit(rows, labels)
    refits = [KNeighborsClassifier(**params).fit(rows, labels) for params in model.cv_results_["params"]]
    expected = [np.mean(refit.predict(None) == labels) for refit in refits]
    assert_array_equal(model.cv_results_["mean_test_score"], expected)


@pytest.mark.parametrize("copies", COPIED_ROWS)
def test_scores_match_reference_that_holds_copies_out(copies):
    rows = COPIED_ROWS[copies]
    labels = y[rows]
    distance_matrix = reference.compute_distances(X[rows], X[rows])
    distance_matrix[rows[:, None] == rows] = np.inf
    model = KNeighborsClassifierCV([1, 4, 12], weights="uniform").fit(X[rows], labels)
    for k, score in zip([1, 4, 12], model.cv_results_["mean_test_score"], strict=True):
        predictions = [
            reference.predict_by_vote(row, labels, reference.compute_row_weights(row, k), np.bincount(labels))
            for row in distance_matrix
        ]
        assert score == np.mean(predictions == labels)


@pytest.mark.parametrize("jitter", [0, 1e-6, 0.02, 0.2])
def test_jittered_copies_keep_accuracy_and_unbiased_score(jitter):
    rows = COPIED_ROWS["twice"]
    noise = jitter * np.random.default_rng(0).standard_normal((len(rows), X.shape[1]))
    model = KNeighborsClassifierCV().fit(X[rows] + noise, y[rows])
    original_model = KNeighborsClassifierCV().fit(X, y)
    assert model.score(X_test, y_test) > original_model.score(X_test, y_test) - 0.03
    assert model.best_score_ < original_model.best_score_ + 0.03


@pytest.mark.parametrize("copies", ["twice", "bootstrap"])
def test_scores_with_copies_are_equal_for_every_input_format(copies):
    rows = X[COPIED_ROWS[copies]]
    labels = y[COPIED_ROWS[copies]]
    expected = KNeighborsClassifierCV().fit(rows, labels).cv_results_["mean_test_score"]
    for params, inputs in [
        ({}, csr_array(rows)),
        ({"metric": "precomputed"}, reference.compute_distances(rows, rows)),
        ({"metric": "precomputed"}, KNeighborsTransformer(n_neighbors=50).fit_transform(rows)),
        ({"algorithm": ClusterIndex(n_clusters=2, n_probe=2)}, rows),
    ]:
        scores = KNeighborsClassifierCV(**params).fit(inputs, labels).cv_results_["mean_test_score"]
        assert_allclose(scores, expected, atol=0.02)


def test_copies_are_held_out_with_too_few_remaining_neighbors():
    rows = np.tile(np.arange(14), 2)
    assert KNeighborsClassifierCV().fit(X[rows], rows % 2).best_score_ < 0.9


@pytest.mark.parametrize(("n_features", "noise"), [(3, 0.15), (7, 0.15), (7, 0), (9, 0.02)])
def test_binary_rows_are_held_out_one_at_a_time(n_features, noise):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2, (600, n_features))
    assert_scores_equal_leave_one_out(rows, rows.sum(axis=1) % 2 ^ (rng.random(600) < noise))


def test_unevenly_spaced_levels_are_held_out_one_at_a_time():
    rng = np.random.default_rng(0)
    levels = rng.integers(100, size=600)
    assert_scores_equal_leave_one_out(rng.random((100, 1))[levels], levels % 2)


def test_tight_classes_and_chance_gaps_are_held_out_one_at_a_time():
    assert_scores_equal_leave_one_out(*make_blobs(300, 5, centers=60, cluster_std=0.1, random_state=0))
    assert_scores_equal_leave_one_out(X[:, :1], y)


def test_replicated_binary_rows_do_not_select_one_neighbor():
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2, (1000, 12))
    labels = rows[:, 0] ^ (rng.random(1000) < 0.2)
    model = KNeighborsClassifierCV().fit(np.tile(rows, (2, 1)), np.tile(labels, 2))
    assert model.n_neighbors_ > 5
    assert model.best_score_ < 0.85
