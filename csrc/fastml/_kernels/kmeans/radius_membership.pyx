"""The points within a radius of each center, as one bitmap per center. This suits radii that cover many points."""
from libc.stdint cimport int32_t, int64_t, uint64_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.encoding cimport Encoding
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport TileContext, count_bits, pop_lowest_bit, simd

cdef enum:
    WORD_BITS = 64
    WORD_SHIFT = 6  # log2(WORD_BITS)

ctypedef fused index_t:
    int32_t
    int64_t


cdef inline uint64_t check_exact_distances(
    Points points, Py_ssize_t panel_start, uint64_t ambiguous_mask, const double* center, double radius, double* scratch
) noexcept nogil:
    """Return the bits of `ambiguous_mask` whose points, counted from `panel_start`, are within `radius` of `center`."""
    cdef uint64_t member_mask = 0
    cdef uint64_t is_member
    cdef int lane
    while ambiguous_mask:
        lane = pop_lowest_bit(&ambiguous_mask)
        is_member = points.distance_to(panel_start + lane, center, scratch) <= radius
        member_mask |= is_member << lane
    return member_mask


def mark_members(
    Points points, Encoding encoding, Points centers, double radius, uint64_t[:, ::1] bitmaps, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Set the bits of the points in [start, stop) within `radius` of each center, and return the refined pair count.

    The range must consist of whole words of `bitmaps`, and `centers` of contiguous float64 rows.
    """
    cdef Buffer scratch = encoding.allocate_scratch()
    cdef Buffer block = encoding.allocate_block()
    cdef Buffer encoded_centers = encoding.encode_queries(centers, 0, centers.n_points, scratch)
    # A pair whose tile norm plus its error bounds is at most this is a member, without refinement.
    cdef double inner_radius = radius * encoding.transform.scale / encoding.transform.error_factor
    cdef Py_ssize_t block_start = start
    cdef Py_ssize_t n_refined = 0
    cdef Py_ssize_t block_stop, tile_start, center, panel, panel_start
    cdef uint64_t member_mask, ambiguous_mask
    cdef int tile_query
    cdef TileContext context
    encoding.init_tile_context(&context)
    with nogil:
        while block_start < stop:
            block_stop = min(block_start + encoding.block_rows, stop)
            encoding.load_panels(&context, points, block_start, block_stop, NULL, scratch, block)
            tile_start = 0
            while tile_start < centers.n_points:
                encoding.select_queries(&context, encoded_centers, tile_start, centers.n_points)
                for tile_query in range(context.n_queries):
                    encoding.set_query_threshold(&context, tile_query, radius)
                encoding.disable_padding_queries(&context)
                panel = encoding.tiles.filter_candidates(&context, 0)
                while panel < context.n_panels:
                    panel_start = block_start + panel * encoding.panel_rows
                    while context.query_mask:
                        tile_query = pop_lowest_bit(&context.query_mask)
                        center = tile_start + tile_query
                        member_mask = simd.mask_within_radius(
                            context.sums.f32[tile_query],
                            <const float*>encoding.get_panel(&context, panel),
                            inner_radius - encoding.get_query_error(&context, tile_query),
                        )
                        ambiguous_mask = context.row_masks[tile_query] & ~member_mask
                        if ambiguous_mask:
                            n_refined += count_bits(ambiguous_mask)
                            member_mask |= check_exact_distances(
                                points, panel_start, ambiguous_mask,
                                <const double*>centers.get_row_address(center), radius,
                                <double*>scratch.data,
                            )
                        bitmaps[center, panel_start >> WORD_SHIFT] |= member_mask << (panel_start & (WORD_BITS - 1))
                    panel = encoding.tiles.filter_candidates(&context, panel + 1)
                tile_start += context.n_queries
            block_start = block_stop
    return n_refined


def count_members(const uint64_t[:, ::1] bitmaps, int64_t[::1] counts, Py_ssize_t center_start, Py_ssize_t center_stop):
    """Set `counts[center_start:center_stop]` to the number of set bits in each center's row of `bitmaps`."""
    cdef Py_ssize_t center, word, n_members
    with nogil:
        for center in range(center_start, center_stop):
            n_members = 0
            for word in range(bitmaps.shape[1]):
                n_members += count_bits(bitmaps[center, word]) if bitmaps[center, word] else 0
            counts[center] = n_members


def list_members(
    const uint64_t[:, ::1] bitmaps, const int64_t[::1] offsets, index_t[::1] members, Py_ssize_t center_start,
    Py_ssize_t center_stop,
):
    """Write the set bits of each center in [center_start, center_stop) to `members`, from `offsets[center]`."""
    cdef Py_ssize_t center, word, offset
    cdef uint64_t bits
    with nogil:
        for center in range(center_start, center_stop):
            offset = offsets[center]
            for word in range(bitmaps.shape[1]):
                bits = bitmaps[center, word]
                while bits:
                    members[offset] = WORD_BITS * word + pop_lowest_bit(&bits)
                    offset += 1
