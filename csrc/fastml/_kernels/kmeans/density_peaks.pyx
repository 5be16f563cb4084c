"""Greedy selection of the densest balls of one radius, from a small distance matrix."""
from libc.stdint cimport int64_t

import numpy as np

cdef enum:
    N_LANES = 8  # Independent partial sums, which the compiler can vectorize.


cdef inline double sum_ball_weights(
    const float* distances, const float* weights, Py_ssize_t n_points, float radius
) noexcept nogil:
    """Return the sum of the `weights` whose `distances` are at most `radius`."""
    cdef float lane_sums[N_LANES]
    cdef double total = 0
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t lane, i
    lane_sums = [0, 0, 0, 0, 0, 0, 0, 0]
    while start + N_LANES <= n_points:
        for lane in range(<Py_ssize_t>N_LANES):
            lane_sums[lane] += weights[start + lane] * <float>(distances[start + lane] <= radius)
        start += N_LANES
    for lane in range(<Py_ssize_t>N_LANES):
        total += lane_sums[lane]
    for i in range(start, n_points):
        total += weights[i] * <float>(distances[i] <= radius)
    return total


def select_density_peaks(const float[:, ::1] distances, const float[::1] weights, float radius):
    """Repeatedly select the densest remaining point and remove its ball. Return the indices and their densities.

    A point's density is the sum of the positive `weights` of the remaining points within `radius`. A point whose ball
    contains no other remaining point is not selected. A tie goes to the lower index.
    """
    cdef Py_ssize_t n_points = weights.shape[0]
    cdef float[::1] remaining_weights = np.array(weights)
    # Densities only decrease, so a previous value is an upper bound. It is 0 for a point that cannot be selected.
    cdef double[::1] upper_bounds = np.empty(n_points)
    cdef int64_t[::1] peaks = np.empty(n_points, np.int64)
    cdef double[::1] densities = np.empty(n_points)
    cdef Py_ssize_t n_peaks = 0
    cdef Py_ssize_t i, peak
    cdef double density, max_density
    with nogil:
        for i in range(n_points):
            density = sum_ball_weights(&distances[i, 0], &weights[0], n_points, radius)
            upper_bounds[i] = density if density > weights[i] else 0
        while True:
            max_density = 0
            peak = -1
            for i in range(n_points):
                if upper_bounds[i] > max_density:
                    density = sum_ball_weights(&distances[i, 0], &remaining_weights[0], n_points, radius)
                    upper_bounds[i] = density if density > weights[i] else 0
                    if upper_bounds[i] > max_density:
                        max_density = density
                        peak = i
            if peak < 0:
                break
            peaks[n_peaks] = peak
            densities[n_peaks] = max_density
            n_peaks += 1
            upper_bounds[peak] = 0
            for i in range(n_points):
                if distances[peak, i] <= radius:
                    remaining_weights[i] = 0
                    upper_bounds[i] = 0
    return np.asarray(peaks[:n_peaks]), np.asarray(densities[:n_peaks])
