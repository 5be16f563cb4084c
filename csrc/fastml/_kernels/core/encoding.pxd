cimport cython
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, NAN, sqrt

from fastml._kernels.core.arithmetic cimport ceil_div
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport NORM_L2, AffineTransform, TileContext, TileKernel


cdef struct Bounds:
    double lower, upper


@cython.final
cdef class Encoding:
    cdef const TileKernel* tiles
    cdef readonly str precision
    cdef AffineTransform transform
    cdef const double[::1] center  # Owns the memory of `transform.center`.
    cdef readonly Py_ssize_t row_words  # Words in an encoded row, its header included.
    cdef readonly Py_ssize_t query_bytes, panel_rows, panel_bytes, tile_queries, block_panels
    cdef Py_ssize_t word_bytes, row_bytes, block_rows
    cdef double relative_error  # Bounds the rounding error of a norm that a tile computes.
    cdef double inverse_scale

    cdef Buffer allocate_scratch(self)
    cdef Buffer allocate_block(self)
    cdef Buffer allocate_queries(self, Py_ssize_t n_queries)
    cdef void init_tile_context(self, TileContext* context) noexcept nogil
    cdef void encode(self, Points points, Py_ssize_t index, bint is_query, char* scratch, char* out) noexcept nogil
    cdef Buffer encode_queries(self, Points queries, Py_ssize_t start, Py_ssize_t stop, Buffer scratch)
    cdef void pack_into(self, Points points, Py_ssize_t start, Py_ssize_t stop, char* scratch, char* out) noexcept nogil

    # The steps that the tile drivers share: load panels, select queries, set thresholds, and bound the passing pairs.

    cdef inline void load_panels(
        self, TileContext* context, Points points, Py_ssize_t start, Py_ssize_t stop, const char* packed,
        Buffer scratch, Buffer block,
    ) noexcept nogil:
        """Set the panels of `context` to points [start, stop). `start` must be the first row of a panel.

        `packed` holds the panels of all points, or is NULL. In that case the range is packed into `block`.
        """
        if packed == NULL:
            self.pack_into(points, start, stop, scratch.data, block.data)
            context.panels = block.data
        else:
            context.panels = packed + start // self.panel_rows * self.panel_bytes
        context.n_panels = ceil_div(stop - start, self.panel_rows)

    cdef inline void select_queries(
        self, TileContext* context, Buffer encoded_queries, Py_ssize_t start, Py_ssize_t stop
    ) noexcept nogil:
        """Set the queries of `context` to the first tile of `encoded_queries[start:stop]`."""
        context.queries = encoded_queries.data + start * self.query_bytes
        context.n_queries = min(self.tile_queries, stop - start)

    cdef inline void disable_padding_queries(self, TileContext* context) noexcept nogil:
        """Set the thresholds after `context.n_queries` to NaN, which no pair passes. A kernel reads whole tiles."""
        cdef Py_ssize_t tile_query
        for tile_query in range(context.n_queries, self.tile_queries):
            context.thresholds[tile_query] = NAN

    cdef inline void set_query_threshold(self, TileContext* context, int tile_query, double threshold) noexcept nogil:
        """Make the filter pass every pair of `tile_query` whose exact norm may be at most `threshold`."""
        context.thresholds[tile_query] = self.scale_threshold(threshold) + self.get_query_error(context, tile_query)

    cdef inline double scale_threshold(self, double threshold) noexcept nogil:
        """Convert a `threshold` on the norm to the tile's units, with a margin for the tile's rounding error."""
        return threshold * self.transform.scale * self.transform.error_factor

    cdef inline const char* get_panel(self, const TileContext* context, Py_ssize_t panel) noexcept nogil:
        """Return the address of a `panel` of `context`. A panel begins with the error bounds of its rows."""
        return <const char*>context.panels + panel * self.panel_bytes

    cdef inline double get_error(self, const char* encoded, Py_ssize_t lane) noexcept nogil:
        """Return the error bound of row `lane` of the panel at `encoded`. For a single encoded row, `lane` is 0."""
        return (<const double*>encoded)[lane] if self.word_bytes == 8 else (<const float*>encoded)[lane]

    cdef inline double get_query_error(self, const TileContext* context, int tile_query) noexcept nogil:
        """Return the error bound of query `tile_query` of `context`."""
        return self.get_error(<const char*>context.queries + tile_query * self.query_bytes, 0)

    cdef inline Bounds compute_norm_bounds(
        self, const TileContext* context, int tile_query, int lane, double pair_error
    ) noexcept nogil:
        """Bound the exact norm of a pair that passed the filter. `pair_error` is the sum of its two error bounds."""
        cdef double tile_sum = (
            context.sums.f64[tile_query][lane] if self.word_bytes == 8 else context.sums.f32[tile_query][lane]
        )
        cdef double norm = min(max(tile_sum, 0.), DBL_MAX)
        if context.norm == NORM_L2:
            norm = sqrt(norm)
        cdef double error = pair_error + norm * self.relative_error
        cdef double lower = (norm - error) * self.inverse_scale
        cdef double upper = (norm + error) * self.inverse_scale if tile_sum < INFINITY else tile_sum
        return Bounds(lower, upper)
