"""Code shared by Canopy and DensityCanopy: validation, sampling, the mean distance, and the fitted attributes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import ClusterMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from fastml._core.estimator import Estimator
from fastml._core.parameters import check_integer
from fastml._core.serialization import FLOAT_DTYPES, INDEX_DTYPES, check_offsets, check_saved_array
from fastml._core.sparse import make_csr
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray
from fastml._core.validation import check_features, check_finite
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._search import assign_labels, compute_assigned_distances, for_each_distance_block

# Below the float64 maximum by enough that `math.fsum` cannot overflow.
_MAX_DISTANCE_SUM = 1e308


class CanopyBase(ClusterMixin, Estimator):
    """The base class of the Canopy estimators, whose centers are rows of the dense training data."""

    _transient_attributes = ("canopies_",)
    max_samples: int | None

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Assign each row to its nearest center. A tie goes to the lower index.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The dense rows to assign.

        Returns
        -------
        int32 ndarray of shape (n_samples,)
            The index of each row's nearest center.
        """
        check_is_fitted(self, "cluster_centers_")
        executor = self._make_executor()
        return self._assign_labels(self._validate_points(X, executor, reset=False), executor)

    def _validate_points(self, X: ArrayLike, executor: Executor, *, reset: bool) -> Points:
        """Return `X` as euclidean points, or raise unless it is dense and finite. `reset` records its features."""
        check_dense(X)
        X = check_features(self, X, reset=reset)
        check_finite(X, executor)
        return Points(X, Metric("euclidean", X.shape[1]))

    def _sample_indices(self, n_rows: int, random_state: Any) -> IndexArray:
        """Return a sorted random sample of at most `max_samples` indices in `range(n_rows)`."""
        rng = check_random_state(random_state)
        if self.max_samples is None or n_rows <= check_integer("max_samples", self.max_samples, 2):
            return np.arange(n_rows)
        generator = np.random.default_rng(rng.randint(2**31))
        return np.sort(generator.choice(n_rows, self.max_samples, replace=False))

    def _set_fitted_attributes(
        self,
        points: Points,
        center_indices: IndexArray,
        canopy_indices: Array,
        canopy_offsets: IndexArray,
        executor: Executor,
    ) -> None:
        """Store the centers, the canopies and the labels of `points`.

        Canopy `c` contains the rows `canopy_indices[canopy_offsets[c]:canopy_offsets[c + 1]]`.
        """
        dtype = np.float32 if points.array.dtype == np.float32 else np.float64
        self.center_indices_ = center_indices
        self.n_clusters_ = len(center_indices)
        self.cluster_centers_ = points.array[center_indices].astype(dtype)
        self.labels_ = self._assign_labels(points, executor)
        self._canopy_indices = canopy_indices
        self._canopy_offsets = canopy_offsets
        self._rebuild_transient_state()

    def _assign_labels(self, points: Points, executor: Executor) -> Array:
        return assign_labels(points, np.ascontiguousarray(self.cluster_centers_, np.float64), executor)

    def _validate_state(self) -> None:
        n_clusters = check_integer("n_clusters_", self.n_clusters_, 1)
        check_saved_array("cluster_centers_", self.cluster_centers_, (n_clusters, self.n_features_in_), FLOAT_DTYPES)
        check_saved_array("labels_", self.labels_, (None,), np.int32, index_bound=n_clusters)
        n_samples = len(self.labels_)
        check_saved_array("center_indices_", self.center_indices_, (n_clusters,), np.int64, index_bound=n_samples)
        check_saved_array("_canopy_indices", self._canopy_indices, (None,), INDEX_DTYPES, index_bound=n_samples)
        check_offsets("_canopy_offsets", self._canopy_offsets, n_clusters, len(self._canopy_indices))

    def _rebuild_transient_state(self) -> None:
        values = np.ones(len(self._canopy_indices), bool)
        self.canopies_ = make_csr(values, self._canopy_indices, self._canopy_offsets, len(self.labels_))


def check_dense(X: ArrayLike) -> None:
    """Raise TypeError if `X` is a sparse matrix."""
    if issparse(X):
        raise TypeError(
            f"X must be dense for Canopy clustering; got a sparse {type(X).__name__}. "
            "Reduce its dimensionality, or call its toarray() method."
        )


def compute_distances_to_point(points: Points, point_index: int, executor: Executor) -> Float64Array:
    """Return the exact distance from each of `points` to the one at `point_index`."""
    center = np.empty((1, points.metric.n_dims))
    points.copy_to(center, point_index, point_index + 1)
    return compute_assigned_distances(points, center, np.zeros(points.n_points, np.int32), executor)


def compute_mean_distance(
    points: Points, executor: Executor, block_callback: Callable[[Float64Array, int, int], None] | None = None
) -> float:
    """Return the mean distance over all pairs of different `points`.

    `block_callback(block, row_start, column_start)` is called for each block of `for_each_distance_block`.
    """
    block_sums = []

    def add_block(block: Float64Array, row_start: int, column_start: int) -> None:
        # A block above the diagonal also represents its transpose.
        multiplicity = 1 if row_start == column_start else 2
        block_sums.append(np.einsum("ij->", block) * multiplicity)
        if block_callback is not None:
            block_callback(block, row_start, column_start)

    for_each_distance_block(points, add_block, np.float64, executor)
    approximate_sum = sum(map(float, block_sums))
    if not approximate_sum < _MAX_DISTANCE_SUM:
        raise ValueError(
            f"The sum of distances between the rows of X is too large for float64; got {approximate_sum}. Scale X down."
        )
    n_pairs = points.n_points * (points.n_points - 1)
    return math.fsum(block_sums) / max(1, n_pairs)
