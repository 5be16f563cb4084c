"""Assignment of many points to the nearest of a few centers. A tie goes to the lower center index."""

import math
from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.assign import EncodedCenters, fill_assigned_distances
from fastml._kernels.kmeans.assign_unpacked import UnpackedAssigner
from fastml._search import cost_model
from fastml._search.index import iter_batch_slices
from fastml._search.index_factory import DEFAULT_LEAF_SIZE, select_index
from fastml._search.packing import MAX_TILE_DIMS, make_assignment_encodings, pack_points

# Words compared in one task: enough to justify waking a thread, and few enough to respond to Ctrl-C.
_MIN_WORK_PER_TASK = 1 << 19
_MAX_WORK_PER_TASK = 1 << 28
_VALUES_PER_TASK = 1 << 17
_MIN_TASK_NS = 50_000
# The fixed cost of a pair in words, and that of packing a point in centers.
_PAIR_OVERHEAD_WORDS = 8
_PACKING_OVERHEAD_CENTERS = 64
# About how many centers a packed point is still compared with once the margins exclude most of them.
_EXPECTED_ACTIVE_CENTERS = 16
# Refining this fraction of the filtered pairs takes a few times as long as a finer filter.
_MAX_REFINE_FRACTION = 0.1
# Excess refinements that are tolerated in addition to one per point.
_EXTRA_REFINE_BUDGET = 1000


class CenterAssigner:
    """Maintains `labels`, the index of each point's nearest center, while the centers move.

    With `incremental`, it stores packed points and distance margins, which exclude most centers in later passes if
    nearby points are adjacent. The first passes read the points unpacked, until packing becomes cheaper.
    """

    def __init__(self, points: Points, centers: Float64Array, executor: Executor, *, incremental: bool = True) -> None:
        self.points = points
        self.executor = executor
        self.incremental = incremental
        self.labels = np.empty(points.n_points, np.int32)
        self.remaining_unpacked_passes = _estimate_break_even_passes(points, len(centers), incremental)
        self.fallback_encodings: list[Encoding] = []
        self.centers: EncodedCenters | None = None
        self.update_centers(centers)

    def update_centers(self, centers: Float64Array) -> None:
        """Recompute `labels` for new center positions."""
        if self.remaining_unpacked_passes >= 1:
            self.remaining_unpacked_passes -= 1
            _assign_unpacked(self.points, centers, self.labels, self.executor)
        elif self.centers is None:
            reference_points = self.points if self.incremental else Points(centers, self.points.metric)
            self.fallback_encodings = make_assignment_encodings(reference_points)
            self._assign_with_next_encoding(centers, keep_panels=self.incremental)
        else:
            chunk_size = ceil_div(_VALUES_PER_TASK, centers.shape[1])
            self.executor.parallel_for(partial(self.centers.update_centers, centers), len(centers), chunk_size)
            self._assign_packed(self.centers, centers)

    def _assign_with_next_encoding(self, centers: Float64Array, *, keep_panels: bool) -> None:
        """Encode the centers with the first of `fallback_encodings`, reset the margins, and compute `labels`."""
        encoding = self.fallback_encodings.pop(0)
        self.centers = EncodedCenters(Points(centers, self.points.metric), encoding)
        self.panels = pack_points(self.points, encoding, self.executor) if keep_panels else None
        # One margin is stored per block and center. With more centers, larger blocks keep the margins' memory below
        # the panels', and the time to read them below the tiles'.
        centers_per_panel = min(8 * encoding.row_words + 32, 16 * encoding.panel_rows + 768)
        self.block_size = encoding.panel_rows * ceil_div(len(centers), centers_per_panel)
        n_blocks = ceil_div(self.points.n_points, self.block_size)
        self.lower_bound_margins = np.zeros((n_blocks, len(centers)), np.float32) if self.incremental else None
        self.chunk_size = self._get_points_per_task(len(centers), encoding)
        self._assign_packed(self.centers, centers)

    def _get_points_per_task(self, n_centers: int, encoding: Encoding) -> int:
        """Return a multiple of `block_size` that gives each thread about 6 tasks."""
        n_passes = n_centers + (0 if self.incremental else _PACKING_OVERHEAD_CENTERS)
        work_per_point = n_passes * (encoding.row_words + _PAIR_OVERHEAD_WORDS)
        n_points = max(self.points.n_points // (6 * self.executor.n_threads), _MIN_WORK_PER_TASK // work_per_point)
        n_points = min(n_points, _MAX_WORK_PER_TASK // work_per_point)
        return (n_points // self.block_size + 1) * self.block_size

    def _assign_packed(self, encoded_centers: EncodedCenters, centers: Float64Array) -> None:
        """Compute `labels` by tiles. If too many pairs need refinement, restart with the next encoding."""
        excess_refinements = 0.0

        def exceeds_refine_budget() -> bool:
            return bool(self.fallback_encodings) and excess_refinements > self.points.n_points + _EXTRA_REFINE_BUDGET

        def assign_chunk(start: int, stop: int) -> None:
            nonlocal excess_refinements
            if exceeds_refine_budget():
                return
            n_filtered, n_refined = encoded_centers.assign(
                self.points, self.panels, self.lower_bound_margins, self.block_size, self.labels, start, stop
            )
            excess_refinements += max(0, n_refined - _MAX_REFINE_FRACTION * n_filtered)

        self.executor.parallel_for(assign_chunk, self.points.n_points, self.chunk_size)
        if exceeds_refine_budget():
            # float32 panels would take too much memory to store.
            self._assign_with_next_encoding(centers, keep_panels=False)


def _assign_unpacked(points: Points, centers: Float64Array, labels: Array, executor: Executor) -> None:
    """Write each point's nearest center to `labels`, reading the points in their own layout."""
    min_chunk_size = int(_MIN_TASK_NS / cost_model.estimate_unpacked_assign_ns(points, len(centers))) + 1
    chunk_size = max(min_chunk_size, min(points.n_points // (4 * executor.n_threads), 100 * min_chunk_size))
    executor.parallel_for(partial(UnpackedAssigner(points, centers).assign, labels), points.n_points, chunk_size)


def _estimate_break_even_passes(points: Points, n_centers: int, incremental: bool) -> float:
    """Return the number of unpacked passes after which packing the points would have been cheaper."""
    n_active_centers = min(n_centers, _EXPECTED_ACTIVE_CENTERS) if incremental else n_centers
    unpacked_ns = cost_model.estimate_unpacked_assign_ns(points, n_centers)
    saving_ns = unpacked_ns - cost_model.estimate_packed_assign_ns(points, n_active_centers)
    return cost_model.estimate_pack_ns(points) / saving_ns if saving_ns > 0 else math.inf


def assign_labels(points: Points, centers: Float64Array, executor: Executor) -> Array:
    """Return the int32 index of each point's nearest center."""
    metric = points.metric
    needs_index = metric.has_embedding or metric.n_dims > MAX_TILE_DIMS
    if not (needs_index or cost_model.is_center_tree_faster(len(centers), metric.n_dims)):
        return CenterAssigner(points, centers, executor, incremental=False).labels
    index = select_index(Points(centers, metric), DEFAULT_LEAF_SIZE, 1, executor)
    labels = np.empty(points.n_points, np.int32)
    for rows in iter_batch_slices(points.n_points, 8 * metric.n_dims):
        _, indices = index.search_knn(points.get_rows(rows), 1, executor.without_progress())
        labels[rows] = indices[:, 0]
    return labels


def compute_min_distances(points: Points, centers: Float64Array, executor: Executor) -> Float64Array:
    """Return each point's exact distance to its nearest center."""
    return compute_assigned_distances(points, centers, assign_labels(points, centers, executor), executor)


def compute_assigned_distances(
    points: Points, centers: Float64Array, labels: Array, executor: Executor
) -> Float64Array:
    """Return the exact distance from each point i to `centers[labels[i]]`."""
    distances = np.empty(points.n_points)
    chunk_size = 4 * ceil_div(_VALUES_PER_TASK, points.metric.n_dims + _PAIR_OVERHEAD_WORDS)
    fill_distances = partial(fill_assigned_distances, points, centers, labels, distances)
    executor.parallel_for(fill_distances, points.n_points, chunk_size)
    return distances
