"""Projection of points to fewer dimensions, and selection of the lists to probe. Both run on the int8 tile.

A tile is the SIMD microkernel that computes a block of distances, and a panel is a block of rows packed for it.
"""
cimport cython
from libc.stdint cimport int32_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.encoding cimport Encoding
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport HEADER_ERROR, HEADER_SQUARED_NORM, TileContext, TileOutput, select_smallest
from fastml._kernels.core.sorting cimport KeyIndexPair, sort_entries

cdef enum:
    # The points that are projected together: a multiple of the tile's query count on most instruction sets.
    PROJECTION_BATCH_SIZE = 96


cdef void compute_squared_distances(
    Encoding encoding, const char* queries, Py_ssize_t n_queries, const unsigned char[:, ::1] panels, float* scores
) noexcept nogil:
    """Write the approximate squared distance from encoded query i to packed row j to `scores[i * n_rows + j]`."""
    cdef TileOutput output = TileOutput(scores, panels.shape[0] * encoding.panel_rows, 0, 1, False)
    cdef TileContext context
    encoding.init_tile_context(&context)
    context.queries = queries
    context.n_queries = n_queries
    context.panels = &panels[0, 0]
    context.n_panels = panels.shape[0]
    encoding.tiles.compute_distances(&context, 0, &output)


@cython.final
cdef class Projection:
    """Projects points onto components, using the int8 distance tile as a matrix product.

    Each row r of `component_panels` is -1/2 times a component, packed in the layout of `input_encoding` with a squared
    norm of 0. If a query's squared norm is 0 too, the tile's |q|^2 + |r|^2 - 2 q.r is its coordinate on that component.
    """
    cdef Encoding input_encoding
    cdef const unsigned char[:, ::1] component_panels
    # The number of components, rounded up to whole panels.
    cdef readonly Py_ssize_t stride

    def __init__(self, Encoding input_encoding, component_panels):
        self.input_encoding = input_encoding
        self.component_panels = component_panels
        self.stride = len(component_panels) * input_encoding.panel_rows

    def project_points(self, Points points, float[:, ::1] coordinates, float[::1] squared_norms, Py_ssize_t start):
        """Project the points from index `start` into the rows of `coordinates`, which has `stride` columns.

        `squared_norms` receives their squared norms before projection, centered and scaled by `input_encoding`.
        """
        cdef Encoding encoding = self.input_encoding
        cdef Buffer scratch = encoding.allocate_scratch()
        cdef Buffer encoded_batch = encoding.allocate_queries(PROJECTION_BATCH_SIZE)
        cdef Py_ssize_t n_points = coordinates.shape[0]
        cdef Py_ssize_t batch_start = 0
        cdef Py_ssize_t i, batch_size
        cdef float* header
        with nogil:
            while batch_start < n_points:
                batch_size = min(PROJECTION_BATCH_SIZE, n_points - batch_start)
                for i in range(batch_size):
                    header = <float*>(encoded_batch.data + i * encoding.query_bytes)
                    points.prefetch_row(start + min(batch_start + i + 1, n_points - 1))
                    encoding.encode(points, start + batch_start + i, True, scratch.data, <char*>header)
                    squared_norms[batch_start + i] = header[HEADER_SQUARED_NORM]
                    header[HEADER_SQUARED_NORM] = 0
                compute_squared_distances(
                    encoding, encoded_batch.data, batch_size, self.component_panels, &coordinates[batch_start, 0]
                )
                batch_start += batch_size


def encode_queries(
    Encoding encoding, Points queries, Py_ssize_t start, unsigned char[:, ::1] codes, bint is_approximate
):
    """Quantize `queries[start:start + len(codes)]` into the rows of `codes`.

    With `is_approximate`, their error bounds are 0, so that a scan ranks points by the quantized distances alone.
    """
    cdef Buffer scratch = encoding.allocate_scratch()
    cdef Py_ssize_t i
    with nogil:
        for i in range(codes.shape[0]):
            encoding.encode(queries, start + i, True, scratch.data, <char*>&codes[i, 0])
            if is_approximate:
                (<float*>&codes[i, 0])[HEADER_ERROR] = 0


def find_nearest_lists(
    Encoding encoding,
    const unsigned char[:, ::1] codes,
    const unsigned char[:, ::1] center_panels,
    Py_ssize_t n_lists,
    int32_t[:, ::1] probes,
):
    """Fill row i of `probes` with the lists whose centers have the lowest scores for `codes[i]`, lowest first."""
    cdef Py_ssize_t stride = center_panels.shape[0] * encoding.panel_rows
    cdef Py_ssize_t tile_queries = encoding.tile_queries
    # One row of scores per query of a tile, then one row for the selected lists.
    cdef Buffer score_buffer = Buffer((tile_queries + 1) * stride * sizeof(float))
    # The second half is the scratch memory of the sort.
    cdef Buffer entry_buffer = Buffer(2 * stride * sizeof(KeyIndexPair))
    cdef float* scores = <float*>score_buffer.data
    cdef int32_t* selected_lists = <int32_t*>scores + tile_queries * stride
    cdef KeyIndexPair* entries = <KeyIndexPair*>entry_buffer.data
    cdef Py_ssize_t tile_start = 0
    cdef Py_ssize_t i, query, n_selected, n_queries
    with nogil:
        while tile_start < codes.shape[0]:
            n_queries = min(tile_queries, codes.shape[0] - tile_start)
            compute_squared_distances(encoding, <const char*>&codes[tile_start, 0], n_queries, center_panels, scores)
            for query in range(n_queries):
                n_selected = select_smallest(scores + query * stride, n_lists, probes.shape[1], selected_lists)
                for i in range(n_selected):
                    entries[i] = KeyIndexPair(scores[query * stride + selected_lists[i]], selected_lists[i])
                sort_entries(entries, n_selected, entries + stride)
                for i in range(probes.shape[1]):
                    probes[tile_start + query, i] = entries[i].index
            tile_start += n_queries
