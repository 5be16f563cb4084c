"""Evaluation of a SQL expression on a pyarrow table in SQLite, DuckDB and PostgreSQL."""

import datetime
import sqlite3
from contextlib import closing
from decimal import Decimal
from uuid import UUID

import duckdb
import pyarrow as pa

_POSTGRESQL_TYPES = {
    "bool": "BOOLEAN",
    "int8": "SMALLINT",
    "int64": "BIGINT",
    "uint64": "NUMERIC",
    "float": "REAL",
    "double": "DOUBLE PRECISION",
    "decimal128": "NUMERIC",
    "string": "TEXT",
    "large_string": "TEXT",
    "dictionary": "TEXT",
    "binary": "BYTEA",
    "extension": "UUID",
    "date32": "DATE",
    "timestamp": "TIMESTAMP",
    "time64": "TIME",
    "duration": "INTERVAL",
}


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def iter_rows(table):
    """Yield the index and the values of each row of `table`."""
    return zip(range(len(table)), *(column.to_pylist() for column in table.columns), strict=True)


def convert_for_sqlite(value):
    if isinstance(value, datetime.timedelta):
        return value / datetime.timedelta(microseconds=1) / 1e6
    return str(value) if isinstance(value, datetime.date | datetime.time | Decimal | UUID) else value


def evaluate_in_sqlite(expression, table, time_zone=None):
    """Return the value of `expression` for each row of `table`. SQLite has no session time zone."""
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE input_rows (row_index, {', '.join(map(quote_name, table.column_names))})")
        rows = [list(map(convert_for_sqlite, row)) for row in iter_rows(table)]
        connection.executemany(f"INSERT INTO input_rows VALUES (?{', ?' * table.num_columns})", rows)
        return [row[0] for row in connection.execute(f"SELECT {expression} FROM input_rows ORDER BY row_index")]


def evaluate_in_duckdb(expression, table, time_zone="Asia/Tokyo"):
    """Return the value of `expression` for each row of `table`, in a session with `time_zone`."""
    with duckdb.connect(config={"threads": 1, "memory_limit": "2GB"}) as connection:
        connection.execute(f"SET TimeZone = '{time_zone}'")
        connection.register("input_rows", table)
        return [row[0] for row in connection.execute(f"SELECT {expression} FROM input_rows").fetchall()]


def get_postgresql_type(arrow_type):
    if pa.types.is_timestamp(arrow_type) and arrow_type.tz:
        return "TIMESTAMPTZ"
    return next(name for prefix, name in _POSTGRESQL_TYPES.items() if str(arrow_type).startswith(prefix))


def evaluate_in_postgresql(connection, expression, table, time_zone="America/New_York"):
    """Return the value of `expression` for each row of `table`, in a session with `time_zone`."""
    columns = ", ".join(f"{quote_name(field.name)} {get_postgresql_type(field.type)}" for field in table.schema)
    with connection.transaction(force_rollback=True):
        connection.execute(f"SET TimeZone = '{time_zone}'")
        connection.execute(f"CREATE TABLE input_rows (row_index INTEGER, {columns})")
        with connection.cursor().copy("COPY input_rows FROM STDIN") as copy:
            for row in iter_rows(table):
                copy.write_row(row)
        return [row[0] for row in connection.execute(f"SELECT {expression} FROM input_rows ORDER BY row_index")]
