"""The base class of the neighbors estimators: search parameters, the fitted index, and the validation of queries."""

import warnings
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn import clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fastml._core.estimator import Estimator
from fastml._core.large_integers import check_exact_integers, subtract_offsets
from fastml._core.parameters import check_choice, check_integer
from fastml._core.serialization import NUMERIC_DTYPES, check_saved_array
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, Matrix
from fastml._core.validation import check_features, check_metric_domain, copy_c_contiguous
from fastml._search import ALGORITHMS, build_index, resolve_metric
from fastml.neighbors._cluster_index import ClusterIndex

GRAPH_MODES = ("connectivity", "distance")

_PARAMETERS_DOC = """algorithm : {"auto", "brute", "kd_tree", "ball_tree"} or ClusterIndex, default="auto"
        The search algorithm. The named ones give the same exact result, and "auto" selects the fastest for the data.
        A :class:`ClusterIndex` is faster, and finds a stated fraction of the neighbors.
    leaf_size : int, default=30
        The mean number of rows in a tree's leaves is between `leaf_size` and `2 * leaf_size`.
    metric : str or callable, default="minkowski"
        The distance metric. "euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming"
        and "haversine" are compiled. Other scikit-learn metrics, a function of two rows and "precomputed" also work.
    p : float, default=2
        The exponent of the Minkowski metric.
    metric_params : dict, default=None
        Additional keyword arguments of the metric.
    n_jobs : int, default=None
        The number of threads. None means every available core.
    verbose : bool, default=False
        Whether to show a progress bar during searches."""

_ATTRIBUTES_DOC = """effective_metric_ : str or callable
        The metric in use, such as "euclidean" for "minkowski" with p=2.
    effective_metric_params_ : dict
        The keyword arguments of `effective_metric_`.
    index_ : ClusterIndex
        The fitted copy of `algorithm`, if that is a ClusterIndex.
    n_samples_fit_ : int
        The number of training rows.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`, if they were all strings."""

SHARED_DOCSTRING_SECTIONS = {"parameters": _PARAMETERS_DOC, "attributes": _ATTRIBUTES_DOC}


class NeighborsBase(Estimator):
    """Stores the training rows and an index over them. `KNeighborsMixin` and `RadiusNeighborsMixin` add queries."""

    _transient_attributes: ClassVar[tuple[str, ...]] = ("_index",)

    def __init__(
        self,
        algorithm: Any,
        leaf_size: int,
        metric: Any,
        p: float | None,
        metric_params: dict[str, Any] | None,
        n_jobs: int | None,
        verbose: bool,
    ) -> None:
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _fit_index(self, X: ArrayLike, n_neighbors: int | None) -> None:
        """Validate and copy `X`, and build the index that is fastest for searches of `n_neighbors`."""
        k = self._resolve_parameters(n_neighbors)
        executor = self._make_executor()
        self._fit_X = copy_c_contiguous(self._check_rows(X, executor, reset=True), executor)
        self.n_samples_fit_ = self._fit_X.shape[0]
        self._build_index(k)
        if self._index.integer_offsets is not None:
            subtract_offsets(self._fit_X, self._index.integer_offsets)  # Raises unless the shift is exact.
        else:
            check_exact_integers(self._fit_X)

    def _resolve_parameters(self, n_neighbors: int | None) -> int:
        """Validate the search parameters and store their effective values. Return `n_neighbors`, or 1 for None."""
        self.__dict__.pop("index_", None)
        if isinstance(self.algorithm, ClusterIndex):
            self.index_ = clone(self.algorithm)
            self._fit_method = "cluster"
        else:
            check_choice("algorithm, if not a ClusterIndex,", self.algorithm, ALGORITHMS)
            self._fit_method = self.algorithm
        if not isinstance(self.metric_params, dict | None):
            raise TypeError(f"metric_params must be a dict or None; got {self.metric_params!r}.")
        metric_params = self.metric_params or {}
        if "p" in metric_params and self.p is not None:
            message = f"metric_params['p']={metric_params['p']!r} overrides the parameter p={self.p!r}."
            warnings.warn(message, SyntaxWarning, stacklevel=4)
        self.effective_metric_, self.effective_metric_params_ = resolve_metric(self.metric, metric_params, self.p)
        self._fit_leaf_size = check_integer("leaf_size", self.leaf_size, 1)
        return 1 if n_neighbors is None else check_integer("n_neighbors", n_neighbors, 1)

    def _build_index(self, k: int) -> None:
        """Set `_index` to an index over `_fit_X` that is optimized for searches of `k` neighbors."""
        metric = self.effective_metric_
        metric_params = self.effective_metric_params_
        leaf_size = self._fit_leaf_size
        executor = self._make_executor()
        if hasattr(self, "index_"):
            self._index = self.index_._build_or_load_index(self._fit_X, metric, metric_params, leaf_size, k, executor)
        else:
            self._index = build_index(self._fit_X, metric, executor, metric_params, self._fit_method, leaf_size, k)
            self._fit_method = self._index.algorithm

    def _get_default_n_neighbors(self) -> Any:
        """Return the unvalidated number of neighbors of a default search, or None if the estimator has none."""
        return None

    def _check_rows(self, X: ArrayLike, executor: Executor, *, reset: bool) -> Matrix:
        """Return `X` as a validated matrix. `reset` records its features, instead of comparing them."""
        if self.effective_metric_ == "precomputed" and getattr(X, "format", None) in ("bsr", "dia", "dok"):
            raise TypeError(
                "With metric='precomputed', a sparse X must be in csr, csc, coo or lil format, "
                f"which keep distances of 0; got {X.format}."
            )
        X = check_features(self, X, reset=reset, allow_large_integers=True)
        check_metric_domain(X, self.effective_metric_, executor)
        return X

    def _prepare_queries(self, X: ArrayLike) -> tuple[Matrix, Executor]:
        """Return the validated queries, which are the training rows if `X` is None, and the executor of the call."""
        # `check_is_fitted` is too slow to call on every single-row query.
        if not hasattr(self, "_index"):
            check_is_fitted(self, "_index")
        executor = self._make_executor()
        queries = self._fit_X if X is None else self._check_rows(X, executor, reset=False)
        return queries, executor

    def _validate_state(self) -> None:
        shape = self.n_samples_fit_, self.n_features_in_
        dtype = NUMERIC_DTYPES if isinstance(self._fit_X, np.ndarray) else None
        allow_nan = self.effective_metric_ == "nan_euclidean"
        check_saved_array("_fit_X", self._fit_X, shape, dtype, finite=not allow_nan, sparse=True)
        check_integer("min(_fit_X.shape)", min(shape), 1)

    def _rebuild_transient_state(self) -> None:
        # `set_params` may have stored an invalid value after `fit`. The next query rejects it.
        n_neighbors = self._get_default_n_neighbors()
        self._build_index(max(1, int(n_neighbors)) if isinstance(n_neighbors, Integral) else 1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_precomputed = self.metric == "precomputed"
        tags.input_tags.sparse = not isinstance(self.algorithm, ClusterIndex)
        tags.input_tags.pairwise = is_precomputed
        tags.input_tags.positive_only = is_precomputed
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags
