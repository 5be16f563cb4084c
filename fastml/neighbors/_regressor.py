"""Regression by the mean target of the nearest training rows."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.base import RegressorMixin

from fastml._core.docstrings import substitute_docstring
from fastml._core.serialization import check_saved_array
from fastml._core.targets import check_targets
from fastml._core.typing import Array, ArrayLike, Float64Array
from fastml.neighbors._base import SHARED_DOCSTRING_SECTIONS
from fastml.neighbors._supervised import SupervisedKNeighborsBase
from fastml.neighbors._ties import Neighborhoods, TargetTable
from fastml.neighbors._weights import check_weights, compute_neighbor_weights

_BYTES_PER_WEIGHT = 8
# A gathered target, and its conversion to float64.
_BYTES_PER_TARGET = 16


@substitute_docstring(SHARED_DOCSTRING_SECTIONS)
class KNeighborsRegressor(RegressorMixin, SupervisedKNeighborsBase):
    """Predict the mean target of each query's k nearest training rows.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of neighbors to average. Rows that tie at the k-th distance share the remaining weight equally.
    weights : {"uniform", "distance"} or callable, default="uniform"
        The weight of each neighbor: 1, 1 / distance, or the result of a function of an array of distances.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.neighbors import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [5]], [10, 20, 90]).predict([[0.4]])
    array([15.])
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store and index the training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The real-valued targets.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_weights(self.weights)
        with self._rollback_on_error():
            self._fit_index(X, self.n_neighbors)
            self._y = check_targets(self, y, self.n_samples_fit_, numeric=True)
            if self._y.dtype.kind not in "biuf":
                raise TypeError(f"y must hold real numbers; got dtype {self._y.dtype}.")
            self._shares_ties = True
            self._prepare_targets()
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the weighted mean of the targets of each query's neighbors.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None means the training rows, each excluded from its own mean.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The predicted targets.
        """
        queries, executor = self._prepare_queries(X)
        k = self._check_n_neighbors(None, X is None)
        targets = self._y.reshape(len(self._y), -1)
        n_outputs = targets.shape[1]
        returns_float32 = targets.dtype == np.float32 and self.weights in ("uniform", None)
        predictions = np.empty((queries.shape[0], n_outputs), np.float32 if returns_float32 else np.float64)
        bytes_per_neighbor = _BYTES_PER_WEIGHT + _BYTES_PER_TARGET * n_outputs
        self_rows = np.arange(len(predictions)) if X is None else None
        for rows, neighborhoods in self._iter_neighborhoods(queries, k, self_rows, executor, bytes_per_neighbor):
            predictions[rows] = self._average_targets(targets, neighborhoods)
        return predictions if self._y.ndim == 2 else predictions[:, 0]

    def _average_targets(self, targets: Array, neighborhoods: Neighborhoods) -> Float64Array:
        """Return the weighted mean of the `targets` of each query's neighbors, of shape (n_queries, n_outputs)."""
        distances, neighbors, omitted_sums = neighborhoods
        neighbor_targets = targets[neighbors].astype(np.float64, copy=False)
        if omitted_sums is not None:
            _average_tied_targets(neighbor_targets, distances, omitted_sums)
        weights = compute_neighbor_weights(self.weights, distances, shares_ties=self._shares_ties, allow_negative=True)
        if weights is None:
            return np.einsum("qko->qo", neighbor_targets) / neighbors.shape[1]
        return np.einsum("qko,qk->qo", neighbor_targets, weights) / weights.sum(axis=1, keepdims=True)

    def _prepare_targets(self) -> None:
        self._targets = TargetTable(partial(_append_ones, self._y))

    def _validate_state(self) -> None:
        super()._validate_state()
        shape = (self.n_samples_fit_, None) if self._y.ndim > 1 else (self.n_samples_fit_,)
        check_saved_array("_y", self._y, shape)


def _append_ones(y: Array) -> csr_array:
    """Return the float64 columns of `y`, followed by a column of ones whose sum counts rows."""
    return csr_array(np.column_stack([y, np.ones(len(y))]).astype(np.float64, copy=False))


def _average_tied_targets(neighbor_targets: Float64Array, distances: Float64Array, omitted_sums: csr_array) -> None:
    """Replace the `neighbor_targets` at each query's k-th distance with the mean of all rows at that distance."""
    sums = omitted_sums.toarray()
    is_tied = (distances == distances[:, -1:]) & (sums[:, -1:] > 0)
    target_sums = sums[:, :-1] + np.einsum("qko,qk->qo", neighbor_targets, is_tied)
    row_counts = sums[:, -1] + is_tied.sum(axis=1)
    query_indices, ranks = np.nonzero(is_tied)
    neighbor_targets[query_indices, ranks] = target_sums[query_indices] / row_counts[query_indices, None]
