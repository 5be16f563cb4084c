"""The selection of a `KMeansDataset` for local rows."""

import math

from scipy.sparse import issparse

from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, Matrix
from fastml._search.packing import MAX_TILE_DIMS
from fastml.cluster._kmeans.dataset import KMeansDataset
from fastml.cluster._kmeans.dense import DenseDataset
from fastml.cluster._kmeans.dot_product import DotProductDataset

# A sparse matrix is clustered faster as a dense array if it has at most this many cells per nonzero, or in total.
_MAX_CELLS_PER_NONZERO = 8
_MAX_CELLS_ALWAYS_DENSE = 1 << 14


def make_dataset(X: Matrix, weights: Float64Array, executor: Executor, *, deduplicate: bool) -> KMeansDataset:
    """Return the dataset that suits the density and shape of `X`. `deduplicate` applies only to `DenseDataset`."""
    if issparse(X) and math.prod(X.shape) <= max(_MAX_CELLS_PER_NONZERO * X.nnz, _MAX_CELLS_ALWAYS_DENSE):
        X = X.toarray()
    if issparse(X) or X.shape[1] > MAX_TILE_DIMS:
        return DotProductDataset(X, weights, executor)
    return DenseDataset(X, weights, executor, deduplicate=deduplicate)
