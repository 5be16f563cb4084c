"""The weight of each neighbor in a vote or a mean."""

from typing import Any

import numpy as np

from fastml._core.parameters import check_choice
from fastml._core.typing import Float64Array


def check_weights(weights: Any) -> None:
    """Raise unless `weights` is a valid value of an estimator's `weights` parameter."""
    if not callable(weights):
        check_choice("weights", weights, ("uniform", "distance", None))


def compute_neighbor_weights(
    weighting: Any, distances: Float64Array, *, shares_ties: bool, allow_negative: bool = False
) -> Float64Array | None:
    """Return the weight of each of the row-wise sorted `distances`, or None if the weights are uniform.

    `weighting` is the estimator's `weights` parameter. With `shares_ties`, equal distances have equal weights.
    """
    if callable(weighting):
        weights = _check_custom_weights(weighting(distances), distances.shape, allow_negative)
        return _average_tied_weights(weights, distances) if shares_ties else weights
    check_weights(weighting)
    if weighting != "distance":
        return None
    # `min_distance / distance` cannot overflow, and is 0 for all but the exact matches if there are any.
    min_distances = distances[:, :1]
    return np.divide(min_distances, distances, out=np.ones_like(distances), where=distances != min_distances)


def _average_tied_weights(weights: Float64Array, distances: Float64Array) -> Float64Array:
    """Return `weights` with the mean over each run of equal `distances`, for functions that depend on the rank."""
    is_tied = distances[:, 1:] == distances[:, :-1]
    if not (is_tied & (weights[:, 1:] != weights[:, :-1])).any():
        return weights
    run_starts = np.flatnonzero(np.column_stack([np.ones(len(weights), bool), ~is_tied]))
    run_lengths = np.diff(run_starts, append=weights.size)
    run_means = np.add.reduceat(weights.ravel(), run_starts) / run_lengths
    return np.repeat(run_means, run_lengths).reshape(weights.shape)


def _check_custom_weights(result: Any, shape: tuple[int, ...], allow_negative: bool) -> Float64Array:
    """Validate the `result` of a `weights` function, and return it as finite float64 weights."""
    weights = np.array(result, np.float64, order="C")
    if weights.shape != shape:
        raise ValueError(f"weights must return the shape of its argument, {shape}; got shape {weights.shape}.")
    is_out_of_range = weights == -np.inf if allow_negative else weights < 0
    is_invalid = np.isnan(weights) | is_out_of_range
    if is_invalid.any():
        forbidden = "-inf" if allow_negative else "a negative weight"
        raise ValueError(f"weights must not return NaN or {forbidden}; got {weights[is_invalid][0]}.")
    # Infinite weights, such as 1 / distance for exact matches, divide the total weight equally among themselves.
    is_infinite = np.isinf(weights)
    has_infinite_weight = is_infinite.any(axis=1)
    weights[has_infinite_weight] = is_infinite[has_infinite_weight]
    if not weights.sum(axis=1).all():
        raise ValueError("weights must return a nonzero sum for each query; got a total weight of zero.")
    return weights
