"""The interface through which k-means reads local data, dense or sparse."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml.cluster._kmeans.lloyd import LloydState, compute_weighted_norm, find_farthest_indices

# One step of greedy k-means++. The arguments are the candidates' point indices, and a scale that keeps squared
# distances in range. It makes the best candidate a center, and returns its index among the candidates.
CandidateSelector = Callable[[IndexArray, float], int]


def sample_indices(n_indices: int, max_size: int) -> IndexArray:
    """Return a fixed, shuffled sample of up to `max_size` distinct indices in `range(n_indices)`."""
    return np.random.default_rng(0).choice(n_indices, min(n_indices, max_size), replace=False)


class LocalLloydState(LloydState):
    """A `LloydState` that stores the label of each point of a local dataset."""

    # The points of the dataset that created this state, possibly in another order.
    dataset: KMeansDataset
    labels: Array

    def find_farthest_rows(self, n_rows: int) -> tuple[Float64Array, IndexArray]:
        dataset = self.dataset
        point_distances = dataset.compute_assigned_distances(self.centers, self.labels)
        row_distances = np.where(dataset.row_weights, dataset.expand_to_rows(point_distances), 0)
        row_indices = find_farthest_indices(row_distances, n_rows)
        return row_distances[row_indices], row_indices

    def compute_cluster_weights(self) -> Float64Array:
        return np.bincount(self.labels, self.dataset.weights, len(self.centers)).astype(np.float64, copy=False)

    def compute_sqrt_inertia(self, center: Float64Array | None = None) -> float:
        if center is None:
            distances = self.dataset.compute_assigned_distances(self.centers, self.labels)
        else:
            distances = self.dataset.compute_assigned_distances(center[None], np.zeros_like(self.labels))
        return compute_weighted_norm(distances, self.dataset.weights)

    def get_row_labels(self) -> Array:
        return self.dataset.expand_to_rows(self.labels)


class KMeansDataset(ABC):
    """Weighted points. A point represents one row, or a group of duplicate rows."""

    # The weight of each point, which is the sum of the weights of its rows.
    weights: Float64Array
    row_weights: Float64Array
    # The point index of each row, or None if it equals the row index.
    inverse_indices: IndexArray | None = None
    executor: Executor

    def expand_to_rows(self, point_values: Array) -> Array:
        """Return one value per row, given one value per point."""
        return point_values if self.inverse_indices is None else point_values[self.inverse_indices]

    def get_point_indices(self, row_indices: IndexArray) -> IndexArray:
        """Return the index of the point that represents each of `row_indices`."""
        return row_indices if self.inverse_indices is None else self.inverse_indices[row_indices]

    def get_weighted_rows(self, row_indices: IndexArray) -> tuple[Float64Array, Float64Array]:
        """Return a dense copy of the rows at `row_indices`, and their weights."""
        return self.get_coordinates(self.get_point_indices(row_indices)), self.row_weights[row_indices]

    def sample_rows(self, max_rows: int) -> tuple[Matrix, Float64Array]:
        """Return a fixed, shuffled sample of up to `max_rows` rows of positive weight, and their weights."""
        return self.get_weighted_rows(self._sample_row_indices(max_rows))

    def _sample_row_indices(self, max_rows: int) -> IndexArray:
        weights = self.row_weights
        if weights.strides == (0,):  # A broadcast positive weight.
            return sample_indices(len(weights), max_rows)
        row_indices = np.flatnonzero(weights)
        return row_indices[sample_indices(len(row_indices), max_rows)]

    @abstractmethod
    def get_coordinates(self, point_indices: IndexArray) -> Float64Array:
        """Return a dense, C-contiguous copy of the points at `point_indices`."""

    @abstractmethod
    def assign_labels(self, centers: Float64Array) -> Array:
        """Return the index of the nearest of `centers` for each point."""

    @abstractmethod
    def compute_min_distances(self, centers: Float64Array) -> Float64Array:
        """Return the distance from each point to the nearest of `centers`."""

    @abstractmethod
    def compute_assigned_distances(self, centers: Float64Array, labels: Array) -> Float64Array:
        """Return the distance from each point `i` to `centers[labels[i]]`."""

    @abstractmethod
    def compute_distance_matrix(self, centers: Array) -> Array:
        """Return the distance from each point to each of `centers`, in the dtype of `centers`."""

    @abstractmethod
    def make_lloyd_state(self, centers: Float64Array) -> LloydState:
        """Return a state in which each point is assigned to the nearest of a copy of `centers`."""

    @abstractmethod
    def make_candidate_selector(self, closest_distances: Float64Array, n_candidates: int) -> CandidateSelector:
        """Return a function that selects, of `n_candidates` points, the one that reduces the potential most.

        The potential is the weighted sum of squares of `closest_distances`, which the function updates in place.
        """
