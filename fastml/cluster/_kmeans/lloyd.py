"""Lloyd's algorithm: assign each row to its nearest center, then move each center to the mean of its rows."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray

# Maps a row index to the empty cluster in which that row is counted for one update of the centers.
Relocations = dict[int, int]

# Keeps the scale for subnormal distances finite.
_MAX_SCALE_EXPONENT = 1000


class LloydState(ABC):
    """The centers, and the assignment of weighted rows to them. The rows may be local or distributed."""

    centers: Float64Array

    @abstractmethod
    def find_empty_clusters(self) -> IndexArray:
        """Return the indices of the clusters that have no row of positive weight."""

    @abstractmethod
    def find_farthest_rows(self, n_rows: int) -> tuple[Float64Array, IndexArray]:
        """Return the distances and indices of up to `n_rows` rows that are farthest from their centers.

        The rows are selected and ordered by `find_farthest_indices`. Rows of zero weight are excluded.
        """

    @abstractmethod
    def update_centers(self, relocations: Relocations) -> Float64Array:
        """Move each center to the mean of its cluster, after `relocations`, and return the distances moved."""

    @abstractmethod
    def update_labels(self) -> None:
        """Assign each row to the nearest of the current centers."""

    @abstractmethod
    def compute_cluster_weights(self) -> Float64Array:
        """Return the total weight of each cluster."""

    @abstractmethod
    def compute_sqrt_inertia(self, center: Float64Array | None = None) -> float:
        """Return the square root of the weighted sum of squared distances to the assigned centers, or to `center`."""

    @abstractmethod
    def get_row_labels(self) -> Any:
        """Return the label of each row, in the original row order."""


class KMeansResult(NamedTuple):
    """The result of Lloyd's algorithm for one initialization."""

    centers: Array
    labels: Any
    # Runs are compared by the square root, which stays finite when the inertia overflows.
    sqrt_inertia: float
    n_iter: int
    n_nonempty_clusters: int


def run_lloyd(
    state: LloydState,
    max_iter: int,
    dtype: type[np.floating],
    executor: Executor,
    tol: float = 0,
    max_deviation: float = 0,
) -> KMeansResult:
    """Run up to `max_iter` iterations on `state`, and return the result with centers of `dtype`.

    Stop early when the sum of squared center shifts is at most `tol` times the mean variance of the features.
    For that variance, the root mean square distance of the rows to their mean is limited to `max_deviation`.
    """
    shift_tolerance = 0.0
    for n_iter in range(1, max_iter + 1):
        center_shifts = state.update_centers(_relocate_empty_clusters(state))
        total_shift = compute_weighted_norm(center_shifts)
        if n_iter == 1 and tol > 0:
            deviation = min(_compute_rms_deviation(state), max_deviation)
            shift_tolerance = math.sqrt(tol / state.centers.shape[1]) * deviation
        if total_shift <= shift_tolerance or n_iter == max_iter:
            break
        state.update_labels()
        executor.update_progress(1)
    executor.update_progress(max_iter + 1 - n_iter)

    # The labels must correspond to the returned centers, which are rounded to `dtype`.
    centers = np.clip(state.centers, np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    state.centers[:] = centers
    state.update_labels()
    n_nonempty_clusters = int(np.count_nonzero(state.compute_cluster_weights()))
    return KMeansResult(centers, state.get_row_labels(), state.compute_sqrt_inertia(), n_iter, n_nonempty_clusters)


def get_power_of_two_scale(distances: Float64Array) -> float:
    """Return a power of two that scales the maximum of `distances` to about 1, so that squares stay in range."""
    max_distance = distances.max()
    if not math.isfinite(max_distance):
        raise ValueError(f"A distance or a sum is too large for float64; got {max_distance}. Scale X down.")
    exponent = math.frexp(max_distance)[1]
    return math.ldexp(1, min(-exponent, _MAX_SCALE_EXPONENT))


def compute_weighted_norm(distances: Float64Array, weights: Float64Array | float = 1) -> float:
    """Return `sqrt(sum(weights * distances**2))` without overflow or underflow in the squares."""
    # A distance of zero weight must not determine the scale.
    distances = np.where(weights, distances, 0)
    scale = get_power_of_two_scale(distances)
    return math.sqrt((np.square(distances * scale) * weights).sum()) / scale


def find_farthest_indices(distances: Float64Array, k: int) -> IndexArray:
    """Return the indices of up to `k` largest positive `distances`, largest first. A tie goes to the lower index."""
    threshold = np.partition(distances, -k)[-k] if k < len(distances) else 0
    candidates = np.flatnonzero((distances >= threshold) & (distances > 0))
    order = np.argsort(-distances[candidates], kind="stable")
    return candidates[order][:k]


def _relocate_empty_clusters(state: LloydState) -> Relocations:
    """Pair each empty cluster of `state` with one of the rows that are farthest from their centers."""
    empty_clusters = state.find_empty_clusters()
    if not len(empty_clusters):
        return {}
    _, row_indices = state.find_farthest_rows(len(empty_clusters))
    return dict(zip(row_indices.tolist(), empty_clusters.tolist(), strict=False))


def _compute_rms_deviation(state: LloydState) -> float:
    """Return the root mean square distance of the rows to their mean.

    The mean is computed from the centers, so `state.update_centers` must have just run.
    """
    cluster_weights = state.compute_cluster_weights()
    total_weight = cluster_weights.sum()
    mean = np.einsum("i,ij->j", cluster_weights / total_weight, state.centers)
    return state.compute_sqrt_inertia(mean) / math.sqrt(total_weight)
