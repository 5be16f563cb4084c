"""Per-cluster sums of a symmetric distance matrix, accumulated one block at a time."""
cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memset

from fastml._kernels.core.buffer cimport Buffer

import numpy as np

cdef enum:
    N_LANES = 8  # Independent partial sums, which the compiler can vectorize.

ctypedef fused real_t:
    float
    double


cdef inline double sum_values(const real_t* values, Py_ssize_t n_values) noexcept nogil:
    """Return the float64 sum of `values[:n_values]`."""
    cdef double lane_sums[N_LANES]
    cdef double total = 0
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t lane, i
    if n_values >= N_LANES:
        memset(lane_sums, 0, sizeof(lane_sums))
        while start + N_LANES <= n_values:
            for lane in range(<Py_ssize_t>N_LANES):
                lane_sums[lane] += values[start + lane]
            start += N_LANES
        for lane in range(<Py_ssize_t>N_LANES):
            total += lane_sums[lane]
    for i in range(start, n_values):
        total += values[i]
    return total


@cython.final
cdef class ClusterDistanceSums:
    """Accumulates each point's sum of distances within its cluster, and its minimum mean distance to another cluster.

    Cluster c is points [offsets[c], offsets[c + 1]). The distances of a point arrive in the index order of the other
    points, so it needs only one partial sum, for any number of clusters.
    """
    cdef const int64_t[::1] offsets, labels
    cdef double[::1] partial_sums
    cdef readonly double[::1] intra_cluster_sums, min_inter_cluster_means

    def __init__(self, offsets):
        self.offsets = offsets
        self.labels = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        n_points = len(self.labels)
        self.partial_sums = np.zeros(n_points)
        self.intra_cluster_sums = np.zeros(n_points)
        self.min_inter_cluster_means = np.full(n_points, np.inf)

    cdef inline void finalize_sum(self, Py_ssize_t point, Py_ssize_t cluster, double last_term) noexcept nogil:
        """Complete the partial sum of `point` over `cluster` with `last_term`, record it, and reset it."""
        cdef double total = self.partial_sums[point] + last_term
        cdef double mean
        self.partial_sums[point] = 0
        if cluster == self.labels[point]:
            self.intra_cluster_sums[point] = total
        else:
            mean = total / (self.offsets[cluster + 1] - self.offsets[cluster])
            self.min_inter_cluster_means[point] = min(self.min_inter_cluster_means[point], mean)

    def add_block(self, const real_t[:, ::1] block, Py_ssize_t row_start, Py_ssize_t column_start):
        """Accumulate a `block` from `for_each_distance_block`, whose first entry is (row_start, column_start)."""
        cdef Py_ssize_t n_columns = block.shape[1]
        cdef Buffer scratch = Buffer(n_columns * sizeof(double))
        cdef double* column_sums = <double*>scratch.data
        cdef const real_t* row
        cdef Py_ssize_t i, j, point, cluster, start, stop
        with nogil:
            memset(column_sums, 0, n_columns * sizeof(double))
            for i in range(block.shape[0]):
                row = &block[i, 0]
                point = row_start + i
                cluster = self.labels[column_start]
                start = 0
                while start < n_columns:
                    stop = self.offsets[cluster + 1] - column_start
                    if stop <= n_columns:
                        self.finalize_sum(point, cluster, sum_values(row + start, stop - start))
                    else:
                        self.partial_sums[point] += sum_values(row + start, n_columns - start)
                    start = stop
                    cluster += 1
                if row_start == column_start:
                    continue
                # A block above the diagonal also represents its transpose.
                for j in range(n_columns):
                    column_sums[j] += row[j]
                cluster = self.labels[point]
                if point + 1 == self.offsets[cluster + 1]:
                    for j in range(n_columns):
                        self.finalize_sum(column_start + j, cluster, column_sums[j])
                        column_sums[j] = 0
            for j in range(n_columns):
                self.partial_sums[column_start + j] += column_sums[j]
