"""The best partition of a small sample, among those that k-means reaches from the canopies of several radii."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincc

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.density_peaks import select_density_peaks
from fastml._search import compute_distance_matrix
from fastml.cluster._canopy_search.valleys import compute_valley_p_value
from fastml.cluster._kmeans.dataset import KMeansDataset
from fastml.cluster._kmeans.dataset_factory import make_dataset
from fastml.cluster._kmeans.lloyd import get_power_of_two_scale, run_lloyd

# Fewer distinct rows than this that are far from all others are outliers.
MIN_CLUSTER_SIZE = 5
# A row is an outlier if its distance to its nearest rows exceeds the same distance of those rows by this factor.
_OUTLIER_FACTOR = 6
# Radii are the distance quantiles 0.5 * _QUANTILE_RATIO**j, down to balls of about this many other rows.
_QUANTILE_RATIO = 0.75
_MIN_MEAN_NEIGHBORS = 1
# Radii between the median and the maximum distance find small clusters beside one that has most of the rows.
_MAX_LARGE_RADII = 6
# The quantiles are computed from the distances of about this many rows to all rows.
_QUANTILE_ROWS = 128
# Below this fraction of the first canopy's density, a canopy is usually the remainder of a previous one's cluster.
_MIN_RELATIVE_DENSITY = 0.25
_MAX_ITERATIONS = 10
# Silhouettes that agree to this many digits belong to the same partition.
_SILHOUETTE_DIGITS = 7
# Bounds on the valley tests: the partitions of highest silhouette, and in each the clusters of highest silhouette.
_MAX_TESTED_PARTITIONS = 3
_MAX_TESTED_CLUSTERS = 6
# The level for splitting a cluster is lower than that for the whole input, because there may be many clusters.
_ROOT_SIGNIFICANCE_LEVEL = 1e-2
_CLUSTER_SIGNIFICANCE_LEVEL = 2e-4
# An input of up to this many rows is too small for a test. Its clusters need this mean silhouette instead.
_MAX_UNTESTED_ROWS = 30
_MIN_UNTESTED_SILHOUETTE = 0.8


class Partition(NamedTuple):
    """The clusters that k-means reaches from the canopies of `radius`."""

    radius: float
    centers: Float64Array
    labels: Array
    silhouette: float
    # The mean silhouette coefficient of each cluster.
    cluster_silhouettes: Float64Array


def find_partition(
    rows: Float64Array, weights: Float64Array, executor: Executor, *, is_root: bool
) -> tuple[Partition | None, Array]:
    """Return the best partition of the distinct `rows` that has a density valley, or None, and an outlier mask.

    `weights` are positive and at most 1. `is_root` means that `rows` represent the whole input, and not one cluster.
    """
    points = Points(rows, Metric("euclidean", rows.shape[1]))
    distances = compute_distance_matrix(points, points, np.float64, executor)
    is_outlier = _find_outliers(distances)
    if is_outlier.any():
        rows = rows[~is_outlier]
        weights = weights[~is_outlier]
        distances = distances[np.ix_(~is_outlier, ~is_outlier)]
    scale = get_power_of_two_scale(distances)
    distances *= scale
    origin = rows[0]
    rows = (rows - origin) * scale
    dataset = make_dataset(rows, weights, executor, deduplicate=False)
    partitions = [
        _refine_centers(dataset, rows[center_indices], radius / scale)
        for radius, center_indices in _iter_canopy_centers(distances.astype(np.float32), weights)
    ]
    # Several radii often lead to the same partition. The largest of them represents it.
    by_silhouette = {round(partition.silhouette, _SILHOUETTE_DIGITS): partition for partition in reversed(partitions)}
    significance_level = _ROOT_SIGNIFICANCE_LEVEL if is_root else _CLUSTER_SIGNIFICANCE_LEVEL
    is_small = is_root and len(rows) <= _MAX_UNTESTED_ROWS
    for _, partition in sorted(by_silhouette.items(), reverse=True)[:_MAX_TESTED_PARTITIONS]:
        is_separated = is_small and partition.cluster_silhouettes.min() >= _MIN_UNTESTED_SILHOUETTE
        if is_separated or _compute_p_value(rows, weights, partition) < significance_level:
            return partition._replace(centers=partition.centers / scale + origin), is_outlier
    return None, is_outlier


def _find_outliers(distances: Float64Array) -> Array:
    """Return a mask of the rows in groups of under `MIN_CLUSTER_SIZE` that are far from the others, by local scale."""
    if len(distances) < 2 * MIN_CLUSTER_SIZE:
        return np.zeros(len(distances), bool)
    rank = MIN_CLUSTER_SIZE - 1
    neighbor_distances = np.partition(distances, rank, axis=1)[:, rank]
    neighbors = (distances == neighbor_distances[:, None]).argmax(axis=1)
    return neighbor_distances / _OUTLIER_FACTOR > neighbor_distances[neighbors]


def _iter_canopy_centers(distances: Array, weights: Float64Array) -> Iterator[tuple[float, IndexArray]]:
    """Yield each radius that gives a new set of two or more canopies, with the row indices of their centers."""
    n_rows = len(weights)
    sample = np.sort(distances[:: max(1, n_rows // _QUANTILE_ROWS)], axis=None)
    sample = sample[np.searchsorted(sample, 0, side="right") :]
    if not len(sample):
        return
    n_quantiles = 1 + max(0, int(math.log(2 * _MIN_MEAN_NEIGHBORS / n_rows, _QUANTILE_RATIO)))
    small_radii = sample[(0.5 * _QUANTILE_RATIO ** np.arange(n_quantiles) * len(sample)).astype(int)]
    max_distance = float(distances.max())
    n_large_radii = min(_MAX_LARGE_RADII, 1 + int(math.log2(max_distance / float(small_radii[0]))))
    large_radii = np.geomspace(max_distance, small_radii[0], n_large_radii + 2)[1:-1]

    float32_weights = weights.astype(np.float32)
    previous_centers = set()
    for radius in [*large_radii, *small_radii]:
        center_indices, densities = select_density_peaks(distances, float32_weights, radius)
        if radius <= small_radii[0]:
            center_indices = center_indices[densities >= _MIN_RELATIVE_DENSITY * densities.max(initial=0)]
        key = frozenset(center_indices.tolist())
        if len(key) > 1 and key not in previous_centers:
            previous_centers.add(key)
            yield float(radius), center_indices


def _refine_centers(dataset: KMeansDataset, initial_centers: Float64Array, radius: float) -> Partition:
    """Run k-means from `initial_centers`, and compute the silhouette of the result.

    The silhouette uses root mean square distances to clusters, which follow from the distances to their centers.
    """
    state = dataset.make_lloyd_state(initial_centers)
    result = run_lloyd(state, _MAX_ITERATIONS, np.float64, dataset.executor.without_progress())
    labels = result.labels
    weights = dataset.weights
    n_clusters = len(initial_centers)
    own_cluster = np.arange(len(labels)), labels
    cluster_weights = np.maximum(np.bincount(labels, weights, n_clusters), np.finfo(float).tiny)
    mean_squares = np.square(dataset.compute_distance_matrix(result.centers))
    mean_squares += np.bincount(labels, weights * mean_squares[own_cluster], n_clusters) / cluster_weights
    other_fractions = 1 - weights / cluster_weights[labels]
    is_defined = other_fractions > 0
    intra_distances = np.sqrt(mean_squares[own_cluster] / np.where(is_defined, other_fractions, 1))
    mean_squares[own_cluster] = np.inf
    inter_distances = np.sqrt(mean_squares.min(axis=1))
    denominators = np.maximum(np.maximum(intra_distances, inter_distances), np.finfo(float).tiny)
    silhouettes = is_defined * (inter_distances - intra_distances) / denominators
    cluster_sums = np.bincount(labels, weights * silhouettes, n_clusters)
    return Partition(radius, result.centers, labels, cluster_sums.sum() / weights.sum(), cluster_sums / cluster_weights)


def _compute_p_value(rows: Float64Array, weights: Float64Array, partition: Partition) -> float:
    """Return the p-value of the hypothesis that no density valley separates adjacent clusters of `partition`."""
    centers = partition.centers
    labels = partition.labels
    sizes = np.bincount(labels, minlength=len(centers))
    pairs = set()
    for cluster in np.argsort(-partition.cluster_silhouettes * np.sqrt(sizes), kind="stable")[:_MAX_TESTED_CLUSTERS]:
        squared_distances = np.square(centers - centers[cluster]).sum(axis=1)
        squared_distances[cluster] = np.inf
        pairs.add(tuple(sorted([cluster, squared_distances.argmin()])))
    p_values = [compute_valley_p_value(rows, weights, labels == i, labels == j) for i, j in sorted(pairs)]
    # One deep valley suffices, and so do several shallow ones, which Fisher's method combines.
    log_sum = np.log(np.maximum(p_values, np.finfo(float).tiny)).sum()
    p_value = min(*p_values, gammaincc(len(p_values), -log_sum))
    # The tested clusters are selected among all.
    return float(p_value) * (len(centers) - 1)
