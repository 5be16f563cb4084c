"""Columns of vectors, tensors and labels of object dtype read like plain arrays."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from fastml.cluster import KMeans
from fastml.metrics import pairwise_distances, silhouette_score
from fastml.neighbors import KNeighborsClassifier, NearestNeighbors
from fastml.text import CRCClassifier, GuidedLRCClassifier
from fastml.tree import DecisionTreeClassifier
from tests.subprocess_utils import run_script

VECTORS = np.eye(6) + np.arange(6)[:, None] // 3
VECTOR_CONTAINERS = {
    "pandas series": pd.Series(list(VECTORS)),
    "pandas frame": pd.DataFrame({"embedding": VECTORS.tolist()}),
    "pandas frame with a scalar column": pd.DataFrame({"x": VECTORS[:, 0], "embedding": list(VECTORS[:, 1:])}),
    "polars array series": pl.Series("embedding", VECTORS),
    "polars list frame": pl.DataFrame({"embedding": VECTORS.tolist()}),
    "polars frame with a scalar column": pl.DataFrame({"x": VECTORS[:, 0], "embedding": VECTORS[:, 1:]}),
    "pyarrow array": pa.array(VECTORS.tolist()),
    "pyarrow table": pa.table({"embedding": VECTORS.tolist()}),
    "object array": pd.Series(list(VECTORS)).to_numpy(),
    "bfloat16 tensors": list(torch.tensor(VECTORS, dtype=torch.bfloat16)),
}
CLASSIFIERS = [KNeighborsClassifier(1), DecisionTreeClassifier(), CRCClassifier(), GuidedLRCClassifier()]
OBJECT_LABELS = {
    "integers": pd.Series([7, 7, 7, 2**62 + 1, 2**62 + 1, 2**62], dtype=object),
    "booleans": pd.Series([True] * 3 + [False] * 3 + [None]).dropna(),
    "intervals": pd.cut(np.arange(6), 2),
}
MISSING_LABELS = {
    "pyarrow dictionary": pa.chunked_array([pa.array(["a", "a", None, "b", "b", "b"]).dictionary_encode()]),
    "polars enum": pl.Series(["a", "a", None, "b", "b", "b"], dtype=pl.Enum(["a", "b"])),
    "pandas boolean": pd.Series([True, True, None, False, False, False], dtype="boolean"),
    "list": ["a", "a", np.nan, "b", "b", "b"],
    "pyarrow table": pa.table({"y": pa.array(["a", "a", None, "b", "b", "b"]).dictionary_encode()}),
    "dates": np.array(["2020", "2020", "NaT", "2021", "2021", "2021"], "M8[D]"),
}


@pytest.mark.parametrize("X", VECTOR_CONTAINERS.values(), ids=VECTOR_CONTAINERS)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_column_of_vectors_reads_like_a_matrix(X):
    assert_allclose(pairwise_distances(X), pairwise_distances(VECTORS), rtol=1e-6)
    model = NearestNeighbors(n_neighbors=1).fit(X)
    assert model.n_features_in_ == 6
    for queries in X, VECTORS:
        assert_array_equal(model.kneighbors(queries)[1].ravel(), np.arange(6))


@pytest.mark.parametrize(("cell", "actual"), [([1.0], "length 1"), (None, "None")])
def test_irregular_vector_is_rejected_with_its_row(cell, actual):
    with pytest.raises(ValueError, match=f"Column 'v' of X must hold vectors of one length, 2; got {actual} at row 1"):
        KMeans(1).fit(pd.DataFrame({"v": [[0.0, 1.0], cell]}))


def test_text_cell_is_rejected_with_its_column_and_row():
    with pytest.raises(ValueError, match="Column 'income' of X must hold numbers; got '#DIV/0!' at row 1"):
        KMeans(1).fit(pd.DataFrame({"age": [1, 2], "income": ["3.5", "#DIV/0!"]}))


@pytest.mark.parametrize("classifier", CLASSIFIERS, ids=repr)
@pytest.mark.parametrize("y", OBJECT_LABELS.values(), ids=OBJECT_LABELS)
def test_object_labels_fit_predict_and_score(classifier, y):
    X = np.eye(6)
    model = clone(classifier).fit(X, y)
    assert model.predict(X).tolist() == list(y)
    assert model.score(X, y) == 1
    assert model.score(X, np.asarray(y)[::-1]) == 0


@pytest.mark.parametrize("classifier", CLASSIFIERS, ids=repr)
@pytest.mark.parametrize("y", MISSING_LABELS.values(), ids=MISSING_LABELS)
def test_missing_label_is_rejected_with_its_row(classifier, y):
    with pytest.raises(ValueError, match=r"y must have a label in every row.* at row 2"):
        clone(classifier).fit(VECTORS, y)


@pytest.mark.parametrize("degrees", [[[48.9, 2.4], [0, 0], [0, 1]], [[1.3, 103.8], [0, 0], [0, 1]]])
def test_haversine_rejects_degrees(degrees):
    model = NearestNeighbors(n_neighbors=1, metric="haversine")
    for function in (
        model.fit,
        clone(model).fit(np.radians([[90, 180], [-90, -180]], dtype=np.float32)).kneighbors,
        lambda X: pairwise_distances(X, metric="haversine"),
        lambda X: silhouette_score(X, [0, 1, 1], metric="haversine"),
    ):
        with pytest.raises(ValueError, match=r"Convert degrees with numpy\.radians"):
            function(degrees)


def test_array_api_dispatch_accepts_tensors_and_returns_tensor_distances():
    script = """
        import sklearn, torch
        from fastml import cluster, metrics, neighbors, tree
        sklearn.set_config(array_api_dispatch=True)
        X = torch.eye(4)
        y = torch.tensor([0, 0, 1, 1])
        print(type(metrics.pairwise_distances(X)).__name__, len(cluster.KMeans(2).fit_predict(X)))
        for model in neighbors.KNeighborsClassifier(1), tree.DecisionTreeClassifier():
            print(model.fit(X, y).score(X, y))
    """
    assert run_script(script, SCIPY_ARRAY_API="1") == ["Tensor", "4", "1.0", "1.0"]


def test_reordered_columns_with_integer_labels_are_rejected():
    table = pd.DataFrame(VECTORS[:, :2], columns=[2019, 2020])
    model = KMeans(2, random_state=0).fit(table)
    assert_array_equal(model.predict(table.to_numpy()), model.predict(table))
    with pytest.raises(ValueError, match="same order as in fit; got column 2020 at position 0"):
        model.predict(table[[2020, 2019]])


def test_saved_index_is_not_a_feature():
    table = pa.Table.from_pandas(pd.DataFrame({"x": [0.0, 1, 3]}, index=[70, 10, 20]))
    assert NearestNeighbors(n_neighbors=1).fit(table).feature_names_in_.tolist() == ["x"]
    assert pairwise_distances(table)[0].tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pl.DataFrame({"t": np.array([0, 1], "M8[ms]"), "x": [0.0, 0.0]}), "Column 't' of X must hold numbers"),
        (pl.DataFrame({"d": [Decimal("1.00000000000000000001"), Decimal("1.00000000000000000002")]}), "'d' of X"),
        (pd.Series([[2**60, 0.5], [2**60 + 1, 0.5]]), "float64 represents exactly"),
    ],
)
def test_conversion_that_loses_a_unit_or_merges_values_is_rejected(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pairwise_distances(X)


@pytest.mark.parametrize("classifier", CLASSIFIERS, ids=repr)
def test_continuous_decimal_target_is_rejected(classifier):
    with pytest.raises(ValueError, match="continuous"):
        clone(classifier).fit(VECTORS, [Decimal(index) / 10 for index in range(6)])
