"""The results of a radius search, whose sizes are known only after the search."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.search.radius_reducer import RadiusReducer

# The output is allocated for the size extrapolated from the batches so far, times this margin. Pages that are never
# written use no memory.
_EXTRAPOLATION_MARGIN = 1.2
# The extrapolation is capped at `_MAX_GROWTH_FACTOR * size + _MAX_EXTRA_CAPACITY` entries.
_MAX_GROWTH_FACTOR = 1.5
_MAX_EXTRA_CAPACITY = 1 << 26


class RadiusResult(NamedTuple):
    """The neighbors of query i are `indices[offsets[i]:offsets[i + 1]]`, as in a CSR matrix."""

    # Empty if the distances were not requested.
    distances: Float64Array
    indices: IndexArray
    offsets: IndexArray


class PendingRadiusResults:
    """The reducers of one batch of queries, which hold its results until they are copied out."""

    def __init__(
        self, radii: Float64Array, self_offset: int, sort_results: bool, return_distance: bool, executor: Executor
    ) -> None:
        self.radii = radii
        self.self_offset = self_offset
        self.sort_results = sort_results
        self.return_distance = return_distance
        self.executor = executor
        self.counts = np.empty(len(radii), np.int64)
        self.reducers: list[RadiusReducer] = []

    def make_reducer(self, queries: Points | None, points: Points | None) -> RadiusReducer:
        """Create and retain a reducer, which writes the result size of each of its queries to `counts`."""
        reducer = RadiusReducer(
            queries,
            points,
            self.self_offset,
            self.executor.check_cancelled,
            self.radii,
            self.counts,
            self.sort_results,
            self.return_distance,
        )
        self.reducers.append(reducer)
        return reducer


def concatenate_radius_results(
    batches: Iterable[PendingRadiusResults], n_queries: int, executor: Executor
) -> RadiusResult:
    """Move the results of consecutive batches, of `n_queries` queries in total, out of their reducers."""
    distances = np.empty(0)
    indices = np.empty(0, np.int64)
    offsets = np.zeros(n_queries + 1, np.int64)
    start = 0
    for batch in batches:
        stop = start + len(batch.counts)
        offsets[start + 1 : stop + 1] = offsets[start] + np.cumsum(batch.counts)
        size = offsets[stop]
        if size > len(indices):
            extrapolated_size = _EXTRAPOLATION_MARGIN * size * n_queries / stop
            capacity = int(min(extrapolated_size, _MAX_GROWTH_FACTOR * size + _MAX_EXTRA_CAPACITY))
            indices = resize_array(indices, capacity)
            if batch.return_distance:
                distances = resize_array(distances, capacity)
        _drain_reducers(batch, offsets[start:stop], distances, indices, executor)
        start = stop
    indices.resize(offsets[-1], refcheck=False)
    distances.resize(min(len(distances), len(indices)), refcheck=False)
    return RadiusResult(distances, indices, offsets)


def resize_array(values: Array, size: int) -> Array:
    """Return a 1-D array of `size` elements that starts with `values`, which must not have views."""
    if not len(values):  # `resize` would write zeros to every page.
        return np.empty(size, values.dtype)
    values.resize(size, refcheck=False)
    return values


def _drain_reducers(
    batch: PendingRadiusResults, offsets: IndexArray, distances: Float64Array, indices: IndexArray, executor: Executor
) -> None:
    """Copy each reducer's results to the output arrays, and free the reducer."""

    def drain_reducer(start: int, stop: int) -> None:
        batch.reducers.pop().copy_to(offsets, distances if batch.return_distance else None, indices)

    executor.parallel_for(drain_reducer, len(batch.reducers), 1)
