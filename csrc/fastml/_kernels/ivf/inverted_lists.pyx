"""Scanning the inverted lists that each query probes. Queries that probe the same list are scanned in one tile."""
cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int32_t
from libc.string cimport memcpy, memset

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport MAX_PANEL_ROWS, MAX_TILE_QUERIES, TileOutput, select_smallest
from fastml._kernels.search.reducer cimport QueryState, Reducer
from fastml._kernels.search.scan cimport IdRange, scan_block

import numpy as np


@cython.final
cdef class InvertedLists:
    """The packed points of every list.

    List i holds the points `point_indices[offsets[i]:offsets[i + 1]]`, packed in
    `panels[panel_offsets[i]:panel_offsets[i + 1]]`. With `has_overlap`, a point can be in several lists.
    """

    def __init__(self, Encoding encoding, panels, point_indices, offsets, panel_offsets, has_overlap):
        self.encoding = encoding
        self.panels = panels
        self.point_indices = point_indices
        self.offsets = offsets
        self.panel_offsets = panel_offsets
        self.has_overlap = has_overlap
        self.max_padded_size = np.diff(panel_offsets).max() * encoding.panel_rows

    cdef void select_list(self, TileContext* context, Py_ssize_t list_index) noexcept nogil:
        """Set the panels of `context` to those of list `list_index`."""
        context.panels = &self.panels[self.panel_offsets[list_index], 0]
        context.n_panels = self.panel_offsets[list_index + 1] - self.panel_offsets[list_index]


cdef void group_queries_by_list(
    const int32_t[:, ::1] probes,
    const int64_t[::1] query_indices,
    Py_ssize_t probe_start,
    Py_ssize_t probe_stop,
    Py_ssize_t n_lists,
    int32_t* group_stops,
    int32_t* queries_by_list,
) noexcept nogil:
    """Group the queries by the lists in `probes[:, probe_start:probe_stop]`, with a counting sort.

    `queries_by_list` receives indices into `query_indices`, and `group_stops[i]` the end of the group of list i.
    """
    cdef Py_ssize_t i, probe
    cdef int32_t list_index, group_size
    cdef int32_t group_start = 0
    memset(group_stops, 0, n_lists * sizeof(int32_t))
    for i in range(query_indices.shape[0]):
        for probe in range(probe_start, probe_stop):
            group_stops[probes[query_indices[i], probe]] += 1
    for i in range(n_lists):
        group_size = group_stops[i]
        group_stops[i] = group_start
        group_start += group_size
    for i in range(query_indices.shape[0]):
        for probe in range(probe_start, probe_stop):
            list_index = probes[query_indices[i], probe]
            queries_by_list[group_stops[list_index]] = i
            group_stops[list_index] += 1


cdef int add_top_candidates(
    Reducer reducer,
    QueryState** states,
    InvertedLists lists,
    TileContext* context,
    Py_ssize_t list_index,
    float* scores,
) except -1 nogil:
    """Score all of list `list_index` for the queries in `context`, and add only each query's best points to `reducer`.

    In a query's first list, this avoids the many candidates that pass while its threshold is still decreasing.
    `scores` is scratch memory for one row per query and one more.
    """
    cdef Py_ssize_t list_start = lists.offsets[list_index]
    cdef Py_ssize_t list_size = lists.offsets[list_index + 1] - list_start
    cdef Py_ssize_t stride = context.n_panels * lists.encoding.panel_rows
    cdef TileOutput output = TileOutput(scores, stride, 0, 1, False)
    cdef int32_t* selected = <int32_t*>scores + context.n_queries * stride
    cdef Py_ssize_t query, i, n_selected
    cdef double norm
    lists.encoding.tiles.compute_distances(context, 0, &output)
    for query in range(context.n_queries):
        n_selected = select_smallest(scores + query * stride, list_size, reducer.n_to_keep, selected)
        for i in range(n_selected):
            norm = sqrt(max(scores[query * stride + selected[i]], 0)) * lists.encoding.inverse_scale
            reducer.add_candidate(states[query], lists.point_indices[list_start + selected[i]], norm, norm)
        # Called for its side effects: it tightens the query's threshold and prunes the candidates.
        reducer.count_excess_candidates(states[query])
    return 0


def scan_lists(
    Reducer reducer,
    InvertedLists lists,
    const unsigned char[:, ::1] codes,
    const int32_t[:, ::1] probes,
    const int64_t[::1] query_indices,
    bint is_approximate,
):
    """Pass to `reducer` the candidates of each query i in `query_indices`, from the lists in `probes[i]`.

    `codes` holds the encoded queries. With `is_approximate`, the error bounds of all codes must be 0.
    """
    cdef Encoding encoding = lists.encoding
    cdef Py_ssize_t n_queries = query_indices.shape[0]
    cdef Py_ssize_t n_lists = lists.offsets.shape[0] - 1
    cdef Py_ssize_t query_bytes = encoding.query_bytes
    cdef Buffer tile_codes = encoding.allocate_queries(1)
    cdef Buffer group_buffer = Buffer((n_lists + n_queries * probes.shape[1]) * sizeof(int32_t))
    cdef Py_ssize_t scores_per_query = lists.max_padded_size + MAX_PANEL_ROWS if is_approximate else 0
    cdef Buffer scores = Buffer((min(encoding.tile_queries, n_queries) + 1) * scores_per_query * sizeof(float))
    cdef int32_t* group_stops = <int32_t*>group_buffer.data
    cdef int32_t* queries_by_list = group_stops + n_lists
    cdef QueryState* states[MAX_TILE_QUERIES]
    cdef Py_ssize_t i, query, tile_start, probe_start, probe_stop, list_index
    cdef IdRange id_range = IdRange(0, &lists.point_indices[0], lists.has_overlap)
    cdef TileContext context
    encoding.init_tile_context(&context)
    context.queries = tile_codes.data
    reducer.allocate_states(n_queries)
    with nogil:
        for i in range(n_queries):
            reducer.begin_query(reducer.states + i, query_indices[i])
        # The first pass scans each query's nearest list, to tighten its threshold. The second scans its other lists.
        for probe_start in range(2):
            probe_stop = 1 if probe_start == 0 else probes.shape[1]
            group_queries_by_list(probes, query_indices, probe_start, probe_stop, n_lists, group_stops, queries_by_list)
            tile_start = 0
            for list_index in range(n_lists):
                while tile_start < group_stops[list_index]:
                    lists.select_list(&context, list_index)
                    id_range.start = lists.offsets[list_index]
                    context.n_queries = min(encoding.tile_queries, group_stops[list_index] - tile_start)
                    for query in range(context.n_queries):
                        states[query] = reducer.states + queries_by_list[tile_start + query]
                        memcpy(tile_codes.data + query * query_bytes, &codes[states[query].query, 0], query_bytes)
                    if is_approximate and probe_start == 0:
                        add_top_candidates(reducer, states, lists, &context, list_index, <float*>scores.data)
                    else:
                        scan_block(reducer, states, encoding, &context, id_range)
                    reducer.record_work(context.n_panels * encoding.panel_bytes)
                    tile_start += context.n_queries
        for i in range(n_queries):
            reducer.end_query(reducer.states + i)


def enhance_lists(const int64_t[::1] point_indices, const int64_t[::1] offsets, const int64_t[:, ::1] neighbors):
    """Return (point_indices, offsets) of lists that hold their own points, then those points' `neighbors`, each once.

    A point whose row of `neighbors` is -1 adds none.
    """
    cdef Py_ssize_t n_lists = offsets.shape[0] - 1
    cdef Py_ssize_t n_written = 0
    cdef Py_ssize_t list_index, i, j, point, neighbor
    cdef int64_t[::1] last_list_of_point = np.full(neighbors.shape[0], -1)
    cdef int64_t[::1] new_offsets = np.zeros(n_lists + 1, np.int64)
    # The extra entry is for the branchless loop, which writes a neighbor before it tests for a repeat.
    cdef Py_ssize_t capacity = point_indices.shape[0] * min(neighbors.shape[1] + 1, n_lists) + 1
    cdef int64_t[::1] new_indices = np.empty(capacity, np.int64)
    with nogil:
        for list_index in range(n_lists):
            for i in range(offsets[list_index], offsets[list_index + 1]):
                point = point_indices[i]
                new_indices[n_written] = point
                last_list_of_point[point] = list_index
                n_written += 1
            for i in range(offsets[list_index], offsets[list_index + 1]):
                point = point_indices[i]
                if neighbors[point, 0] < 0:
                    continue
                for j in range(neighbors.shape[1]):
                    neighbor = neighbors[point, j]
                    new_indices[n_written] = neighbor
                    n_written += last_list_of_point[neighbor] != list_index
                    last_list_of_point[neighbor] = list_index
            new_offsets[list_index + 1] = n_written
    return np.array(new_indices[:n_written]), np.asarray(new_offsets)
