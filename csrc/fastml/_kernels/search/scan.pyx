"""Brute-force search: every query against every point, filtered one tile at a time.

The filter has no false negatives. Let q and r be centered and scaled points, q' and r' their encodings, and N the
norm of q - r. The encoder stores error bounds e_q >= |q - q'| and e_r >= |r - r'|, so by the triangle inequality
|q' - r'| is within e_q + e_r of N. The tile computes T, whose relative difference from |q' - r'| is at most
d = `Encoding.relative_error`. (The cancellation error of the int8 tile is absolute, and is included in its error
bounds.) Hence

    T (1 - d) - e_q - e_r  <=  N  <=  T (1 + d) + e_q + e_r,

and N <= threshold implies T <= (threshold + e_q + e_r) / (1 - d). The tile tests that inequality: the threshold and
both error bounds include a factor of 1 + 4d, which also covers the rounding of the test itself.
"""
from libc.math cimport sqrt
from libc.stdint cimport int64_t, uint64_t

from fastml._kernels.core.arithmetic cimport ceil_div, round_up
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.encoding cimport Bounds, Encoding
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport MAX_TILE_QUERIES, NORM_L2, TileContext, pop_lowest_bit
from fastml._kernels.search.constants cimport CACHE_LINE_BYTES, DOUBLES_PER_CACHE_LINE, LOAD_SCRATCH_ROWS
from fastml._kernels.search.reducer cimport QueryState, Reducer

import math

cdef enum:
    POINTS_PER_WORK_RECORD = 64  # Amortizes the call of `Reducer.record_work` in the unpacked scan.

# A stride of this fraction of the blocks visits them in a low-discrepancy order.
cdef double INVERSE_GOLDEN_RATIO = 0.618
# Thresholds are loose at first, so this fraction of the false-positive budget is available from the start.
cdef double INITIAL_BUDGET_FRACTION = 0.1


cdef inline bint contains_point(const QueryState* state, int64_t point) noexcept nogil:
    """Return whether `point` is a candidate of `state`.

    A candidate that was pruned is beyond the threshold, so adding it again has no effect on the result.
    """
    cdef Py_ssize_t i
    cdef bint is_present = False
    for i in range(state.n_entries):
        is_present |= state.entries[i].index == point
    return is_present


cdef inline int add_passing_candidates(
    Reducer reducer, QueryState* state, Encoding encoding, const TileContext* context, int tile_query,
    Py_ssize_t panel, IdRange id_range,
) except -1 nogil:
    """Add the rows of `panel` that passed the filter for `tile_query` to the candidates of `state`."""
    cdef const char* row_errors = encoding.get_panel(context, panel)
    cdef double query_error = encoding.get_query_error(context, tile_query)
    cdef uint64_t row_mask = context.row_masks[tile_query]
    cdef Bounds norm
    cdef Py_ssize_t offset
    cdef int64_t point
    cdef int lane
    while row_mask:
        lane = pop_lowest_bit(&row_mask)
        norm = encoding.compute_norm_bounds(
            context, tile_query, lane, query_error + encoding.get_error(row_errors, lane)
        )
        if norm.lower <= state.threshold:
            offset = id_range.start + panel * encoding.panel_rows + lane
            point = offset if id_range.ids == NULL else id_range.ids[offset]
            if not (id_range.may_repeat and contains_point(state, point)):
                reducer.add_candidate(state, point, norm.lower, norm.upper)
    return 0


cdef int scan_block(
    Reducer reducer, QueryState** states, Encoding encoding, TileContext* context, IdRange id_range
) except -1 nogil:
    """Filter the panels of `context` for its tile of queries, and add the passing points to their `states`."""
    cdef Py_ssize_t panel
    cdef int tile_query
    for tile_query in range(context.n_queries):
        encoding.set_query_threshold(context, tile_query, states[tile_query].threshold)
    encoding.disable_padding_queries(context)
    panel = encoding.tiles.filter_candidates(context, 0)
    while panel < context.n_panels:
        while context.query_mask:
            tile_query = pop_lowest_bit(&context.query_mask)
            add_passing_candidates(reducer, states[tile_query], encoding, context, tile_query, panel, id_range)
            encoding.set_query_threshold(context, tile_query, states[tile_query].threshold)
        panel = encoding.tiles.filter_candidates(context, panel + 1)
    return 0


cdef Py_ssize_t get_scattering_stride(Py_ssize_t n_blocks) except -1:
    """Return a stride that is coprime with `n_blocks`, and whose multiples are spread evenly over the blocks."""
    cdef Py_ssize_t stride = <Py_ssize_t>(INVERSE_GOLDEN_RATIO * n_blocks)
    while n_blocks > 1 and math.gcd(stride, n_blocks) > 1:
        stride += 1
    return stride


def scan_tiles(
    Reducer reducer, Encoding encoding, const unsigned char[:, ::1] packed, Py_ssize_t query_start,
    Py_ssize_t query_stop, Py_ssize_t point_start, Py_ssize_t point_stop, double max_false_positives,
):
    """Search points [point_start, point_stop) for queries [query_start, query_stop), and return whether it finished.

    `point_start` must be the first row of a panel. If `packed` is None, each block is packed on demand. The scan
    aborts, without a result, if its bounds are so loose that it would refine more than `max_false_positives` points
    that are then rejected.
    """
    cdef Py_ssize_t n_queries = query_stop - query_start
    cdef Py_ssize_t n_blocks = ceil_div(point_stop - point_start, encoding.block_rows)
    # In sorted data each block would replace the nearest neighbors of the previous one, so scatter the visits.
    cdef Py_ssize_t block_stride = get_scattering_stride(n_blocks) if reducer.n_to_keep else 1
    cdef Buffer scratch = encoding.allocate_scratch()
    cdef Buffer encoded_queries = encoding.encode_queries(reducer.queries, query_start, query_stop, scratch)
    cdef Buffer block = encoding.allocate_block() if packed is None else None
    cdef const char* packed_data = <const char*>&packed[0, 0] if packed is not None else NULL
    cdef QueryState* states[MAX_TILE_QUERIES]
    cdef Py_ssize_t n_excess = 0
    cdef Py_ssize_t i, visit, block_start, block_stop, tile_start, tile_query
    cdef double budget_fraction
    cdef TileContext context
    encoding.init_tile_context(&context)
    reducer.allocate_states(n_queries)
    with nogil:
        reducer.begin_all_queries(query_start)
        for visit in range(n_blocks):
            block_start = point_start + visit * block_stride % n_blocks * encoding.block_rows
            block_stop = min(block_start + encoding.block_rows, point_stop)
            budget_fraction = INITIAL_BUDGET_FRACTION + (1 - INITIAL_BUDGET_FRACTION) * (visit + 1) / n_blocks
            encoding.load_panels(&context, reducer.points, block_start, block_stop, packed_data, scratch, block)
            tile_start = 0
            while tile_start < n_queries:
                encoding.select_queries(&context, encoded_queries, tile_start, n_queries)
                for tile_query in range(context.n_queries):
                    states[tile_query] = reducer.states + tile_start + tile_query
                scan_block(reducer, states, encoding, &context, IdRange(block_start, NULL, False))
                reducer.record_work(encoding.block_rows * encoding.row_words)
                if reducer.n_false_positives > max_false_positives * budget_fraction:
                    with gil:
                        return False
                tile_start += context.n_queries
        for i in range(n_queries):
            n_excess += reducer.count_excess_candidates(reducer.states + i)
        # About half of the excess candidates are pruned without being refined.
        if n_excess > 2 * max_false_positives:
            with gil:
                return False
        reducer.end_all_queries()
    return True


def scan_unpacked(
    Reducer reducer, Py_ssize_t query_start, Py_ssize_t query_stop, Py_ssize_t point_start, Py_ssize_t point_stop
):
    """Search points [point_start, point_stop) for queries [query_start, query_stop), without tiles.

    This is faster than `scan_tiles` if there are too few queries to amortize the packing.
    """
    cdef Points points = reducer.points
    cdef Py_ssize_t n_dims = points.metric.n_dims
    cdef Py_ssize_t load_values = LOAD_SCRATCH_ROWS * n_dims
    cdef Buffer scratch = Buffer(2 * load_values * sizeof(double) + CACHE_LINE_BYTES)
    cdef double* query_scratch = <double*>scratch.data
    cdef double* point_scratch = query_scratch + round_up(load_values, DOUBLES_PER_CACHE_LINE)
    cdef const double* query
    cdef Py_ssize_t query_index, point
    cdef double rdist, norm
    reducer.allocate_states(1)
    with nogil:
        for query_index in range(query_start, query_stop):
            reducer.begin_query(reducer.states, query_index)
            query = reducer.queries.load(query_index, query_scratch)
            for point in range(point_start, point_stop):
                rdist = points.rdist_to(point, query, point_scratch)
                norm = sqrt(rdist) if points.metric.norm == NORM_L2 else rdist
                reducer.add_candidate_by_norm(reducer.states, point, norm)
                if point % POINTS_PER_WORK_RECORD == 0:
                    reducer.record_work(POINTS_PER_WORK_RECORD * n_dims)
            reducer.end_query(reducer.states)
