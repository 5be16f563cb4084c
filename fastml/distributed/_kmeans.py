"""Distributed k-means: the local Lloyd loop, with cluster sums reduced over row shards."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastml import cluster
from fastml._core.docstrings import extract_docstring_sections, substitute_docstring
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray, Matrix
from fastml._core.validation import check_features
from fastml._search.packing import MAX_TILE_DIMS
from fastml.cluster._canopy_search.recursion import MAX_SAMPLE_SIZE
from fastml.cluster._kmeans.dataset import sample_indices
from fastml.cluster._kmeans.dense import move_centers_to_means
from fastml.cluster._kmeans.lloyd import LloydState, Relocations
from fastml.distributed import _kmeans_shards as shards
from fastml.distributed._blocks import (
    Blocks,
    align_weight_blocks,
    make_meta,
    persist_weighted_shards,
    split_into_row_blocks,
    sum_block_scores,
)
from fastml.distributed._collections import is_dask, unify_collections
from fastml.distributed._graph import (
    Delayed,
    compute,
    make_task,
    partial_tree_reduce,
    persist_value,
    tree_reduce,
)
from fastml.distributed._predictions import predict_blockwise, to_local_estimator

# Up to this many bytes over all shards, each task embeds a copy of the centers, which avoids a separate upload.
_MAX_INLINE_CENTER_BYTES = 1 << 22
# The exclusive upper bound of the seeds that are sent to tasks.
_SEED_BOUND = 2**31
# Bounds on the sample that the client collects for n_clusters="canopy".
_MAX_CANOPY_ROWS = 100_000
_MAX_CANOPY_VALUES = 1 << 24


@substitute_docstring(extract_docstring_sections(cluster.KMeans))
class KMeans(cluster.KMeans):
    """:class:`fastml.cluster.KMeans` over the row shards of a Dask array.

    The same initial centers give the same labels as the local estimator. The same seed does not, because centers are
    sampled from each shard and then again from those samples.

    For Dask input, `labels_` and the results of methods are Dask arrays, n_clusters="canopy" searches a sample of up
    to 100,000 rows, and `n_jobs` is the number of threads per task. Local input is processed locally.

    {sections}

    Examples
    --------
    >>> import dask.array as da
    >>> from fastml.distributed import KMeans
    >>> model = KMeans(2, init=[[0], [1]]).fit(da.from_array([[0], [2], [10], [12]], chunks=(3, 1)))
    >>> model.cluster_centers_.ravel(), model.labels_.compute().tolist()
    (array([ 1., 11.]), [0, 0, 1, 1])
    """

    def predict(self, X: ArrayLike) -> Any:
        """Assign each row to its nearest center. A tie goes to the lower index.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_samples, n_features)
            The rows to assign.

        Returns
        -------
        int32 array of shape (n_samples,)
            The index of each row's nearest center: a lazy Dask array for Dask input, and otherwise a numpy array.
        """
        if not is_dask(X):
            return super().predict(X)
        return predict_blockwise(self._make_local_model(X), cluster.KMeans.predict, X, np.empty(0, np.int32))

    def transform(self, X: ArrayLike) -> Any:
        """Compute the distance from each row to each center.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_samples, n_features)
            The rows to transform.

        Returns
        -------
        array of shape (n_samples, n_clusters)
            The euclidean distances: a lazy Dask array for Dask input, and otherwise a numpy array.
        """
        if not is_dask(X):
            return super().transform(X)
        model = self._make_local_model(X)
        output_meta = np.asarray(model.transform(make_meta(X)))
        return predict_blockwise(model, cluster.KMeans.transform, X, output_meta)

    def score(self, X: ArrayLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None) -> float:
        """Compute the negative inertia of X, so that a higher score is better.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_samples, n_features)
            The rows to score.
        y : None
            Ignored. Accepted for compatibility with pipelines.
        sample_weight : Dask or local array-like of shape (n_samples,), default=None
            The nonnegative weight of each row. Its chunks need not match those of X. None gives weights of 1.

        Returns
        -------
        float
            The negative weighted sum of squared distances from the rows to their nearest centers.
        """
        if not is_dask(X):
            return super().score(X, y, sample_weight)
        model = persist_value(self._make_local_model(X))
        X, sample_weight = unify_collections(X=X, sample_weight=sample_weight)
        blocks = split_into_row_blocks(X)
        return sum_block_scores(_score_block, blocks, sample_weight, [model] * len(blocks.tasks))[0]

    def _make_local_model(self, X: ArrayLike) -> cluster.KMeans:
        """Validate the features of the Dask collection `X`, and return a local model that tasks can apply to it."""
        check_is_fitted(self, "cluster_centers_")
        check_features(self, make_meta(X), reset=False)
        return to_local_estimator(self, cluster.KMeans)

    def _make_training_dataset(self, X: ArrayLike, sample_weight: ArrayLike, executor: Executor) -> tuple[Matrix, Any]:
        if not is_dask(X):
            return super()._make_training_dataset(X, sample_weight, executor)
        n_features = check_features(self, make_meta(X), reset=True).shape[1]
        if n_features > MAX_TILE_DIMS:
            raise ValueError(
                f"X must have at most {MAX_TILE_DIMS:,} features for distributed k-means; got {n_features:,}."
            )
        X, sample_weight = unify_collections(X=X, sample_weight=sample_weight)
        blocks = split_into_row_blocks(X)
        weight_blocks = align_weight_blocks(blocks, sample_weight)
        make_shard = partial(shards.make_shard, self.n_jobs)
        shard_tasks = blocks.map_blocks(make_shard, blocks.offsets[:-1], weight_blocks)
        persisted_shards, total_weights = persist_weighted_shards(Blocks(shard_tasks, blocks.offsets), weight_blocks)
        shard_dtypes = compute([make_task(shards.get_dtype, shard) for shard in persisted_shards])
        dtype = np.result_type(*set(shard_dtypes))
        X = blocks.to_dask_array([make_task(shards.get_rows, shard) for shard in persisted_shards], dtype, n_features)
        return X, _ShardedDataset(Blocks(persisted_shards, blocks.offsets), total_weights, executor)

    def _init_centers(self, dataset: Any, method: str, n_clusters: int, rng: np.random.RandomState) -> Float64Array:
        if isinstance(dataset, _ShardedDataset):
            return dataset.init_centers(method, n_clusters, rng)
        return super()._init_centers(dataset, method, n_clusters, rng)

    def _get_canopy_rows(self, X: Matrix, dataset: Any) -> tuple[Matrix, Float64Array]:
        if isinstance(dataset, _ShardedDataset):
            max_rows = min(_MAX_CANOPY_ROWS, max(MAX_SAMPLE_SIZE, _MAX_CANOPY_VALUES // X.shape[1]))
            return dataset.sample_rows(max_rows)
        return super()._get_canopy_rows(X, dataset)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without a Dask `labels_`, which does not outlive its cluster. `predict` recomputes it."""
        state = super().__getstate__()
        return state | {"labels_": None} if is_dask(state.get("labels_")) else state


def _score_block(X: ArrayLike, weights: Array | None, model: cluster.KMeans) -> float:
    return model.score(X, sample_weight=weights)


class _ShardedDataset:
    """Training data whose `blocks` are `KMeansShard` objects. `shard_weights` is the total weight of each."""

    def __init__(self, blocks: Blocks, shard_weights: Float64Array, executor: Executor) -> None:
        self.blocks = blocks
        self.shard_weights = shard_weights
        self.executor = executor

    def make_lloyd_state(self, centers: Float64Array) -> LloydState:
        return _ShardedLloydState(self.blocks, centers, self.executor)

    def get_weighted_rows(self, row_indices: IndexArray) -> shards.WeightedCenters:
        """Return the rows at the global `row_indices` as float64, and their weights."""
        return self._gather_rows(shards.get_weighted_rows, row_indices, np.array(self.blocks.offsets))

    def sample_rows(self, max_rows: int) -> shards.WeightedCenters:
        """Return the same sample of rows of positive weight, and their weights, as `KMeansDataset.sample_rows`."""
        ranks = sample_indices(int(self._positive_row_offsets[-1]), max_rows)
        return self._gather_rows(shards.get_positive_rows, ranks, self._positive_row_offsets)

    @cached_property
    def _positive_row_offsets(self) -> IndexArray:
        """The number of rows of positive weight before each shard, and in total."""
        return np.cumsum([0, *compute([make_task(shards.count_positive_rows, shard) for shard in self.blocks.tasks])])

    def _gather_rows(
        self, get_rows: Callable[..., shards.WeightedCenters], indices: IndexArray, offsets: IndexArray
    ) -> shards.WeightedCenters:
        """Collect `get_rows(shard, local_indices)` in the order of `indices`. Shard i starts at index `offsets[i]`."""
        order = np.argsort(indices)
        groups = np.split(indices[order], np.searchsorted(indices[order], offsets[1:-1]))
        tasks = [
            make_task(get_rows, shard, group - offset)
            for shard, group, offset in zip(self.blocks.tasks, groups, offsets[:-1], strict=True)
            if len(group)
        ]
        rows, weights = map(np.concatenate, zip(*compute(tasks), strict=True))
        inverse_order = np.argsort(order)
        return rows[inverse_order], weights[inverse_order]

    def init_centers(self, method: str, n_clusters: int, rng: np.random.RandomState) -> Float64Array:
        """Sample `n_clusters` weighted centers by `method` from each shard of positive weight, and reduce them."""
        sample_centers = partial(shards.sample_weighted_centers, method, n_clusters)
        samples = [
            make_task(sample_centers, shard, rng.randint(_SEED_BOUND))
            for shard in compress(self.blocks.tasks, self.shard_weights)
        ]
        merge_samples = partial(shards.merge_weighted_centers, method, n_clusters, rng.randint(_SEED_BOUND))
        centers, _ = tree_reduce(merge_samples, samples).compute()
        self.executor.update_progress(n_clusters)
        return np.array(centers)


class _ShardedLloydState(LloydState):
    """A Lloyd state whose labels are on the workers.

    Every task receives the centers of the last assignment, so any worker can recompute a shard's labels.
    """

    def __init__(self, blocks: Blocks, centers: Float64Array, executor: Executor) -> None:
        self.blocks = blocks
        self.centers = centers.copy()
        self.executor = executor
        self.update_labels()

    def find_empty_clusters(self) -> IndexArray:
        return np.flatnonzero(self.compute_cluster_weights() == 0)

    def find_farthest_rows(self, n_rows: int) -> tuple[Float64Array, IndexArray]:
        shard_results = self._map_shards(shards.find_farthest_rows, n_rows)
        return tree_reduce(partial(shards.merge_farthest_rows, n_rows), shard_results).compute()

    def update_centers(self, relocations: Relocations) -> Float64Array:
        sums = self._compute_cluster_sums(relocations) if relocations else self.sums
        return move_centers_to_means(self.centers, shards.merge_cluster_sums(self.centers.shape, sums), self.executor)

    def update_labels(self) -> None:
        centers = self.centers.copy()
        inline_bytes = centers.nbytes * len(self.blocks.tasks)
        self.assigned_centers = centers if inline_bytes <= _MAX_INLINE_CENTER_BYTES else persist_value(centers)
        self.sums = self._compute_cluster_sums({})

    def compute_cluster_weights(self) -> Float64Array:
        cluster_indices, sums = self.sums
        weights = sums[:, :, -1].sum(axis=1)
        return np.bincount(cluster_indices, weights, len(self.centers)).astype(np.float64)

    def compute_sqrt_inertia(self, center: Float64Array | None = None) -> float:
        return math.hypot(*compute(self._map_shards(shards.compute_sqrt_inertia, center)))

    def get_row_labels(self) -> Any:
        labels = self.blocks.to_dask_array(self._map_shards(shards.assign_labels), np.int32).persist()
        # Wait for the labels before the next initialization changes the shards' cached states.
        labels.max().compute()
        return labels

    def _compute_cluster_sums(self, relocations: Relocations) -> shards.ExportedSums:
        """Return the cluster sums over all shards, after `relocations`. The client does the last merge."""
        merge_sums = partial(shards.merge_exported_sums, self.centers.shape)
        shard_sums = self._map_shards(shards.compute_cluster_sums, relocations)
        return merge_sums(*compute(partial_tree_reduce(merge_sums, shard_sums)))

    def _map_shards(self, operation: Callable[..., Any], *arguments: Any) -> list[Delayed]:
        """Return one task per shard, which calls `operation(shard, assigned_centers, *arguments)`."""
        return [make_task(operation, shard, self.assigned_centers, *arguments) for shard in self.blocks.tasks]
