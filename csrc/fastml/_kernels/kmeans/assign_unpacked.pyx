"""Assignment of each point to its nearest center by Euclidean distance, without packing the points.

Let S be a fused sum of squared differences, r its relative error, and e the largest distance by which rounding to the
storage type moved a center. The nearest center has sqrt(S) <= (1 + 3r) sqrt(min S) + 3e. Since
(a + b)^2 <= (1 + t) a^2 + (1 + 1/t) b^2 for any t > 0, the test needs no square root. If several centers pass, exact
distances decide.
"""
cimport cython
from libc.float cimport DBL_EPSILON, FLT_EPSILON
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libc.string cimport memcmp

from fastml._kernels.core.arithmetic cimport ceil_div, round_up
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport DTYPE_F32, DTYPE_F64, INTERLEAVED_ROWS, PackedCenters, pop_lowest_bit, simd
from fastml._kernels.search.constants cimport DOUBLES_PER_CACHE_LINE, EXTRA_ROUNDINGS

cdef enum:
    MAX_VECTOR_BYTES = 64
    MAX_DUPLICATE_CHECKS = 8  # Keeps the time of packing linear in the number of centers.
    # The float32 filter may refine this many pairs, plus one per point, before float64 replaces it.
    INITIAL_REFINE_BUDGET = 64

ctypedef fused real_t:
    float
    double


cdef inline bint is_duplicate_center(const double[:, ::1] centers, Py_ssize_t center) noexcept nogil:
    """Return whether `center` equals an earlier one among the first MAX_DUPLICATE_CHECKS `centers`."""
    cdef Py_ssize_t earlier
    for earlier in range(min(center, MAX_DUPLICATE_CHECKS)):
        if memcmp(&centers[earlier, 0], &centers[center, 0], centers.shape[1] * sizeof(double)) == 0:
            return True
    return False


cdef void pack_centers(const double[:, ::1] centers, real_t* values, PackedCenters* packed) noexcept nogil:
    """Interleave `centers` into `values`, one per vector lane, and describe them and their filter in `packed`.

    Padding lanes hold infinity. So do the lanes of duplicate centers, which would lose every tie.
    """
    cdef Py_ssize_t n_centers = centers.shape[0]
    cdef Py_ssize_t n_dims = centers.shape[1]
    cdef Py_ssize_t n_lanes = simd.lanes64 * sizeof(double) // sizeof(real_t)
    cdef Py_ssize_t block_values = n_lanes * n_dims
    # r and t of the module docstring.
    cdef double relative_error = (n_dims + EXTRA_ROUNDINGS) * (FLT_EPSILON if real_t is float else DBL_EPSILON)
    cdef double tradeoff = 1e-4 if real_t is float else 1e-13
    cdef double underflow_bound = 1e-30 if real_t is float else 1e-260
    cdef double max_squared_error = 0
    cdef double squared_error
    cdef Py_ssize_t center, j
    cdef real_t* lane_values
    packed.values = values
    packed.n_dims = n_dims
    packed.n_blocks = ceil_div(n_centers, n_lanes)
    for j in range((packed.n_blocks - 1) * block_values, packed.n_blocks * block_values):
        values[j] = INFINITY
    for center in range(n_centers):
        lane_values = values + center // n_lanes * block_values + center % n_lanes
        squared_error = 0
        for j in range(n_dims):
            lane_values[j * n_lanes] = <real_t>centers[center, j]
            squared_error += (centers[center, j] - <real_t>centers[center, j]) ** 2
        if is_duplicate_center(centers, center):
            lane_values[0] = INFINITY
        max_squared_error = max(max_squared_error, squared_error)
    packed.factor = (1 + 3 * relative_error) ** 2 * (1 + tradeoff)
    packed.addend = 9 * max_squared_error * (1 + 1 / tradeoff) + underflow_bound


@cython.final
cdef class UnpackedAssigner:
    """Assigns `points` to `centers`.

    float32 points are filtered in float32 if `allow_float32` is true, unless that leaves too many of them ambiguous.
    All other points are filtered in float64.
    """
    cdef Points points
    cdef const double[:, ::1] centers
    cdef Buffer packed_values
    cdef PackedCenters packed_centers
    cdef bint uses_float32

    def __init__(self, Points points, centers, bint allow_float32=True):
        self.points = points
        self.centers = centers
        self.uses_float32 = allow_float32 and points.dtype == DTYPE_F32
        self.packed_values = Buffer((len(centers) * sizeof(double) + MAX_VECTOR_BYTES) * points.metric.n_dims)
        if self.uses_float32:
            pack_centers(self.centers, <float*>self.packed_values.data, &self.packed_centers)
        else:
            pack_centers(self.centers, <double*>self.packed_values.data, &self.packed_centers)

    def assign(self, int32_t[::1] labels, Py_ssize_t start, Py_ssize_t stop):
        """Set `labels[start:stop]` to the index of each point's nearest center."""
        cdef Points points = self.points
        cdef const PackedCenters* packed = &self.packed_centers
        cdef bint uses_float32 = self.uses_float32
        cdef bint reads_in_place = uses_float32 or points.dtype == DTYPE_F64
        cdef Py_ssize_t n_lanes = simd.lanes64 << uses_float32
        cdef Py_ssize_t column_stride = points.column_stride if reads_in_place else sizeof(double)
        cdef Py_ssize_t scratch_stride = round_up(packed.n_dims, DOUBLES_PER_CACHE_LINE)
        cdef Buffer sum_memory = Buffer(INTERLEAVED_ROWS * packed.n_blocks * MAX_VECTOR_BYTES)
        cdef Buffer mask_memory = Buffer(INTERLEAVED_ROWS * packed.n_blocks * sizeof(uint32_t))
        cdef Buffer scratch_memory = Buffer((INTERLEAVED_ROWS + 1) * scratch_stride * sizeof(double))
        cdef double* scratch = <double*>scratch_memory.data
        cdef uint32_t* center_masks = <uint32_t*>mask_memory.data
        cdef const char* rows[INTERLEAVED_ROWS]
        cdef int32_t group_labels[INTERLEAVED_ROWS]
        cdef Py_ssize_t group_start = start
        cdef Py_ssize_t n_refined = 0
        cdef Py_ssize_t i, point
        cdef uint64_t ambiguous_mask
        with nogil:
            while group_start < stop:
                if uses_float32 and n_refined > INITIAL_REFINE_BUDGET + group_start - start:
                    break
                for i in range(INTERLEAVED_ROWS):
                    if points.row_indices != NULL:
                        points.prefetch_row(min(group_start + i + 2 * INTERLEAVED_ROWS, stop - 1))
                    point = min(group_start + i, stop - 1)  # The last group is padded with the last point.
                    if reads_in_place:
                        rows[i] = points.get_row_address(point)
                    else:
                        rows[i] = <const char*>points.load(point, scratch + i * scratch_stride)
                ambiguous_mask = (simd.find_nearest_centers32 if uses_float32 else simd.find_nearest_centers64)(
                    packed, rows, column_stride, sum_memory.data, center_masks, group_labels
                )
                while ambiguous_mask:
                    i = pop_lowest_bit(&ambiguous_mask)
                    point = min(group_start + i, stop - 1)
                    n_refined += self.resolve_ambiguous_point(
                        point, center_masks + i * packed.n_blocks, n_lanes, scratch, group_labels + i
                    )
                for i in range(min(<Py_ssize_t>INTERLEAVED_ROWS, stop - group_start)):
                    labels[group_start + i] = group_labels[i]
                group_start += INTERLEAVED_ROWS
        if group_start < stop:
            UnpackedAssigner(points, self.centers, allow_float32=False).assign(labels, group_start, stop)

    cdef Py_ssize_t resolve_ambiguous_point(
        self, Py_ssize_t point, const uint32_t* center_masks, Py_ssize_t n_lanes, double* scratch, int32_t* label
    ) noexcept nogil:
        """Set `label` to the center in `center_masks` that is nearest to `point`, and return how many were refined.

        Each mask covers a block of `n_lanes` centers.
        """
        cdef Py_ssize_t n_centers = self.centers.shape[0]
        cdef Py_ssize_t block_start = 0
        cdef Py_ssize_t n_refined = 0
        cdef double min_distance = NAN  # The first distance replaces NaN, even if it is infinite.
        cdef Py_ssize_t center
        cdef double distance
        cdef uint64_t candidate_mask
        label[0] = 0
        while block_start < n_centers:
            candidate_mask = center_masks[0] & ((1 << min(n_lanes, n_centers - block_start)) - 1)
            while candidate_mask:
                center = block_start + pop_lowest_bit(&candidate_mask)
                distance = self.points.distance_to(point, &self.centers[center, 0], scratch)
                n_refined += 1
                if not distance >= min_distance:
                    min_distance = distance
                    label[0] = center
            block_start += n_lanes
            center_masks += 1
        return n_refined
