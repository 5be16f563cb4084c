"""Indexes that search the probed lists: exactly, or by codes that select a shortlist."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points
from fastml._kernels.ivf.coarse_quantizer import encode_queries, find_nearest_lists
from fastml._kernels.ivf.inverted_lists import InvertedLists, scan_lists
from fastml._kernels.search.knn_reducer import KnnReducer, get_query_state_bytes
from fastml._search.brute_force import BruteForceIndex
from fastml._search.index import INVALID_INDEX, WORKING_MEMORY_BYTES, Index, ReducerFactory, SearchParameters
from fastml._search.ivf.list_assignment import ListAssignment
from fastml._search.ivf.quantizer import Quantizer
from fastml._search.packing import make_assignment_encodings

_MIN_QUERIES_FOR_THREADS = 32
# Enough queries per task to fill the tiles of the lists that they have in common.
_MAX_SCAN_CHUNK_SIZE = 1024
_ENCODE_CHUNK_SIZE = 256
_MAX_PROBE_CHUNK_SIZE = 384
# The blocks of panels that are packed between two cancellation checks.
_BLOCKS_PER_PACK_CALL = 64
# An int32 list index, and the float64 distance and int64 index from the search of the centers.
_BYTES_PER_PROBE = 20
# A retry probes `1 + n_probe // _PROBE_GROWTH_DIVISOR` more lists: one at a time at first, then geometrically more.
_PROBE_GROWTH_DIVISOR = 16
# The residual that the projection discards is correlated between a query and its neighbors. About half of a point's
# squared residual gives the best recall.
_RESIDUAL_WEIGHT = 0.5


class IVFIndex(Index, ABC):
    """An index whose k-nearest searches scan `params.n_probe` lists.

    Searches with `params=None` and radius searches are exact. `pack_points(points, panels)` writes the codes of points.
    """

    algorithm = "cluster"

    def __init__(
        self,
        points: Points,
        assignment: ListAssignment,
        encoding: Encoding,
        pack_points: Callable[[Points, Array], None],
        executor: Executor,
    ) -> None:
        self.points = points
        self.n_rows = len(points.array)
        self.exact_index = BruteForceIndex(points, executor, keep_panels=False)
        self.list_sizes = np.diff(assignment.offsets)
        self.n_lists = len(self.list_sizes)
        self.lists = _pack_lists(points, assignment, encoding, pack_points, executor)

    @abstractmethod
    def find_nearest_lists(self, queries: Points, n_probe: int, executor: Executor) -> tuple[Array, Array]:
        """Return the codes of `queries`, and the int32 indices of each query's `n_probe` nearest lists, in order."""

    def reduce_queries(self, queries: Matrix, reducer_factory: ReducerFactory, executor: Executor) -> None:
        self.exact_index.reduce_queries(queries, reducer_factory, executor)

    def get_scratch_bytes_per_query(self, params: SearchParameters | None) -> int:
        return 0 if params is None else self.lists.encoding.query_bytes + _BYTES_PER_PROBE * params.n_probe

    def search_knn_into(
        self,
        queries: Matrix,
        self_offset: int,
        distances: Float64Array,
        indices: IndexArray,
        executor: Executor,
        params: SearchParameters | None,
    ) -> None:
        if params is None:
            self.exact_index.search_knn_into(queries, self_offset, distances, indices, executor, params)
            return
        n_probe, shortlist_size = params
        query_points = Points(queries, self.points.metric)
        codes, probes = self.find_nearest_lists(query_points, n_probe, executor)
        # Sorting by nearest list puts the queries that have lists in common in the same chunk.
        pending = np.argsort(probes[:, 0], kind="stable") if len(queries) > 1 else np.zeros(1, np.int64)

        def scan_chunk(start: int, stop: int) -> None:
            reducer = KnnReducer(
                query_points, self.points, self_offset, executor.check_cancelled, distances, indices, shortlist_size
            )
            scan_lists(reducer, self.lists, codes, probes, pending[start:stop], shortlist_size > 0)

        n_candidates = max(shortlist_size, indices.shape[1])
        _run_scan(scan_chunk, len(pending), n_candidates, executor)
        executor.update_progress(len(queries))

        # Retry with more lists the queries whose lists hold fewer than k rows. `scan_chunk` reads the new arrays.
        while np.count_nonzero(is_incomplete := indices[:, -1] == INVALID_INDEX):
            pending = np.flatnonzero(is_incomplete)
            n_probe = min(n_probe + 1 + n_probe // _PROBE_GROWTH_DIVISOR, self.n_lists)
            probes = np.empty((len(queries), n_probe), np.int32)
            _, probes[pending] = self.find_nearest_lists(query_points.select(pending), n_probe, executor)
            _run_scan(scan_chunk, len(pending), n_candidates, executor)

    def compute_scan_fraction(self, queries: Matrix, executor: Executor, *, params: SearchParameters) -> float:
        """Return the mean number of centers, codes and shortlisted points that a query reads, divided by `n_rows`."""
        n_scanned = 0
        for _, batch in self.iter_query_batches(queries, self.get_scratch_bytes_per_query(params)):
            _, probes = self.find_nearest_lists(Points(batch, self.points.metric), params.n_probe, executor)
            n_scanned += int(self.list_sizes[probes].sum())
        return float(n_scanned / queries.shape[0] + self.n_lists + params.shortlist_size) / self.n_rows

    def _allocate_codes(self, n_queries: int) -> Array:
        return np.zeros((n_queries, self.lists.encoding.query_bytes), np.uint8)


class IVFFlatIndex(IVFIndex):
    """Finds the exact nearest rows within the exact nearest lists. `params.shortlist_size` must be 0."""

    def __init__(self, points: Points, assignment: ListAssignment, executor: Executor) -> None:
        encoding = make_assignment_encodings(points)[0]

        def pack_points(list_points: Points, panels: Array) -> None:
            encoding.pack_panels(list_points, panels, 0, len(panels))

        super().__init__(points, assignment, encoding, pack_points, executor)
        self.center_index = BruteForceIndex(Points(assignment.centers, points.metric), executor)

    def find_nearest_lists(self, queries: Points, n_probe: int, executor: Executor) -> tuple[Array, Array]:
        codes = self._allocate_codes(queries.n_points)

        def encode_chunk(start: int, stop: int) -> None:
            encode_queries(self.lists.encoding, queries, start, codes[start:stop], False)

        executor.parallel_for(encode_chunk, queries.n_points, _ENCODE_CHUNK_SIZE)
        _, probes = self.center_index.search_knn(queries.get_rows(), n_probe, executor.without_progress())
        return codes, probes.astype(np.int32)


class IVFQuantizedIndex(IVFIndex):
    """Ranks centers and points by their codes, and refines the best `params.shortlist_size` points, at least 1."""

    def __init__(
        self, points: Points, assignment: ListAssignment, components: Array | None, executor: Executor
    ) -> None:
        self.quantizer = Quantizer(points, components)
        encoding = self.quantizer.encoding
        pack_points = partial(self.quantizer.pack_points, residual_weight=_RESIDUAL_WEIGHT)
        super().__init__(points, assignment, encoding, pack_points, executor)
        self.center_panels = encoding.allocate_panels(self.n_lists)
        self.quantizer.pack_points(Points(assignment.centers, points.metric), self.center_panels, residual_weight=0)

    def find_nearest_lists(self, queries: Points, n_probe: int, executor: Executor) -> tuple[Array, Array]:
        n_queries = queries.n_points
        codes = self._allocate_codes(n_queries)
        probes = np.empty((n_queries, n_probe), np.int32)

        def process_chunk(start: int, stop: int) -> None:
            chunk_codes = codes[start:stop]
            self.quantizer.encode_queries(queries, start, chunk_codes)
            find_nearest_lists(
                self.quantizer.encoding, chunk_codes, self.center_panels, self.n_lists, probes[start:stop]
            )

        if n_queries < _MIN_QUERIES_FOR_THREADS:
            chunk_size = n_queries
        else:
            chunk_size = executor.get_chunk_size(n_queries, _MAX_PROBE_CHUNK_SIZE)
        executor.parallel_for(process_chunk, n_queries, chunk_size)
        return codes, probes


def _pack_lists(
    points: Points,
    assignment: ListAssignment,
    encoding: Encoding,
    pack_points: Callable[[Points, Array], None],
    executor: Executor,
) -> InvertedLists:
    """Pack the points of each list with `pack_points`, padding each list to whole panels."""
    _, point_indices, offsets = assignment
    panel_rows = encoding.panel_rows
    panel_offsets = np.append(0, np.cumsum(ceil_div(np.diff(offsets), panel_rows)))
    panels = encoding.allocate_panels(panel_offsets[-1] * panel_rows)
    panels_per_call = _BLOCKS_PER_PACK_CALL * encoding.block_panels

    def pack_list(list_index: int, _: int) -> None:
        list_panels = panels[panel_offsets[list_index] : panel_offsets[list_index + 1]]
        list_points = point_indices[offsets[list_index] : offsets[list_index + 1]]
        for start in range(0, len(list_panels), panels_per_call):
            executor.check_cancelled()
            stop = start + panels_per_call
            pack_points(points.select(list_points[start * panel_rows : stop * panel_rows]), list_panels[start:stop])

    executor.parallel_for(pack_list, len(offsets) - 1, 1)
    has_overlap = len(point_indices) > points.n_points
    return InvertedLists(encoding, panels, point_indices, offsets, panel_offsets, has_overlap)


def _run_scan(scan_chunk: Callable[[int, int], None], n_queries: int, n_candidates: int, executor: Executor) -> None:
    """Call `scan_chunk` on chunks of `range(n_queries)` whose `n_candidates` per query fit in the working memory."""
    if n_queries < _MIN_QUERIES_FOR_THREADS:
        scan_chunk(0, n_queries)
        return
    capacity = WORKING_MEMORY_BYTES // (executor.n_threads * get_query_state_bytes(n_candidates))
    chunk_size = executor.get_chunk_size(n_queries, min(capacity, _MAX_SCAN_CHUNK_SIZE))
    executor.parallel_for(scan_chunk, n_queries, chunk_size)
