"""Fit and predict on precomputed TF-IDF features, for each text dataset."""

from functools import partial

import numpy as np
import pytest
import sklearn.neighbors
from sklearn.metrics import f1_score
from sklearn.svm import LinearSVC
from sparse_dot_topn import sp_matmul_topn

from benchmarks import data, text_baselines
from fastml.neighbors import NearestNeighbors
from fastml.text import CCNDLRCClassifier, CNDLRCClassifier, GuidedLRCClassifier, SRCClassifier

parametrize_datasets = pytest.mark.parametrize("dataset", data.TEXT_DATASETS)


def fit_and_predict(model, X, y, Q):
    return model.fit(X, y).predict(Q)


def compute_f1_scores(y_test, predictions):
    """Return the micro-F1 and the macro-F1 of `predictions`, in percent."""
    return [100 * f1_score(y_test, predictions, average=average) for average in ("micro", "macro")]


def make_agreement_check(y_test, min_agreement):
    """Return a check that a fraction of at least `min_agreement` of the predictions equals fastml's.

    The baselines break similarity ties differently, and predict the first class for texts without known terms.
    """
    predictions_by_library = {}

    def check_agreement(predictions, library):
        predictions_by_library[library] = predictions
        assert np.mean(predictions == predictions_by_library["fastml"]) >= min_agreement
        return "F1 {:.1f} / {:.1f}".format(*compute_f1_scores(y_test, predictions)) if library == "fastml" else None

    return check_agreement


@parametrize_datasets
@pytest.mark.parametrize(
    ("job", "estimator_class", "baseline", "target"),
    [
        ("CND-LRC", CNDLRCClassifier, text_baselines.predict_cnd_lrc, 4),
        ("CCND-LRC", CCNDLRCClassifier, text_baselines.predict_ccnd_lrc, 3),
    ],
)
def test_class_neighbor_classifiers(compare_runtimes, job, estimator_class, baseline, target, dataset):
    X, y, Q, y_test = data.load_tf_idf(dataset)
    compare_runtimes(
        f"{job}, {dataset}",
        partial(fit_and_predict, estimator_class(), X, y, Q),
        {"numpy": partial(baseline, X, y, Q)},
        check=make_agreement_check(y_test, 0.97),
        target=target,
        rounds=1 if estimator_class is CCNDLRCClassifier else 2,
        group=job,
    )


@parametrize_datasets
def test_guided_classifier(compare_runtimes, dataset):
    X, y, Q, y_test = data.load_tf_idf(dataset)
    micro_f1 = {}

    def check_f1(predictions, library):
        micro_f1[library], macro_f1 = compute_f1_scores(y_test, predictions)
        assert micro_f1["fastml"] >= micro_f1[library]
        return f"F1 {micro_f1[library]:.1f} / {macro_f1:.1f}"

    compare_runtimes(
        f"Guided, {dataset}",
        partial(fit_and_predict, GuidedLRCClassifier(), X, y, Q),
        {"LinearSVC": partial(fit_and_predict, LinearSVC(), X, y, Q)},
        check=check_f1,
        target=3,
        group="Guided",
    )


@parametrize_datasets
def test_sparse_cosine_search(compare_runtimes, dataset):
    X, _, Q, _ = data.load_tf_idf(dataset)
    X_float32 = X.astype(np.float32)
    Q_float32 = Q.astype(np.float32)
    sums_by_library = {}

    # Each search returns the sum of each query's 10 largest similarities, which does not depend on tie-breaking.
    def search_with_estimator(estimator_class):
        distances = estimator_class(n_neighbors=10, metric="cosine", n_jobs=-1).fit(X).kneighbors(Q)[0]
        return (1 - distances).sum(axis=1)

    def search_with_sparse_dot_topn():
        return sp_matmul_topn(Q_float32, X_float32.T.tocsr(), 10, sort=True, n_threads=2).sum(1).A1

    def check_sums(sums, library):
        sums_by_library[library] = sums
        np.testing.assert_allclose(sums, sums_by_library["fastml"], atol=1e-5)

    job = "Sparse cosine neighbors"
    compare_runtimes(
        f"{job}, {dataset}",
        partial(search_with_estimator, NearestNeighbors),
        {
            "sparse_dot_topn": search_with_sparse_dot_topn,
            "scikit-learn": partial(search_with_estimator, sklearn.neighbors.NearestNeighbors),
        },
        check=check_sums,
        target=2,
        rounds=2,
        group=job,
    )


@parametrize_datasets
@pytest.mark.parametrize(("method", "n_neighbors", "n_queries"), [("SRC", None, 100), ("KNN-SRC", 100, 500)])
def test_lasso_classifiers(compare_runtimes, method, n_neighbors, n_queries, dataset):
    X, y, Q, y_test = data.load_tf_idf(dataset)
    sample = np.random.default_rng(0).choice(len(y_test), n_queries, replace=False)
    job = f"{method}, {n_queries} queries"
    compare_runtimes(
        f"{job}, {dataset}",
        partial(fit_and_predict, SRCClassifier(n_neighbors=n_neighbors), X, y, Q[sample]),
        {"Lasso": partial(text_baselines.predict_src, X, y, Q[sample], n_neighbors)},
        check=make_agreement_check(y_test[sample], 0.95),
        target=5,
        rounds=1,
        group=job,
    )
