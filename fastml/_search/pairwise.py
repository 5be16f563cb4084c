"""All distances between two sets of points, as one matrix or block by block."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._core.arithmetic import ceil_div, round_up
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points
from fastml._kernels.search.cluster_distance_sums import ClusterDistanceSums
from fastml._kernels.search.pairwise import compute_block_exact, compute_block_tiled, copy_upper_to_lower
from fastml._search.index import WORKING_MEMORY_BYTES
from fastml._search.packing import MAX_PANEL_ROWS, MAX_TILE_DIMS, estimate_center_and_scale

# A pair is recomputed unless its norm is this many times its encoding errors, which bounds the relative error of a
# squared norm by 2 / this ratio. In float32, the summation in a difference tile adds at most 6.5e-5.
_MIN_NORM_ERROR_RATIO = 2.0**16
_MIN_DOT_NORM_ERROR_RATIO = {"float32": 2 / 0.95e-4, "float64": 2 / 0.95e-9}
# Below this dimension, writing the result takes longer than either kind of tile.
_MIN_DIMS_FOR_DOT_PRODUCT = 24
# Recomputing this fraction of the pairs costs as much as a difference tile.
_MAX_RECOMPUTE_FRACTION = 1 / 32
# Up to these sizes, packing costs more than computing every distance exactly.
_MAX_UNTILED_QUERIES = 2
_MAX_UNTILED_PAIRS = 1024
# A difference tile is symmetric by itself, and below this dimension faster than copying the upper triangle.
_MIN_DIMS_FOR_TRIANGLE_COPY = 96
# The square of a scale within this bound is a normal float32.
_MAX_SCALE = 2.0**60

# Blocks are large enough to amortize their packing, and small enough to respond to Ctrl-C.
_MAX_BLOCK_SIZE = 2048
_MIN_SYMMETRIC_BLOCK_SIZE = 384
_MIN_STREAMED_BLOCK_SIZE = 256
_MAX_STREAMED_BLOCK_SIZE = 1024
# Work is counted as pairs * (n_dims + `_PAIR_OVERHEAD_DIMS`). Below these amounts, columns are not divided.
_PAIR_OVERHEAD_DIMS = 32
_MIN_PARALLEL_TILED_WORK = 1 << 24
_MIN_PARALLEL_EXACT_WORK = 1 << 18
_CACHED_QUERY_VALUES = 1 << 19


class _TileStage(NamedTuple):
    """A tile kernel to try on a block. It is abandoned if it must recompute too large a fraction of the pairs."""

    encoding: Encoding
    max_recompute_fraction: float


def compute_distance_matrix(queries: Points, points: Points, dtype: type[np.floating], executor: Executor) -> Array:
    """Return the distance from each query to each point. It is exactly symmetric if `queries is points`."""
    distances = np.empty((queries.n_points, points.n_points), dtype)
    n_rows, n_columns = distances.shape
    stages = _make_tile_stages(points, n_rows, distances.dtype.name)
    n_dims = points.metric.n_dims
    copies_triangle = queries is points and (len(stages) != 1 or n_dims >= _MIN_DIMS_FOR_TRIANGLE_COPY)
    block_rows, block_columns = _get_block_shape(distances, n_dims, bool(stages), copies_triangle, executor)
    n_column_blocks = ceil_div(n_columns, block_columns)

    def fill_block(block_index: int, _: int) -> None:
        row_start = block_index // n_column_blocks * block_rows
        column_start = block_index % n_column_blocks * block_columns
        if copies_triangle and column_start < row_start:
            return
        row_stop = min(row_start + block_rows, n_rows)
        column_stop = min(column_start + block_columns, n_columns)
        block = distances[row_start:row_stop, column_start:column_stop]
        _compute_block(queries, points, stages, block, row_start, column_start)
        if copies_triangle:
            copy_upper_to_lower(distances, row_start, row_stop, column_start, column_stop)

    executor.parallel_for(fill_block, ceil_div(n_rows, block_rows) * n_column_blocks, 1)
    return distances


def for_each_distance_block(
    points: Points, block_callback: Callable[[Array, int, int], None], dtype: type[np.floating], executor: Executor
) -> None:
    """Call `block_callback(distances, row_start, column_start)` on the upper triangle of the points' distance matrix.

    The square blocks that contain a given point are visited one at a time, in the order of the other points. The
    blocks do not depend on the number of threads, so neither do sums over them.
    """
    n_points = points.n_points
    n_dims = points.metric.n_dims
    stages = _make_tile_stages(points, n_points, np.dtype(dtype).name)
    if stages:
        max_size: float = max(n_points // 16, _MIN_STREAMED_BLOCK_SIZE)
        max_size = min(max_size, _MAX_STREAMED_BLOCK_SIZE, WORKING_MEMORY_BYTES // (8 * n_dims))
    else:
        max_size = _MAX_STREAMED_BLOCK_SIZE / n_dims**0.5
    block_size = round_up(_get_equal_part_size(n_points, max_size), MAX_PANEL_ROWS)
    n_blocks = ceil_div(n_points, block_size)
    free_buffers: list[Array] = []

    def visit_block(diagonal: int, first_block_row: int, index: int, _: int) -> None:
        block_row = first_block_row + index
        row_start = block_row * block_size
        column_start = (diagonal - block_row) * block_size
        try:
            buffer = free_buffers.pop()
        except IndexError:
            buffer = np.empty(block_size * block_size, dtype)
        n_rows = min(block_size, n_points - row_start)
        n_columns = min(block_size, n_points - column_start)
        block = buffer[: n_rows * n_columns].reshape(n_rows, n_columns)
        _compute_block(points, points, stages, block, row_start, column_start)
        block_callback(block, row_start, column_start)
        free_buffers.append(buffer)

    # No two blocks of an anti-diagonal share a point.
    for diagonal in range(2 * n_blocks - 1):
        first_block_row = max(0, diagonal - n_blocks + 1)
        executor.parallel_for(partial(visit_block, diagonal, first_block_row), diagonal // 2 + 1 - first_block_row, 1)


def compute_cluster_distance_sums(
    points: Points, offsets: IndexArray, dtype: type[np.floating], executor: Executor
) -> tuple[Float64Array, Float64Array]:
    """Return each point's summed distance to its own cluster, and its minimum mean distance to another cluster.

    Cluster c consists of the points in `range(offsets[c], offsets[c + 1])`.
    """
    sums = ClusterDistanceSums(offsets)
    for_each_distance_block(points, sums.add_block, dtype, executor)
    return np.asarray(sums.intra_cluster_sums), np.asarray(sums.min_inter_cluster_means)


def _get_block_shape(
    distances: Array, n_dims: int, is_tiled: bool, is_square: bool, executor: Executor
) -> tuple[int, int]:
    """Return the (rows, columns) of the blocks of `distances` that one task computes."""
    n_rows, n_columns = distances.shape
    if is_tiled:
        max_size: float = min(_MAX_BLOCK_SIZE, WORKING_MEMORY_BYTES // (distances.itemsize * n_dims))
    else:
        max_size = _MAX_BLOCK_SIZE // n_dims**0.5
    if is_square:
        block_size = _get_equal_part_size(n_rows, min(max_size, max(_MIN_SYMMETRIC_BLOCK_SIZE, n_rows // 8)))
        return block_size, block_size

    block_rows = _get_equal_part_size(n_rows, max_size)
    min_parallel_work = _MIN_PARALLEL_TILED_WORK if is_tiled else _MIN_PARALLEL_EXACT_WORK
    if distances.size * (n_dims + _PAIR_OVERHEAD_DIMS) < min_parallel_work:
        return block_rows, n_columns
    max_columns = int(max_size * max_size) // (2 * block_rows)
    block_columns = executor.get_chunk_size(n_columns, max_columns, MAX_PANEL_ROWS if is_tiled else 1)
    if block_columns >= n_columns:
        # So few points are cheap to pack again, and a smaller block of queries stays in the cache.
        max_rows = min(block_rows, max(2 * block_columns, _CACHED_QUERY_VALUES // n_dims))
        block_rows = executor.get_chunk_size(n_rows, max_rows)
    return block_rows, block_columns


def _compute_block(
    queries: Points, points: Points, stages: list[_TileStage], block: Array, row_start: int, column_start: int
) -> None:
    """Fill `block` by the first of `stages` that succeeds, or else by exact distances."""
    bounds = row_start, row_start + block.shape[0], column_start, column_start + block.shape[1]
    for encoding, max_recompute_fraction in stages:
        if compute_block_tiled(queries, points, encoding, block, *bounds, max_recompute_fraction):
            return
    compute_block_exact(queries, points, block, *bounds)


def _get_equal_part_size(length: int, max_size: float) -> int:
    """Return the part size that divides `length` into the minimum number of equal parts of at most `max_size`."""
    return ceil_div(length, ceil_div(length, max(1, int(max_size))))


def _make_tile_stages(points: Points, n_queries: int, precision: str) -> list[_TileStage]:
    """Return the tile kernels to try, fastest first. An empty list means exact distances."""
    metric = points.metric
    is_small = n_queries <= _MAX_UNTILED_QUERIES or n_queries * points.n_points <= _MAX_UNTILED_PAIRS
    if metric.name == "minkowski" or metric.n_dims > MAX_TILE_DIMS or is_small:
        return []
    stages = []
    if metric.has_euclidean_norm and metric.n_dims >= _MIN_DIMS_FOR_DOT_PRODUCT:
        # A square root halves the relative error.
        error_ratio = _MIN_DOT_NORM_ERROR_RATIO[precision] / (2 if metric.name == "euclidean" else 1)
        center, scale = _estimate_float32_transform(points, centered=True)
        encoding = Encoding(f"{precision} dots", metric, center, scale, error_ratio)
        stages.append(_TileStage(encoding, _MAX_RECOMPUTE_FRACTION))
    # Uncentered rows encode exactly, except for normalized rows in float32, which round less when centered.
    if precision == "float64":
        center = np.zeros(metric.n_dims)
        scale = 1.0
    else:
        center, scale = _estimate_float32_transform(points, centered=metric.has_embedding)
    stages.append(_TileStage(Encoding(precision, metric, center, scale, _MIN_NORM_ERROR_RATIO), 1))
    return stages


def _estimate_float32_transform(points: Points, *, centered: bool) -> tuple[Float64Array, float]:
    """Return the result of `estimate_center_and_scale`, with a scale whose square float32 can represent."""
    center, scale = estimate_center_and_scale(points, centered=centered)
    return center, min(max(scale, 1 / _MAX_SCALE), _MAX_SCALE)
