"""Direct float64 numpy implementations of the clustering algorithms."""

import numpy as np
from scipy.spatial.distance import cdist

TIE_TOLERANCE = 1e-10
# Keeps the argument of a logarithm positive.
MIN_LOG_ARGUMENT = 1e-300


def run_lloyd(X, centers, n_iter, weights=None):
    """Return the centers and labels after `n_iter` Lloyd iterations from `centers`."""
    X = np.asarray(X, np.float64)
    centers = np.array(centers, np.float64)
    weights = np.ones(len(X)) if weights is None else weights
    for _ in range(n_iter):
        distances = cdist(X, centers)
        labels = distances.argmin(axis=1)
        min_distances = distances.min(axis=1) * (weights > 0)
        empty_clusters = [cluster for cluster in range(len(centers)) if not weights[labels == cluster].any()]
        for cluster, row in zip(empty_clusters, np.argsort(-min_distances, kind="stable"), strict=False):
            if min_distances[row] > 0:
                labels[row] = cluster
        for cluster in range(len(centers)):
            is_member = labels == cluster
            if weights[is_member].any():
                centers[cluster] = np.average(X[is_member], axis=0, weights=weights[is_member])
    return centers, cdist(X, centers).argmin(axis=1)


def run_canopy(distances, t1, t2):
    """Return the center indices and the membership matrix of Canopy for a square matrix of `distances`."""
    is_remaining = np.ones(len(distances), bool)
    centers = []
    while is_remaining.any():
        centers.append(is_remaining.argmax())
        is_remaining &= distances[centers[-1]] >= t2
    return centers, distances[centers] < t1


def run_density_canopy(distances):
    """Return the radius, each canopy's row indices, and the medoids for a square matrix of `distances`."""
    n_rows = len(distances)
    radius = distances.sum() / (n_rows * (n_rows - 1))
    remaining = np.arange(n_rows)
    centers = []
    canopies = []
    while len(remaining):
        remaining_distances = distances[np.ix_(remaining, remaining)]
        neighborhoods = remaining_distances < radius
        sizes = neighborhoods.sum(axis=1)
        if sizes.max() == 1:
            break
        scores = sizes.astype(float)
        if centers:
            distance_sums = ((neighborhoods @ remaining_distances) * neighborhoods).sum(axis=1)
            mean_distances = np.maximum(distance_sums / np.maximum(sizes * (sizes - 1), 1), 1e-12 * radius)
            if len(centers) == 1:
                separations = [
                    row[sizes > size].min() if size < sizes.max() else row.max()
                    for row, size in zip(remaining_distances, sizes, strict=True)
                ]
                scores = np.log(np.maximum(sizes * separations / mean_distances, MIN_LOG_ARGUMENT))
            else:
                scores = np.log(sizes / mean_distances) + np.log(distances[np.ix_(remaining, centers)]).mean(axis=1)
        best_index = find_first_maximum(np.where(sizes > 1, scores, -np.inf))
        centers.append(remaining[best_index])
        canopies.append(remaining[neighborhoods[best_index]])
        remaining = remaining[~neighborhoods[best_index]]
    return radius, canopies, [find_medoid(distances, canopy) for canopy in canopies]


def find_medoid(distances, row_indices):
    """Return the first of `row_indices` with the minimum sum of `distances` to the others."""
    distance_sums = distances[np.ix_(row_indices, row_indices)].sum(axis=1)
    return row_indices[find_first_maximum(-np.log(distance_sums + MIN_LOG_ARGUMENT))]


def find_first_maximum(scores):
    """Return the index of the first of `scores` that is within `TIE_TOLERANCE` of their maximum."""
    return np.argmax(scores >= scores.max() - TIE_TOLERANCE)
