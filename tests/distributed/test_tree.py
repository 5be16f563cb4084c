import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal, assert_equal

from fastml import distributed, tree
from tests.distributed.clusters import make_sharded_array

PARAMETER_SETS = [
    {"max_depth": 6},
    {"max_depth": 5, "criterion": "entropy", "class_weight": "balanced", "min_impurity_decrease": 0.004},
    {"max_depth": 5, "max_features": 2, "random_state": 3, "categorical_features": [1, 4]},
    {"min_samples_leaf": 0.05, "min_weight_fraction_leaf": 0.06, "pruning": "mdl"},
    {"max_leaf_nodes": 7, "ccp_alpha": 0.001},
]


def assert_same_tree(model, local):
    assert_equal(model.tree_.arrays, local.tree_.arrays)
    assert (model.categories_, model.classes_.tolist()) == (local.categories_, local.classes_.tolist())


@pytest.mark.parametrize("seed", range(len(PARAMETER_SETS)))
def test_dask_array_gives_same_tree_as_local_fit(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.random(600), rng.integers(0, 5, (600, 9))])
    X[:, 7] = X[:, 2]  # Creates a tie between features in different shards.
    y = (X[:, 0] * 3 + X[:, 1] + X[:, 2] + rng.integers(0, 2, 600)).astype(int) % 3
    X[rng.random(X.shape) < 0.05 * (seed % 2)] = np.nan
    weights = rng.integers(0, 4, 600) * 0.1 if seed % 2 else None
    local = tree.DecisionTreeClassifier(**PARAMETER_SETS[seed]).fit(X, y, weights)
    dask_X = make_sharded_array(X, rng)
    with dask.config.set({"array.chunk-size": "1MB" if seed else "1kB"}):
        model = distributed.DecisionTreeClassifier(**PARAMETER_SETS[seed]).fit(
            dask_X, make_sharded_array(y, rng), weights
        )
    assert_same_tree(model, local)
    for method in "predict", "predict_proba", "apply":
        assert_array_equal(getattr(model, method)(dask_X).compute(), getattr(local, method)(X))
    assert (model.decision_path(dask_X) != local.decision_path(X)).nnz == 0


@pytest.mark.parametrize("y_is_column_name", [True, False])
def test_dask_frame_of_mixed_types_gives_same_tree_as_local_fit(y_is_column_name):
    rng = np.random.default_rng(0)
    n_rows = 800
    frame = pd.DataFrame(
        {
            "town": np.sort(rng.integers(40, size=n_rows)).astype(str),
            "label": rng.choice(["no", "yes", "maybe"], n_rows),
            "size": pd.Categorical(rng.choice([1, 5, 9], n_rows)),
            "when": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(999, size=n_rows), "D"),
            "late": np.where(np.arange(n_rows) < 500, np.nan, rng.random(n_rows)),
            "paid": rng.random(n_rows) < 0.5,
        }
    )
    # The filter empties one partition.
    dask_frame = (
        dd.from_pandas(frame.assign(row=range(n_rows)), npartitions=8)
        .query("row < 100 or row >= 200")
        .drop(columns="row")
    )
    frame = frame.drop(range(100, 200))
    local = tree.DecisionTreeClassifier(max_depth=5).fit(frame, "label")
    X = dask_frame if y_is_column_name else dask_frame.drop(columns="label")
    y = "label" if y_is_column_name else dask_frame["label"]
    model = distributed.DecisionTreeClassifier(max_depth=5).fit(X, y)
    assert_same_tree(model, local)
    assert tree.export_sql(model) == tree.export_sql(local)
    assert model.score(X, y) == local.score(frame, "label")
    pickled = pickle.dumps(model)
    assert b"distributed" not in pickled
    assert_same_tree(pickle.loads(pickled), local)


def test_level_split_in_several_passes_gives_same_tree_as_local_fit(monkeypatch):
    monkeypatch.setattr("fastml.distributed._tree._WORKING_BYTES", 2000)
    rng = np.random.default_rng(0)
    X = rng.random((60, 3))
    y = rng.integers(2, size=60)
    model = distributed.DecisionTreeClassifier().fit(make_sharded_array(X, rng), y)
    assert_same_tree(model, tree.DecisionTreeClassifier().fit(X, y))


@pytest.mark.parametrize("parameters", [{"pruning": "cv"}, {"algorithm": "sliq"}, {"memory_limit": "1GB"}])
def test_dask_fit_rejects_local_only_parameters_by_name(parameters):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=f"For Dask input, {next(iter(parameters))}"):
        distributed.DecisionTreeClassifier(**parameters).fit(make_sharded_array(np.eye(9), rng), np.arange(9))


def test_dask_frame_keeps_exact_values_order_and_weighted_frequencies():
    rng = np.random.default_rng(0)
    large_integers = rng.choice([-(2**62), 2**62], 90) + rng.integers(50, size=90)
    frame = pd.DataFrame(
        {
            "region": [f"region {row % 80}" for row in range(90)],
            "size": pd.Categorical(rng.choice(list("SML"), 90), list("SML"), ordered=True),
            "identifier": large_integers,
            "time": rng.permutation(large_integers).astype("M8[ns]"),
            "rooms": [1, 2] * 44 + ["3+", 1],
        }
    )
    labels = rng.integers(3, size=90)
    weights = rng.choice([1, 1, 1, 1, 3], 90)
    local = tree.DecisionTreeClassifier().fit(frame, labels, weights)
    with dask.config.set({"array.chunk-size": "1kB", "dataframe.convert-string": False}):
        dask_frame = dd.from_pandas(frame, npartitions=3)
        model = distributed.DecisionTreeClassifier().fit(dask_frame, labels, weights)
        assert_array_equal(model.apply(dask_frame).compute(), local.apply(frame))
    assert_same_tree(model, local)
    assert model._schema == local._schema
    assert model._threshold_residuals == local._threshold_residuals != {}


def test_dask_frame_with_numbers_as_text_is_rejected():
    frame = pd.DataFrame({"income": [f"{row}.5" for row in range(50)] + ["#DIV/0!"], "label": np.arange(51) % 2})
    with pytest.raises(ValueError, match=r"Column 'income'.*'#DIV/0!' in row 50"):
        distributed.DecisionTreeClassifier().fit(dd.from_pandas(frame, npartitions=3), "label")
