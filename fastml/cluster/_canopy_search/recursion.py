"""Recursive partitioning of weighted rows, until no cluster has a density valley."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._search import assign_labels, compute_distance_matrix, select_index
from fastml._search.duplicates import find_first_occurrences
from fastml._search.index_factory import DEFAULT_LEAF_SIZE
from fastml.cluster._canopy_base import compute_distances_to_point
from fastml.cluster._canopy_search.partition import MIN_CLUSTER_SIZE, find_partition
from fastml.cluster._canopy_search.valleys import compute_valley_p_value
from fastml.cluster._kmeans.lloyd import find_farthest_indices, get_power_of_two_scale

# The sample sizes for all rows, and for each cluster of them. One partition costs their square in time and memory.
MAX_SAMPLE_SIZE = 2000
_MAX_CLUSTER_SAMPLE_SIZE = 400
# A sample includes up to this many far rows, which are this many times as distant as all the other rows.
_MAX_SAMPLED_FAR_ROWS = 20
_FAR_GAP_RATIO = 1.5
# Two adjacent clusters are parts of one unless the p-value of their valley is below this.
_MERGE_P_VALUE = 0.3
# Up to this many distinct rows, if repeated and not on a grid, are clusters of zero variance.
_MAX_POINT_CLUSTERS = 200
# On a grid, a row's two nearest rows are at the same distance, to this relative tolerance.
_GRID_TOLERANCE = 1e-5


class Cluster(NamedTuple):
    """The sampled rows of a cluster, which are distinct, and the total weight that each represents."""

    row_indices: IndexArray
    weights: Float64Array


class ClusterSearch:
    """Finds the clusters of the dense, finite rows `X` by the steps in docs/kmeans.md.

    Duplicate rows are one weighted row, represented by the first of them. Rows of zero weight are ignored.
    """

    def __init__(self, X: Array, weights: Float64Array, rng: np.random.Generator, executor: Executor) -> None:
        self.points = Points(X, Metric("euclidean", X.shape[1]))
        self.rng = rng
        self.executor = executor
        self.first_occurrences, _ = find_first_occurrences(X, executor)
        self.weights = np.bincount(self.first_occurrences, weights, len(X)).astype(np.float64, copy=False)
        self.copy_counts = np.bincount(self.first_occurrences[weights > 0], minlength=len(X))
        self.is_outlier = np.zeros(len(X), bool)
        # The radius of the first partition. It is infinite if the rows have none.
        self.radius = np.inf

    def find_clusters(self, sample_size: int = MAX_SAMPLE_SIZE) -> list[Cluster]:
        """Return the clusters by decreasing weight, from samples of at most `sample_size` rows."""
        row_indices = np.flatnonzero(self.weights)
        clusters, pending = self._split_rows(row_indices, min(sample_size, MAX_SAMPLE_SIZE), is_root=True)
        if not pending and self._has_point_clusters(row_indices):
            self.is_outlier[:] = False
            clusters = [Cluster(index, self.weights[index]) for index in row_indices[:, None]]
        while pending:
            new_clusters, parts = self._split_rows(pending.pop(), min(sample_size, _MAX_CLUSTER_SAMPLE_SIZE))
            clusters += new_clusters
            pending += parts
        return sorted(self._merge_clusters(clusters), key=lambda cluster: -cluster.weights.sum())

    def compute_means(self, clusters: list[Cluster]) -> Float64Array:
        """Return the weighted mean of each of `clusters`."""
        means = []
        for row_indices, weights in clusters:
            rows = self._get_rows(row_indices)
            means.append(rows[0] + np.einsum("i,ij->j", weights / weights.sum(), rows - rows[0]))
        return np.array(means)

    def _get_rows(self, row_indices: IndexArray) -> Float64Array:
        return self.points.get_rows(row_indices).astype(np.float64, order="C")

    def _split_rows(
        self, row_indices: IndexArray, sample_size: int, *, is_root: bool = False
    ) -> tuple[list[Cluster], list[IndexArray]]:
        """Return the final clusters among `row_indices`, and the parts that remain to be split."""
        sample_indices, weights = self._sample_rows(row_indices, sample_size)
        rows = self._get_rows(sample_indices)
        partition, is_outlier = find_partition(rows, _normalize_weights(weights), self.executor, is_root=is_root)
        parts = []
        if partition is not None:
            labels = assign_labels(self.points.select(row_indices), partition.centers, self.executor)
            parts = [part for part in group_by_label(row_indices, labels) if len(part)]
            if is_root:
                self.radius = partition.radius
        if len(parts) > 1 and len(sample_indices) < len(row_indices):
            # An outlier of the sample may belong to a cluster of the other rows, so its part decides.
            return [], parts

        if len(parts) > 1:
            is_outlier |= np.bincount(labels)[labels] == 1
        # An isolated row with the weight of a cluster is a cluster.
        is_heavy = is_outlier & (weights >= MIN_CLUSTER_SIZE * np.median(weights))
        clusters = [Cluster(index, self.weights[index]) for index in sample_indices[is_heavy, None]]
        self.is_outlier[sample_indices[is_outlier & ~is_heavy]] = True
        if len(parts) > 1:
            parts = [np.setdiff1d(part, sample_indices[is_outlier], assume_unique=True) for part in parts]
            self.executor.update_progress(int(self.copy_counts[sample_indices[is_outlier]].sum()))
            return clusters, [part for part in parts if len(part)]
        self.executor.update_progress(int(self.copy_counts[row_indices].sum()))
        return [Cluster(sample_indices[~is_outlier], weights[~is_outlier]), *clusters], []

    def _sample_rows(self, row_indices: IndexArray, sample_size: int) -> tuple[IndexArray, Float64Array]:
        """Return a priority sample of `row_indices`, which favors heavy rows, and the weights that it represents.

        It also favors far rows, so that it does not omit a small, distant cluster.
        """
        weights = self.weights[row_indices]
        if len(row_indices) <= sample_size:
            return row_indices, weights
        inverse_priorities = self.rng.random(len(weights)) / np.maximum(weights / weights.max(), np.finfo(float).tiny)
        far_indices = self._find_far_rows(row_indices, int(inverse_priorities.argmin()), sample_size)
        inverse_priorities[far_indices] = -1
        order = np.argpartition(inverse_priorities, sample_size)
        selected = np.sort(order[:sample_size])
        min_weight = weights.max() / inverse_priorities[order[sample_size]]
        return row_indices[selected], np.maximum(weights[selected], min_weight)

    def _find_far_rows(self, row_indices: IndexArray, reference_index: int, sample_size: int) -> IndexArray:
        """Return indices into `row_indices` of a few rows beyond a gap in the distances to a typical row."""
        distances = compute_distances_to_point(self.points.select(row_indices), reference_index, self.executor)
        max_sampled = min(_MAX_SAMPLED_FAR_ROWS, sample_size // 2)
        farthest = find_farthest_indices(distances, 1 + max_sampled * len(row_indices) // sample_size)
        gaps = np.flatnonzero(distances[farthest[:-1]] / _FAR_GAP_RATIO > distances[farthest[1:]])
        n_far_rows = int(gaps.max(initial=-1)) + 1
        return self.rng.choice(farthest[:n_far_rows], min(n_far_rows, max_sampled), replace=False)

    def _has_point_clusters(self, row_indices: IndexArray) -> bool:
        """Return whether the distinct `row_indices` are a few repeated rows, rather than a rounded distribution."""
        if len(row_indices) > _MAX_POINT_CLUSTERS or np.median(self.copy_counts[row_indices]) < MIN_CLUSTER_SIZE:
            return False
        if len(row_indices) <= MIN_CLUSTER_SIZE:
            return True
        points = self.points.select(row_indices)
        distances = np.sort(compute_distance_matrix(points, points, np.float64, self.executor), axis=1)
        is_on_grid = distances[:, 2] <= distances[:, 1] * (1 + _GRID_TOLERANCE)
        return bool(is_on_grid.mean() < 0.5)

    def _merge_clusters(self, clusters: list[Cluster]) -> list[Cluster]:
        """Merge each of `clusters` with the nearest one if no valley separates them, as when a partition cut one."""
        n_clusters = len(clusters)
        if n_clusters <= 2:
            return clusters
        means = self.compute_means(clusters)
        index = select_index(Points(means, self.points.metric), DEFAULT_LEAF_SIZE, 2, self.executor)
        _, neighbors = index.search_knn(means, 2, self.executor.without_progress())
        pairs = np.unique(np.sort(neighbors, axis=1), axis=0)
        edges = pairs[[self._are_unimodal(clusters[first], clusters[second]) for first, second in pairs]]
        graph = coo_array((np.ones(len(edges)), edges.T), (n_clusters, n_clusters))
        _, labels = connected_components(graph, directed=False)
        groups = group_by_label(np.arange(n_clusters), labels)
        return [_concatenate_clusters([clusters[member] for member in group]) for group in groups]

    def _are_unimodal(self, first: Cluster, second: Cluster) -> bool:
        """Return whether two clusters have several rows each, and no valley between them."""
        if min(len(first.weights), len(second.weights)) < 2:
            return False
        row_indices, weights = _concatenate_clusters([first, second])
        rows = self._get_rows(row_indices)
        rows -= rows[0]
        rows *= get_power_of_two_scale(np.abs(rows))
        in_first = np.arange(len(rows)) < len(first.weights)
        return compute_valley_p_value(rows, _normalize_weights(weights), in_first, ~in_first) > _MERGE_P_VALUE


def group_by_label(row_indices: IndexArray, labels: Array) -> list[IndexArray]:
    """Return the `row_indices` that have each label in `range(labels.max() + 1)`, in their original order."""
    return np.split(row_indices[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])


def _concatenate_clusters(clusters: list[Cluster]) -> Cluster:
    return Cluster(*map(np.concatenate, zip(*clusters, strict=True)))


def _normalize_weights(weights: Float64Array) -> Float64Array:
    """Scale `weights` to at most 1, clipped so that under `MIN_CLUSTER_SIZE` rows cannot dominate the others."""
    max_weight = np.sort(weights)[-min(MIN_CLUSTER_SIZE, len(weights))]
    # The lower bound keeps a weight significant in the kernel's float32 sums.
    return np.maximum(np.minimum(weights, max_weight) / max_weight, np.finfo(np.float32).eps)
