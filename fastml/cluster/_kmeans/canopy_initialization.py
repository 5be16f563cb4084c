"""The initial centers for n_clusters="canopy"."""

from typing import Any

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._search import compute_distance_matrix
from fastml.cluster._canopy_search.recursion import ClusterSearch
from fastml.cluster._kmeans.tolerance import estimate_max_deviation

# The number of rows farthest from their centers that are tested for needing a center of their own.
_MAX_FAR_ROWS = 256
# A far row needs one if it would move its cluster's mean by more than this fraction of the distance to the next center.
_MAX_RELATIVE_SHIFT = 0.05


def find_canopy_centers(dataset: Any, rows: Array, weights: Float64Array, executor: Executor) -> Float64Array:
    """Return the cluster means of the weighted `rows`, and a center for each row of `dataset` that would displace one.

    `rows` are those of `dataset`, or a sample of them. Without its own center, k-means would give a far row one of
    the others, and merge two clusters.
    """
    search = ClusterSearch(rows, weights, np.random.default_rng(0), executor)
    centers = search.compute_means(search.find_clusters())
    if len(centers) == 1:
        return centers
    state = dataset.make_lloyd_state(centers)
    cluster_weights = state.compute_cluster_weights()
    far_distances, far_indices = state.find_farthest_rows(_MAX_FAR_ROWS)
    min_distance = estimate_max_deviation(dataset)
    far_indices = far_indices[far_distances > min_distance]
    if not len(far_indices):
        return centers
    far_rows, far_weights = dataset.get_weighted_rows(far_indices)
    for row, weight in zip(far_rows, far_weights, strict=True):
        distances = _compute_distances(row, centers, executor)
        cluster = distances.argmin()
        separation = np.partition(_compute_distances(centers[cluster], centers, executor), 1)[1]
        shift = distances[cluster] * (weight / max(cluster_weights[cluster], weight))
        if distances[cluster] > max(min_distance, separation) and shift > _MAX_RELATIVE_SHIFT * separation:
            centers = np.vstack([centers, row])
            cluster_weights = np.append(cluster_weights, weight)
    return centers


def _compute_distances(row: Float64Array, centers: Float64Array, executor: Executor) -> Float64Array:
    """Return the distance from `row` to each of `centers`."""
    metric = Metric("euclidean", len(row))
    return compute_distance_matrix(Points(row[None], metric), Points(centers, metric), np.float64, executor)[0]
