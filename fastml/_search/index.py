"""The interface of every index, and the batching of queries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastml._core.large_integers import check_exact_integers, subtract_offsets
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml._kernels.core.points import Points
from fastml._kernels.search.knn_reducer import KnnReducer, get_query_state_bytes
from fastml._kernels.search.reducer import Reducer
from fastml._search.radius_results import PendingRadiusResults, RadiusResult, concatenate_radius_results

# The scratch memory of all threads together. One batch of results takes up to half as much in addition.
WORKING_MEMORY_BYTES = 24 << 20
# Fills the entries of a k-nearest result for which no neighbor was found.
INVALID_INDEX = np.iinfo(np.int64).max

_OVERHEAD_BYTES_PER_QUERY = 32
# A float64 distance and an int64 index.
_BYTES_PER_NEIGHBOR = 16
# The first batch of a radius search assumes at most this many neighbors per query, if there is no estimate.
_MAX_ASSUMED_RESULT_SIZE = 1 << 14
_MAX_BATCH_GROWTH = 8
# The result of `subtract_offsets` and its temporary arrays.
_SHIFT_BYTES_PER_VALUE = 48


class SearchParameters(NamedTuple):
    """The settings of one approximate search. Exact indexes ignore them."""

    # The number of inverted lists that each query scans.
    n_probe: int
    # The number of candidates that are refined. 0 means every candidate that the error bounds cannot exclude.
    shortlist_size: int = 0


class ReducerFactory(NamedTuple):
    """Creates the reducers that collect the results of one search."""

    # Takes (queries, points), or (None, None) if the index supplies exact distances. Each task calls it once.
    make_reducer: Callable[[Points | None, Points | None], Reducer]
    expected_result_size: int

    @property
    def bytes_per_query(self) -> int:
        return get_query_state_bytes(self.expected_result_size)


class Index(ABC):
    """A searchable set of rows.

    In every search, `self_offset >= 0` declares that query i is the index's own row `self_offset + i`, and excludes
    that row from its result. The default, -1, is for all other queries.
    """

    algorithm: str
    n_rows: int
    # Whether the kernels compute the distances, in which case infinity means an overflow.
    has_compiled_metric = True
    accepts_sparse = False
    # Subtracted from the columns of the rows, and so of each query, to make integers beyond 2^53 exact in float64.
    integer_offsets: Float64Array | None = None

    def search_knn(
        self,
        queries: Matrix,
        k: int,
        executor: Executor,
        *,
        self_offset: int = -1,
        params: SearchParameters | None = None,
    ) -> tuple[Float64Array, IndexArray]:
        """Return the distances and indices of each query's `k` nearest rows, sorted by (distance, index)."""
        shape = queries.shape[0], k
        distances = np.empty(shape)
        indices = np.empty(shape, np.int64)
        for _ in self.search_knn_batches(
            queries, k, executor, self_offset=self_offset, params=params, distances=distances, indices=indices
        ):
            pass
        return distances, indices

    def search_knn_batches(
        self,
        queries: Matrix,
        k: int,
        executor: Executor,
        *,
        self_offset: int = -1,
        params: SearchParameters | None = None,
        distances: Float64Array | None = None,
        indices: IndexArray | None = None,
    ) -> Iterator[tuple[slice, Float64Array, IndexArray]]:
        """Yield the result of `search_knn` as (query rows, distances, indices), in batches of bounded memory.

        Batches are views of `distances` and `indices` where those are given.
        """
        bytes_per_neighbor = 8 * ((distances is None) + (indices is None))
        bytes_per_query = k * bytes_per_neighbor + self.get_scratch_bytes_per_query(params)
        for rows, batch in self.iter_query_batches(queries, bytes_per_query):
            shape = batch.shape[0], k
            batch_distances = np.empty(shape) if distances is None else distances[rows]
            batch_indices = np.empty(shape, np.int64) if indices is None else indices[rows]
            batch_offset = _shift_self_offset(self_offset, rows.start)
            self.search_knn_into(batch, batch_offset, batch_distances, batch_indices, executor, params)
            yield rows, batch_distances, batch_indices

    def search_radius(
        self,
        queries: Matrix,
        radii: Float64Array,
        executor: Executor,
        *,
        self_offset: int = -1,
        sort_results: bool = False,
        return_distance: bool = True,
    ) -> RadiusResult:
        """Return the rows within `radii[i]` of each query i, sorted by index or, with `sort_results`, by distance."""
        batches = self._run_radius_reducers(queries, radii, executor, self_offset, sort_results, return_distance)
        return concatenate_radius_results((pending for _, pending in batches), len(radii), executor)

    def search_radius_batches(
        self,
        queries: Matrix,
        radii: Float64Array,
        executor: Executor,
        *,
        self_offset: int = -1,
        sort_results: bool = False,
        return_distance: bool = True,
    ) -> Iterator[tuple[slice, RadiusResult]]:
        """Yield the result of `search_radius` as (query rows, result), in batches of bounded memory."""
        batches = self._run_radius_reducers(queries, radii, executor, self_offset, sort_results, return_distance)
        for rows, pending in batches:
            yield rows, concatenate_radius_results([pending], len(pending.counts), executor)

    def iter_query_batches(self, queries: Matrix, bytes_per_query: int) -> Iterator[tuple[slice, Matrix]]:
        """Yield (query rows, those queries in a format that this index accepts).

        `bytes_per_query` is the memory that the caller allocates for each query of a batch.
        """
        for rows in iter_batch_slices(queries.shape[0], bytes_per_query + self._get_conversion_bytes(queries)):
            yield rows, self._convert_queries(queries[rows])

    # Subclasses implement `reduce_queries`, and may override the four methods that follow it.

    @abstractmethod
    def reduce_queries(self, queries: Matrix, reducer_factory: ReducerFactory, executor: Executor) -> None:
        """Pass the candidates of each query in one batch to a reducer."""

    def search_knn_into(
        self,
        queries: Matrix,
        self_offset: int,
        distances: Float64Array,
        indices: IndexArray,
        executor: Executor,
        params: SearchParameters | None,
    ) -> None:
        """Write the nearest rows of one batch of queries to `distances` and `indices`, whose column count is k."""
        self.reduce_queries(queries, make_knn_reducer_factory(distances, indices, self_offset, executor), executor)

    def get_scratch_bytes_per_query(self, params: SearchParameters | None) -> int:
        """Return the memory that `search_knn_into` allocates for each query of a batch."""
        return 0

    def select_radius_index(self, queries: Matrix, radii: Float64Array, executor: Executor) -> Index:
        """Return the index over the same rows that is fastest for this radius search."""
        return self

    def estimate_result_size(self, queries: Matrix, radii: Float64Array) -> int:
        """Return the approximate number of rows within a query's radius, or 0 if it is small or unknown."""
        return 0

    def _run_radius_reducers(
        self,
        queries: Matrix,
        radii: Float64Array,
        executor: Executor,
        self_offset: int,
        sort_results: bool,
        return_distance: bool,
    ) -> Iterator[tuple[slice, PendingRadiusResults]]:
        """Search batch after batch. Reducers hold a batch's results, so its size follows those of the last batch."""
        index = self.select_radius_index(queries, radii, executor)
        result_size = index.estimate_result_size(queries, radii) if self.integer_offsets is None else 0
        assumed_size = result_size or min(index.n_rows, _MAX_ASSUMED_RESULT_SIZE)
        conversion_bytes = self._get_conversion_bytes(queries)
        batch_size = _get_batch_size(_BYTES_PER_NEIGHBOR * assumed_size + conversion_bytes)
        start = 0
        while start < len(radii):
            rows = slice(start, min(start + batch_size, len(radii)))
            batch_offset = _shift_self_offset(self_offset, start)
            pending = PendingRadiusResults(radii[rows], batch_offset, sort_results, return_distance, executor)
            reducer_factory = ReducerFactory(pending.make_reducer, result_size)
            index.reduce_queries(self._convert_queries(queries[rows]), reducer_factory, executor)
            yield rows, pending
            start = rows.stop
            result_size = int(pending.counts.sum()) // len(pending.counts)
            max_batch_size = _get_batch_size(_BYTES_PER_NEIGHBOR * result_size + conversion_bytes)
            batch_size = min(_MAX_BATCH_GROWTH * batch_size, max_batch_size)

    def _get_conversion_bytes(self, queries: Matrix) -> int:
        """Return the memory per query that `_convert_queries` allocates."""
        if self.integer_offsets is not None:
            return _SHIFT_BYTES_PER_VALUE * queries.shape[1]
        return 0 if self.accepts_sparse or isinstance(queries, np.ndarray) else 8 * queries.shape[1]

    def _convert_queries(self, queries: Matrix) -> Matrix:
        """Return `queries`, dense unless this index reads sparse rows, and exact in float64."""
        if not (self.accepts_sparse or isinstance(queries, np.ndarray)):
            queries = queries.toarray()
        if self.integer_offsets is not None:
            return subtract_offsets(queries, self.integer_offsets)
        check_exact_integers(queries)
        return queries


def iter_batch_slices(n_queries: int, bytes_per_query: int) -> Iterator[slice]:
    """Yield consecutive slices of `range(n_queries)` that each take at most half the working memory."""
    batch_size = _get_batch_size(bytes_per_query)
    for start in range(0, n_queries, batch_size):
        yield slice(start, start + batch_size)


def _get_batch_size(bytes_per_query: int) -> int:
    return max(1, WORKING_MEMORY_BYTES // 2 // (_OVERHEAD_BYTES_PER_QUERY + bytes_per_query))


def make_knn_reducer_factory(
    distances: Float64Array, indices: IndexArray, self_offset: int, executor: Executor
) -> ReducerFactory:
    """Return a factory of reducers that write each query's nearest rows to `distances` and `indices`."""

    def make_reducer(queries: Points | None, points: Points | None) -> Reducer:
        return KnnReducer(queries, points, self_offset, executor.check_cancelled, distances, indices)

    return ReducerFactory(make_reducer, indices.shape[1])


def merge_knn_results(k: int, *results: Sequence[Array]) -> list[Array]:
    """Return the `k` nearest neighbors of several results for the same queries.

    Each result is (distances, indices), optionally followed by more arrays with one value per neighbor.
    """
    arrays = [np.concatenate(parts, axis=1) for parts in zip(*results, strict=True)]
    distances, indices = arrays[:2]
    rows = np.arange(len(distances))[:, None]
    columns = np.lexsort((indices, distances))[:, :k]
    return [values[rows, columns] for values in arrays]


def check_distance_overflow(distances: Float64Array) -> Float64Array:
    """Return the `distances` that a kernel computed, or raise ValueError if one is infinite."""
    if np.count_nonzero(distances == np.inf):
        raise ValueError("A distance is too large for float64. Scale X down or, for a Minkowski p near 0, increase p.")
    return distances


def _shift_self_offset(self_offset: int, first_query: int) -> int:
    """Return the `self_offset` of the batch that starts at `first_query`."""
    return self_offset + first_query if self_offset >= 0 else -1
