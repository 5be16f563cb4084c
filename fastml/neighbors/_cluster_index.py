"""ClusterIndex: the parameters, fitting and saved state of the approximate index in `fastml._search.ivf`."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from fastml._core.estimator import Estimator
from fastml._core.parameters import check_bool, check_choice, check_integer, check_number
from fastml._core.serialization import check_offsets, check_saved_array
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, IndexArray, Matrix
from fastml._core.validation import check_finite, check_matrix
from fastml._kernels.core import simd
from fastml._kernels.core.points import Points
from fastml._search import Index, deduplicate_points, make_compiled_metric, select_index
from fastml._search.duplicates import get_inverse_indices, has_many_duplicates
from fastml._search.index import SearchParameters
from fastml._search.ivf import (
    IVFFlatIndex,
    IVFIndex,
    IVFQuantizedIndex,
    ListAssignment,
    Tuner,
    ValidationSet,
    reserve_self_match,
)
from fastml._search.packing import MAX_TILE_DIMS
from fastml.neighbors._list_training import get_default_n_lists, train_lists

_SUPPORTED_METRICS = ("euclidean", "sqeuclidean", "cosine")
# With fewer points, in total or per neighbor, selecting the lists costs more than it saves.
_MIN_POINTS = 2000
_MIN_POINTS_PER_NEIGHBOR = 20
# The validation set has about this many true neighbors in total, within the limits on its rows that follow.
_VALIDATION_NEIGHBORS = 20_000
_MIN_VALIDATION_ROWS = 500
_MAX_VALIDATION_ROWS = 4000
_MAX_VALIDATION_FRACTION = 0.25
# Differs from every instruction set and from None, so it causes tuning.
_NOT_TUNED = ""


class ClusterIndex(Estimator):
    """Approximate search at a target recall. Pass it as the `algorithm` of any neighbors estimator.

    k-means partitions the rows into inverted lists, and a query scans the lists of its nearest centers. Returned
    distances are exact, and there are always k of them. It supports dense rows with the euclidean and cosine
    metrics. The estimator's `index_` is the fitted copy.

    Parameters
    ----------
    recall : float, default=0.95
        The mean fraction of the true k nearest rows to find, for new queries from the same distribution.
        `fit` tunes the index to it, and uses exact search where that is about as fast.
    n_clusters : int, "auto" or "canopy", default="auto"
        The number of lists. "auto" is the square root of the number of rows. "canopy" takes the number from
        density Canopy with ``radius="mean"``, which gives few lists.
    n_probe : int, default=None
        If set, each query searches this many lists exactly, and `recall` is ignored.
    enhance : bool, default=False
        Whether to add to each list the k nearest neighbors of its rows. That takes an exact search for every row.
    random_state : int, RandomState or None, default=0
        The seed of the validation set, the k-means initialization and the rotation of the codes.

    Attributes
    ----------
    recall_ : float
        The recall on a sample of the training rows, each excluded from its own result along with its duplicates.
    n_clusters_ : int
        The number of lists, or 0 if the search is exact.
    n_probe_ : int
        The number of lists that a query scans, or 0 if the search is exact.
    cluster_centers_ : ndarray of shape (n_clusters_, n_features)
        The center of each list.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from fastml.neighbors import ClusterIndex, NearestNeighbors
    >>> X, _ = make_blobs(20_000, 64, centers=100, random_state=0)
    >>> model = NearestNeighbors(algorithm=ClusterIndex(recall=0.9)).fit(X)
    >>> model.index_.recall_ >= 0.9, model.index_.scan_fraction(X[:100]) < 0.1
    (True, True)
    """

    _transient_attributes = ("_index", "_search_parameters")
    _index: Index
    _search_parameters: SearchParameters

    n_clusters_: int
    n_probe_: int
    cluster_centers_: Array
    _list_indices: IndexArray
    _list_offsets: IndexArray
    _components: Array | None
    # 0 if the lists are searched exactly.
    _shortlist_size: int
    # None if `n_probe` is fixed, in which case the lists are valid on every instruction set.
    _tuned_instruction_set: str | None

    def __init__(
        self,
        recall: float = 0.95,
        *,
        n_clusters: int | str = "auto",
        n_probe: int | None = None,
        enhance: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.recall = recall
        self.n_clusters = n_clusters
        self.n_probe = n_probe
        self.enhance = enhance
        self.random_state = random_state

    def scan_fraction(self, X: ArrayLike) -> float:
        """Return the number of distances that a search computes, as a fraction of those of brute force.

        Distances to centers and estimates from codes are included.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            The queries over which to average.

        Returns
        -------
        float
            The fraction, which is 1 if the search is exact.
        """
        if not hasattr(self, "_index"):
            raise NotFittedError(
                "This ClusterIndex is not fitted. Call scan_fraction on the index_ of a fitted neighbors estimator."
            )
        X = check_matrix(X)
        executor = Executor()
        n_features = self.cluster_centers_.shape[1]
        if X.shape[1] != n_features:
            raise ValueError(f"X must have {n_features} features, like the training rows; got {X.shape[1]}.")
        check_finite(X, executor)
        if not isinstance(self._index, IVFIndex):
            return 1.0
        return self._index.compute_scan_fraction(X, executor, params=self._search_parameters)

    def _get_search_parameters(self, k: int) -> SearchParameters | None:
        """Return the parameters of a search for `k` neighbors, or None, for exact search, if `k` was not tuned for."""
        exceeds_tuned_k = self._shortlist_size and k > self._n_neighbors
        return None if exceeds_tuned_k else self._search_parameters

    def _build_or_load_index(
        self, X: Matrix, metric: Any, metric_params: dict[str, Any], leaf_size: int, k: int, executor: Executor
    ) -> Index:
        """Return the index over `X`, from the saved lists if they are valid on this processor, or else by fitting."""
        compiled_metric = make_compiled_metric(metric, metric_params, X.shape[1])
        if compiled_metric is None or compiled_metric.name not in _SUPPORTED_METRICS:
            raise ValueError(f"metric must be euclidean, sqeuclidean or cosine with a ClusterIndex; got {metric!r}.")
        if issparse(X):
            raise TypeError(
                "X must be dense with a ClusterIndex; got a sparse matrix. "
                "Reduce its dimension, or use algorithm='auto'."
            )
        if not hasattr(self, "_n_neighbors"):
            self._n_neighbors = k
            self._tuned_instruction_set = _NOT_TUNED
            # Enhancement works on rows, so it cannot merge duplicates.
            self._deduplicate = not self.enhance and has_many_duplicates(X)
        points = deduplicate_points(X, compiled_metric, executor) if self._deduplicate else Points(X, compiled_metric)

        # Codes round differently on each instruction set, so tuning is valid for only one.
        instruction_set = simd.get_instruction_set()
        if self._tuned_instruction_set not in (instruction_set, None):
            self._tuned_instruction_set = instruction_set if self.n_probe is None else None
            self._index = self._fit_index(points, leaf_size, executor)
        elif self.n_clusters_:
            self._check_saved_lists(points)
            assignment = ListAssignment(self.cluster_centers_, self._list_indices, self._list_offsets)
            self._index = self._build_ivf_index(points, assignment, executor)
        else:
            self._index = select_index(points, leaf_size, self._n_neighbors, executor)
        self._search_parameters = SearchParameters(self.n_probe_, self._shortlist_size)
        return self._index

    def _check_saved_lists(self, points: Points) -> None:
        """Validate the loaded centers, lists, components and search parameters against `points`."""
        n_lists = self.n_clusters_
        check_saved_array("cluster_centers_", self.cluster_centers_, (n_lists, points.array.shape[1]), np.float64)
        check_saved_array("_list_indices", self._list_indices, (None,), np.int64, index_bound=points.n_points)
        check_offsets("_list_offsets", self._list_offsets, n_lists, len(self._list_indices), min_size=1)
        if self._components is not None:
            check_saved_array("_components", self._components, (None, points.metric.n_dims), np.float32)
        n_listed = np.count_nonzero(np.bincount(self._list_indices, minlength=points.n_points))
        if n_listed != points.n_points:
            raise ValueError(f"_list_indices must contain all {points.n_points} points; got {n_listed}.")
        if not 0 < self.n_probe_ <= n_lists:
            raise ValueError(f"n_probe_ must be between 1 and n_clusters_={n_lists}; got {self.n_probe_}.")
        check_integer("_shortlist_size", self._shortlist_size, 0)

    def _fit_index(self, points: Points, leaf_size: int, executor: Executor) -> Index:
        """Train and tune the lists, set the fitted attributes, and return the index, which may be an exact one."""
        target_recall, n_lists = self._check_parameters(points)
        seed = check_random_state(self.random_state).randint(2**31)
        X = points.array
        k = min(self._n_neighbors, len(X) - 1)
        needs_tuning = self.n_probe is None

        exact_index = select_index(points, leaf_size, self._n_neighbors, executor)
        self._set_exact_attributes(X.shape[1])
        if k == 0 or points.metric.n_dims > MAX_TILE_DIMS:
            return exact_index
        has_enough_points = points.n_points >= max(_MIN_POINTS, _MIN_POINTS_PER_NEIGHBOR * k)
        if needs_tuning and not (simd.has_int8_kernels() and has_enough_points and target_recall < 1):
            return exact_index

        validation_rows, training_rows = _split_rows(len(X), k, seed)
        validation_set = ValidationSet(X, validation_rows, k, exact_index, executor)
        if needs_tuning and not validation_set.is_informative:
            return exact_index
        # New queries do not influence the centers, the components or the enhancement, so neither should validation
        # rows. Without tuning, they are used for training only if the other rows are too few.
        if not needs_tuning:
            training_rows = np.concatenate([training_rows, validation_rows])
        inverse_indices = get_inverse_indices(points)
        training_indices = training_rows if inverse_indices is None else inverse_indices[training_rows]

        primary_lists = train_lists(points, n_lists, training_indices, seed, executor)
        if self.enhance:
            final_lists, validation_lists = _enhance_lists(primary_lists, exact_index, X, k, validation_rows, executor)
        else:
            final_lists = primary_lists
            validation_lists = primary_lists

        if self.n_probe is None:
            tuner = Tuner(points, validation_lists, primary_lists, validation_set, target_recall, executor)
            operating_point = tuner.find_operating_point(training_indices, seed)
            if operating_point is None:
                return exact_index
            index: IVFIndex = operating_point.ivf_index
            self._components = operating_point.components
            self.n_probe_, self._shortlist_size = operating_point.params
            validation_params = reserve_self_match(operating_point.params)
        else:
            self.n_probe_ = min(self.n_probe, len(final_lists.centers))
            index = self._build_ivf_index(points, validation_lists, executor)
            validation_params = SearchParameters(self.n_probe_)

        is_true_positive, _ = validation_set.find_true_positives(index, params=validation_params)
        self.recall_ = float(is_true_positive.mean())
        self.cluster_centers_, self._list_indices, self._list_offsets = final_lists
        self.n_clusters_ = len(final_lists.centers)
        return self._build_ivf_index(points, final_lists, executor) if self.enhance else index

    def _check_parameters(self, points: Points) -> tuple[float, int | str]:
        """Validate the parameters, and return the target recall and the number of lists or "canopy"."""
        target_recall = check_number("recall", self.recall, allow_zero=False)
        if target_recall > 1:
            raise ValueError(f"recall must be a fraction, at most 1; got {target_recall}.")
        if self.n_probe is not None:
            check_integer("n_probe", self.n_probe, 1)
        check_bool("enhance", self.enhance)
        if isinstance(self.n_clusters, str):
            check_choice("n_clusters, if not an integer,", self.n_clusters, ("auto", "canopy"))
            return target_recall, get_default_n_lists(points.n_points) if self.n_clusters == "auto" else "canopy"
        n_lists = check_integer("n_clusters", self.n_clusters, 1)
        if n_lists > len(points.array):
            raise ValueError(f"n_clusters must be at most n_samples={len(points.array)}; got {n_lists}.")
        return target_recall, n_lists

    def _set_exact_attributes(self, n_features: int) -> None:
        """Set the fitted attributes to those of an exact search."""
        self.recall_ = 1.0
        self.n_clusters_ = 0
        self.n_probe_ = 0
        self.cluster_centers_ = np.empty((0, n_features))
        self._shortlist_size = 0
        self._components = None

    def _build_ivf_index(self, points: Points, assignment: ListAssignment, executor: Executor) -> IVFIndex:
        if self._shortlist_size:
            return IVFQuantizedIndex(points, assignment, self._components, executor)
        return IVFFlatIndex(points, assignment, executor)


def _split_rows(n_rows: int, k: int, seed: int) -> tuple[IndexArray, IndexArray]:
    """Shuffle `range(n_rows)`, and return the validation rows and the training rows."""
    preferred_size = int(np.clip(_VALIDATION_NEIGHBORS // k, _MIN_VALIDATION_ROWS, _MAX_VALIDATION_ROWS))
    n_validation_rows = min(preferred_size, max(1, int(_MAX_VALIDATION_FRACTION * n_rows)))
    shuffled_rows = np.random.default_rng(seed).permutation(n_rows)
    return shuffled_rows[:n_validation_rows], shuffled_rows[n_validation_rows:]


def _enhance_lists(
    lists: ListAssignment, exact_index: Index, X: Array, k: int, validation_rows: IndexArray, executor: Executor
) -> tuple[ListAssignment, ListAssignment]:
    """Return `lists` with the `k` neighbors of every row added, and with those of all but `validation_rows`."""
    neighbors = exact_index.search_knn(X, k, executor, self_offset=0)[1]
    final_lists = lists.add_neighbors(neighbors)
    neighbors[validation_rows] = -1
    return final_lists, lists.add_neighbors(neighbors)
