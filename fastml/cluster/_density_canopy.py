"""The DensityCanopy estimator."""

from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from fastml._core.parameters import check_choice, check_integer
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, Float64Array, IndexArray
from fastml._core.validation import check_sample_weight
from fastml._kernels.core.points import Points
from fastml._search import (
    compute_cluster_distance_sums,
    compute_distance_matrix,
)
from fastml.cluster._canopy_base import CanopyBase, compute_distances_to_point
from fastml.cluster._canopy_search.recursion import MAX_SAMPLE_SIZE, ClusterSearch, group_by_label
from fastml.cluster._mean_radius import TIE_TOLERANCE, CanopySelector

# The error margins for comparing two sums of distances from float32 tiles.
_FLOAT32_RELATIVE_TOLERANCE = 3e-4
_FLOAT32_ABSOLUTE_TOLERANCE = 1e-30
# More medoid candidates than this are refined together, by a float64 pass over all pairs.
_MAX_INDIVIDUAL_REFINEMENTS = 16


class DensityCanopy(CanopyBase):
    """Select a number of clusters, and a center for each, with no parameter to tune.

    The densest neighborhoods of a radius become canopies. By default, several radii are compared by silhouette, and
    clusters are split recursively while a density valley separates their parts.

    Parameters
    ----------
    max_samples : int or None, default=5000
        The maximum number of rows in a sample. With radius="auto", each split samples its own rows, and at most 2000.
        With "mean", there is one sample, whose time is cubic in the number of rows outside the first canopy, and None
        uses every row.
    radius : {"auto", "mean"}, default="auto"
        "auto" finds convex clusters. "mean" is the method of Shen and Qin: the radius is the mean distance between two
        rows, and the number of canopies grows with the sample size.
    random_state : int, RandomState or None, default=0
        The seed or generator for the samples.
    n_jobs : int, default=None
        The number of threads. None uses all available cores.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    radius_ : float
        With radius="auto", the radius of the first split, or infinity if there was none. With "mean", the mean distance
        between two sampled rows.
    n_clusters_ : int
        The number of canopies. If every row is an outlier, they form one canopy.
    cluster_centers_ : ndarray of shape (n_clusters_, n_features)
        The medoid of each canopy.
    center_indices_ : ndarray of shape (n_clusters_,)
        The row indices of the centers.
    canopies_ : boolean CSR matrix of shape (n_clusters_, n_samples)
        Whether each canopy contains each row. Canopies contain only sampled rows, and do not overlap.
    outliers_ : ndarray of shape (n_outliers,)
        The indices of the sampled rows that are too isolated to be in a canopy.
    labels_ : int32 ndarray of shape (n_samples,)
        The index of each row's nearest center.
    n_features_in_ : int
        The number of features seen during :meth:`fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if they were all strings.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from fastml.cluster import DensityCanopy
    >>> X, _ = make_blobs([300, 200, 100], centers=[[0, 0], [12, 0], [0, 12]], random_state=0)
    >>> DensityCanopy().fit(X).cluster_centers_.round().astype(int)
    array([[ 0,  0],
           [12,  0],
           [ 0, 12]])
    """

    def __init__(
        self,
        max_samples: int | None = 5000,
        *,
        radius: str = "auto",
        random_state: Any = 0,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.max_samples = max_samples
        self.radius = radius
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the canopies.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The dense rows to cluster.
        y : None
            Ignored. Accepted for compatibility with pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            The nonnegative weight of each row. Rows of zero weight are labeled, but are in no canopy. With
            radius="mean", all positive weights must be equal. None gives each row a weight of 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_choice("radius", self.radius, ("auto", "mean"))
        select_canopies = self._search_radii if self.radius == "auto" else self._select_with_mean_radius
        executor = self._make_executor()
        with self._rollback_on_error():
            points = self._validate_points(X, executor, reset=True)
            weights = check_sample_weight(sample_weight, points.n_points)
            canopies, medoids = select_canopies(points, weights, executor)
            canopy_offsets = np.cumsum([0, *map(len, canopies)])
            self._set_fitted_attributes(points, np.array(medoids), np.concatenate(canopies), canopy_offsets, executor)
        return self

    def _search_radii(
        self, points: Points, weights: Float64Array, executor: Executor
    ) -> tuple[list[IndexArray], list[int]]:
        """Set `radius_` and `outliers_` for radius="auto", and return the row indices of the canopies and medoids."""
        sample_size = MAX_SAMPLE_SIZE if self.max_samples is None else check_integer("max_samples", self.max_samples, 2)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        search = ClusterSearch(points.array, weights, rng, executor)
        with self._show_progress(executor, int(np.count_nonzero(weights)), "row"):
            clusters = search.find_clusters(sample_size)
        self.radius_ = search.radius
        has_weight = weights > 0
        self.outliers_ = np.flatnonzero(search.is_outlier[search.first_occurrences] & has_weight)

        medoids = []
        canopy_labels = np.full(points.n_points, -1)
        for label, (row_indices, row_weights) in enumerate(clusters):
            canopy_labels[row_indices] = label
            medoids.append(row_indices[_find_weighted_medoid(points.select(row_indices), row_weights, executor)])
        # A canopy also contains the duplicates of its sampled rows.
        canopy_labels = canopy_labels[search.first_occurrences]
        members = np.flatnonzero((canopy_labels >= 0) & has_weight)
        return group_by_label(members, canopy_labels[members]), medoids

    def _select_with_mean_radius(
        self, points: Points, weights: Float64Array, executor: Executor
    ) -> tuple[list[IndexArray], list[int]]:
        """Set `radius_` and `outliers_` for radius="mean", and return the row indices of the canopies and medoids."""
        row_indices = np.flatnonzero(weights)
        min_weight = weights[row_indices].min()
        if min_weight != weights.max():
            raise ValueError(
                f"The positive values of sample_weight must be equal with radius='mean'; "
                f"got {min_weight} and {weights.max()}. Use radius='auto'."
            )
        sample_indices = row_indices[self._sample_indices(len(row_indices), self.random_state)]
        with self._show_progress(executor, len(sample_indices), "row"):
            selector = CanopySelector(points.select(sample_indices), executor)
            sample_canopies = selector.select_canopies()
        self.radius_ = selector.mean_distance
        # The empty slice allows for a result without canopies.
        clustered_indices = np.concatenate([sample_indices[:0], *sample_canopies])
        self.outliers_ = np.delete(sample_indices, clustered_indices)
        canopies = [sample_indices[canopy] for canopy in sample_canopies] or [sample_indices]
        return canopies, [canopy[_find_medoid(points.select(canopy), executor)] for canopy in canopies]


def _find_weighted_medoid(points: Points, weights: Float64Array, executor: Executor) -> int:
    """Return the index of the first point with the minimum weighted sum of distances to the few other `points`."""
    distances = compute_distance_matrix(points, points, np.float64, executor)
    sums = np.einsum("ij,j->i", distances, weights / weights.sum())
    return int(np.argmax(sums <= sums.min() * (1 + TIE_TOLERANCE)))


def _find_medoid(points: Points, executor: Executor) -> int:
    """Return the index of the first point with the minimum sum of distances to the other `points`.

    A float32 pass filters the candidates, which are then refined in float64.
    """
    single_cluster_offsets = np.array([0, points.n_points])
    approximate_sums, _ = compute_cluster_distance_sums(points, single_cluster_offsets, np.float32, executor)
    threshold = approximate_sums.min() * (1 + _FLOAT32_RELATIVE_TOLERANCE) + _FLOAT32_ABSOLUTE_TOLERANCE
    candidates = np.flatnonzero(approximate_sums <= threshold)
    if len(candidates) > _MAX_INDIVIDUAL_REFINEMENTS:
        all_sums, _ = compute_cluster_distance_sums(points, single_cluster_offsets, np.float64, executor)
        sums = all_sums[candidates]
    else:
        sums = np.array([compute_distances_to_point(points, index, executor).sum() for index in candidates.tolist()])
    return int(candidates[np.argmax(sums <= sums.min() * (1 + TIE_TOLERANCE))])
