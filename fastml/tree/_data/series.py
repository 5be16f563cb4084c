"""Conversion of a column of a pandas, polars or pyarrow table to a `ColumnChunk`."""

import sys
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np

from fastml._core.containers import stack_vector_series
from fastml._core.large_integers import MAX_EXACT_INTEGER, check_exact_integers
from fastml._core.typing import Array
from fastml.tree._data import schema
from fastml.tree._data.column_chunks import (
    ColumnChunk,
    make_unsupported_type_error,
    read_array,
    read_factorized,
    read_objects,
)


def read_series(series: nw.Series[Any], column_name: str, as_category: bool) -> ColumnChunk:
    """Convert a column of a data frame. With `as_category`, numbers and ordered categories are read as categories.

    It dispatches on the native dtype, because narwhals does not describe every dtype.
    """
    if series.implementation.is_polars():
        return _read_polars(series.to_native(), column_name, as_category)
    if series.implementation.is_pyarrow():
        return _read_arrow(series.to_native(), column_name, as_category)
    native = series.to_native() if series.implementation.is_pandas() else series.to_pandas()
    return _read_pandas(native, column_name, as_category)


def read_vectors(series: nw.Series[Any]) -> Array | None:
    """Return a column of numeric vectors of one length as a matrix, or None for any other column.

    A missing vector is a row of NaN.
    """
    is_missing = series.is_null().to_numpy()
    if is_missing.all():
        return None
    first_row = int(is_missing.argmin())
    # Testing one row first avoids converting a whole column of scalars.
    if not isinstance(series[first_row : first_row + 1].to_list()[0], list | tuple | np.ndarray):
        return None
    try:
        matrix = stack_vector_series((series.drop_nulls() if is_missing.any() else series).to_native(), "X")
    except ValueError:  # The lengths differ.
        return None
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not matrix.size:
        return None
    if not is_missing.any():
        return matrix
    check_exact_integers(matrix, f"the vector column {series.name!r}")
    filled = np.full((len(series), matrix.shape[1]), np.nan)
    filled[~is_missing] = matrix
    return filled


def _read_pandas(series: Any, column_name: str, as_category: bool) -> ColumnChunk:
    pandas = sys.modules["pandas"]
    dtype = series.dtype
    if isinstance(dtype, pandas.ArrowDtype):
        return _read_arrow(series.array.__arrow_array__(), column_name, as_category)
    if isinstance(dtype, pandas.CategoricalDtype) and dtype.ordered and not as_category:
        return _read_ordered(dtype.categories.tolist(), series.array.codes, column_name)
    if isinstance(dtype, pandas.SparseDtype):
        return _read_pandas(series.sparse.to_dense(), column_name, as_category)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        chunk = read_array(series.dt.tz_convert(None).to_numpy(), column_name, as_category)
        return chunk._replace(subtype=schema.ZONED_TIMESTAMP)
    if isinstance(dtype, pandas.PeriodDtype) and not as_category:
        return read_array(series.dt.start_time.to_numpy(), column_name, False)._replace(subtype=schema.PERIOD)
    if isinstance(dtype, np.dtype) and dtype.kind in "iufMm":
        return read_array(series.to_numpy(), column_name, as_category)
    if dtype.kind in "iuf" and hasattr(dtype, "numpy_dtype"):
        is_missing = series.isna().to_numpy() if series.hasnans else None
        return read_array(series.to_numpy(dtype.numpy_dtype, na_value=0), column_name, as_category, is_missing)
    try:
        codes, categories = series.factorize()
    except TypeError as error:
        raise make_unsupported_type_error(column_name, f"an {error}") from error
    is_declared = isinstance(dtype, pandas.CategoricalDtype | pandas.IntervalDtype)
    chunk = read_factorized(categories.tolist(), codes, column_name, as_category or is_declared)
    if isinstance(dtype, pandas.CategoricalDtype) and dtype.categories.dtype == np.float32:
        chunk = chunk._replace(subtype=schema.FLOAT32)
    return chunk._replace(is_declared=is_declared)


def _read_polars(series: Any, column_name: str, as_category: bool) -> ColumnChunk:
    polars = sys.modules["polars"]
    dtype = series.dtype
    if dtype.is_nested():
        raise make_unsupported_type_error(column_name, f"dtype {dtype}")
    if dtype == polars.Enum and not as_category:
        codes = series.to_physical().cast(polars.Int32).fill_null(-1).to_numpy()
        return _read_ordered(dtype.categories.to_list(), codes, column_name)
    if dtype == polars.Time:
        return _read_times(series.to_physical().cast(polars.Duration("ns")).to_numpy(), column_name, as_category)
    if dtype.is_temporal():
        chunk = read_array(series.to_numpy(), column_name, as_category)
        return chunk._replace(subtype=schema.ZONED_TIMESTAMP) if getattr(dtype, "time_zone", None) else chunk
    if dtype.is_decimal() and not as_category:
        text = series.cast(polars.String)
        if (text.str.strip_chars("-0.").str.len_bytes().max() or 0) <= schema.MAX_FLOAT64_DIGITS:
            decimals = _read_short_decimals(text.cast(polars.Float64).to_numpy())
            if decimals is not None:
                return decimals
    elif dtype.is_float():
        return read_array(series.to_numpy(), column_name, as_category)
    elif dtype.is_integer() and not str(dtype).endswith("128"):  # numpy has no 128-bit integers.
        is_missing = series.is_null().to_numpy() if series.has_nulls() else None
        return read_array(series.fill_null(0).to_numpy(), column_name, as_category, is_missing)
    is_declared = dtype in (polars.Categorical, polars.Enum)
    return read_objects(series.to_list(), column_name, as_category)._replace(is_declared=is_declared)


def _read_arrow(column: Any, column_name: str, as_category: bool) -> ColumnChunk:
    import pyarrow
    import pyarrow.compute

    types = pyarrow.types
    dtype = column.type
    if getattr(dtype, "extension_name", None) in ("pandas.period", "pandas.interval"):
        return _read_pandas(column.to_pandas(), column_name, as_category)
    if types.is_run_end_encoded(dtype):
        return _read_arrow(pyarrow.compute.run_end_decode(column), column_name, as_category)
    if types.is_nested(dtype):
        raise make_unsupported_type_error(column_name, f"dtype {dtype}")
    if types.is_dictionary(dtype):
        if dtype.ordered and not as_category:
            array = column.combine_chunks()
            codes = array.indices.cast("int32").fill_null(-1).to_numpy()
            return _read_ordered(array.dictionary.to_pylist(), codes, column_name)
        chunk = read_objects(column.to_pylist(), column_name, as_category=True)._replace(is_declared=True)
        return chunk._replace(subtype=schema.FLOAT32) if types.is_float32(dtype.value_type) else chunk
    if types.is_time(dtype):
        durations = column.cast(pyarrow.time64("ns")).cast("int64").cast(pyarrow.duration("ns"))
        return _read_times(durations.to_numpy(), column_name, as_category)
    if types.is_timestamp(dtype) or types.is_date(dtype) or types.is_duration(dtype):
        chunk = read_array(column.to_numpy(), column_name, as_category)
        if types.is_date(dtype):
            return chunk._replace(subtype=schema.CALENDAR_DATE)
        return chunk._replace(subtype=schema.ZONED_TIMESTAMP) if getattr(dtype, "tz", None) else chunk
    if types.is_decimal(dtype) and not as_category:
        text = column.cast("string")
        lengths = pyarrow.compute.binary_length(pyarrow.compute.ascii_trim(text, "-0."))
        if (pyarrow.compute.max(lengths).as_py() or 0) <= schema.MAX_FLOAT64_DIGITS:
            decimals = _read_short_decimals(text.cast("float64").to_numpy())
            if decimals is not None:
                return decimals
    elif types.is_floating(dtype):
        return read_array(column.to_numpy(), column_name, as_category)
    elif types.is_integer(dtype):
        if not column.null_count:
            return read_array(column.to_numpy(), column_name, as_category)
        return read_array(column.fill_null(0).to_numpy(), column_name, as_category, column.is_null().to_numpy())
    return read_objects(column.to_pylist(), column_name, as_category)


def _read_short_decimals(values: Array) -> ColumnChunk | None:
    """Return the chunk of decimals that were parsed to `values`, or None if they are so large that they have residuals.

    They are parsed from text, because a direct cast to float64 is not correctly rounded.
    """
    if (np.abs(values) >= MAX_EXACT_INTEGER).any():
        return None
    return ColumnChunk(schema.NUMBER, schema.DECIMAL, values)


def _read_times(durations: Array, column_name: str, as_category: bool) -> ColumnChunk:
    """Convert times of day, given as timedelta64[ns] since midnight."""
    chunk = read_array(durations.view("M8[ns]"), column_name, as_category)
    return chunk._replace(feature_type=schema.TIME, subtype=schema.UNKNOWN)


def _read_ordered(categories: list[Any], codes: Array, column_name: str) -> ColumnChunk:
    """Convert an ordered categorical column, given all its `categories` in their order."""
    chunk = read_factorized(categories, codes, column_name, as_category=True)
    return chunk if chunk.feature_type == schema.EMPTY else chunk._replace(feature_type=schema.ORDERED)
