"""The encoding of new rows as the features of a fitted tree, with a check of each column's type."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from fastml._core.typing import Array, IndexArray
from fastml.tree._data import schema
from fastml.tree._data.column_chunks import ColumnChunk, read_factorized
from fastml.tree._data.ranks import make_pairs
from fastml.tree._data.schema import CATEGORY, EMPTY, NUMBER, ORDERED, Schema
from fastml.tree._data.sources import ArraySource, Source, SparseSource

_MAX_VALUES_PER_BATCH = 1 << 21
# The type of a feature that the tree does not use is checked on this many rows.
_TYPE_CHECK_ROWS = 256
# The index of a value that matches no category, and of one that matches several.
_UNSEEN = -1
_AMBIGUOUS = -2

type _KeyFunction = Callable[[Any], Any]


class FeatureEncoder:
    """Encodes the `used_features` of new rows as float64 matrices of numbers and category codes.

    A feature in `cut_points`, which holds its sorted thresholds as pairs, is encoded as the number of smaller ones.
    """

    def __init__(self, schema: Schema, used_features: IndexArray, cut_points: dict[int, Array]) -> None:
        self.schema = schema
        self.used_features = used_features.tolist()
        self.cut_points = cut_points
        self.index_tables: dict[tuple[int, _KeyFunction], dict[Any, int]] = {}

    def iter_encoded_batches(self, source: Source, columns: list[int]) -> Iterator[Array]:
        """Yield one matrix per batch of `source`, in which feature i is column `columns[i]`.

        The types of the unused features are checked in the first batch.
        """
        check_unused_features = not source.is_numeric_matrix
        n_encoded_columns = max(1, len(self.used_features))
        for batch in source.iter_batches(max(1, _MAX_VALUES_PER_BATCH // n_encoded_columns)):
            if check_unused_features:
                first_rows = next(batch.iter_batches(_TYPE_CHECK_ROWS))
                for feature in set(range(len(columns))).difference(self.used_features):
                    self._encode_feature(first_rows, columns[feature], feature)
                check_unused_features = False
            encoded = np.zeros((n_encoded_columns, batch.shape[0]))
            for index, feature in enumerate(self.used_features):
                encoded[index] = self._encode_feature(batch, columns[feature], feature)
            yield encoded.T

    def _encode_feature(self, batch: Source, column: int, feature: int) -> Array | float:
        """Encode `column` of `batch` as `feature`, or raise TypeError if its type differs from the one in `fit`.

        A column of only missing values is returned as a scalar.
        """
        feature_type = self.schema.feature_types[feature]
        if feature_type == EMPTY:
            return np.nan
        name = batch.get_column_name(column)
        chunk = next(batch.iter_column_chunks(column, as_category=feature_type in (CATEGORY, ORDERED)))
        if chunk.feature_type == EMPTY:
            return schema.MISSING_CODE if feature_type == CATEGORY else np.nan
        if feature_type not in (CATEGORY, ORDERED):
            return self._encode_values(chunk, feature, name)
        indices = self._match_categories(chunk, feature, name, isinstance(batch, ArraySource | SparseSource))
        if feature_type == ORDERED:
            return np.append(np.where(indices == _UNSEEN, np.nan, indices), np.nan)[chunk.values]
        codes = np.where(indices == _UNSEEN, schema.INFREQUENT_CODE, indices + schema.FIRST_CATEGORY_CODE)
        return np.append(codes, schema.MISSING_CODE)[chunk.values]

    def _encode_values(self, chunk: ColumnChunk, feature: int, column_name: str) -> Array | float:
        """Encode `chunk` as a numeric or temporal `feature`."""
        feature_type = self.schema.feature_types[feature]
        subtype = self.schema.subtypes[feature]
        if chunk.feature_type in (CATEGORY, ORDERED):
            if (chunk.values < 0).all():
                return np.nan
            if feature_type != NUMBER or isinstance(chunk.categories[0], str | bytes):
                raise _make_type_error(column_name, feature_type, _describe_categories(chunk.categories))
            numbers = [category + 0 for category in chunk.categories]  # The addition converts booleans.
            chunk = read_factorized(numbers, chunk.values, column_name, as_category=False)
        has_zone_change = subtype != schema.UNKNOWN and (
            (subtype == schema.ZONED_TIMESTAMP) != (chunk.subtype == schema.ZONED_TIMESTAMP)
        )
        if chunk.feature_type != feature_type or has_zone_change:
            if np.isnan(chunk.values).all():
                return np.nan
            if chunk.feature_type != feature_type:
                raise _make_type_error(column_name, feature_type, chunk.feature_type)
            raise _make_type_error(column_name, subtype, chunk.subtype)
        if feature in self.cut_points:
            ranks = np.searchsorted(self.cut_points[feature], make_pairs(chunk.values, chunk.residuals))
            return np.where(np.isfinite(chunk.values), ranks, chunk.values)
        if subtype == schema.DECIMAL and chunk.residuals is not None:
            # A value that was rounded down to a threshold must exceed it.
            return np.where(chunk.residuals > 0, np.nextafter(chunk.values, np.inf), chunk.values)
        if feature_type == schema.DURATION and subtype == schema.UNKNOWN and chunk.residuals is not None:
            # Format 1 rounded durations to microseconds toward zero.
            microseconds = np.rint(chunk.values * schema.MICROSECONDS_PER_SECOND)
            return (microseconds + ((microseconds < 0) & (chunk.residuals > 0))) / schema.MICROSECONDS_PER_SECOND
        return chunk.values

    def _match_categories(self, chunk: ColumnChunk, feature: int, column_name: str, is_matrix: bool) -> Array:
        """Return the index of each category of `chunk` among those of `feature`, or `_UNSEEN`."""
        categories = self.schema.categories[feature] or self.schema.ordered_categories[feature]
        if not categories:
            return np.full(len(chunk.categories), _UNSEEN)
        subtype = self.schema.subtypes[feature]
        expected = _describe_categories(categories)
        actual = _describe_categories(chunk.categories)
        keys = chunk.categories
        get_key: _KeyFunction = _keep_value
        if actual == expected == NUMBER:
            if subtype != schema.UNKNOWN and (subtype == schema.FLOAT32) != (chunk.subtype == schema.FLOAT32):
                get_key = _round_to_float32
                keys = list(map(get_key, keys))
        elif expected == schema.TEXT and actual in (NUMBER, schema.BOOLEAN):
            # A CSV reader infers numbers for a part of a text column that holds only digits.
            get_key = _parse_text
        elif {actual, expected} == {NUMBER, schema.BOOLEAN}:
            # A matrix has one dtype, so it can hold boolean categories as numbers, and the reverse.
            if not is_matrix and not set(keys) <= {0, 1}:
                raise _make_type_error(column_name, expected, f"{actual} other than 0 and 1")
        elif actual != expected:
            raise _make_type_error(column_name, expected, actual)
        index_table = self._get_index_table(feature, categories, get_key)
        if not index_table:
            raise _make_type_error(column_name, expected, actual)
        indices = np.array([index_table.get(key, _UNSEEN) for key in keys])
        if (indices == _AMBIGUOUS).any():
            key = keys[indices.argmin()]
            matches = [category for category in categories if get_key(category) == key]
            raise ValueError(
                f"Column {column_name} must have the dtype that it had in fit; got {key!r}, "
                f"which matches both the categories {matches[0]!r} and {matches[1]!r}."
            )
        return indices

    def _get_index_table(self, feature: int, categories: list[Any], get_key: _KeyFunction) -> dict[Any, int]:
        """Return the cached index of each of the `categories` of `feature` by its key, unless that is None."""
        if (feature, get_key) not in self.index_tables:
            index_table: dict[Any, int] = {}
            for index, key in enumerate(map(get_key, categories)):
                index_table[key] = _AMBIGUOUS if key in index_table else index
            index_table.pop(None, None)
            self.index_tables[feature, get_key] = index_table
        return self.index_tables[feature, get_key]


def _keep_value(value: Any) -> Any:
    return value


def _round_to_float32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _parse_text(text: str) -> float | None:
    """Return the number or the boolean that `text` represents, or None."""
    if "_" not in text:  # Python accepts it between digits.
        for parse in int, float:
            with suppress(ValueError):
                return parse(text)
    return {"true": True, "false": False}.get(text.lower())


def _describe_categories(categories: list[Any]) -> str:
    for category_type, description in (str, schema.TEXT), (bool, schema.BOOLEAN), (bytes, schema.BYTES):
        if isinstance(categories[0], category_type):
            return description
    return NUMBER


def _make_type_error(column_name: str, expected: str, actual: str) -> TypeError:
    return TypeError(f"Column {column_name} must hold {expected}, as in fit; got {actual}.")
