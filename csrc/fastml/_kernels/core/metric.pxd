cimport cython
from libc.math cimport INFINITY, NAN, sqrt

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport Norm


cdef enum MetricType:
    EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, HAMMING, COSINE, HAVERSINE


cdef inline bint is_in_safe_range(double total) noexcept nogil:
    """Return whether the sum `total` is free of overflow and underflow. If not, it is recomputed at another scale."""
    return 2.0 ** -900 <= total < INFINITY


@cython.final
cdef class Metric:
    cdef MetricType metric_type
    cdef Norm norm
    cdef readonly str name
    cdef readonly double p
    cdef readonly Py_ssize_t n_features, n_dims
    cdef readonly bint has_embedding, has_euclidean_norm
    cdef readonly double norm_distortion
    cdef double absolute_tolerance, norm_per_distance, rounding_factor
    cdef Buffer origin  # The origin: `n_dims` zeros.

    cdef void embed_row(self, const double* row, double* point) noexcept nogil
    cdef double distance(self, const double* a, const double* b, double* scratch) noexcept nogil
    cdef double minkowski_lower_bound(self, const double* a, const double* b) noexcept nogil
    cdef double distance_to_norm_bound(self, double distance) noexcept nogil
    cdef double _compute_euclidean(self, const double* a, const double* b, Py_ssize_t n_dims,
                                   double* scratch) noexcept nogil
    cdef double _compute_power_sum(self, const double* a, const double* b, double divisor,
                                   double* scratch) noexcept nogil
    cdef double _compute_minkowski(self, const double* a, const double* b, double* scratch) noexcept nogil

    cdef inline double rdist_to_dist(self, double rdist) noexcept nogil:
        """Convert the exact sum `rdist` to a distance, or return NaN if the distance needs the points themselves.

        The result is wrong for a zero row under the cosine metric, which the caller must handle.
        """
        if self.metric_type == EUCLIDEAN:
            return sqrt(rdist) if is_in_safe_range(rdist) else NAN
        if self.metric_type == COSINE:
            return min(rdist / 2, 2.)
        if self.metric_type == HAMMING:
            return rdist / self.n_dims
        return NAN if self.metric_type in (MINKOWSKI, HAVERSINE) else rdist
