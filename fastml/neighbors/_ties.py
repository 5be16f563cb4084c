"""A k-nearest search that also sums the targets of the rows that tie with the k-th nearest, but do not fit in k."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, IndexArray, Matrix
from fastml._kernels.core.points import Points
from fastml._kernels.search.knn_reducer import TieReducer
from fastml._kernels.search.tied_targets import sum_omitted_targets
from fastml._kernels.sparse.rows import CsrView
from fastml._search.index import INVALID_INDEX, Index, ReducerFactory, SearchParameters, iter_batch_slices

# The first search records this many tied points per query. Queries with more are searched again.
_INITIAL_TIE_CAPACITY = 16
_BYTES_PER_TIED_POINT = 8
# The recorded points and their number.
TIE_BYTES_PER_QUERY = _BYTES_PER_TIED_POINT * (_INITIAL_TIE_CAPACITY + 1)
# Below this many queries per thread and from this many indexed values, `Index.search_knn_into` divides the rows
# among the threads, while `Index.reduce_queries` would leave threads idle.
_MIN_QUERIES_PER_THREAD = 12
_MIN_PARTITIONED_VALUES = 1 << 23

# The (row_indices, offsets) of an index's merged duplicates, as in `Points.groups`, or None if each point is a row.
type _Groups = tuple[IndexArray, IndexArray] | None


class Neighborhoods(NamedTuple):
    """The k nearest rows of each query of a batch."""

    distances: Float64Array
    indices: IndexArray
    # Row i is the sum of the targets of the other rows at `distances[i, -1]`. None if no query has such rows.
    omitted_sums: csr_array | None

    def select(self, queries: IndexArray | slice, first_rank: int = 0) -> Neighborhoods:
        """Return the neighborhoods of `queries`, without their first `first_rank` neighbors."""
        return Neighborhoods(
            np.ascontiguousarray(self.distances[queries, first_rank:]),
            np.ascontiguousarray(self.indices[queries, first_rank:]),
            None if self.omitted_sums is None else self.omitted_sums[queries],
        )


def concatenate_neighborhoods(batches: Sequence[Neighborhoods]) -> Neighborhoods:
    """Return the neighborhoods of the queries of all `batches`, in order."""
    distances, indices, sums = zip(*batches, strict=True)
    n_columns = max((batch_sums.shape[1] for batch_sums in sums if batch_sums is not None), default=0)
    omitted_sums = None
    if n_columns:
        blocks = [csr_array((len(rows), n_columns)) if block is None else block for rows, _, block in batches]
        omitted_sums = vstack(blocks, format="csr")
    return Neighborhoods(np.concatenate(distances), np.concatenate(indices), omitted_sums)


class TargetTable:
    """The additive targets of the training rows. `build_matrix` returns them, and is called at the first tie."""

    def __init__(self, build_matrix: Callable[[], csr_array]) -> None:
        self.build_matrix = build_matrix
        self.group_sums: CsrView | None = None

    @cached_property
    def rows(self) -> CsrView:
        return CsrView(self.build_matrix())

    def get_group_sums(self, groups: _Groups) -> CsrView | None:
        """Return the sum of the targets of each of `groups`. An index has one grouping, so the sums are cached."""
        if groups is None:
            return None
        if self.group_sums is None:
            self.group_sums = CsrView(count_columns(*groups, self.rows.n_rows) @ self.rows.matrix)
        return self.group_sums


def count_columns(columns: IndexArray, offsets: IndexArray, n_columns: int) -> csr_array:
    """Return a matrix whose row i has an entry of 1 for each of `columns[offsets[i]:offsets[i + 1]]`."""
    return csr_array((np.ones(len(columns)), columns, offsets), shape=(len(offsets) - 1, n_columns))


def search_without_ties(
    index: Index, queries: Matrix, k: int, self_offset: int, executor: Executor, params: SearchParameters | None = None
) -> Neighborhoods:
    """Return the result of `index.search_knn` for one batch from `index.iter_query_batches`, with no omitted rows."""
    distances = np.empty((queries.shape[0], k))
    indices = np.empty(distances.shape, np.int64)
    index.search_knn_into(queries, self_offset, distances, indices, executor, params)
    return Neighborhoods(distances, indices, None)


def search_neighborhoods(
    index: Index, queries: Matrix, k: int, self_rows: IndexArray | None, targets: TargetTable, executor: Executor
) -> Neighborhoods:
    """Search `index` exactly for one batch from its `iter_query_batches`, excluding each query's row in `self_rows`."""
    if self_rows is None and k < index.n_rows and _needs_row_partitions(index, queries, executor):
        distances, indices, _ = search_without_ties(index, queries, k + 1, -1, executor)
        if (distances[:, k] > distances[:, k - 1]).all():
            return Neighborhoods(distances[:, :k].copy(), indices[:, :k].copy(), None)
        executor = executor.without_progress()

    search = _TieSearch(index, queries, k, self_rows, _INITIAL_TIE_CAPACITY, executor)
    if not index.has_compiled_metric and search.indices[:, -1].max() == INVALID_INDEX:
        # A precomputed graph stores too few neighbors. The plain search raises the error for that.
        search_without_ties(index, queries, k, -1 if self_rows is None else int(self_rows[0]), executor)
    if not np.count_nonzero(search.n_tied_points):
        return Neighborhoods(search.distances, search.indices, None)

    omitted_sums = search.sum_omitted_targets(targets)
    overflowed = np.flatnonzero(search.n_tied_points > _INITIAL_TIE_CAPACITY)
    if len(overflowed):
        # A lazy index may merge duplicates before the retry, which then also records the k + 1 kept points.
        capacity = int(search.n_tied_points.max()) + k + 1
        parts = []
        for batch in iter_batch_slices(len(overflowed), _BYTES_PER_TIED_POINT * capacity):
            rows = overflowed[batch]
            batch_self_rows = None if self_rows is None else self_rows[rows]
            retry = _TieSearch(index, queries[rows], k, batch_self_rows, capacity, executor.without_progress())
            parts.append(retry.sum_omitted_targets(targets))
        offsets = np.searchsorted(overflowed, np.arange(queries.shape[0] + 1))
        omitted_sums += count_columns(np.arange(len(overflowed)), offsets, len(overflowed)) @ vstack(
            parts, format="csr"
        )
    return Neighborhoods(search.distances, search.indices, omitted_sums)


def _needs_row_partitions(index: Index, queries: Matrix, executor: Executor) -> bool:
    """Return whether `queries` are too few to occupy all threads in a brute-force search of a large dense `index`."""
    return (
        index.n_rows * queries.shape[1] >= _MIN_PARTITIONED_VALUES
        and executor.n_threads > 1
        and queries.shape[0] < _MIN_QUERIES_PER_THREAD * executor.n_threads
        and index.algorithm not in ("kd_tree", "ball_tree")
        and not index.accepts_sparse
    )


class _TieSearch:
    """The outputs of `TieReducer` for a batch of queries, with up to `capacity` tied points for each."""

    def __init__(
        self, index: Index, queries: Matrix, k: int, self_rows: IndexArray | None, capacity: int, executor: Executor
    ) -> None:
        n_queries = queries.shape[0]
        self.self_rows = self_rows
        self.distances = np.empty((n_queries, k))
        self.indices = np.empty((n_queries, k), np.int64)
        self.tied_points = np.empty((n_queries, capacity), np.int64)
        self.n_tied_points = np.zeros(n_queries, np.int64)
        self.groups: _Groups = None
        outputs = self.distances, self.indices, self.tied_points, self.n_tied_points

        def make_reducer(query_points: Points | None, points: Points | None) -> TieReducer:
            if points is not None:
                self.groups = points.groups
            return TieReducer(query_points, points, self_rows, executor.check_cancelled, *outputs)

        index.reduce_queries(queries, ReducerFactory(make_reducer, k), executor)

    def sum_omitted_targets(self, targets: TargetTable) -> csr_array:
        """Return `Neighborhoods.omitted_sums`, with an empty row for each query whose ties exceed the capacity."""
        arrays = sum_omitted_targets(
            targets.rows,
            targets.get_group_sums(self.groups),
            self.distances,
            self.indices,
            self.self_rows,
            self.tied_points,
            self.n_tied_points,
        )
        return csr_array(arrays, shape=(len(self.indices), targets.rows.n_features))
