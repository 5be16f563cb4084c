"""Merging of duplicate rows. No bound separates them, so a search would otherwise refine every one."""

import math
from functools import partial

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, IndexArray
from fastml._kernels.core.duplicates import fill_first_occurrences, hash_rows, sort_rows_by_group
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points

_BYTES_PER_TASK = 1 << 22
_MIN_ROWS_FOR_DEDUPLICATION = 256
# If each row occurs c times, a sample of 2 sqrt(n) rows contains about 2 (c - 1) equal pairs. This is c = 7.
_MIN_EQUAL_SAMPLE_PAIRS = 12
# The multipliers of SplitMix64.
_HASH_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)


def deduplicate_points(X: Array, metric: Metric, executor: Executor) -> Points:
    """Return one point for each group of identical rows of `X`."""
    return Points(X, metric, _group_duplicates(X, executor))


def get_inverse_indices(points: Points) -> IndexArray | None:
    """Return the index of the point that represents each row, or None if `points` was not deduplicated."""
    if points.groups is None:
        return None
    row_indices, offsets = points.groups
    inverse_indices = np.empty(len(points.array), np.int64)
    inverse_indices[row_indices] = np.repeat(np.arange(points.n_points), np.diff(offsets))
    return inverse_indices


def has_many_duplicates(X: Array) -> bool:
    """Return whether a typical row of `X` occurs about 7 times or more, estimated from a pseudorandom sample."""
    if len(X) < _MIN_ROWS_FOR_DEDUPLICATION:
        return False
    keys = np.arange(1, 2 * math.isqrt(len(X)) + 1, dtype=np.uint64) * _HASH_MULTIPLIERS[0]
    keys = (keys ^ (keys >> 31)) * _HASH_MULTIPLIERS[1]
    row_indices = np.sort((keys >> 20) % len(X)).view(np.int64)
    is_first_draw = row_indices[1:] > row_indices[:-1]
    sample = X[row_indices[1:][is_first_draw]]
    hashes = np.empty(len(sample), np.uint64)
    hash_rows(np.ascontiguousarray(sample).view(np.uint8), hashes, 0, len(sample))
    hashes.sort()
    n_earlier_duplicates = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    return bool(n_earlier_duplicates.sum() >= _MIN_EQUAL_SAMPLE_PAIRS)


def find_first_occurrences(X: Array, executor: Executor) -> tuple[IndexArray, Array]:
    """Return, for each row, the lowest index of a row with the same bytes, and a 48-bit hash of those bytes."""
    row_bytes = np.ascontiguousarray(X).view(np.uint8)
    n_rows = len(X)
    chunk_size = max(1, _BYTES_PER_TASK // row_bytes.shape[1])
    hashes = np.empty(n_rows, np.uint64)
    executor.parallel_for(partial(hash_rows, row_bytes, hashes), n_rows, chunk_size)

    first_occurrences = np.empty(n_rows, np.int64)
    hash_table = np.full(1 << (n_rows + n_rows // 2).bit_length(), -1, np.int64)
    insert_rows = partial(fill_first_occurrences, row_bytes, hashes, hash_table, first_occurrences)
    # Insertion is serial. Chunks only make it interruptible.
    Executor(1).parallel_for(insert_rows, n_rows, chunk_size)
    return first_occurrences, hashes


def _group_duplicates(X: Array, executor: Executor) -> tuple[IndexArray, IndexArray]:
    """Return (row_indices, offsets): the identical rows of group i are `row_indices[offsets[i]:offsets[i + 1]]`.

    Each group is sorted, and the groups are ordered by their first row.
    """
    first_occurrences, _ = find_first_occurrences(X, executor)
    group_of_row = (np.cumsum(first_occurrences == np.arange(len(X))) - 1)[first_occurrences]
    offsets = np.concatenate([[0], np.cumsum(np.bincount(group_of_row))])
    row_indices = first_occurrences  # Its memory is reused.
    sort_rows_by_group(group_of_row, offsets[:-1].copy(), row_indices)
    return row_indices, offsets
