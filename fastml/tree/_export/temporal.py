"""Dates, times of day and durations as text. Each is given as an integer number of nanoseconds."""

import numpy as np

from fastml.tree._data.schema import NANOSECONDS_PER_MICROSECOND

NANOSECONDS_PER_MILLISECOND = 10**6
NANOSECONDS_PER_SECOND = 10**9
NANOSECONDS_PER_DAY = 86_400 * NANOSECONDS_PER_SECOND


def to_nanoseconds(value: np.datetime64 | np.timedelta64) -> int:
    """Return `value`, whose unit is microseconds or nanoseconds, as a Python int, which cannot overflow."""
    unit, _ = np.datetime_data(value.dtype)
    return int(value.astype(np.int64)) * (NANOSECONDS_PER_MICROSECOND if unit == "us" else 1)


def format_date(nanoseconds: int) -> str:
    """Return the ISO date that contains the instant `nanoseconds` after the epoch."""
    return str(np.datetime64(nanoseconds // NANOSECONDS_PER_DAY, "D"))


def format_time(nanoseconds: int) -> str:
    """Return the ISO time of day `nanoseconds` after midnight, without trailing fractional zeros."""
    seconds, fraction = divmod(nanoseconds, NANOSECONDS_PER_SECOND)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{_format_fraction(fraction)}"


def format_timestamp(nanoseconds: int, *, omit_midnight: bool = True) -> str:
    """Return the ISO date and time `nanoseconds` after the epoch, with a space between them."""
    time_of_day = nanoseconds % NANOSECONDS_PER_DAY
    if omit_midnight and not time_of_day:
        return format_date(nanoseconds)
    return f"{format_date(nanoseconds)} {format_time(time_of_day)}"


def format_seconds(nanoseconds: int) -> str:
    """Return `nanoseconds` as an exact decimal number of seconds."""
    seconds, fraction = divmod(abs(nanoseconds), NANOSECONDS_PER_SECOND)
    return f"{'-' if nanoseconds < 0 else ''}{seconds}{_format_fraction(fraction)}"


def _format_fraction(nanoseconds: int) -> str:
    return f".{nanoseconds:09}".rstrip("0") if nanoseconds else ""
