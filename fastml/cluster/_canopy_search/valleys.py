"""A test for a density valley between two clusters, which a single convex cluster does not have.

Rows in a cylinder around the line through both centers are projected onto that line. If their density is log-concave,
as a Gaussian or uniform one is, the projection is unimodal: it is no lower between the centers than at both of them.
"""

import math

import numpy as np
from scipy.special import betainc

from fastml._core.typing import Array, Float64Array

# Lengths along the line are fractions of the distance between the centers.
# The interval around a center extends this many standard deviations of its cluster, within the next two bounds.
_PEAK_STANDARD_DEVIATIONS = 1.5
_MIN_PEAK_HALF_WIDTH = 1e-6
_MAX_PEAK_HALF_WIDTH = 0.2
# The interval between the centers starts this many of those half-widths from each.
_VALLEY_MARGIN = 1.75
# This bound on that margin excludes the tail of a large cluster, which can outweigh a small one.
_MIN_VALLEY_MARGIN = 0.1
# The weight of the prior for a cluster's variance along the line, as a number of rows.
_PRIOR_ROWS = 1
# The cylinder contains this fraction of the rows of both clusters.
_CYLINDER_QUANTILE = 0.9


def compute_valley_p_value(rows: Float64Array, weights: Float64Array, in_first: Array, in_second: Array) -> float:
    """Return the p-value of the hypothesis that the density between two clusters is not below that at both centers.

    `in_first` and `in_second` are boolean masks of their `rows`. A cluster of one row gives 1.
    """
    masks = [in_first, in_second]
    if min(map(np.count_nonzero, masks)) < 2:
        return 1.0
    positions, axis_distances = _project_rows(rows, weights, in_first, in_second)
    member_distances = np.sort(axis_distances[in_first | in_second])
    in_cylinder = axis_distances <= member_distances[int(_CYLINDER_QUANTILE * len(member_distances))]

    peaks = [np.average(positions[mask], weights=weights[mask]) for mask in masks]
    if not peaks[1] > peaks[0]:
        return 1.0
    length = peaks[1] - peaks[0]
    positions = (positions - peaks[0]) / length
    offsets = [np.abs(positions), np.abs(1 - positions)]
    # The variance of each other direction is a prior for that along the line, which a few rows underestimate.
    prior_variances = axis_distances / max(1, rows.shape[1] - 1)
    deviations = []
    for offset, mask in zip(offsets, masks, strict=True):
        deviation = math.sqrt(np.average(np.square(offset[mask]), weights=weights[mask]))
        prior_deviation = math.sqrt(np.average(prior_variances[mask], weights=weights[mask])) / length
        deviations.append(math.hypot(deviation, prior_deviation * math.sqrt(_PRIOR_ROWS / np.count_nonzero(mask))))
    half_widths = np.clip(_PEAK_STANDARD_DEVIATIONS * np.array(deviations), _MIN_PEAK_HALF_WIDTH, _MAX_PEAK_HALF_WIDTH)
    margins = np.maximum(_VALLEY_MARGIN * half_widths, _MIN_VALLEY_MARGIN)
    valley_weights = weights[in_cylinder & (positions > margins[0]) & (positions < 1 - margins[1])]
    valley_width = 1 - margins.sum()
    return max(
        _compare_densities(weights[in_cylinder & (offset <= half_width)], 2 * half_width, valley_weights, valley_width)
        for offset, half_width in zip(offsets, half_widths, strict=True)
    )


def _project_rows(
    rows: Float64Array, weights: Float64Array, in_first: Array, in_second: Array
) -> tuple[Float64Array, Float64Array]:
    """Return each row's position along the line through two cluster means, and its squared distance to that line.

    A position is proportional to the difference of the mean squared distances to both clusters. Those means omit the
    row itself, whose zero distance would separate any two sets in many dimensions.
    """
    fractions = [weights * mask / weights[mask].sum() for mask in (in_first, in_second)]
    first_mean, second_mean = (np.einsum("i,ij->j", cluster_fractions, rows) for cluster_fractions in fractions)
    length = max(math.sqrt(np.square(second_mean - first_mean).sum()), np.finfo(float).tiny)
    centered_rows = rows - first_mean
    positions = np.einsum("ij,j->i", centered_rows, (second_mean - first_mean) / length)
    axis_distances = np.einsum("ij,ij->i", centered_rows, centered_rows) - np.square(positions)
    # Rounding error must not make a distance negative, or define a cylinder in one dimension.
    axis_distances = np.maximum(axis_distances, 0) * (rows.shape[1] > 1)

    mean_squares = []
    for mean_position, cluster_fractions in zip((0, length), fractions, strict=True):
        squared_distances = axis_distances + np.square(positions - mean_position)
        variance = (cluster_fractions * squared_distances).sum()
        mean_squares.append((squared_distances + variance) / (1 - cluster_fractions))
    return (mean_squares[0] - mean_squares[1]) / (2 * length), axis_distances


def _compare_densities(
    peak_weights: Float64Array, peak_width: float, valley_weights: Float64Array, valley_width: float
) -> float:
    """Return the binomial p-value of the weight in the peak interval, if both intervals had the same density."""
    if not len(peak_weights):
        return 1.0
    # Kish's effective sample size makes the result independent of the scale of the weights.
    weights = np.append(peak_weights, valley_weights)
    rows_per_weight = weights.sum() / np.square(weights).sum()
    peak_count = peak_weights.sum() * rows_per_weight
    valley_count = valley_weights.sum() * rows_per_weight
    return float(betainc(peak_count, valley_count + 1, peak_width / (peak_width + valley_width)))
