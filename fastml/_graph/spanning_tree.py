"""Construction of the exact minimum spanning tree of a set of rows."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from fastml._core.arithmetic import ceil_div
from fastml._core.parameters import check_choice
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml._core.validation import check_finite
from fastml._graph.boruvka import mst_from_distance_matrix, mst_from_kd_tree, mst_from_knn_graph
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.graph.kd_tree_boruvka import MAX_KD_TREE_DIMS
from fastml._kernels.search.pairwise import compute_paired_distances
from fastml._search import build_index
from fastml._search.duplicates import find_first_occurrences
from fastml._search.index import check_distance_overflow
from fastml._search.precomputed import check_not_negative, check_square

METRICS = ("euclidean", "manhattan", "cosine", "precomputed")
MAX_HASH = np.iinfo(np.uint64).max

# The kernels store point indices as int32.
_MAX_ROWS = 2**31 - 1
# The k-d tree's squared distances underflow if an edge is shorter than this fraction of the largest coordinate.
# The nearest-neighbor search has no such limit.
_MIN_KD_TREE_RELATIVE_LENGTH = 1e-290

_EDGE_VALUES_PER_TASK = 1 << 19
# The fixed cost of computing one edge length, as a number of coordinates.
_OVERHEAD_VALUES_PER_EDGE = 8
_DISTANCES_PER_TASK = 1 << 18

# Precomputed distances may contain rounding errors. The absolute tolerance is relative to the first row's median.
_SYMMETRY_RELATIVE_TOLERANCE = 1e-3
_SYMMETRY_ABSOLUTE_TOLERANCE = 1e-6
# The tolerance for the diagonal, as a multiple of the absolute tolerance for symmetry.
_DIAGONAL_TOLERANCE_FACTOR = 1e4
# 2 ** 64 divided by the golden ratio, as in Fibonacci hashing.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


class SpanningTree(NamedTuple):
    """A tree with one vertex per row."""

    # Row indices, of shape (n_rows - 1, 2).
    edges: IndexArray
    lengths: Float64Array
    # One uint64 per row that depends only on the row's values. It breaks ties independently of the row order.
    hashes: Array


def build_mst(X: Matrix, metric: str, executor: Executor, *, allow_kd_tree: bool = True) -> SpanningTree:
    """Validate `X` and `metric`, and return the minimum spanning tree of the rows of `X`.

    Each duplicate row is connected to its first occurrence by an edge of length 0.
    """
    _check_input(X, metric, executor)
    if metric == "precomputed":
        return _build_precomputed_mst(X, executor)

    if X.dtype.kind == "f":
        # Adding 0 converts -0.0 to 0.0, so that equal rows have equal bytes.
        X = np.add(X, X.dtype.type(0), order="C")
    points = Points(X, Metric(metric, X.shape[1]))
    first_occurrences, hashes = find_first_occurrences(X, executor)
    duplicates = np.flatnonzero(first_occurrences != np.arange(len(X)))
    use_kd_tree = allow_kd_tree and points.metric.n_dims <= MAX_KD_TREE_DIMS
    find_edges = mst_from_kd_tree if use_kd_tree else mst_from_knn_graph
    if not len(duplicates) and len(X) > 1:
        edges = find_edges(points, hashes, executor)
    else:
        edges = np.column_stack([first_occurrences[duplicates], duplicates])
        distinct_rows = np.delete(np.arange(len(X)), duplicates)
        executor.update_progress(len(duplicates))
        if len(distinct_rows) > 1:
            distinct_edges = find_edges(points.select(distinct_rows), hashes[distinct_rows], executor)
            edges = np.concatenate([distinct_rows[distinct_edges], edges])
    lengths = compute_edge_lengths(points, edges, executor)
    if use_kd_tree and _exceeds_kd_tree_range(X, lengths):
        return build_mst(X, metric, executor, allow_kd_tree=False)
    return SpanningTree(edges, lengths, hashes)


def build_mst_with_zero_weights(X: Matrix, metric: str, weighted_rows: IndexArray, executor: Executor) -> SpanningTree:
    """Return the minimum spanning tree of `weighted_rows`, with each other row of `X` attached to the nearest of them.

    The edges that attach the other rows come last.
    """
    _check_input(X, metric, executor)
    zero_weight_rows = np.delete(np.arange(len(X)), weighted_rows)
    if metric == "precomputed":
        check_square(X)
        tree = build_mst(X[np.ix_(weighted_rows, weighted_rows)], metric, executor)
        distances = X[np.ix_(zero_weight_rows, weighted_rows)]
        nearest_distances = distances.min(axis=1)
        nearest_indices = distances.argmin(axis=1)
    else:
        X_weighted = X[weighted_rows]
        tree = build_mst(X_weighted, metric, executor)
        search_executor = executor.without_progress()
        index = build_index(X_weighted, metric, search_executor)
        nearest_distances, nearest_indices = index.search_knn(X[zero_weight_rows], 1, search_executor)
    executor.update_progress(len(zero_weight_rows))

    hashes = np.full(len(X), MAX_HASH, np.uint64)
    hashes[weighted_rows] = tree.hashes
    attachment_edges = np.column_stack([weighted_rows[nearest_indices.ravel()], zero_weight_rows])
    edges = np.concatenate([weighted_rows[tree.edges], attachment_edges])
    return SpanningTree(edges, np.append(tree.lengths, nearest_distances), hashes)


def compute_edge_lengths(points: Points, edges: IndexArray, executor: Executor) -> Float64Array:
    """Return the exact distance between the two `points` of each of the `edges`, or raise if one overflows."""
    lengths = np.empty(len(edges))
    edges_per_task = ceil_div(_EDGE_VALUES_PER_TASK, points.metric.n_dims + _OVERHEAD_VALUES_PER_EDGE)
    executor.parallel_for(partial(compute_paired_distances, points, edges, lengths), len(edges), edges_per_task)
    return check_distance_overflow(lengths)


def _check_input(X: Matrix, metric: str, executor: Executor) -> None:
    """Raise unless `metric` is supported and `X` is dense, finite and within the row limit."""
    check_choice("metric", metric, METRICS)
    if issparse(X):
        raise TypeError(
            "X must be dense for a spanning tree; got a sparse matrix. Reduce its dimension, or call X.toarray()."
        )
    if len(X) > _MAX_ROWS:
        raise ValueError(f"X must have fewer than 2^31 rows for a spanning tree; got {len(X):,}.")
    check_finite(X, executor)


def _exceeds_kd_tree_range(X: Array, lengths: Float64Array) -> bool:
    """Return whether one of the nonzero `lengths` is too small, relative to `X`, for the k-d tree to be exact."""
    min_length = lengths.min(initial=np.inf, where=lengths > 0)
    max_magnitude = max(float(X.max()), -float(X.min()))
    return bool(min_length < _MIN_KD_TREE_RELATIVE_LENGTH * max_magnitude)


def _build_precomputed_mst(distances: Array, executor: Executor) -> SpanningTree:
    """Validate the matrix `distances`, and return its minimum spanning tree."""
    check_square(distances)
    n_rows = len(distances)
    hashes = np.empty(n_rows, np.uint64)
    absolute_tolerance = _SYMMETRY_ABSOLUTE_TOLERANCE * float(np.quantile(distances[0], 0.5, method="higher"))

    def check_and_hash_rows(start: int, stop: int) -> None:
        # Adding 0 converts -0.0 to 0.0.
        block = distances[start:stop].astype(np.float64) + 0
        _check_distance_block(block, distances[:, start:stop].T, start, absolute_tolerance)
        # A sum of the entries' hashes is independent of the column order.
        bits = block.view(np.uint64)
        hashes[start:stop] = (((bits ^ (bits >> 32)) * _HASH_MULTIPLIER) >> 16).sum(axis=1)

    executor.parallel_for(check_and_hash_rows, n_rows, ceil_div(_DISTANCES_PER_TASK, n_rows))
    edges = mst_from_distance_matrix(distances, hashes, executor)
    lengths = distances[edges[:, 0], edges[:, 1]].astype(np.float64)
    return SpanningTree(edges, lengths, hashes)


def _check_distance_block(block: Float64Array, transposed: Array, first_row: int, absolute_tolerance: float) -> None:
    """Raise unless `block` is non-negative, close to `transposed`, and close to 0 on the diagonal of the matrix.

    `block` holds consecutive rows of the matrix from `first_row` on, and `transposed` the same rows of its transpose.
    """
    check_not_negative(block)
    is_asymmetric = np.abs(block - transposed) > _SYMMETRY_RELATIVE_TOLERANCE * block + absolute_tolerance
    if is_asymmetric.any():
        offset, column = np.argwhere(is_asymmetric)[0]
        row = first_row + offset
        raise ValueError(
            f"X must be symmetric for metric='precomputed'; got X[{row}, {column}]={block[offset, column]} "
            f"and X[{column}, {row}]={transposed[offset, column]}."
        )
    diagonal = block.diagonal(first_row)
    if (diagonal > _DIAGONAL_TOLERANCE_FACTOR * absolute_tolerance).any():
        raise ValueError(
            f"X must be 0 on the diagonal for metric='precomputed'; got {diagonal.max()}. "
            "Pass distances, not similarities."
        )
