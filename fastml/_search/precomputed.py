"""Indexes over distances that the user supplies or that scikit-learn computes."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml._kernels.search.exact_scan import scan_precomputed
from fastml._search.fallback_metrics import get_fallback_distance_function, get_max_pairs_per_call
from fastml._search.index import INVALID_INDEX, WORKING_MEMORY_BYTES, Index, ReducerFactory, SearchParameters

_MAX_QUERIES_PER_TASK = 512
# A float64 distance and one temporary copy.
_BYTES_PER_DISTANCE = 16


class DistanceBlock(NamedTuple):
    """The distances from a batch of queries to some rows: query i has `distances[offsets[i]:offsets[i + 1]]`."""

    distances: Float64Array
    offsets: IndexArray
    # The row of each distance, or None for consecutive rows from `first_row`.
    row_indices: IndexArray | None
    first_row: int


class _DistanceBlockIndex(Index):
    """An index that passes blocks of exact distances to the reducers."""

    algorithm = "brute"
    has_compiled_metric = False
    accepts_sparse = True
    is_thread_safe = True

    @abstractmethod
    def iter_distance_blocks(self, queries: Matrix, max_values: int) -> Iterator[DistanceBlock]:
        """Yield the distances from `queries` to all rows, in blocks of about `max_values` distances."""

    def reduce_queries(self, queries: Matrix, reducer_factory: ReducerFactory, executor: Executor) -> None:
        n_queries = queries.shape[0]
        bytes_per_thread = WORKING_MEMORY_BYTES // executor.n_threads

        def scan_queries(start: int, stop: int) -> None:
            blocks = self.iter_distance_blocks(queries[start:stop], bytes_per_thread // _BYTES_PER_DISTANCE)
            scan_precomputed(reducer_factory.make_reducer(None, None), start, stop - start, blocks)
            executor.update_progress(stop - start)

        max_chunk_size = min(_MAX_QUERIES_PER_TASK, bytes_per_thread // reducer_factory.bytes_per_query)
        chunk_size = executor.get_chunk_size(n_queries, max_chunk_size)
        (executor if self.is_thread_safe else Executor(1)).parallel_for(scan_queries, n_queries, chunk_size)


class FallbackIndex(_DistanceBlockIndex):
    """Brute-force search with scikit-learn's distances, for callables and metrics that have no kernel."""

    def __init__(self, X: Matrix, metric: Any, params: Mapping[str, Any]) -> None:
        self.X = X
        self.n_rows = X.shape[0]
        if metric == "pyfunc" and "func" in params:
            params = dict(params)
            metric = params.pop("func")
        self.is_thread_safe = not callable(metric)
        self.max_pairs_per_call = get_max_pairs_per_call(X, metric)
        passed_params = {name: value for name, value in params.items() if value is not None}
        self.compute_distances = get_fallback_distance_function(metric, passed_params)
        if not callable(metric):
            # An invalid combination of metric and input then raises in `fit`.
            self.compute_distances(X[:1], X[-1:].copy())

    def iter_distance_blocks(self, queries: Matrix, max_values: int) -> Iterator[DistanceBlock]:
        values_per_row = self.X.nnz // self.n_rows + 1 if issparse(self.X) else self.X.shape[1]
        max_rows = max_values // max(queries.shape[0], values_per_row)
        rows_per_block = max(1, min(max_rows, self.max_pairs_per_call // queries.shape[0]))
        for start in range(0, self.n_rows, rows_per_block):
            yield _make_dense_block(self.compute_distances(queries, self.X[start : start + rows_per_block]), start)


class PrecomputedIndex(_DistanceBlockIndex):
    """An index whose queries are their distances to the rows: all of them, or those stored in a sparse graph."""

    def __init__(self, X: Matrix) -> None:
        check_square(X)
        check_not_negative(X)
        self.n_rows = X.shape[0]

    def search_knn_into(
        self,
        queries: Matrix,
        self_offset: int,
        distances: Float64Array,
        indices: IndexArray,
        executor: Executor,
        params: SearchParameters | None,
    ) -> None:
        super().search_knn_into(queries, self_offset, distances, indices, executor, params)
        k = indices.shape[1]
        min_found = (indices != INVALID_INDEX).sum(axis=1).min()
        if min_found < k:
            raise ValueError(
                f"Each row of the precomputed graph must store n_neighbors={k} neighbors; "
                f"got a row with only {min_found} neighbors."
            )

    def iter_distance_blocks(self, queries: Matrix, max_values: int) -> Iterator[DistanceBlock]:
        check_not_negative(queries)
        if issparse(queries):
            distances = queries.data.astype(np.float64)
            yield DistanceBlock(distances, queries.indptr.astype(np.int64), queries.indices.astype(np.int64), 0)
            return
        rows_per_block = max(1, max_values // len(queries))
        for start in range(0, self.n_rows, rows_per_block):
            yield _make_dense_block(queries[:, start : start + rows_per_block], start)


def _make_dense_block(distances: Array, first_row: int) -> DistanceBlock:
    offsets = np.arange(len(distances) + 1) * distances.shape[1]
    return DistanceBlock(np.ascontiguousarray(distances, np.float64).ravel(), offsets, None, first_row)


def check_square(X: Matrix) -> None:
    """Raise ValueError unless the precomputed distances `X` form a square matrix."""
    if X.shape[0] != X.shape[1]:
        raise ValueError(f"X must be a square matrix of precomputed distances; got shape {X.shape}.")


def check_not_negative(X: Matrix) -> None:
    """Raise ValueError if the precomputed distances `X` contain a negative value."""
    minimum = (X.data if issparse(X) else X).min(initial=0)
    if minimum < 0:
        raise ValueError(f"Negative values in data: precomputed distances in X must be at least 0; got {minimum}.")
