"""The data structure that k-d trees and ball trees share, and its construction."""
cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, nextafter
from libc.stdint cimport uint64_t

from fastml._kernels.core.arithmetic cimport ceil_div
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.metric cimport Metric
from fastml._kernels.core.simd cimport MAX_PANEL_ROWS, simd
from fastml._kernels.search.constants cimport DOUBLES_PER_CACHE_LINE, EXTRA_ROUNDINGS, NORM_UNDERFLOW_BOUND

import numpy as np

from fastml._kernels.core.buffer import aligned_zeros

cdef enum:
    PARTITION_BLOCK_SIZE = 256  # Points that a partition classifies at a time.
    # A pivot's sample has an odd size, which grows by 2 for every POINTS_PER_SAMPLE_PAIR points of the range.
    MIN_SAMPLES = 11
    MAX_SAMPLES = 63
    POINTS_PER_SAMPLE_PAIR = 128
    MAX_SPLIT_ATTEMPTS = 16  # Bounds the time of a split if every pivot is poor.

cdef extern from *:
    const uint64_t GOLDEN_RATIO_MULTIPLIER "0x9E3779B97F4A7C15ULL"  # 2^64 / the golden ratio


cdef inline Py_ssize_t get_sample_index(Py_ssize_t start, Py_ssize_t stop, Py_ssize_t i) noexcept nogil:
    """Return element `i` of the golden-ratio sequence in [start, stop).

    The sequence covers the range evenly, and does not alias with periodic data.
    """
    cdef uint64_t phase = <uint64_t>(i + 1) * GOLDEN_RATIO_MULTIPLIER
    cdef double fraction = <int64_t>(phase >> 32) * 2.0 ** -32
    return start + <Py_ssize_t>(fraction * (stop - start))


cdef double estimate_quantile(
    const double* values, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t target_index
) noexcept nogil:
    """Estimate from a sample the value that would be at `target_index` if `values[start:stop]` were sorted."""
    cdef double sample[MAX_SAMPLES]
    cdef Py_ssize_t n_samples = min(MAX_SAMPLES, MIN_SAMPLES + (stop - start) // POINTS_PER_SAMPLE_PAIR * 2)
    cdef Py_ssize_t target_rank = (target_index - start) * n_samples // (stop - start)
    cdef double quantile = -INFINITY
    cdef Py_ssize_t i, j, rank
    for i in range(n_samples):
        sample[i] = values[get_sample_index(start, stop, i)]
    for i in range(n_samples):
        rank = 0
        for j in range(n_samples):
            rank += sample[j] < sample[i]
        quantile = max(quantile, sample[i] if rank <= target_rank else -INFINITY)
    return quantile


@cython.final
cdef class SpatialTree:
    """A complete binary tree of `depth` levels of splits. The root is node 1, and node i has children 2i and 2i + 1.

    `columns` holds the points in column-major layout and leaf order, and `order` holds their original indices. A
    search descends three levels at a time, so the bounds of nodes 8i to 8i + 7 are interleaved in `bound_blocks[i]`.
    A bound is a box enlarged by a radius: k-d trees use a radius of 0, and ball trees a box of one point.
    """

    def __init__(self, Metric metric, Py_ssize_t n_points, Py_ssize_t depth):
        cdef Py_ssize_t n_leaves = <Py_ssize_t>1 << depth
        cdef Py_ssize_t n_blocks = max(1, 2 * n_leaves // TREE_FANOUT)
        # The padding is for vector loads. An odd number of cache lines maps the columns to different cache sets.
        cdef Py_ssize_t lines_per_column = ceil_div(n_points + MAX_PANEL_ROWS, DOUBLES_PER_CACHE_LINE) | 1
        self.norm = metric.norm
        self.n_dims = metric.n_dims
        self.depth = depth
        self.columns = aligned_zeros((self.n_dims, lines_per_column * DOUBLES_PER_CACHE_LINE))
        self.order = np.arange(n_points, dtype=np.int64)
        self.leaf_offsets = np.zeros(n_leaves + 1, np.int64)
        self.leaf_offsets[n_leaves] = n_points
        self.split_columns = np.zeros(n_leaves, np.int64)
        self.split_values = np.zeros(n_leaves)
        self.bound_blocks = aligned_zeros((n_blocks, (2 * self.n_dims + 1) * TREE_FANOUT))

    cdef Py_ssize_t _find_max_spread_column(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Return the column in which a sample of points [start, stop) deviates most, or -1 if all are constant."""
        cdef Py_ssize_t sample_indices[MAX_SAMPLES]
        cdef Py_ssize_t n_samples = min(MAX_SAMPLES, stop - start)
        cdef Py_ssize_t best_column = -1
        cdef double max_spread = 0
        cdef Py_ssize_t i, column
        cdef double shifted_sum, mean, spread
        cdef const double* values
        for i in range(n_samples):
            sample_indices[i] = get_sample_index(start, stop, i) if n_samples < stop - start else start + i
        for column in range(self.n_dims):
            values = &self.columns[column, 0]
            shifted_sum = 0
            for i in range(n_samples):
                shifted_sum += values[sample_indices[i]] - values[start]
            mean = values[start] + shifted_sum / n_samples
            spread = 0
            for i in range(n_samples):
                spread += fabs(values[sample_indices[i]] - mean)
            if spread > max_spread:
                best_column = column
                max_spread = spread
        return best_column

    cdef Py_ssize_t _partition_points(
        self, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t column, double pivot
    ) noexcept nogil:
        """Move the points of [start, stop) that are less than `pivot` in `column` first, and return their end."""
        # The indices of the misplaced points of each side, and how many of them are listed and already swapped.
        cdef Py_ssize_t left_indices[PARTITION_BLOCK_SIZE]
        cdef Py_ssize_t right_indices[PARTITION_BLOCK_SIZE]
        cdef Py_ssize_t n_left = 0
        cdef Py_ssize_t n_right = 0
        cdef Py_ssize_t n_left_swapped = 0
        cdef Py_ssize_t n_right_swapped = 0
        cdef const double* values = &self.columns[column, 0]
        cdef Py_ssize_t boundary = start
        cdef Py_ssize_t i, j, left, right, block_size, n_swaps
        cdef int64_t* words
        for i in range(start, stop):
            boundary += values[i] < pivot
        cdef Py_ssize_t left_start = start
        cdef Py_ssize_t right_start = boundary
        while True:
            # List the misplaced points of each side without a branch, then swap them one column at a time.
            if n_left_swapped == n_left:
                block_size = min(PARTITION_BLOCK_SIZE, boundary - left_start)
                if block_size == 0:
                    return boundary
                n_left = 0
                n_left_swapped = 0
                for i in range(left_start, left_start + block_size):
                    left_indices[n_left] = i
                    n_left += values[i] >= pivot
                left_start += block_size
            if n_right_swapped == n_right:
                block_size = min(PARTITION_BLOCK_SIZE, stop - right_start)
                n_right = 0
                n_right_swapped = 0
                for i in range(right_start, right_start + block_size):
                    right_indices[n_right] = i
                    n_right += values[i] < pivot
                right_start += block_size
            n_swaps = min(n_left - n_left_swapped, n_right - n_right_swapped)
            for j in range(self.n_dims + 1):
                words = <int64_t*>&self.columns[j, 0] if j < self.n_dims else &self.order[0]
                for i in range(n_swaps):
                    left = left_indices[n_left_swapped + i]
                    right = right_indices[n_right_swapped + i]
                    words[left], words[right] = words[right], words[left]
            n_left_swapped += n_swaps
            n_right_swapped += n_swaps

    cdef void _split_node(self, Py_ssize_t node, Py_ssize_t level) noexcept nogil:
        """Split `node` by a quickselect that stops within an eighth of its size from the median.

        Any boundary gives a correct tree, because the bounds are computed afterward.
        """
        cdef Py_ssize_t start = self.get_node_start(node, level)
        cdef Py_ssize_t stop = self.get_node_start(node + 1, level)
        cdef Py_ssize_t middle = (start + stop) // 2
        cdef Py_ssize_t tolerance = (stop - start) // 8
        cdef Py_ssize_t boundary = middle
        cdef Py_ssize_t column, _attempt
        cdef double pivot = 0
        if stop - start > 1:
            column = self._find_max_spread_column(start, stop)
            if column < 0:
                column = level % self.n_dims
            for _attempt in range(<Py_ssize_t>MAX_SPLIT_ATTEMPTS):
                pivot = estimate_quantile(&self.columns[column, 0], start, stop, middle)
                boundary = self._partition_points(start, stop, column, pivot)
                if boundary < middle - tolerance and 8 * (boundary - start) <= middle - start:
                    # The range barely shrank: many points may equal the pivot, and the boundary can be among them.
                    boundary = min(middle, self._partition_points(boundary, stop, column, nextafter(pivot, INFINITY)))
                if boundary < middle - tolerance:
                    start = boundary
                elif boundary > middle + tolerance:
                    stop = boundary
                else:
                    break
            else:
                boundary = middle
            self.split_columns[node] = column
            self.split_values[node] = pivot
        cdef Py_ssize_t right_child_offset = 2 * node + 1 - (<Py_ssize_t>2 << level)
        self.leaf_offsets[right_child_offset << (self.depth - level - 1)] = boundary

    def split_nodes(self, Py_ssize_t level, Py_ssize_t n_levels, Py_ssize_t start, Py_ssize_t stop):
        """Split `n_levels` levels of the subtrees at nodes [start, stop) of `level`, counted from its first node."""
        cdef Py_ssize_t first_node = <Py_ssize_t>1 << level
        cdef Py_ssize_t root, relative_level, node
        with nogil:
            for root in range(first_node + start, first_node + stop):
                for relative_level in range(n_levels):
                    for node in range(root << relative_level, (root + 1) << relative_level):
                        self._split_node(node, level + relative_level)

    def compute_leaf_bounds(self, Py_ssize_t start, Py_ssize_t stop):
        """Compute the boxes of leaves [start, stop). That of an empty leaf is infinitely far from every query."""
        cdef Py_ssize_t leaf, node, column, i
        cdef double minimum, maximum
        with nogil:
            for leaf in range(start, stop):
                node = (<Py_ssize_t>1 << self.depth) + leaf
                for column in range(self.n_dims):
                    minimum = INFINITY
                    maximum = -INFINITY
                    for i in range(self.leaf_offsets[leaf], self.leaf_offsets[leaf + 1]):
                        minimum = min(minimum, self.columns[column, i])
                        maximum = max(maximum, self.columns[column, i])
                    self.get_lower_address(node, column)[0] = minimum
                    self.get_upper_address(node, column)[0] = maximum

    def compute_internal_bounds(self):
        """Compute the box of each internal node from those of its children."""
        cdef Py_ssize_t node, column
        with nogil:
            for node in range((<Py_ssize_t>1 << self.depth) - 1, 0, -1):
                for column in range(self.n_dims):
                    self.get_lower_address(node, column)[0] = min(
                        self.get_lower_address(2 * node, column)[0], self.get_lower_address(2 * node + 1, column)[0]
                    )
                    self.get_upper_address(node, column)[0] = max(
                        self.get_upper_address(2 * node, column)[0], self.get_upper_address(2 * node + 1, column)[0]
                    )

    def convert_boxes_to_balls(self, Py_ssize_t level, Py_ssize_t start, Py_ssize_t stop):
        """Replace the boxes of nodes [start, stop) of `level` with balls around the means of their points."""
        cdef Buffer scratch = Buffer(self.n_dims * sizeof(double))
        cdef double* center = <double*>scratch.data
        cdef double norms[MAX_PANEL_ROWS]
        cdef Py_ssize_t first_node = <Py_ssize_t>1 << level
        cdef double rounding_factor = 1 + (self.n_dims + EXTRA_ROUNDINGS) * DBL_EPSILON
        cdef Py_ssize_t node, column, point_start, point_stop, n_points, i
        cdef double radius, mean, point_weight
        with nogil:
            for node in range(first_node + start, first_node + stop):
                point_start = self.get_node_start(node, level)
                point_stop = self.get_node_start(node + 1, level)
                if point_start == point_stop:
                    continue
                point_weight = 1. / (point_stop - point_start)
                for column in range(self.n_dims):
                    mean = 0
                    for i in range(point_start, point_stop):
                        mean += self.columns[column, i] * point_weight
                    mean = max(mean, self.get_lower_address(node, column)[0])
                    center[column] = min(mean, self.get_upper_address(node, column)[0])
                    self.get_lower_address(node, column)[0] = center[column]
                    self.get_upper_address(node, column)[0] = center[column]
                radius = 0
                while point_start < point_stop:
                    n_points = min(point_stop - point_start, MAX_PANEL_ROWS)
                    simd.compute_leaf_norms(
                        self.norm, center, &self.columns[0, point_start], self.columns.shape[1], self.n_dims, n_points,
                        INFINITY, norms,
                    )
                    for i in range(n_points):
                        radius = max(radius, norms[i])
                    point_start += n_points
                self.get_radius_address(node)[0] = radius * rounding_factor + NORM_UNDERFLOW_BOUND
