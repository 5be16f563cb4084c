"""Classic Canopy clustering: overlapping groups from two distance thresholds."""

import math
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from fastml._core.parameters import check_number
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.search.pairwise import compute_block_exact
from fastml._search import compute_min_distances, find_radius_members
from fastml.cluster._canopy_base import CanopyBase, compute_distances_to_point, compute_mean_distance

_DEFAULT_T1_T2_RATIO = 1.5
# Up to this many candidates are processed one center at a time, without further recursion.
_MAX_SEQUENTIAL_CANDIDATES = 128
# The mean distance omits a row whose distance to a typical row exceeds this quantile of those distances by this factor.
_OUTLIER_QUANTILE = 0.99
_OUTLIER_FACTOR = 5


class Canopy(CanopyBase):
    """Cover the rows with overlapping canopies, in one pass.

    A remaining row becomes a center. Every row nearer than `t1` joins its canopy, and rows nearer than
    `t2` can no longer be centers. This repeats until no row remains.

    Parameters
    ----------
    t1 : float, default=None
        The loose distance threshold, which must be greater than t2. None means 1.5 times t2.
    t2 : float, default=None
        The tight distance threshold. None means t1 / 1.5 or, if t1 is None too, the mean distance between two rows.
        That mean omits far outliers.
    max_samples : int or None, default=2000
        The size of the fixed sample of rows from which that mean distance is computed. None uses every pair of rows.
    random_state : int or RandomState, default=None
        The seed or generator that selects a random remaining row as each center. None selects the first remaining row.
    n_jobs : int, default=None
        The number of threads. None uses all available cores.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    t1_, t2_ : float
        The thresholds that were used.
    n_clusters_ : int
        The number of canopies.
    cluster_centers_ : ndarray of shape (n_clusters_, n_features)
        The center of each canopy, which is a row of X.
    center_indices_ : ndarray of shape (n_clusters_,)
        The row indices of the centers.
    canopies_ : boolean CSR matrix of shape (n_clusters_, n_samples)
        Whether each canopy contains each row.
    labels_ : int32 ndarray of shape (n_samples,)
        The index of each row's nearest center.
    n_features_in_ : int
        The number of features seen during :meth:`fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if they were all strings.

    Examples
    --------
    >>> from fastml.cluster import Canopy
    >>> Canopy(t1=3, t2=2).fit([[0], [1], [2], [9]]).canopies_.toarray().astype(int)
    array([[1, 1, 1, 0],
           [1, 1, 1, 0],
           [0, 0, 0, 1]])
    """

    def __init__(
        self,
        t1: float | None = None,
        t2: float | None = None,
        *,
        max_samples: int | None = 2000,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.t1 = t1
        self.t2 = t2
        self.max_samples = max_samples
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Compute the canopies.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The dense rows to cluster.
        y : None
            Ignored. Accepted for compatibility with pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        executor = self._make_executor()
        with self._rollback_on_error():
            points = self._validate_points(X, executor, reset=True)
            self.t1_, self.t2_ = self._resolve_thresholds(points, executor)
            candidates = np.arange(points.n_points)
            if self.random_state is not None:
                check_random_state(self.random_state).shuffle(candidates)
            with self._show_progress(executor, points.n_points, "row"):
                center_indices = _select_centers(points, candidates, _next_float_down(self.t2_), executor)
            centers = _get_coordinates(points, center_indices)
            canopy_indices, canopy_offsets = find_radius_members(
                points, centers, _next_float_down(self.t1_), self._make_executor()
            )
            self._set_fitted_attributes(points, center_indices, canopy_indices, canopy_offsets, executor)
        return self

    def _resolve_thresholds(self, points: Points, executor: Executor) -> tuple[float, float]:
        """Validate and return `t1` and `t2`, deriving one that is None from the other or from `points`."""
        t1 = None if self.t1 is None else check_number("t1", self.t1, allow_zero=False)
        sample_indices = self._sample_indices(points.n_points, random_state=0)
        if self.t2 is not None:
            t2 = check_number("t2", self.t2, allow_zero=False)
            if t1 is not None and not t1 > t2:
                raise ValueError(f"t1 must be greater than t2; got t1={t1}, t2={t2}.")
        elif t1 is not None:
            t2 = t1 / _DEFAULT_T1_T2_RATIO
        else:
            t2 = compute_mean_distance(_remove_outliers(points, sample_indices, executor), executor)
        if t1 is None:
            t1 = _DEFAULT_T1_T2_RATIO * t2
        return t1, t2


def _remove_outliers(points: Points, row_indices: IndexArray, executor: Executor) -> Points:
    """Return the `points` at `row_indices`, without the few that are far enough to dominate the mean distance."""
    sample = points.select(row_indices)
    # The row at the median distance from any row is not an outlier.
    order = np.argsort(compute_distances_to_point(sample, 0, executor), kind="stable")
    distances = compute_distances_to_point(sample, int(order[(len(order) - 1) // 2]), executor)
    max_distance = _OUTLIER_FACTOR * float(np.quantile(distances, _OUTLIER_QUANTILE, method="lower"))
    return points.select(row_indices[distances <= max_distance]) if max_distance > 0 else sample


def _select_centers(points: Points, candidates: IndexArray, radius: float, executor: Executor) -> IndexArray:
    """Return, in order, the `candidates` that are farther than `radius` from every center selected before them.

    The centers of the first half are selected recursively, and then eliminate candidates of the second half in bulk.
    """
    if len(candidates) <= _MAX_SEQUENTIAL_CANDIDATES:
        return _select_centers_sequentially(points, candidates, radius, executor)
    first_half, second_half = np.array_split(candidates, 2)
    center_indices = _select_centers(points, first_half, radius, executor)
    centers = _get_coordinates(points, center_indices)
    is_remaining = compute_min_distances(points.select(second_half), centers, executor) > radius
    executor.update_progress(len(second_half) - int(is_remaining.sum()))
    if not is_remaining.any():
        return center_indices
    return np.append(center_indices, _select_centers(points, second_half[is_remaining], radius, executor))


def _select_centers_sequentially(
    points: Points, candidates: IndexArray, radius: float, executor: Executor
) -> IndexArray:
    """Return the result of `_select_centers` by computing the distances from one center at a time."""
    n_candidates = len(candidates)
    candidate_points = points.select(candidates)
    distances = np.empty((1, n_candidates))
    is_remaining = np.ones(n_candidates, bool)
    center_indices = []
    index = 0
    while is_remaining[index]:
        center_indices.append(candidates[index])
        compute_block_exact(candidate_points, candidate_points, distances, index, index + 1, 0, n_candidates)
        is_remaining &= distances[0] > radius
        index = int(is_remaining.argmax())
    executor.update_progress(n_candidates)
    return np.array(center_indices)


def _get_coordinates(points: Points, row_indices: IndexArray) -> Float64Array:
    return np.ascontiguousarray(points.array[row_indices], np.float64)


def _next_float_down(threshold: float) -> float:
    """Convert an exclusive `threshold` to an inclusive radius. 0 stays 0, so that it still includes duplicate rows."""
    return math.nextafter(threshold, 0)
