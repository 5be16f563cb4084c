"""SQL for the test `column < bound` on dates, times of day and durations. Bounds are in nanoseconds.

DuckDB and PostgreSQL convert a string literal to the type of the column, which truncates it for a DATE and rounds it
for the other types. SQLite has no temporal types, and compares ISO 8601 text.
"""

from collections.abc import Callable, Sequence

from fastml.tree._data.schema import NANOSECONDS_PER_MICROSECOND
from fastml.tree._export.sql_literals import SQLITE
from fastml.tree._export.temporal import (
    NANOSECONDS_PER_DAY,
    NANOSECONDS_PER_MILLISECOND,
    NANOSECONDS_PER_SECOND,
    format_date,
    format_seconds,
    format_time,
    format_timestamp,
)

# Only SQLite does not convert the string to a number. The other engines' planners remove a branch with this condition.
_IS_SQLITE = "'0' <> 0 /* SQLite */"
# The resolutions of the engines' timestamp types, other than nanoseconds.
_TIMESTAMP_RESOLUTIONS = (NANOSECONDS_PER_SECOND, NANOSECONDS_PER_MILLISECOND, NANOSECONDS_PER_MICROSECOND)


def format_timestamp_comparison(
    column: str, bound: int, dialect: str | None, *, has_time_zone: bool, parse_offsets: bool
) -> str:
    """Return `column < bound` for a column of dates or of timestamps of any resolution.

    Without `parse_offsets`, text in SQLite is taken to be in UTC.
    """
    parse_offsets = parse_offsets and has_time_zone
    time_of_day = bound % NANOSECONDS_PER_DAY
    if not (has_time_zone or time_of_day):
        return f"{column} < '{format_date(bound)}'"

    def format_literal(nanoseconds: int) -> str:
        # Without an offset, a literal is in the session's time zone.
        return f"'{format_timestamp(nanoseconds, omit_midnight=not has_time_zone)}{'+00:00' * has_time_zone}'"

    comparison = _format_typed_comparison(column, bound, _TIMESTAMP_RESOLUTIONS, format_literal)
    if time_of_day:
        # A DATE on the day of `bound` precedes it, but equals the truncated literal.
        comparison = f"({column} <= {format_literal(bound - time_of_day)} OR {comparison})"
    if dialect is None:
        text_comparison = _format_text_comparison(f"CAST({column} AS TEXT)", bound, parse_offsets)
        return f"CASE WHEN {_IS_SQLITE} THEN {text_comparison} ELSE {comparison} END"
    return _format_text_comparison(column, bound, parse_offsets) if dialect == SQLITE else comparison


def format_offset_guard(column: str) -> str:
    """Return a false predicate, which in SQLite raises an integer overflow if `column` has a nonzero UTC offset."""
    text = f"CAST({column} AS TEXT)"
    is_local = f"{_IS_SQLITE} AND {_format_has_offset(text)} AND substr({text}, -5) <> '00:00'"
    comment = "/* Offsets other than UTC require export_sql(dialect='sqlite') */"
    return f"{comment} abs({1 - 2**63} - CASE WHEN {is_local} THEN 1 ELSE 0 END) < 0"


def format_time_comparison(column: str, bound: int) -> str:
    """Return `column < bound` for a column of times of day."""
    return _format_typed_comparison(
        column, bound, [NANOSECONDS_PER_MICROSECOND], lambda nanoseconds: f"'{format_time(nanoseconds)}'"
    )


def format_duration_comparison(column: str, bound: int, dialect: str | None) -> str:
    """Return `column < bound` for an INTERVAL column or, in SQLite, a number of seconds."""
    if dialect == SQLITE:
        return f"{column} < {format_seconds(bound)}"
    # An INTERVAL holds whole microseconds. The keyword is a syntax error in SQLite, where a column's unit is unknown.
    microsecond_bound = bound + -bound % NANOSECONDS_PER_MICROSECOND
    return f"{column} < INTERVAL '{format_seconds(microsecond_bound)} seconds'"


def _format_typed_comparison(
    column: str, bound: int, resolutions: Sequence[int], format_literal: Callable[[int], str]
) -> str:
    """Return `column < bound` for a column that may have any of the descending `resolutions`, or a finer one.

    The two multiples of a resolution that enclose `bound` decide the result for a column of that resolution, so the
    finer literals, which the engine rounds, have no effect on it.
    """
    comparison = f"{column} < {format_literal(bound)}"
    for resolution in reversed(resolutions):
        if remainder := bound % resolution:
            floor = format_literal(bound - remainder)
            ceiling = format_literal(bound - remainder + resolution)
            comparison = f"({column} <= {floor} OR {column} < {ceiling} AND {comparison})"
    return comparison


def _format_has_offset(text: str) -> str:
    """Return the predicate that the ISO 8601 `text` ends in an offset such as -05:00."""
    return f"substr({text}, -6, 1) IN ('+', '-') AND length({text}) > 10"


def _format_text_comparison(text: str, bound: int, parse_offsets: bool) -> str:
    """Return `text < bound` for ISO 8601 text in SQLite, with only the functions that the other engines have too.

    SQLite's own date functions could not be used in any case, because they round to milliseconds.
    """
    # The literal has no trailing zeros, so it sorts no later than any other text for the same instant.
    comparison = f"replace({text}, 'T', ' ') < '{format_timestamp(bound)}'"
    if not parse_offsets:
        return comparison

    def extract_number(start: int, length: int) -> str:
        return f"CAST(substr({text}, {start}, {length}) AS REAL)"

    # An offset such as -05:00 is under a day, so it matters only within a day of `bound`.
    previous_day, day, next_day = (format_date(bound + days * NANOSECONDS_PER_DAY) for days in (-1, 0, 1))
    date = f"substr({text}, 1, 10)"
    sign = f"substr({text}, -6, 1)"
    needs_offset = f"{date} BETWEEN '{previous_day}' AND '{next_day}' AND {_format_has_offset(text)}"
    days = f"CASE {date} WHEN '{previous_day}' THEN -1 WHEN '{day}' THEN 0 ELSE 1 END"
    hours = f"{extract_number(12, 2)} - {extract_number(-6, 3)}"
    minutes = f"{extract_number(15, 2)} - CAST({sign} || substr({text}, -2) AS REAL)"
    # CAST ignores the part of the offset that follows the seconds.
    seconds = f"86400 * {days} + 3600 * ({hours}) + 60 * ({minutes}) + {extract_number(18, 12)}"
    # Half a nanosecond exceeds the rounding error of the sum.
    seconds_bound = f"{format_seconds(bound % NANOSECONDS_PER_DAY)} - 5e-10"
    return f"CASE WHEN {needs_offset} THEN {seconds} < {seconds_bound} ELSE {comparison} END"
