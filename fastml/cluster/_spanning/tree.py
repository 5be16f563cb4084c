"""The public function that returns a minimum spanning tree."""

import numpy as np
from numpy.typing import NDArray

from fastml._core.large_integers import shift_large_integers
from fastml._core.parameters import check_n_jobs
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike
from fastml._core.validation import check_matrix
from fastml._graph.spanning_tree import build_mst
from fastml._search import is_translation_invariant


def minimum_spanning_tree(
    X: ArrayLike, metric: str = "euclidean", *, n_jobs: int | None = None
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Compute the exact minimum spanning tree: the edges of least total length that connect all rows.

    Duplicate rows are connected by edges of length 0. Ties between equal lengths are broken by the rows' values, so
    shuffling the rows gives the same tree.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples, n_samples)
        Dense rows, or a symmetric distance matrix if `metric` is "precomputed".
    metric : {"euclidean", "manhattan", "cosine", "precomputed"}, default="euclidean"
        The distance that defines the length of an edge.
    n_jobs : int, default=None
        The number of threads. None means every available core.

    Returns
    -------
    edges : int64 ndarray of shape (n_samples - 1, 2)
        The row indices of each edge's endpoints. The edges are not sorted.
    lengths : ndarray of shape (n_samples - 1,)
        The length of each edge.

    Examples
    --------
    >>> from fastml.cluster import minimum_spanning_tree
    >>> edges, lengths = minimum_spanning_tree([[0, 0], [3, 4], [3, 5]])
    >>> sorted(map(sorted, edges.tolist())), float(lengths.sum())
    ([[0, 1], [1, 2]], 6.0)
    """
    X = shift_large_integers(check_matrix(X, allow_large_integers=True), can_shift=is_translation_invariant(metric))
    tree = build_mst(X, metric, Executor(check_n_jobs(n_jobs)))
    return tree.edges, tree.lengths
