"""k-means for dense rows, on the filter-and-refine distance engine."""

from copy import copy
from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.cluster_sums import ClusterSums
from fastml._kernels.kmeans.kmeans_plusplus import BLOCK_POINTS, CandidateEvaluator
from fastml._search import (
    CenterAssigner,
    assign_labels,
    compute_assigned_distances,
    compute_distance_matrix,
    compute_min_distances,
)
from fastml._search.duplicates import deduplicate_points, get_inverse_indices, has_many_duplicates
from fastml._search.packing import make_assignment_encodings, pack_points
from fastml.cluster._kmeans.dataset import CandidateSelector, KMeansDataset, LocalLloydState
from fastml.cluster._kmeans.lloyd import Relocations

# With fewer clusters, the bounds skip too few centers to offset the cost of sorting the points.
_MIN_CLUSTERS_FOR_SORT = 40
# Bounds on the values that one task reads: enough to amortize waking a thread, and few enough for a prompt Ctrl-C.
_MIN_VALUES_PER_TASK = 1 << 16
_MAX_VALUES_PER_TASK = 1 << 26
# The fixed cost of processing a point, as an equivalent number of values.
_OVERHEAD_VALUES_PER_POINT = 16
# Several tasks per thread balance the load.
_TASKS_PER_THREAD = 4
# After relocations, a smaller remaining fraction of a point's weight is rounding error, and is set to 0.
_MIN_REMAINING_WEIGHT_FRACTION = 1e-12
# The relative margin for rounding error in the summed bounds on a candidate's gain.
_GAIN_TOLERANCE = 1e-9
# The ordering of centers by locality uses one pivot for this many centers, and stops recursing at this group size.
_CENTERS_PER_PIVOT = 4
_MAX_UNORDERED_CENTERS = 8


class DenseDataset(KMeansDataset):
    """The dense rows of `X`. With `deduplicate`, duplicate rows become one weighted point if there are many."""

    def __init__(self, X: Array, weights: Float64Array, executor: Executor, *, deduplicate: bool) -> None:
        self.weights = weights
        self.row_weights = weights
        self.executor = executor
        metric = Metric("euclidean", X.shape[1])
        if deduplicate and has_many_duplicates(X):
            self.points = deduplicate_points(X, metric, executor)
        else:
            self.points = Points(X, metric)
        self.inverse_indices = get_inverse_indices(self.points)
        if self.inverse_indices is not None:
            self.weights = np.bincount(self.inverse_indices, weights).astype(np.float64, copy=False)

    def reorder_points(self, order: IndexArray) -> DenseDataset:
        """Return a dataset of the same rows whose point `i` is point `order[i]` of this one."""
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        dataset = copy(self)
        dataset.points = self.points.select(order)
        dataset.weights = self.weights[order]
        dataset.inverse_indices = self.expand_to_rows(inverse_order)
        return dataset

    def get_coordinates(self, point_indices: IndexArray) -> Float64Array:
        return self.points.get_rows(point_indices).astype(np.float64, order="C")

    def assign_labels(self, centers: Float64Array) -> Array:
        return assign_labels(self.points, centers, self.executor)

    def compute_min_distances(self, centers: Float64Array) -> Float64Array:
        return compute_min_distances(self.points, centers, self.executor)

    def compute_assigned_distances(self, centers: Float64Array, labels: Array) -> Float64Array:
        return compute_assigned_distances(self.points, centers, labels, self.executor)

    def compute_distance_matrix(self, centers: Array) -> Array:
        center_points = Points(centers, self.points.metric)
        return compute_distance_matrix(self.points, center_points, centers.dtype.type, self.executor)

    def make_lloyd_state(self, centers: Float64Array) -> DenseLloydState:
        return DenseLloydState(self, centers)

    def make_candidate_selector(self, closest_distances: Float64Array, n_candidates: int) -> CandidateSelector:
        return _DenseCandidateSelector(self, closest_distances, n_candidates)


class DenseLloydState(LocalLloydState):
    """A Lloyd state whose cluster sums are updated incrementally, only for the points whose labels changed."""

    dataset: DenseDataset

    def __init__(self, dataset: DenseDataset, centers: Float64Array) -> None:
        self.dataset = dataset
        self.centers = centers.copy()
        self.assigner: CenterAssigner | None = None
        if len(centers) < _MIN_CLUSTERS_FOR_SORT:
            self.update_labels()
        else:
            # Sorting by the initial labels makes nearby points adjacent, so that later passes can skip centers.
            labels = dataset.assign_labels(centers)
            center_ranks = _rank_centers_by_locality(centers, dataset)
            order = np.argsort(center_ranks[labels], kind="stable")
            self.dataset = dataset.reorder_points(order)
            self.labels = labels[order]
        self._reset_sums(self.dataset.weights)

    def find_empty_clusters(self) -> IndexArray:
        self._update_sums()
        return np.flatnonzero(np.asarray(self.sums.sizes) == 0)

    def update_centers(self, relocations: Relocations) -> Float64Array:
        return move_centers_to_means(self.centers, self.compute_cluster_sums(relocations), self.dataset.executor)

    def update_labels(self) -> None:
        if self.assigner is None:
            self.assigner = CenterAssigner(self.dataset.points, self.centers, self.dataset.executor)
        else:
            self.assigner.update_centers(self.centers)
        self.labels = self.assigner.labels
        self.sums_are_current = False

    def compute_cluster_sums(self, relocations: Relocations) -> ClusterSums:
        """Return the weighted sum of each cluster, with the rows of `relocations` counted in their target clusters."""
        if relocations:
            return self._compute_relocated_sums(relocations)
        self._update_sums()
        if not self.sums.is_accurate():
            self._reset_sums(self.dataset.weights)
            self._update_sums()
        return self.sums

    def _compute_relocated_sums(self, relocations: Relocations) -> ClusterSums:
        """Return new sums that include `relocations`, and reset the incremental sums, which must not include them."""
        dataset = self.dataset
        row_indices = np.array(list(relocations))
        point_indices = dataset.get_point_indices(row_indices)
        relocated_weights = dataset.row_weights[row_indices]

        # A point that represents duplicate rows keeps the weight of those that are not relocated.
        remaining_weights = dataset.weights.copy()
        np.subtract.at(remaining_weights, point_indices, relocated_weights)
        has_weight = remaining_weights > _MIN_REMAINING_WEIGHT_FRACTION * dataset.weights
        self._reset_sums(remaining_weights * has_weight)

        sums = self.sums
        for point_index, weight, cluster in zip(point_indices, relocated_weights, relocations.values(), strict=True):
            sums.add_relocated_point(point_index, weight, cluster)
        self._update_sums()
        self._reset_sums(dataset.weights)
        return sums

    def _reset_sums(self, weights: Float64Array) -> None:
        """Replace `sums` with empty sums for points of the given `weights`."""
        self.sums = ClusterSums(self.dataset.points, weights, len(self.centers))
        # The cluster whose sum includes each point, or -1.
        self.summed_labels = np.full_like(self.labels, -1)
        self.sums_are_current = False

    def _update_sums(self) -> None:
        """Move each point whose label has changed to the sum of its new cluster."""
        if self.sums_are_current:
            return
        executor = self.dataset.executor
        changed_points = np.flatnonzero(self.labels != self.summed_labels)
        n_clusters, n_features = self.centers.shape
        values_per_point = n_features + _OVERHEAD_VALUES_PER_POINT
        batch_size = _MAX_VALUES_PER_TASK // values_per_point
        for start in range(0, len(changed_points), batch_size):
            batch = changed_points[start : start + batch_size]
            n_tasks = 1 if len(batch) * values_per_point < _MIN_VALUES_PER_TASK else executor.n_threads
            task = partial(self.sums.move_points, batch, self.summed_labels, self.labels)
            executor.parallel_for(task, n_clusters, ceil_div(n_clusters, n_tasks))
        self.summed_labels[changed_points] = self.labels[changed_points]
        self.sums_are_current = True


def move_centers_to_means(centers: Float64Array, sums: ClusterSums, executor: Executor) -> Float64Array:
    """Overwrite `centers` with the cluster means from `sums`, and return the distance that each center moved."""
    n_clusters, n_features = centers.shape
    shifts = np.zeros(n_clusters)
    task = partial(sums.move_centers, centers, shifts)
    executor.parallel_for(task, n_clusters, ceil_div(_MIN_VALUES_PER_TASK, n_features))
    return shifts


def _rank_centers_by_locality(centers: Float64Array, dataset: DenseDataset) -> Array:
    """Return the rank of each of `centers` in an order that keeps nearby centers adjacent.

    The centers are grouped by their nearest pivot, and the pivots, a subset of the centers, are ranked recursively.
    """
    n_centers = len(centers)
    ranks = np.arange(n_centers)
    if n_centers > _MAX_UNORDERED_CENTERS:
        pivots = centers[::_CENTERS_PER_PIVOT].copy()
        nearest_pivots = assign_labels(Points(centers, dataset.points.metric), pivots, dataset.executor)
        pivot_ranks = _rank_centers_by_locality(pivots, dataset)
        order = np.argsort(pivot_ranks[nearest_pivots], kind="stable")
        ranks[order] = np.arange(n_centers)
    return ranks.astype(np.min_scalar_type(n_centers))


class _DenseCandidateSelector:
    """A `CandidateSelector` that bounds each candidate's gain, and refines only those that can be the best.

    A gain is the reduction of the total potential if the candidate becomes a center.
    """

    def __init__(self, dataset: DenseDataset, closest_distances: Float64Array, n_candidates: int) -> None:
        self.dataset = dataset
        self.closest_distances = closest_distances
        self.n_candidates = n_candidates
        # The encodings that have not been used yet, coarsest first.
        self.remaining_encodings = make_assignment_encodings(dataset.points)
        self._pack_with_next_encoding()

    def __call__(self, candidates: IndexArray, scale: float) -> int:
        points = self.dataset.points
        self.evaluator.set_candidates(Points(self.dataset.get_coordinates(candidates), points.metric), scale)
        chunk_size = self._get_chunk_size(4 * _MIN_VALUES_PER_TASK)
        self.dataset.executor.parallel_for(self.evaluator.estimate_gains, points.n_points, chunk_size)
        lower_bounds, upper_bounds = self.evaluator.gains.sum(axis=0).T
        shortlist = np.flatnonzero(upper_bounds >= lower_bounds.max() * (1 - _GAIN_TOLERANCE))

        n_false_positives = 0
        if len(shortlist) > 1:
            n_false_positives += self._refine_candidates(shortlist, commit=False)
            exact_gains = self.evaluator.gains[:, shortlist, 0].sum(axis=0)
            shortlist = shortlist[[exact_gains.argmax()]]
        n_false_positives += self._refine_candidates(shortlist, commit=True)
        if n_false_positives > points.n_points and self.remaining_encodings:
            self._pack_with_next_encoding()
        return int(shortlist[0])

    def _get_chunk_size(self, min_values_per_task: int) -> int:
        """Return the number of points per task, which is a multiple of `BLOCK_POINTS`."""
        points = self.dataset.points
        values_per_point = points.metric.n_dims + _OVERHEAD_VALUES_PER_POINT
        balanced_size = points.n_points // (_TASKS_PER_THREAD * self.dataset.executor.n_threads)
        min_size = min_values_per_task // values_per_point
        max_size = _MAX_VALUES_PER_TASK // values_per_point
        chunk_size = min(max(balanced_size, min_size), max_size)
        return (chunk_size // BLOCK_POINTS + 1) * BLOCK_POINTS

    def _pack_with_next_encoding(self) -> None:
        """Pack the points with the first of `remaining_encodings`, and create `evaluator` for them."""
        dataset = self.dataset
        encoding = self.remaining_encodings.pop(0)
        packed = pack_points(dataset.points, encoding, dataset.executor)
        self.evaluator = CandidateEvaluator(
            dataset.points, encoding, packed, dataset.weights, self.closest_distances, self.n_candidates
        )

    def _refine_candidates(self, shortlist: IndexArray, *, commit: bool) -> int:
        """Compute the exact gains of the candidates in `shortlist` or, with `commit`, make its only one a center.

        Return the number of false positives: exact distances that were not below `closest_distances`.
        """
        false_positive_counts = []

        def refine_chunk(start: int, stop: int) -> None:
            false_positive_counts.append(self.evaluator.compute_exact_gains(shortlist, commit, start, stop))

        chunk_size = self._get_chunk_size(8 * _MIN_VALUES_PER_TASK)
        self.dataset.executor.parallel_for(refine_chunk, self.dataset.points.n_points, chunk_size)
        return sum(false_positive_counts)
