"""The statistics of DensityCanopy. A neighborhood is a bitmap of the points at a distance less than the radius.

Each function accumulates one `block` from `for_each_distance_block`, whose first entry is (row_start, column_start).
Both are multiples of 64. A block above the diagonal also represents its transpose.
"""
from libc.stdint cimport int32_t, int64_t, uint64_t

from fastml._kernels.core.arithmetic cimport ceil_div
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport pop_lowest_bit

cdef enum:
    WORD_BITS = 64
    WORD_SHIFT = 6  # log2(WORD_BITS)
    N_LANES = 4  # Independent partial sums, which hide the latency of addition.


def count_neighbors(
    double radius, double[::1] counts, const double[:, ::1] block, Py_ssize_t row_start, Py_ssize_t column_start
):
    """Add each point's number of distances in `block` that are less than `radius` to `counts`."""
    cdef double* column_counts = &counts[column_start]
    cdef const double* row
    cdef Py_ssize_t i, j, n_neighbors
    with nogil:
        for i in range(block.shape[0]):
            row = &block[i, 0]
            for j in range(block.shape[1]):
                column_counts[j] += 1. if row[j] < radius else 0.
            if row_start != column_start:
                n_neighbors = 0
                for j in range(block.shape[1]):
                    n_neighbors += row[j] < radius
                counts[row_start + i] += n_neighbors


def mark_neighborhoods(
    double radius, uint64_t[:, ::1] neighborhoods, const double[:, ::1] block, Py_ssize_t row_start,
    Py_ssize_t column_start,
):
    """Set the two bits in `neighborhoods` of each pair whose distance in `block` is less than `radius`."""
    cdef Py_ssize_t i, j
    cdef uint64_t is_neighbor
    with nogil:
        for i in range(block.shape[0]):
            for j in range(i if row_start == column_start else 0, block.shape[1]):
                is_neighbor = block[i, j] < radius
                neighborhoods[row_start + i, (column_start + j) >> WORD_SHIFT] |= is_neighbor << (j & (WORD_BITS - 1))
                neighborhoods[column_start + j, (row_start + i) >> WORD_SHIFT] |= is_neighbor << (i & (WORD_BITS - 1))


cdef inline Py_ssize_t list_members(
    const uint64_t* neighborhood, Py_ssize_t start, Py_ssize_t n_points, int32_t* members
) noexcept nogil:
    """Write the `members` of `neighborhood` in [start, start + n_points), minus `start`, and return their number."""
    cdef Py_ssize_t n_members = 0
    cdef Py_ssize_t word
    cdef uint64_t bits
    for word in range(ceil_div(n_points, WORD_BITS)):
        bits = neighborhood[(start >> WORD_SHIFT) + word]
        while bits:
            members[n_members] = WORD_BITS * word + pop_lowest_bit(&bits)
            n_members += 1
    return n_members


def sum_neighborhood_distances(
    const uint64_t[:, ::1] neighborhoods, double[::1] sums, const double[:, ::1] block, Py_ssize_t row_start,
    Py_ssize_t column_start,
):
    """Add the distances in `block` between the members of each of `neighborhoods` to `sums`, once per pair."""
    cdef Buffer scratch = Buffer((block.shape[0] + block.shape[1]) * sizeof(int32_t))
    cdef int32_t* rows = <int32_t*>scratch.data
    cdef int32_t* columns = rows + block.shape[0]
    cdef const double* lane_rows[N_LANES]
    cdef double lane_sums[N_LANES]
    cdef Py_ssize_t neighborhood, n_rows, n_columns, i, j, lane
    cdef double total
    with nogil:
        for neighborhood in range(neighborhoods.shape[0]):
            n_rows = list_members(&neighborhoods[neighborhood, 0], row_start, block.shape[0], rows)
            n_columns = list_members(&neighborhoods[neighborhood, 0], column_start, block.shape[1], columns)
            lane_sums = [0, 0, 0, 0]
            i = 0
            while i + N_LANES <= n_rows:
                for lane in range(<Py_ssize_t>N_LANES):
                    lane_rows[lane] = &block[rows[i + lane], 0]
                for j in range(n_columns):
                    for lane in range(<Py_ssize_t>N_LANES):
                        lane_sums[lane] += lane_rows[lane][columns[j]]
                i += N_LANES
            for i in range(i, n_rows):
                for j in range(n_columns):
                    lane_sums[0] += block[rows[i], columns[j]]
            total = (lane_sums[0] + lane_sums[1]) + (lane_sums[2] + lane_sums[3])
            # A block on the diagonal holds each pair twice.
            sums[neighborhood] += total / (2 if row_start == column_start else 1)


def find_separations(
    const int64_t[::1] densities, double[::1] min_denser_distances, double[::1] max_distances,
    const double[:, ::1] block, Py_ssize_t row_start, Py_ssize_t column_start,
):
    """Update each point's minimum distance to a point of higher density, and its maximum distance, from `block`."""
    cdef Py_ssize_t i, j, row_point, column_point, sparser_point
    cdef double distance
    with nogil:
        for i in range(block.shape[0]):
            row_point = row_start + i
            for j in range(block.shape[1]):
                column_point = column_start + j
                distance = block[i, j]
                max_distances[row_point] = max(max_distances[row_point], distance)
                max_distances[column_point] = max(max_distances[column_point], distance)
                if densities[row_point] != densities[column_point]:
                    sparser_point = row_point if densities[row_point] < densities[column_point] else column_point
                    min_denser_distances[sparser_point] = min(min_denser_distances[sparser_point], distance)
