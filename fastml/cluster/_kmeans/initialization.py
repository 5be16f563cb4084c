"""Initial centers: random rows, or greedy k-means++.

A point's potential is its weight times its squared distance to the closest center chosen so far.
"""

import math
from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.typing import Float64Array, IndexArray
from fastml._kernels.kmeans.kmeans_plusplus import BLOCK_POINTS, sample_points, sum_potentials
from fastml.cluster._kmeans.dataset import KMeansDataset
from fastml.cluster._kmeans.lloyd import get_power_of_two_scale

# Below this total potential, the points that determined the scale have all become centers. The scale is then
# recomputed, so that the remaining squared distances do not underflow.
_MIN_TOTAL_POTENTIAL = 1e-100
_BLOCKS_PER_TASK = 128


def init_centers(dataset: KMeansDataset, method: str, n_clusters: int, rng: np.random.RandomState) -> Float64Array:
    """Return `n_clusters` initial centers, sampled from `dataset` by `method`, "k-means++" or "random".

    `rng` is consumed as in scikit-learn, so the same seed usually gives the same centers.
    """
    if method == "k-means++":
        return _init_kmeans_plusplus(dataset, n_clusters, rng)
    probabilities = dataset.row_weights / dataset.row_weights.sum()
    replace = int(np.count_nonzero(probabilities)) < n_clusters
    row_indices = rng.choice(len(probabilities), n_clusters, replace=replace, p=probabilities)
    dataset.executor.update_progress(n_clusters)
    return dataset.get_coordinates(dataset.get_point_indices(row_indices))


def _init_kmeans_plusplus(dataset: KMeansDataset, n_clusters: int, rng: np.random.RandomState) -> Float64Array:
    """Return `n_clusters` centers, each the best of a few candidates sampled in proportion to their potentials."""
    n_points = len(dataset.weights)
    n_candidates = 2 + int(math.log(n_clusters))

    # With equal distances, the first center is sampled by weight alone.
    closest_distances = np.ones(n_points)
    block_potentials = _compute_block_potentials(dataset, closest_distances, 1)
    center_indices = list(_sample_candidates(dataset, closest_distances, 1, block_potentials, rng.random_sample(1)))

    if n_clusters > 1:
        first_center = dataset.get_coordinates(np.array(center_indices))
        closest_distances = dataset.compute_assigned_distances(first_center, np.zeros(n_points, np.int32))
        closest_distances[dataset.weights == 0] = 0
        select_candidate = dataset.make_candidate_selector(closest_distances, n_candidates)
        scale = get_power_of_two_scale(closest_distances)
    while len(center_indices) < n_clusters:
        block_potentials = _compute_block_potentials(dataset, closest_distances, scale)
        if block_potentials.sum() < _MIN_TOTAL_POTENTIAL:
            scale = get_power_of_two_scale(closest_distances)
            block_potentials = _compute_block_potentials(dataset, closest_distances, scale)
        quantiles = rng.random_sample(n_candidates)
        candidates = _sample_candidates(dataset, closest_distances, scale, block_potentials, quantiles)
        center_indices.append(candidates[select_candidate(candidates, scale)])
        dataset.executor.update_progress(1)
    dataset.executor.update_progress(1)
    return dataset.get_coordinates(np.array(center_indices))


def _compute_block_potentials(dataset: KMeansDataset, closest_distances: Float64Array, scale: float) -> Float64Array:
    """Return the sum of `weight * (closest_distance * scale)**2` for each block of `BLOCK_POINTS` points."""
    n_points = len(closest_distances)
    block_potentials = np.empty(ceil_div(n_points, BLOCK_POINTS))
    task = partial(sum_potentials, closest_distances, dataset.weights, scale, block_potentials)
    dataset.executor.parallel_for(task, n_points, _BLOCKS_PER_TASK * BLOCK_POINTS)
    return block_potentials


def _sample_candidates(
    dataset: KMeansDataset,
    closest_distances: Float64Array,
    scale: float,
    block_potentials: Float64Array,
    quantiles: Float64Array,
) -> IndexArray:
    """Return the index of the point at each of `quantiles` of the cumulative potential."""
    cumulative_potentials = np.cumsum(block_potentials)
    if cumulative_potentials[-1] == 0:  # Every point is already a center.
        return np.full(len(quantiles), np.argmax(dataset.weights > 0))
    return sample_points(closest_distances, dataset.weights, scale, cumulative_potentials, quantiles)
