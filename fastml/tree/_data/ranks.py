"""Exact splits of the features that have residuals. A tree is grown on their ranks, which float64 represents."""

from decimal import Decimal

import numpy as np

from fastml._core.typing import Array, Float64Array
from fastml.tree._data.schema import DATE, EXACT_CONTEXT, NUMBER, TIME, decode_value, encode_value
from fastml.tree._data.storage import iter_row_slices

# A day, a second and a microsecond, in nanoseconds.
_DATE_RESOLUTIONS = (86_400 * 10**9, 10**9, 10**3)
# Ctrl-C cannot interrupt a sort, which takes a fraction of a second for this many pairs.
_MAX_PAIRS_PER_SORT = 1 << 20


def make_pairs(values: Array, residuals: Array | None) -> Array:
    """Return stored `values` and their `residuals` as complex numbers, which numpy sorts by the exact value."""
    pairs = values.astype(np.complex128)
    pairs.imag = 0 if residuals is None else residuals
    return pairs


def rank_values(values: Float64Array, residuals: Float64Array, sorted_pairs: Array) -> None:
    """Fill `sorted_pairs`, and replace each finite element of `values` by its first index in `sorted_pairs`."""
    for rows in iter_row_slices(len(values)):
        sorted_pairs[rows] = make_pairs(values[rows], residuals[rows])
    _sort_interruptibly(sorted_pairs)
    for rows in iter_row_slices(len(values)):
        # Searching in sorted order has fewer cache misses.
        order = np.argsort(values[rows])
        ranks = np.empty(len(order))
        ranks[order] = np.searchsorted(sorted_pairs, make_pairs(values[rows], residuals[rows])[order])
        np.copyto(values[rows], ranks, where=np.isfinite(values[rows]))


def _sort_interruptibly(pairs: Array) -> None:
    """Sort `pairs` in place, partitioning a long array at its median first."""
    if len(pairs) <= _MAX_PAIRS_PER_SORT:
        return pairs.sort()
    middle = len(pairs) // 2
    pairs.partition(middle)
    _sort_interruptibly(pairs[:middle])
    _sort_interruptibly(pairs[middle:])


def convert_rank_thresholds(feature_type: str, sorted_pairs: Array, thresholds: Float64Array) -> list[complex]:
    """Return the pair that divides `sorted_pairs` as each of the finite `thresholds` divides their ranks."""
    left_pairs = sorted_pairs[thresholds.astype(np.intp)]
    right_pairs = sorted_pairs[np.searchsorted(sorted_pairs, left_pairs, "right")]
    results = []
    for left, right in zip(left_pairs.tolist(), right_pairs.tolist(), strict=True):
        value = _compute_midpoint(feature_type, decode_value(feature_type, left), decode_value(feature_type, right))
        pair = encode_value(feature_type, value)
        is_between = (left.real, left.imag) <= (pair.real, pair.imag) < (right.real, right.imag)
        results.append(pair if is_between else left)
    return results


def _compute_midpoint(feature_type: str, left: Decimal, right: Decimal) -> int | Decimal:
    """Return a value in [left, right). For a date, it precedes a whole day or second if the interval has one."""
    if feature_type == NUMBER and not (left == int(left) and right == int(right)):
        return EXACT_CONTEXT.multiply(EXACT_CONTEXT.add(left, right), Decimal("0.5"))
    midpoint = (int(left) + int(right)) // 2
    if feature_type in (DATE, TIME):
        for resolution in _DATE_RESOLUTIONS:
            candidate = (midpoint + 1 + resolution // 2) // resolution * resolution - 1
            if left <= candidate < right:
                return candidate
    return midpoint
