cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int64_t

from fastml._kernels.core.metric cimport EUCLIDEAN, Metric, is_in_safe_range
from fastml._kernels.core.simd cimport Dtype, prefetch, simd


@cython.final
cdef class Points:
    cdef readonly object array
    cdef readonly Metric metric
    cdef readonly Py_ssize_t n_points
    cdef const char* data
    cdef Py_ssize_t row_stride, column_stride
    # The offset in a row of the last byte that `prefetch_row` requests.
    cdef Py_ssize_t last_prefetch_offset
    cdef Dtype dtype
    # Whether rows can be read without conversion: float64 rows by `load`, and float32 rows by `rdist_to`.
    cdef bint is_contiguous_float64, is_contiguous_float32
    # Point i is row row_indices[i], or row i if `row_indices` is NULL. `rows` owns the memory.
    cdef const int64_t* row_indices
    cdef readonly object rows
    # Point i represents the identical rows duplicate_indices[duplicate_offsets[i]:duplicate_offsets[i + 1]].
    # Both are NULL if each point is one row. `groups` owns the memory.
    cdef const int64_t* duplicate_indices
    cdef const int64_t* duplicate_offsets
    cdef readonly object groups

    cdef const double* load(self, Py_ssize_t index, double* scratch) noexcept nogil

    cdef inline const char* get_row_address(self, Py_ssize_t index) noexcept nogil:
        """Return the address of the row of point `index`."""
        return self.data + self.row_stride * (index if self.row_indices == NULL else self.row_indices[index])

    cdef inline double rdist_to(self, Py_ssize_t index, const double* other, double* scratch) noexcept nogil:
        """Return the exact norm of (point `index` - `other`), squared for NORM_L2. `scratch` is as for `load`."""
        if self.is_contiguous_float32:
            return simd.compute_squared_l2_float32(<const float*>self.get_row_address(index), other, self.metric.n_dims)
        return simd.compute_exact_sum(self.metric.norm, other, self.load(index, scratch), self.metric.n_dims)

    cdef inline double distance_to(self, Py_ssize_t index, const double* other, double* scratch) noexcept nogil:
        """Return the exact distance from point `index` to `other`. `scratch` has capacity for 3 * n_dims values."""
        cdef double rdist = self.rdist_to(index, other, scratch) if self.metric.metric_type == EUCLIDEAN else 0
        if is_in_safe_range(rdist):
            return sqrt(rdist)
        return self.metric.distance(other, self.load(index, scratch), scratch + 2 * self.metric.n_dims)

    cdef inline void prefetch_row(self, Py_ssize_t index) noexcept nogil:
        """Prefetch the first 64-byte cache lines of point `index`. The hardware prefetcher loads the others."""
        cdef const char* row = self.get_row_address(index)
        cdef Py_ssize_t offset
        for offset in range(0, self.last_prefetch_offset, 64):
            prefetch(row + offset)
        prefetch(row + self.last_prefetch_offset)
