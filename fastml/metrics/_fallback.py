"""scikit-learn's distance matrices and silhouettes, in calls that are short enough for Ctrl-C."""

import math
from itertools import product
from typing import Any

import numpy as np
import sklearn.metrics
from scipy.sparse import issparse
from sklearn import config_context

from fastml._core.threads import Executor
from fastml._core.typing import Array, Matrix
from fastml._search.fallback_metrics import get_max_pairs_per_call


def compute_fallback_distances(X: Matrix, Y: Matrix, metric: Any, params: dict[str, Any], executor: Executor) -> Array:
    """Return scikit-learn's `pairwise_distances(X, Y, metric, **params)`, computed in square blocks."""
    max_pairs = get_max_pairs_per_call(X, metric)
    if metric == "precomputed" or X.shape[0] * Y.shape[0] <= max_pairs:
        return sklearn.metrics.pairwise_distances(X, Y, metric, **params)
    if Y is X and not issparse(X):
        params = _add_data_dependent_parameters(X, metric, params)
    block_size = math.isqrt(max_pairs)

    def compute_block(rows: slice, columns: slice) -> Array:
        # scikit-learn sets the diagonal to 0 only if it receives one matrix.
        is_diagonal = Y is X and rows == columns
        return sklearn.metrics.pairwise_distances(X[rows], None if is_diagonal else Y[columns], metric, **params)

    dtype = compute_block(slice(1), slice(1)).dtype
    distances = np.empty((X.shape[0], Y.shape[0]), dtype)
    block_starts = product(range(0, X.shape[0], block_size), range(0, Y.shape[0], block_size))
    blocks = [(row, column) for row, column in block_starts if Y is not X or row <= column]

    def fill_block(index: int, _: int) -> None:
        rows, columns = (slice(start, start + block_size) for start in blocks[index])
        block = compute_block(rows, columns)
        distances[rows, columns] = block
        if Y is X and rows != columns:
            distances[columns, rows] = block.T

    executor.parallel_for(fill_block, len(blocks), 1)
    return distances


def compute_fallback_silhouettes(
    X: Matrix, labels: Array, metric: Any, n_jobs: int | None, params: dict[str, Any]
) -> Array:
    """Return scikit-learn's `silhouette_samples`, with a working memory that makes its chunks of rows small."""
    n_samples = X.shape[0]
    max_pairs = get_max_pairs_per_call(X[:, :1] if metric == "precomputed" else X, metric)
    row_megabytes = 8 * n_samples / 2**20
    with config_context(working_memory=(max_pairs // n_samples + 1) * row_megabytes):
        return sklearn.metrics.silhouette_samples(X, labels, metric=metric, n_jobs=n_jobs, **params)


def _add_data_dependent_parameters(X: Array, metric: Any, params: dict[str, Any]) -> dict[str, Any]:
    """Return `params` with the defaults that scikit-learn estimates from `X`, so that all blocks share them."""
    if metric == "seuclidean" and "V" not in params:
        return {**params, "V": np.var(X, axis=0, ddof=1)}
    if metric == "mahalanobis" and "VI" not in params:
        return {**params, "VI": np.linalg.inv(np.cov(X.T)).T}
    return params
