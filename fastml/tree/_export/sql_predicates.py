"""SQL predicates for split conditions."""

import math
from decimal import Decimal
from typing import Any

import numpy as np

from fastml._core.large_integers import MAX_EXACT_INTEGER
from fastml.tree._data import schema
from fastml.tree._export.conditions import Condition, TreeExporter
from fastml.tree._export.sql_literals import SQLITE, format_identifier, format_literal, format_number
from fastml.tree._export.sql_temporal import (
    format_duration_comparison,
    format_time_comparison,
    format_timestamp_comparison,
)
from fastml.tree._export.temporal import to_nanoseconds


class PredicateFormatter:
    """Writes the split of one node as SQL."""

    def __init__(self, exporter: TreeExporter, node: int, dialect: str | None, parse_offsets: bool) -> None:
        feature = int(exporter.tree.feature[node])
        self.dialect = dialect
        self.parse_offsets = parse_offsets
        self.has_time_zone = has_time_zone(exporter, feature)
        self.name = exporter.feature_names[feature]
        self.column = format_identifier(self.name, dialect)
        self.float_column = f"CAST({self.column} AS DOUBLE PRECISION)"
        self.feature_type = exporter.schema.feature_types[feature]
        self.subtype = exporter.schema.subtypes[feature]
        self.ordered_categories = exporter.schema.ordered_categories[feature]
        self.categories = exporter.schema.categories[feature] or self.ordered_categories
        self.exceeds_float64 = node in exporter.model._threshold_residuals

    def format_condition(self, condition: Condition) -> str:
        """Return a predicate that is true exactly where `condition` holds. It must not hold for missing values."""
        if self.ordered_categories is not None:
            return self._format_membership("IN", _select_ordered_categories(self.ordered_categories, condition))
        if condition.operator == "is known":
            return self._format_not_nan() or f"{self.column} IS NOT NULL"
        if isinstance(condition.value, list):
            predicate = self._format_membership(condition.operator.upper(), condition.value)
        elif self.feature_type == schema.NUMBER:
            predicate = self._format_number_comparison(condition.operator, condition.value)
        else:
            predicate = self._format_temporal_comparison(to_nanoseconds(condition.value))
            return predicate if condition.operator == "<" else f"NOT ({predicate})"
        # In DuckDB and PostgreSQL, NaN is greater than every number.
        if condition.operator in (">", "not in") and (not_nan := self._format_not_nan()):
            return f"{predicate} AND {not_nan}"
        return predicate

    def _format_not_nan(self) -> str | None:
        """Return the predicate that the column is neither NULL nor NaN, or None if it cannot hold NaN."""
        has_numeric_categories = self.categories and type(self.categories[0]) in (int, float, Decimal)
        # SQLite stores NaN as NULL.
        if self.dialect != SQLITE and (self.feature_type == schema.NUMBER or has_numeric_categories):
            return f"{self.float_column} <> 'NaN'"
        return None

    def _format_membership(self, operator: str, categories: list[Any]) -> str:
        """Return the column, followed by `operator` and the list of `categories`."""
        operand = self.column
        if isinstance(categories[0], bool):
            # The column may hold 0 and 1, which PostgreSQL does not compare with booleans.
            operand = f"CAST({self.column} AS INTEGER)"
            categories = list(map(int, categories))
        elif any(isinstance(category, float) for category in categories):
            # PostgreSQL would round the list to the precision of a REAL column.
            operand = self.float_column
            if self.subtype == schema.FLOAT32:
                # A float64 column holds 0.1 where the model has 0.10000000149011612, and `predict` matches the two.
                categories = sorted({*categories, *(float(str(np.float32(category))) for category in categories)})
        elif self.subtype == schema.MIXED:
            operand = f"CAST({self.column} AS TEXT)"
            # A whole number may be stored as a float, whose text ends in ".0".
            whole_numbers = [category for category in categories if category.removeprefix("-").isdecimal()]
            categories = [*categories, *(f"{number}.0" for number in whole_numbers)]
        description = f"a category of column {self.name!r}"
        literals = [format_literal(category, self.dialect, description) for category in categories]
        return f"{operand} {operator} ({', '.join(literals)})"

    def _format_number_comparison(self, operator: str, threshold: float | Decimal) -> str:
        """Return the column, followed by `operator` and `threshold`."""
        if self.subtype == schema.DECIMAL:
            return self._format_decimal_comparison(operator, Decimal(threshold))
        # A format-1 model may have been fitted on decimals, which it rounds to float64.
        operand = self.float_column if self.subtype == schema.UNKNOWN else self.column
        if math.fabs(threshold) >= MAX_EXACT_INTEGER:
            if self.exceeds_float64:
                # DuckDB would round the column to compare it with a DOUBLE literal.
                threshold = math.floor(threshold)
            else:
                # `predict` rounds integers to float64 for such a threshold.
                operand = self.float_column
        return f"{operand} {operator} {format_number(threshold)}"

    def _format_decimal_comparison(self, operator: str, threshold: Decimal) -> str:
        """Return the column of decimals, followed by `operator` and `threshold`."""
        literal = format_number(threshold)
        if not self.exceeds_float64:
            # SQLite may store a decimal as text, which the addition converts to a number.
            operand = f"{self.column} + 0" if self.dialect in (None, SQLITE) else self.column
            return f"{operand} {operator} {literal}"
        if self.dialect == SQLITE:
            raise ValueError(
                f"Column {self.name!r} must be split within the precision of float64 for dialect='sqlite', which has "
                f"no decimal type; got the threshold {literal}. Round the column before fit."
            )
        # The cast operator is a syntax error in SQLite, which would round both operands to float64.
        integer_digits, _, fractional_digits = literal.lstrip("-0").partition(".")
        precision = max(1, len(integer_digits) + len(fractional_digits))
        return f"{self.column} {operator} '{literal}'::DECIMAL({precision}, {len(fractional_digits)})"

    def _format_temporal_comparison(self, bound: int) -> str:
        """Return the predicate that the column is less than `bound` nanoseconds."""
        if self.feature_type == schema.DURATION:
            return format_duration_comparison(self.column, bound, self.dialect)
        if self.feature_type == schema.TIME:
            return format_time_comparison(self.column, bound)
        return format_timestamp_comparison(
            self.column, bound, self.dialect, has_time_zone=self.has_time_zone, parse_offsets=self.parse_offsets
        )


def has_time_zone(exporter: TreeExporter, feature: int) -> bool:
    """Return whether `feature` holds timestamps with a time zone, or may do so because its subtype is unknown."""
    is_timestamp = exporter.schema.feature_types[feature] == schema.DATE
    return is_timestamp and exporter.schema.subtypes[feature] in (schema.ZONED_TIMESTAMP, schema.UNKNOWN)


def _select_ordered_categories(categories: list[Any], condition: Condition) -> list[Any]:
    """Return those of the ordered `categories` that satisfy `condition`."""
    if condition.operator == "is known":
        return categories
    n_left_categories = categories.index(condition.value) + 1
    return categories[:n_left_categories] if condition.operator == "<=" else categories[n_left_categories:]
