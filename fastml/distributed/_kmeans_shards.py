"""The worker tasks of distributed k-means: assign the rows of a shard to centers, and sum them by cluster."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse

from fastml._core.serialization import align_arrays
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray
from fastml._core.validation import check_finite, check_matrix
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.cluster_sums import ClusterSums
from fastml.cluster._kmeans.dense import DenseDataset, DenseLloydState
from fastml.cluster._kmeans.initialization import init_centers
from fastml.cluster._kmeans.lloyd import Relocations, find_farthest_indices

# The result of `ClusterSums.export_sums`: the indices of the nonempty clusters, and their sums. The sums have shape
# (cluster, sum or rounding residue, n_features + 1), and their last column is the weight.
ExportedSums = tuple[IndexArray, Float64Array]
# Centers, and the total weight of the rows that each represents.
WeightedCenters = tuple[Float64Array, Float64Array]
# Distances to the assigned centers, and the global indices of those rows.
FarthestRows = tuple[Float64Array, IndexArray]

# For the size estimate of a cached state. Rows are packed as float32 up to this many features, and otherwise as int8.
_MAX_FLOAT32_PACKED_FEATURES = 12
_STATE_BYTES_PER_ROW = 64


class KMeansShard:
    """Immutable rows, of which the first has the global index `row_offset`.

    The Lloyd state is only a cache, which lets the next iteration skip distances. It is not serialized.
    """

    def __init__(self, X: Array, weights: Float64Array | None, row_offset: int, n_jobs: int | None) -> None:
        self.X = align_arrays(X)
        self.weights = align_arrays(weights)
        self.row_offset = row_offset
        self.n_jobs = n_jobs
        self.lock = threading.Lock()
        self.cached_state: DenseLloydState | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KMeansShard, (self.X, self.weights, self.row_offset, self.n_jobs)

    def __sizeof__(self) -> int:
        packed_bytes_per_value = 4 if self.X.shape[1] <= _MAX_FLOAT32_PACKED_FEATURES else 1
        return self.X.nbytes + self.X.size * packed_bytes_per_value + _STATE_BYTES_PER_ROW * len(self.X)

    def make_dataset(self) -> DenseDataset:
        weights = np.broadcast_to(1.0, len(self.X)) if self.weights is None else self.weights
        return DenseDataset(self.X, weights, Executor(self.n_jobs), deduplicate=True)

    def run_with_centers[Result](self, centers: Float64Array, operation: Callable[[DenseLloydState], Result]) -> Result:
        """Return `operation(state)` for a state in which the rows are assigned to `centers`."""
        with self.lock:
            # The cache is empty during the update, so that an exception cannot leave an inconsistent state in it.
            state = self.cached_state
            self.cached_state = None
            if state is None or len(state.centers) != len(centers):
                state = self.make_dataset().make_lloyd_state(centers)
            elif not np.array_equal(state.centers, centers):
                state.centers[:] = centers
                state.update_labels()
            result = operation(state)
            self.cached_state = state
            return result


def make_shard(n_jobs: int | None, X: ArrayLike, row_offset: int, weights: Float64Array | None) -> KMeansShard:
    """Return the block `X` as a shard, or raise unless it is dense and finite."""
    if issparse(X):
        raise TypeError(
            f"X must be dense for distributed k-means; got sparse chunks of type {type(X).__name__}. "
            "Reduce its dimensionality, or use fastml.cluster.KMeans."
        )
    X = check_matrix(X)
    check_finite(X, Executor(n_jobs))
    return KMeansShard(X, weights, row_offset, n_jobs)


def get_dtype(shard: KMeansShard) -> np.dtype:
    return shard.X.dtype


def get_rows(shard: KMeansShard) -> Array:
    return shard.X


def count_positive_rows(shard: KMeansShard) -> int:
    """Return the number of rows of positive weight in `shard`."""
    return len(shard.X) if shard.weights is None else int(np.count_nonzero(shard.weights))


def get_weighted_rows(shard: KMeansShard, row_indices: IndexArray) -> WeightedCenters:
    """Return the rows of `shard` at the local `row_indices` as float64, and their weights."""
    weights = np.ones(len(row_indices)) if shard.weights is None else shard.weights[row_indices]
    return shard.X[row_indices].astype(np.float64, order="C"), weights


def get_positive_rows(shard: KMeansShard, ranks: IndexArray) -> WeightedCenters:
    """Return `get_weighted_rows` for indices that count only the rows of positive weight."""
    return get_weighted_rows(shard, ranks if shard.weights is None else np.flatnonzero(shard.weights)[ranks])


def compute_cluster_sums(shard: KMeansShard, centers: Float64Array, relocations: Relocations) -> ExportedSums:
    """Sum the rows of `shard` by nearest center, applying the `relocations` whose global row indices it contains."""
    start = shard.row_offset
    stop = start + len(shard.X)
    local_relocations = {row - start: cluster for row, cluster in relocations.items() if start <= row < stop}
    return shard.run_with_centers(centers, lambda state: state.compute_cluster_sums(local_relocations).export_sums())


def merge_cluster_sums(centers_shape: tuple[int, ...], *partial_sums: ExportedSums) -> ClusterSums:
    """Return the total of `partial_sums`. `centers_shape` is (n_clusters, n_features)."""
    n_clusters, n_features = centers_shape
    # `ClusterSums` requires points, but merging reads only their metric.
    placeholder_points = Points(np.zeros((1, n_features)), Metric("euclidean", n_features))
    total = ClusterSums(placeholder_points, np.ones(1), n_clusters)
    for cluster_indices, sums in partial_sums:
        total.merge_sums(cluster_indices, sums)
    return total


def merge_exported_sums(centers_shape: tuple[int, ...], *partial_sums: ExportedSums) -> ExportedSums:
    """Return the total of `partial_sums` as arrays, which can be sent to another task."""
    return merge_cluster_sums(centers_shape, *partial_sums).export_sums()


def find_farthest_rows(shard: KMeansShard, centers: Float64Array, n_rows: int) -> FarthestRows:
    """Return up to `n_rows` rows of `shard` that are farthest from the nearest of `centers`."""
    distances, local_indices = shard.run_with_centers(centers, lambda state: state.find_farthest_rows(n_rows))
    return distances, local_indices + shard.row_offset


def merge_farthest_rows(n_rows: int, *shard_results: FarthestRows) -> FarthestRows:
    """Return up to `n_rows` farthest rows of `shard_results`, which must be in shard order to resolve ties."""
    distances, row_indices = map(np.concatenate, zip(*shard_results, strict=True))
    selected = find_farthest_indices(distances, n_rows)
    return distances[selected], row_indices[selected]


def compute_sqrt_inertia(shard: KMeansShard, centers: Float64Array, center: Float64Array | None) -> float:
    """Return the square root of the inertia of `shard` for `centers`, or for the single `center` if it is given."""
    return shard.run_with_centers(centers, lambda state: state.compute_sqrt_inertia(center))


def assign_labels(shard: KMeansShard, centers: Float64Array) -> Array:
    """Return the index of the nearest of `centers` for each row of `shard`."""
    return shard.run_with_centers(centers, lambda state: state.get_row_labels().copy())


def sample_weighted_centers(method: str, n_clusters: int, shard: KMeansShard, seed: int) -> WeightedCenters:
    """Sample `n_clusters` centers from `shard` by `method`, each with the total weight of the rows nearest to it."""
    dataset = shard.make_dataset()
    centers = init_centers(dataset, method, n_clusters, np.random.RandomState(seed))
    labels = dataset.assign_labels(centers)
    return centers, np.bincount(labels, dataset.weights, n_clusters).astype(np.float64)


def merge_weighted_centers(method: str, n_clusters: int, seed: int, *samples: WeightedCenters) -> WeightedCenters:
    """Sample `n_clusters` weighted centers from the union of `samples`. A single sample is returned unchanged."""
    if len(samples) == 1:
        return samples[0]
    centers, weights = map(np.concatenate, zip(*samples, strict=True))
    return sample_weighted_centers(method, n_clusters, KMeansShard(centers, weights, row_offset=0, n_jobs=None), seed)
