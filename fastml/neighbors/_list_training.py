"""Training the inverted lists of a ClusterIndex by k-means."""

import math
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastml._core.targets import factorize_labels
from fastml._core.threads import Executor
from fastml._core.typing import Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._search import assign_labels
from fastml._search.ivf import ListAssignment

# Larger values improve the lists too little to justify the k-means time.
_INIT_POINTS_PER_CENTROID = 16
_MAX_POINTS_PER_CENTROID = 128
_MAX_ITERATIONS = 10


def get_default_n_lists(n_points: int) -> int:
    return max(1, round(math.sqrt(n_points)))


def train_lists(
    points: Points, n_lists: int | str, training_indices: IndexArray, seed: int, executor: Executor
) -> ListAssignment:
    """Fit up to `n_lists` centers, assign each point to the nearest, and drop the empty lists.

    The centers are fitted to a prefix of `training_indices`, which must be shuffled. `n_lists="canopy"` uses all.
    """
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        centers = _fit_centers(points, n_lists, training_indices, seed, executor.n_jobs)
    # The cosine embedding has more dimensions than the rows have features.
    centers = centers[:, : points.array.shape[1]].astype(np.float64)
    nonempty_lists, labels = factorize_labels(assign_labels(points, centers, executor))
    offsets = np.append(0, np.cumsum(np.bincount(labels)))
    return ListAssignment(centers[nonempty_lists], np.argsort(labels, kind="stable"), offsets)


def _fit_centers(
    points: Points, n_lists: int | str, training_indices: IndexArray, seed: int, n_jobs: int | None
) -> Array:
    """Return k-means centers that are initialized on a small sample, and then fitted to a larger one."""
    # Imported here because it is slow to import, and only a ClusterIndex needs it.
    from fastml.cluster import DensityCanopy, KMeans

    if isinstance(n_lists, str):
        rows = _get_coordinates(points)
        medoids = DensityCanopy(radius="mean", n_jobs=n_jobs).fit(rows).cluster_centers_
        return KMeans(len(medoids), init=medoids, n_jobs=n_jobs).fit(rows).cluster_centers_
    rows = _get_coordinates(points.select(training_indices[: _MAX_POINTS_PER_CENTROID * n_lists]))
    n_clusters = min(n_lists, len(training_indices))
    model = KMeans(n_clusters, max_iter=1, tol=0, random_state=seed, n_jobs=n_jobs)
    model.fit(rows[: _INIT_POINTS_PER_CENTROID * n_clusters])
    model.set_params(init=model.cluster_centers_, max_iter=_MAX_ITERATIONS)
    return model.fit(rows).cluster_centers_


def _get_coordinates(points: Points) -> Array:
    """Return the rows of `points` or, for the cosine metric, their normalized embeddings as float32."""
    if not points.metric.has_embedding:
        return points.get_rows()
    embeddings = np.empty((points.n_points, points.metric.n_dims))
    points.copy_to(embeddings, 0, points.n_points)
    return embeddings.astype(np.float32)
