"""The MSTClustering estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClusterMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fastml._core.estimator import Estimator
from fastml._core.large_integers import shift_large_integers
from fastml._core.parameters import check_choice, check_integer, check_number
from fastml._core.serialization import NUMERIC_DTYPES, check_saved_array
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray, Matrix
from fastml._core.validation import (
    check_features,
    check_finite,
    check_sample_weight,
    copy_c_contiguous,
    quantize_weights,
)
from fastml._graph.spanning_tree import MAX_HASH, SpanningTree, build_mst, build_mst_with_zero_weights
from fastml._kernels.graph.cuts import RootedTree
from fastml._search import Index, build_index, is_translation_invariant
from fastml._search.precomputed import check_not_negative
from fastml.cluster._spanning.cluster_count import estimate_n_clusters
from fastml.cluster._spanning.cutting import CutRule, CutSequence

# Larger exponents make the scores underflow.
_MAX_SCORE_EXPONENT = 20


class MSTClustering(ClusterMixin, Estimator):
    """Find clusters of any shape by cutting long minimum-spanning-tree edges that separate large, balanced groups.

    An edge of length W that splits its component of C points into m and n, out of N in total, has the score
    W * (sqrt(2 m n) / C) ** balance_power * (C / N) ** size_power. The edge with the highest score is cut, the two
    new components are rescored, and so on. Duplicate rows are never separated.

    Parameters
    ----------
    n_clusters : int or "auto", default="auto"
        The number of clusters. "auto" selects the number after which the scores drop most, or 1 if the rows are
        unimodal.
    balance_power : float, default=1.5
        The exponent of the balance factor, from 0 to 20. Higher values favor cuts into components of similar size.
    size_power : float, default=1.0
        The exponent of the size factor, from 0 to 20. Higher values favor cuts in large components. Setting both
        powers to 0 gives single linkage.
    min_cluster_size : int or "auto", default="auto"
        The minimum of m and n in a cut, so that outliers join their nearest cluster. 1 allows every cut. "auto" means
        5, but at most a quarter of the mean cluster size, less if no other cut remains, and 1 for single linkage.
    metric : {"euclidean", "manhattan", "cosine", "precomputed"}, default="euclidean"
        The distance that defines the length of an edge.
    n_jobs : int, default=None
        The number of threads. None means every available core.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    labels_ : int32 ndarray of shape (n_samples,)
        The cluster of each row. Labels are in order of decreasing cluster weight, independent of the row order.
    n_clusters_ : int
        The number of clusters.
    edges_ : ndarray of shape (n_samples - 1, 2)
        The row indices of each edge's endpoints, as :func:`minimum_spanning_tree` returns them.
    lengths_ : ndarray of shape (n_samples - 1,)
        The length of each edge.
    cut_edges_ : ndarray of shape (n_cuts,)
        The cuts in order, as indices into `edges_`. The first `n_clusters_ - 1` define the clusters. With "auto",
        the later cuts that were evaluated follow.
    cut_scores_ : ndarray of shape (n_cuts,)
        The score of each cut.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names seen in `fit`, if they were all strings.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from fastml.cluster import MSTClustering
    >>> X, _ = make_moons(500, noise=0.05, random_state=0)
    >>> model = MSTClustering().fit(X)
    >>> model.n_clusters_, model.predict([[0, 1], [-1, 0], [2, 0]]) == model.predict([[0, 1]])
    (2, array([ True,  True, False]))
    """

    _transient_attributes = ("_index",)

    def __init__(
        self,
        n_clusters: int | str = "auto",
        balance_power: float = 1.5,
        size_power: float = 1.0,
        *,
        min_cluster_size: int | str = "auto",
        metric: str = "euclidean",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.balance_power = balance_power
        self.size_power = size_power
        self.min_cluster_size = min_cluster_size
        self.metric = metric
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Build the minimum spanning tree of `X`, and cut it into clusters.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features) or (n_samples, n_samples)
            Dense rows, or a symmetric distance matrix if `metric` is "precomputed".
        y : None
            Ignored. Present for compatibility with scikit-learn.
        sample_weight : array-like of shape (n_samples,), default=None
            The contribution of each row to m, n, C and N. None means 1 each. A row of weight 0 is attached to the
            nearest row of positive weight. For `min_cluster_size`, weights whose mean is below 1 are rescaled to a
            mean of 1.

        Returns
        -------
        self : MSTClustering
            The fitted estimator.
        """
        n_clusters = _check_count_or_auto("n_clusters", self.n_clusters)
        executor = self._make_executor()
        with self._rollback_on_error():
            self._score_exponents = self._check_score_exponents()
            self._min_cluster_size = _check_count_or_auto("min_cluster_size", self.min_cluster_size)
            X = check_features(self, X, reset=True, allow_large_integers=True)
            X_exact = shift_large_integers(X, can_shift=is_translation_invariant(self.metric))
            self._metric = self.metric
            self._weights: Float64Array | None = None
            if sample_weight is not None:
                self._weights = np.array(check_sample_weight(sample_weight, X.shape[0]))
                quantize_weights(self._weights)
            self.edges_, self.lengths_, self._hashes = self._build_tree(X_exact, executor)

            cuts = self._make_cut_sequence()
            if n_clusters is None:
                n_clusters = estimate_n_clusters(cuts, X_exact, self.metric)
            else:
                cuts.cut_into(n_clusters, "n_clusters")
            n_cuts = max(n_clusters, cuts.max_clusters) - 1
            self.n_clusters_ = n_clusters
            self.cut_edges_ = cuts.edges[:n_cuts]
            self.cut_scores_ = cuts.scores[:n_cuts]
            self.labels_ = self._compute_labels(cuts.rooted_tree, cuts.edges[: n_clusters - 1])
            self._fit_X = None if self.metric == "precomputed" else copy_c_contiguous(X, executor)
            self._rebuild_transient_state()
        return self

    def labels_for(self, n_clusters: int) -> NDArray[Any]:
        """Return the labels for another number of clusters, from the fitted tree. The estimator is not modified.

        Parameters
        ----------
        n_clusters : int
            The number of clusters, from 1 to the number of distinct rows.

        Returns
        -------
        labels : int32 ndarray of shape (n_samples,)
            The cluster of each training row.
        """
        check_is_fitted(self, "labels_")
        n_clusters = check_integer("n_clusters", n_clusters, 1)
        n_cuts = n_clusters - 1
        if n_cuts <= len(self.cut_edges_):
            return self._compute_labels(RootedTree(self.edges_), self.cut_edges_[:n_cuts])
        cuts = self._make_cut_sequence()
        cuts.cut_into(n_clusters, "n_clusters")
        return self._compute_labels(cuts.rooted_tree, cuts.edges)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Assign each row of `X` to the cluster of its nearest training row.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features) or (n_queries, n_samples)
            Dense rows, or their distances to the training rows if `metric` is "precomputed".

        Returns
        -------
        labels : int32 ndarray of shape (n_queries,)
            The cluster of each row.
        """
        check_is_fitted(self, "labels_")
        X = check_features(self, X, reset=False, allow_large_integers=is_translation_invariant(self._metric))
        executor = self._make_executor()
        if not isinstance(X, np.ndarray):
            raise TypeError("X must be dense for MSTClustering; got a sparse matrix. Call X.toarray().")
        check_finite(X, executor)
        if self._fit_X is None:
            check_not_negative(X)
        rows, index = self._get_or_build_index(executor)
        if index is None:
            nearest = X[:, rows].argmin(axis=1)
        else:
            _, neighbors = index.search_knn(X, 1, executor)
            nearest = neighbors[:, 0]
        return self.labels_[rows][nearest]

    def _check_score_exponents(self) -> tuple[float, float]:
        """Return the validated (balance_power, size_power)."""
        balance_power = check_number("balance_power", self.balance_power, allow_zero=True)
        size_power = check_number("size_power", self.size_power, allow_zero=True)
        if max(balance_power, size_power) > _MAX_SCORE_EXPONENT:
            raise ValueError(
                f"balance_power and size_power must be at most {_MAX_SCORE_EXPONENT}, or the scores underflow; "
                f"got balance_power={balance_power}, size_power={size_power}."
            )
        return balance_power, size_power

    def _build_tree(self, X: Matrix, executor: Executor) -> SpanningTree:
        """Return the spanning tree of `X`, in which rows of weight 0 are leaves."""
        weighted_rows = self._get_weighted_rows()
        with self._show_progress(executor, X.shape[0] - 1, "edge"):
            if weighted_rows is None:
                return build_mst(X, self.metric, executor)
            return build_mst_with_zero_weights(X, self.metric, weighted_rows, executor)

    def _get_weighted_rows(self) -> IndexArray | None:
        """Return the indices of the rows of positive weight, or None if no row has weight 0."""
        if self._weights is None or self._weights.all():
            return None
        return np.flatnonzero(self._weights)

    def _make_cut_sequence(self) -> CutSequence:
        """Return the cuts of the fitted tree. The edges of zero-weight rows get length 0, so they are never cut."""
        lengths = self.lengths_
        weighted_rows = self._get_weighted_rows()
        if weighted_rows is not None:
            # The edges of zero-weight rows come last.
            n_weighted_edges = len(weighted_rows) - 1
            lengths = np.where(np.arange(len(lengths)) < n_weighted_edges, lengths, 0)
        tree = SpanningTree(self.edges_, lengths, self._hashes)
        return CutSequence(tree, self._weights, CutRule(*self._score_exponents, self._min_cluster_size))

    def _compute_labels(self, rooted_tree: RootedTree, cut_edges: IndexArray) -> Array:
        """Label the components that `cut_edges` leave by decreasing weight, and then by their smallest row hash."""
        components = rooted_tree.label_components(cut_edges)
        min_hashes = np.full(len(cut_edges) + 1, MAX_HASH, np.uint64)
        np.minimum.at(min_hashes, components, self._hashes)
        component_weights = np.bincount(components, self._weights)
        component_labels = np.lexsort((min_hashes, -component_weights)).argsort().astype(np.int32)
        return component_labels.take(components)

    def _get_or_build_index(self, executor: Executor) -> tuple[IndexArray | slice, Index | None]:
        """Return the training rows of positive weight and their index, which is None for precomputed distances."""
        if not self._index:
            weighted_rows = self._get_weighted_rows()
            rows = slice(None) if weighted_rows is None else weighted_rows
            index = None if self._fit_X is None else build_index(self._fit_X[rows], self._metric, executor)
            self._index.append((rows, index))
        return self._index[0]

    def _validate_state(self) -> None:
        check_saved_array("labels_", self.labels_, (None,), np.int32, index_bound=self.n_clusters_)
        n_samples = len(self.labels_)
        n_edges = n_samples - 1
        check_saved_array("edges_", self.edges_, (n_edges, 2), np.int64, index_bound=n_samples)
        check_saved_array("lengths_", self.lengths_, (n_edges,), np.float64)
        check_saved_array("_hashes", self._hashes, (n_samples,), np.uint64)
        check_saved_array("cut_edges_", self.cut_edges_, (None,), np.int64, index_bound=n_edges)
        check_saved_array("cut_scores_", self.cut_scores_, self.cut_edges_.shape, np.float64)
        if self._weights is not None:
            check_saved_array("_weights", self._weights, (n_samples,), np.float64)
        if self._fit_X is not None:
            check_saved_array("_fit_X", self._fit_X, (n_samples, self.n_features_in_), NUMERIC_DTYPES)

    def _rebuild_transient_state(self) -> None:
        # Filled by the first `predict`, which most models never receive. It is a list so that `predict` assigns no
        # attribute, as scikit-learn requires.
        self._index: list[tuple[IndexArray | slice, Index | None]] = []

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_precomputed = self.metric == "precomputed"
        tags.input_tags.pairwise = is_precomputed
        tags.input_tags.positive_only = is_precomputed
        return tags


def _check_count_or_auto(name: str, value: int | str) -> int | None:
    """Return the positive integer `value` of the parameter `name`, or None for "auto"."""
    if isinstance(value, str):
        check_choice(f"{name}, if not an integer,", value, ("auto",))
        return None
    return check_integer(name, value, 1)
