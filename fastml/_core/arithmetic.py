"""Integer rounding, for Python integers and for numpy arrays of them."""

from typing import overload

from fastml._core.typing import IndexArray


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: IndexArray, divisor: int) -> IndexArray: ...
def ceil_div(dividend: int | IndexArray, divisor: int) -> int | IndexArray:
    """Return `dividend / divisor`, rounded up. `divisor` must be positive."""
    return (dividend + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple
