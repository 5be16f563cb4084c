"""Incremental assignment of each point to its nearest center, as the centers move.

The points are the panels and the centers are the queries, so a few centers fill a tile. Points are processed in
blocks of whole panels. A block's margin for a center is a lower bound, over the block's points, of the distance to
that center minus the distance to the nearest center. When centers move, a margin decreases by at most the center's
own shift plus the largest shift of a center that was nearest. A center whose margin is still positive is skipped.
"""
cimport cython
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.encoding cimport Encoding
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport MAX_PANEL_ROWS, CenterCandidate, TileContext, pop_lowest_bit, simd
from fastml._kernels.search.constants cimport DISTANCE_SCRATCH_ROWS, LOAD_SCRATCH_ROWS

import numpy as np

cdef enum:
    PREFETCH_DISTANCE = 4

cdef extern from *:
    # Shifts are rounded up and margins are rounded down, by more than float32 can lose to rounding or underflow.
    const double SHIFT_ROUND_UP_FACTOR "1.000001"
    const double SHIFT_UNDERFLOW_BOUND "1e-30"
    const float MARGIN_ROUND_DOWN_FACTOR "0.999999f"


@cython.final
cdef class EncodedCenters:
    """The current `centers`, their encodings, and the distance that each last moved, in the encoding's units."""
    cdef Encoding encoding
    cdef Points centers
    cdef double[:, ::1] coordinates  # The array of `centers`.
    cdef Buffer encoded_centers
    cdef float[::1] center_shifts

    def __init__(self, Points centers, Encoding encoding):
        coordinates = np.empty((centers.n_points, centers.metric.n_dims))
        centers.copy_to(coordinates, 0, centers.n_points)
        self.encoding = encoding
        self.coordinates = coordinates
        self.centers = Points(coordinates, centers.metric)
        self.encoded_centers = encoding.encode_queries(self.centers, 0, centers.n_points, encoding.allocate_scratch())
        self.center_shifts = np.full(centers.n_points, np.inf, np.float32)

    def update_centers(self, const double[:, ::1] new_centers, Py_ssize_t start, Py_ssize_t stop):
        """Move centers [start, stop) to `new_centers[start:stop]`, and record their shifts."""
        cdef Buffer scratch = self.encoding.allocate_scratch()
        cdef Py_ssize_t row_bytes = new_centers.shape[1] * sizeof(double)
        cdef Py_ssize_t center
        cdef const double* new_row
        cdef double* row
        cdef double shift
        with nogil:
            for center in range(start, stop):
                new_row = &new_centers[center, 0]
                row = &self.coordinates[center, 0]
                self.center_shifts[center] = 0
                if memcmp(new_row, row, row_bytes):
                    shift = self.centers.metric.distance(new_row, row, <double*>scratch.data)
                    self.center_shifts[center] = (
                        SHIFT_UNDERFLOW_BOUND + SHIFT_ROUND_UP_FACTOR * self.encoding.scale_threshold(shift)
                    )
                    memcpy(row, new_row, row_bytes)
                    self.encoding.encode(self.centers, center, True, scratch.data, self.get_encoded_center(center))

    cdef inline char* get_encoded_center(self, Py_ssize_t center) noexcept nogil:
        return self.encoded_centers.data + center * self.encoding.query_bytes

    cdef Py_ssize_t select_candidates(self, float* margins, CenterCandidate* candidates) noexcept nogil:
        """Decrease a block's `margins` by the shifts, and list the centers without a positive margin in `candidates`.

        Return their number, or 0 if none of them has moved, in which case the block's labels are unchanged.
        """
        cdef const float* shifts = &self.center_shifts[0]
        cdef float max_nearest_shift = 0
        cdef float max_candidate_shift = 0
        cdef Py_ssize_t n_candidates = 0
        cdef Py_ssize_t center
        cdef double error
        for center in range(self.centers.n_points):
            if not margins[center] > 0:
                max_nearest_shift = max(max_nearest_shift, shifts[center])
        for center in range(self.centers.n_points):
            margins[center] = margins[center] * MARGIN_ROUND_DOWN_FACTOR - shifts[center] - max_nearest_shift
        for center in range(self.centers.n_points):
            if not margins[center] > 0:
                error = self.encoding.get_error(self.get_encoded_center(center), 0)
                candidates[n_candidates] = CenterCandidate(center, error, INFINITY, 0)
                max_candidate_shift = max(max_candidate_shift, shifts[center])
                n_candidates += 1
        return n_candidates if max_candidate_shift > 0 else 0

    cdef void compute_approximate_distances(
        self, TileContext* context, const CenterCandidate* candidates, Py_ssize_t n_candidates, Buffer gathered_tile,
        float* squared_norms,
    ) noexcept nogil:
        """Write the approximate distances from each candidate to the panel of `context` to a row of `squared_norms`."""
        cdef Py_ssize_t panel_rows = self.encoding.panel_rows
        cdef Py_ssize_t query_bytes = self.encoding.query_bytes
        cdef Py_ssize_t tile_start = 0
        cdef Py_ssize_t i
        cdef const CenterCandidate* tile
        while tile_start < n_candidates:
            tile = candidates + tile_start
            self.encoding.select_queries(context, gathered_tile, 0, n_candidates - tile_start)
            # Consecutive centers that start on a tile boundary are read in place. Others are gathered.
            if tile[0].id % self.encoding.tile_queries or (
                tile[context.n_queries - 1].id - tile[0].id >= context.n_queries
            ):
                for i in range(context.n_queries):
                    memcpy(gathered_tile.data + i * query_bytes, self.get_encoded_center(tile[i].id), query_bytes)
            else:
                context.queries = self.get_encoded_center(tile[0].id)
            for i in range(context.n_queries):
                context.thresholds[i] = INFINITY
            self.encoding.disable_padding_queries(context)
            self.encoding.tiles.filter_candidates(context, 0)
            for i in range(context.n_queries):
                memcpy(squared_norms + (tile_start + i) * panel_rows, context.sums.f32[i], panel_rows * sizeof(float))
            tile_start += context.n_queries

    cdef Py_ssize_t resolve_ambiguous_points(
        self, Points points, Py_ssize_t panel_start, uint64_t ambiguous_mask, const CenterCandidate* candidates,
        Py_ssize_t n_candidates, CenterCandidate* remaining, double* scratch, int32_t* panel_labels,
    ) noexcept nogil:
        """Set the `panel_labels` in `ambiguous_mask` by exact distances, and return how many were computed.

        `panel_start` is the index of the panel's first point. `remaining` is scratch for `n_candidates` entries.
        """
        cdef double* metric_scratch = scratch + LOAD_SCRATCH_ROWS * points.metric.n_dims
        cdef uint64_t prefetch_mask = ambiguous_mask
        cdef Py_ssize_t n_remaining = 0
        cdef Py_ssize_t n_refined = 0
        cdef Py_ssize_t i, lane
        cdef const double* point
        cdef double distance, min_distance
        while prefetch_mask:
            points.prefetch_row(panel_start + pop_lowest_bit(&prefetch_mask))
        for i in range(n_candidates):
            remaining[n_remaining] = candidates[i]
            n_remaining += (candidates[i].row_mask & ambiguous_mask) != 0
        while ambiguous_mask:
            lane = pop_lowest_bit(&ambiguous_mask)
            point = points.load(panel_start + lane, scratch)
            min_distance = NAN  # The first distance replaces NaN, even if it is infinite.
            for i in range(n_remaining):
                if remaining[i].row_mask >> lane & 1:
                    distance = points.metric.distance(point, &self.coordinates[remaining[i].id, 0], metric_scratch)
                    n_refined += 1
                    if not distance >= min_distance:
                        min_distance = distance
                        panel_labels[lane] = remaining[i].id
        return n_refined

    def assign(
        self, Points points, const unsigned char[:, ::1] packed, float[:, ::1] margins, Py_ssize_t block_size,
        int32_t[::1] labels, Py_ssize_t start, Py_ssize_t stop,
    ):
        """Update `labels[start:stop]`, and return the numbers of pairs that were (filtered, refined).

        The range must consist of whole blocks of `block_size` points. `margins` has shape (n_blocks, n_centers) and
        is initially zero, or is None to skip no center. If `packed` is None, each panel is packed on demand.
        """
        cdef Encoding encoding = self.encoding
        cdef Py_ssize_t n_centers = self.centers.n_points
        cdef Py_ssize_t panel_rows = encoding.panel_rows
        cdef Buffer scratch = encoding.allocate_scratch()
        cdef Buffer panel = encoding.allocate_block() if packed is None else None
        cdef Buffer gathered_tile = encoding.allocate_queries(1)
        cdef Buffer norm_memory = Buffer(n_centers * panel_rows * sizeof(float))
        cdef Buffer exact_scratch = Buffer(DISTANCE_SCRATCH_ROWS * points.metric.n_dims * sizeof(double))
        cdef Buffer candidate_memory = Buffer(2 * n_centers * sizeof(CenterCandidate))
        cdef Buffer default_margins = Buffer(n_centers * sizeof(float))
        cdef const char* packed_data = <const char*>&packed[0, 0] if packed is not None else NULL
        cdef float* squared_norms = <float*>norm_memory.data
        cdef CenterCandidate* candidates = <CenterCandidate*>candidate_memory.data
        cdef float* block_margins = <float*>default_margins.data
        cdef int32_t panel_labels[MAX_PANEL_ROWS]
        cdef Py_ssize_t n_filtered = 0
        cdef Py_ssize_t n_refined = 0
        cdef Py_ssize_t block_start = start
        cdef Py_ssize_t block_stop, panel_start, panel_stop, n_candidates, i
        cdef uint64_t ambiguous_mask
        cdef TileContext context
        encoding.init_tile_context(&context)
        with nogil:
            memset(block_margins, 0, n_centers * sizeof(float))
            while block_start < stop:
                block_stop = min(block_start + block_size, stop)
                if margins is not None:
                    block_margins = &margins[block_start // block_size, 0]
                n_candidates = self.select_candidates(block_margins, candidates)
                panel_start = block_start
                while n_candidates and panel_start < block_stop:
                    panel_stop = min(panel_start + panel_rows, block_stop)
                    encoding.load_panels(&context, points, panel_start, panel_stop, packed_data, scratch, panel)
                    self.compute_approximate_distances(&context, candidates, n_candidates, gathered_tile, squared_norms)
                    ambiguous_mask = simd.find_nearest_candidates(
                        squared_norms, candidates, n_candidates, <const float*>context.panels, encoding.relative_error,
                        panel_labels,
                    )
                    n_filtered += n_candidates * panel_rows
                    if ambiguous_mask:
                        n_refined += self.resolve_ambiguous_points(
                            points, panel_start, ambiguous_mask, candidates, n_candidates, candidates + n_centers,
                            <double*>exact_scratch.data, panel_labels,
                        )
                    memcpy(&labels[panel_start], panel_labels, (panel_stop - panel_start) * sizeof(int32_t))
                    panel_start = panel_stop
                if margins is not None:
                    for i in range(n_candidates):
                        block_margins[candidates[i].id] = candidates[i].margin
                block_start = block_stop
        return n_filtered, n_refined


def fill_assigned_distances(
    Points points, const double[:, ::1] centers, const int32_t[::1] labels, double[::1] distances, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Set `distances[i]` to the exact distance from point i to `centers[labels[i]]`, for i in [start, stop)."""
    cdef Buffer scratch = Buffer(DISTANCE_SCRATCH_ROWS * points.metric.n_dims * sizeof(double))
    cdef Py_ssize_t i
    with nogil:
        for i in range(start, stop):
            if points.row_indices != NULL:
                points.prefetch_row(min(i + PREFETCH_DISTANCE, stop - 1))
            distances[i] = points.distance_to(i, &centers[labels[i], 0], <double*>scratch.data)
