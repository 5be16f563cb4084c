"""The steps of greedy k-means++: sampling candidate centers, and finding the one that reduces the potential most.

The potential of a point is `weight * (closest_distance * scale)^2`, where `closest_distance` is to its nearest center.
"""
cimport cython
from libc.stdint cimport int64_t, uint64_t

from fastml._kernels.core.arithmetic cimport ceil_div
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.encoding cimport Bounds, Encoding
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport TileContext, pop_lowest_bit
from fastml._kernels.search.constants cimport DISTANCE_SCRATCH_ROWS

import numpy as np

cdef enum:
    BLOCK_SIZE = 1024  # Sums are kept per block of points, so that they do not depend on the number of threads.
    N_LANES = 4  # Independent partial sums, which hide the latency of addition.
    # The indices of the last axis of `CandidateEvaluator.gains`.
    LOWER_BOUND = 0
    UPPER_BOUND = 1

BLOCK_POINTS = BLOCK_SIZE


def sum_potentials(
    const double[::1] closest_distances, const double[:] weights, double scale, double[::1] out, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write the sum of the potentials of each block of points [start, stop) to `out`, indexed by block."""
    cdef Py_ssize_t block_start = start
    cdef Py_ssize_t i, lane, block_stop
    cdef double lane_sums[N_LANES]
    with nogil:
        while block_start < stop:
            block_stop = min(block_start + BLOCK_SIZE, stop)
            lane_sums = [0, 0, 0, 0]
            i = block_start
            while i + N_LANES <= block_stop:
                for lane in range(<Py_ssize_t>N_LANES):
                    lane_sums[lane] += weights[i + lane] * (closest_distances[i + lane] * scale) ** 2
                i += N_LANES
            for i in range(i, block_stop):
                lane_sums[0] += weights[i] * (closest_distances[i] * scale) ** 2
            out[block_start // BLOCK_SIZE] = (lane_sums[0] + lane_sums[1]) + (lane_sums[2] + lane_sums[3])
            block_start = block_stop


def sample_points(
    const double[::1] closest_distances, const double[:] weights, double scale,
    const double[::1] cumulative_potentials, const double[::1] fractions,
):
    """Return the index of the point at which the cumulative potential exceeds each of `fractions` of its total.

    `cumulative_potentials` holds that sum at the end of each block. If rounding puts a target beyond the total, the
    result is the last point with a positive potential.
    """
    cdef double total_potential = cumulative_potentials[cumulative_potentials.shape[0] - 1]
    cdef Py_ssize_t i, block, point
    cdef double target, previous_sum, running_sum
    indices = np.zeros(fractions.shape[0], np.int64)
    cdef int64_t[::1] index_view = indices
    for i in range(fractions.shape[0]):
        target = fractions[i] * total_potential
        block = 0
        while cumulative_potentials[block] <= target and cumulative_potentials[block] < total_potential:
            block += 1
        if block:
            target -= cumulative_potentials[block - 1]
        running_sum = 0
        for point in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, closest_distances.shape[0])):
            previous_sum = running_sum
            running_sum += weights[point] * (closest_distances[point] * scale) ** 2
            if running_sum > previous_sum:
                index_view[i] = point
                if running_sum > target:
                    break
    return indices


@cython.final
cdef class CandidateEvaluator:
    """Evaluates candidate centers, and updates `closest_distances` in place as centers are added one at a time.

    Each point's closest distance is added to its error bound in `packed`, so the filter passes only the pairs that
    may reduce it. A candidate's gain is the decrease in the sum of potentials. `gains` has shape (n_blocks,
    n_candidates, 2), and holds a lower and an upper bound. Every range [start, stop) must consist of whole blocks.
    """
    cdef Points points, candidates
    cdef Encoding encoding
    cdef Buffer encoded_candidates
    cdef unsigned char[:, ::1] packed
    cdef const double[:] weights
    cdef double[::1] closest_distances
    cdef float[::1] row_errors  # The original error bounds in `packed`.
    cdef uint64_t[:, ::1] row_masks  # For each panel and candidate, the rows that passed the filter.
    cdef double scale
    cdef readonly object gains
    cdef double[:, :, ::1] gain_view

    def __init__(self, Points points, Encoding encoding, packed, weights, closest_distances, Py_ssize_t n_candidates):
        cdef Py_ssize_t point, panel, lane
        self.points = points
        self.encoding = encoding
        self.packed = packed
        self.weights = weights
        self.closest_distances = closest_distances
        self.row_errors = np.empty(points.n_points, np.float32)
        self.row_masks = np.empty((len(packed), n_candidates), np.uint64)
        self.gains = np.empty((ceil_div(points.n_points, BLOCK_SIZE), n_candidates, 2))
        self.gain_view = self.gains
        with nogil:
            for point in range(points.n_points):
                panel = point // encoding.panel_rows
                lane = point % encoding.panel_rows
                self.row_errors[point] = self.get_panel_errors(panel)[lane]
                self.set_closest_distance(panel, lane, self.closest_distances[point])

    cdef inline float* get_panel_errors(self, Py_ssize_t panel) noexcept nogil:
        return <float*>&self.packed[panel, 0]

    cdef inline void set_closest_distance(self, Py_ssize_t panel, Py_ssize_t lane, double distance) noexcept nogil:
        """Store `distance` for row `lane` of `panel`, in `closest_distances` and in its packed error bound."""
        cdef Py_ssize_t point = panel * self.encoding.panel_rows + lane
        self.closest_distances[point] = distance
        self.get_panel_errors(panel)[lane] = self.row_errors[point] + self.encoding.scale_threshold(distance)

    cdef inline double compute_gain(self, Py_ssize_t point, double distance) noexcept nogil:
        """Return the decrease in the potential of `point` from a new center at `distance`."""
        cdef double old_distance = self.closest_distances[point] * self.scale
        cdef double new_distance = min(max(distance, 0.) * self.scale, old_distance)
        return self.weights[point] * (old_distance - new_distance) * (old_distance + new_distance)

    def set_candidates(self, Points candidates, double scale):
        """Set the `candidates` to evaluate, which must be contiguous float64 rows, and the `scale` of potentials."""
        self.candidates = candidates
        self.scale = scale
        self.encoded_candidates = self.encoding.encode_queries(
            candidates, 0, candidates.n_points, self.encoding.allocate_scratch()
        )

    def estimate_gains(self, Py_ssize_t start, Py_ssize_t stop):
        """Find the points of [start, stop) that each candidate may be closest to, and write its bounds to `gains`."""
        cdef Encoding encoding = self.encoding
        cdef Py_ssize_t panel_rows = encoding.panel_rows
        cdef Py_ssize_t n_candidates = self.candidates.n_points
        cdef Py_ssize_t panel, block, tile_start, candidate, point
        cdef double query_error, min_gain, max_gain
        cdef int tile_query, lane
        cdef Bounds norm
        cdef TileContext context
        encoding.init_tile_context(&context)
        context.n_panels = 1
        with nogil:
            self.gain_view[start // BLOCK_SIZE:ceil_div(stop, BLOCK_SIZE)] = 0
            for panel in range(start // panel_rows, ceil_div(stop, panel_rows)):
                context.panels = &self.packed[panel, 0]
                block = panel * panel_rows // BLOCK_SIZE
                tile_start = 0
                while tile_start < n_candidates:
                    encoding.select_queries(&context, self.encoded_candidates, tile_start, n_candidates)
                    for tile_query in range(context.n_queries):
                        # The thresholds are per point, and are included in the panel's error bounds.
                        context.thresholds[tile_query] = encoding.get_query_error(&context, tile_query)
                        self.row_masks[panel, tile_start + tile_query] = 0
                    encoding.disable_padding_queries(&context)
                    encoding.tiles.filter_candidates(&context, 0)
                    while context.query_mask:
                        tile_query = pop_lowest_bit(&context.query_mask)
                        candidate = tile_start + tile_query
                        query_error = context.thresholds[tile_query]
                        self.row_masks[panel, candidate] = context.row_masks[tile_query]
                        min_gain = 0
                        max_gain = 0
                        while context.row_masks[tile_query]:
                            lane = pop_lowest_bit(context.row_masks + tile_query)
                            point = panel * panel_rows + lane
                            norm = encoding.compute_norm_bounds(
                                &context, tile_query, lane, query_error + self.row_errors[point]
                            )
                            min_gain += self.compute_gain(point, norm.upper)
                            max_gain += self.compute_gain(point, norm.lower)
                        self.gain_view[block, candidate, <Py_ssize_t>LOWER_BOUND] += min_gain
                        self.gain_view[block, candidate, <Py_ssize_t>UPPER_BOUND] += max_gain
                    tile_start += context.n_queries

    def compute_exact_gains(self, const int64_t[::1] candidate_indices, bint commit, Py_ssize_t start, Py_ssize_t stop):
        """Refine the pairs in [start, stop) that passed `estimate_gains`, and return the number of false positives.

        If `commit` is false, the exact gains of `candidate_indices` replace their lower bounds in `gains`. Otherwise
        `candidate_indices` holds one candidate, which becomes a center and updates `closest_distances`.
        """
        cdef Py_ssize_t panel_rows = self.encoding.panel_rows
        cdef Buffer scratch = Buffer(DISTANCE_SCRATCH_ROWS * self.points.metric.n_dims * sizeof(double))
        cdef Py_ssize_t n_false_positives = 0
        cdef Py_ssize_t panel, i, point, candidate
        cdef const double* candidate_row
        cdef uint64_t row_mask, prefetch_mask
        cdef double distance, gain
        cdef int lane
        with nogil:
            self.gain_view[start // BLOCK_SIZE:ceil_div(stop, BLOCK_SIZE)] = 0
            for panel in range(start // panel_rows, ceil_div(stop, panel_rows)):
                row_mask = 0
                for i in range(candidate_indices.shape[0]):
                    row_mask |= self.row_masks[panel, candidate_indices[i]]
                prefetch_mask = row_mask
                while prefetch_mask:
                    self.points.prefetch_row(panel * panel_rows + pop_lowest_bit(&prefetch_mask))
                while row_mask:
                    lane = pop_lowest_bit(&row_mask)
                    point = panel * panel_rows + lane
                    for i in range(candidate_indices.shape[0]):
                        candidate = candidate_indices[i]
                        if self.row_masks[panel, candidate] >> lane & 1:
                            candidate_row = <const double*>self.candidates.get_row_address(candidate)
                            distance = self.points.distance_to(point, candidate_row, <double*>scratch.data)
                            if distance >= self.closest_distances[point]:
                                n_false_positives += 1
                            elif commit:
                                self.set_closest_distance(panel, lane, distance)
                            else:
                                gain = self.compute_gain(point, distance)
                                self.gain_view[point // BLOCK_SIZE, candidate, <Py_ssize_t>LOWER_BOUND] += gain
        return n_false_positives
