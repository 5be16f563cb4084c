"""Boruvka's algorithm, with one search for the nearest point in another component for each kind of input.

Each `mst_from_*` function returns the edges of the tree, as point indices of shape (n_points - 1, 2). Where it takes
`hashes`, those are one uint64 per point, which breaks ties independently of the order of the points.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.graph.forest import BoruvkaForest
from fastml._kernels.graph.kd_tree_boruvka import KDTreeBoruvka
from fastml._search import select_index
from fastml._search.index import check_distance_overflow
from fastml._search.tree import build_tree

_POINTS_PER_TASK = 1 << 16
_POINTS_PER_RELABEL_TASK = 2 * _POINTS_PER_TASK
_LEAVES_PER_SEARCH_TASK = 256
_LEAVES_PER_UPDATE_TASK = 16 * _LEAVES_PER_SEARCH_TASK
_DISTANCES_PER_TASK = 1 << 20

# Coordinates are scaled to just below 2 ** 500. Sums of their squares then stay finite, and the squares of small
# differences are as far from underflow as possible.
_MAX_COORDINATE_EXPONENT = 500
_MAX_DIMS_FOR_SMALL_LEAVES = 3
_SMALL_LEAF_SIZE = 16
_LARGE_LEAF_SIZE = 24
# The number of high bits of a hash that a k-d tree key discards.
_HASH_SHIFT = 15

# The length of each point's neighbor list, and the leaf size if the neighbor search selects a tree.
_N_NEIGHBORS = 8
_INDEX_LEAF_SIZE = 30
# A round has stalled if it leaves more than this fraction of the components.
_STALLED_COMPONENT_FRACTION = 0.9


def mst_from_kd_tree(points: Points, hashes: Array, executor: Executor) -> IndexArray:
    """Return the minimum spanning tree of `points` of at most `MAX_KD_TREE_DIMS` dimensions, by k-d tree searches."""
    n_points = points.n_points
    n_dims = points.metric.n_dims
    coordinates = np.empty((n_points, n_dims))
    executor.parallel_for(
        lambda start, stop: points.copy_to(coordinates[start:], start, stop), n_points, _POINTS_PER_TASK
    )
    _, max_exponent = math.frexp(max(coordinates.max(), -coordinates.min()))
    np.ldexp(coordinates, _MAX_COORDINATE_EXPONENT - max_exponent, out=coordinates)

    coordinate_metric = Metric("euclidean" if points.metric.has_euclidean_norm else "manhattan", n_dims)
    leaf_size = _SMALL_LEAF_SIZE if n_dims <= _MAX_DIMS_FOR_SMALL_LEAVES else _LARGE_LEAF_SIZE
    tree = build_tree(Points(coordinates, coordinate_metric), leaf_size, executor)
    order = np.asarray(tree.order)
    n_leaves = 1 << tree.depth

    forest = BoruvkaForest(_make_kd_tree_keys(hashes.take(order)))
    searcher = KDTreeBoruvka(forest, tree)

    def find_nearest_external(is_stalled: bool) -> None:
        executor.parallel_for(searcher.update_leaf_components, n_leaves, _LEAVES_PER_UPDATE_TASK)
        searcher.update_internal_components()
        executor.parallel_for(searcher.find_nearest_external, n_leaves, _LEAVES_PER_SEARCH_TASK)

    return order.take(_run_boruvka(forest, find_nearest_external, executor))


def mst_from_knn_graph(points: Points, hashes: Array, executor: Executor) -> IndexArray:
    """Return the minimum spanning tree of `points` of any dimension, from their nearest-neighbor lists.

    The index is searched again only when exhausted lists stall the algorithm.
    """
    # Searches break ties by index and the forest by key. In this order, the index can serve as the key.
    order = np.argsort(hashes, kind="stable")
    X = points.get_rows(order)
    n_points = len(X)
    forest = BoruvkaForest(np.arange(n_points))
    k = min(_N_NEIGHBORS, n_points - 1)
    distances, neighbors = select_index(Points(X, points.metric), _INDEX_LEAF_SIZE, k, executor).search_knn(
        X, k, executor.without_progress(), self_offset=0
    )
    check_distance_overflow(distances)
    has_all_edges = False
    scan_neighbor_lists = partial(forest.scan_neighbor_lists, neighbors, distances, has_all_edges)

    def find_nearest_external(is_stalled: bool) -> None:
        executor.parallel_for(scan_neighbor_lists, n_points, _POINTS_PER_TASK)
        if is_stalled:
            _search_other_components(forest, X, points.metric, executor.without_progress())

    return order[_run_boruvka(forest, find_nearest_external, executor)]


def mst_from_graph(neighbors: IndexArray, distances: Float64Array, executor: Executor) -> IndexArray:
    """Return the minimum spanning tree of a connected graph.

    Row i of `neighbors` lists the points adjacent to point i in increasing order, and `distances` the edge lengths.
    """
    n_points = len(neighbors)
    forest = BoruvkaForest(np.arange(n_points))
    has_all_edges = True
    scan_neighbor_lists = partial(forest.scan_neighbor_lists, neighbors, distances, has_all_edges)

    def find_nearest_external(is_stalled: bool) -> None:
        executor.parallel_for(scan_neighbor_lists, n_points, _POINTS_PER_TASK)

    return _run_boruvka(forest, find_nearest_external, executor)


def mst_from_distance_matrix(distances: Array, hashes: Array, executor: Executor) -> IndexArray:
    """Return the minimum spanning tree for precomputed `distances`, which must be symmetric up to rounding."""
    order = np.argsort(hashes, kind="stable")
    forest = BoruvkaForest(np.arange(len(distances)))
    components = np.asarray(forest.components)
    nearest_external = np.asarray(forest.nearest_external)
    candidate_distances = np.asarray(forest.candidate_distances)
    rows_per_task = ceil_div(_DISTANCES_PER_TASK, len(distances))

    def scan_rows(unresolved: IndexArray, start: int, stop: int) -> None:
        queries = unresolved[start:stop]
        is_internal = components[queries, None] == components
        block = np.where(is_internal, np.inf, distances[order[queries]].take(order, axis=1))
        nearest_external[queries] = block.argmin(axis=1)
        candidate_distances[queries] = block.min(axis=1)

    def find_nearest_external(is_stalled: bool) -> None:
        unresolved = _find_unresolved_points(forest)
        executor.parallel_for(partial(scan_rows, unresolved), len(unresolved), rows_per_task)

    return order[_run_boruvka(forest, find_nearest_external, executor)]


def _make_kd_tree_keys(hashes: Array) -> IndexArray:
    """Return a distinct key for each point: bits of its entry in `hashes`, with its index in the low bits."""
    index_mask = (1 << len(hashes).bit_length()) - 1
    hash_bits = (hashes << _HASH_SHIFT).view(np.int64) & ~index_mask
    return hash_bits | np.arange(len(hashes))


def _run_boruvka(
    forest: BoruvkaForest, find_nearest_external: Callable[[bool], None], executor: Executor
) -> IndexArray:
    """Merge the components of `forest` until one remains, and return its edges.

    Each round calls `find_nearest_external(is_stalled)`, whose argument is whether the last round merged too few.
    """
    n_points = len(forest.components)
    is_stalled = False
    while forest.n_components > 1:
        previous_n_components = forest.n_components
        find_nearest_external(is_stalled)
        forest.merge_components()
        executor.parallel_for(forest.relabel_components, n_points, _POINTS_PER_RELABEL_TASK)
        executor.parallel_for(forest.invalidate_internal_edges, n_points, _POINTS_PER_TASK)
        executor.update_progress(previous_n_components - forest.n_components)
        is_stalled = forest.n_components > _STALLED_COMPONENT_FRACTION * previous_n_components
    return np.asarray(forest.edges)


def _find_unresolved_points(forest: BoruvkaForest) -> IndexArray:
    """Return the points whose nearest external point is unknown, and that may have their component's shortest edge."""
    upper_bounds = np.asarray(forest.upper_bounds)[np.asarray(forest.components)]
    is_unknown = np.asarray(forest.nearest_external) < 0
    return np.flatnonzero(is_unknown & (np.asarray(forest.candidate_distances) <= upper_bounds))


def _search_other_components(forest: BoruvkaForest, X: Array, metric: Metric, executor: Executor) -> None:
    """Find the nearest external point of the unresolved points of `forest`, whose rows are `X`.

    The range of component labels is bisected repeatedly, and each half is searched for the unresolved points of the
    other, so no pair within one component is compared. The largest component needs no queries, because the others'
    edges connect it.
    """
    components = np.asarray(forest.components)
    nearest_external = np.asarray(forest.nearest_external)
    candidate_distances = np.asarray(forest.candidate_distances)
    is_query = np.zeros(len(X), bool)
    is_query[_find_unresolved_points(forest)] = True
    is_query &= components != np.bincount(components).argmax()
    candidate_distances[is_query] = np.inf

    def update_nearest_external(queries: IndexArray, targets: IndexArray) -> None:
        index = select_index(Points(X[targets], metric), _INDEX_LEAF_SIZE, 1, executor)
        distances, neighbors = index.search_knn(X[queries], 1, executor)
        distances = check_distance_overflow(distances[:, 0])
        neighbors = targets[neighbors[:, 0]]
        is_closer = distances < candidate_distances[queries]
        wins_tie = (distances == candidate_distances[queries]) & (neighbors < nearest_external[queries])
        is_better = is_closer | wins_tie
        nearest_external[queries[is_better]] = neighbors[is_better]
        candidate_distances[queries[is_better]] = distances[is_better]

    # Each entry is a range of component labels, with the rows of those components.
    stack = [(range(forest.n_components), np.arange(len(X)))]
    while stack:
        labels, rows = stack.pop()
        middle = (labels.start + labels.stop) // 2
        is_lower = components[rows] < middle
        lower_rows = rows[is_lower]
        upper_rows = rows[~is_lower]
        for half_labels, half_rows, other_rows in (
            (range(labels.start, middle), lower_rows, upper_rows),
            (range(middle, labels.stop), upper_rows, lower_rows),
        ):
            queries = half_rows[is_query[half_rows]]
            if len(queries):
                update_nearest_external(queries, other_rows)
                if len(half_labels) > 1:
                    stack.append((half_labels, half_rows))
