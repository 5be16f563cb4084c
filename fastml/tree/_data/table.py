"""The training features as one array per column."""

import math
from copy import copy
from typing import Any

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml.tree._data.column_chunks import get_numeric_subtype
from fastml.tree._data.column_reader import ColumnReader
from fastml.tree._data.ranks import convert_rank_thresholds
from fastml.tree._data.schema import NUMBER, UNKNOWN, Schema
from fastml.tree._data.sources import ArraySource, Source, SparseSource
from fastml.tree._data.storage import Storage

# With more cells than this per stored value, growth over the stored values is faster than dense growth.
_MIN_CELLS_PER_NONZERO = 5


class TrainingTable:
    """The features of the training rows, as numbers, ranks or int32 category codes.

    Feature i is column `columns[i]` of `source`, and is read as categorical if `as_category[i]` is set. The numeric
    columns of a matrix are not copied.
    """

    def __init__(
        self,
        source: Source,
        columns: list[int],
        as_category: Array,
        storage: Storage,
        max_categories: float,
        sample_weight: Float64Array | None,
    ) -> None:
        self.source = source
        self.columns = columns
        self.n_rows = source.shape[0]
        self.n_features = len(columns)
        # The rows of `source` that this table contains, or None for all.
        self.row_indices: IndexArray | None = None
        self.converted_features: dict[int, Array] = {}
        # The exact values of the features that hold ranks.
        self.sorted_pairs: dict[int, Array] = {}
        subtype = UNKNOWN
        is_converted = np.ones(self.n_features, bool)
        if isinstance(source, ArraySource | SparseSource) and source.is_numeric_matrix:
            subtype = get_numeric_subtype(source.X.dtype)
            is_converted = as_category | source.find_large_integer_columns()
        n_features = self.n_features
        self.schema = Schema([NUMBER] * n_features, [subtype] * n_features, [None] * n_features, [None] * n_features)
        reader = ColumnReader(source, storage, max_categories, sample_weight)
        for feature in np.flatnonzero(is_converted).tolist():
            column = reader.read_column(columns[feature], bool(as_category[feature]))
            self.converted_features[feature] = column.values
            self.schema.feature_types[feature] = column.feature_type
            self.schema.subtypes[feature] = column.subtype
            self.schema.categories[feature] = column.categories
            self.schema.ordered_categories[feature] = column.ordered_categories
            if column.sorted_pairs is not None:
                self.sorted_pairs[feature] = column.sorted_pairs

    def convert_rank_thresholds(self, features: IndexArray, thresholds: Float64Array) -> dict[int, complex]:
        """Return the exact threshold, as a pair, of each node that splits a feature that holds ranks.

        `features` and `thresholds` are the node arrays of a tree that was grown on this table.
        """
        pair_by_node: dict[int, complex] = {}
        for feature, sorted_pairs in self.sorted_pairs.items():
            nodes = np.flatnonzero((features == feature) & np.isfinite(thresholds))
            pairs = convert_rank_thresholds(self.schema.feature_types[feature], sorted_pairs, thresholds[nodes])
            pair_by_node.update(zip(nodes.tolist(), pairs, strict=True))
        return pair_by_node

    def check_no_infinity(self, executor: Executor) -> None:
        """Raise ValueError if a numeric feature contains infinity."""
        if isinstance(self.source, ArraySource | SparseSource) and not self.converted_features:
            X = self.source.X
            if not (isinstance(X, np.ndarray) or X.has_canonical_format):
                # The sum of finite duplicates can overflow.
                X = X.copy()
                X.sum_duplicates()
            return self.source.check_no_infinity(X, None, executor)
        for feature, column in enumerate(self.columns):
            self.source.check_no_infinity(self.get_feature(feature)[:, None], [column], executor)

    def get_nnz_if_sparse(self) -> int | None:
        """Return the number of stored values if the table is a numeric sparse matrix of low density, or else None."""
        if not isinstance(self.source, SparseSource) or self.converted_features:
            return None
        nnz = self.source.X.nnz
        return nnz if _MIN_CELLS_PER_NONZERO * nnz < math.prod(self.source.shape) else None

    def to_matrix(self) -> Matrix:
        """Return all features as one matrix, which is sparse if the source is sparse and no feature was converted."""
        if self.converted_features or not isinstance(self.source, ArraySource | SparseSource):
            return np.array([self.get_feature(feature) for feature in range(self.n_features)]).T
        return self.source.X if self.row_indices is None else self.source.X[self.row_indices]

    def get_feature(self, feature: int, rows: Any = None) -> Array:
        """Return the values of `feature` in the given `rows`, or in all rows."""
        values = self.converted_features.get(feature)
        if values is None:
            assert isinstance(self.source, ArraySource | SparseSource)
            values = self.source.get_column(self.columns[feature])
        if self.row_indices is not None:
            rows = self.row_indices if rows is None else self.row_indices[rows]
        return values if rows is None else values[rows]

    def gather_values(self, features: IndexArray, rows: IndexArray) -> Float64Array:
        """Return an array whose column i holds the values of `features[i]` in the rows `rows[:, i]`."""
        if isinstance(self.source, ArraySource) and not self.converted_features:
            source_rows = rows if self.row_indices is None else self.row_indices[rows]
            return self.source.X[source_rows, features].astype(np.float64)
        values = np.empty(rows.shape)
        # numpy's stable sort is a radix sort for small integer dtypes.
        order = np.argsort(features.astype(np.min_scalar_type(self.n_features)), kind="stable")
        distinct_features, offsets = np.unique(features[order], return_index=True)
        for feature, indices in zip(distinct_features.tolist(), np.split(order, offsets[1:]), strict=False):
            values[:, indices] = self.get_feature(feature, rows[:, indices])
        return values

    def select_rows(self, rows: IndexArray) -> TrainingTable:
        """Return a view of the table that contains only `rows`."""
        subset = copy(self)
        subset.row_indices = rows if self.row_indices is None else self.row_indices[rows]
        subset.n_rows = len(rows)
        return subset
