"""The models in the saved fixtures, and the outputs that are recorded with each.

python -m tests.saved.models tests/saved/format_N   # writes only the fixtures that the directory lacks
"""

import datetime
import gzip
import pickle
import sys
from decimal import Decimal
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from fastml import cluster, distributed, neighbors, neural, text, tree

N_QUERIES = 9


def make_table_of_all_column_types(rng, n_rows):
    """Return a data frame with one column of each type that a tree reads. Most have missing values."""
    start = datetime.datetime(2020, 1, 1)
    offsets = [datetime.timedelta(seconds=int(seconds)) for seconds in rng.integers(10**8, size=3 * n_rows)]
    time_zone = datetime.timezone(datetime.timedelta(hours=8))
    columns = {
        "float": rng.standard_normal(n_rows),
        "float32": rng.standard_normal(n_rows).astype(np.float32),
        "integer": rng.integers(-1000, 1000, n_rows),
        "integer_category": rng.integers(6, size=n_rows),
        "boolean": rng.random(n_rows) < 0.5,
        "text": rng.choice(np.array(["red", "green", "blue", "青", None]), n_rows),
        "category": pd.Categorical(rng.choice(["small", "medium", "large"], n_rows)),
        "decimal": [Decimal(int(cents)) / 100 for cents in rng.integers(10_000, size=n_rows)],
        "date": [(start + offset).date() for offset in offsets[:n_rows]],
        "timestamp": [start + offset for offset in offsets[n_rows : 2 * n_rows]],
        "zoned_timestamp": [(start + offset).replace(tzinfo=time_zone) for offset in offsets[2 * n_rows :]],
        "duration": pd.to_timedelta(rng.integers(10**7, size=n_rows), "ms"),
        "all_null": [None] * n_rows,
    }
    table = pd.DataFrame(columns)
    for name in "float", "timestamp", "duration":
        table.loc[rng.random(n_rows) < 0.1, name] = None
    return table


def fit_models():
    """Return {fixture name: (fitted model, queries)}."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=60)
    X = np.abs(rng.standard_normal((60, 5)) + 3 * np.eye(5)[y])
    names = np.array(["a", "b", "c"])[y]
    sparse = csr_array(X * (X > 1))
    shards = da.from_array(X, chunks=(40, 5))
    blobs = rng.integers(0, 250, (60, 6))[rng.integers(60, size=6000)] + rng.integers(0, 6, (6000, 6))
    blobs = np.tile(blobs.astype(np.uint8), 40)
    table = pd.DataFrame({"size": X[:, 0], "kind": np.where(X[:, 1] > 2, names, None)})
    table["when"] = pd.Timestamp("2020") + pd.to_timedelta(X[:, 2].round(1), "D")
    texts = [f"{name * 3} word{int(row[0])} 词{int(row[1])}" for name, row in zip(names, X, strict=True)]
    cluster_index = neighbors.ClusterIndex(n_probe=2, enhance=True)
    cases = {
        "nearest": (neighbors.NearestNeighbors(), X.astype(np.float32), None),
        "nearest_sparse": (neighbors.NearestNeighbors(metric="cosine"), sparse, None),
        "nearest_coded": (neighbors.NearestNeighbors(algorithm=neighbors.ClusterIndex()), blobs, None),
        "transformer": (neighbors.KNeighborsTransformer(), X, None),
        "classifier": (neighbors.KNeighborsClassifier(algorithm=cluster_index), X, names),
        "classifier_cv": (neighbors.KNeighborsClassifierCV([1, 3]), X, np.column_stack([y, y > 0])),
        "regressor": (neighbors.KNeighborsRegressor(), X, X[:, 0]),
        "k_means": (cluster.KMeans(3, random_state=0), X, None),
        "canopy": (cluster.Canopy(), X, None),
        "density_canopy": (cluster.DensityCanopy(), X, None),
        "spanning_tree": (cluster.MSTClustering(3), X, None),
        "tree": (tree.DecisionTreeClassifier(), table, names),
        "cnd": (text.CNDLRCClassifier(), sparse, names),
        "ccnd": (text.CCNDLRCClassifier(), X, names),
        "crc": (text.CRCClassifier(), sparse, names),
        "src": (text.SRCClassifier(), X, names),
        "guided": (text.GuidedLRCClassifier(), sparse, names),
        "text": (text.TextClassifier(store_texts=True), texts, names),
        "codes": (neural.NeuralCodes(epochs=20, device="cpu", random_state=0), X, y),
        "ndc_knn": (neural.NDCKNNClassifier(epochs=20, device="cpu", random_state=0), X, names),
        "sharded_nearest": (distributed.NearestNeighbors(), shards, None),
        "sharded_classifier": (distributed.KNeighborsClassifier(), shards, names),
        "sharded_k_means": (distributed.KMeans(3, random_state=0), shards, None),
        "sharded_tree": (distributed.DecisionTreeClassifier(), shards, names),
    }
    models = {
        name: (model.fit(rows, labels), _to_plain_queries((X if rows is shards else rows)[:N_QUERIES]))
        for name, (model, rows, labels) in cases.items()
    }

    images = rng.random((60, 1, 12, 12), np.float32) + y[:, None, None, None].astype(np.float32)
    cnn = neural.NeuralCodes("cnn", epochs=2, device="cpu", random_state=0)
    models["codes_cnn"] = cnn.fit(images, y), images[:N_QUERIES]

    # Random labels make the tree split on every column that has values.
    typed_table = make_table_of_all_column_types(rng, 900)
    typed_tree = tree.DecisionTreeClassifier(categorical_features=["integer_category"], random_state=0)
    typed_tree.fit(typed_table[:600], rng.integers(3, size=600))
    models["tree_column_types"] = typed_tree, _to_plain_queries(typed_table[600:])
    return models


def _to_plain_queries(queries):
    """Convert `queries` to numpy and built-in types, so that a fixture does not depend on pandas or scipy."""
    if isinstance(queries, pd.DataFrame):
        return {name: _to_plain_column(column) for name, column in queries.items()}
    return queries.toarray() if isinstance(queries, csr_array) else queries


def _to_plain_column(column):
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        return np.array([timestamp.to_pydatetime() for timestamp in column])
    return column.to_numpy()


def get_outputs(model, queries):
    """Return the results of every query method that `model` has, as a list of arrays."""
    if isinstance(queries, dict):
        queries = pd.DataFrame(queries)
    outputs = []
    for method in "predict", "predict_proba", "decision_function", "kneighbors", "transform":
        if hasattr(model, method):
            result = getattr(model, method)(queries)
            outputs += result if isinstance(result, list | tuple) else [result]
    if hasattr(model, "labels_for"):
        outputs.append(model.labels_for(9))
    if hasattr(model, "explain"):
        outputs.append(np.array([document.text for document in model.explain(queries[0]).documents]))
    return [output.toarray() if hasattr(output, "toarray") else output for output in outputs]


def write_missing_fixtures(output_directory):
    output_directory.mkdir(exist_ok=True)
    for name, (model, queries) in fit_models().items():
        path = output_directory / f"{name}.pickle.gz"
        if not path.exists():
            content = pickle.dumps((model, queries, get_outputs(model, queries)), protocol=4)
            path.write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    write_missing_fixtures(Path(sys.argv[1]))
