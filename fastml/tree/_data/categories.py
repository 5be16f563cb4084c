"""The selection of a column's categories, and the detection of numbers and dates that were left as text."""

import re
from typing import Any

import numpy as np

from fastml._core.typing import Array, Float64Array
from fastml.tree._data.schema import FIRST_CATEGORY_CODE, INFREQUENT_CODE, MISSING_CODE
from fastml.tree._data.storage import iter_row_slices

# With more categories than this, those that occur once are merged as infrequent, because they could only overfit.
_MAX_UNGROUPED_CATEGORIES = 16
# Text is rejected if at least this fraction of its distinct values are numbers, or dates and times.
_MIN_CONVERTIBLE_FRACTION = 0.8
# Up to this many distinct strings of digits are codes, if they have at least this mean frequency and no other text.
_MAX_DIGIT_CODES = 100
_MIN_ROWS_PER_DIGIT_CODE = 5
# About this many distinct values are matched first, so that ordinary text takes constant time.
_SAMPLE_SIZE = 64

_CURRENCY = r"[$£¥\u20a0-\u20cf]"
# A unit follows a space, since a suffix such as that of "12a" or "4g" belongs to a code.
_UNIT = r"(?<= )([kmc]?[gml]|lbs?|oz|mi|ft|m?s|min|h|[kmgt]b|kwh?|°[cf]|usd|eur|gbp)"
_NUMBER = (
    rf"[-+\u2212(]?{_CURRENCY}? ?-?(\d([\d,.'\u00a0\u202f]| (?=\d{{3}}(?!\d)))*|\.\d+)(e[-+]?\d+)?"
    rf" ?([%)]|{_CURRENCY}|{_UNIT})?"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}|(19|20)\d\d-(0[1-9]|1[0-2])"
    r"|\d{4}年\d\d?月\d\d?日|\d{8}t\d{6}z?"
    rf"|([a-z]+,? )?(\d\d?[-/ ]{_MONTH}|{_MONTH} \d\d?),?[-/ ](\d\d){{1,2}})"
)
_TIME = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?( ?(z|utc|gmt|[-+]\d\d(:?\d\d)?))?"
# The description, the pattern and the conversion of each type. A date such as 31.12.2024 also matches `_NUMBER`.
_CONVERTIBLE_TYPES = (
    ("dates or times", re.compile(rf"\s*({_DATE}(,?[ t:]{_TIME})?|{_TIME})\s*", re.IGNORECASE), "to_datetime"),
    # Zero-padded digits are codes, and digits with several dots are versions or addresses.
    ("numbers", re.compile(rf"\s*(?!0\d)(?!\d+(\.\d+){{2,}}\s*$){_NUMBER}\s*", re.IGNORECASE), "to_numeric"),
)
_ZERO_PADDED_CODE = re.compile(r"0\d+")


def check_text_is_categorical(indices: Array, categories: list[str], column_name: str) -> None:
    """Raise ValueError if a text column, given as `indices` into `categories`, holds many numbers or dates.

    As categories they would lose their order, and those that occur once would be discarded.
    """
    if len(categories) <= _MAX_UNGROUPED_CATEGORIES:
        return
    max_digit_codes = min(_MAX_DIGIT_CODES, len(indices) // _MIN_ROWS_PER_DIGIT_CODE)
    if len(categories) <= max_digit_codes and all(map(str.isdigit, categories)):
        return
    sample = categories[:: 1 + len(categories) // _SAMPLE_SIZE]
    for description, pattern, function_name in _CONVERTIBLE_TYPES:
        if np.mean([pattern.fullmatch(text) is not None for text in sample]) < _MIN_CONVERTIBLE_FRACTION / 2:
            continue
        is_match = np.array([pattern.fullmatch(text) is not None for text in categories])
        if is_match.sum() < max(_MAX_UNGROUPED_CATEGORIES, _MIN_CONVERTIBLE_FRACTION * len(categories)):
            continue
        if any(_ZERO_PADDED_CODE.fullmatch(text) for text in categories) and all(
            text.isdigit() for text, matches in zip(categories, is_match, strict=True) if matches
        ):
            return
        row = _find_first_row(indices, is_match if is_match.all() else ~is_match)
        cell = f"{categories[indices[row]]!r} in row {row}"
        actual = f"such as {cell}" if is_match.all() else f"and other text, first {cell}"
        raise ValueError(
            f"Column {column_name} must have a numeric or temporal dtype, or be declared categorical; "
            f"got {is_match.sum():,} distinct {description} as text, {actual}. Convert it, for example with "
            f"pandas.{function_name}(column, errors='coerce'), or list it in categorical_features."
        )


def _find_first_row(indices: Array, category_mask: Array) -> int:
    """Return the first row whose element of `indices` is set in `category_mask`."""
    is_selected = np.append(category_mask, False)
    matches = (rows.start + np.flatnonzero(is_selected[indices[rows]]) for rows in iter_row_slices(len(indices)))
    return next(int(rows[0]) for rows in matches if len(rows))


def encode_categories(values: Array, categories: list[Any], sample_weight: Float64Array | None) -> list[Any]:
    """Convert `values` from indices into `categories` to codes in place, and return the sorted frequent categories.

    A row counts as `sample_weight` repetitions, and as at least one unless its weight is 0.
    """
    counts = np.zeros(len(categories) + 1)
    for rows in iter_row_slices(len(values)):
        repetitions = None if sample_weight is None else np.maximum(sample_weight[rows], sample_weight[rows] > 0)
        counts += np.bincount(values[rows] + 1, repetitions, len(counts))
    min_count = 1 if np.count_nonzero(counts[1:]) <= _MAX_UNGROUPED_CATEGORIES else 2
    frequent_indices = sorted(np.flatnonzero(counts[1:] >= min_count).tolist(), key=categories.__getitem__)
    # The index -1 of a missing value selects the last element.
    codes = np.append(np.full(len(categories), INFREQUENT_CODE, np.int32), np.int32(MISSING_CODE))
    codes[frequent_indices] = np.arange(FIRST_CATEGORY_CODE, FIRST_CATEGORY_CODE + len(frequent_indices))
    for rows in iter_row_slices(len(values)):
        values[rows] = codes[values[rows]]
    return [categories[index] for index in frequent_indices]


def merge_category_orders(orders: set[tuple[Any, ...]], column_name: str) -> list[Any]:
    """Return the longest of the `orders` of a column's chunks, or raise ValueError unless it implies the others."""
    longest = max(orders, key=len)
    for order in orders:
        remaining = iter(longest)
        if not all(category in remaining for category in order):
            raise ValueError(
                f"Column {column_name} must have the same ordered categories in every chunk; got {list(longest)} and "
                f"{list(order)}. Cast it to one dtype, or list it in categorical_features."
            )
    return list(longest)
