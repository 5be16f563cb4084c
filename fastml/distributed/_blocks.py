"""Conversion of input data to blocks of consecutive rows, and of blockwise results to Dask arrays."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask.array
import numpy as np
from dask.utils import funcname

from fastml._core.containers import detach_tensor
from fastml._core.parameters import InvalidTypeError, check_number
from fastml._core.targets import check_length, convert_labels
from fastml._core.typing import ArrayLike, Float64Array
from fastml._core.validation import NotFiniteError, check_sample_weight
from fastml.distributed._collections import Partitions, count_rows, is_dask, to_partitions
from fastml.distributed._graph import Delayed, compute, get_total_size, make_task, persist, persist_value

# Local data is uploaded in blocks of this size, which is below the size at which Dask warns of a large graph.
_UPLOAD_BYTES_PER_BLOCK = 8_000_000


class Blocks(NamedTuple):
    """Nonempty blocks of consecutive rows. `tasks[i]` computes the rows in `range(offsets[i], offsets[i + 1])`."""

    tasks: list[Delayed]
    offsets: list[int]

    @property
    def n_rows(self) -> int:
        return self.offsets[-1]

    def map_blocks(self, function: Callable[..., Any], *argument_lists: Sequence[Any]) -> list[Delayed]:
        """Return one task per block, which calls `function` on the block and its entry of each of `argument_lists`.

        A `NotFiniteError` from `function` reports the global row index.
        """
        call_function = partial(_call_with_row_offset, function)
        name = funcname(function)
        block_arguments = zip(self.offsets[:-1], self.tasks, *argument_lists, strict=True)
        return [make_task(call_function, *arguments, name=name) for arguments in block_arguments]

    def split_blocks(self, max_rows: int) -> Blocks:
        """Return the same rows, with each block of more than `max_rows` rows split."""
        block_starts = [row for start, stop in pairwise(self.offsets) for row in range(start, stop, max_rows)]
        return _rechunk(self, [*block_starts, self.n_rows])

    def to_dask_array(self, results: Sequence[Delayed], dtype: Any, *row_shape: int) -> Any:
        """Concatenate one result per block, of shape `(rows in the block, *row_shape)`, into a Dask array."""
        shapes = ((stop - start, *row_shape) for start, stop in pairwise(self.offsets))
        chunks = [dask.array.from_delayed(result, shape, dtype) for result, shape in zip(results, shapes, strict=True)]
        return dask.array.concatenate(chunks)


def _call_with_row_offset(function: Callable[..., Any], row_offset: int, *arguments: Any) -> Any:
    """Call `function(*arguments)`, adding `row_offset` to the row index of a `NotFiniteError`."""
    try:
        return function(*arguments)
    except NotFiniteError as error:
        input_name, value_name, row, column = error.args
        raise NotFiniteError(input_name, value_name, row_offset + row, column) from None


def make_meta(X: ArrayLike) -> ArrayLike:
    """Return one local row of zeros with the columns of the Dask collection `X`, for checks that need no values."""
    if isinstance(X, Partitions):
        X = X.collection
    if isinstance(X, dask.array.Array) or X.ndim == 1:
        row_shape = X.shape[1:] if X.ndim > 1 else ()
        if np.isnan(row_shape).any():
            raise ValueError(
                f"A Dask array must have a known number of columns; got shape {X.shape}. "
                "Call its compute_chunk_sizes() method first."
            )
        shape = (1, *row_shape) if X.ndim else ()
        return np.zeros(shape, X.dtype if X.dtype.kind in "biuf" else float)
    import pandas as pd

    numeric_dtypes = {name: dtype for name, dtype in X.dtypes.items() if dtype.kind in "iuf"}
    return pd.DataFrame(np.zeros((1, len(X.columns))), columns=X.columns).astype(numeric_dtypes)


def split_into_row_blocks(data: ArrayLike, name: str = "X") -> Blocks:
    """Split a Dask collection, or a local array or CSR matrix, into blocks of rows. Errors refer to it as `name`."""
    if not is_dask(data):
        return _upload_blocks(data)
    partitions = to_partitions(data, name)
    row_counts = partitions.count_rows()
    if not any(row_counts):
        raise ValueError(f"{name} must have at least 1 row; got 0.")
    nonempty_indices = np.flatnonzero(row_counts).tolist()
    offsets = [0, *accumulate(int(row_counts[index]) for index in nonempty_indices)]
    tasks = [partitions.tasks[index] for index in nonempty_indices]
    if not partitions.has_known_row_counts:
        check_row_count = partial(_check_row_count, name)
        tasks = [
            make_task(check_row_count, task, row_counts[index])
            for index, task in zip(nonempty_indices, tasks, strict=True)
        ]
    return Blocks(tasks, offsets)


def _check_row_count(name: str, block: ArrayLike, expected_count: int) -> ArrayLike:
    """Return `block`, or raise ValueError unless it has the `expected_count` rows of the previous computation."""
    if count_rows(block) != expected_count:
        raise ValueError(
            f"{name} must have the same rows in each computation; got a partition of {expected_count} rows, "
            f"and then of {count_rows(block)}. Call persist() on it first."
        )
    return block


def _upload_blocks(data: ArrayLike) -> Blocks:
    """Upload the local array or CSR matrix `data` in blocks of about `_UPLOAD_BYTES_PER_BLOCK`."""
    n_rows = data.shape[0]
    rows_per_block = max(1, _UPLOAD_BYTES_PER_BLOCK * n_rows // (get_total_size(data) + 1))
    block_starts = range(0, n_rows, rows_per_block)
    uploaded_blocks = [persist_value(data[start : start + rows_per_block].copy()) for start in block_starts]
    return Blocks(uploaded_blocks, [*block_starts, n_rows])


def align_blocks(blocks: Blocks, data: ArrayLike, name: str) -> list[Delayed]:
    """Split `data`, such as local or Dask labels, into numpy arrays for the same rows as `blocks`.

    If `data` is None, each block gets None. Errors refer to `data` as `name`, which is "y" for class labels.
    """
    if not is_dask(data):
        if data is None:
            return [None] * len(blocks.tasks)
        data = np.atleast_1d(_to_numpy(name, data, 0))
    data_blocks = split_into_row_blocks(data, name)
    check_length(name, data_blocks.n_rows, blocks.n_rows)
    numpy_blocks = Blocks(
        data_blocks.map_blocks(partial(_to_numpy, name), data_blocks.offsets[:-1]), data_blocks.offsets
    )
    return _rechunk(numpy_blocks, blocks.offsets).tasks


def align_weight_blocks(blocks: Blocks, sample_weight: ArrayLike) -> list[Delayed]:
    """Return one task per block that validates its `sample_weight`, which may be all 0, or None for each block."""
    if sample_weight is None:
        return [None] * len(blocks.tasks)
    if not is_dask(sample_weight):
        sample_weight = check_sample_weight(sample_weight, blocks.n_rows)
    elif sample_weight.ndim != 1:
        raise ValueError(f"sample_weight must have 1 dimension; got {sample_weight.ndim}.")
    return [make_task(_check_weight_block, weights) for weights in align_blocks(blocks, sample_weight, "sample_weight")]


def persist_weighted_shards(shards: Blocks, weight_blocks: list[Delayed]) -> tuple[list[Delayed], Float64Array]:
    """Persist `shards`, and return them with the total of each of `weight_blocks`, from the same computation.

    A shard's total weight may be 0, but at least one must be positive.
    """
    if weight_blocks[0] is None:
        return persist(shards.tasks), np.diff(shards.offsets).astype(np.float64)
    n_shards = len(shards.tasks)
    persisted = persist([*shards.tasks, *(make_task(np.sum, weights) for weights in weight_blocks)])
    return persisted[:n_shards], check_sample_weight(compute(persisted[n_shards:]), n_shards)


def sum_block_scores(
    score_block: Callable[..., float], blocks: Blocks, sample_weight: ArrayLike, arguments: Sequence[Any]
) -> tuple[float, float]:
    """Return the sum of `score_block(block, weights, argument)` over `blocks` and `arguments`, and the total weight."""
    weight_blocks = align_weight_blocks(blocks, sample_weight)
    results = compute(blocks.map_blocks(partial(_score_weighted_block, score_block), weight_blocks, arguments))
    scores, total_weights = zip(*results, strict=True)
    return math.fsum(scores), math.fsum(check_sample_weight(total_weights, len(total_weights)))


def _score_weighted_block(
    score_block: Callable[..., float], block: ArrayLike, weights: Float64Array | None, argument: Any
) -> tuple[float, float]:
    """Return the score and the total weight of `block`. Metrics reject a total weight of 0, so its score is 0."""
    total_weight = count_rows(block) if weights is None else weights.sum()
    return score_block(block, weights, argument) if total_weight else 0.0, total_weight


def _check_weight_block(weights: ArrayLike) -> Float64Array:
    """Validate the `weights` of one block, which may all be 0."""
    return check_sample_weight(weights, len(weights)) if weights.any() else np.zeros(len(weights))


def _rechunk(blocks: Blocks, offsets: list[int]) -> Blocks:
    """Return the rows of `blocks` with the block boundaries `offsets`. A block that is unchanged is reused."""
    new_blocks = []
    for start, stop in pairwise(offsets):
        source_start = bisect_right(blocks.offsets, start) - 1
        source_stop = bisect_left(blocks.offsets, stop)
        sources = blocks.tasks[source_start:source_stop]
        if blocks.offsets[source_start : source_stop + 1] == [start, stop]:
            new_blocks.append(sources[0])
        else:
            row_offset = blocks.offsets[source_start]
            new_blocks.append(make_task(_slice_rows, start - row_offset, stop - row_offset, *sources))
    return Blocks(new_blocks, offsets)


def align_radius_blocks(blocks: Blocks, radius: ArrayLike, check_radii: Callable[[Any, int], Any]) -> list[Delayed]:
    """Return one task per block for its validated radii. `check_radii(radius, n_rows)` validates a local `radius`."""
    if not (is_dask(radius) and radius.ndim):
        return align_blocks(blocks, check_radii(radius, blocks.n_rows), "radius")
    if radius.ndim != 1:
        raise ValueError(f"radius must be a number or have 1 dimension; got {radius.ndim}.")
    return [make_task(_check_radius_block, radii) for radii in align_blocks(blocks, radius, "radius")]


def _check_radius_block(radii: ArrayLike) -> Float64Array:
    radii = radii.astype(np.float64, copy=False)
    check_number("radius", radii.min(), allow_zero=True)
    return radii


def _slice_rows(start: int, stop: int, *blocks: ArrayLike) -> ArrayLike:
    """Return a copy of the rows in `range(start, stop)` of the concatenation of `blocks`."""
    rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    return getattr(rows, "iloc", rows)[start:stop].copy()


def _to_numpy(name: str, block: ArrayLike, row_offset: int) -> ArrayLike:
    """Convert the rows of the argument `name` from `row_offset` on. An error reports the global row index.

    The result is a copy, because a view of one column would keep its whole partition in memory.
    """
    if name != "y":
        return np.array(detach_tensor(block))
    try:
        return convert_labels(block).copy()
    except InvalidTypeError as error:
        message = re.sub(r"(?<=at row )\d+", lambda row: str(row_offset + int(row[0])), str(error))
        raise InvalidTypeError(message) from None
