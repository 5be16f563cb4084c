"""Neighbors estimators without targets: searches and graphs."""

from typing import Any, Self

from scipy.sparse import csr_array, csr_matrix
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastml._core.docstrings import substitute_docstring
from fastml._core.parameters import check_choice, check_integer, check_number
from fastml._core.typing import ArrayLike
from fastml.neighbors._base import GRAPH_MODES, SHARED_DOCSTRING_SECTIONS
from fastml.neighbors._kneighbors import KNeighborsMixin
from fastml.neighbors._radius_neighbors import RadiusNeighborsMixin


@substitute_docstring(SHARED_DOCSTRING_SECTIONS)
class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin):
    """Find the k nearest training rows, or all training rows within a radius.

    Parameters
    ----------
    n_neighbors : int, default=5
        The default number of neighbors for :meth:`kneighbors`.
    radius : float, default=1.0
        The default radius for :meth:`radius_neighbors`.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.neighbors import NearestNeighbors
    >>> NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [9, 9]]).kneighbors([[3, 0]])
    (array([[3., 4.]]), array([[0, 1]]))
    """

    def __init__(
        self,
        *,
        n_neighbors: int | None = 5,
        radius: float | None = 1.0,
        algorithm: Any = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        super().__init__(algorithm, leaf_size, metric, p, metric_params, n_jobs, verbose)
        self.radius = radius

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Store and index the training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : ignored
            Accepted for compatibility with pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        if self.radius is not None:
            check_number("radius", self.radius, allow_zero=True)
        with self._rollback_on_error():
            self._fit_index(X, self.n_neighbors)
        return self


@substitute_docstring(SHARED_DOCSTRING_SECTIONS)
class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KNeighborsMixin):
    """Transform rows into a sparse graph of their k nearest training rows.

    The graph is an input for estimators that take `metric="precomputed"`, such as t-SNE, Isomap and DBSCAN.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether the value of an edge is the distance or 1.
    n_neighbors : int, default=5
        The number of edges per row. `mode="distance"` adds one, because a training row is its own nearest neighbor.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.neighbors import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [5]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: Any = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        super().__init__(algorithm, leaf_size, metric, p, metric_params, n_jobs, verbose)
        self.mode = mode

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Store and index the training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : ignored
            Accepted for compatibility with pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_choice("mode", self.mode, GRAPH_MODES)
        with self._rollback_on_error():
            self._fit_index(X, self._get_edges_per_row())
            self._n_features_out = self.n_samples_fit_
        return self

    def transform(self, X: ArrayLike) -> csr_array | csr_matrix:
        """Return the graph from each row of `X` to its nearest training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            The queries.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Row i has one edge for each neighbor of query i.
        """
        n_edges = self._get_edges_per_row()
        # `kneighbors_graph` raises the error for an unfitted estimator.
        if self.mode == "distance" and hasattr(self, "n_samples_fit_") and n_edges > self.n_samples_fit_:
            raise ValueError(
                f"n_neighbors must be less than n_samples={self.n_samples_fit_}, since mode='distance' adds one; "
                f"got {self.n_neighbors}."
            )
        return self.kneighbors_graph(X, n_edges, self.mode)

    def _get_edges_per_row(self) -> int:
        return check_integer("n_neighbors", self.n_neighbors, 1) + (self.mode == "distance")
