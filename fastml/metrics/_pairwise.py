"""The distance matrix between two sets of rows."""

from typing import Any

import numpy as np
import sklearn.metrics
from numpy.typing import NDArray
from scipy.sparse import issparse

from fastml._core.containers import convert_to_input_namespace
from fastml._core.large_integers import check_exact_integers, find_integer_offsets, has_large_integers, subtract_offsets
from fastml._core.parameters import check_n_jobs
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Matrix
from fastml._core.validation import check_finite, check_matrix, check_radians
from fastml._kernels.core.points import Points
from fastml._search import (
    SparseIndex,
    compute_distance_matrix,
    get_canonical_metric,
    is_compiled,
    is_translation_invariant,
    make_compiled_metric,
    resolve_metric,
)
from fastml.metrics._fallback import compute_fallback_distances


def pairwise_distances(
    X: ArrayLike, Y: ArrayLike | None = None, metric: Any = "euclidean", *, n_jobs: int | None = None, **kwds: Any
) -> NDArray[Any]:
    """Compute the distance from each row of X to each row of Y.

    For a compiled metric on dense rows, and for euclidean and cosine distances on sparse rows, identical rows give
    exactly 0, and the relative error is at most 1e-4 in a float32 result and 1e-9 in a float64 result,
    however far the data lies from the origin. The cosine distance from a row of zeros to every other row is 1.
    All other cases are passed to :func:`sklearn.metrics.pairwise_distances`.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples_X, n_features)
        The first set of rows.
    Y : array-like or sparse matrix of shape (n_samples_Y, n_features), default=None
        The second set of rows. None means X.
    metric : str or callable, default="euclidean"
        The distance metric. The compiled metrics are "euclidean", "sqeuclidean", "manhattan", "chebyshev",
        "minkowski", "cosine" and "hamming".
    n_jobs : int, default=None
        The number of threads. None uses all available cores.
    **kwds
        The metric's parameters, such as `p`.

    Returns
    -------
    ndarray of shape (n_samples_X, n_samples_Y)
        The distances: float32 for euclidean and cosine distances between float32 inputs, and otherwise float64.

    Examples
    --------
    >>> from fastml.metrics import pairwise_distances
    >>> pairwise_distances([[1e9, 0], [1e9 + 3, 4]])
    array([[0., 5.],
           [5., 0.]])
    """
    executor = Executor(check_n_jobs(n_jobs))
    if callable(metric):
        # The rows can be any objects, and Python code is interruptible.
        return sklearn.metrics.pairwise_distances(X, Y, metric, n_jobs=n_jobs, **kwds)
    X_checked, Y_checked = _check_inputs(X, Y, metric)
    distances = _compute_compiled_distances(X_checked, Y_checked, metric, kwds, executor)
    if distances is None:
        distances = compute_fallback_distances(X_checked, Y_checked, metric, kwds, executor)
    return convert_to_input_namespace(distances, X)


def _compute_compiled_distances(
    X: Matrix, Y: Matrix, metric: Any, kwds: dict[str, Any], executor: Executor
) -> Array | None:
    """Return the distance matrix of validated rows, or None if no kernel supports `metric` with `kwds` on them."""
    metric_params = dict(kwds)
    # The compiled metrics always require finite input. Any other value of this option is passed to scikit-learn.
    if metric_params.get("ensure_all_finite") is True:
        del metric_params["ensure_all_finite"]
    is_squared = _is_euclidean(metric) and bool(metric_params.pop("squared", False))
    effective_metric = "sqeuclidean" if is_squared else metric
    if not has_tile_kernel(effective_metric) or "ensure_all_finite" in metric_params:
        return None

    check_finite(X, executor)
    if Y is not X:
        check_finite(Y, executor, "Y")
    dtype = get_distance_dtype(metric, X, Y)
    if issparse(X) or issparse(Y):
        if metric_params or not _is_dot_product_metric(metric):
            return None
        index = SparseIndex(Y, "cosine" if metric == "cosine" else "euclidean", executor)
        distances = index.compute_distance_matrix(X, dtype, executor)
        if Y is X:  # Otherwise the cosine distance from a row of zeros to itself would be 1.
            np.fill_diagonal(distances, 0)
        return np.square(distances, out=distances) if is_squared else distances
    compiled_metric = make_compiled_metric(*resolve_metric(effective_metric, metric_params), Y.shape[1])
    if compiled_metric is None:
        return None
    points = Points(Y, compiled_metric)
    return compute_distance_matrix(points if Y is X else Points(X, compiled_metric), points, dtype, executor)


def has_tile_kernel(metric: Any) -> bool:
    """Return whether the tile kernels compute `metric`. Haversine has no tile, and scikit-learn's is as accurate."""
    return is_compiled(metric) and metric != "haversine"


def get_distance_dtype(metric: str, X: Matrix, Y: Matrix) -> type[np.floating]:
    """Return the dtype that scikit-learn gives the distances between `X` and `Y` under `metric`."""
    return np.float32 if X.dtype == Y.dtype == np.float32 and _is_dot_product_metric(metric) else np.float64


def _is_euclidean(metric: Any) -> bool:
    return get_canonical_metric(metric) == "euclidean"


def _is_dot_product_metric(metric: Any) -> bool:
    """Return whether `metric` is euclidean or cosine, which can be computed from dot products."""
    return _is_euclidean(metric) or metric == "cosine"


def _check_inputs(X: ArrayLike, Y: ArrayLike, metric: Any) -> tuple[Matrix, Matrix]:
    """Return `X` and `Y` as matrices that are exact in float64. They are one object if `Y` is None or `X`."""
    is_symmetric = Y is None or Y is X
    X = check_matrix(X, allow_large_integers=True)
    Y = X if is_symmetric else check_matrix(Y, "Y", allow_large_integers=True)
    if X.shape[1] != Y.shape[1] and metric != "precomputed":
        raise ValueError(f"Y must have {X.shape[1]} features, as X does; got {Y.shape[1]}.")
    offsets = None
    if is_translation_invariant(metric) and not (issparse(X) or issparse(Y)):
        offsets = find_integer_offsets(Y if has_large_integers(Y) else X)

    def prepare_rows(rows: Matrix, name: str) -> Matrix:
        if offsets is not None:
            return subtract_offsets(rows, offsets, name)
        check_exact_integers(rows, name)
        if metric == "haversine":
            check_radians(rows, name)
        return rows

    X = prepare_rows(X, "X")
    return X, X if is_symmetric else prepare_rows(Y, "Y")
