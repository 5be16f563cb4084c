"""Exact distances, and the bounds that relate each one to the norm by which it is filtered."""
cimport cython
from libc.float cimport DBL_EPSILON, DBL_MIN
from libc.math cimport INFINITY, M_PI, asin, cos, fabs, pow, sin, sqrt
from libc.stdint cimport int64_t
from libc.string cimport memset

from fastml._kernels.core.simd cimport NORM_L0, NORM_L1, NORM_L2, NORM_MAX, simd

METRIC_TYPES = {
    "euclidean": EUCLIDEAN, "sqeuclidean": SQEUCLIDEAN, "manhattan": MANHATTAN, "chebyshev": CHEBYSHEV,
    "minkowski": MINKOWSKI, "hamming": HAMMING, "cosine": COSINE, "haversine": HAVERSINE,
}

# Brings values whose squares overflow or underflow into range. It is a power of two, so scaling is exact.
cdef double RESCALE_FACTOR = 2.0 ** 600
# Integer powers up to this one are computed by repeated multiplication instead of pow().
cdef int MAX_MULTIPLIED_POWER = 16


cdef union Float64Bits:
    double value
    int64_t bits


@cython.final
cdef class Metric:
    """The distance `name` between rows of `n_features` values. `p` is the exponent of the Minkowski distance.

    Rows are embedded as points with `n_dims` coordinates: unit vectors for cosine and haversine, and otherwise the
    values themselves. Filters and trees use only the `norm` of the difference of two points. Two bounds, which include
    the rounding error of the exact distance, let them discard pairs safely:

    - A pair at a distance of at most D has a norm of at most `distance_to_norm_bound(D)`.
    - A pair whose distance is at most that of a pair with norm N has a norm of at most
      `N * norm_distortion + absolute_tolerance`.
    """

    def __init__(self, str name, Py_ssize_t n_features, double p=2):
        self.name = name
        self.metric_type = METRIC_TYPES[name]
        self.n_features = n_features
        self.p = p
        self.has_embedding = self.metric_type in (COSINE, HAVERSINE)
        self.n_dims = n_features + self.has_embedding
        self.origin = Buffer(self.n_dims * sizeof(double))
        memset(self.origin.data, 0, self.n_dims * sizeof(double))

        self.norm = {MANHATTAN: NORM_L1, CHEBYSHEV: NORM_MAX, HAMMING: NORM_L0}.get(self.metric_type, NORM_L2)
        self.rounding_factor = 1 + 4 * (self.n_dims + 16) * DBL_EPSILON
        self.norm_per_distance = self.n_dims if self.metric_type == HAMMING else 1
        self.norm_distortion = 1
        if self.metric_type == MINKOWSKI:
            # For a < b, |x|_b <= |x|_a <= n_dims^(1/a - 1/b) |x|_b. Filter by the norm with the smallest distortion.
            norm_order = 1. if p < 4. / 3 else 2. if p <= 4 else INFINITY
            self.norm = NORM_L1 if norm_order == 1 else NORM_L2 if norm_order == 2 else NORM_MAX
            self.norm_distortion = pow(self.n_dims, fabs(1 / p - 1. / norm_order))
            self.norm_per_distance = self.norm_distortion if p > norm_order else 1
            # pow(sum, 1 / p) amplifies the rounding error of 1 / p by up to ln(distance), and that of the sum by 1 / p.
            self.rounding_factor = 1 + (self.rounding_factor - 1 + 2000 * DBL_EPSILON) * max(1., 1 / p)
        self.has_euclidean_norm = self.norm == NORM_L2
        self.norm_distortion *= self.rounding_factor * self.rounding_factor
        # Distances that underflow are equal even if their norms differ.
        self.absolute_tolerance = 2.0 ** -500 if self.metric_type in (SQEUCLIDEAN, COSINE) else DBL_MIN

    cdef void embed_row(self, const double* row, double* point) noexcept nogil:
        """Write the unit vector of `row` to `point`, which has capacity for 2 * n_dims values and may be `row`."""
        cdef Py_ssize_t n_features = self.n_features
        cdef double row_norm, latitude, longitude
        if self.metric_type == HAVERSINE:
            latitude = row[0]
            longitude = row[1]
            point[0] = cos(latitude) * cos(longitude)
            point[1] = cos(latitude) * sin(longitude)
            point[2] = sin(latitude)
            return
        row_norm = self._compute_euclidean(row, <double*>self.origin.data, n_features, point + self.n_dims)
        if row_norm > 0 and not is_in_safe_range(row_norm):
            simd.divide_values(row, RESCALE_FACTOR if row_norm > 1 else 1 / RESCALE_FACTOR, n_features, point)
            row = point
            row_norm = self._compute_euclidean(row, <double*>self.origin.data, n_features, point + self.n_dims)
        simd.divide_values(row, row_norm if row_norm > 0 else 1, n_features, point)
        # A zero row has no direction, so it is mapped to an extra axis that is orthogonal to all other rows.
        point[n_features] = row_norm == 0

    cdef double distance(self, const double* a, const double* b, double* scratch) noexcept nogil:
        """Return the exact distance between the points `a` and `b`. `scratch` has capacity for `n_dims` values."""
        if self.metric_type == EUCLIDEAN:
            return self._compute_euclidean(a, b, self.n_dims, scratch)
        if self.metric_type == MINKOWSKI:
            return self._compute_minkowski(a, b, scratch)
        if self.metric_type == HAVERSINE:
            return 2 * asin(min(self._compute_euclidean(a, b, self.n_dims, scratch) / 2, 1.))
        if self.metric_type == COSINE and a[self.n_features] != b[self.n_features]:  # Exactly one is a zero row.
            return 1
        return self.rdist_to_dist(simd.compute_exact_sum(self.norm, a, b, self.n_dims))

    cdef double minkowski_lower_bound(self, const double* a, const double* b) noexcept nogil:
        """Return a lower bound on the sum of |a - b| ** p, at a tenth of the cost of that sum.

        The bit pattern of a float is a piecewise-linear underestimate of its logarithm, and reinterpreting such a
        logarithm as a float overestimates by at most 6.2%.
        """
        cdef Py_ssize_t j
        cdef double term_bits
        cdef double total = 0
        cdef double bits_of_one = 1023 * 2.0 ** 52
        cdef double max_term_bits = 2000 * 2.0 ** 52  # Keeps each term finite.
        cdef double max_overestimate = 1.07
        cdef Float64Bits difference, term
        for j in range(self.n_dims):
            difference.value = fabs(a[j] - b[j])
            term_bits = bits_of_one + self.p * (difference.bits - bits_of_one)
            term.bits = <int64_t>min(max(term_bits, 0.), max_term_bits)
            total += term.value if min(difference.value, term.value) >= DBL_MIN else 0
        return total / max_overestimate

    cdef double distance_to_norm_bound(self, double distance) noexcept nogil:
        """Return an upper bound on the norm of any pair whose distance is at most `distance`."""
        cdef double norm = distance * self.norm_per_distance
        if self.metric_type == SQEUCLIDEAN:
            norm = sqrt(distance)
        elif self.metric_type == COSINE:
            norm = sqrt(2 * distance)
        elif self.metric_type == HAVERSINE:
            norm = 2 * sin(min(distance, M_PI) / 2)
        return norm * self.rounding_factor + self.absolute_tolerance

    cdef double _compute_euclidean(self, const double* a, const double* b, Py_ssize_t n_dims,
                                   double* scratch) noexcept nogil:
        """Return the Euclidean distance over `n_dims` values, rescaling in `scratch` on overflow or underflow."""
        cdef Py_ssize_t j
        cdef double scale
        cdef double total = simd.compute_exact_sum(NORM_L2, a, b, n_dims)
        if is_in_safe_range(total):
            return sqrt(total)
        scale = RESCALE_FACTOR if total < 1 else 1 / RESCALE_FACTOR
        for j in range(n_dims):
            scratch[j] = (a[j] - b[j]) * scale
        return sqrt(simd.compute_exact_sum(NORM_L2, scratch, <double*>self.origin.data, n_dims)) / scale

    cdef double _compute_power_sum(self, const double* a, const double* b, double divisor,
                                   double* scratch) noexcept nogil:
        """Return the sum of (|a - b| / divisor) ** p. The terms are written to `scratch`."""
        cdef Py_ssize_t j
        cdef Py_ssize_t n_dims = self.n_dims
        cdef int _power
        cdef double p = self.p
        if p <= MAX_MULTIPLIED_POWER and p == <int>p and divisor == 1:
            for j in range(n_dims):
                scratch[j] = fabs(a[j] - b[j])
            for _power in range(1, <int>p):
                for j in range(n_dims):
                    scratch[j] *= fabs(a[j] - b[j])
        else:
            for j in range(n_dims):
                scratch[j] = pow(fabs(a[j] - b[j]) / divisor, p) if a[j] != b[j] else 0
        return simd.compute_exact_sum(NORM_L1, scratch, <double*>self.origin.data, n_dims)

    cdef double _compute_minkowski(self, const double* a, const double* b, double* scratch) noexcept nogil:
        """Return the Minkowski distance, rescaling by the maximum difference on overflow or underflow."""
        cdef double max_difference
        cdef double total = self._compute_power_sum(a, b, 1, scratch)
        if is_in_safe_range(total):
            return pow(total, 1 / self.p)
        max_difference = simd.compute_exact_sum(NORM_MAX, a, b, self.n_dims)
        if max_difference == 0 or max_difference == INFINITY:
            return max_difference
        return max_difference * pow(self._compute_power_sum(a, b, max_difference, scratch), 1 / self.p)
