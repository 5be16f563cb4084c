"""SQL literals and identifiers."""

import math
import re
from decimal import Decimal
from typing import Any

SQLITE = "sqlite"
DUCKDB = "duckdb"
POSTGRESQL = "postgresql"

_NUL_EXPRESSIONS = {SQLITE: "char(0)", DUCKDB: "chr(0)"}
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def format_literal(value: Any, dialect: str | None, description: str) -> str:
    """Return `value` as a SQL literal. A value of a type that has no literal becomes a string.

    `description` names the value in the error that is raised if `dialect` cannot represent it.
    """
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float | Decimal):
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{description} must be finite for SQL export; got {value!r}.")
        return format_number(value)
    if isinstance(value, bytes):
        return _format_bytes(value, dialect, description)
    text = str(value)
    if "\0" in text and dialect in _NUL_EXPRESSIONS:
        return f" || {_NUL_EXPRESSIONS[dialect]} || ".join(_quote(part, "'", description) for part in text.split("\0"))
    if "\0" in text:
        raise ValueError(
            f"{description} must not contain NUL unless dialect is 'sqlite' or 'duckdb'; "
            f"got {text!r} and dialect={dialect!r}."
        )
    return _quote(text, "'", description)


def format_number(value: float | Decimal) -> str:
    """Return the finite `value` as an integer, DECIMAL or DOUBLE literal, according to its type."""
    if isinstance(value, Decimal):
        return f"{value:f}"
    text = repr(value)
    # A literal without an exponent is a DECIMAL, which DuckDB rounds to the precision of a FLOAT column.
    return text + "e0" if isinstance(value, float) and "e" not in text else text


def format_identifier(name: str, dialect: str | None) -> str:
    """Return the column `name` as a quoted identifier."""
    if not name or "\0" in name:
        raise ValueError(f"feature_names must be nonempty and must not contain NUL for SQL export; got {name!r}.")
    # SQLite reads a double-quoted name as a string if no column has that name.
    return _quote(name, "`" if dialect == SQLITE else '"', "feature_names")


def _format_bytes(value: bytes, dialect: str | None, description: str) -> str:
    if dialect is None:
        raise ValueError(
            f"dialect must be 'sqlite', 'duckdb' or 'postgresql', because {description} is {value!r} and these "
            "engines share no literal for bytes; got None."
        )
    return f"'\\x{value.hex()}'::bytea" if dialect == POSTGRESQL else f"X'{value.hex()}'"


def _quote(text: str, quote: str, description: str) -> str:
    """Return `text` enclosed in the character `quote`, which is escaped by doubling."""
    if _SURROGATE.search(text):
        raise ValueError(f"{description} must be encodable as UTF-8 for SQL export; got {text!r}.")
    return quote + text.replace(quote, 2 * quote) + quote
