"""k-means by dot products, for rows that are sparse or have too many features for the tile kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml._kernels.sparse.centers import SparseCenterDistances, add_weighted_rows
from fastml._kernels.sparse.rows import CsrView
from fastml._search.sparse import compute_squared_norms, copy_to_csr
from fastml.cluster._kmeans.dataset import CandidateSelector, KMeansDataset, LocalLloydState
from fastml.cluster._kmeans.lloyd import LloydState, Relocations, get_power_of_two_scale

_PRODUCTS_PER_TASK = 1 << 22
# The fixed costs of a stored value, as an equivalent number of centers, and of a row, as a number of values.
_OVERHEAD_CENTERS_PER_VALUE = 16
_OVERHEAD_VALUES_PER_ROW = 16
# If the largest magnitude in X lies between these, squares stay in range without scaling.
_MIN_UNSCALED_MAGNITUDE = 1e-60
_MAX_UNSCALED_MAGNITUDE = 1e60
# Leaves a margin for sums of squared norms and dot products to stay finite.
_MAX_CENTER_SQUARED_NORM = 1e300
# Only a shift below this fraction of the largest row norm is tested for being rounding error.
_MAX_RELATIVE_ROUNDING_SHIFT = 1e-6
# The number of leading rows that are searched for a mostly nonzero column before all rows are.
_N_SAMPLE_ROWS = 32
# Column means are subtracted if they account for more than this fraction of the mean squared row norm.
_MIN_OFFSET_NORM_FRACTION = 0.99


class DotProductDataset(KMeansDataset):
    """The rows of `X`, sparse or dense, with distances computed from squared norms and dot products.

    Distances use `X * scale - column_offsets`, so that squares stay in range and large constant columns cause no
    cancellation. Means use the original rows.
    """

    def __init__(self, X: Matrix, weights: Float64Array, executor: Executor) -> None:
        self.X = copy_to_csr(X, executor, ordered=False) if issparse(X) else np.ascontiguousarray(X, np.float64)
        self.weights = weights
        self.row_weights = weights
        self.executor = executor

        values: Any = self.X.data if issparse(X) else self.X
        max_magnitude = max(values.max(initial=0), -values.min(initial=0))
        if _MIN_UNSCALED_MAGNITUDE < max_magnitude < _MAX_UNSCALED_MAGNITUDE:
            self.scale = 1.0
        else:
            self.scale = get_power_of_two_scale(np.array(max_magnitude))
        X_scaled = self.X if self.scale == 1 else self.X * self.scale
        self.column_offsets = _find_large_column_offsets(X_scaled)
        if self.column_offsets is not None:
            X_scaled = X_scaled - csr_array(np.ones((len(weights), 1))) @ csr_array(self.column_offsets[None])

        self.original_rows = CsrView(self.X)
        self.scaled_rows = self.original_rows if X_scaled is self.X else CsrView(X_scaled)
        self.squared_norms = compute_squared_norms(self.scaled_rows)[0]

    def get_coordinates(self, point_indices: IndexArray) -> Float64Array:
        n_points = len(point_indices)
        coordinates = np.zeros((n_points, self.X.shape[1]))
        output_rows = np.arange(n_points, dtype=np.int32)
        add_weighted_rows(self.original_rows.select(point_indices), output_rows, np.ones(n_points), coordinates)
        return coordinates

    def sample_rows(self, max_rows: int) -> tuple[Matrix, Float64Array]:
        row_indices = self._sample_row_indices(max_rows)
        return self.X[row_indices], self.row_weights[row_indices]

    def assign_labels(self, centers: Float64Array) -> Array:
        labels = np.empty(len(self.weights), np.int32)
        return self._reduce_distances(centers, lambda _, block: block.argmin(axis=1), labels)

    def compute_min_distances(self, centers: Float64Array) -> Float64Array:
        distances = np.empty(len(self.weights))
        return self._reduce_distances(centers, lambda _, block: _take_per_row(block, block.argmin(axis=1)), distances)

    def compute_assigned_distances(self, centers: Float64Array, labels: Array) -> Float64Array:
        distances = np.empty(len(labels))
        return self._reduce_distances(centers, lambda rows, block: _take_per_row(block, labels[rows]), distances)

    def compute_distance_matrix(self, centers: Array) -> Array:
        distances = np.empty((len(self.weights), len(centers)), centers.dtype)
        return self._reduce_distances(centers.astype(np.float64), lambda _, block: block, distances)

    def make_lloyd_state(self, centers: Float64Array) -> LloydState:
        return _DotProductLloydState(self, centers)

    def make_candidate_selector(self, closest_distances: Float64Array, n_candidates: int) -> CandidateSelector:
        def select_candidate(candidates: IndexArray, scale: float) -> int:
            distances = self.compute_distance_matrix(self.get_coordinates(candidates))
            np.minimum(distances, closest_distances[:, None], out=distances)
            potentials = np.einsum("i,ij->j", self.weights, np.square(distances * scale))
            best_index = int(potentials.argmin())
            closest_distances[:] = distances[:, best_index]
            return best_index

        return select_candidate

    def _reduce_distances(
        self, centers: Float64Array, reduce_block: Callable[[slice, Float64Array], Array], out: Array
    ) -> Array:
        """Set `out[rows] = reduce_block(rows, distances to centers)` for each chunk of rows, and return `out`."""
        if self.scale != 1:
            centers = centers * self.scale
        if self.column_offsets is not None:
            centers = centers - self.column_offsets
        center_distances = SparseCenterDistances(np.ascontiguousarray(centers))
        max_squared_norm = np.max(center_distances.squared_norms)
        if not max_squared_norm < _MAX_CENTER_SQUARED_NORM:
            raise ValueError(
                f"The centers are too large relative to X for float64: their scaled squared norms must be less than "
                f"{_MAX_CENTER_SQUARED_NORM}; got {max_squared_norm}."
            )
        n_rows = len(out)
        n_centers = len(centers)

        def reduce_chunk(start: int, stop: int) -> None:
            block = np.empty((stop - start, n_centers))
            center_distances.compute_distances(self.scaled_rows, self.squared_norms, block, start, stop)
            out[start:stop] = reduce_block(slice(start, stop), block if self.scale == 1 else block / self.scale)

        n_products = (n_centers + _OVERHEAD_CENTERS_PER_VALUE) * (self.X.size + _OVERHEAD_VALUES_PER_ROW * n_rows)
        if n_products > _PRODUCTS_PER_TASK / 2:
            chunk_size = self.executor.get_chunk_size(n_rows, _PRODUCTS_PER_TASK * n_rows // n_products)
        else:
            chunk_size = n_rows
        self.executor.parallel_for(reduce_chunk, n_rows, chunk_size)
        return out


class _DotProductLloydState(LocalLloydState):
    """A Lloyd state that recomputes all distances and means in each iteration."""

    dataset: DotProductDataset

    def __init__(self, dataset: DotProductDataset, centers: Float64Array) -> None:
        self.dataset = dataset
        self.centers = centers.copy()
        self.update_labels()

    def find_empty_clusters(self) -> IndexArray:
        return np.flatnonzero(self.compute_cluster_weights() == 0)

    def update_centers(self, relocations: Relocations) -> Float64Array:
        dataset = self.dataset
        labels = self.labels.copy()
        labels[list(relocations)] = list(relocations.values())
        means = self._compute_means(labels)
        differences = means - self.centers
        scaled_differences = differences if dataset.scale == 1 else differences * dataset.scale
        shifts = np.sqrt(np.einsum("ij,ij->i", scaled_differences, scaled_differences))

        # Discard a shift that is within the mean's rounding error: it would move a center off its duplicate rows.
        relative_errors = np.bincount(labels, minlength=len(means)) * np.finfo(float).eps
        max_rounding_shift = _MAX_RELATIVE_ROUNDING_SHIFT * np.sqrt(dataset.squared_norms.max() + 1)
        for cluster in np.flatnonzero((shifts > 0) & (shifts < max_rounding_shift)):
            if (np.abs(differences[cluster]) <= relative_errors[cluster] * np.abs(means[cluster])).all():
                means[cluster] = self.centers[cluster]
                shifts[cluster] = 0
        self.centers = means
        return shifts / dataset.scale

    def update_labels(self) -> None:
        self.labels = self.dataset.assign_labels(self.centers)

    def _compute_means(self, labels: Array) -> Float64Array:
        """Return the weighted mean of each cluster in `labels`. An empty cluster keeps its center."""
        weights = self.dataset.weights
        cluster_weights = np.bincount(labels, weights, len(self.centers))
        weight_fractions = weights / np.where(cluster_weights > 0, cluster_weights, 1)[labels]
        means = np.zeros(self.centers.shape)
        add_weighted_rows(self.dataset.original_rows, labels, weight_fractions, means)
        is_empty = cluster_weights == 0
        means[is_empty] = self.centers[is_empty]
        return means


def _take_per_row(block: Float64Array, column_indices: Array) -> Float64Array:
    """Return `block[i, column_indices[i]]` for each row `i`."""
    return block[np.arange(len(block)), column_indices]


def _find_large_column_offsets(X: Matrix) -> Float64Array | None:
    """Return the means of the mostly nonzero columns of sparse `X`, and 0 for the other columns.

    Return None unless those means account for nearly all of the row norms, as large, nearly constant columns do.
    """
    n_rows, n_features = X.shape
    if not issparse(X) or n_rows < _N_SAMPLE_ROWS:
        return None
    # For most matrices, the leading rows suffice to rule out such a column.
    sample_columns = X.indices[: X.indptr[_N_SAMPLE_ROWS]]
    if np.bincount(sample_columns, minlength=1).max() <= _N_SAMPLE_ROWS // 2:
        return None
    is_mostly_nonzero = 2 * np.bincount(X.indices, minlength=n_features) > n_rows
    if not is_mostly_nonzero.any():
        return None
    means = X.mean(axis=0) * is_mostly_nonzero
    min_squared_norm = _MIN_OFFSET_NORM_FRACTION * np.square(X.data).sum() / n_rows
    return means if np.square(means).sum() > min_squared_norm > 0 else None
