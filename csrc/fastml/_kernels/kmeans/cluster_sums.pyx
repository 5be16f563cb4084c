"""The weighted coordinate sums of clusters, updated incrementally as points change their labels."""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport fabs
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from fastml._kernels.core.arithmetic cimport round_up
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport NORM_MAX, simd
from fastml._kernels.search.constants cimport DOUBLES_PER_CACHE_LINE, LOAD_SCRATCH_ROWS

import numpy as np

from fastml._kernels.core.buffer import aligned_zeros

cdef enum:
    BATCH_SIZE = 256  # Points are selected in batches, so that their rows can be prefetched.
    PREFETCH_DISTANCE = 4

# A sum below this fraction of a term that was subtracted from it may have lost precision to cancellation.
cdef double CANCELLATION_THRESHOLD = 1e-12


cdef struct ClusterChange:
    int64_t size_change
    int64_t n_updates


@cython.final
cdef class ClusterSums:
    """The sums of `weights * points` in each of `n_clusters` clusters.

    Each sum has a compensation term that doubles its precision, so removing a point cancels its whole contribution.
    Threads own ranges of clusters and process the points in order, so no sum depends on the number of threads.
    """
    cdef Points points
    cdef const double[:] weights
    cdef Py_ssize_t n_dims, stride
    # For each cluster: `stride` sums, then `stride` compensation terms. Column `n_dims` of each is for the weight.
    cdef double[:, ::1] totals
    cdef double[::1] max_removed_magnitude, max_removed_weight
    cdef unsigned char[::1] is_changed
    cdef readonly int64_t[::1] sizes  # The number of points with positive weight in each cluster.

    def __init__(self, Points points, const double[:] weights, Py_ssize_t n_clusters):
        self.points = points
        self.weights = weights
        self.n_dims = points.metric.n_dims
        self.stride = round_up(self.n_dims + 1, DOUBLES_PER_CACHE_LINE)
        self.totals = aligned_zeros((n_clusters, 2 * self.stride))
        self.max_removed_magnitude = np.zeros(n_clusters)
        self.max_removed_weight = np.zeros(n_clusters)
        self.is_changed = np.zeros(n_clusters, np.uint8)
        self.sizes = np.zeros(n_clusters, np.int64)

    cdef void add_row(self, Py_ssize_t cluster, const double* row, double weight) noexcept nogil:
        """Add `weight * row` and `weight` to the sums of `cluster`."""
        cdef double* sums = &self.totals[cluster, 0]
        simd.accumulate_weighted_row(row, weight, weight, self.n_dims, sums, sums + self.stride)

    cdef inline void remove_row(self, Py_ssize_t cluster, const double* row, double weight) noexcept nogil:
        """Subtract `weight * row` and `weight` from the sums of `cluster`, and record them for `is_accurate`."""
        self.add_row(cluster, row, -weight)
        cdef double magnitude = weight * self.compute_max_abs(row)
        self.max_removed_magnitude[cluster] = max(self.max_removed_magnitude[cluster], magnitude)
        self.max_removed_weight[cluster] = max(self.max_removed_weight[cluster], weight)

    cdef inline double compute_max_abs(self, const double* row) noexcept nogil:
        """Return the largest absolute value among the `n_dims` entries of `row`."""
        return simd.compute_exact_sum(NORM_MAX, row, <double*>self.points.metric.origin.data, self.n_dims)

    def move_points(
        self, const int64_t[::1] point_indices, const int32_t[::1] old_labels, const int32_t[::1] new_labels,
        Py_ssize_t cluster_start, Py_ssize_t cluster_stop,
    ):
        """Move the points at `point_indices` from the clusters in `old_labels` (-1 for none) to those in `new_labels`.

        Only clusters [cluster_start, cluster_stop) are modified.
        """
        # Offsets from `cluster_start` are unsigned, so one comparison with `n_clusters` tests both ends of the range.
        cdef size_t n_clusters = cluster_stop - cluster_start
        cdef size_t old_offset, new_offset
        cdef Buffer scratch = Buffer(LOAD_SCRATCH_ROWS * self.n_dims * sizeof(double))
        cdef Buffer change_memory = Buffer(n_clusters * sizeof(ClusterChange))
        cdef ClusterChange* changes = <ClusterChange*>change_memory.data
        cdef int64_t batch[BATCH_SIZE]
        cdef Py_ssize_t batch_start = 0
        cdef Py_ssize_t i, point, n_selected
        cdef const double* row
        with nogil:
            memset(changes, 0, n_clusters * sizeof(ClusterChange))
            while batch_start < point_indices.shape[0]:
                n_selected = 0
                for i in range(batch_start, min(batch_start + BATCH_SIZE, point_indices.shape[0])):
                    point = point_indices[i]
                    batch[n_selected] = point
                    old_offset = old_labels[point] - cluster_start
                    new_offset = new_labels[point] - cluster_start
                    n_selected += ((old_offset < n_clusters) | (new_offset < n_clusters)) & (self.weights[point] > 0)
                for i in range(n_selected):
                    self.points.prefetch_row(batch[min(i + PREFETCH_DISTANCE, n_selected - 1)])
                    point = batch[i]
                    row = self.points.load(point, <double*>scratch.data)
                    old_offset = old_labels[point] - cluster_start
                    new_offset = new_labels[point] - cluster_start
                    if old_offset < n_clusters:
                        self.remove_row(old_labels[point], row, self.weights[point])
                        changes[old_offset].size_change -= 1
                        changes[old_offset].n_updates += 1
                    if new_offset < n_clusters:
                        self.add_row(new_labels[point], row, self.weights[point])
                        changes[new_offset].size_change += 1
                        changes[new_offset].n_updates += 1
                batch_start += BATCH_SIZE
            for i in range(cluster_stop - cluster_start):
                self.sizes[cluster_start + i] += changes[i].size_change
                self.is_changed[cluster_start + i] |= changes[i].n_updates > 0

    def add_relocated_point(self, Py_ssize_t point, double weight, Py_ssize_t cluster):
        """Refill the empty `cluster` with `point` at `weight`, without removing the point from its own cluster."""
        cdef Buffer scratch = Buffer(LOAD_SCRATCH_ROWS * self.n_dims * sizeof(double))
        self.add_row(cluster, self.points.load(point, <double*>scratch.data), weight)
        self.is_changed[cluster] = True
        self.sizes[cluster] += 1

    def is_accurate(self):
        """Return False if a cluster's sum is so much smaller than a removed point that it must be recomputed."""
        cdef Buffer scratch = Buffer((self.n_dims + 1) * sizeof(double))
        cdef double* total = <double*>scratch.data
        cdef Py_ssize_t cluster, j
        for cluster in range(self.sizes.shape[0]):
            if self.is_changed[cluster] and self.sizes[cluster] and self.max_removed_weight[cluster]:
                for j in range(self.n_dims + 1):
                    total[j] = self.totals[cluster, j] + self.totals[cluster, self.stride + j]
                if (
                    total[self.n_dims] < CANCELLATION_THRESHOLD * self.max_removed_weight[cluster]
                    or self.compute_max_abs(total) < CANCELLATION_THRESHOLD * self.max_removed_magnitude[cluster]
                ):
                    return False
        return True

    def export_sums(self):
        """Return the indices of the nonempty clusters, and their totals, of shape (n_nonempty, 2, n_dims + 1).

        Axis 1 is (sums, compensation terms). The last column is for the weight.
        """
        nonempty_clusters = np.flatnonzero(self.sizes)
        totals = np.asarray(self.totals).reshape(-1, 2, self.stride)[:, :, :self.n_dims + 1]
        return nonempty_clusters, totals.take(nonempty_clusters, axis=0)

    def merge_sums(self, const int64_t[::1] clusters, const double[:, :, ::1] totals):
        """Add the `clusters` and `totals` from another instance's `export_sums`.

        Each merged cluster adds 1 to `sizes`, which afterwards shows only which clusters are nonempty.
        """
        cdef Py_ssize_t i, cluster, part
        cdef const double* terms
        cdef double* sums
        for i in range(clusters.shape[0]):
            cluster = clusters[i]
            sums = &self.totals[cluster, 0]
            for part in range(2):
                terms = &totals[i, part, 0]
                simd.accumulate_weighted_row(terms, 1, terms[self.n_dims], self.n_dims, sums, sums + self.stride)
            self.is_changed[cluster] = True
            self.sizes[cluster] += 1

    def move_centers(
        self, double[:, ::1] centers, double[::1] shifts, Py_ssize_t cluster_start, Py_ssize_t cluster_stop
    ):
        """Set `centers[cluster_start:cluster_stop]` to their clusters' means, and add the distances moved to `shifts`.

        The center of an empty cluster is unchanged.
        """
        cdef Buffer scratch = Buffer(2 * self.n_dims * sizeof(double))
        cdef double* mean = <double*>scratch.data
        cdef double* metric_scratch = mean + self.n_dims
        cdef double* sums
        cdef double weight, value
        cdef bint is_within_rounding
        cdef Py_ssize_t cluster, j
        with nogil:
            for cluster in range(cluster_start, cluster_stop):
                if not self.is_changed[cluster] or self.sizes[cluster] == 0:
                    continue
                sums = &self.totals[cluster, 0]
                weight = sums[self.n_dims] + sums[self.stride + self.n_dims]
                for j in range(self.n_dims):
                    value = (sums[j] + sums[self.stride + j]) / weight
                    # The rounding error of the mean must not move the center of a cluster of identical points.
                    is_within_rounding = fabs(value - centers[cluster, j]) < 2 * DBL_EPSILON * fabs(value)
                    mean[j] = centers[cluster, j] if is_within_rounding else value
                self.is_changed[cluster] = False
                shifts[cluster] += self.points.metric.distance(mean, &centers[cluster, 0], metric_scratch)
                memcpy(&centers[cluster, 0], mean, self.n_dims * sizeof(double))
