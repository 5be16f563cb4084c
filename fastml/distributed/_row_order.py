"""Task graph rewrites and checks for shuffles and joins, after which Dask does not guarantee an order of rows.

Dask has no public interface to these tasks, so they are identified by the prefixes of their keys.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task

from fastml._core.typing import ArrayLike
from fastml.distributed._graph import compute, make_partition_tasks, make_task

type Graph = Mapping[Any, Any]

# The tasks of the disk shuffle, which is the default without a client: one write per input partition, and a barrier
# on which the read of each output partition depends. An output has its rows in the order in which the writes ran.
_WRITE_PREFIX = "shuffle-partition-"
_BARRIER_PREFIX = "barrier-"
_READ_PREFIX = "diskshuffle-"
# The column that holds each row's sort key between the write and the read.
_ORDER_COLUMN = "__fastml_input_partition__"
_JOIN_PREFIXES = ("blockwisemerge-", "broadcastjoin-", "hashjoinp2p-")


def has_disk_shuffle(graph: Graph) -> bool:
    """Return whether `graph` contains a shuffle whose order of rows varies between computations."""
    return any(map(_is_write, graph))


def order_disk_shuffles(graph: Graph, *, reverse: bool = False) -> Graph:
    """Return `graph` with the output of each disk shuffle sorted by input partition, as that of other shuffles is.

    The data still passes through the disk, one partition at a time.
    """
    # A task that is no longer a tuple has been optimized, and may be fused with others.
    writes = {key: task for key, task in graph.items() if _is_write(key) and type(task) is tuple}
    tasks = {key: task for key, task in graph.items() if key not in writes}
    write_keys_by_barrier = defaultdict(list)
    for (name, index), (write, input_key, *arguments) in writes.items():
        token = name.removeprefix(_WRITE_PREFIX)
        # The new name marks the shuffle as ordered, in the graphs of lazy results too.
        key = f"ordered-shuffle-write-{token}", index
        tasks[key] = write, (_add_order_column, input_key, -index if reverse else index), *arguments
        write_keys_by_barrier[_BARRIER_PREFIX + token,].append(key)
    for key, task in graph.items():
        if key in write_keys_by_barrier:
            tasks[key] = task[0], write_keys_by_barrier[key]
        elif _get_key_name(key).startswith(_READ_PREFIX) and type(task) is tuple and task[-1] in write_keys_by_barrier:
            tasks[key] = _sort_by_order_column, task
    return tasks


def _is_write(key: Any) -> bool:
    return _WRITE_PREFIX in _get_key_name(key)


def _add_order_column(partition: ArrayLike, sort_key: int) -> ArrayLike:
    return partition.assign(**{_ORDER_COLUMN: np.int32(sort_key)})


def _sort_by_order_column(partition: ArrayLike) -> ArrayLike:
    if _ORDER_COLUMN not in partition:  # An empty output is the frame's meta.
        return partition
    return partition.sort_values(_ORDER_COLUMN, kind="stable").drop(columns=_ORDER_COLUMN)


def check_fixed_row_order(name: str, graph: Graph, keys: Sequence[Any]) -> None:
    """Raise ValueError if the partitions `keys` depend on the order in which a disk shuffle in `graph` writes.

    They do not if the shuffle is followed by a sort on unique values, for example, so both extremes are computed.
    """
    graphs = [order_disk_shuffles(graph, reverse=reverse) for reverse in (False, True)]
    if has_disk_shuffle(graphs[0]) or _hash_partitions(graphs[0], keys) != _hash_partitions(graphs[1], keys):
        raise ValueError(
            f"{name} must have a fixed order of rows, to correspond to lazy results and other arguments; got the "
            "output of a disk shuffle or merge, whose order differs in each computation. Call persist() on the data "
            "frame before selecting its columns, or sort it by a unique column."
        )


def _hash_partitions(graph: Graph, keys: Sequence[Any]) -> list[str]:
    return compute([make_task(_hash_rows, partition) for partition in make_partition_tasks(graph, keys)])


def _hash_rows(partition: ArrayLike) -> str:
    """Return a hash of the values of `partition` that depends on their order, but not on its index."""
    import pandas as pd

    table = partition if hasattr(partition, "iloc") else pd.DataFrame(partition)
    return tokenize(pd.util.hash_pandas_object(table, index=False).to_numpy())


def check_same_joins(graphs: Mapping[str, Graph]) -> None:
    """Raise ValueError if two of `graphs`, by argument name, shuffle the rows of a join into different partitions.

    `to_dask_array` optimizes each selection of columns separately, and the number of partitions can depend on it.
    """
    joins = {name: _describe_joins(graph) for name, graph in graphs.items()}
    joins = {name: description for name, description in joins.items() if description}
    if len(set(joins.values())) > 1:
        partition_counts = {name: sorted(count for _, count in description) for name, description in joins.items()}
        raise ValueError(
            f"{' and '.join(joins)} must have their rows in the same order; got merges that Dask partitions "
            f"differently (partition counts: {partition_counts}). Pass the data frame's columns without "
            "to_dask_array(), or call persist() on the data frame first."
        )


def _describe_joins(graph: Graph) -> frozenset[tuple[str, int]]:
    """Return the method and the number of output partitions of each join in `graph`, if it shuffles rows."""
    task_counts = Counter(_iter_task_names(graph))
    if not any("shuffle" in name or name.startswith(_JOIN_PREFIXES[1:]) for name in task_counts):
        return frozenset()
    return frozenset(
        (name.partition("-")[0], count) for name, count in task_counts.items() if name.startswith(_JOIN_PREFIXES)
    )


def _iter_task_names(graph: Graph) -> Iterator[str]:
    """Yield the name of each task in `graph`, and in the subgraphs of its fused tasks."""
    for key, task in graph.items():
        yield _get_key_name(key)
        if isinstance(task, Task) and task.has_subgraph():
            yield from _iter_task_names(task.args[0])


def _get_key_name(key: Any) -> str:
    """Return the part of `key` that the partitions of one operation have in common."""
    return str(key[0] if isinstance(key, tuple) else key)
