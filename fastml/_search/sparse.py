"""Sparse rows: conversion to the kernels' format, and search by an inverted index."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, Matrix
from fastml._kernels.sparse.neighbors import SparseSearch, fill_squared_norms
from fastml._kernels.sparse.rows import CsrView, copy_with_sorted_indices, may_repeat_columns, normalize_row_range
from fastml._search.index import Index, ReducerFactory

SPARSE_METRICS = ("euclidean", "cosine")

_VALUES_PER_TASK = 1 << 17
# Work is counted in pairs. A pair costs one more unit per `_VALUES_PER_WORK_UNIT` stored values of a row.
_VALUES_PER_WORK_UNIT = 32
_QUERY_OVERHEAD_WORK = 1000
_MIN_PARALLEL_WORK = 100_000
_MAX_MATRIX_ROWS_PER_TASK = 256


def check_int32_shape(X: Matrix) -> None:
    """Raise ValueError unless the row and column indices of `X` fit in int32, as the sparse kernels require."""
    if max(X.shape) >= 2**31:
        raise ValueError(f"X must have at most {2**31 - 1:,} rows and columns; got shape {X.shape}.")


def copy_to_csr(X: Matrix, executor: Executor, *, ordered: bool) -> Matrix:
    """Return a float64 CSR copy of `X` without duplicate entries, and with sorted indices if `ordered`."""
    check_int32_shape(X)
    X = csr_array(X) if isinstance(X, np.ndarray) else X
    n_rows = X.shape[0]
    chunk_size = executor.get_chunk_size(n_rows, _get_rows_per_task(X)) if X.size > _VALUES_PER_TASK // 2 else n_rows
    if ordered and not X.has_sorted_indices:
        values = np.empty(len(X.data))
        columns = np.empty(len(X.data), np.int32)
        executor.parallel_for(partial(copy_with_sorted_indices, CsrView(X), values, columns), n_rows, chunk_size)
    else:
        values = X.data.astype(np.float64)
        columns = X.indices.copy()
    X = csr_array((values, columns, X.indptr.copy()), shape=X.shape)

    rows = CsrView(X)
    chunk_has_duplicates = []

    def check_chunk(start: int, stop: int) -> None:
        chunk_has_duplicates.append(may_repeat_columns(rows, start, stop))

    executor.parallel_for(check_chunk, n_rows, 4 * chunk_size)
    if any(chunk_has_duplicates):
        X.sum_duplicates()
    return X


def normalize_rows(X: Matrix, executor: Executor, weights: Float64Array | None = None) -> Float64Array:
    """Multiply the columns of a float64 matrix by `weights` and scale its rows to norm 1, in place.

    Return the norms before scaling. Rows of zeros are unchanged.
    """
    values = X.ravel() if isinstance(X, np.ndarray) else X.data
    norms = np.empty(X.shape[0])
    normalize_chunk = partial(normalize_row_range, CsrView(X), weights, values, norms)
    executor.parallel_for(normalize_chunk, len(norms), _get_rows_per_task(X))
    return norms


def compute_squared_norms(rows: CsrView) -> tuple[Float64Array, Array]:
    """Return each row's squared norm, and whether that is far from overflow and underflow."""
    squared_norms = np.empty(rows.n_rows)
    norm_in_range = np.empty(rows.n_rows, bool)
    fill_squared_norms(rows, squared_norms, norm_in_range)
    return squared_norms, norm_in_range


def _get_rows_per_task(X: Matrix) -> int:
    return max(1, _VALUES_PER_TASK * X.shape[0] // (X.size + 1))


class SparseIndex(Index):
    """Exact euclidean or cosine search over sparse rows, by dot products from an inverted index."""

    algorithm = "brute"
    accepts_sparse = True

    def __init__(self, X: Matrix, metric: str, executor: Executor) -> None:
        self.n_rows = X.shape[0]
        self.is_cosine = metric == "cosine"
        self.values_per_row = X.size / X.shape[0]
        rows, squared_norms, norm_in_range = self._prepare_rows(X, executor)
        self.kernel = SparseSearch(rows, squared_norms, self.is_cosine, bool(norm_in_range.all()))

    def reduce_queries(self, queries: Matrix, reducer_factory: ReducerFactory, executor: Executor) -> None:
        prepared_queries = self._prepare_rows(queries, executor)

        def search_queries(start: int, stop: int) -> None:
            self.kernel.search(reducer_factory.make_reducer(None, None), *prepared_queries, start, stop)
            executor.update_progress(stop - start)

        n_queries = queries.shape[0]
        work_per_query = self.n_rows * (1 + self.values_per_row / _VALUES_PER_WORK_UNIT) + _QUERY_OVERHEAD_WORK
        is_parallel = n_queries * work_per_query >= _MIN_PARALLEL_WORK
        chunk_size = executor.get_chunk_size(n_queries, n_queries // 16) if is_parallel else n_queries
        executor.parallel_for(search_queries, n_queries, chunk_size)

    def compute_distance_matrix(self, queries: Matrix, dtype: type[np.floating], executor: Executor) -> Array:
        """Return the distance from each query to each row."""
        n_queries = queries.shape[0]
        distances = np.empty((n_queries, self.n_rows), dtype)
        fill_rows = partial(self.kernel.fill_distances, *self._prepare_rows(queries, executor), distances)
        is_parallel = distances.size > _MIN_PARALLEL_WORK
        chunk_size = executor.get_chunk_size(n_queries, _MAX_MATRIX_ROWS_PER_TASK) if is_parallel else n_queries
        executor.parallel_for(fill_rows, n_queries, chunk_size)
        return distances

    def _prepare_rows(self, X: Matrix, executor: Executor) -> tuple[CsrView, Float64Array, Array]:
        """Return a canonical copy of `X`, normalized for cosine, followed by the results of `compute_squared_norms`."""
        X = copy_to_csr(X, executor, ordered=True)
        rows = CsrView(X)
        if self.is_cosine:
            normalize_rows(X, executor)
            return rows, np.ones(rows.n_rows), np.ones(rows.n_rows, bool)
        return rows, *compute_squared_norms(rows)
