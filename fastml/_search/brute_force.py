"""Brute-force search: the int8 filter, then the float32 filter, then an exact scan if neither discards enough."""

import numpy as np

from fastml._core.arithmetic import ceil_div, round_up
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml._kernels.core import simd
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points
from fastml._kernels.search.exact_scan import scan_exact
from fastml._kernels.search.pairwise import compute_block_exact
from fastml._kernels.search.scan import scan_tiles, scan_unpacked
from fastml._search import cost_model
from fastml._search.index import (
    WORKING_MEMORY_BYTES,
    Index,
    ReducerFactory,
    SearchParameters,
    make_knn_reducer_factory,
    merge_knn_results,
)
from fastml._search.packing import MAX_PANEL_ROWS, MAX_TILE_DIMS, estimate_center_and_scale, pack_points

# Enough queries to amortize reading or packing every point once.
_MAX_QUERIES_PER_TASK = 600
_MIN_QUERIES_FOR_PACKING = 4
# Filtering this many values takes about as long as waking a thread.
_MIN_VALUES_PER_THREAD = 1 << 22
# The fixed cost of a query, in filtered values.
_QUERY_OVERHEAD_VALUES = 20_000
# With fewer queries per thread, the threads divide the points instead of the queries.
_MIN_QUERIES_PER_THREAD = 12
_MIN_PARTITION_POINTS_PER_NEIGHBOR = 64

# The sample from which the size of a radius result is estimated.
_N_SAMPLE_QUERIES = 8
_N_SAMPLE_POINTS = 96
_MIN_PAIRS_FOR_ESTIMATE = 100_000
_MIN_MEASURABLE_FRACTION = 0.02


class BruteForceIndex(Index):
    """Compares each query with every point.

    With `keep_panels`, the int8 panels are stored if the processor and the metric support them. Float panels are
    always packed during the search. Without `use_filter`, every distance is computed exactly.
    """

    algorithm = "brute"

    def __init__(
        self, points: Points, executor: Executor, *, keep_panels: bool = True, use_filter: bool = True
    ) -> None:
        self.points = points
        self.n_rows = len(points.array)
        # (encoding, stored panels or None), fastest first.
        self.filter_stages: list[tuple[Encoding, Array | None]] = []
        metric = points.metric
        if not use_filter or metric.n_dims > MAX_TILE_DIMS:
            return
        center, scale = estimate_center_and_scale(points, centered=True)
        if metric.has_euclidean_norm and simd.has_int8_kernels():
            encoding = Encoding("int8", metric, center, scale)
            self.filter_stages.append((encoding, pack_points(points, encoding, executor) if keep_panels else None))
        if not (self.filter_stages and _has_low_cardinality(points)):
            self.filter_stages.append((Encoding("float32", metric, center, scale), None))

    def reduce_queries(self, queries: Matrix, reducer_factory: ReducerFactory, executor: Executor) -> None:
        query_points = Points(queries, self.points.metric)
        failed_encodings: set[Encoding] = set()

        def scan_queries(start: int, stop: int) -> None:
            self._scan(query_points, reducer_factory, (start, stop), (0, self.points.n_points), failed_encodings)
            executor.update_progress(stop - start)

        chunk_size = self._get_queries_per_task(len(queries), reducer_factory, executor)
        executor.parallel_for(scan_queries, len(queries), chunk_size)

    def search_knn_into(
        self,
        queries: Matrix,
        self_offset: int,
        distances: Float64Array,
        indices: IndexArray,
        executor: Executor,
        params: SearchParameters | None,
    ) -> None:
        n_points = self.points.n_points
        k = indices.shape[1]
        max_partitions = min(
            n_points * self.points.metric.n_dims // _MIN_VALUES_PER_THREAD,
            n_points // (_MIN_PARTITION_POINTS_PER_NEIGHBOR * k),
        )
        if (
            max_partitions < 2
            or len(queries) >= _MIN_QUERIES_PER_THREAD * executor.n_threads
            or executor.n_threads == 1
        ):
            return super().search_knn_into(queries, self_offset, distances, indices, executor, params)

        # Each thread searches one partition of the points for all queries.
        partition_size = round_up(ceil_div(n_points, min(max_partitions, executor.n_threads)), MAX_PANEL_ROWS)
        shape = ceil_div(n_points, partition_size), len(queries), k
        partition_distances = np.empty(shape)
        partition_indices = np.empty(shape, np.int64)
        query_points = Points(queries, self.points.metric)

        def scan_partition(start: int, stop: int) -> None:
            partition = start // partition_size
            reducer_factory = make_knn_reducer_factory(
                partition_distances[partition], partition_indices[partition], self_offset, executor
            )
            self._scan(query_points, reducer_factory, (0, len(queries)), (start, stop), set())

        executor.parallel_for(scan_partition, n_points, partition_size)
        executor.update_progress(len(queries))
        distances[:], indices[:] = merge_knn_results(k, *zip(partition_distances, partition_indices, strict=True))

    def estimate_result_size(self, queries: Matrix, radii: Float64Array) -> int:
        return estimate_radius_result_size(self.points, queries, radii)

    def _scan(
        self,
        queries: Points,
        reducer_factory: ReducerFactory,
        query_range: tuple[int, int],
        point_range: tuple[int, int],
        failed_encodings: set[Encoding],
    ) -> None:
        """Search a range of points for a range of queries, with the first filter that stays within its budget.

        A filter that exceeds its budget is added to `failed_encodings`, so that later tasks skip it.
        """
        n_queries = query_range[1] - query_range[0]
        n_points = point_range[1] - point_range[0]
        can_pack = n_queries >= _MIN_QUERIES_FOR_PACKING
        skips_filters = can_pack and is_exact_scan_cheaper(self.points, reducer_factory.expected_result_size)
        for encoding, panels in () if skips_filters else self.filter_stages:
            if panels is None and not can_pack:
                break
            if encoding in failed_encodings:
                continue
            max_false_positives = n_points * self._get_false_positive_budget(encoding, n_queries)
            reducer = reducer_factory.make_reducer(queries, self.points)
            if scan_tiles(reducer, encoding, panels, *query_range, *point_range, max_false_positives):
                return
            failed_encodings.add(encoding)
        scan = scan_exact if can_pack else scan_unpacked
        scan(reducer_factory.make_reducer(queries, self.points), *query_range, *point_range)

    def _get_false_positive_budget(self, encoding: Encoding, n_queries: int) -> float:
        """Return the number of refinements per point that cost as much as the stage after `encoding`."""
        metric = self.points.metric
        is_last_stage = encoding is self.filter_stages[-1][0]
        estimate_pair_ns = cost_model.estimate_exact_scan_ns if is_last_stage else cost_model.estimate_float32_filter_ns
        scan_cost = n_queries * estimate_pair_ns(metric) / cost_model.estimate_refine_ns(metric)
        return cost_model.REFINEMENTS_PER_PACKED_POINT + scan_cost

    def _get_queries_per_task(self, n_queries: int, reducer_factory: ReducerFactory, executor: Executor) -> int:
        """Return a chunk size that fills whole tiles and keeps all reducers within the working memory."""
        if n_queries == 1:
            return 1
        n_dims = self.points.metric.n_dims
        encoding = self.filter_stages[0][0] if self.filter_stages else None
        values_per_query = self.points.n_points * (encoding.row_words if encoding else n_dims) + _QUERY_OVERHEAD_VALUES
        n_values = n_queries * values_per_query
        if n_values < _MIN_VALUES_PER_THREAD and n_queries * reducer_factory.bytes_per_query < WORKING_MEMORY_BYTES:
            return n_queries
        capacity = WORKING_MEMORY_BYTES // (executor.n_threads * (reducer_factory.bytes_per_query + 8 * n_dims))
        multiple = encoding.tile_queries if encoding and capacity >= encoding.tile_queries else 1
        return executor.get_chunk_size(n_queries, min(capacity, _MAX_QUERIES_PER_TASK), multiple)


def _has_low_cardinality(points: Points) -> bool:
    """Return whether a sample of 8 points by 64 dimensions has over 32 values, at most 4 of them distinct.

    The candidates that pass the int8 filter are then ties, which a float32 filter cannot remove.
    """
    rows = points.get_rows(slice(None, None, points.n_points // 8 + 1))
    sample = rows[:, :: points.metric.n_dims // 64 + 1]
    return sample.size > 32 and len(set(sample.ravel().tolist())) <= 4


def is_exact_scan_cheaper(points: Points, result_size: int) -> bool:
    """Return whether computing every distance is faster than refining `result_size` candidates per query."""
    refine_ns = result_size * cost_model.estimate_refine_ns(points.metric)
    return refine_ns > len(points.array) * cost_model.estimate_exact_scan_ns(points.metric)


def estimate_radius_result_size(points: Points, queries: Matrix, radii: Float64Array) -> int:
    """Estimate the number of rows within a query's radius from a sample. Return 0 if it is too small to measure."""
    if len(radii) < _MIN_QUERIES_FOR_PACKING or len(radii) * points.n_points < _MIN_PAIRS_FOR_ESTIMATE:
        return 0
    query_rows = slice(None, None, ceil_div(len(radii), _N_SAMPLE_QUERIES))
    sample = queries[query_rows]
    sample_queries = Points(sample if isinstance(sample, np.ndarray) else sample.toarray(), points.metric)
    sample_points = points.select(np.arange(0, points.n_points, ceil_div(points.n_points, _N_SAMPLE_POINTS)))
    distances = np.empty((sample_queries.n_points, sample_points.n_points))
    compute_block_exact(sample_queries, sample_points, distances, 0, sample_queries.n_points, 0, sample_points.n_points)
    fraction = np.mean(distances <= radii[query_rows, None])
    return int(fraction * len(points.array)) if fraction > _MIN_MEASURABLE_FRACTION else 0
