"""Conversion of consecutive values of one column, from numpy or Python objects, to the form that a tree stores."""

import datetime
import uuid
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fastml._core.large_integers import MAX_EXACT_INTEGER, has_large_integers
from fastml._core.targets import factorize_labels, factorize_objects
from fastml._core.typing import Array, Float64Array
from fastml.tree._data import schema
from fastml.tree._data.schema import CATEGORY, DATE, DURATION, EMPTY, NUMBER, TIME

# The low bits of a 64-bit integer, without which float64 represents it exactly.
_LOW_BITS_MASK = 2**11 - 1
_SUBMICROSECOND_UNITS = ("ns", "ps", "fs", "as")
_MICROSECOND = datetime.timedelta(microseconds=1)


class ColumnChunk(NamedTuple):
    """Consecutive values of one column.

    `values` holds indices into `categories` for CATEGORY and ORDERED, and otherwise the stored values that the module
    `schema` describes. A missing value is the index -1, or NaN.
    """

    feature_type: str
    subtype: str
    values: Array
    categories: list[Any] = []  # noqa: RUF012
    # None if `values` is exact.
    residuals: Float64Array | None = None
    # Whether the column's dtype declares it categorical.
    is_declared: bool = False


def read_array(values: Array, column_name: str, as_category: bool, is_missing: Array | None = None) -> ColumnChunk:
    """Convert a 1-D array. With `as_category`, numbers are read as categories. `is_missing` masks numbers."""
    if values.dtype.kind in "Mm":
        if as_category:
            raise TypeError(
                f"Column {column_name} is used as categorical, so it must not hold dates or times; "
                f"got dtype {values.dtype}. Convert it to text, or remove it from categorical_features."
            )
        return _read_temporal_array(values)
    if values.dtype.kind not in "biuf":
        return read_objects(values.tolist(), column_name, as_category)
    subtype = get_numeric_subtype(values.dtype)
    if as_category:
        categories, codes = factorize_labels(values)
        if is_missing is not None:
            codes = np.where(is_missing, -1, codes)
        chunk = read_factorized(categories.tolist(), codes, column_name, as_category=True)
        return chunk._replace(subtype=subtype) if subtype == schema.FLOAT32 else chunk
    residuals = None
    if has_large_integers(values):
        values, residuals = _split_integers(values)
    if is_missing is not None:
        values = np.where(is_missing, np.nan, values)
    return ColumnChunk(NUMBER, subtype, np.require(values, values.dtype.newbyteorder("="), "A"), residuals=residuals)


def get_numeric_subtype(dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return schema.INTEGER
    return schema.FLOAT32 if dtype.itemsize < 8 else schema.FLOAT64


def _split_integers(values: Array) -> tuple[Float64Array, Float64Array]:
    """Return the nearest float64 of each 64-bit integer, and the exact remainder."""
    rounded = values.astype(np.float64)
    low_bits = values & _LOW_BITS_MASK
    return rounded, ((values - low_bits).astype(np.float64) - rounded) + low_bits


def _read_temporal_array(values: Array) -> ColumnChunk:
    """Convert a datetime64 or timedelta64 array."""
    kind = values.dtype.kind
    unit, _ = np.datetime_data(values.dtype)
    is_missing = np.isnat(values)
    nanoseconds: Any = 0
    if unit in _SUBMICROSECOND_UNITS:
        ticks = np.where(is_missing, 0, values.astype(f"{kind}8[ns]", copy=False).view(np.int64))
        microseconds = ticks // schema.NANOSECONDS_PER_MICROSECOND
        nanoseconds = ticks - microseconds * schema.NANOSECONDS_PER_MICROSECOND
    else:
        microseconds = np.where(is_missing, 0, values.astype(f"{kind}8[us]", copy=False).view(np.int64))
    stored = microseconds.astype(np.float64)
    rounded = stored
    if kind == "m":
        stored = stored / schema.MICROSECONDS_PER_SECOND
        rounded = np.rint(stored * schema.MICROSECONDS_PER_SECOND)
    rounding_errors = microseconds - rounded.astype(np.int64)
    residuals = None
    if rounding_errors.any() or np.any(nanoseconds) or has_large_integers(microseconds):
        residuals = (rounding_errors * schema.NANOSECONDS_PER_MICROSECOND + nanoseconds).astype(np.float64)
    stored[is_missing] = np.nan
    if kind == "m":
        return ColumnChunk(DURATION, schema.EXACT_DURATION, stored, residuals=residuals)
    subtype = schema.CALENDAR_DATE if unit in ("Y", "M", "W", "D") else schema.NAIVE_TIMESTAMP
    return ColumnChunk(DATE, subtype, stored, residuals=residuals)


def read_objects(values: list[Any], column_name: str, as_category: bool) -> ColumnChunk:
    """Convert a list of Python objects."""
    try:
        distinct_values, codes = factorize_objects(values)
    except TypeError as error:
        raise make_unsupported_type_error(column_name, f"an unhashable value ({error})") from error
    return read_factorized(distinct_values, codes, column_name, as_category)


def make_unsupported_type_error(column_name: str, actual: str) -> TypeError:
    return TypeError(f"Column {column_name} must hold numbers, text, booleans, dates or times; got {actual}.")


def read_factorized(distinct_values: list[Any], codes: Array, column_name: str, as_category: bool) -> ColumnChunk:
    """Convert a factorized column, inferring its feature type from the types of its `distinct_values`."""
    nonmissing_codes = [code for code, value in enumerate(distinct_values) if not _is_missing(value)]
    # The extra last element maps the code -1 to itself.
    new_codes = np.full(len(distinct_values) + 1, -1, np.int32)
    new_codes[nonmissing_codes] = np.arange(len(nonmissing_codes))
    codes = new_codes[codes]
    values = [_to_python_scalar(distinct_values[code]) for code in nonmissing_codes]
    value_types = set(map(type, values))

    def has_only_types(*allowed_types: type) -> bool:
        return all(issubclass(value_type, allowed_types) for value_type in value_types)

    if not values:
        return ColumnChunk(EMPTY, schema.UNKNOWN, codes)
    for value_type, subtype in (str, schema.TEXT), (bool, schema.BOOLEAN), (bytes, schema.BYTES):
        if has_only_types(value_type):
            return ColumnChunk(CATEGORY, subtype, codes, values)
    if has_only_types(uuid.UUID):
        return ColumnChunk(CATEGORY, schema.UUID, codes, list(map(str, values)))
    if has_only_types(Real, Decimal) and np.timedelta64 not in value_types:
        subtype = schema.INTEGER if has_only_types(int) else schema.FLOAT64
        if any(issubclass(value_type, Decimal) for value_type in value_types):
            subtype = schema.DECIMAL
        if as_category:
            return ColumnChunk(CATEGORY, subtype, codes, _convert_numeric_categories(values, column_name))
        return _take_rows(_read_numbers(values, subtype, column_name), codes)
    if as_category and len(value_types) == 1:  # For example, the intervals of pandas.cut.
        return ColumnChunk(CATEGORY, schema.TEXT, codes, list(map(str, values)))
    if as_category or any(issubclass(value_type, str) for value_type in value_types):
        return ColumnChunk(CATEGORY, schema.MIXED, codes, list(map(format_category, values)))
    return _take_rows(_read_temporal_objects(values, column_name), codes)


def format_category(value: Any) -> str:
    """Return `value` as a category of a column of mixed types, in which 1, 1.0, "1" and "1.0" are equal."""
    if isinstance(value, str) and value.endswith(".0") and value[:-2].removeprefix("-").isdecimal():
        return value[:-2]
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def merge_subtypes(subtypes: set[str], column_name: str) -> str:
    """Return the subtype of a column whose parts have the given `subtypes`."""
    if len(subtypes) == 1:
        return next(iter(subtypes))
    if subtypes <= {schema.INTEGER, schema.FLOAT32, schema.FLOAT64, schema.DECIMAL}:
        return schema.DECIMAL if schema.DECIMAL in subtypes else schema.FLOAT64
    if subtypes <= {schema.CALENDAR_DATE, schema.NAIVE_TIMESTAMP, schema.PERIOD}:
        return schema.NAIVE_TIMESTAMP
    if schema.ZONED_TIMESTAMP in subtypes:
        raise TypeError(
            f"Column {column_name} must have a time zone in every row or in none; got {' and '.join(sorted(subtypes))}."
        )
    return schema.MIXED


def _take_rows(chunk: ColumnChunk, codes: Array) -> ColumnChunk:
    """Return the rows `codes` of a `chunk` of distinct values. The code -1 gives a missing value."""
    residuals = None if chunk.residuals is None else np.append(chunk.residuals, 0)[codes]
    return chunk._replace(values=np.append(chunk.values, np.nan)[codes], residuals=residuals)


def _convert_numeric_categories(values: list[Any], column_name: str) -> list[Any]:
    """Return distinct numbers as the built-in types in which they are saved."""

    def convert_decimal(value: Decimal) -> float:
        is_large_integer = value.is_finite() and abs(value) >= MAX_EXACT_INTEGER and value == int(value)
        return int(value) if is_large_integer else float(value)

    categories = [convert_decimal(value) if isinstance(value, Decimal) else value for value in values]
    _check_distinct(values, categories, column_name, "Convert it to text")
    return categories


def _read_numbers(values: list[Any], subtype: str, column_name: str) -> ColumnChunk:
    """Convert distinct Python numbers."""
    try:
        stored = np.array(values, np.float64)
    except OverflowError as error:
        raise ValueError(f"Column {column_name} must hold numbers in the range of float64; {error}.") from error
    is_large = np.abs(stored) >= MAX_EXACT_INTEGER
    residuals = np.zeros(len(values))
    for index in np.flatnonzero(np.isfinite(stored) & (is_large | (subtype == schema.DECIMAL))).tolist():
        value = values[index]
        if isinstance(value, int | Decimal) and (is_large[index] or len(str(value)) > schema.MAX_FLOAT64_DIGITS):
            residuals[index] = schema.encode_value(NUMBER, value).imag
    if residuals.any():
        _check_distinct(values, (stored + 1j * residuals).tolist(), column_name, "Round it to 30 significant digits")
    elif subtype == schema.FLOAT64 or not is_large.any():
        return ColumnChunk(NUMBER, subtype, stored)
    return ColumnChunk(NUMBER, subtype, stored, residuals=residuals)


def _check_distinct(values: list[Any], converted_values: list[Any], column_name: str, remedy: str) -> None:
    """Raise ValueError if two different `values` have the same element of `converted_values`."""
    if len(set(converted_values)) == len(values):
        return
    first_values: dict[Any, Any] = {}
    for value, converted in zip(values, converted_values, strict=True):
        if first_values.setdefault(converted, value) != value:
            raise ValueError(
                f"Column {column_name} must hold numbers that a tree can distinguish; "
                f"got {first_values[converted]} and {value}. {remedy}."
            )


def _read_temporal_objects(values: list[Any], column_name: str) -> ColumnChunk:
    """Convert distinct dates, times or durations, or raise TypeError if `values` holds anything else."""
    feature_types, subtypes, counts = zip(*(_count_nanoseconds(value, column_name) for value in values), strict=True)
    if len(set(feature_types)) > 1 or feature_types[0] == EMPTY:
        type_names = " and ".join(sorted({type(value).__name__ for value in values}))
        raise TypeError(
            f"Column {column_name} must hold only numbers, text, booleans, dates, times or durations; "
            f"got {type_names}. Convert it, or list it in categorical_features."
        )
    pairs = np.array([schema.encode_value(feature_types[0], count) for count in counts])
    is_exact = not pairs.imag.any() and np.abs(pairs.real).max() < MAX_EXACT_INTEGER
    subtype = merge_subtypes(set(subtypes), column_name)
    return ColumnChunk(feature_types[0], subtype, pairs.real, residuals=None if is_exact else pairs.imag)


def _count_nanoseconds(value: Any, column_name: str) -> tuple[str, str, int]:
    """Return the feature type, the subtype and the nanosecond count of `value`. The type is EMPTY if not temporal."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        chunk = _read_temporal_array(np.array([value]))
        pair = complex(chunk.values[0], 0 if chunk.residuals is None else chunk.residuals[0])
        return chunk.feature_type, chunk.subtype, int(schema.decode_value(chunk.feature_type, pair))
    if type(value).__name__ == "Period":
        return DATE, schema.PERIOD, _count_nanoseconds(value.start_time, column_name)[2]
    if isinstance(value, datetime.datetime):
        subtype = schema.NAIVE_TIMESTAMP if value.tzinfo is None else schema.ZONED_TIMESTAMP
        epoch = datetime.datetime(1970, 1, 1, tzinfo=value.tzinfo and datetime.UTC)
        return DATE, subtype, _count_nanoseconds(value - epoch, column_name)[2]
    if isinstance(value, datetime.date):
        return DATE, schema.CALENDAR_DATE, _count_nanoseconds(value - datetime.date(1970, 1, 1), column_name)[2]
    if isinstance(value, datetime.time):
        if value.tzinfo is not None:
            raise TypeError(f"Column {column_name} must hold times of day without a time zone; got {value}.")
        elapsed = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
        return TIME, schema.UNKNOWN, _count_nanoseconds(elapsed, column_name)[2]
    if isinstance(value, datetime.timedelta):
        # pandas' subclass has nanoseconds.
        elapsed = datetime.timedelta(value.days, value.seconds, value.microseconds)
        count = elapsed // _MICROSECOND * schema.NANOSECONDS_PER_MICROSECOND + getattr(value, "nanoseconds", 0)
        return DURATION, schema.EXACT_DURATION, count
    return EMPTY, schema.UNKNOWN, 0


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value


def _to_python_scalar(value: Any) -> Any:
    # `item` would convert nanoseconds to an int.
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "Mm" else value
