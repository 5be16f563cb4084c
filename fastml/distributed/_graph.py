"""Helpers that build and run the Dask task graphs of the distributed estimators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask
from dask.base import get_scheduler
from dask.delayed import Delayed as DaskDelayed
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from dask.utils import funcname

from fastml._core.serialization import align_arrays
from fastml._core.threads import get_max_threads

# A Dask `Delayed`, which has no useful static type.
type Delayed = Any

# The maximum number of results that one task of a tree reduction combines.
_FAN_IN = 8


def make_task(function: Callable[..., Any], *arguments: Any, name: str | None = None) -> Delayed:
    """Return a delayed call of `function(*arguments)`, whose key starts with `name` or the function's name.

    Dask estimates the duration of a task, and therefore schedules it, by that prefix.
    """
    key = f"{name or funcname(function)}-{uuid4()}"
    return dask.delayed(partial(_call_with_aligned_arrays, function), pure=False)(*arguments, dask_key_name=key)


def _call_with_aligned_arrays(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` after aligning the arrays in `arguments` and, if it is a `partial`, those bound to it."""
    return align_arrays(function)(*align_arrays(arguments))


def make_partition_tasks(graph: Any, keys: Sequence[Any]) -> list[Delayed]:
    """Return a task for each of `keys` in `graph`. Tasks that are computed together share their dependencies."""
    layer_name = f"partitions-{uuid4()}"
    shared_graph = HighLevelGraph.from_collections(layer_name, dict(graph))
    return [DaskDelayed(key, shared_graph, layer=layer_name) for key in keys]


def persist_value(value: Any) -> Delayed:
    """Upload a `value` that many tasks read. The scheduler keeps it, so unlike scattered data it survives a worker."""
    return dask.delayed(value, traverse=False, pure=False).persist()


def persist(tasks: Sequence[Delayed]) -> list[Delayed]:
    """Start computing `tasks`, and return handles that keep their results on the workers."""
    return list(dask.persist(*tasks))


def compute(tasks: Sequence[Delayed]) -> list[Any]:
    """Compute `tasks`, and return their results with aligned arrays."""
    return align_arrays(list(dask.compute(*tasks)))


def partial_tree_reduce(combine: Callable[..., Any], tasks: Sequence[Delayed]) -> list[Delayed]:
    """Apply `combine` to groups of consecutive `tasks`, in order, until at most `_FAN_IN` results remain."""
    while len(tasks) > _FAN_IN:
        tasks = [make_task(combine, *tasks[start : start + _FAN_IN]) for start in range(0, len(tasks), _FAN_IN)]
    return list(tasks)


def tree_reduce(combine: Callable[..., Any], tasks: Sequence[Delayed]) -> Delayed:
    """Reduce `tasks`, in order, to one result. `combine` is called at least once, on up to `_FAN_IN` results."""
    return make_task(combine, *partial_tree_reduce(combine, tasks))


def get_total_size(*values: Any) -> int:
    """Return the size of `values` in bytes, for `__sizeof__`, by which Dask avoids moving a shard and spills it."""
    return sum(map(sizeof, values))


def count_threads() -> int:
    """Return the number of worker threads in the cluster, or on this machine if there is no client."""
    client: Any = getattr(get_scheduler(), "__self__", None)
    return max(1, sum(client.nthreads().values())) if hasattr(client, "nthreads") else get_max_threads()


def check_alive(persisted: Delayed) -> None:
    """Raise RuntimeError if the client that holds the result of `persisted` is no longer running."""
    client = getattr(persisted.dask[persisted.key], "client", None)
    if client is not None and client.status != "running":
        raise RuntimeError(
            f"The Dask client that holds the model's shards has closed (status={client.status!r}). "
            "Fit the model again, or save it before closing the client."
        )
