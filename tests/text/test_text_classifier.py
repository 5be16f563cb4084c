"""`tokenize`, and the labels, probabilities and explanations of `TextClassifier`."""

# ruff: noqa: RUF001 (the texts are in several scripts)

import gzip
import pickle
import time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC

from fastml.text import CNDLRCClassifier, GuidedLRCClassifier, TextClassifier, _vocabulary, tokenize
from tests import real_data

TEXTS = [
    "The striker scored a late goal",
    "A late penalty won the match",
    "The striker scored a late goal",
    "Shares fell as the bank cut rates",
    "央行宣布降息, bank shares rose",
    "",
    "The keeper saved \ud800 the match",
    "東京は雨です",
]
LABELS = ["sport", "sport", "sport", "money", "money", "money", "sport", "weather"]
QUERIES = ["What a GOAL!", "降息了", "明日は雨", "", "qwerty"]
EXPECTED_LABELS = ["sport", "money", "weather", "sport", "sport"]


@pytest.fixture(scope="module")
def model():
    return TextClassifier(store_texts=True).fit(TEXTS, LABELS)


@pytest.mark.parametrize(
    ("text", "expected_terms"),
    [
        ("It's 5 o'clock, Bob_2", ["it", "s", "5", "o", "clock", "bob_2"]),
        ("C, C++ or C#", ["c", "c++", "or", "c#"]),
        ("Hépatite B😷😷", ["hépatite", "b", "😷", "😷"]),
        ("👍🏽 \u2764\ufe0f 🇹🇷🇬🇷", ["👍", "\u2764", "🇹🇷", "🇬🇷"]),
        ("B型😀", ["b", "型", "😀", "型😀"]),
        ("\uff27\uff30\uff35 Straße", ["gpu", "strasse"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("涨5% now雨", ["now", "涨", "5", "%", "涨5", "5%", "雨"]),
    ],
)
def test_tokenize_returns_expected_terms(text, expected_terms):
    assert tokenize(text) == expected_terms


@pytest.mark.parametrize("container", [list, iter, np.array, pd.Series, pd.DataFrame, pl.Series, pl.DataFrame])
def test_predict_accepts_each_container_type(model, container):
    assert model.predict(container(QUERIES)).tolist() == EXPECTED_LABELS


def test_predict_proba_agrees_with_predict_and_defaults_to_class_frequencies(model):
    probabilities = model.predict_proba(QUERIES)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert model.classes_[probabilities.argmax(axis=1)].tolist() == EXPECTED_LABELS
    assert_allclose(probabilities[-1], [3 / 8, 4 / 8, 1 / 8])


@pytest.mark.parametrize("label", [None, "money", "weather"])
def test_explanation_weights_sum_to_score(model, label):
    query = "late goal for the bank"
    explanation = model.explain(query, label)
    class_index = model.classes_.tolist().index(explanation.label)
    assert explanation.label == (label or model.predict([query])[0])
    assert explanation.score == pytest.approx(model.decision_function([query])[0, class_index])
    assert explanation.probability == pytest.approx(model.predict_proba([query])[0, class_index])
    assert sum(weight for _, weight in explanation.terms) == pytest.approx(explanation.score)
    assert all(TEXTS[row] == text and LABELS[row] == explanation.label for row, _, _, text in explanation.documents)
    classifier = model.classifier_
    row = classifier._preprocess_queries(model.vectorizer_.transform([query]), classifier._make_executor())
    linear_score = (row @ classifier._coef)[0, class_index]
    assert sum(document.weight for document in explanation.documents) == pytest.approx(explanation.score - linear_score)


def test_explanation_str_lists_documents_or_reports_no_terms(model):
    assert ": The striker" in str(model.explain("goal"))
    assert "No term" in str(model.explain(""))


def test_pickled_model_gives_same_probabilities_and_explanations(model):
    loaded = pickle.loads(pickle.dumps(model))
    assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))
    assert loaded.explain("saved") == model.explain("saved")


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("one string", r"one string.*\[text\]"),
        (["a text", None], r"X\[1\] must be a string; got None"),
        (pd.Series(["a text", None]), r"X\[1\] must be a string; got (nan|None)"),
        (["a text", 7], r"X\[1\] must be a string; got 7, of type int"),
        ([b"bytes", "a text"], "Decode"),
        (np.array([["two", "columns"]] * 2), "one column"),
        (None, "list of texts"),
        ([], "no texts"),
    ],
)
def test_invalid_texts_are_rejected_and_leave_model_unchanged(model, texts, message):
    original_state = pickle.dumps(model)
    for method in (model.predict, lambda X: model.fit(X, [0, 1])):
        with pytest.raises((TypeError, ValueError), match=message):
            method(texts)
    assert pickle.dumps(model) == original_state


def test_single_training_text_gives_probability_one():
    assert TextClassifier().fit(["only text"], [3]).predict_proba(["any"]).tolist() == [[1]]


def test_fit_rejects_texts_without_terms():
    with pytest.raises(ValueError, match="must contain a term"):
        TextClassifier().fit(["", "?"], [0, 1])


def test_explain_raises_before_fit():
    with pytest.raises(NotFittedError):
        TextClassifier().explain("text")


def test_grid_search_predicts_expected_labels():
    search = GridSearchCV(TextClassifier(), {"alpha": [0.5, 1]}, cv=2).fit(TEXTS * 2, LABELS * 2)
    assert search.predict(QUERIES).tolist() == EXPECTED_LABELS


def test_reuters_f1_scores_and_calibration_match_study():
    training_texts, y_train, test_texts, y_test = real_data.load_texts("reuters_r52")
    model = TextClassifier().fit(training_texts, y_train)
    vectorizer = TfidfVectorizer(sublinear_tf=True)
    X_train = vectorizer.fit_transform(training_texts)
    X_test = vectorizer.transform(test_texts)

    def compute_f1_scores(predictions):
        return np.array([100 * f1_score(y_test, predictions, average=average) for average in ("micro", "macro")])

    def evaluate_classifier(classifier):
        return compute_f1_scores(classifier.fit(X_train, y_train).predict(X_test))

    assert_allclose(evaluate_classifier(CNDLRCClassifier()), [87.9, 71.0], atol=0.3)
    assert_allclose(evaluate_classifier(GuidedLRCClassifier()), [95.6, 79.2], atol=0.3)
    assert (compute_f1_scores(model.predict(test_texts)) > evaluate_classifier(LinearSVC())).all()
    mean_confidence = model.predict_proba(test_texts).max(axis=1).mean()
    assert mean_confidence == pytest.approx(model.score(test_texts, y_test), abs=0.02)


def test_duplicate_training_texts_do_not_inflate_confidence():
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=400)
    documents = [" ".join(f"w{word}" for word in rng.integers(200, size=8) + 20 * label) for label in y]

    def compute_mean_confidence(n_repeats):
        model = TextClassifier().fit(documents[:300] * n_repeats, np.tile(y[:300], n_repeats))
        return model.predict_proba(documents[300:]).max(axis=1).mean()

    assert compute_mean_confidence(3) < compute_mean_confidence(1) + 0.04


@pytest.mark.parametrize(
    ("texts", "queries"),
    [
        (["the delivery 😀", "the delivery 😡"], ["😀", "😡"]),
        (["hepatitis B", "hepatitis C"], ["HEPATITIS B", "hepatitis c"]),
        (["çirkin ürün", "iyi ürün", "kırık ürün"], ["ÇİRKİN", "İYİ", "KIRIK"]),
        (["İYİ ÜRÜN", "KIRIK ÜRÜN"], ["iyi", "kırık"]),
        (["sinir", "sınır"], ["sinir", "sınır"]),
        (["καλός", "κακός"], ["ΚΑΛΟΣ", "ΚΑΚΟΣ"]),
        (["كتاب جديد", "طعام جديد", "أسد جديد"], ["كِتَاب", "طعـــام", "اسد"]),
        (["ספר חדש", "לחם חדש"], ["סֵפֶר", "לֶחֶם"]),
    ],
)
def test_predict_distinguishes_terms_and_matches_spelling_variants(texts, queries):
    expected = list(range(len(texts)))
    model = TextClassifier().fit([*texts, *["other"] * 3], [*expected, *[9] * 3])
    assert model.predict(queries).tolist() == expected


def test_format_1_model_keeps_its_tokenizer_and_texts_until_refitted():
    fixture_path = Path(__file__).parents[1] / "saved/format_1/text.pickle.gz"
    model = pickle.loads(pickle.dumps(pickle.loads(gzip.decompress(fixture_path.read_bytes()))[0]))
    text = "İYİ B 😀 كِتَاب"
    assert model.vectorizer_.analyzer(text) == ["i\u0307yi\u0307", "كِتَاب"]
    assert model.store_texts
    assert model.explain("aaa").documents[0].text.startswith("aaa")
    assert model.fit(TEXTS, LABELS).vectorizer_.analyzer(text) == ["iyi", "b", "😀", "كتاب"]


def test_fit_matches_scikit_learn_vectorizer(monkeypatch):
    monkeypatch.setattr(_vocabulary, "_MAX_TERMS_PER_SORT", 4)
    model = TextClassifier().fit(TEXTS, LABELS)
    vectorizer = TfidfVectorizer(analyzer=tokenize, sublinear_tf=True)
    classifier = GuidedLRCClassifier().fit(vectorizer.fit_transform(TEXTS), LABELS)
    assert model.vectorizer_.vocabulary_ == vectorizer.vocabulary_
    assert_allclose(model.decision_function(QUERIES), classifier.decision_function(vectorizer.transform(QUERIES)))


def test_default_model_stores_neither_texts_nor_word_order():
    saved = pickle.dumps(TextClassifier().fit(TEXTS, LABELS))
    assert TEXTS[0].encode() not in saved
    reversed_texts = [" ".join(reversed(text.split())) if text.isascii() else text for text in TEXTS]
    assert pickle.dumps(TextClassifier().fit(reversed_texts, LABELS)) == saved
    explanation = pickle.loads(saved).explain("penalty")
    assert [(document.row, document.text) for document in explanation.documents] == [(1, None)]
    assert str(explanation).endswith("row 1")


def test_fit_rejects_non_boolean_store_texts():
    with pytest.raises((TypeError, ValueError), match="store_texts must be"):
        TextClassifier(store_texts="no").fit(TEXTS, LABELS)


def join_words(word_ids):
    return [" ".join(f"w{word_id}" for word_id in row) for row in word_ids]


@pytest.mark.parametrize(("word_count", "edit_count"), [(25, 1), (25, 5), (5, 1), (60, 6)])
def test_near_duplicate_training_texts_do_not_inflate_confidence(word_count, edit_count):
    rng = np.random.default_rng(0)
    word_ids = rng.integers(2000, size=(800, word_count))
    y = rng.integers(4, size=500)
    copies = np.tile(word_ids[:500], (3, 1))
    copies[:, :edit_count] = rng.integers(2000, size=(1500, edit_count))
    model = TextClassifier().fit(join_words(copies), np.tile(y, 3))
    assert model.predict_proba(join_words(word_ids[500:])).max(axis=1).mean() < 0.35


def test_repeated_and_new_queries_are_both_calibrated():
    rng = np.random.default_rng(0)
    messages = join_words(rng.integers(2000, size=(600, 6)))
    message_labels = rng.integers(4, size=300)
    indices = rng.zipf(1.3, 2000) % 300
    texts = [f"{messages[index]} id{row}" for row, index in enumerate(indices)]
    y = message_labels[indices]
    model = TextClassifier().fit(texts[:1500], y[:1500])
    confidence = model.predict_proba(texts[1500:]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(texts[1500:], y[1500:]), abs=0.04)
    assert model.predict_proba(messages[300:]).max(axis=1).mean() < 0.37


def test_fit_time_is_linear_in_duplicate_count():
    messages = join_words(np.random.default_rng(0).zipf(1.3, (20, 5)))

    def measure_fit_seconds(copy_count):
        start = time.process_time()
        TextClassifier(n_jobs=1).fit(messages * copy_count, np.arange(20 * copy_count) % 2)
        return time.process_time() - start

    assert measure_fit_seconds(2000) < 20 * measure_fit_seconds(250)


def test_tokenize_ignores_invisible_characters_and_handles_tibetan():
    assert tokenize("Nike\u2122 hy\u00adphen") == ["nike", "hyphen"]
    assert tokenize("\u0f56\u0f7c\u0f51")


def test_fit_rejects_missing_label_in_list():
    with pytest.raises(TypeError, match="some are missing"):
        TextClassifier().fit(["one text", "two texts"], [np.nan, "s"])
