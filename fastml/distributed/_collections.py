"""Conversion of the Dask collections of one call to a single task graph, so that their rows correspond."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import dask.array
import numpy as np
from dask.base import collections_to_expr, is_dask_collection
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from fastml._core.typing import ArrayLike
from fastml.distributed._graph import Delayed, compute, make_partition_tasks, make_task
from fastml.distributed._row_order import (
    check_fixed_row_order,
    check_same_joins,
    has_disk_shuffle,
    order_disk_shuffles,
)


@dataclass(frozen=True)
class Partitions:
    """The row partitions of a Dask `collection`, as `tasks` that can share a graph with those of other collections.

    `count_rows` returns the row count of each. Unknown counts are computed once, for all collections of the graph.
    """

    collection: ArrayLike
    tasks: list[Delayed]
    count_rows: Callable[[], list[int]]
    has_known_row_counts: bool

    @property
    def ndim(self) -> int:
        return self.collection.ndim


def is_dask(data: ArrayLike) -> bool:
    """Return whether `data` is a Dask array, data frame or series, or the `Partitions` of one."""
    if isinstance(data, Partitions):
        return True
    return is_dask_collection(data) and hasattr(data, "to_delayed") and hasattr(data, "ndim")


def unify_collections(**arguments: ArrayLike) -> list[ArrayLike]:
    """Return the values of `arguments`, with Dask collections converted to `Partitions` of one task graph.

    Their rows correspond within one `compute` or `persist`. If the argument `X` is local, nothing is converted.
    """
    if not is_dask(arguments["X"]):
        return list(arguments.values())
    collections = {name: value for name, value in arguments.items() if is_dask(value) and value.ndim}
    has_local_rows = any(not is_dask(value) and _is_per_row(value) for value in arguments.values())
    return list((arguments | _make_partitions(collections, require_fixed_order=has_local_rows)).values())


def to_partitions(data: ArrayLike, name: str) -> Partitions:
    """Return the `Partitions` of `data`, the argument `name`, which must have a fixed order unless it is unified."""
    return data if isinstance(data, Partitions) else _make_partitions({name: data}, require_fixed_order=True)[name]


def _is_per_row(value: Any) -> bool:
    """Return whether the local argument `value` has one entry per row, unlike None, a radius or a column name."""
    return not isinstance(value, str) and np.iterable(value)


def _make_partitions(collections: Mapping[str, ArrayLike], *, require_fixed_order: bool) -> dict[str, Partitions]:
    """Optimize `collections` together, so that they share their common tasks, and return the partitions of each."""
    frames = {name: data for name, data in collections.items() if not isinstance(data, dask.array.Array)}
    # Each partition must contain whole rows.
    arrays = {
        name: data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
        for name, data in collections.items()
        if name not in frames
    }
    keys = {name: list(flatten(array.__dask_keys__())) for name, array in arrays.items()}
    graphs = {name: array.dask for name, array in arrays.items()}
    if frames:
        expression = collections_to_expr(list(frames.values())).optimize()
        keys.update(zip(frames, expression.__dask_keys__(), strict=True))
        graphs[" and ".join(frames)] = HighLevelGraph.from_collections(expression._name, expression.__dask_graph__())
    if len(graphs) > 1:
        check_same_joins(graphs)
    graph: Any = HighLevelGraph.merge(*graphs.values())
    all_keys = [key for name in collections for key in keys[name]]
    if has_disk_shuffle(graph):
        ordered_graph = order_disk_shuffles(graph)
        # Separate graphs have separate copies of a shuffle, which agree only if they can be ordered.
        if require_fixed_order or (len(graphs) > 1 and has_disk_shuffle(ordered_graph)):
            check_fixed_row_order(" and ".join(collections), graph, all_keys)
        graph = ordered_graph
    if arrays:
        graph = dask.array.optimize(graph, all_keys)

    task_by_key = dict(zip(all_keys, make_partition_tasks(graph, all_keys), strict=True))
    tasks = {name: [task_by_key[key] for key in keys[name]] for name in collections}
    known_counts = {name: list(array.chunks[0]) for name, array in arrays.items() if not np.isnan(array.shape[0])}
    count_all_rows = cache(partial(_count_all_rows, tasks, known_counts))
    return {
        name: Partitions(data, tasks[name], lambda name=name: count_all_rows()[name], name in known_counts)  # type: ignore[misc]
        for name, data in collections.items()
    }


def _count_all_rows(tasks: dict[str, list[Delayed]], known_counts: dict[str, list[int]]) -> dict[str, list[int]]:
    """Return the row counts of the partitions `tasks` of each argument, computing those not in `known_counts`."""
    names = [name for name in tasks if name not in known_counts]
    row_counts = iter(compute([make_task(count_rows, task) for name in names for task in tasks[name]]))
    return known_counts | {name: [next(row_counts) for _ in tasks[name]] for name in names}


def count_rows(block: ArrayLike) -> int:
    return block.shape[0]
