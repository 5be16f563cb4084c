"""Translation of scikit-learn's metric names and parameters to compiled metrics."""

from collections.abc import Mapping
from math import inf
from typing import Any

from fastml._core.parameters import check_number
from fastml._kernels.core.metric import METRIC_TYPES, Metric

_ALIASES = {
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "l1": "manhattan",
    "l2": "euclidean",
    "p": "minkowski",
    "sokalmichener": "rogerstanimoto",
}
_METRIC_BY_MINKOWSKI_POWER = {1: "manhattan", 2: "euclidean", inf: "chebyshev"}


def get_canonical_metric(metric: Any) -> Any:
    """Return the canonical name of a metric alias, such as "euclidean" for "l2". Return anything else unchanged."""
    return _ALIASES.get(metric, metric) if isinstance(metric, str) else metric


def resolve_metric(metric: Any, params: dict[str, Any], p: float | None = 2) -> tuple[Any, dict[str, Any]]:
    """Return the effective metric and its parameters.

    `params["p"]` overrides `p`. An unweighted Minkowski metric with a power of 1, 2 or infinity gets its own name.
    """
    if get_canonical_metric(metric) != "minkowski":
        return metric, dict(params)
    params = {"p": p, "w": None, **params}
    power = check_number("p", params["p"], allow_zero=False)
    if params["w"] is None and power in _METRIC_BY_MINKOWSKI_POWER:
        other_params = {name: value for name, value in params.items() if name not in ("p", "w")}
        return _METRIC_BY_MINKOWSKI_POWER[power], other_params
    return "minkowski", params


def is_compiled(metric: Any) -> bool:
    """Return whether `metric` names a metric that has a kernel."""
    return isinstance(metric, str) and get_canonical_metric(metric) in METRIC_TYPES


def is_translation_invariant(metric: Any) -> bool:
    """Return whether `metric` is compiled and depends only on the differences between rows."""
    return is_compiled(metric) and metric not in ("cosine", "haversine")


def get_compiled_metric_name(metric: Any, params: Mapping[str, Any]) -> str | None:
    """Return the canonical name of an effective metric, or None if no kernel supports it with these `params`."""
    if not is_compiled(metric):
        return None
    name = get_canonical_metric(metric)
    supported_params = {"p"} if name == "minkowski" else set()
    passed_params = {key for key, value in params.items() if value is not None}
    return name if passed_params <= supported_params else None


def make_compiled_metric(metric: Any, params: Mapping[str, Any], n_features: int) -> Metric | None:
    """Return the kernels' form of an effective metric, or None if it has none."""
    name = get_compiled_metric_name(metric, params)
    if name is None:
        return None
    if name == "haversine" and n_features != 2:
        raise ValueError(f"X must have 2 columns, latitude and longitude, for the haversine metric; got {n_features}.")
    return Metric(name, n_features, params["p"] if name == "minkowski" else 2)
