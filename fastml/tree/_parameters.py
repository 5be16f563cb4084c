"""Validation of the classifier's parameters, and their conversion to growth parameters."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastml._core.parameters import check_choice, check_integer, check_number
from fastml._core.typing import Array
from fastml.tree._growth.plan import ALGORITHMS
from fastml.tree._growth.training_data import GrowthParameters

# Larger than any depth or row count, and small enough to be doubled in an int64.
_UNLIMITED = 1 << 60


def check_parameters(model: Any) -> None:
    """Validate the parameters of `model` that do not depend on the data."""
    check_choice("criterion", model.criterion, ("gini", "entropy", "log_loss"))
    check_choice("splitter", model.splitter, ("best",))
    check_choice("pruning", model.pruning, (None, "mdl", "cv"))
    check_choice("algorithm", model.algorithm, ALGORITHMS)
    check_number("ccp_alpha", model.ccp_alpha, allow_zero=True)
    if model.monotonic_cst is not None:
        raise ValueError(f"monotonic_cst must be None, because it is not supported; got {model.monotonic_cst!r}.")
    make_growth_parameters(model, n_rows=1, n_features=1, n_classes=1, total_weight=1)


def make_growth_parameters(
    model: Any, n_rows: int, n_features: int, n_classes: int, total_weight: float
) -> GrowthParameters:
    """Validate the stopping rules of `model`, and resolve them for training data of the given size."""
    max_depth = _UNLIMITED if model.max_depth is None else check_integer("max_depth", model.max_depth, 1)
    if model.max_leaf_nodes is not None:
        max_depth = min(max_depth, check_integer("max_leaf_nodes", model.max_leaf_nodes, 2) - 1)
    min_weight_fraction = check_number("min_weight_fraction_leaf", model.min_weight_fraction_leaf, allow_zero=True)
    if min_weight_fraction > 0.5:
        raise ValueError(f"min_weight_fraction_leaf must be at most 0.5; got {min_weight_fraction}.")
    uses_entropy = model.criterion != "gini"
    max_features = resolve_max_features(model.max_features, n_features)
    min_decrease = check_number("min_impurity_decrease", model.min_impurity_decrease, allow_zero=True)
    return GrowthParameters(
        n_classes=n_classes,
        uses_entropy=uses_entropy,
        max_depth=min(max_depth, _UNLIMITED),
        max_features=max_features if max_features < n_features else 0,
        min_samples_split=_resolve_row_count("min_samples_split", model.min_samples_split, 2, n_rows),
        min_samples_leaf=_resolve_row_count("min_samples_leaf", model.min_samples_leaf, 1, n_rows),
        min_weight_leaf=min_weight_fraction * total_weight,
        # The kernels compute entropy in nats, and the parameter is in bits.
        min_gain=min_decrease * total_weight * (math.log(2) if uses_entropy else 1),
    )


def resolve_max_features(max_features: Any, n_features: int) -> int:
    """Validate `max_features`, and return it as a number of features."""
    if max_features is None:
        return n_features
    if isinstance(max_features, str):
        check_choice("max_features, if it is a string,", max_features, ("sqrt", "log2"))
        return max(1, int(math.sqrt(n_features) if max_features == "sqrt" else math.log2(n_features)))
    if _is_fraction(max_features):
        return max(1, int(_check_fraction("max_features", max_features) * n_features))
    return check_integer("max_features", max_features, 1)


def make_categorical_mask(categorical_features: Any, feature_names: list[str] | None, n_features: int) -> Array:
    """Convert `categorical_features`, a list of names or indices or one boolean per feature, to a boolean mask."""
    mask = np.zeros(n_features, bool)
    if categorical_features is None or (isinstance(categorical_features, str) and categorical_features == "from_dtype"):
        return mask
    if np.ndim(categorical_features) != 1:
        raise ValueError(f"categorical_features must be a list of columns, or None; got {categorical_features!r}.")
    if len(categorical_features) and all(isinstance(entry, bool | np.bool_) for entry in categorical_features):
        if len(categorical_features) != n_features:
            raise ValueError(
                f"A boolean categorical_features must have one element for each of the {n_features} features of X; "
                f"got {len(categorical_features)}."
            )
        return np.array(categorical_features, bool)
    for entry in categorical_features:
        if isinstance(entry, str) and feature_names is not None and entry in feature_names:
            mask[feature_names.index(entry)] = True
        elif isinstance(entry, Integral) and 0 <= int(entry) < n_features:
            mask[int(entry)] = True
        else:
            raise ValueError(
                f"categorical_features must contain feature names of X or indices in [0, {n_features}); got {entry!r}."
            )
    return mask


def _resolve_row_count(name: str, value: Any, minimum: int, n_rows: int) -> int:
    """Return the parameter `name`, an integer or a fraction of `n_rows`, as a row count of at least `minimum`."""
    if _is_fraction(value):
        return max(minimum, math.ceil(_check_fraction(name, value) * n_rows))
    return min(check_integer(name, value, minimum), _UNLIMITED)


def _is_fraction(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, Integral)


def _check_fraction(name: str, value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError(f"{name} must be an integer, or a float in (0, 1]; got {value}.")
    return value
