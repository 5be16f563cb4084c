"""Distances computed by scikit-learn, for the metrics and sparse inputs that have no kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.metrics import DistanceMetric, pairwise_distances
from sklearn.metrics.pairwise import PAIRWISE_BOOLEAN_FUNCTIONS

from fastml._core.arithmetic import ceil_div
from fastml._core.typing import Array, Float64Array, Matrix
from fastml._search.metric_names import get_canonical_metric

# Maps (queries, rows) to the matrix of their distances.
DistanceFunction = Callable[[Matrix, Matrix], Array]

# |q|^2 + |r|^2 - 2 q.r keeps nine digits if it is above this fraction of |q|^2 + |r|^2.
_CANCELLATION_THRESHOLD = 1e-6
_RECOMPUTE_BATCH_VALUES = 1 << 18
# Work is counted in values. The slowest metrics take about 10 ns per value.
_MAX_WORK_PER_CALL = 1 << 25
_PAIR_OVERHEAD_WORK = 8


def get_fallback_distance_function(metric: Any, params: dict[str, Any]) -> DistanceFunction:
    """Return the distance function for a metric name, callable or DistanceMetric, with its keyword `params`."""
    if isinstance(metric, DistanceMetric):
        return lambda queries, rows: metric.pairwise(_to_float64(queries), _to_float64(rows))
    if not callable(metric):
        from sklearn.neighbors import VALID_METRICS  # Slow to import, and seldom needed.

        names = sorted(set().union(*VALID_METRICS.values()))
        if metric not in names:
            raise ValueError(f"metric must be a callable or one of {', '.join(names)}; got {metric!r}.")
        metric = get_canonical_metric(metric)
    if metric == "mahalanobis" and set(params) == {"V"}:
        params = {"VI": np.linalg.inv(params["V"])}
    if metric == "nan_euclidean" and not params:
        return _compute_nan_euclidean

    def convert_rows(X: Matrix) -> Matrix:
        return X.astype(bool) if metric in PAIRWISE_BOOLEAN_FUNCTIONS else _to_float64(X)

    def compute_distances(queries: Matrix, rows: Matrix) -> Array:
        distances = pairwise_distances(convert_rows(queries), convert_rows(rows), metric, **params)
        if metric == "braycurtis":  # Two rows of zeros give 0 / 0.
            distances[np.isnan(distances)] = 0
        return distances

    return compute_distances


def get_max_pairs_per_call(X: Matrix, metric: Any) -> int:
    """Return how many distances between rows like those of `X` scikit-learn computes in a fraction of a second.

    Its compiled loops cannot be interrupted, so larger jobs are divided.
    """
    values_per_row = X.nnz // X.shape[0] if issparse(X) else X.shape[1]
    work_per_pair = values_per_row**2 if metric == "mahalanobis" else values_per_row
    return max(1, _MAX_WORK_PER_CALL // (work_per_pair + _PAIR_OVERHEAD_WORK))


def _compute_nan_euclidean(queries: Array, rows: Array) -> Float64Array:
    """Return scikit-learn's nan_euclidean distances, recomputed from differences where its dot products cancel."""
    queries = queries.astype(np.float64, copy=False)
    rows = rows.astype(np.float64, copy=False)
    distances = pairwise_distances(queries, rows, "nan_euclidean")
    thresholds = np.maximum(_get_min_accurate_distances(queries)[:, None], _get_min_accurate_distances(rows))
    query_indices, row_indices = np.nonzero(distances < thresholds)
    n_features = rows.shape[1]
    batch_size = ceil_div(_RECOMPUTE_BATCH_VALUES, n_features)
    for start in range(0, len(row_indices), batch_size):
        batch_queries = query_indices[start : start + batch_size]
        batch_rows = row_indices[start : start + batch_size]
        mean_squares = np.nanmean(np.square(queries[batch_queries] - rows[batch_rows]), axis=1)
        distances[batch_queries, batch_rows] = np.sqrt(n_features * mean_squares)
    return distances


def _get_min_accurate_distances(X: Float64Array) -> Float64Array:
    """Return, for each row, the distance below which the dot-product formula loses too many digits."""
    return np.sqrt(2 * _CANCELLATION_THRESHOLD * np.nansum(X * X, axis=1))


def _to_float64(X: Matrix) -> Matrix:
    """Convert numeric rows to float64. In float32, scikit-learn's rounding errors would reorder near neighbors."""
    return X if X.dtype == bool else X.astype(np.float64, copy=False)
