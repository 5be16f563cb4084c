"""The KMeans estimator."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from fastml._core.estimator import Estimator
from fastml._core.parameters import check_bool, check_choice, check_integer, check_number
from fastml._core.serialization import FLOAT_DTYPES, check_saved_array
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, Float64Array, Matrix
from fastml._core.validation import check_features, check_finite, check_matrix, check_sample_weight
from fastml.cluster._canopy_base import check_dense
from fastml.cluster._kmeans.canopy_initialization import find_canopy_centers
from fastml.cluster._kmeans.dataset import KMeansDataset
from fastml.cluster._kmeans.dataset_factory import make_dataset
from fastml.cluster._kmeans.initialization import init_centers
from fastml.cluster._kmeans.lloyd import compute_weighted_norm, run_lloyd
from fastml.cluster._kmeans.tolerance import estimate_max_deviation

# A later run replaces the best one only if it improves on it by more than this relative rounding error.
_MIN_RELATIVE_IMPROVEMENT = 1e-12
# The value of n_init="auto" for init="random" or a callable, as in scikit-learn.
_AUTO_N_INIT = 10


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """k-means clustering by exact Lloyd iterations.

    The result for a seed does not depend on the number of threads.

    Parameters
    ----------
    n_clusters : int or "canopy", default=8
        The number of clusters. "canopy" takes both that number and the initial centers from the clusters that
        :class:`DensityCanopy` finds. An outlier that would displace one of those centers gets its own.
    init : {"k-means++", "random"}, array-like of shape (n_clusters, n_features) or callable, default="k-means++"
        The initialization method, or the initial centers. A callable takes (X, n_clusters, random_state) and
        returns the initial centers.
    n_init : int or "auto", default="auto"
        The number of initializations. The run with the lowest inertia is kept. "auto" is 10 for "random" or a
        callable, and otherwise 1.
    max_iter : int, default=300
        The maximum number of iterations per initialization.
    tol : float, default=1e-4
        Stop when the sum of squared center shifts is at most this fraction of the mean variance of the features.
        A high quantile of the distances between rows bounds that variance, so that outliers cannot inflate it.
    verbose : bool or int, default=0
        Whether to show progress bars.
    random_state : int or RandomState, default=None
        The seed or generator for the initialization.
    copy_x : bool, default=True
        Accepted for compatibility with scikit-learn. X is never modified.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Accepted for compatibility with scikit-learn. Both values give the same result, and both use bounds to skip
        distance computations.
    n_jobs : int, default=None
        The number of threads. None uses all available cores.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centers: float32 for float32 data, and otherwise float64.
    labels_ : int32 ndarray of shape (n_samples,)
        The index of each row's nearest center.
    inertia_ : float
        The weighted sum of squared distances from the rows to their nearest centers.
    n_clusters_ : int
        The number of centers.
    n_iter_ : int
        The number of iterations of the run that was kept.
    n_features_in_ : int
        The number of features seen during :meth:`fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if they were all strings.

    Examples
    --------
    >>> from fastml.cluster import KMeans
    >>> model = KMeans(2, random_state=0).fit([[0], [2], [10], [12]])
    >>> model.cluster_centers_.ravel(), model.inertia_
    (array([11.,  1.]), 4.0)
    """

    def __init__(
        self,
        n_clusters: int | str = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: bool | int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        n_jobs: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.n_jobs = n_jobs

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the cluster centers.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to cluster.
        y : None
            Ignored. Accepted for compatibility with pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            The nonnegative weight of each row. A weight of 2 counts a row twice. None gives each row a weight of 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_choice("algorithm", self.algorithm, ("lloyd", "elkan"))
        check_bool("copy_x", self.copy_x)
        max_iter = check_integer("max_iter", self.max_iter, 1)
        tol = check_number("tol", self.tol, allow_zero=True)
        rng = check_random_state(self.random_state)
        executor = self._make_executor()
        with self._rollback_on_error():
            X, dataset = self._make_training_dataset(X, sample_weight, executor)
            n_clusters, init = self._resolve_n_clusters_and_init(X, dataset, executor)
            max_deviation = estimate_max_deviation(dataset) if tol > 0 else 0.0
            dtype = np.float32 if X.dtype == np.float32 else np.float64
            best = None
            for _ in range(self._resolve_n_init(init)):
                if isinstance(init, str):
                    with self._show_progress(executor, n_clusters, "center"):
                        initial_centers = self._init_centers(dataset, init, n_clusters, rng)
                else:
                    user_centers = init(X, n_clusters, random_state=rng) if callable(init) else init
                    initial_centers = _check_init_centers(user_centers, (n_clusters, X.shape[1]))
                with self._show_progress(executor, max_iter, "iteration"):
                    result = run_lloyd(
                        dataset.make_lloyd_state(initial_centers), max_iter, dtype, executor, tol, max_deviation
                    )
                if best is None or result.sqrt_inertia < best.sqrt_inertia * (1 - _MIN_RELATIVE_IMPROVEMENT):
                    best = result
            assert best is not None
            self.cluster_centers_ = best.centers
            self.labels_ = best.labels
            self.n_iter_ = best.n_iter
            self.inertia_ = best.sqrt_inertia * best.sqrt_inertia
            self.n_clusters_ = n_clusters
        if best.n_nonempty_clusters < n_clusters:
            warnings.warn(
                f"Only {best.n_nonempty_clusters} of the {n_clusters} clusters are nonempty. "
                "X may have fewer distinct rows than n_clusters.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> NDArray[Any]:
        """Compute the cluster centers, and return `labels_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to cluster.
        y : None
            Ignored. Accepted for compatibility with pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            The nonnegative weight of each row. None gives each row a weight of 1.

        Returns
        -------
        int32 ndarray of shape (n_samples,)
            The index of each row's nearest center.
        """
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(
        self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> NDArray[Any]:
        """Compute the cluster centers, and return the distance from each row to each of them.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to cluster and transform.
        y : None
            Ignored. Accepted for compatibility with pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            The nonnegative weight of each row. None gives each row a weight of 1.

        Returns
        -------
        ndarray of shape (n_samples, n_clusters)
            The euclidean distances.
        """
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Assign each row to its nearest center. A tie goes to the lower index.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to assign.

        Returns
        -------
        int32 ndarray of shape (n_samples,)
            The index of each row's nearest center.
        """
        dataset, _ = self._make_query_dataset(X)
        return dataset.assign_labels(np.ascontiguousarray(self.cluster_centers_, np.float64))

    def transform(self, X: ArrayLike) -> NDArray[Any]:
        """Compute the distance from each row to each center.

        The distances are as accurate as those of :func:`fastml.metrics.pairwise_distances`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to transform.

        Returns
        -------
        ndarray of shape (n_samples, n_clusters)
            The euclidean distances: float32 if both X and the centers are float32, and otherwise float64.
        """
        dataset, input_dtype = self._make_query_dataset(X)
        output_dtype = np.float32 if input_dtype == self.cluster_centers_.dtype == np.float32 else np.float64
        return dataset.compute_distance_matrix(np.ascontiguousarray(self.cluster_centers_, output_dtype))

    def score(self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the negative inertia of X, so that a higher score is better.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to score.
        y : None
            Ignored. Accepted for compatibility with pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            The nonnegative weight of each row. None gives each row a weight of 1.

        Returns
        -------
        float
            The negative weighted sum of squared distances from the rows to their nearest centers.
        """
        dataset, _ = self._make_query_dataset(X, sample_weight)
        centers = np.ascontiguousarray(self.cluster_centers_, np.float64)
        sqrt_inertia = compute_weighted_norm(dataset.compute_min_distances(centers), dataset.weights)
        return -sqrt_inertia * sqrt_inertia

    def _resolve_n_clusters_and_init(self, X: Matrix, dataset: Any, executor: Executor) -> tuple[int, Any]:
        """Validate and return `n_clusters` and `init`. For n_clusters="canopy", compute both from `X`."""
        if self.init is None or np.isscalar(self.init):
            check_choice("init, if not an array or a callable,", self.init, ("k-means++", "random"))
        if isinstance(self.n_clusters, str):
            check_choice("n_clusters, if not an integer,", self.n_clusters, ("canopy",))
            if not (isinstance(self.init, str) and self.init == "k-means++"):
                raise ValueError(
                    "init must be 'k-means++', its default, because n_clusters='canopy' selects the initial centers; "
                    f"got {self.init!r}."
                )
            rows, weights = self._get_canopy_rows(X, dataset)
            with self._show_progress(executor, int(np.count_nonzero(weights)), "row"):
                centers = find_canopy_centers(dataset, rows, weights, executor)
            return len(centers), centers
        n_clusters = check_integer("n_clusters", self.n_clusters, 1)
        if n_clusters > X.shape[0]:
            raise ValueError(f"n_clusters must be at most n_samples={X.shape[0]}; got {n_clusters}.")
        return n_clusters, self.init

    def _get_canopy_rows(self, X: Matrix, dataset: Any) -> tuple[Matrix, Float64Array]:
        """Return the local rows and weights for n_clusters="canopy". The distributed estimator overrides this."""
        check_dense(X)
        return X, dataset.row_weights

    def _resolve_n_init(self, init: Any) -> int:
        """Validate `n_init`, and return the number of runs for `init`. An array of centers runs once."""
        init_is_array = not (isinstance(init, str) or callable(init))
        if isinstance(self.n_init, str):
            check_choice("n_init, if not an integer,", self.n_init, ("auto",))
            return 1 if init_is_array or init == "k-means++" else _AUTO_N_INIT
        n_init = check_integer("n_init", self.n_init, 1)
        if n_init > 1 and init_is_array:
            warnings.warn(
                f"The initial centers are fixed, so k-means runs once instead of n_init={n_init} times.",
                RuntimeWarning,
                stacklevel=3,
            )
        return 1 if init_is_array else n_init

    def _make_training_dataset(self, X: ArrayLike, sample_weight: ArrayLike, executor: Executor) -> tuple[Matrix, Any]:
        """Return the validated `X`, and a `KMeansDataset`. The distributed estimator overrides this."""
        X = check_features(self, X, reset=True)
        check_finite(X, executor)
        weights = check_sample_weight(sample_weight, X.shape[0])
        return X, make_dataset(X, weights, executor, deduplicate=True)

    def _init_centers(self, dataset: Any, method: str, n_clusters: int, rng: np.random.RandomState) -> Float64Array:
        """Sample `n_clusters` initial centers from `dataset`. The distributed estimator overrides this."""
        return init_centers(dataset, method, n_clusters, rng)

    def _make_query_dataset(self, X: ArrayLike, sample_weight: ArrayLike = None) -> tuple[KMeansDataset, np.dtype]:
        """Validate `X` against the fitted model, and return it as a dataset with one point per row, and its dtype."""
        if not hasattr(self, "cluster_centers_"):
            check_is_fitted(self, "cluster_centers_")
        X = check_features(self, X, reset=False)
        executor = self._make_executor()
        check_finite(X, executor)
        weights = check_sample_weight(sample_weight, X.shape[0])
        return make_dataset(X, weights, executor, deduplicate=False), X.dtype

    def _validate_state(self) -> None:
        n_clusters = check_integer("n_clusters_", self.n_clusters_, 1)
        check_saved_array("cluster_centers_", self.cluster_centers_, (n_clusters, self.n_features_in_), FLOAT_DTYPES)
        if self.labels_ is not None:  # A distributed fit saves no labels.
            check_saved_array("labels_", self.labels_, (None,), np.int32, index_bound=self.n_clusters_)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _check_init_centers(init: ArrayLike, expected_shape: tuple[int, int]) -> Float64Array:
    """Return a dense float64 copy of `init`, or raise unless it is finite and has `expected_shape`."""
    init = check_matrix(init, "init")
    if init.shape != expected_shape:
        raise ValueError(f"init must have shape (n_clusters, n_features) = {expected_shape}; got {init.shape}.")
    check_finite(init, Executor(1), "init")
    return np.array(init.toarray() if issparse(init) else init, np.float64, order="C")
