"""The input format of the tile kernels: points that are centered, scaled, rounded, and interleaved into panels."""
cimport cython
from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.math cimport NAN
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from fastml._kernels.core.arithmetic cimport ceil_div, round_up
from fastml._kernels.core.metric cimport Metric
from fastml._kernels.core.simd cimport HEADER_ERROR, HEADER_SQUARED_NORM, MAX_PANEL_ROWS, OVERREAD_BYTES, simd

from fastml._kernels.core.buffer import aligned_zeros

# The word index of each header field in an encoded row.
HEADER_FIELDS = {"error": HEADER_ERROR, "squared_norm": HEADER_SQUARED_NORM}

cdef enum:
    ALIGNMENT_BYTES = 64  # One cache line.
    INTERLEAVE_ROWS = 8  # Rows that are interleaved at a time. It is a divisor or a multiple of every `panel_rows`.
    BLOCK_BYTES = 256 << 10  # A block of panels stays in the L2 cache while all queries are compared with it.
    # The AMX unit is faster than queries load from memory, and its processors have an L2 cache of 2 MB.
    AMX_BLOCK_BYTES = 1 << 20
    MAX_BLOCK_ROWS = 2048  # Small enough that a permutation of the blocks removes the order of sorted data.
    # A sum of n_dims non-negative terms is within n_dims + 2 roundings (half an epsilon each) of its exact value.
    # (n_dims + EXTRA_ROUNDINGS) epsilons bound that with a margin.
    EXTRA_ROUNDINGS = 16

ctypedef fused word_t:
    uint32_t
    uint64_t


cdef inline void interleave_rows(
    const word_t* rows, Py_ssize_t n_rows, Py_ssize_t n_words, word_t* panel, Py_ssize_t panel_rows
) noexcept nogil:
    """Transpose `n_rows` encoded rows of `n_words` words into consecutive lanes of `panel`."""
    cdef Py_ssize_t word, row
    for word in range(n_words):
        for row in range(n_rows):
            panel[word * panel_rows + row] = rows[row * n_words + word]


@cython.final
cdef class Encoding:
    """Encodes points as `(point - center) * scale` for the tile kernel of one `precision`.

    `precision` is "int8", "float32", "float64", "float32 dots" or "float64 dots". "float64" leaves points unchanged,
    and requires a `scale` of 1. Error bounds are stored multiplied by `error_multiplier`, so that a tile can find
    the pairs whose norm is less than that multiple of their errors.
    """

    def __init__(
        self, str precision, Metric metric, const double[::1] center, double scale, double error_multiplier=1
    ):
        cdef bint is_float64 = precision.startswith("float64")
        self.precision = precision
        self.center = center
        self.inverse_scale = 1 / scale
        self.word_bytes = 8 if is_float64 else 4
        if precision == "int8":
            self.tiles = &simd.int8
        elif precision.endswith("dots"):
            self.tiles = &simd.dots64 if is_float64 else &simd.dots32
        else:
            self.tiles = &simd.float64 if is_float64 else &simd.float32

        cdef bint uses_amx = self.tiles.query_multiple > 1
        cdef Py_ssize_t value_words = ceil_div(metric.n_dims, self.tiles.dims_per_word)
        cdef Py_ssize_t block_bytes = AMX_BLOCK_BYTES if uses_amx else BLOCK_BYTES
        self.row_words = self.tiles.header_words + round_up(value_words, self.tiles.row_multiple)
        self.tile_queries = self.tiles.tile_queries
        self.panel_rows = self.tiles.panel_rows
        self.row_bytes = self.row_words * self.word_bytes
        if uses_amx:
            self.query_bytes = ALIGNMENT_BYTES + round_up(value_words, self.tiles.query_multiple) * self.word_bytes
        else:
            self.query_bytes = self.row_bytes
        self.panel_bytes = self.row_bytes * self.panel_rows
        self.block_panels = max(1, min(block_bytes // self.panel_bytes, MAX_BLOCK_ROWS // self.panel_rows))
        self.block_rows = self.block_panels * self.panel_rows

        self.relative_error = (metric.n_dims + EXTRA_ROUNDINGS) * (DBL_EPSILON if is_float64 else FLT_EPSILON)
        # search/scan.pyx derives this factor.
        cdef double error_factor = error_multiplier * (1 + 4 * self.relative_error)
        self.transform = AffineTransform(&center[0], scale, error_factor, metric.n_dims, metric.norm)

    cdef Buffer allocate_scratch(self):
        """Allocate one thread's scratch: encoded rows to interleave, a loaded point, and the encoder's own scratch."""
        cdef Py_ssize_t point_bytes = 3 * sizeof(double) * (self.transform.n_dims + MAX_PANEL_ROWS)
        return Buffer(INTERLEAVE_ROWS * self.row_bytes + 2 * ALIGNMENT_BYTES + point_bytes)

    cdef Buffer allocate_block(self):
        """Allocate one block of panels."""
        return Buffer(self.block_panels * self.panel_bytes + OVERREAD_BYTES)

    cdef Buffer allocate_queries(self, Py_ssize_t n_queries):
        """Allocate `n_queries` zeroed queries at a stride of `query_bytes`, rounded up to whole tiles.

        The values of the first query start on a cache line.
        """
        cdef Py_ssize_t n_bytes = round_up(n_queries, self.tile_queries) * self.query_bytes
        cdef Buffer encoded_queries = Buffer(n_bytes + ALIGNMENT_BYTES)
        encoded_queries.data += ALIGNMENT_BYTES - self.tiles.header_words * self.word_bytes
        memset(encoded_queries.data, 0, n_bytes)
        return encoded_queries

    def allocate_panels(self, Py_ssize_t n_points):
        """Allocate zeroed panels for `n_points` points, as a uint8 array of shape (n_panels, panel_bytes)."""
        n_bytes = round_up(n_points, self.panel_rows) * self.row_bytes
        return aligned_zeros((n_bytes + OVERREAD_BYTES,), "u1")[:n_bytes].reshape(-1, self.panel_bytes)

    cdef void init_tile_context(self, TileContext* context) noexcept nogil:
        """Set the fields of `context` that depend only on the encoding."""
        context.row_words = self.row_words
        context.query_stride = self.query_bytes // self.word_bytes
        context.norm = self.transform.norm

    cdef void encode(self, Points points, Py_ssize_t index, bint is_query, char* scratch, char* out) noexcept nogil:
        """Write point `index` of `points` to `out`, encoded as a query or as a panel row."""
        cdef double* point_scratch = <double*>(scratch + round_up(INTERLEAVE_ROWS * self.row_bytes, ALIGNMENT_BYTES))
        cdef Py_ssize_t point_values = round_up(2 * self.transform.n_dims, ALIGNMENT_BYTES // sizeof(double))
        cdef float* encoder_scratch = <float*>(point_scratch + point_values)
        self.tiles.encode(&self.transform, points.load(index, point_scratch), is_query, encoder_scratch, out)

    cdef Buffer encode_queries(self, Points queries, Py_ssize_t start, Py_ssize_t stop, Buffer scratch):
        """Return `queries[start:stop]`, encoded."""
        cdef Py_ssize_t i
        cdef Buffer encoded_queries = self.allocate_queries(stop - start)
        with nogil:
            for i in range(stop - start):
                self.encode(queries, start + i, True, scratch.data, encoded_queries.data + i * self.query_bytes)
        return encoded_queries

    cdef void pack_into(
        self, Points points, Py_ssize_t start, Py_ssize_t stop, char* scratch, char* out
    ) noexcept nogil:
        """Write points [start, stop) to `out` as panels. Padding rows have an error bound of NaN, so none passes."""
        cdef Py_ssize_t group_rows = min(INTERLEAVE_ROWS, self.panel_rows)
        cdef Py_ssize_t lane = 0
        cdef Py_ssize_t i
        cdef char* row
        while start < stop or lane:
            for i in range(group_rows):
                row = scratch + i * self.row_bytes
                if start + i < stop:
                    self.encode(points, start + i, False, scratch, row)
                else:
                    memset(row, 0, self.row_bytes)
                    if self.word_bytes == 8:
                        (<double*>row)[HEADER_ERROR] = NAN
                    else:
                        (<float*>row)[HEADER_ERROR] = NAN
            if self.word_bytes == 8:
                interleave_rows(<uint64_t*>scratch, group_rows, self.row_words, <uint64_t*>out + lane, self.panel_rows)
            else:
                interleave_rows(<uint32_t*>scratch, group_rows, self.row_words, <uint32_t*>out + lane, self.panel_rows)
            start += group_rows
            lane += group_rows
            if lane == self.panel_rows:
                lane = 0
                out += self.panel_bytes

    def pack_panels(self, Points points, unsigned char[:, ::1] panels, Py_ssize_t panel_start, Py_ssize_t panel_stop):
        """Fill `panels[panel_start:panel_stop]` with the corresponding `points`."""
        cdef Buffer scratch = self.allocate_scratch()
        cdef Py_ssize_t start = panel_start * self.panel_rows
        cdef Py_ssize_t stop = min(panel_stop * self.panel_rows, points.n_points)
        with nogil:
            self.pack_into(points, start, stop, scratch.data, <char*>&panels[panel_start, 0])
