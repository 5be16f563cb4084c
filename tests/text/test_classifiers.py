"""The representation-based classifiers, which take numeric rows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, csr_matrix
from sklearn.base import clone
from sklearn.datasets import make_blobs

from fastml.text import (
    CCNDLRCClassifier,
    CNDLRCClassifier,
    CRCClassifier,
    GuidedLRCClassifier,
    SRCClassifier,
    _crc,
    _linear_model,
    _ridge,
)
from tests.subprocess_utils import run_script
from tests.text import reference
from tests.text.data_generators import make_corpus, make_embeddings, to_noncanonical_csr, to_wide_csr

REFERENCE_SCORERS = {
    CNDLRCClassifier: reference.score_cnd_lrc,
    CCNDLRCClassifier: reference.score_ccnd_lrc,
    CRCClassifier: reference.score_crc,
    SRCClassifier: reference.score_src,
    GuidedLRCClassifier: reference.score_guided,
}
CONFIGURATIONS = [
    *((classifier_class, {}) for classifier_class in REFERENCE_SCORERS),
    (CNDLRCClassifier, {"n_neighbors": 3, "alpha": 0.01, "n_candidates": 2}),
    (CNDLRCClassifier, {"n_neighbors": 80}),
    (CCNDLRCClassifier, {"n_neighbors": 4, "alpha": 2.0, "n_candidates": 3}),
    (CCNDLRCClassifier, {"n_neighbors": 90}),
    (SRCClassifier, {"n_neighbors": 30}),
    (SRCClassifier, {"alpha": 0.01}),
    (GuidedLRCClassifier, {"n_neighbors": 2, "alpha": 0.3, "n_candidates": None}),
]
DATA_GENERATORS = {
    "text": make_corpus,
    "signed text": lambda: make_corpus(seed=1, signed=True),
    "rare terms": lambda: make_corpus(seed=2, n_rows=900, n_terms=20_000, terms_per_row=4, n_queries=12),
    "embeddings": lambda: make_embeddings(48),
    "few columns": lambda: make_embeddings(6),
}
parametrize_classifiers = pytest.mark.parametrize("classifier_class", REFERENCE_SCORERS)


@pytest.mark.parametrize("dataset", DATA_GENERATORS)
@pytest.mark.parametrize(("classifier_class", "parameters"), CONFIGURATIONS)
def test_decision_function_matches_reference(classifier_class, parameters, dataset):
    X, y, queries = DATA_GENERATORS[dataset]()
    if classifier_class is SRCClassifier:
        queries = queries[-6:]
    if dataset == "rare terms":
        used_columns = np.flatnonzero(X.any(axis=0) | queries.any(axis=0))
        X = X[:, used_columns]
        queries = queries[:, used_columns]
        # Rows with one term would be duplicates after normalization, and the lasso solution would not be unique.
        X[np.count_nonzero(X, axis=1) < 2] = 0
    expected = REFERENCE_SCORERS[classifier_class](X, y, queries, **parameters)
    tolerance = 1e-7 if classifier_class is SRCClassifier else 1e-9
    for training_container, query_container in [(csr_array, np.array), (np.array, csr_matrix)]:
        model = classifier_class(**parameters).fit(training_container(X), y)
        assert_allclose(model.decision_function(query_container(queries)), expected, atol=tolerance)
    # A single query computes its own Gram matrix, whereas a batch reads a precomputed one.
    assert_allclose(model.decision_function(queries[:1]), expected[:1], atol=1e-7)


@parametrize_classifiers
def test_scores_agree_across_instruction_sets_and_thread_counts(classifier_class, instruction_set):
    X, y, queries = make_corpus(seed=3, n_classes=11, n_queries=300)
    serial_scores = classifier_class(n_jobs=1).fit(csr_array(X), y).decision_function(queries)
    parallel_scores = classifier_class(n_jobs=2).fit(csr_array(X), y).decision_function(queries)
    assert_allclose(serial_scores[:5], REFERENCE_SCORERS[classifier_class](X, y, queries[:5]), atol=1e-7)
    assert_allclose(parallel_scores, serial_scores, atol=1e-12)


@pytest.mark.parametrize("dataset", ["text", "few columns"])
def test_crc_with_conjugate_gradients_matches_reference(dataset, monkeypatch):
    X, y, queries = DATA_GENERATORS[dataset]()
    monkeypatch.setattr(_crc, "_MAX_CHOLESKY_SIZE", 2)
    actual = CRCClassifier().fit(X, y).decision_function(queries)
    assert_allclose(actual, reference.score_crc(X, y, queries), atol=1e-9)


@pytest.mark.parametrize("dataset", ["text", "embeddings"])
def test_crc_with_tiled_factorization_matches_reference(dataset, monkeypatch):
    X, y, queries = DATA_GENERATORS[dataset]()
    monkeypatch.setattr(_ridge, "_MAX_UNTILED_ORDER", 0)
    monkeypatch.setattr(_ridge, "_TILE_SIZE", 13)
    actual = CRCClassifier().fit(X, y).decision_function(queries)
    assert_allclose(actual, reference.score_crc(X, y, queries), atol=1e-9)


def test_crc_runs_signal_handlers_within_one_second():
    script = """
        from scipy.sparse import random_array
        from fastml.text import CRCClassifier
        X = random_array((6000, 8000), density=0.002, rng=0, format="csr")
        times = [time.process_time()]
        signal.signal(signal.SIGPROF, lambda *_: times.append(time.process_time()))
        signal.setitimer(signal.ITIMER_PROF, 0.02, 0.02)
        CRCClassifier(n_jobs=1).fit(X, np.arange(6000) % 2).predict(X[:300])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(np.diff(times).max())
    """
    assert float(run_script(script, OPENBLAS_NUM_THREADS="1")[0]) < 1


@pytest.mark.parametrize(
    ("offset", "container"),
    [(np.linspace(-20, 20, 48), np.array), (np.linspace(-20, 20, 48), csr_array), (1000, np.array)],
    ids=["signed", "signed CSR", "positive"],
)
def test_guided_scores_do_not_depend_on_common_offset(offset, container):
    X, y = make_blobs(1500, 48, centers=5, cluster_std=10, random_state=0)
    X /= X.std()
    expected = GuidedLRCClassifier().fit(X[:1400], y[:1400]).decision_function(X[1400:])
    model = GuidedLRCClassifier().fit(container(X[:1400] + offset), y[:1400])
    assert_allclose(model.decision_function(container(X[1400:] + offset)), expected, atol=1e-9)


def test_guided_center_is_robust_to_outlier_and_class_imbalance():
    X, y = make_blobs([1900, 100], 64, cluster_std=20, random_state=0)
    X[0] = 1e9
    assert GuidedLRCClassifier().fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]) > 0.93


def test_guided_does_not_center_dense_term_counts():
    X, y, queries = make_corpus(n_terms=40)
    expected = reference.score_guided(X, y, queries)
    assert_allclose(GuidedLRCClassifier().fit(X, y).decision_function(queries), expected, atol=1e-9)


def test_pruning_keeps_largest_coefficients_of_each_class(monkeypatch):
    X, y, queries = make_corpus(n_classes=40)
    dense_model = GuidedLRCClassifier().fit(X, y)
    monkeypatch.setattr(_linear_model, "_MAX_DENSE_ENTRIES", 0)
    pruned_model = GuidedLRCClassifier().fit(X, y)
    pruned_coef = pruned_model._coef.toarray()
    is_kept = pruned_coef != 0
    assert pruned_model._coef.nnz <= 2 * np.count_nonzero(X)
    assert_array_equal(pruned_coef[is_kept], dense_model._coef[is_kept])
    max_removed = np.where(is_kept, 0, abs(dense_model._coef)).max(axis=0)
    min_kept = np.where(is_kept, abs(pruned_coef), np.inf).min(axis=0)
    assert (max_removed <= min_kept).all()
    assert is_kept.any(axis=0).all()
    assert_array_equal(pruned_model.predict(queries), dense_model.predict(queries))


@pytest.mark.parametrize("container", [np.array, csr_array])
@pytest.mark.parametrize("classifier_class", [CNDLRCClassifier, CCNDLRCClassifier])
@pytest.mark.parametrize("dataset", ["text", "embeddings"])
def test_partial_fit_with_new_classes_equals_fit(classifier_class, container, dataset):
    X, y, queries = DATA_GENERATORS[dataset]()
    # Later batches introduce classes that sort before the known ones.
    order = np.argsort(-y // 2, kind="stable")
    X = X[order]
    y = np.array(list("abcdef"))[y[order]]
    incremental_model = classifier_class(n_candidates=3)
    for rows in np.array_split(np.arange(len(X)), 7):
        incremental_model.partial_fit(container(X[rows]), y[rows]).predict(queries)
    expected_model = classifier_class(n_candidates=3).fit(container(X), y)
    assert_array_equal(incremental_model.classes_, expected_model.classes_)
    assert_array_equal(incremental_model.decision_function(queries), expected_model.decision_function(queries))


def test_partial_fit_accepts_declared_classes_and_rejects_other_label_types():
    model = CNDLRCClassifier().partial_fit([[1, 0], [0, 1]], [5, 7], classes=[1, 5, 7])
    assert model.classes_.tolist() == [1, 5, 7]
    with pytest.raises(TypeError, match="same kind"):
        model.partial_fit([[1, 1]], ["five"])
    assert model.predict([[3, 1], [1, 3], [-1, -1]]).tolist() == [5, 7, 5]


def test_partial_fit_keeps_large_signed_and_unsigned_labels_distinct():
    X = np.eye(3)
    model = CNDLRCClassifier().partial_fit(X[:1], np.array([2**60], np.uint64), classes={0})
    model.partial_fit(X[1:], [2**60 + 1, 2**60 + 2])
    assert model.predict(X).tolist() == [2**60, 2**60 + 1, 2**60 + 2]


@parametrize_classifiers
@pytest.mark.parametrize("labels", ["abbc", "baab", "abbb", "aaaa"])
def test_predict_returns_most_frequent_class_for_query_without_shared_terms(classifier_class, labels):
    model = classifier_class().fit(csr_array(np.eye(4, 6)), list(labels))
    most_frequent = max(sorted(labels), key=labels.count)
    assert model.predict([[0] * 6, [0, 0, 0, 0, 1, 2]]).tolist() == [most_frequent] * 2


@parametrize_classifiers
def test_predict_returns_most_frequent_class_if_all_training_rows_are_zero(classifier_class):
    assert classifier_class().fit(csr_array((3, 5)), [0, 1, 1]).predict(np.ones((1, 5))).tolist() == [1]


@pytest.mark.parametrize("classifier_class", [CNDLRCClassifier, CCNDLRCClassifier, CRCClassifier, GuidedLRCClassifier])
@pytest.mark.parametrize("dataset", ["text", "embeddings"])
def test_scores_match_reference_with_duplicate_rows(classifier_class, dataset):
    X, y, queries = DATA_GENERATORS[dataset]()
    X[200:] = X[np.arange(200) % 20]
    actual = classifier_class().fit(X, y).decision_function(queries)
    assert_allclose(actual, REFERENCE_SCORERS[classifier_class](X, y, queries), atol=1e-9)


def test_src_selects_first_of_duplicate_rows():
    assert SRCClassifier().fit([[1, 2, 0]] * 3 + [[0, 1, 1]], list("baaa")).predict([[1, 2, 0]]).tolist() == ["b"]


@parametrize_classifiers
@pytest.mark.parametrize(
    "to_sparse",
    [to_noncanonical_csr, to_wide_csr, lambda X: csr_array(X * 1e300), lambda X: csr_array(X * 1e-300)],
    ids=["noncanonical", "wide", "huge values", "tiny values"],
)
def test_unusual_sparse_input_matches_dense_and_is_not_modified(classifier_class, to_sparse):
    X, y, queries = make_corpus()
    sparse_X = to_sparse(X)
    original_indices = pickle.dumps(sparse_X.indices)
    actual = classifier_class().fit(sparse_X, y).decision_function(to_sparse(queries))
    assert_allclose(actual, classifier_class().fit(X, y).decision_function(queries), atol=1e-9)
    assert pickle.dumps(sparse_X.indices) == original_indices


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CNDLRCClassifier(0), "n_neighbors must be at least 1"),
        (SRCClassifier(n_neighbors=1001), "at most 1000"),
        (CRCClassifier(0), "alpha must be greater than 0"),
        (GuidedLRCClassifier(alpha=np.inf), "alpha must be from"),
        (CCNDLRCClassifier(n_candidates=0.5), "n_candidates must be an integer"),
    ],
)
def test_fit_rejects_invalid_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        clone(model).fit([[1.0]], [0])


def test_fit_rejects_strings_and_suggests_text_classifier():
    with pytest.raises(TypeError, match="use TextClassifier"):
        GuidedLRCClassifier().fit(["a text"], [0])


@pytest.mark.parametrize(("n_rows", "n_classes"), [(100_000, 2), (10_000, 1000)])
def test_peak_memory_is_proportional_to_stored_values(n_rows, n_classes):
    """The Gram matrix of a class, or a coefficient for each term and class, would take gigabytes."""
    script = f"""
        from scipy.sparse import csr_array
        from fastml.text import CNDLRCClassifier, GuidedLRCClassifier
        y = np.arange({n_rows}) % {n_classes}
        terms = (rng.zipf(1.2, (len(y), 10)) + 97 * y[:, None]) % 100_000
        X = csr_array((np.ones(terms.size), terms.ravel(), np.arange(len(y) + 1) * 10), shape=(len(y), 100_000))
        for classifier_class in (CNDLRCClassifier, GuidedLRCClassifier):
            print(measure_peak_memory(lambda: classifier_class().fit(X, y).predict(X[:100])))
    """
    assert max(map(float, run_script(script, OMP_NUM_THREADS="2"))) < 300
