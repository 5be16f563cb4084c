"""The exported SQL returns the model's predictions in SQLite, DuckDB and PostgreSQL."""

import datetime
import gzip
import pickle
import re
import sqlite3
from decimal import Decimal
from functools import partial
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fastml.tree import DecisionTreeClassifier, export_sql
from tests.tree.data_generators import make_mixed_table, make_numeric_data
from tests.tree.postgresql_server import connect_to_private_server, find_binary_directory
from tests.tree.sql_engines import evaluate_in_duckdb, evaluate_in_postgresql, evaluate_in_sqlite

N_VALUES = 60
STEPS = np.cumsum(np.random.default_rng(0).integers(1, 4, N_VALUES)).tolist()
OFFSETS = [step - STEPS[N_VALUES // 2] for step in STEPS]
TEXTS = [
    *["", " ", "a", "A", "a ", "O'Neil", 'say "hi"', "back\\slash", "\\", "x'); --", "/*", "line\nbreak", "%s", "?"],
    *["007", "7", "7.0", "1e3", "NaN", "NULL", "true", "2020-01-01", "2020-01-01 00:00:00", "é", "e\u0301", "😀"],
]


def make_timestamps(step, unit, time_zone=None, center="2021-11-07"):
    """Return timestamps that are multiples of `step` units from `center`, by default a day that ends summer time."""
    counts = np.datetime64(center, unit).astype(np.int64) + step * np.array(OFFSETS)
    return pa.array(counts, pa.timestamp(unit, time_zone))


def make_decimals(base, exponent, precision):
    return pa.array([Decimal(f"{base + offset}e{exponent}") for offset in OFFSETS], pa.decimal128(precision, -exponent))


COLUMNS = {
    "float64": pa.array([np.nan, *np.divide(OFFSETS, 10)]),
    "adjacent float64": pa.array(0.1 + np.spacing(0.1) * np.array(OFFSETS)),
    "large float64": pa.array(1e18 + 128.0 * np.array(OFFSETS)),
    "float32": pa.array(np.float32([np.nan, *np.divide(OFFSETS, 10)])),
    "adjacent float32": pa.array(np.float32(0.1) + np.spacing(np.float32(0.1)) * np.float32(OFFSETS)),
    "large float32": pa.array(np.float32(2**60) + np.float32(2**37) * np.float32(OFFSETS)),
    "int8": pa.array(OFFSETS, pa.int8()),
    "integers near 2**53": pa.array([2**53 + offset for offset in OFFSETS]),
    "large int64": pa.array([1_700_000_000_000_000_000 + offset for offset in OFFSETS]),
    "sparse large int64": pa.array([1_700_000_000_000_000_000 + 150 * offset for offset in OFFSETS]),
    "extreme int64": pa.array([sign * (2**63 - step) for step in STEPS[:30] for sign in (1, -1)]),
    "uint64": pa.array([2**64 - step for step in STEPS], pa.uint64()),
    "decimal": make_decimals(0, -2, 10),
    "wide decimal": make_decimals(10**30, -30, 38),
    "30-digit decimal": make_decimals(9 * 10**29, 0, 30),
    "boolean": pa.array([True, False] * 4),
    "text": pa.array(TEXTS * 7),
    "dictionary": pa.array(TEXTS * 7).dictionary_encode(),
    "ordered": pa.array(pd.Categorical(TEXTS * 4, TEXTS, ordered=True)),
    "uuid": pa.array([UUID(int=step << 100).bytes for step in STEPS[:11]] * 3, pa.uuid()),
    "bytes": pa.array([b"", b"a", b"\0", b"\xff'", b"\\x61", b"ab", b"A"] * 4),
    "date": pa.array([datetime.date(1970, 1, 1) + datetime.timedelta(offset) for offset in OFFSETS]),
    "seconds": make_timestamps(1, "s"),
    "hours": make_timestamps(3600, "s"),
    "milliseconds": make_timestamps(130, "ms"),
    "microseconds": make_timestamps(170, "us"),
    "microseconds before 1970": make_timestamps(1, "us", center="1950-01-01"),
    "microseconds in 2500": make_timestamps(1, "us", center="2500-01-01"),
    "nanoseconds": make_timestamps(70, "ns"),
    "UTC": make_timestamps(3_600_000_000, "us", "UTC"),
    "New York": make_timestamps(1_200_000_000, "us", "America/New_York"),
    "St Johns": make_timestamps(1, "us", "America/St_Johns"),
    "Kathmandu": make_timestamps(70, "ns", "Asia/Kathmandu"),
    "time": pa.array([43_200_000_000 + 250_000 * offset for offset in OFFSETS], pa.time64("us")),
    "duration": pa.array(OFFSETS, pa.duration("us")),
    "long duration": pa.array([offset * 10**12 + 1 for offset in OFFSETS], pa.duration("us")),
}
# The columns whose values an engine cannot store.
UNSUPPORTED_COLUMNS = {
    "sqlite": {"uint64", "wide decimal", "30-digit decimal"},
    "duckdb": set(),
    "postgresql": {"nanoseconds", "Kathmandu"},
}


@pytest.fixture(scope="module")
def postgresql_connection():
    binary_directory = find_binary_directory()
    if binary_directory is None:
        pytest.skip("requires PostgreSQL")
    with connect_to_private_server(binary_directory) as connection:
        yield connection


@pytest.fixture(params=UNSUPPORTED_COLUMNS)
def dialect(request):
    return request.param


@pytest.fixture
def evaluate_sql(request, dialect):
    """The function that evaluates an expression on a table in the engine of `dialect`."""
    if dialect == "postgresql":
        return partial(evaluate_in_postgresql, request.getfixturevalue("postgresql_connection"))
    return evaluate_in_sqlite if dialect == "sqlite" else evaluate_in_duckdb


def make_table(values):
    """Return a table with one column, of `values` and a null."""
    return pa.table({"x": pa.chunked_array([values, pa.nulls(1, values.type)])})


def fit_random_labels(table, seed=0, **parameters):
    return DecisionTreeClassifier(**parameters).fit(table, np.random.default_rng(seed).integers(3, size=len(table)))


@pytest.mark.parametrize(
    ("dialect", "column_name"),
    [(dialect, name) for dialect, excluded in UNSUPPORTED_COLUMNS.items() for name in COLUMNS if name not in excluded],
)
def test_sql_matches_predict_for_every_column_type(evaluate_sql, dialect, column_name):
    table = make_table(COLUMNS[column_name])
    requires_dialect = column_name == "bytes" or (dialect == "sqlite" and "duration" in column_name)
    # The second model has seen no null, and only some of the values.
    for training_table in table, table.take(np.arange(1, len(table) - 1, 3)):
        model = fit_random_labels(training_table)
        assert model.get_n_leaves() > 1
        for export_dialect in [dialect] if requires_dialect else [dialect, None]:
            assert evaluate_sql(export_sql(model, dialect=export_dialect), table) == model.predict(table).tolist()


@pytest.mark.parametrize("column_name", ["float64", "float32", "int8", "large int64", "decimal"])
def test_sql_matches_predict_for_numeric_categories(evaluate_sql, column_name):
    table = make_table(COLUMNS[column_name][:14])
    for seed in range(3):
        model = fit_random_labels(pa.concat_tables([table[:10], table[-1:]] * 3), seed, categorical_features=["x"])
        assert evaluate_sql(export_sql(model), table) == model.predict(table).tolist()


def test_sql_matches_float32_categories_in_a_float64_column(evaluate_sql):
    values = np.array([0.1, 0.2, 0.3])
    model = DecisionTreeClassifier(categorical_features=["x"]).fit(pa.table({"x": np.float32(values)}), [0, 1, 0])
    assert evaluate_sql(export_sql(model), pa.table({"x": values})) == [0, 1, 0]


@pytest.mark.parametrize("arrow_type", [pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("us")], ids=str)
@pytest.mark.parametrize("base", [2**57, 2**57 + 1])
def test_sql_matches_predict_between_large_training_values(evaluate_sql, arrow_type, base):
    values = pa.array(base + np.arange(2049))
    training_table = pa.table({"x": values[::2048].cast(arrow_type, safe=False)})
    table = pa.table({"x": values if arrow_type == pa.float64() else values.cast(arrow_type)})
    if arrow_type == pa.timestamp("ns"):
        table = table.cast(pa.schema({"x": pa.timestamp("us")}), safe=False)
    model = DecisionTreeClassifier().fit(training_table, [0, 1])
    assert evaluate_sql(export_sql(model), table) == model.predict(table).tolist()


def test_sql_treats_nan_as_missing_in_a_split_on_missing_values(evaluate_sql):
    model = DecisionTreeClassifier().fit(pa.table({"x": [1.0, None]}), [0, 1])
    assert evaluate_sql(export_sql(model), pa.table({"x": [1.0, 1e308, np.nan, None]})) == [0, 0, 1, 1]


def test_sql_accepts_zero_and_one_for_booleans(evaluate_sql):
    model = DecisionTreeClassifier().fit(pa.table({"x": [True, False]}), [1, 0])
    assert evaluate_sql(export_sql(model), pa.table({"x": [0, 1]})) == [0, 1]


@pytest.mark.parametrize(("step", "unit"), [(3_600_000_000_000, "D"), (130_000_000, "s"), (170_001, "ms"), (70, "us")])
def test_sql_matches_predict_on_a_coarser_column_than_in_fit(evaluate_sql, step, unit):
    timestamps = make_timestamps(step, "ns")
    model = fit_random_labels(pa.table({"x": timestamps}))
    truncated = timestamps.to_numpy().astype(f"M8[{unit}]")
    expected = model.predict(pa.table({"x": truncated.astype("M8[ns]")})).tolist()
    assert evaluate_sql(export_sql(model), pa.table({"x": truncated})) == expected


@pytest.mark.parametrize("time_zone", ["UTC", "America/Los_Angeles", "Pacific/Kiritimati"])
def test_sql_is_independent_of_the_session_time_zone(evaluate_sql, time_zone):
    table = pa.table({name: COLUMNS[name] for name in ("New York", "hours", "date")})
    model = fit_random_labels(table)
    assert model.feature_importances_.all()
    assert evaluate_sql(export_sql(model), table, time_zone) == model.predict(table).tolist()


@pytest.mark.parametrize(
    ("column_name", "pattern"),
    [
        ("hours", "%Y-%m-%dT%H:%M:%S"),
        ("microseconds", "%Y-%m-%dT%H:%M:%S.%f"),
        ("UTC", "%Y-%m-%d %H:%M:%S"),
        ("UTC", "%Y-%m-%dT%H:%M:%S.%fZ"),
        ("New York", "%Y-%m-%dT%H:%M:%S.%f%:z"),
    ],
)
def test_sqlite_accepts_iso_8601_variants(column_name, pattern):
    table = pa.table({"x": COLUMNS[column_name]})
    model = fit_random_labels(table[::2])
    texts = pa.table({"x": [datetime.datetime.strftime(value, pattern) for value in table["x"].to_pylist()]})
    assert evaluate_in_sqlite(export_sql(model), texts) == model.predict(table).tolist()


@pytest.mark.parametrize("fit_with_missing", [False, True])
def test_sql_matches_predict_on_a_mixed_table(evaluate_sql, fit_with_missing):
    frame, class_indices = make_mixed_table(np.random.default_rng(0), 900)
    labels = np.array(["it's", 'a "b"', "007 \\N"])[class_indices]
    training_frame = frame if fit_with_missing else frame.dropna()
    model = DecisionTreeClassifier().fit(training_frame, labels[training_frame.index])
    unseen_rows = make_mixed_table(np.random.default_rng(1), 1500)[0].replace("town 3", "new town")
    table = pa.Table.from_pandas(pd.concat([frame, unseen_rows]), preserve_index=False)
    assert model.feature_importances_.all()
    assert evaluate_sql(export_sql(model), table) == model.predict(table).tolist()


def test_sql_of_a_format_1_model_matches_predict(evaluate_sql, dialect):
    path = Path(__file__).parents[1] / "saved/format_1/tree_column_types.pickle.gz"
    model, queries, _ = pickle.loads(gzip.decompress(path.read_bytes()))
    frame = pd.DataFrame(queries)
    table = pa.table(frame).drop_columns("all_null")
    assert evaluate_sql(export_sql(model, dialect=dialect), table) == model.predict(frame).tolist()


def test_sql_preserves_threshold_precision(evaluate_sql):
    X, y = make_numeric_data(np.random.default_rng(0), 800, 3, 0.1)
    table = pa.table({f"x{feature}": values for feature, values in enumerate(X.T)})
    for labels in y, y == 1, 0 * y:
        model = DecisionTreeClassifier().fit(table, labels)
        assert evaluate_sql(export_sql(model), table) == model.predict(table).tolist()


def test_sql_of_the_largest_tree_is_evaluated(evaluate_sql):
    rng = np.random.default_rng(0)
    table = pa.table({"a": rng.random(40_000), "b": rng.random(40_000), "c": rng.integers(60, size=40_000).astype(str)})
    model = fit_random_labels(table, max_leaf_nodes=10_000)
    assert model.get_n_leaves() == 10_000
    assert evaluate_sql(export_sql(model), table[:100]) == model.predict(table[:100]).tolist()


def test_large_tree_on_zoned_timestamps_is_compact_and_never_ignores_an_offset(evaluate_sql, dialect):
    microseconds = np.random.default_rng(0).integers(10**11, size=1200)
    table = pa.table({"x": pa.array(microseconds, pa.timestamp("us", "UTC"))})
    local_table = table.cast(pa.schema({"x": pa.timestamp("us", "Asia/Tokyo")}))[:100]
    model = fit_random_labels(table)
    expression = export_sql(model)
    expected = model.predict(table[:100]).tolist()
    assert len(expression) < 400 * model.get_n_leaves()
    assert evaluate_sql(expression, table[:100]) == expected
    assert evaluate_sql(export_sql(model, dialect=dialect), local_table) == expected
    if dialect == "sqlite":
        with pytest.raises(sqlite3.OperationalError, match="integer overflow"):
            evaluate_sql(expression, local_table)


def test_tree_over_the_leaf_limit_is_rejected():
    with pytest.raises(ValueError, match="at most 10,000 leaves"):
        export_sql(fit_random_labels(np.random.default_rng(0).random((40_000, 2))))


@pytest.mark.parametrize("sign", [1, -1])
def test_sql_of_a_deep_tree_is_not_nested(evaluate_sql, sign):
    table = pa.table({"x": sign * np.arange(1500)})
    labels = np.arange(1500) % 2
    model = DecisionTreeClassifier().fit(table, labels, sample_weight=np.arange(1, 1501))
    expression = export_sql(model)
    assert model.get_depth() > 1000
    assert expression.count("CASE") == 1
    assert evaluate_sql(expression, table) == labels.tolist()


@pytest.mark.parametrize("dialect", ["sqlite", "duckdb"])
def test_text_with_nul_requires_a_dialect(evaluate_sql, dialect):
    table = pa.table({"x": ["a\0b", "a", "a", "ab"]})
    model = DecisionTreeClassifier().fit(table, [1, 0, 0, 0])
    assert evaluate_sql(export_sql(model, dialect=dialect), table) == [1, 0, 0, 0]
    with pytest.raises(ValueError, match="category of column 'x' must not contain NUL"):
        export_sql(model)


@pytest.mark.parametrize("column_name", ["duration", "wide decimal"])
def test_default_sql_is_a_syntax_error_for_types_that_sqlite_lacks(column_name):
    table = make_table(COLUMNS[column_name])
    with pytest.raises(sqlite3.OperationalError, match=r"syntax error|unrecognized token"):
        evaluate_in_sqlite(export_sql(fit_random_labels(table)), table)


def test_sqlite_dialect_reports_a_missing_column():
    expression = export_sql(fit_random_labels(make_table(COLUMNS["int8"])), dialect="sqlite")
    with pytest.raises(sqlite3.OperationalError, match="no such column: x"):
        evaluate_in_sqlite(expression, pa.table({"y": [1]}))


@pytest.mark.parametrize(
    ("column_name", "options", "message"),
    [
        ("int8", {"dialect": "mysql"}, "dialect must be one of"),
        ("int8", {"feature_names": [""]}, "feature_names must be nonempty"),
        ("int8", {"feature_names": ["\ud800"]}, "feature_names must be encodable as UTF-8"),
        ("bytes", {}, "dialect must be 'sqlite', 'duckdb' or 'postgresql', because a category of column 'x'"),
        ("wide decimal", {"dialect": "sqlite"}, "Column 'x' must be split within the precision of float64"),
    ],
)
def test_unrepresentable_input_is_rejected(column_name, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        export_sql(fit_random_labels(make_table(COLUMNS[column_name])), **options)


def test_names_that_differ_in_case_require_postgresql():
    model = DecisionTreeClassifier().fit(pa.table({"x": [0, 0], "X": [0, 1]}), [0, 1])
    assert '"X"' in export_sql(model, dialect="postgresql")
    with pytest.raises(ValueError, match=r"feature_names must be distinct.*\['x', 'X'\]"):
        export_sql(model)


def test_timestamp_labels_are_returned_as_text():
    model = DecisionTreeClassifier().fit(pa.table({"x": [0, 1]}), np.array(["2020-01-01", "2021-01-01"], "M8[ns]"))
    assert evaluate_in_sqlite(export_sql(model), pa.table({"x": [1]})) == ["2021-01-01 00:00:00"]
