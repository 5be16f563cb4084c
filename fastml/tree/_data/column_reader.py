"""Concatenation of the chunks of a training column into one array."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fastml._core.typing import Array, Float64Array
from fastml.tree._data.categories import check_text_is_categorical, encode_categories, merge_category_orders
from fastml.tree._data.column_chunks import ColumnChunk, format_category, merge_subtypes
from fastml.tree._data.ranks import rank_values
from fastml.tree._data.schema import CATEGORY, EMPTY, MIXED, ORDERED, TEXT, UNKNOWN
from fastml.tree._data.sources import Source
from fastml.tree._data.storage import Storage, iter_row_slices

# Each memory mapping holds a file descriptor, so copied columns share at most this many allocations.
_MAX_COLUMN_BLOCKS = 16


class Column(NamedTuple):
    """A feature's entries in the `Schema`, and its `values`: float numbers or int32 category codes."""

    feature_type: str
    subtype: str
    values: Array
    categories: list[Any] | None = None
    ordered_categories: list[Any] | None = None
    # If the feature has residuals, its sorted pairs, into which `values` holds indices.
    sorted_pairs: Array | None = None


class _MixedTypesError(TypeError):
    """Some chunks of a column are categorical, and others are not."""


class ColumnReader:
    """Reads columns of `source` into `storage`. `sample_weight` counts towards the frequency of a category."""

    def __init__(
        self, source: Source, storage: Storage, max_categories: float, sample_weight: Float64Array | None
    ) -> None:
        self.source = source
        self.storage = storage
        self.max_categories = max_categories
        self.sample_weight = sample_weight
        self.n_rows = source.shape[0]
        self.free_columns: list[Array] = []

    def read_column(self, column: int, as_category: bool) -> Column:
        """Read `column`. With `as_category`, numbers and ordered categories are read as categories."""
        name = self.source.get_column_name(column)
        try:
            chunk = self._concatenate_chunks(self.source.iter_column_chunks(column, as_category), name)
        except _MixedTypesError:
            chunk = self._concatenate_chunks(self.source.iter_column_chunks(column, as_category=True), name)
        if chunk.feature_type == CATEGORY:
            if chunk.subtype in (TEXT, MIXED) and not (as_category or chunk.is_declared):
                check_text_is_categorical(chunk.values, chunk.categories, name)
            categories = encode_categories(chunk.values, chunk.categories, self.sample_weight)
            return Column(CATEGORY, chunk.subtype, chunk.values, categories)
        if chunk.feature_type == ORDERED:
            return Column(ORDERED, chunk.subtype, chunk.values, ordered_categories=chunk.categories)
        if all(np.isnan(chunk.values[rows]).all() for rows in iter_row_slices(self.n_rows)):
            # The dtype of a column without values is arbitrary, so any dtype is valid at prediction.
            return Column(EMPTY, UNKNOWN, chunk.values)
        if chunk.residuals is None:
            return Column(chunk.feature_type, chunk.subtype, chunk.values)
        sorted_pairs = self.storage.allocate((self.n_rows,), np.complex128)
        rank_values(chunk.values, chunk.residuals, sorted_pairs)
        return Column(chunk.feature_type, chunk.subtype, chunk.values, sorted_pairs=sorted_pairs)

    def _allocate_column(self, dtype: Any) -> Array:
        """Return an uninitialized column of `dtype`, whose item size must be at most 8 bytes."""
        if not self.free_columns:
            columns_per_block = 1 + self.source.shape[1] // _MAX_COLUMN_BLOCKS
            self.free_columns = list(self.storage.allocate((columns_per_block, self.n_rows), np.float64))
        return self.free_columns.pop().view(dtype)[: self.n_rows]

    def _concatenate_chunks(self, chunks: Iterable[ColumnChunk], column_name: str) -> ColumnChunk:
        """Join the `chunks` of a column. The values of ORDERED become floats, with NaN for a missing value."""
        feature_type = EMPTY
        values = None
        residuals = None
        subtypes = set()
        orders = set()
        is_declared = False
        index_by_category: dict[Any, int] = {}
        stop = 0
        for chunk in chunks:
            start = stop
            stop += len(chunk.values)
            is_threshold_type = chunk.feature_type not in (EMPTY, CATEGORY, ORDERED)
            if is_threshold_type and chunk.residuals is None and len(chunk.values) == self.n_rows:
                return chunk
            if chunk.feature_type != EMPTY and feature_type == EMPTY:
                feature_type = chunk.feature_type
                values = self._allocate_column(np.int32 if feature_type == CATEGORY else np.float64)
                values[:start] = np.nan if is_threshold_type else -1
            if chunk.feature_type not in (feature_type, EMPTY):
                error_type = _MixedTypesError if CATEGORY in (feature_type, chunk.feature_type) else TypeError
                raise error_type(
                    f"Column {column_name} must hold one type of value; got {feature_type} and {chunk.feature_type}."
                )
            if values is None:
                continue
            if chunk.feature_type != EMPTY:
                subtypes.add(chunk.subtype)
            if feature_type in (CATEGORY, ORDERED):
                values[start:stop] = self._index_categories(chunk.categories, index_by_category, column_name)[
                    chunk.values
                ]
                is_declared |= chunk.is_declared
                if feature_type == ORDERED:
                    orders.add(tuple(chunk.categories))
                continue
            values[start:stop] = np.nan if chunk.feature_type == EMPTY else chunk.values
            if chunk.residuals is not None:
                if residuals is None:
                    residuals = self._allocate_column(np.float64)
                    residuals[:] = 0
                residuals[start:stop] = chunk.residuals
        if values is None:
            return ColumnChunk(EMPTY, UNKNOWN, np.broadcast_to(np.nan, self.n_rows))
        subtype = merge_subtypes(subtypes, column_name)
        categories = list(index_by_category)
        if feature_type == ORDERED:
            order = merge_category_orders(orders, column_name)
            rank_by_category = {category: rank for rank, category in enumerate(order)}
            _map_indices(values, np.array([*map(rank_by_category.get, categories), np.nan]))
            categories = order
        elif subtype == MIXED:
            index_by_text: dict[Any, int] = {}
            _map_indices(values, self._index_categories(map(format_category, categories), index_by_text, column_name))
            categories = list(index_by_text)
        return ColumnChunk(feature_type, subtype, values, categories, residuals, is_declared)

    def _index_categories(
        self, categories: Iterable[Any], index_by_category: dict[Any, int], column_name: str
    ) -> Array:
        """Add `categories` to `index_by_category`, and return their indices, followed by -1 for a missing value."""
        indices = [index_by_category.setdefault(category, len(index_by_category)) for category in categories]
        if len(index_by_category) > self.max_categories:
            raise ValueError(
                f"Column {column_name} must have at most {int(self.max_categories):,} distinct values to fit in "
                f"memory_limit; got at least {len(index_by_category):,}. Convert it if it holds numbers or dates as "
                "text, drop it, or increase memory_limit."
            )
        return np.array([*indices, -1])


def _map_indices(indices: Array, new_values: Array) -> None:
    """Replace each of the `indices` by that element of `new_values`."""
    for rows in iter_row_slices(len(indices)):
        indices[rows] = new_values[indices[rows].astype(np.intp)]
