"""Trees keep the exact values and the meaning of every column type, and notice when it changes."""

import datetime
import pickle
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_array_equal
from sklearn.model_selection import cross_validate

from fastml.tree import DecisionTreeClassifier
from fastml.tree._data.schema import decode_threshold
from tests.subprocess_utils import run_script

STEPS = np.arange(12)
LABELS = STEPS % 2
# Two groups of adjacent integers, which are too far apart for any offset to make them exact in float64.
LARGE_INTEGERS = np.where(STEPS < 6, -(2**62), 2**62) + STEPS
SIZES = ["XS", "S", "M", "L", "XL", "XXL"]


def write_dataset(table, directory):
    pyarrow.parquet.write_table(table, directory / "rows.parquet", row_group_size=5)
    return pyarrow.dataset.dataset(directory)


CONVERTERS = {
    "pyarrow": lambda table, _: table,
    "polars": lambda table, _: pl.from_arrow(table),
    "arrow-backed": lambda table, _: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas": lambda table, _: table.to_pandas(integer_object_nulls=True),
    "objects": lambda table, _: pd.DataFrame({"x": pd.Series(table["x"].to_pylist(), dtype=object)}),
    "dataset": write_dataset,
}
# Each is strictly increasing.
INCREASING_COLUMNS = {
    "int64": pa.array(LARGE_INTEGERS),
    "uint64": pa.array([2**64 - 12 + step for step in range(12)], pa.uint64()),
    "partly large": pa.array([*range(8), *range(2**53 - 1, 2**53 + 3)]),
    "timestamp": pa.array(LARGE_INTEGERS, pa.timestamp("ns")),
    "zoned timestamp": pa.array(LARGE_INTEGERS, pa.timestamp("ns", "Asia/Tokyo")),
    "year 9999": pa.array(253_402_300_000_000_000 + STEPS, pa.timestamp("us")),
    "duration": pa.array(LARGE_INTEGERS, pa.duration("ns")),
    "short duration": pa.array(STEPS - 6, pa.duration("us")),
    "time": pa.array(STEPS, pa.time64("us")),
    "date": pa.array(STEPS.astype(np.int32), pa.date32()),
    "decimal": pa.array([Decimal(30 + step) / 100 for step in range(12)], pa.decimal128(38, 2)),
    "long decimal": pa.array([Decimal(f"12345.1{step:020}") for step in range(12)]),
}


def fit_tree(X, y=LABELS, **parameters):
    return DecisionTreeClassifier(**parameters).fit(X, y)


@pytest.mark.parametrize("table_format", CONVERTERS)
@pytest.mark.parametrize("column_type", INCREASING_COLUMNS)
def test_adjacent_values_stay_distinct(column_type, table_format, tmp_path):
    column = INCREASING_COLUMNS[column_type]
    table = pa.table({"x": pa.concat_arrays([column, pa.nulls(1, column.type)])})
    labels = [*LABELS, 2]
    X = CONVERTERS[table_format](table, tmp_path)
    model = pickle.loads(pickle.dumps(fit_tree(X, labels)))
    assert model.predict(X).tolist() == model.predict(table).tolist() == labels


@pytest.mark.parametrize("column_type", [name for name in INCREASING_COLUMNS if name != "time"])
def test_decoded_threshold_agrees_with_predict(column_type):
    column = INCREASING_COLUMNS[column_type]
    table = pa.table({"x": column})
    values = column.to_numpy(zero_copy_only=False) if pa.types.is_temporal(column.type) else column.to_pylist()
    for row in range(9):
        model = fit_tree(table.take([row, row + 3]), [False, True])
        operator, threshold = decode_threshold(model._schema, model.tree_, model._threshold_residuals, 0)
        expected = [value >= threshold if operator == "<" else value > threshold for value in values]
        assert model.predict(table).tolist() == expected


@pytest.mark.parametrize(
    "X",
    [
        LARGE_INTEGERS[:, None],
        scipy.sparse.csr_array(LARGE_INTEGERS[:, None]),
        [[value, 0.5] for value in LARGE_INTEGERS.tolist()],
        pd.DataFrame({"x": LARGE_INTEGERS, "z": 0.5}),
        pd.DataFrame({"x": pd.array(LARGE_INTEGERS, "Int64")}),
        pl.DataFrame({"x": pl.Series([2**100 + step for step in range(12)], dtype=pl.Int128)}),
        LARGE_INTEGERS[:, None].astype("M8[ns]"),
        STEPS[:, None].astype("M8[D]"),
        STEPS[:, None].astype("m8[ns]"),
    ],
)
@pytest.mark.parametrize("algorithm", ["sprint", "flags"])
def test_containers_keep_exact_values(X, algorithm):
    assert_array_equal(fit_tree(X, algorithm=algorithm).predict(X), LABELS)


def test_long_column_of_large_integers_is_split_exactly_on_disk():
    X = 2**62 + np.random.default_rng(0).permutation(1_100_000)[:, None]
    labels = X[:, 0] > 2**62 + 600_001
    assert_array_equal(fit_tree(X, labels, max_depth=1, memory_limit="50MB").predict(X), labels)


def test_cross_validation_prunes_tree_of_large_integers():
    X = 2**62 + np.arange(200)[:, None]
    labels = np.arange(200) > 70
    assert_array_equal(fit_tree(X, labels, pruning="cv").predict(X), labels)


def test_decimals_that_cannot_be_distinguished_are_rejected():
    values = [Decimal("0." + "1" * 50 + digit) for digit in "12"]
    for categorical_features in None, ["x"]:
        with pytest.raises(ValueError, match="Column 'x' must hold numbers that a tree can distinguish"):
            fit_tree(pd.DataFrame({"x": values}), [0, 1], categorical_features=categorical_features)


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_decimal_is_compared_exactly_with_threshold(make_table):
    model = fit_tree(make_table({"x": [Decimal("0.34"), Decimal("0.36")]}), [0, 1])
    for text, expected in ("0.35", 0), ("0.35000000000000000001", 1):
        assert model.predict(make_table({"x": [Decimal(text)]})).item() == expected


@pytest.mark.parametrize(
    ("template", "description"),
    [
        ("{}.25", "numbers"),
        ("{}", "numbers"),
        ("$1,0{}.50", "numbers"),
        ("{}%", "numbers"),
        ("20{}-03-01", "dates"),
        ("31.12.20{}", "dates"),
        ("2024-03-01T10:{}:00Z", "dates"),
        ("Mar 1, 20{}", "dates"),
        ("9:{}", "dates"),
    ],
)
def test_numbers_and_dates_as_text_are_rejected_unless_declared(template, description):
    values = [template.format(number) for number in range(10, 50)]
    labels = np.arange(40) % 2
    with pytest.raises(ValueError, match=f"Column 'x'.* 40 distinct {description}.*categorical_features"):
        fit_tree(pd.DataFrame({"x": values}), labels)
    values[7] = "#DIV/0!"
    table = pd.DataFrame({"x": values})
    with pytest.raises(ValueError, match=r"Column 'x'.*first '#DIV/0!' in row 7"):
        fit_tree(table, labels)
    fit_tree(table, labels, categorical_features=["x"])
    fit_tree(table.astype("category"), labels)


def test_error_locates_text_cell_in_later_chunk_of_numbers():
    X = (np.arange(70_000) % 100).astype(object)[:, None].repeat(2, axis=1)
    X[69_000, 1] = "n/a"
    with pytest.raises(ValueError, match=r"Column 1 .*first 'n/a' in row 69000"):
        fit_tree(X, np.arange(70_000) % 2, categorical_features=[0])


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "3", "4"],
        [str(code) for code in range(40)] * 3,
        [1, 2, "3+", 4.0],
        [f"{code:05}" for code in range(9_998, 10_040)],
        [f"A{code}" for code in range(40)],
        [f"10.0.0.{code}" for code in range(40)],
        [b"a", b"b"],
        [uuid.UUID(int=0), uuid.UUID(int=1)],
    ],
)
def test_codes_fit_as_categories(values):
    table = pd.DataFrame({"x": values * 2})
    labels = np.arange(len(table)) % 2
    model = fit_tree(table, labels)
    assert (model.score(table, labels), model.is_categorical_.tolist()) == (1, [True])
    assert [model.predict(table[row : row + 1]).item() for row in range(2)] == [0, 1]


@pytest.mark.parametrize("table_format", ["pyarrow", "polars", "pandas", "arrow-backed", "dataset"])
def test_ordered_categories_are_split_in_order(table_format, tmp_path):
    def make_table(sizes):
        if table_format == "polars":
            return pl.DataFrame({"x": pl.Series(sizes, dtype=pl.Enum(SIZES))})
        table = pa.table(pd.DataFrame({"x": pd.Categorical(sizes, SIZES, ordered=True)}))
        return CONVERTERS[table_format](table, tmp_path)

    table = make_table(["S", "M", "L", "XL", None] * 2)
    labels = [0, 0, 1, 1, 2] * 2
    model = fit_tree(table, labels)
    assert fit_tree(table, labels, categorical_features=["x"]).categories_ == [["L", "M", "S", "XL"]]
    assert model.predict(make_table(SIZES)).tolist() == [0, 0, 0, 1, 1, 1]
    assert model.predict(pd.DataFrame({"x": ["XXL", "XS", "unknown", None]})).tolist() == [1, 0, 2, 2]


def test_weights_count_as_repeated_rows_in_category_frequencies():
    table = pd.DataFrame({"x": [f"region {index}" for index in range(40)]})
    labels = np.arange(40) % 2
    weights = np.arange(40) % 3
    weighted = DecisionTreeClassifier().fit(table, labels, weights)
    repeated = fit_tree(table.loc[table.index.repeat(weights)], labels.repeat(weights))
    assert weighted.categories_ == repeated.categories_ != [[]]
    assert_array_equal(weighted.predict_proba(table), repeated.predict_proba(table))
    assert fit_tree(table, labels, class_weight={0: 5, 1: 5}).categories_ == [[]]


def test_time_zone_may_change_but_not_appear_or_disappear():
    times = pd.date_range("2024-01-01", periods=12, freq="h")
    naive = pd.DataFrame({"x": times})
    zoned = pd.DataFrame({"x": times.tz_localize("UTC")})
    assert_array_equal(fit_tree(zoned).predict(pd.DataFrame({"x": zoned.x.dt.tz_convert("Asia/Tokyo")})), LABELS)
    for training, test in (naive, zoned), (zoned, naive):
        with pytest.raises(TypeError, match=r"Column 'x' must hold timestamps with.* a time zone, as in fit"):
            fit_tree(training).predict(test)


@pytest.mark.parametrize(
    ("training", "test"),
    [
        (STEPS / 10, np.float32(STEPS / 10)),
        (np.float32(STEPS / 10), STEPS / 10),
        (LABELS == 1, LABELS),
        (LABELS, LABELS == 1),
        ([f"{step:03}" for step in STEPS], STEPS),
        (STEPS.astype(str), STEPS.astype(float)),
    ],
)
def test_categories_match_after_change_of_dtype(training, test):
    model = fit_tree(pd.DataFrame({"x": training}), categorical_features=["x"])
    assert_array_equal(model.predict(pd.DataFrame({"x": test})), LABELS)


@pytest.mark.parametrize(
    ("training", "test"), [(["07", "7"], [7]), ([1e9, 1e9 + 1], np.float32([1e9])), ([True, False], [2])]
)
def test_ambiguous_change_of_dtype_is_rejected(training, test):
    model = fit_tree(pd.DataFrame({"x": training}), [0, 1], categorical_features=["x"])
    with pytest.raises((TypeError, ValueError), match="Column 'x'"):
        model.predict(pd.DataFrame({"x": test}))


def test_columns_are_matched_by_names_that_are_not_strings():
    table = pd.DataFrame({5: LABELS, "a": 0})
    model = fit_tree(table)
    assert_array_equal(model.predict(table[["a", 5]]), LABELS)
    assert_array_equal(model.predict(pd.DataFrame(table.to_numpy())), LABELS)
    with pytest.raises(ValueError, match=r"missing: \['5'\]"):
        model.predict(table.rename(columns={5: 6}))


@pytest.mark.parametrize("index_name", [None, "__null_dask_index__", "row_id"])
def test_saved_index_is_not_a_feature(index_name, tmp_path):
    table = pa.table(pd.DataFrame({"x": LABELS}, pd.Index(STEPS**2, name=index_name)))
    for X in table, write_dataset(table, tmp_path):
        assert fit_tree(X).feature_names_in_.tolist() == ["x"]


ARROW_COLUMNS = [
    pa.array([0, 1], pa.uint8()),
    pa.array(np.float16([0, 1])),
    pa.array([0, 86_400_000], pa.date64()),
    pa.array([0, 1], pa.time32("s")),
    pa.array([0, 1], pa.time64("ns")),
    *(pa.array([0, 1], dtype(9, 2)) for dtype in (pa.decimal32, pa.decimal64, pa.decimal256)),
    *(pa.array(["a", "b"], dtype) for dtype in (pa.string_view(), pa.large_string(), pa.binary(1), pa.json_())),
    pa.array([bytes(16), bytes([1] * 16)], pa.uuid()),
    pa.RunEndEncodedArray.from_arrays([1, 2], [0.5, 1.5]),
    pa.array(pd.period_range("2024-01", periods=2, freq="M")),
    pa.array(pd.interval_range(0, 2)),
    pa.array([[0, 1], [0, 2]], pa.list_(pa.float32(), 2)),
    pa.array([[0, 1], None]),
]
TABLES = [
    *(pa.table({"x": column}) for column in ARROW_COLUMNS),
    *(pd.DataFrame({"x": pd.arrays.ArrowExtensionArray(column)}) for column in ARROW_COLUMNS),
    *(
        pl.DataFrame({"x": pl.Series([0, 1]).cast(dtype)})
        for dtype in (pl.UInt128, pl.Float16, pl.Time, pl.Date, pl.Duration("ms"), pl.Binary, pl.Boolean)
    ),
    pl.DataFrame({"x": np.eye(2)}),
    pl.DataFrame({"x": [[0.5], None]}),
    pl.DataFrame({"x": pl.Series([uuid.UUID(int=0), uuid.UUID(int=1)], dtype=pl.Object)}),
    pl.Series(np.eye(2)),
    pd.Series(list(np.eye(2))),
    pd.DataFrame({"x": list(np.eye(2)), "z": "a"}),
    pd.DataFrame({"x": pd.period_range("2024-01", periods=2, freq="M")}),
    pd.DataFrame({"x": pd.period_range("2024-01", periods=2, freq="M").astype(object)}),
    pd.DataFrame({"x": pd.interval_range(0, 2)}),
    pd.DataFrame({"x": pd.cut([0, 1], 2)}),
    pd.DataFrame({"x": pd.arrays.SparseArray([0, 1])}),
    pd.DataFrame({"x": [datetime.time(9), datetime.time(17)]}),
]


@pytest.mark.parametrize("table", TABLES)
def test_dtype_fits_and_predicts(table):
    assert fit_tree(table, [0, 1]).predict(table).tolist() == [0, 1]


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_column_of_nulls_fits_and_predicts(make_table):
    model = fit_tree(make_table({"x": ["a", None], "z": [None, None], "w": [np.nan] * 2}), [0, 1])
    assert model.predict(make_table({"x": [None], "z": ["new"], "w": ["new"]})).tolist() == [1]


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("values", [[{"a": 1}, {"a": 2}], [["a"], ["b"]], [[1], [1, 2]], [[[1]], [[2]]]])
def test_nested_dtype_is_rejected(make_table, values):
    with pytest.raises(TypeError, match="Column 'x'"):
        fit_tree(make_table({"x": values}), [0, 1])


def test_labels_may_be_objects_but_not_null():
    for labels in pd.Series(LABELS, dtype=object), pd.Series(LABELS == 1, dtype=object), pd.cut(LABELS, 2):
        assert fit_tree(STEPS[:, None], labels).predict(STEPS[:, None]).tolist() == list(labels)
    table = pa.table({"x": range(3), "y": pa.array(["a", None, "b"]).dictionary_encode()})
    for labels in table["y"], "y":
        with pytest.raises((TypeError, ValueError), match=r"missing|null"):
            fit_tree(table, labels)


def test_only_sample_weight_is_routed_metadata():
    model = DecisionTreeClassifier()
    assert not hasattr(model, "set_predict_request")
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        cross_validate(model, STEPS[:, None], LABELS, cv=2, params={"sample_weight": STEPS + 1}, error_score="raise")
    assert model.fit(STEPS[:, None], LABELS).is_categorical_ is None


def test_search_of_many_categories_and_classes_is_interruptible():
    script = """
        from fastml.tree import DecisionTreeClassifier
        X, y = np.random.default_rng(0).integers(0, [[4000], [1500]], (2, 100_000))
        for algorithm in "sprint", "flags":
            model = DecisionTreeClassifier(categorical_features=[0], algorithm=algorithm)
            print(is_interrupted(lambda: model.fit(X[:, None], y)))
    """
    assert run_script(script) == ["True"] * 2
