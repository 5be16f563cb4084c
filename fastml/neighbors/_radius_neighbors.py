"""Queries for the training rows within a radius."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix

from fastml._core.parameters import check_choice, check_number
from fastml._core.sparse import make_csr
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray
from fastml._search.radius_results import RadiusResult
from fastml.neighbors._base import GRAPH_MODES, NeighborsBase


class RadiusNeighborsMixin(NeighborsBase):
    """Adds radius queries to an estimator with a `radius` parameter."""

    radius: float | None

    def radius_neighbors(
        self, X: ArrayLike | None = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Find the training rows at a distance of at most `radius` from each query.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None means the training rows, each excluded from its own result.
        radius : float or array-like of shape (n_queries,), default=None
            The maximum distance, for all queries or for each. None means the estimator's setting.
        return_distance : bool, default=True
            Whether to return the distances too.
        sort_results : bool, default=False
            Whether to sort each result by (distance, row index), instead of by row index.

        Returns
        -------
        distances : object ndarray of shape (n_queries,)
            An array of distances for each query. Only returned if `return_distance` is true.
        indices : object ndarray of shape (n_queries,)
            An array of indices into the training rows for each query.
        """
        distances, indices, offsets = self._search_radius(X, radius, sort_results, return_distance)
        if return_distance:
            return _split_by_offsets(distances, offsets), _split_by_offsets(indices, offsets)
        return _split_by_offsets(indices, offsets)

    def radius_neighbors_graph(
        self, X: ArrayLike | None = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> csr_array | csr_matrix:
        """Return the result of :meth:`radius_neighbors` as a sparse graph.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), default=None
            The queries. None means the training rows, each excluded from its own result.
        radius : float or array-like of shape (n_queries,), default=None
            The maximum distance, for all queries or for each. None means the estimator's setting.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the value of an edge is 1 or the distance.
        sort_results : bool, default=False
            Whether to sort each row's edges by (distance, row index), instead of by row index.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Row i has one edge for each neighbor of query i.
        """
        check_choice("mode", mode, GRAPH_MODES)
        distances, indices, offsets = self._search_radius(X, radius, sort_results, mode == "distance")
        values = distances if mode == "distance" else np.ones(len(indices))
        return make_csr(values, indices, offsets, self.n_samples_fit_)

    def _check_radii(self, radius: Any, n_queries: int) -> Float64Array:
        """Return one validated radius per query, from `radius` or, if that is None, from the estimator's setting."""
        if radius is None:
            radius = self.radius
        if np.ndim(radius) == 0:
            return np.broadcast_to(check_number("radius", np.asarray(radius).item(), allow_zero=True), n_queries)
        radii = np.array(radius, np.float64)
        if radii.shape != (n_queries,):
            raise ValueError(f"radius must be a number or have shape ({n_queries},); got shape {radii.shape}.")
        check_number("radius", radii.min(), allow_zero=True)
        return radii

    def _search_radius(self, X: ArrayLike, radius: Any, sort_results: bool, return_distance: bool) -> RadiusResult:
        """Validate the arguments of :meth:`radius_neighbors`, and return the result for all queries."""
        queries, executor = self._prepare_queries(X)
        radii = self._check_radii(radius, queries.shape[0])
        with self._show_progress(executor, len(radii), "query"):
            return self._index.search_radius(
                queries,
                radii,
                executor,
                self_offset=0 if X is None else -1,
                sort_results=sort_results,
                return_distance=return_distance,
            )

    def _search_radius_batches(
        self, X: ArrayLike, radius: Any, sort_results: bool, return_distance: bool
    ) -> Iterator[tuple[slice, RadiusResult]]:
        """Yield the result of `_search_radius` as (query rows, result), in batches of bounded memory."""
        queries, executor = self._prepare_queries(X)
        radii = self._check_radii(radius, queries.shape[0])
        with self._show_progress(executor, len(radii), "query"):
            yield from self._index.search_radius_batches(
                queries,
                radii,
                executor,
                self_offset=0 if X is None else -1,
                sort_results=sort_results,
                return_distance=return_distance,
            )


def _split_by_offsets(values: Array, offsets: IndexArray) -> Array:
    """Return an object array whose element i is `values[offsets[i]:offsets[i + 1]]`."""
    # A memoryview yields Python integers, which slice faster than numpy scalars.
    slices = (values[start:stop] for start, stop in pairwise(offsets.data))
    return np.fromiter(slices, object, len(offsets) - 1)
