"""Density Canopy for radius="mean": greedy selection of dense, compact and well-separated neighborhoods."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.neighborhoods import (
    count_neighbors,
    find_separations,
    mark_neighborhoods,
    sum_neighborhood_distances,
)
from fastml._search import (
    compute_distance_matrix,
    for_each_distance_block,
)
from fastml.cluster._canopy_base import compute_distances_to_point, compute_mean_distance

# Twice the relative error of distances from float64 tiles. Values that differ by less are ties.
TIE_TOLERANCE = 2e-9
# The radius is estimated from at most this many points, and multiplied so that it is usually an upper bound.
_RADIUS_SAMPLE_SIZE = 512
_RADIUS_ESTIMATE_FACTOR = 1.03
# Bounds the memory of a temporary distance matrix.
_DISTANCES_PER_BATCH = 1 << 22
_BITS_PER_WORD = 64
# The minimum mean distance within a neighborhood, relative to the radius. It keeps the density of duplicates finite.
_MIN_RELATIVE_MEAN_DISTANCE = 1e-12


class CanopySelector:
    """Selects the canopies of `points` by the steps for radius="mean" in docs/kmeans.md."""

    def __init__(self, points: Points, executor: Executor) -> None:
        self.points = points
        self.executor = executor
        stride = ceil_div(points.n_points, _RADIUS_SAMPLE_SIZE)
        sample = points.select(np.arange(0, points.n_points, stride))
        estimated_radius = _RADIUS_ESTIMATE_FACTOR * compute_mean_distance(sample, executor)

        # One pass computes the mean distance, and bounds each neighborhood's size by that for the estimated radius.
        self.size_upper_bounds = np.zeros(points.n_points)
        add_to_bounds = partial(count_neighbors, estimated_radius, self.size_upper_bounds)
        self.mean_distance = compute_mean_distance(points, executor, add_to_bounds)
        # The radius is positive, so that duplicate rows are neighbors even if the mean distance is 0.
        self.radius = max(self.mean_distance * (1 - TIE_TOLERANCE), math.ulp(0))
        if estimated_radius < self.radius:
            self.size_upper_bounds[:] = points.n_points

    def select_canopies(self) -> list[IndexArray]:
        """Return the point indices of each canopy, in order of selection. Outliers are in no canopy."""
        first_center = self._find_densest_point()
        distances = compute_distances_to_point(self.points, first_center, self.executor)
        is_member = distances < self.radius
        first_canopy = np.flatnonzero(is_member)
        remaining = np.flatnonzero(~is_member)
        self.executor.update_progress(len(first_canopy))
        if not len(remaining):
            return [first_canopy]
        if len(first_canopy) == 1:  # Every point is an outlier.
            self.executor.update_progress(len(remaining))
            return []
        later_canopies = self._select_later_canopies(self.points.select(remaining), np.log(distances[remaining]))
        return [first_canopy, *(remaining[canopy] for canopy in later_canopies)]

    def _find_densest_point(self) -> int:
        """Return the first point with the largest neighborhood, counting only those that the bounds do not exclude."""
        size_threshold = self._count_neighbors(self.size_upper_bounds.argmax(keepdims=True))[0]
        candidates = np.flatnonzero(self.size_upper_bounds >= size_threshold)
        return int(candidates[self._count_neighbors(candidates).argmax()])

    def _count_neighbors(self, point_indices: IndexArray) -> Array:
        """Return the exact neighborhood size of each of `point_indices`."""
        points = self.points
        # For more than half of the points, one pass over the upper triangle computes fewer distances.
        if 2 * len(point_indices) > points.n_points:
            sizes = np.zeros(points.n_points)
            for_each_distance_block(points, partial(count_neighbors, self.radius, sizes), np.float64, self.executor)
            return sizes[point_indices]
        n_batches = ceil_div(len(point_indices) * points.n_points, _DISTANCES_PER_BATCH)
        blocks = (
            compute_distance_matrix(points.select(batch), points, np.float64, self.executor)
            for batch in np.array_split(point_indices, n_batches)
            if len(batch)
        )
        return np.concatenate([np.count_nonzero(block < self.radius, axis=1) for block in blocks])

    def _select_later_canopies(self, points: Points, log_distance_sums: Float64Array) -> list[IndexArray]:
        """Return the canopies after the first, as indices into `points`, the points outside the first canopy.

        `log_distance_sums` is each point's sum of log distances to the centers so far, and is updated in place.
        """
        canopies: list[IndexArray] = []
        is_remaining = np.ones(points.n_points, bool)
        neighborhoods, sizes, log_densities = self._compute_densities(points)
        while len(candidates := np.flatnonzero(is_remaining & (sizes > 1))):
            if canopies:
                n_centers = len(canopies) + 1
                log_separations = log_distance_sums[candidates] / n_centers
            else:
                log_separations = self._compute_log_separations(points, sizes)[candidates]
            scores = log_densities[candidates] + log_separations
            center = int(candidates[np.argmax(scores >= scores.max() - TIE_TOLERANCE)])

            canopy = np.flatnonzero(_compute_union_mask(neighborhoods, [center]) & is_remaining)
            canopies.append(canopy)
            is_remaining[canopy] = False
            self.executor.update_progress(len(canopy))
            distances = compute_distances_to_point(points, center, self.executor)
            log_distance_sums[is_remaining] += np.log(distances[is_remaining])

            # Only the neighborhoods that lost a member change, and recomputing them requires only their members.
            is_changed = _compute_union_mask(neighborhoods, canopy) & is_remaining
            if is_changed.any():
                members = np.flatnonzero(_compute_union_mask(neighborhoods, is_changed) & is_remaining)
                _, member_sizes, member_log_densities = self._compute_densities(points.select(members))
                sizes[is_changed] = member_sizes[is_changed[members]]
                log_densities[is_changed] = member_log_densities[is_changed[members]]
        self.executor.update_progress(int(is_remaining.sum()))
        return canopies

    def _compute_densities(self, points: Points) -> tuple[Array, IndexArray, Float64Array]:
        """Return, for each of `points`, its neighborhood as a bitset, the size rho of that, and log(rho / a).

        Here a is the mean distance between two members of the neighborhood, relative to the radius.
        """
        n_points = points.n_points
        neighborhoods = np.zeros((n_points, ceil_div(n_points, _BITS_PER_WORD)), np.uint64)
        sizes = np.zeros(n_points)
        # Each row of blocks has its own sums, because blocks with the same row_start never run concurrently.
        partial_sums = defaultdict[int, Float64Array](lambda: np.zeros(n_points))

        def add_neighbors(block: Float64Array, row_start: int, column_start: int) -> None:
            mark_neighborhoods(self.radius, neighborhoods, block, row_start, column_start)
            count_neighbors(self.radius, sizes, block, row_start, column_start)

        def add_distances(block: Float64Array, row_start: int, column_start: int) -> None:
            sum_neighborhood_distances(neighborhoods, partial_sums[row_start], block, row_start, column_start)

        for_each_distance_block(points, add_neighbors, np.float64, self.executor)
        for_each_distance_block(points, add_distances, np.float64, self.executor)
        distance_sums = np.sum([partial_sums[row_start] for row_start in sorted(partial_sums)], axis=0)
        pair_counts = sizes * (sizes - 1) / 2
        mean_distances = distance_sums / np.maximum(pair_counts, 1)
        log_densities = np.log(sizes / np.maximum(mean_distances / self.radius, _MIN_RELATIVE_MEAN_DISTANCE))
        return neighborhoods, sizes.astype(np.int64), log_densities

    def _compute_log_separations(self, points: Points, sizes: IndexArray) -> Float64Array:
        """Return each point's log distance to the nearest point of greater `sizes`, or else to the farthest point."""
        distances_to_denser = np.full(points.n_points, np.inf)
        max_distances = np.zeros(points.n_points)
        update_separations = partial(find_separations, sizes, distances_to_denser, max_distances)
        for_each_distance_block(points, update_separations, np.float64, self.executor)
        separations = np.where(sizes == sizes.max(), max_distances, distances_to_denser)
        return np.log(np.maximum(separations, math.ulp(0)))


def _compute_union_mask(neighborhoods: Array, selection: Any) -> Array:
    """Return a boolean mask of the points in any bitset of `neighborhoods[selection]`."""
    union = np.bitwise_or.reduce(neighborhoods[selection], axis=0)
    return np.unpackbits(union.view(np.uint8), count=len(neighborhoods), bitorder="little").view(bool)
