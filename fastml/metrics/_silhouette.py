"""Silhouette coefficients, in memory that is linear in the number of rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.utils import check_random_state

from fastml._core.large_integers import shift_large_integers
from fastml._core.parameters import check_integer, check_n_jobs
from fastml._core.targets import convert_labels, factorize_labels
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray, Matrix
from fastml._core.validation import check_finite, check_matrix, check_radians
from fastml._kernels.core.points import Points
from fastml._search import compute_cluster_distance_sums, is_translation_invariant, make_compiled_metric, resolve_metric
from fastml.metrics._fallback import compute_fallback_silhouettes
from fastml.metrics._pairwise import get_distance_dtype, has_tile_kernel


def silhouette_samples(
    X: ArrayLike, labels: ArrayLike, *, metric: Any = "euclidean", n_jobs: int | None = None, **kwds: Any
) -> NDArray[Any]:
    """Compute the silhouette coefficient of each row, (b - a) / max(a, b).

    Here a is the row's mean distance to the other rows of its cluster, and b is its minimum mean distance to
    another cluster. A row that is alone in its cluster gets 0. Distances are as accurate as those of
    :func:`pairwise_distances`, each pair is computed once, and memory is linear in the number of rows.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The clustered rows, or their distance matrix if `metric` is "precomputed".
    labels : array-like of shape (n_samples,)
        The cluster label of each row. There must be from 2 to n_samples - 1 distinct labels.
    metric : str or callable, default="euclidean"
        The distance metric. Sparse rows, "precomputed" and metrics that are not compiled are passed to scikit-learn.
    n_jobs : int, default=None
        The number of threads. None uses all available cores.
    **kwds
        The metric's parameters, such as `p`.

    Returns
    -------
    ndarray of shape (n_samples,)
        The silhouette coefficients, from -1 to 1.

    Examples
    --------
    >>> from fastml.metrics import silhouette_samples
    >>> silhouette_samples([[0], [1], [5]], ["a", "a", "b"])
    array([0.8 , 0.75, 0.  ])
    """
    executor = Executor(check_n_jobs(n_jobs))
    X, labels = _check_inputs(X, labels, metric)
    n_samples, n_features = X.shape
    compiled_metric = None
    if has_tile_kernel(metric) and not issparse(X):
        compiled_metric = make_compiled_metric(*resolve_metric(metric, kwds), n_features)
    if compiled_metric is None:
        return compute_fallback_silhouettes(X, labels, metric, n_jobs, kwds)
    check_finite(X, executor)
    label_codes = factorize_labels(labels)[1]
    cluster_sizes = np.bincount(label_codes)
    if not 2 <= len(cluster_sizes) < n_samples:
        raise ValueError(
            f"labels must have at least 2 and fewer than n_samples={n_samples} distinct values; "
            f"got {len(cluster_sizes)}."
        )

    order = np.argsort(label_codes, kind="stable")
    points = Points(X, compiled_metric, rows=order)
    cluster_offsets = np.append(0, np.cumsum(cluster_sizes))
    dtype = get_distance_dtype(metric, X, X)
    intra_cluster_distances, inter_cluster_distances = _compute_finite_sums(points, cluster_offsets, dtype, executor)
    n_other_members = np.repeat(cluster_sizes - 1, cluster_sizes)
    intra_cluster_distances /= np.maximum(n_other_members, 1)

    numerators = inter_cluster_distances - intra_cluster_distances
    denominators = np.maximum(intra_cluster_distances, inter_cluster_distances)
    is_defined = (n_other_members > 0) & (denominators > 0)
    silhouettes = np.empty(n_samples, dtype)
    silhouettes[order] = np.divide(numerators, denominators, out=np.zeros(n_samples), where=is_defined)
    return silhouettes


def silhouette_score(
    X: ArrayLike,
    labels: ArrayLike,
    *,
    metric: Any = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    n_jobs: int | None = None,
    **kwds: Any,
) -> float:
    """Compute the mean of :func:`silhouette_samples`.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The clustered rows, or their distance matrix if `metric` is "precomputed".
    labels : array-like of shape (n_samples,)
        The cluster label of each row. There must be from 2 to n_samples - 1 distinct labels.
    metric : str or callable, default="euclidean"
        The distance metric. Sparse rows, "precomputed" and metrics that are not compiled are passed to scikit-learn.
    sample_size : int, default=None
        The size of a random sample of rows to score. None scores all rows.
    random_state : int or RandomState, default=None
        The seed or generator for that sample.
    n_jobs : int, default=None
        The number of threads. None uses all available cores.
    **kwds
        The metric's parameters, such as `p`.

    Returns
    -------
    float
        The mean silhouette coefficient: near 1 for well-separated clusters, and near 0 for overlapping ones.

    Examples
    --------
    >>> from fastml.metrics import silhouette_score
    >>> round(silhouette_score([[0], [1], [9], [10]], [0, 0, 1, 1]), 3)
    0.889
    """
    if sample_size is not None:
        X, labels = _check_inputs(X, labels, metric)
        permutation = check_random_state(random_state).permutation(len(labels))
        sample_indices = permutation[: check_integer("sample_size", sample_size, 1)]
        X = X[sample_indices]
        if metric == "precomputed":
            X = X[:, sample_indices]
        n_clusters = len(factorize_labels(labels)[0])
        labels = labels[sample_indices]
        n_sampled_clusters = len(factorize_labels(labels)[0])
        if n_clusters >= 2 and not 2 <= n_sampled_clusters < len(labels):
            raise ValueError(
                f"The sample must contain at least 2 clusters, one of them with 2 rows; got {n_sampled_clusters} of "
                f"the {n_clusters} clusters with sample_size={sample_size}. Increase sample_size, or pass None."
            )
    return float(silhouette_samples(X, labels, metric=metric, n_jobs=n_jobs, **kwds).mean(dtype=np.float64))


def _compute_finite_sums(
    points: Points, cluster_offsets: IndexArray, dtype: type[np.floating], executor: Executor
) -> tuple[Float64Array, Float64Array]:
    """Return each point's sum of distances to its own cluster, and its minimum mean distance to another.

    Distances are computed in `dtype`, and again in float64 if that overflows.
    """
    for tile_dtype in dict.fromkeys([dtype, np.float64]):
        intra_sums, min_inter_means = compute_cluster_distance_sums(points, cluster_offsets, tile_dtype, executor)
        if np.isfinite(intra_sums).all() and np.isfinite(min_inter_means).all():
            return intra_sums, min_inter_means
    raise ValueError("A sum of distances between the rows of X is too large for float64. Scale X down.")


def _check_inputs(X: ArrayLike, labels: ArrayLike, metric: Any) -> tuple[Matrix, Array]:
    """Return `X` as a matrix and `labels` as a 1-D array, or raise unless each row has one label that is not NaN."""
    X = shift_large_integers(check_matrix(X, allow_large_integers=True), can_shift=is_translation_invariant(metric))
    if metric == "haversine":
        check_radians(X)
    labels = convert_labels(labels, "labels")
    n_samples = X.shape[0]
    if labels.shape not in ((n_samples,), (n_samples, 1)):
        raise ValueError(f"labels must have shape ({n_samples},), one label per row of X; got {labels.shape}.")
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise ValueError(f"labels must not contain NaN; got NaN at index {np.isnan(labels).argmax()}.")
    return X, labels.ravel()
