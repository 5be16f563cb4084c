"""Tests of whether the cuts of a spanning tree separate clusters, or only divide a unimodal sample."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml.cluster._spanning.cutting import AUTO_MIN_CLUSTER_SIZE, CutSequence

# A lower bound on the spread of log edge lengths, which is 0 for rows on a lattice.
MIN_LOG_LENGTH_SPREAD = 0.05
# A cut is a gap if its log length exceeds the adjacent clusters' mean by intercept + slope * s standard deviations s.
# The threshold grows with s, which is largest for one-dimensional data, where a cut can select any edge.
_GAP_THRESHOLD_INTERCEPT = 1.1
_GAP_THRESHOLD_SLOPE = 1.2
# An edge that is this many times longer than every cut connects outliers, which both tests ignore.
_OUTLIER_LENGTH_RATIO = 4

# Valley depths are in standard errors. Unimodal samples seldom exceed the first with their deepest valley, or the
# second with their mean valley between adjacent clusters.
_MIN_DEEPEST_VALLEY_DEPTH = 4.3
_MIN_MEAN_VALLEY_DEPTH = 3.5
# Two clusters are concentric if the difference of the squared distances to them varies less than this fraction of
# the sum.
_MAX_CONCENTRIC_SPREAD_RATIO = 0.25
# These bound the time of the valley tests.
_MAX_TESTED_CUTS = 4
_MAX_PROJECTED_ROWS = 2000
_MAX_CENTROID_ROWS = 500
# The density is estimated in windows that hold these fractions of the rows, and at least this many rows.
_WINDOW_FRACTIONS = (1 / 6, 1 / 12, 1 / 24)
_MIN_WINDOW_ROWS = 4


class Partition:
    """The `n_clusters` clusters that the first `cuts` give. The tree of `cuts` is that of `X` under `metric`.

    The tests count each distinct row once, whatever its weight.
    """

    def __init__(self, cuts: CutSequence, n_clusters: int, X: Array, metric: str) -> None:
        self._X = X
        self._metric = metric
        self._tree = cuts.tree
        self._rooted_tree = cuts.rooted_tree
        self._cut_edges = cuts.edges[: n_clusters - 1]
        self._labels = cuts.rooted_tree.label_components(self._cut_edges)
        # The two clusters that each cut edge connects.
        self._adjacent_clusters = self._labels[cuts.tree.edges[self._cut_edges]]
        lengths = cuts.tree.lengths
        self._outlier_edges = np.flatnonzero(lengths / _OUTLIER_LENGTH_RATIO > lengths[self._cut_edges].max())

    def is_multimodal(self) -> bool:
        """Return whether the median cut is a gap, or the density of all rows has a valley across one of the cuts."""
        if self._has_gaps():
            return True
        rows = self._sample_rows(self._inlier_rows, _MAX_PROJECTED_ROWS)
        return len(rows) > 0 and any(
            self._compute_overall_valley_depth(rows, clusters) > _MIN_DEEPEST_VALLEY_DEPTH
            for clusters in self._adjacent_clusters[:_MAX_TESTED_CUTS]
        )

    def has_valleys(self, first_cut: int) -> bool:
        """Return whether, on average, the cuts from index `first_cut` on have a valley between their clusters."""
        tested_pairs = self._adjacent_clusters[first_cut : first_cut + _MAX_TESTED_CUTS]
        depths = [self._compute_pair_valley_depth(clusters) for clusters in tested_pairs]
        return bool(np.mean(depths) > _MIN_MEAN_VALLEY_DEPTH)

    def _has_gaps(self) -> bool:
        """Return whether the median cut is much longer than the edges of the sparser of its two clusters."""
        lengths = self._tree.lengths
        is_internal = lengths > 0
        is_internal[self._cut_edges] = False
        is_internal[self._outlier_edges] = False
        if not is_internal.any():
            return False
        log_lengths = np.log(lengths[is_internal])
        edge_labels = self._labels.take(self._tree.edges[:, 0])[is_internal].astype(np.intp)
        n_clusters = len(self._cut_edges) + 1
        edge_counts = np.bincount(edge_labels, minlength=n_clusters)
        # A cluster of one distinct row has no edges, and an infinite density.
        means = np.full(n_clusters, -np.inf)
        np.divide(np.bincount(edge_labels, log_lengths, n_clusters), edge_counts, out=means, where=edge_counts > 0)
        # A few edges can have similar lengths by chance.
        min_spread = max(MIN_LOG_LENGTH_SPREAD, 1 / len(log_lengths))
        spread = max(float(np.std(log_lengths - means.take(edge_labels))), min_spread)
        log_ratios = np.log(lengths[self._cut_edges]) - means[self._adjacent_clusters].max(axis=1)
        return bool(np.median(log_ratios) > spread * (_GAP_THRESHOLD_INTERCEPT + _GAP_THRESHOLD_SLOPE * spread))

    @cached_property
    def _inlier_rows(self) -> IndexArray:
        """The rows other than outliers, duplicates and those of weight 0."""
        is_inlier = np.ones(len(self._labels), bool)
        # A duplicate, or a row of weight 0, is the second endpoint of an edge of length 0.
        is_inlier[self._tree.edges[self._tree.lengths == 0, 1]] = False
        if len(self._outlier_edges):
            components = self._rooted_tree.label_components(self._outlier_edges)
            is_inlier &= np.bincount(components, is_inlier)[components] >= AUTO_MIN_CLUSTER_SIZE
        return np.flatnonzero(is_inlier)

    @cached_property
    def _inlier_labels(self) -> Array:
        return self._labels[self._inlier_rows]

    def _get_rows(self, clusters: Iterable[int]) -> IndexArray:
        """Return the inlier rows of `clusters`."""
        return np.concatenate([self._inlier_rows[self._inlier_labels == cluster] for cluster in clusters])

    def _sample_rows(self, rows: IndexArray, max_rows: int) -> IndexArray:
        """Return the `max_rows` of `rows` with the lowest hashes, a sample that is independent of the row order."""
        if len(rows) <= max_rows:
            return rows
        return rows[np.argpartition(self._tree.hashes[rows], max_rows)[:max_rows]]

    def _compute_pair_valley_depth(self, clusters: Array) -> float:
        """Return the depth of the density valley between the medians of two `clusters`, from their own rows."""
        rows = self._sample_rows(self._get_rows(clusters), _MAX_PROJECTED_ROWS)
        is_first = self._labels[rows] == clusters[0]
        if is_first.all() or not is_first.any():
            return 0.0
        first_distances, second_distances = (self._compute_mean_squared_distances(rows, label) for label in clusters)
        projections = first_distances - second_distances
        # Beyond the medians, the projection of a curved cluster has peaks that its density lacks.
        lower = np.median(projections[is_first])
        upper = np.median(projections[~is_first])
        return _compute_max_valley_depth(projections[(lower <= projections) & (projections <= upper)])

    def _compute_overall_valley_depth(self, rows: IndexArray, clusters: Array) -> float:
        """Return the depth of the deepest density valley of `rows`, projected on the line through two `clusters`.

        The projection is the difference of the mean squared distances to the clusters, so it needs no coordinates.
        For concentric clusters, the distances from their center are tested too.
        """
        first_distances, second_distances = (self._compute_mean_squared_distances(rows, label) for label in clusters)
        projections = first_distances - second_distances
        depth = _compute_max_valley_depth(projections)

        # Up to a constant, this is twice the squared distance to the midpoint of the centroids.
        squared_radii = first_distances + second_distances
        if projections.std() < _MAX_CONCENTRIC_SPREAD_RATIO * squared_radii.std():
            depth = max(depth, _compute_max_valley_depth(squared_radii))
        return depth

    def _compute_mean_squared_distances(self, rows: IndexArray, cluster: int) -> Float64Array:
        """Return the mean squared distance from each of `rows` to the other rows of `cluster`, in a fixed unit."""
        targets = self._sample_rows(self._get_rows([cluster]), _MAX_CENTROID_ROWS)
        if not len(targets):
            return np.zeros(len(rows))
        # In this unit, the squared distances between inliers neither overflow nor underflow.
        unit = self._tree.lengths[self._cut_edges].max()
        if self._metric == "precomputed":
            sums = np.square(self._X[np.ix_(rows, targets)] / unit).sum(axis=1)
        else:
            target_points = self._get_points(targets)
            centroid = target_points[0] + (target_points - target_points[0]).mean(axis=0)
            row_deviations = (self._get_points(rows) - centroid) / unit
            target_deviations = (target_points - centroid) / unit
            sums = len(targets) * np.square(row_deviations).sum(axis=1) + np.square(target_deviations).sum()
        # In many dimensions, counting a row's distance to itself would create a valley between any two sets.
        is_target = np.zeros(len(self._labels), bool)
        is_target[targets] = True
        return sums / np.maximum(len(targets) - is_target[rows], 1)

    def _get_points(self, rows: IndexArray) -> Float64Array:
        """Return the coordinates of `rows`, normalized if the metric is "cosine"."""
        points = self._X[rows].astype(np.float64)
        if self._metric == "cosine":
            norms = np.hypot.reduce(points, axis=1, keepdims=True, initial=0.0)
            np.divide(points, norms, out=points, where=norms > 0)
        return points


def _compute_max_valley_depth(values: Float64Array) -> float:
    """Return the largest drop in the log density of `values` below the peaks on both sides, in standard errors."""
    values = np.sort(values)
    max_depth = 0.0
    for fraction in _WINDOW_FRACTIONS:
        n_window_rows = int(fraction * len(values))
        if n_window_rows < _MIN_WINDOW_ROWS:
            break
        widths = values[n_window_rows:] - values[:-n_window_rows]
        log_widths = np.log(np.maximum(widths, np.finfo(float).tiny))
        left_peaks = np.minimum.accumulate(log_widths)
        right_peaks = np.minimum.accumulate(log_widths[::-1])[::-1]
        # The log width of a window has a variance of about 1 / n_window_rows, and a difference of two has twice that.
        standard_error = np.sqrt(2 / n_window_rows)
        max_depth = max(max_depth, (log_widths - np.maximum(left_peaks, right_peaks)).max() / standard_error)
    return max_depth
