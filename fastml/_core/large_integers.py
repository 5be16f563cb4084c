"""Integers beyond 2^53, which float64 cannot all represent: exact shifts into its range, or an error."""

from decimal import Decimal
from numbers import Integral

import narwhals.stable.v1 as nw
import numpy as np

from fastml._core.typing import Array, ArrayLike, Float64Array, Matrix

MAX_EXACT_INTEGER = 1 << 53
# A 64-bit integer is the sum of two halves, each exact in float64. Offsets are multiples of the high half's unit.
_HALF_BITS = 32


def has_large_integers(X: Matrix) -> bool:
    """Return whether an array or CSR matrix has an integer dtype and a value beyond 2^53 in magnitude."""
    if X.dtype.itemsize < 8 or X.dtype.kind not in "iu":
        return False
    values = X if isinstance(X, np.ndarray) else X.data
    return bool(values.max(initial=0) > MAX_EXACT_INTEGER or values.min(initial=0) < -MAX_EXACT_INTEGER)


def find_integer_offsets(X: Matrix) -> Float64Array | None:
    """Return the offset to subtract from each column to center its large integers on 0, or None if there are none.

    The offset is 0 for a column without large integers, and for one that would not be exact after the shift.
    """
    if not (isinstance(X, np.ndarray) and has_large_integers(X)):
        return None
    minima = X.min(axis=0)
    maxima = X.max(axis=0)
    midpoints = ((minima >> 1) + (maxima >> 1)) >> _HALF_BITS << _HALF_BITS
    is_large = (maxima > MAX_EXACT_INTEGER) | (minima < -MAX_EXACT_INTEGER)
    offsets = np.where(is_large, midpoints.astype(np.float64), 0)
    is_exact = _subtract_from_integers(X, offsets)[1]
    return np.where(is_exact.all(axis=0), offsets, 0)


def subtract_offsets(X: Array, offsets: Float64Array, name: str | None = "X") -> Float64Array:
    """Return `X - offsets` in float64. Raise ValueError if that rounds an integer, unless `name` is None."""
    if X.dtype.kind == "f":
        return X - offsets
    differences, is_exact = _subtract_from_integers(X, offsets)
    if name is not None and not is_exact.all():
        row, column = np.unravel_index(is_exact.argmin(), X.shape)
        raise _make_rounding_error(name, column, X[row, column])
    return differences


def shift_large_integers(X: Matrix, *, can_shift: bool) -> Matrix:
    """Return `X`, or raise unless it is exact in float64. With `can_shift`, its columns are translated to make it so.

    `can_shift` is whether the metric depends only on the differences between rows.
    """
    offsets = find_integer_offsets(X) if can_shift else None
    if offsets is None:
        check_exact_integers(X)
        return X
    return subtract_offsets(X, offsets)


def check_exact_integers(X: Matrix, name: str = "X") -> None:
    """Raise ValueError if an array or CSR matrix contains an integer that float64 would round."""
    if not has_large_integers(X):
        return
    if isinstance(X, np.ndarray):
        subtract_offsets(X, np.zeros(X.shape[1]), name)
        return
    is_exact = _subtract_from_integers(X.data, np.zeros(1))[1]
    if not is_exact.all():
        raise _make_rounding_error(name, X.indices[is_exact.argmin()], X.data[is_exact.argmin()])


def check_exact_conversion(original: ArrayLike, converted: Matrix, name: str) -> None:
    """Raise ValueError if the conversion of a list, object array or data frame to floats rounded a large integer."""
    if not isinstance(converted, np.ndarray) or converted.dtype != np.float64:
        return
    if isinstance(original, np.ndarray) and original.dtype != object:
        return
    # Unlike `max` and `min`, these ignore NaN.
    if not max(np.fmax.reduce(converted, None), -np.fmin.reduce(converted, None)) >= MAX_EXACT_INTEGER:
        return
    frame = nw.from_native(original, eager_only=True, pass_through=True)
    is_large = np.abs(converted) >= MAX_EXACT_INTEGER
    for column in np.flatnonzero(is_large.any(axis=0)).tolist():
        rows = np.flatnonzero(is_large[:, column]).tolist()
        if isinstance(frame, nw.DataFrame):
            cells = [] if frame[:, column].dtype.is_float() else frame[rows, column].to_list()
        else:
            cells = [original[row][column] for row in rows]
        for cell in cells:
            # Python compares an int with a float exactly.
            if isinstance(cell, Integral | Decimal) and cell == int(cell) and int(cell) != float(cell):
                raise _make_rounding_error(name, frame.columns[column] if frame is not original else column, cell)


def _subtract_from_integers(X: Array, offsets: Float64Array) -> tuple[Float64Array, Array]:
    """Return `X - offsets` rounded to float64, and a mask of the exact results."""
    integers = X if X.dtype.itemsize == 8 else X.astype(np.int64)
    high_halves = integers >> _HALF_BITS << _HALF_BITS
    low_halves = integers - high_halves
    high_differences = high_halves - offsets
    differences = high_differences + low_halves
    return differences, differences - high_differences == low_halves


def _make_rounding_error(name: str, column: object, value: object) -> ValueError:
    column_name = repr(column) if isinstance(column, str) else column
    return ValueError(
        f"Column {column_name} of {name} must hold integers that float64 represents exactly; got {value}. "
        "Subtract a constant from the column or use a coarser unit, or convert it to float64 to accept the rounding."
    )
