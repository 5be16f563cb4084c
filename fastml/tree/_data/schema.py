"""The types of a tree's features, and the conversion between their exact values and float64.

A feature that is split by threshold is stored as float64: numbers as they are, dates as microseconds since 1970 in UTC,
times as microseconds since midnight, durations as seconds, and ordered categories as their index. The part of a value
that this loses is its residual, which is in nanoseconds for the temporal types. Values sort as the pairs (stored
value, residual) do, which is also how numpy sorts them as complex numbers.
"""

import math
from decimal import MAX_PREC, Context, Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastml._core.large_integers import MAX_EXACT_INTEGER
from fastml._core.typing import Array

if TYPE_CHECKING:
    from fastml.tree._tree import Tree

# The feature types. Their values, and those of the subtypes, are stored in saved models.
NUMBER = "numbers"
DATE = "dates"
TIME = "times of day"
DURATION = "durations"
CATEGORY = "categories"
ORDERED = "ordered categories"
EMPTY = "no values"
TEMPORAL_TYPES = (DATE, TIME, DURATION)

# The subtype of every feature of a format-1 model, and of the feature types that have no subtypes.
UNKNOWN = "unknown"
# The subtypes of NUMBER, and of CATEGORY and ORDERED with numeric categories. FLOAT32 includes float16.
INTEGER = "integers"
FLOAT32 = "float32"
FLOAT64 = "float64"
DECIMAL = "decimals"
# The subtypes of DATE. A period is stored as its start.
CALENDAR_DATE = "calendar dates"
NAIVE_TIMESTAMP = "timestamps without a time zone"
ZONED_TIMESTAMP = "timestamps with a time zone"
PERIOD = "periods"
# The subtype of DURATION, which distinguishes it from the truncated durations of format 1.
EXACT_DURATION = "exact durations"
# The other subtypes of CATEGORY and ORDERED. The categories of UUID and MIXED are strings, as those of TEXT are.
TEXT = "text"
BOOLEAN = "booleans"
BYTES = "bytes"
UUID = "UUIDs"
MIXED = "values of mixed types"

# The codes of a categorical feature, which are stored in saved models.
MISSING_CODE = 0
# An infrequent category, or one that did not occur in training.
INFREQUENT_CODE = 1
# The remaining categories follow in sorted order.
FIRST_CATEGORY_CODE = 2

# The nearest float64 of a decimal with this many digits identifies it.
MAX_FLOAT64_DIGITS = 15
MICROSECONDS_PER_SECOND = 1e6
NANOSECONDS_PER_MICROSECOND = 1000
# Addition and subtraction in this context do not round.
EXACT_CONTEXT = Context(prec=MAX_PREC)


class Schema(NamedTuple):
    """The type, the subtype and the categories of each feature."""

    feature_types: list[str]
    subtypes: list[str]
    # The sorted categories of each CATEGORY feature, and None for every other feature.
    categories: list[list[Any] | None]
    # The categories of each ORDERED feature in their order, and None for every other feature.
    ordered_categories: list[list[Any] | None]

    def count_category_codes(self) -> Array:
        """Return each feature's number of category codes, including the reserved ones, or 0 if it is numeric."""
        n_codes = [0 if values is None else FIRST_CATEGORY_CODE + len(values) for values in self.categories]
        return np.array(n_codes, np.int32)

    def check_consistency(self, n_features: int) -> None:
        """Raise ValueError unless this loaded schema describes `n_features` features."""
        lengths = [len(field) for field in self]
        if set(lengths) != {n_features}:
            raise ValueError(
                f"_feature_types, _feature_subtypes, categories_ and _ordered_categories must have length "
                f"{n_features}; got {lengths}."
            )
        for feature, (feature_type, _, categories, ordered_categories) in enumerate(zip(*self, strict=True)):
            if (feature_type == CATEGORY, feature_type == ORDERED) != (
                categories is not None,
                ordered_categories is not None,
            ):
                raise ValueError(
                    f"categories_[{feature}] and _ordered_categories[{feature}] must match the feature type "
                    f"{feature_type!r}; got {type(categories).__name__} and {type(ordered_categories).__name__}."
                )


class Threshold(NamedTuple):
    """The test `x <operator> value`, which holds for exactly the nonmissing values x that go to the left child."""

    operator: str
    value: Any


def decode_threshold(schema: Schema, tree: Tree, residuals: dict[int, float], node: int) -> Threshold:
    """Return the exact test of `node`, whose threshold in `tree` must be finite, in the domain of its column.

    `schema` and `residuals` are the model's `_schema` and `_threshold_residuals`.

    - NUMBER: "<=" and a Decimal for the subtype DECIMAL, an int for integers that exceed float64, or else a float.
    - DATE: "<" and a numpy.datetime64, which is in UTC for the subtype ZONED_TIMESTAMP.
    - TIME and DURATION: "<" and a numpy.timedelta64, which for TIME is measured from midnight.
    - ORDERED: "<=" and the last of `schema.ordered_categories[feature]` that goes left. A value that is not in that
      list is treated as missing.

    The unit of a temporal value is microseconds, or nanoseconds if it is not a whole number of microseconds.
    """
    feature = int(tree.feature[node])
    feature_type = schema.feature_types[feature]
    threshold = float(tree.threshold[node])
    ordered_categories = schema.ordered_categories[feature]
    if ordered_categories is not None:
        return Threshold("<=", ordered_categories[math.floor(threshold)])
    if feature_type not in TEMPORAL_TYPES:
        is_decimal = schema.subtypes[feature] == DECIMAL
        if not is_decimal and node not in residuals:
            return Threshold("<=", threshold)
        number = decode_value(feature_type, complex(threshold, residuals.get(node, 0)))
        return Threshold("<=", number if is_decimal or number != int(number) else int(number))
    if node in residuals:
        nanoseconds = int(decode_value(feature_type, complex(threshold, residuals[node]))) + 1
    elif feature_type == DURATION:
        microseconds = round(threshold * MICROSECONDS_PER_SECOND)
        microseconds += microseconds / MICROSECONDS_PER_SECOND <= threshold
        nanoseconds = microseconds * NANOSECONDS_PER_MICROSECOND
    else:
        nanoseconds = (math.floor(threshold) + 1) * NANOSECONDS_PER_MICROSECOND
    microseconds, remainder = divmod(nanoseconds, NANOSECONDS_PER_MICROSECOND)
    scalar_type: Any = np.datetime64 if feature_type == DATE else np.timedelta64
    return Threshold("<", scalar_type(nanoseconds, "ns") if remainder else scalar_type(microseconds, "us"))


def decode_value(feature_type: str, pair: complex) -> Decimal:
    """Return the exact number, or nanosecond count, of `pair`, a stored value and its residual."""
    if feature_type in TEMPORAL_TYPES:
        microseconds = round(pair.real * MICROSECONDS_PER_SECOND if feature_type == DURATION else pair.real)
        return Decimal(microseconds * NANOSECONDS_PER_MICROSECOND + int(pair.imag))
    number = _to_decimal(pair.real)
    return EXACT_CONTEXT.add(number, _to_decimal(pair.imag)) if pair.imag else number


def encode_value(feature_type: str, value: int | Decimal) -> complex:
    """Return the stored value and the residual of `value`, a finite number or a nanosecond count."""
    stored = float(int(value) // NANOSECONDS_PER_MICROSECOND if feature_type in TEMPORAL_TYPES else value)
    if feature_type == DURATION:
        stored /= MICROSECONDS_PER_SECOND
    return complex(stored, EXACT_CONTEXT.subtract(value, decode_value(feature_type, stored)))


def _to_decimal(value: float) -> Decimal:
    """Return the number that `value` represents: its shortest decimal form, or its exact value if it is large."""
    return Decimal(repr(value)) if abs(value) < MAX_EXACT_INTEGER else Decimal(value)
