"""Trees on data frames and datasets of mixed types, in memory and out of core."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from fastml.tree import DecisionTreeClassifier
from tests.subprocess_utils import run_script
from tests.tree.data_generators import assert_same_tree, make_mixed_table

TABLE, LABELS = make_mixed_table(np.random.default_rng(0), 1500)
MODEL = DecisionTreeClassifier().fit(TABLE, LABELS)


def write_dataset(table, directory):
    pyarrow.parquet.write_table(pa.table(table), directory / "rows.parquet", row_group_size=400)
    return pyarrow.dataset.dataset(directory)


CONVERTERS = {
    "pyarrow": lambda table, _: pa.table(table),
    "polars": lambda table, _: pl.from_arrow(pa.table(table)),
    "dataset": write_dataset,
    "saved index": lambda table, directory: write_dataset(table.set_axis(np.argsort(LABELS)), directory),
    "record batch": lambda table, _: pa.table(table).combine_chunks().to_batches()[0],
    "objects": lambda table, _: table.astype(object),
    "nullable": lambda table, _: table.astype({"price": "Float32", "count": "Int64", "town": "string"}),
    "arrow-backed": lambda table, _: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "categorical": lambda table, _: table.astype({"town": "category", "day": "M8[s]", "moment": "M8[ns]"}),
    "polars types": lambda table, _: pl.from_arrow(pa.table(table)).cast({"town": pl.Categorical, "day": pl.Date}),
    "dictionary": lambda table, _: pa.table(table.astype({"town": "category"})),
}


@pytest.mark.parametrize("table_format", CONVERTERS)
def test_tree_is_independent_of_table_format(table_format, tmp_path):
    table = CONVERTERS[table_format](TABLE.assign(label=np.array(["a", "b", "c"])[LABELS]), tmp_path)
    assert_same_tree(MODEL, DecisionTreeClassifier().fit(table, "label"))
    assert_array_equal(MODEL.apply(table), MODEL.apply(TABLE))


def test_apply_matches_training_leaf_sizes_for_any_column_order_and_batch_size():
    is_leaf = ~MODEL.tree_.is_split
    assert_array_equal(np.bincount(MODEL.apply(TABLE))[is_leaf], MODEL.tree_.n_node_samples[is_leaf])
    assert_array_equal(MODEL.apply(TABLE.iloc[:, ::-1]), MODEL.apply(TABLE))
    assert_array_equal([MODEL.apply(TABLE[row : row + 1])[0] for row in range(60)], MODEL.apply(TABLE[:60]))


def test_unseen_category_goes_to_larger_child():
    for majority_class in "ab":
        model = DecisionTreeClassifier().fit(
            pd.DataFrame({"x": ["a", "b", majority_class]}), ["a", "b", majority_class]
        )
        assert model.predict(pd.DataFrame({"x": ["new", None]})).tolist() == [majority_class] * 2


@pytest.mark.parametrize(
    ("changed_table", "message"),
    [
        (TABLE.drop(columns="town"), r"missing: \['town'\]"),
        (TABLE.rename(columns={"town": "city"}), r"'town'.*'city'"),
        (TABLE.assign(town=1), "'town' must hold text, as in fit; got numbers"),
        (TABLE.assign(price="1.5"), "'price' must hold numbers, as in fit; got text"),
        (TABLE.assign(day="2020-01-01"), "'day' must hold dates, as in fit; got text"),
        (TABLE.assign(member="yes"), "'member' must hold booleans, as in fit; got text"),
        (TABLE.assign(count=np.inf), "'count' of X contains infinity"),
    ],
)
def test_predict_error_names_changed_column(changed_table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MODEL.predict(changed_table)


@pytest.mark.parametrize("values", [[datetime.time(1), 1], [[1], [2, 3]], [{}, {}], [1j, 2j]])
def test_fit_rejects_mixed_and_unsupported_value_types(values):
    with pytest.raises(TypeError, match="Column 'x'"):
        DecisionTreeClassifier().fit(pd.DataFrame({"x": values}), [0, 1])


def test_fit_accepts_durations_decimals_empty_columns_and_large_integer_labels():
    table = pd.DataFrame(
        {
            "wait": pd.to_timedelta([1, 2, 50, 60], unit="s"),
            "grade": [Decimal(1), Decimal(2)] * 2,
            "note": pd.Series([None] * 4, dtype="string"),
            "label": pd.Series([2**60, 2**60, 2**60 + 1, 2**60 + 1], dtype=object),
        }
    )
    model = DecisionTreeClassifier(categorical_features=["grade"]).fit(table, "label")
    assert (model.classes_.tolist(), model.score(table.assign(note="new"), "label")) == ([2**60, 2**60 + 1], 1)


def test_column_of_unique_identifiers_is_never_split():
    table = TABLE.assign(id=[f"row {row}" for row in range(len(TABLE))])
    model = DecisionTreeClassifier().fit(table, LABELS)
    assert (model.feature_importances_[-1], model.categories_[-1]) == (0, [])
    assert_array_equal(model.predict(table), MODEL.predict(TABLE))


def test_insufficient_memory_limit_is_rejected_before_reading_data():
    with pytest.raises(ValueError, match=r"at least 72MB .*4 bytes per row"):
        DecisionTreeClassifier(memory_limit="50MB").fit(np.broadcast_to(0.0, (10**7, 9)), None)


def test_fit_respects_memory_limit_and_removes_temporary_files(tmp_path):
    script = f"""
        import gc, resource
        from fastml.datasets import make_agrawal
        from fastml.tree import DecisionTreeClassifier
        X, y = make_agrawal(1_500_000, random_state=0)
        model = DecisionTreeClassifier(max_depth=6, memory_limit="64MB", temp_dir={str(tmp_path)!r})

        def has_no_temporary_files():
            gc.collect()
            return not os.listdir(model.temp_dir) and model.temp_dir not in open("/proc/self/maps").read()

        print(measure_peak_anonymous_memory(lambda: model.fit(X, y)) < 64, has_no_temporary_files())
        expected_counts = DecisionTreeClassifier(max_depth=6).fit(X, y).tree_.class_counts
        print(np.array_equal(model.tree_.class_counts, expected_counts))
        model.set_params(max_depth=None, algorithm="flags")
        print(is_interrupted(lambda: model.fit(X, y)), has_no_temporary_files())
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000_000, 20_000_000))
        try:
            model.fit(X, y)
        except OSError as error:
            print("temp_dir" in str(error))
        print(has_no_temporary_files(), model.get_depth() == 6)
    """
    assert run_script(script) == ["True"] * 8


def test_big_endian_frame_gives_same_thresholds():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(len(LABELS), 3)), columns=list("abc"))
    models = [DecisionTreeClassifier().fit(X, LABELS) for X in (frame, frame.astype(">f8"))]
    assert_array_equal(models[0].tree_.threshold, models[1].tree_.threshold)
