"""Brute-force scans that pass exact distances to a reducer, which then has nothing to refine.

`scan_exact` computes the distances, for searches in which too many pairs would pass a filter. `scan_precomputed`
reads them from the caller's arrays.
"""
from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, NAN, isnan, pow
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from fastml._kernels.core.arithmetic cimport round_up
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.metric cimport COSINE, MINKOWSKI, Metric
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport EXACT_PANEL_ROWS, NORM_L2, simd
from fastml._kernels.search.constants cimport DISTANCE_SCRATCH_ROWS, LOAD_SCRATCH_ROWS, NORM_UNDERFLOW_BOUND
from fastml._kernels.search.reducer cimport QueryState, Reducer

cdef enum:
    BLOCK_VALUES = 1 << 14  # A block of this many values stays in the cache while all queries are compared with it.
    MAX_EXACT_PANELS = 64
    MAX_BLOCK_POINTS = MAX_EXACT_PANELS * 8  # 8 is EXACT_PANEL_ROWS, whose value Cython cannot use in an array size.


cdef inline double* get_value_address(
    double* panels, Py_ssize_t n_dims, size_t point, Py_ssize_t column
) noexcept nogil:
    """Return the address of coordinate `column` of `point` in exact `panels`."""
    return panels + (point // EXACT_PANEL_ROWS * n_dims + column) * EXACT_PANEL_ROWS + point % EXACT_PANEL_ROWS


cdef void pack_exact_panels(
    Points points, Py_ssize_t start, Py_ssize_t n_points, double* scratch, double* panels
) noexcept nogil:
    """Interleave `n_points` points from `start` into float64 `panels`. The padding rows are at infinity."""
    cdef Py_ssize_t n_dims = points.metric.n_dims
    cdef Py_ssize_t i, column
    cdef const double* point
    cdef double* out
    for i in range(round_up(n_points, EXACT_PANEL_ROWS)):
        point = points.load(start + min(i, n_points - 1), scratch)
        out = get_value_address(panels, n_dims, i, 0)
        for column in range(n_dims):
            out[column * EXACT_PANEL_ROWS] = point[column] if i < n_points else INFINITY


cdef int scan_exact_block(
    Reducer reducer, Metric metric, QueryState* state, const double* query, double* panels, Py_ssize_t start,
    Py_ssize_t n_points, double* scratch,
) except -1 nogil:
    """Add the points of `panels` that are within the threshold of `query` to `state`. The first has index `start`."""
    cdef double rdists[MAX_BLOCK_POINTS]
    cdef int32_t selected[MAX_BLOCK_POINTS]
    cdef Py_ssize_t n_dims = metric.n_dims
    cdef bint is_cosine = metric.metric_type == COSINE
    cdef bint is_minkowski = metric.metric_type == MINKOWSKI
    # For Minkowski: the bound on the sum of powers, and the threshold from which it was last computed.
    cdef double max_power_sum = INFINITY
    cdef double cached_threshold = NAN
    cdef double max_rdist = (
        metric.distance_to_norm_bound(state.threshold) * (1 + reducer.relative_error) + NORM_UNDERFLOW_BOUND
    )
    cdef Py_ssize_t i, offset
    cdef const double* point
    cdef double distance
    if metric.norm == NORM_L2:
        max_rdist *= max_rdist
    if simd.compute_exact_sums(metric.norm, query, panels, n_dims, n_points, rdists) > max_rdist:
        return 0
    for i in range(simd.select_indices_le64(rdists, n_points, max_rdist, selected)):
        offset = selected[i]
        distance = metric.rdist_to_dist(rdists[offset])
        # The sum does not determine the distance if that is NaN, or if exactly one row of a cosine pair is zero,
        # which the last coordinate of the embedding indicates.
        if isnan(distance) or (
            is_cosine and query[n_dims - 1] != get_value_address(panels, n_dims, offset, n_dims - 1)[0]
        ):
            point = reducer.points.load(start + offset, scratch)
            if is_minkowski:
                if state.threshold != cached_threshold:
                    cached_threshold = state.threshold
                    max_power_sum = pow(cached_threshold * metric.rounding_factor + DBL_MIN, metric.p) + DBL_MIN
                if metric.minkowski_lower_bound(query, point) > max_power_sum:
                    continue
            distance = metric.distance(query, point, scratch + LOAD_SCRATCH_ROWS * n_dims)
        # Points arrive in index order, so one that ties with the k-th nearest cannot enter the result.
        if distance < state.threshold or (
            distance == state.threshold and (distance == INFINITY or not reducer.n_to_keep)
        ):
            reducer.add_candidate(state, start + offset, distance, distance)
    return 0


def scan_exact(
    Reducer reducer, Py_ssize_t query_start, Py_ssize_t query_stop, Py_ssize_t point_start, Py_ssize_t point_stop
):
    """Search points [point_start, point_stop) for queries [query_start, query_stop), computing every distance."""
    cdef Metric metric = reducer.points.metric
    cdef Py_ssize_t n_dims = metric.n_dims
    cdef Py_ssize_t n_queries = query_stop - query_start
    cdef Py_ssize_t block_panels = min(BLOCK_VALUES // (EXACT_PANEL_ROWS * n_dims) + 1, MAX_EXACT_PANELS)
    cdef Py_ssize_t block_rows = block_panels * EXACT_PANEL_ROWS
    cdef Buffer memory = Buffer((block_rows + n_queries + DISTANCE_SCRATCH_ROWS) * n_dims * sizeof(double))
    cdef double* panels = <double*>memory.data
    cdef double* queries = panels + block_rows * n_dims
    cdef double* scratch = queries + n_queries * n_dims
    cdef Py_ssize_t block_start = point_start
    cdef Py_ssize_t i, n_points
    reducer.needs_refinement = False
    reducer.allocate_states(n_queries)
    with nogil:
        reducer.begin_all_queries(query_start)
        for i in range(n_queries):
            memcpy(queries + i * n_dims, reducer.queries.load(query_start + i, scratch), n_dims * sizeof(double))
        while block_start < point_stop:
            n_points = min(block_rows, point_stop - block_start)
            pack_exact_panels(reducer.points, block_start, n_points, scratch, panels)
            for i in range(n_queries):
                scan_exact_block(
                    reducer, metric, reducer.states + i, queries + i * n_dims, panels, block_start, n_points, scratch
                )
                reducer.record_work(n_points * n_dims)
            block_start += n_points
        reducer.end_all_queries()


def scan_precomputed(Reducer reducer, Py_ssize_t query_start, Py_ssize_t n_queries, blocks):
    """Search for `n_queries` queries from `query_start` in `blocks` of (distances, offsets, rows, first_row).

    In each block, query `query_start + i` has `distances[offsets[i]:offsets[i + 1]]`. Their row indices are the same
    slice of `rows` or, if that is None, the integers from `first_row`. NaN is treated as infinity.
    """
    cdef const double[::1] distances
    cdef const int64_t[::1] offsets, rows
    cdef Py_ssize_t i, entry, row, first_row
    cdef double distance
    reducer.allocate_states(n_queries)
    reducer.begin_all_queries(query_start)
    for distances, offsets, rows, first_row in blocks:
        reducer.check_cancelled()
        with nogil:
            for i in range(n_queries):
                for entry in range(offsets[i], offsets[i + 1]):
                    distance = INFINITY if isnan(distances[entry]) else distances[entry]
                    if distance <= reducer.states[i].threshold:
                        row = first_row + entry - offsets[i] if rows is None else rows[entry]
                        reducer.add_candidate(reducer.states + i, row, distance, distance)
    with nogil:
        reducer.end_all_queries()
