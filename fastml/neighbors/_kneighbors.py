"""Queries for the k nearest training rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix

from fastml._core.parameters import check_choice, check_integer
from fastml._core.sparse import make_csr
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, Float64Array, IndexArray, Matrix
from fastml._search.index import SearchParameters, check_distance_overflow
from fastml.neighbors._base import GRAPH_MODES, NeighborsBase


class KNeighborsMixin(NeighborsBase):
    """Adds k-nearest queries to an estimator with an `n_neighbors` parameter."""

    n_neighbors: Any

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find each query's nearest training rows, sorted by (distance, row index).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None means the training rows, each excluded from its own result.
        n_neighbors : int, default=None
            The number of neighbors per query. None means the estimator's setting.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : float64 ndarray of shape (n_queries, n_neighbors)
            The distance to each neighbor. Only returned if `return_distance` is true.
        indices : int64 ndarray of shape (n_queries, n_neighbors)
            The index of each neighbor in the training rows.
        """
        queries, executor = self._prepare_queries(X)
        k = self._check_n_neighbors(n_neighbors, X is None)
        indices = np.empty((queries.shape[0], k), np.int64)
        distances = np.empty(indices.shape) if return_distance else None
        for _ in self._search_knn_batches(queries, k, X is None, executor, distances=distances, indices=indices):
            pass
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> csr_array | csr_matrix:
        """Return the result of :meth:`kneighbors` as a sparse graph.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None means the training rows, each excluded from its own result.
        n_neighbors : int, default=None
            The number of neighbors per query. None means the estimator's setting.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the value of an edge is 1 or the distance.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Row i has one edge for each neighbor of query i.
        """
        check_choice("mode", mode, GRAPH_MODES)
        queries, executor = self._prepare_queries(X)
        k = self._check_n_neighbors(n_neighbors, X is None)
        values = np.ones((queries.shape[0], k))
        index_dtype = np.int32 if self.n_samples_fit_ <= np.iinfo(np.int32).max else np.int64
        indices = np.empty(values.shape, index_dtype)
        distances = values if mode == "distance" else None
        for rows, _, neighbors in self._search_knn_batches(queries, k, X is None, executor, distances=distances):
            indices[rows] = neighbors
        indptr = np.arange(0, values.size + 1, k)
        return make_csr(values.ravel(), indices.ravel(), indptr, self.n_samples_fit_)

    def _get_default_n_neighbors(self) -> Any:
        """Return the k of a query that passes `n_neighbors=None`."""
        return self.n_neighbors

    def _check_n_neighbors(self, n_neighbors: int | None, query_is_train: bool) -> int:
        """Return `n_neighbors`, or the default for None, and raise if there are too few training rows for it."""
        k = check_integer("n_neighbors", self._get_default_n_neighbors() if n_neighbors is None else n_neighbors, 1)
        if k > self.n_samples_fit_ - query_is_train:
            n_samples = f"n_samples={self.n_samples_fit_}"
            if query_is_train:
                raise ValueError(
                    f"n_neighbors must be less than {n_samples}, since each row is excluded from its own result; "
                    f"got {k}."
                )
            raise ValueError(f"n_neighbors must be at most {n_samples}; got {k}.")
        return k

    def _get_search_parameters(self, k: int) -> SearchParameters | None:
        """Return the approximate-search settings of `index_` for `k` neighbors, or None for an exact search."""
        return self.index_._get_search_parameters(k) if hasattr(self, "index_") else None

    def _search_knn_batches(
        self,
        queries: Matrix,
        k: int,
        query_is_train: bool,
        executor: Executor,
        *,
        distances: Float64Array | None = None,
        indices: IndexArray | None = None,
    ) -> Iterator[tuple[slice, Float64Array, IndexArray]]:
        """Yield (query rows, distances, indices) for each batch of `queries`, and raise if a distance overflows.

        `distances` and `indices` are filled if given.
        Call this in the `for` statement itself, so that an exception in the loop closes the progress bar at once.
        """
        index = self._index
        batches = index.search_knn_batches(
            queries,
            k,
            executor,
            self_offset=0 if query_is_train else -1,
            params=self._get_search_parameters(k),
            distances=distances,
            indices=indices,
        )
        with self._show_progress(executor, queries.shape[0], "query"):
            for rows, batch_distances, batch_indices in batches:
                if index.has_compiled_metric:
                    check_distance_overflow(batch_distances[:, -1])
                yield rows, batch_distances, batch_indices
