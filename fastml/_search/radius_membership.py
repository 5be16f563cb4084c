"""The points within one common radius of each of several centers."""

from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.radius_membership import count_members, list_members, mark_members
from fastml._search.index import WORKING_MEMORY_BYTES
from fastml._search.index_factory import build_index
from fastml._search.packing import MAX_TILE_DIMS, make_assignment_encodings
from fastml._search.radius_results import resize_array

# With more centers, building an index over the points is faster than a bitmap.
_MAX_CENTERS_WITHOUT_INDEX = 4096
_MIN_POINTS_PER_TASK = 2048
_MAX_WORK_PER_TASK = 1 << 26
_BITS_PER_TASK = 1 << 20
_BITS_PER_WORD = 64
# Refining this fraction of the pairs takes as long as a finer filter.
_MAX_REFINE_FRACTION = 0.03


def find_radius_members(
    points: Points, centers: Float64Array, radius: float, executor: Executor
) -> tuple[Array, IndexArray]:
    """Return (indices, offsets): the points within `radius` of center c are `indices[offsets[c]:offsets[c + 1]]`.

    Each center's indices are sorted.
    """
    if len(centers) > _MAX_CENTERS_WITHOUT_INDEX or points.metric.n_dims > MAX_TILE_DIMS:
        index = build_index(np.ascontiguousarray(points.array), points.metric.name, executor)
        result = index.search_radius(centers, np.full(len(centers), radius), executor, return_distance=False)
        return result.indices, result.offsets

    indices = np.empty(0, np.int32 if points.n_points < 2**31 else np.int64)
    offsets = np.zeros(len(centers) + 1, np.int64)
    centers_per_bitmap = max(1, 8 * WORKING_MEMORY_BYTES // points.n_points)
    centers_per_task = ceil_div(_BITS_PER_TASK, points.n_points)
    for start in range(0, len(centers), centers_per_bitmap):
        batch = Points(centers[start : start + centers_per_bitmap], points.metric)
        stop = start + batch.n_points
        bitmap = _compute_membership_bitmap(points, batch, radius, executor)
        counts = np.empty(len(bitmap), np.int64)
        executor.parallel_for(partial(count_members, bitmap, counts), len(bitmap), 8 * centers_per_task)
        offsets[start + 1 : stop + 1] = offsets[start] + np.cumsum(counts)
        indices = resize_array(indices, int(offsets[stop]))
        executor.parallel_for(partial(list_members, bitmap, offsets[start:], indices), len(bitmap), centers_per_task)
    return indices, offsets


def _compute_membership_bitmap(points: Points, centers: Points, radius: float, executor: Executor) -> Array:
    """Return a row of uint64 words per center, with one bit set for each point within `radius`."""
    bitmap = np.zeros((centers.n_points, ceil_div(points.n_points, _BITS_PER_WORD)), np.uint64)
    encodings = make_assignment_encodings(points)
    encoding = encodings[0]

    def mark_chunk(start: int, stop: int) -> None:
        nonlocal encoding
        n_refined = mark_members(points, encoding, centers, radius, bitmap, start, stop)
        if n_refined > _MAX_REFINE_FRACTION * centers.n_points * (stop - start):
            encoding = encodings[-1]

    chunk_size = max(points.n_points // (8 * executor.n_threads), _MIN_POINTS_PER_TASK)
    chunk_size = min(chunk_size, _MAX_WORK_PER_TASK // (centers.n_points * encoding.row_words))
    # No two tasks may write to the same word.
    executor.parallel_for(mark_chunk, points.n_points, (chunk_size // _BITS_PER_WORD + 1) * _BITS_PER_WORD)
    return bitmap
