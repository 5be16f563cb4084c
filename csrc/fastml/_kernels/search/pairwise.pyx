"""Blocks of the distance matrix between two sets of points."""
from libc.stdint cimport int64_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.encoding cimport Encoding
from fastml._kernels.core.metric cimport COSINE, EUCLIDEAN, HAMMING, SQEUCLIDEAN, Metric
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport TileContext, TileOutput, pop_lowest_bit
from fastml._kernels.search.constants cimport LOAD_SCRATCH_ROWS, PAIR_SCRATCH_ROWS

cdef enum:
    # The recompute budget starts at the allowance of the whole block divided by this, since the pairs to recompute
    # are not spread evenly.
    INITIAL_BUDGET_DIVISOR = 8
    TRANSPOSE_BLOCK_ROWS = 64  # Source rows that stay in the cache while their columns are read.
    PREFETCH_DISTANCE = 8

ctypedef fused real_t:
    float
    double


cdef inline double compute_exact_distance(
    Points queries, Py_ssize_t query, Points points, Py_ssize_t point, Buffer scratch
) noexcept nogil:
    """Return the distance between `queries[query]` and `points[point]`. `scratch` has PAIR_SCRATCH_ROWS rows."""
    cdef double* query_scratch = <double*>scratch.data
    cdef double* point_scratch = query_scratch + LOAD_SCRATCH_ROWS * points.metric.n_dims
    return points.distance_to(point, queries.load(query, query_scratch), point_scratch)


cdef double get_output_divisor(Metric metric, double scale):
    """Return the divisor that converts a tile's output, for points encoded at `scale`, to a distance of `metric`."""
    if metric.metric_type == HAMMING:
        return metric.n_dims
    if metric.metric_type == COSINE:
        return 2 * scale * scale
    return scale * scale if metric.metric_type == SQEUCLIDEAN else scale


def compute_block_tiled(
    Points queries, Points points, Encoding encoding, real_t[:, :] out, Py_ssize_t query_start, Py_ssize_t query_stop,
    Py_ssize_t point_start, Py_ssize_t point_stop, double max_recompute_fraction,
):
    """Fill `out` with the distances of queries [query_start, query_stop) to points [point_start, point_stop).

    `out` must have contiguous rows and the precision of `encoding`. A pair is recomputed exactly if it overflows, or
    if the encoding errors are not negligible relative to its norm. Return False, with `out` incomplete, if that
    applies to more than `max_recompute_fraction` of the pairs.
    """
    cdef Py_ssize_t n_queries = query_stop - query_start
    cdef Buffer scratch = encoding.allocate_scratch()
    cdef Buffer exact_scratch = Buffer(PAIR_SCRATCH_ROWS * points.metric.n_dims * sizeof(double))
    cdef Buffer encoded_queries = encoding.encode_queries(queries, query_start, query_stop, scratch)
    cdef Buffer block = encoding.allocate_block()
    cdef double recompute_budget = (
        max_recompute_fraction * n_queries * (point_stop - point_start) / <double>INITIAL_BUDGET_DIVISOR
    )
    cdef Py_ssize_t block_start = point_start
    cdef Py_ssize_t tile_start, panel, point
    cdef int tile_query, lane
    cdef TileContext context
    cdef TileOutput output
    encoding.init_tile_context(&context)
    output.stride = out.strides[0] // sizeof(real_t)
    output.take_root = points.metric.metric_type == EUCLIDEAN
    output.divisor = get_output_divisor(points.metric, encoding.transform.scale)
    with nogil:
        while block_start < point_stop and recompute_budget >= 0:
            output.n_rows = min(encoding.block_rows, point_stop - block_start)
            encoding.load_panels(&context, points, block_start, block_start + output.n_rows, NULL, scratch, block)
            tile_start = 0
            while tile_start < n_queries and recompute_budget >= 0:
                encoding.select_queries(&context, encoded_queries, tile_start, n_queries)
                output.values = &out[tile_start, block_start - point_start]
                recompute_budget += max_recompute_fraction * context.n_queries * output.n_rows
                panel = encoding.tiles.compute_distances(&context, 0, &output)
                while panel < context.n_panels:
                    while context.query_mask:
                        tile_query = pop_lowest_bit(&context.query_mask)
                        while context.row_masks[tile_query]:
                            lane = pop_lowest_bit(context.row_masks + tile_query)
                            point = block_start + panel * encoding.panel_rows + lane
                            out[tile_start + tile_query, point - point_start] = compute_exact_distance(
                                queries, query_start + tile_start + tile_query, points, point, exact_scratch
                            )
                            recompute_budget -= 1
                    panel = encoding.tiles.compute_distances(&context, panel + 1, &output)
                tile_start += context.n_queries
            block_start += encoding.block_rows
    return recompute_budget >= 0


def compute_block_exact(
    Points queries, Points points, real_t[:, :] out, Py_ssize_t query_start, Py_ssize_t query_stop,
    Py_ssize_t point_start, Py_ssize_t point_stop,
):
    """Fill `out` with the exact distances of queries [query_start, query_stop) to points [point_start, point_stop)."""
    cdef Buffer scratch = Buffer(PAIR_SCRATCH_ROWS * points.metric.n_dims * sizeof(double))
    cdef double* query_scratch = <double*>scratch.data
    cdef double* point_scratch = query_scratch + LOAD_SCRATCH_ROWS * points.metric.n_dims
    cdef const double* query_values
    cdef Py_ssize_t query, point
    with nogil:
        for query in range(query_start, query_stop):
            query_values = queries.load(query, query_scratch)
            for point in range(point_start, point_stop):
                out[query - query_start, point - point_start] = points.distance_to(point, query_values, point_scratch)


def copy_upper_to_lower(
    real_t[:, ::1] out, Py_ssize_t row_start, Py_ssize_t row_stop, Py_ssize_t column_start, Py_ssize_t column_stop
):
    """Copy the entries of `out[row_start:row_stop, column_start:column_stop]` above the diagonal to its transpose."""
    cdef Py_ssize_t row, column, block_stop
    with nogil:
        while row_start < row_stop:
            block_stop = min(row_start + TRANSPOSE_BLOCK_ROWS, row_stop)
            for column in range(column_start, column_stop):
                for row in range(row_start, min(block_stop, column)):
                    out[column, row] = out[row, column]
            row_start = block_stop


def compute_paired_distances(
    Points points, const int64_t[:, ::1] pairs, double[::1] out, Py_ssize_t start, Py_ssize_t stop
):
    """Set `out[i]` to the exact distance between the two points of `pairs[i]`, for i in [start, stop)."""
    cdef Buffer scratch = Buffer(PAIR_SCRATCH_ROWS * points.metric.n_dims * sizeof(double))
    cdef Py_ssize_t i, prefetch_index
    with nogil:
        for i in range(start, stop):
            prefetch_index = min(i + PREFETCH_DISTANCE, stop - 1)
            points.prefetch_row(pairs[prefetch_index, 0])
            points.prefetch_row(pairs[prefetch_index, 1])
            out[i] = compute_exact_distance(points, pairs[i, 0], points, pairs[i, 1], scratch)
