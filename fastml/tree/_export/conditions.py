"""Split conditions in terms of the user's feature names and values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastml._core.parameters import check_integer
from fastml.tree._classifier import DecisionTreeClassifier
from fastml.tree._data import schema
from fastml.tree._data.schema import FIRST_CATEGORY_CODE, INFREQUENT_CODE
from fastml.tree._export import temporal
from fastml.tree._export.labels import format_label

_MAX_ABBREVIATED_CATEGORIES = 4
_NEGATED_OPERATORS = {
    "<=": ">",
    "<": ">=",
    "in": "not in",
    "not in": "in",
    "is known": "is missing",
    "is missing": "is known",
}


class Condition(NamedTuple):
    """A predicate on one feature."""

    feature_name: str
    operator: str
    # A value as `decode_threshold` returns it, a list of categories, or None for "is known" and "is missing".
    value: Any
    # Whether a missing value satisfies a comparison with `value`.
    includes_missing: bool
    feature_type: str
    subtype: str

    def negate(self) -> Condition:
        """Return the condition that holds for exactly the other rows."""
        includes_missing = self.value is not None and not self.includes_missing
        return self._replace(operator=_NEGATED_OPERATORS[self.operator], includes_missing=includes_missing)

    def format_text(self, *, show_missing: bool, abbreviate: bool = False, decimals: int | None = None) -> str:
        """Return the condition as text, with `decimals` decimal places in a threshold.

        With `show_missing`, the text says whether missing values satisfy the condition. With `abbreviate`, the name and
        the categories are shortened to fit in a diagram.
        """
        name = format_label(self.feature_name) if abbreviate else self.feature_name
        if self.value is None:
            return f"{name} {self.operator}"
        operand = self._format_value(abbreviate, decimals)
        suffix = " or missing" if show_missing and self.includes_missing else ""
        return f"{name} {self.operator} {operand}{suffix}"

    def _format_value(self, abbreviate: bool, decimals: int | None) -> str:
        if isinstance(self.value, list):
            return _format_categories(self.value, abbreviate)
        if self.feature_type == schema.ORDERED:
            return format_label(repr(self.value)) if abbreviate else repr(self.value)
        if self.feature_type == schema.NUMBER:
            return str(self.value) if decimals is None or isinstance(self.value, int) else f"{self.value:.{decimals}f}"
        nanoseconds = temporal.to_nanoseconds(self.value)
        if self.feature_type == schema.TIME:
            return temporal.format_time(nanoseconds)
        if self.feature_type == schema.DURATION:
            return f"{temporal.format_seconds(nanoseconds)} s"
        return temporal.format_timestamp(nanoseconds) + (" UTC" if self.subtype == schema.ZONED_TIMESTAMP else "")


class TreeExporter:
    """A fitted tree with the feature names, class names and depth limit of one export."""

    def __init__(
        self,
        model: Any,
        feature_names: Sequence[str] | None = None,
        class_names: Any = None,
        max_depth: int | None = None,
    ) -> None:
        if not isinstance(model, DecisionTreeClassifier):
            raise TypeError(f"decision_tree must be a fastml.tree.DecisionTreeClassifier; got {type(model)}.")
        check_is_fitted(model, "tree_")
        self.model = model
        self.tree = model.tree_
        self.schema = model._schema
        generated_names = [f"feature_{feature}" for feature in range(model.n_features_in_)]
        fitted_names = getattr(model, "feature_names_in_", generated_names)
        self.feature_names = _resolve_names("feature_names", feature_names, fitted_names)
        if isinstance(class_names, bool):  # scikit-learn accepts a boolean here.
            class_names = None
        self.class_names = _resolve_names("class_names", class_names, model.classes_)
        self.max_depth = self.tree.max_depth if max_depth is None else check_integer("max_depth", max_depth, 0)

    def list_visible_nodes(self) -> list[int]:
        """Return the nodes at a depth of at most `max_depth`, in preorder."""
        return np.flatnonzero(self.tree.depths <= self.max_depth).tolist()

    def get_predicted_class(self, node: int) -> str:
        """Return the name of the class with the largest weight in `node`."""
        return self.class_names[self.tree.class_counts[node].argmax()]

    def has_missing(self, node: int) -> bool:
        """Return whether a training row in `node` had a missing value in the split feature."""
        return bool(self.tree.has_missing[node])

    def get_condition(self, node: int) -> Condition:
        """Return the condition under which a row goes to the left child of `node`."""
        feature = int(self.tree.feature[node])
        categories = self.schema.categories[feature]
        if categories is not None:
            operator, value = self._get_categorical_test(node, categories)
        elif self.tree.threshold[node] == np.inf:
            operator, value = "is known", None
        else:
            operator, value = schema.decode_threshold(self.schema, self.tree, self.model._threshold_residuals, node)
        return Condition(
            self.feature_names[feature],
            operator,
            value,
            includes_missing=value is not None and bool(self.tree.missing_go_to_left[node]),
            feature_type=self.schema.feature_types[feature],
            subtype=self.schema.subtypes[feature],
        )

    def _get_categorical_test(self, node: int, categories: list[Any]) -> tuple[str, Any]:
        """Return the operator and value of a categorical split. It lists the side that has no unseen categories."""
        tree = self.tree
        codes = tree.levels[tree.level_starts[node] : tree.level_starts[node + 1]]
        codes_go_left = bool(tree.levels_go_to_left[node])
        if INFREQUENT_CODE in codes:
            codes = np.setdiff1d(np.arange(len(categories) + FIRST_CATEGORY_CODE), codes)
            codes_go_left = not codes_go_left
        values = [categories[code - FIRST_CATEGORY_CODE] for code in codes.tolist() if code >= FIRST_CATEGORY_CODE]
        if values:
            return "in" if codes_go_left else "not in", values
        return "is missing" if codes_go_left else "is known", None


def _format_categories(categories: list[Any], abbreviate: bool) -> str:
    """Return `categories` in set notation. With `abbreviate`, list only the first few, as labels."""
    items = list(map(repr, categories))
    if abbreviate:
        items = list(map(format_label, items[:_MAX_ABBREVIATED_CATEGORIES]))
    n_omitted = len(categories) - len(items)
    if n_omitted:
        items.append(f"and {n_omitted} more")
    return "{" + ", ".join(items) + "}"


def _resolve_names(parameter: str, names: Any, default_names: Any) -> list[str]:
    """Return `names` as strings, or `default_names` if it is None. Raise unless the two have the same length."""
    if names is None:
        names = default_names
    elif isinstance(names, str) or len(names) != len(default_names):
        raise ValueError(f"{parameter} must be a list of {len(default_names)} names; got {names!r}.")
    return [str(name) for name in names]
