"""Search by a k-d tree or a ball tree."""

from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, IndexArray, Matrix
from fastml._kernels.core.points import Points
from fastml._kernels.search.spatial_tree import SpatialTree
from fastml._kernels.search.tree_search import find_query_cells, search_tree
from fastml._search.brute_force import BruteForceIndex, estimate_radius_result_size, is_exact_scan_cheaper
from fastml._search.index import Index, ReducerFactory, make_knn_reducer_factory

# Few enough to stay in the L2 cache.
_VALUES_PER_TASK = 1 << 17
_MAX_QUERIES_PER_TASK = 2048
# The work of a query is counted as n_dims^2 + the size of its result.
_MIN_PARALLEL_WORK = 2048
_MIN_QUERIES_FOR_SORT = 256
_N_SAMPLE_QUERIES = 24
# A search descends this many binary levels at once, so only every third level needs bounds.
_LEVELS_PER_STEP = 3


class TreeIndex(Index):
    """Exact search by a spatial tree. `algorithm` is "kd_tree" or "ball_tree"."""

    def __init__(self, points: Points, algorithm: str, leaf_size: int, executor: Executor) -> None:
        self.points = points
        self.algorithm = algorithm
        self.n_rows = len(points.array)
        self.tree = build_tree(points, leaf_size, executor, use_balls=algorithm == "ball_tree")

    def reduce_queries(self, queries: Matrix, reducer_factory: ReducerFactory, executor: Executor) -> None:
        query_points = Points(queries, self.points.metric)
        order = self._sort_queries_by_cell(query_points, executor)

        def search_queries(start: int, stop: int) -> None:
            search_tree(reducer_factory.make_reducer(query_points, self.points), self.tree, order[start:stop])
            executor.update_progress(stop - start)

        n_queries = len(order)
        if n_queries * (self.tree.n_dims**2 + reducer_factory.expected_result_size) < _MIN_PARALLEL_WORK:
            chunk_size = n_queries
        else:
            chunk_size = executor.get_chunk_size(n_queries, min(_MAX_QUERIES_PER_TASK, n_queries // 8))
        executor.parallel_for(search_queries, n_queries, chunk_size)

    def select_radius_index(self, queries: Matrix, radii: Float64Array, executor: Executor) -> Index:
        if is_exact_scan_cheaper(self.points, estimate_radius_result_size(self.points, queries, radii)):
            return BruteForceIndex(self.points, executor, keep_panels=False)
        return self

    def estimate_visits_per_query(self, k: int, executor: Executor) -> float:
        """Return the mean number of points and boxes that a search for `k` neighbors visits, over sample rows."""
        sample = self.points.array[:: ceil_div(self.n_rows, _N_SAMPLE_QUERIES)]
        shape = len(sample), k + 1  # Each sample row finds itself too.
        reducer_factory = make_knn_reducer_factory(np.empty(shape), np.empty(shape, np.int64), -1, executor)
        reducer = reducer_factory.make_reducer(Points(sample, self.points.metric), self.points)
        return search_tree(reducer, self.tree, np.arange(len(sample))) / len(sample)

    def _sort_queries_by_cell(self, queries: Points, executor: Executor) -> IndexArray:
        """Return an order of the queries in which consecutive ones visit the same cached leaves."""
        fits_in_cache = self.points.n_points * self.tree.n_dims < _VALUES_PER_TASK // 8
        if queries.n_points < _MIN_QUERIES_FOR_SORT or fits_in_cache:
            return np.arange(queries.n_points)
        cells = np.empty(queries.n_points, np.uint16)
        find_cells = partial(find_query_cells, self.tree, queries, cells)
        executor.parallel_for(find_cells, queries.n_points, 4 * _MAX_QUERIES_PER_TASK)
        return np.argsort(cells, kind="stable")


def build_tree(points: Points, leaf_size: int, executor: Executor, *, use_balls: bool = False) -> SpatialTree:
    """Build a balanced tree whose leaves hold, on average, between `leaf_size` and `2 * leaf_size` points."""
    n_points = points.n_points
    n_dims = points.metric.n_dims
    depth = max(0, (n_points // leaf_size).bit_length() - 1)
    tree = SpatialTree(points.metric, n_points, depth)
    coordinates = np.asarray(tree.columns).T

    def copy_points(start: int, stop: int) -> None:
        points.copy_to(coordinates[start:], start, stop)

    def get_nodes_per_task(level: int) -> int:
        return max(1, (_VALUES_PER_TASK << level) // (n_points * n_dims))

    executor.parallel_for(copy_points, n_points, ceil_div(_VALUES_PER_TASK, n_dims))
    for level in range(depth):
        # A subtree that fits in the cache is completed by one task.
        fits_in_cache = n_points * n_dims <= _VALUES_PER_TASK << level
        executor.parallel_for(partial(tree.split_nodes, level, depth - level if fits_in_cache else 1), 1 << level, 1)
        if fits_in_cache:
            break
    executor.parallel_for(tree.compute_leaf_bounds, 1 << depth, get_nodes_per_task(depth))
    tree.compute_internal_bounds()
    if use_balls:
        for level in range(depth % _LEVELS_PER_STEP, depth + 1, _LEVELS_PER_STEP):
            executor.parallel_for(partial(tree.convert_boxes_to_balls, level), 1 << level, get_nodes_per_task(level))
    return tree
