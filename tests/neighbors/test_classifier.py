import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastml.datasets import load_digit_files
from fastml.neighbors import KNeighborsClassifier, KNeighborsClassifierCV
from tests import reference
from tests.real_data import load_fashion_mnist

rng = np.random.default_rng(0)
X = rng.random((200, 3))
Q = rng.random((150, 3))
y = rng.integers(4, size=200)


@pytest.mark.parametrize("k", [1, 2, 4, 9, 200])
@pytest.mark.parametrize(
    ("weights", "compute_weights"), [("uniform", np.ones_like), ("distance", np.reciprocal), (np.exp, np.exp)]
)
def test_predictions_and_probabilities_match_reference(k, weights, compute_weights):
    distances, indices = reference.select_nearest(reference.compute_distances(Q, X), k)
    vote_weights = compute_weights(distances)
    model = KNeighborsClassifier(k, weights=weights).fit(X, y)
    votes = zip(distances, y[indices], vote_weights, strict=True)
    assert model.predict(Q).tolist() == [reference.predict_by_vote(*vote, np.bincount(y)) for vote in votes]
    class_weights = np.einsum("qk,qkc->qc", vote_weights, y[indices][:, :, None] == np.arange(4))
    assert_allclose(model.predict_proba(Q), class_weights / vote_weights.sum(axis=1)[:, None], rtol=1e-13)
    assert_array_equal(model.predict_proba(Q).argmax(axis=1), model.predict(Q))


@pytest.mark.parametrize("classes", [["d", "c", "b", "a"], [7.0, -1.0, 3.0, 0.0], np.array(list("zyxw"), object)])
def test_predictions_are_invariant_to_class_names(classes):
    classes = np.asarray(classes)
    expected = classes[KNeighborsClassifier(4).fit(X, y).predict(Q)]
    assert_array_equal(KNeighborsClassifier(4).fit(X, classes[y]).predict(Q), expected)


def test_distance_weights_give_all_weight_to_exact_matches():
    model = KNeighborsClassifier(3, weights="distance").fit([[0], [1e-9], [1e-9]], [1, 0, 0])
    assert model.predict_proba([[0]]).tolist() == [[0, 1]]


def test_multi_output_predictions_match_single_output_models():
    targets = np.column_stack([y, y[::-1] % 2])
    model = KNeighborsClassifier().fit(X, targets)
    for output, column in enumerate(targets.T):
        single_output_model = KNeighborsClassifier().fit(X, column)
        assert_array_equal(model.predict(Q)[:, output], single_output_model.predict(Q))
        assert_array_equal(model.predict_proba(Q)[output], single_output_model.predict_proba(Q))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_neighbors": 0}, "n_neighbors must be at least 1"),
        ({"n_neighbors": 2.5}, "n_neighbors must be an integer"),
        ({"weights": "near"}, "weights must be one of"),
        ({"weights": np.negative}, "negative weight"),
        ({"weights": np.zeros_like}, "total weight of zero"),
        ({"weights": np.sum}, "weights must return the shape"),
        ({"algorithm": "fast"}, "algorithm.* must be one of"),
        ({"metric": "nearness"}, "metric must be"),
        ({"metric": "haversine"}, "must have 2 columns"),
        ({"p": 0}, "p must be greater than 0"),
        ({"leaf_size": 0}, "leaf_size"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_classifier_rejects_invalid_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(**params).fit(X, y).predict(Q)


@pytest.mark.parametrize(
    ("labels", "message"), [(y[1:], "y must have 200 rows.* got 199"), (X[:, 0], "continuous"), (y * np.nan, "NaN")]
)
def test_fit_rejects_invalid_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier().fit(X, labels)


def test_grid_search_selects_n_neighbors_in_pipeline():
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), KNeighborsClassifier())
    search = GridSearchCV(pipeline, {"kneighborsclassifier__n_neighbors": [3, 150]}).fit(X, X[:, 0] > 0.7)
    assert search.best_params_ == {"kneighborsclassifier__n_neighbors": 3}


def test_cv_scores_match_leave_one_out_refits():
    rows = X[:40]
    labels = y[:40]
    model = KNeighborsClassifierCV([1, 2, 6, 39, 40]).fit(rows, labels)
    assert model.cv_results_["param_n_neighbors"].tolist() == [1, 1, 2, 2, 6, 6, 39, 39]
    training_masks = ~np.eye(40, dtype=bool)
    for params, score in zip(model.cv_results_["params"], model.cv_results_["mean_test_score"], strict=True):
        refits = (KNeighborsClassifier(**params).fit(rows[mask], labels[mask]) for mask in training_masks)
        is_correct = [refit.predict(rows)[held_out] == labels[held_out] for held_out, refit in enumerate(refits)]
        assert score == np.mean(is_correct)
    assert model.best_score_ == model.cv_results_["mean_test_score"].max()
    selected_model = KNeighborsClassifier(model.n_neighbors_, weights=model.weights_).fit(rows, labels)
    assert_array_equal(model.predict_proba(Q), selected_model.predict_proba(Q))


@pytest.mark.parametrize("algorithm", ["auto", "brute", "kd_tree", "ball_tree"])
def test_error_count_on_digit_files_is_in_expected_range(algorithm, digit_directories):
    (X_train, y_train), (X_test, y_test) = map(load_digit_files, digit_directories)
    model = KNeighborsClassifier(algorithm=algorithm).fit(X_train, y_train)
    for k, min_errors, max_errors in [(1, 11, 13), (3, 10, 12), (5, 17, 17), (10, 18, 20), (20, 24, 29)]:
        assert min_errors <= (model.set_params(n_neighbors=k).predict(X_test) != y_test).sum() <= max_errors


def test_fashion_mnist_accuracy_and_neighbors_match_reference():
    X_train, y_train = load_fashion_mnist("train")
    X_test, y_test = load_fashion_mnist("t10k")
    model = KNeighborsClassifier(1).fit(X_train, y_train)
    assert model.score(X_test, y_test) == 0.8497
    expected = reference.select_nearest(reference.compute_distances(X_test[:2], X_train), 10)
    assert_array_equal(model.kneighbors(X_test[:2], 10), expected)


@pytest.mark.parametrize("labels", [np.array([b"a", b"b", b"c"]), pd.Series(2**60 + np.arange(3), dtype="Int64")])
def test_predict_preserves_bytes_and_large_integer_labels(labels):
    assert KNeighborsClassifier(1).fit(np.eye(3), labels).predict(np.eye(3)).tolist() == labels.tolist()


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["a", None, "b"], dtype="string"),
        np.array(["a", np.nan, "b"], object),
        np.ma.masked_equal([0, 1, 2], 1),
    ],
)
def test_fit_rejects_missing_labels(labels):
    with pytest.raises((TypeError, ValueError), match=r"missing|masked"):
        KNeighborsClassifier(1).fit(np.eye(3), labels)
