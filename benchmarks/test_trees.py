"""Benchmarks of fitting and prediction with in-memory trees."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn.tree
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import make_classification
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from benchmarks import trees
from fastml._kernels.tree.attribute_lists import build_numeric_list
from fastml._kernels.tree.depth_first import DepthFirstWorker, FeatureData
from fastml._kernels.tree.params import TreeConfig
from fastml._kernels.tree.tree_buffer import NODE_DTYPE, SPLIT_RECORD_BYTES, TreeBuffer
from fastml.datasets import make_agrawal
from fastml.tree import DecisionTreeClassifier
from fastml.tree._growth.training_data import GrowthParameters
from tests.real_data import get_shared_path

TABLE_NAMES = ("adult", "covertype_sample", "dna", "letter", "mushroom", "protein_homology", "satimage", "shuttle")


def make_agrawal_float32(n_rows):
    X, y = make_agrawal(n_rows, random_state=0)
    return X.astype(np.float32), y


def compare_fit_times(
    compare_runtimes, job, X, y, *, depth=None, weights=None, target=2, include_numpy=True, **report_options
):
    """Compare the fit times of fastml and the other libraries, and check that fastml's training accuracy is as high."""
    baselines = {"scikit-learn": trees.fit_scikit_learn, "ydf": trees.fit_ydf}
    # XGBoost has no exact multiclass tree.
    if y.max() == 1:
        baselines["XGBoost"] = trees.fit_xgboost
    scores = {}

    def check_result(predict, name):
        scores[name] = np.mean(predict(X[:50_000]) == y[:50_000])
        assert scores["fastml"] >= scores[name] - 0.005

    compare_runtimes(
        job,
        partial(trees.fit_fastml, X, y, depth, weights),
        {name: partial(fit, X, y, depth, weights) for name, fit in baselines.items()},
        unranked={"numpy": (partial(trees.fit_numpy, X, y, depth), 1)} if include_numpy else None,
        check=check_result,
        target=target,
        **report_options,
    )


@pytest.mark.parametrize("depth", [None, 10])
def test_agrawal(compare_runtimes, depth):
    compare_fit_times(
        compare_runtimes,
        f"Fit a tree, Agrawal 1M rows, depth {depth or 'unlimited'}",
        *make_agrawal_float32(1_000_000),
        depth=depth,
        target=5,
        rounds=2,
    )


@pytest.mark.parametrize("name", TABLE_NAMES)
def test_tables(compare_runtimes, name):
    table = pd.read_csv(get_shared_path(f"tables/{name}.csv.gz"))
    columns = [
        column if pd.api.types.is_numeric_dtype(column) else column.factorize(sort=True)[0]
        for _, column in table.items()
    ]
    X = np.column_stack(columns[:-1]).astype(np.float32)
    y = np.unique(columns[-1], return_inverse=True)[1]
    compare_fit_times(
        compare_runtimes,
        f"Fit a tree, {name}",
        X,
        y,
        include_numpy=X.size < 1e6,
        charted=name in ("covertype_sample", "letter"),
    )


def test_raw_adult(compare_runtimes):
    X = pd.read_csv(get_shared_path("tables/adult.csv.gz"))
    y = X.pop("income")
    text_columns = make_column_selector(dtype_exclude="number")
    pipeline = make_pipeline(
        make_column_transformer((OrdinalEncoder(), text_columns), remainder="passthrough"),
        sklearn.tree.DecisionTreeClassifier(),
    )

    def check_result(model, name):
        assert model.score(X, y) > 0.999

    compare_runtimes(
        "Fit a tree, Adult's raw DataFrame",
        partial(DecisionTreeClassifier().fit, X, y),
        {"scikit-learn pipeline": partial(pipeline.fit, X, y)},
        check=check_result,
        target=5,
    )


@pytest.mark.parametrize("variant", ["sample weights", "missing values", "26 classes", "1,000 columns"])
def test_harder_fits(compare_runtimes, variant):
    rng = np.random.default_rng(0)
    X, y = make_agrawal_float32(200_000)
    weights = None
    if variant == "sample weights":
        weights = rng.uniform(0.1, 2, len(y)).astype(np.float32)
    elif variant == "missing values":
        X[rng.random(X.shape) < 0.1] = np.nan
    elif variant == "26 classes":
        X, y = make_classification(50_000, 16, n_informative=10, n_classes=26, random_state=0)
    else:
        X, y = make_classification(5000, 1000, n_informative=20, random_state=0)
    job = f"Fit a tree, {len(X):,} rows, {variant}"
    compare_fit_times(
        compare_runtimes, job, X.astype(np.float32), y, weights=weights, include_numpy=False, charted=False
    )


@pytest.mark.parametrize(("n_rows", "n_calls", "target"), [(1_000_000, 1, 2.5), (1, 2000, 5)])
def test_predict(compare_runtimes, n_rows, n_calls, target):
    X, y = make_agrawal_float32(200_000)
    queries = make_agrawal(n_rows * n_calls, random_state=1)[0].astype(np.float32)
    fastml_predict = trees.fit_fastml(X, y, None, None)
    baseline_predict = trees.fit_scikit_learn(X, y, None, None)
    expected = baseline_predict(queries)

    def check_result(predictions, name):
        assert np.mean(np.concatenate(predictions) == expected) > 0.98

    def make_call_loop(predict):
        return lambda: [predict(rows) for rows in queries.reshape(n_calls, n_rows, -1)]

    job = "Predict with a tree, " + ("1M rows" if n_calls == 1 else f"{n_calls:,} calls of one row")
    compare_runtimes(
        job,
        make_call_loop(fastml_predict),
        {"scikit-learn": make_call_loop(baseline_predict)},
        check=check_result,
        target=target,
    )


def test_gini_scan(compare_runtimes):
    """Time one single-threaded scan of one sorted attribute list, including the split sampling that precedes it."""
    X, y = make_agrawal_float32(1_000_000)
    n_rows = len(y)
    parameters = GrowthParameters(
        n_classes=2,
        uses_entropy=False,
        max_depth=1,
        max_features=0,
        min_samples_split=2,
        min_samples_leaf=1,
        min_weight_leaf=0,
        min_gain=0,
    )
    config = TreeConfig(parameters, n_rows, None)
    lists = np.empty((1, n_rows), np.uint64)
    build_numeric_list(config, X[:, 0], y.astype(np.int32), lists[0])
    feature_data = FeatureData(
        config,
        attribute_lists=lists,
        row_entries=lists[0],
        X_binned=np.empty((n_rows, 0), np.uint8),
        binned_column_indices=np.int32([-1]),
        n_bins=np.int32([0]),
        missing_bins=np.int32([-1]),
        is_categorical=np.uint8([0]),
    )
    worker = DepthFirstWorker(feature_data, lists[0])
    root = np.zeros(1, NODE_DTYPE)
    root["n_rows"] = n_rows
    tree = TreeBuffer(config, root, np.bincount(y).astype(float))
    active_features = np.uint8([1])
    split = np.empty(SPLIT_RECORD_BYTES, np.uint8)
    labels = y[X[:, 0].argsort(kind="stable")]
    values = np.sort(X[:, 0])

    def scan_with_fastml():
        worker.search_node(tree, 0, active_features, split)
        return split[:8].view(np.float64)[0]  # The cost is the record's first field.

    def scan_with_numpy():
        return len(y) - (trees.compute_gini_scores(labels, 2) * (np.diff(values) > 0)).max()

    compare_runtimes(
        "The Gini scan alone, 1M sorted rows",
        scan_with_fastml,
        {"numpy": scan_with_numpy},
        check=lambda cost, name: np.testing.assert_allclose(cost, scan_with_numpy()),
        target=2,
        charted=False,
    )
