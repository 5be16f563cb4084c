"""Depth-first growth by partitioning. Threads share the features of the largest nodes, then grow whole subtrees."""

import heapq
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._core.validation import get_float_dtype
from fastml._kernels.tree.attribute_lists import bin_numeric_feature, build_categorical_list, transpose_binned_features
from fastml._kernels.tree.depth_first import DepthFirstWorker, FeatureData
from fastml._kernels.tree.tree_buffer import SPLIT_RECORD_BYTES, TreeBuffer
from fastml.tree._data.storage import DiskStorage, Storage
from fastml.tree._growth.training_data import GrowerOutput, TrainingData

# A feature with few distinct values is binned and searched by histogram, instead of being sorted and partitioned.
_MAX_BINS = 128
_MAX_HISTOGRAM_SIZE = 4096
_MIN_ROWS_PER_BIN = 4

# Less work than this does not justify the cost of waking a thread.
_MIN_VALUES_PER_TASK = 1 << 15
_MIN_VALUES_PER_PARALLEL_NODE = 4 * _MIN_VALUES_PER_TASK
_MIN_VALUES_PER_TRANSPOSE_TASK = 16 * _MIN_VALUES_PER_TASK
# Cancellation is checked between tasks, so this bounds the latency of Ctrl-C.
_MAX_VALUES_PER_TASK = 1 << 26
# Nodes are split in parallel until the subtrees are small enough to balance the load.
_SUBTREES_PER_THREAD = 6

# From this ratio of n_features to max_features, sorting in each node is faster than presorting every feature.
_MIN_FEATURE_RATIO_FOR_NODE_SORT = 12
# The sample that estimates whether the features would be binned.
_CARDINALITY_SAMPLE_FEATURES = 5
_CARDINALITY_SAMPLE_ROWS = 512
_MAX_LOW_CARDINALITY = 32

_BYTES_PER_ENTRY = 8


def grow_depth_first(
    data: TrainingData, root: Array, class_counts: Float64Array, storage: Storage, executor: Executor
) -> GrowerOutput:
    """Grow a tree on all rows of `data`, from `root` and its `class_counts`."""
    return _DepthFirstGrower(data, storage, executor).grow_tree(root, class_counts)


class _DepthFirstGrower:
    """Prepares the features of `data`, and schedules the growth of one tree over the threads of `executor`."""

    def __init__(self, data: TrainingData, storage: Storage, executor: Executor) -> None:
        self.data = data
        self.storage = storage
        self.executor = executor
        self.config = data.make_config()
        self.n_rows = data.table.n_rows
        self.n_features = data.table.n_features
        self.is_binned = np.zeros(self.n_features, bool)
        self.bin_values = np.zeros((0, 0))
        self.feature_data = self._wrap_unsorted_features() if self._should_sort_per_node() else self._presort_features()
        self.idle_workers: list[DepthFirstWorker] = []

    def grow_tree(self, root: Array, class_counts: Float64Array) -> GrowerOutput:
        """Split the large nodes, then grow the subtree of each remaining node as one task."""
        top_tree = TreeBuffer(self.config, root, class_counts)
        pending_nodes = self._split_large_nodes(top_tree)
        subtrees: dict[int, GrowerOutput] = {}

        def grow_subtree(index: int, _: int) -> None:
            negated_n_rows, node, active_features = pending_nodes[index]
            subtree_root, subtree_counts = top_tree.export_nodes(node, node + 1)
            subtree = TreeBuffer(self.config, subtree_root, subtree_counts[0])
            with self._acquire_worker() as worker:
                worker.grow_tree(subtree, active_features)
            subtrees[node] = GrowerOutput.from_buffer(subtree)
            self.executor.update_progress(-negated_n_rows)

        self.executor.parallel_for(grow_subtree, len(pending_nodes), 1)
        bytes_written = self._count_bytes_written()
        del self.feature_data, self.idle_workers  # Frees the attribute lists before the subtrees are concatenated.
        output = GrowerOutput.from_buffer(top_tree).attach_subtrees(subtrees)
        output.resolve_split_values(self._gather_values)
        return output._replace(bytes_written=bytes_written)

    def _split_large_nodes(self, tree: TreeBuffer) -> list[tuple[int, int, Array]]:
        """Split each large node of `tree` with all threads, and return the unsplit nodes, largest first.

        Each is a tuple of its negated row count, its index and its mask of active features.
        """
        pending_nodes = [(-self.n_rows, 0, np.ones(self.n_features, np.uint8))]
        max_subtree_rows = max(
            self.n_rows // (_SUBTREES_PER_THREAD * self.executor.n_threads),
            _MIN_VALUES_PER_PARALLEL_NODE // (self.data.parameters.max_features or self.n_features),
        )
        while pending_nodes and -pending_nodes[0][0] > max_subtree_rows:
            negated_n_rows, node, active_features = heapq.heappop(pending_nodes)
            left_child = self._split_node_parallel(tree, node, active_features) if tree.is_splittable(node) else 0
            if left_child:
                children, _ = tree.export_nodes(left_child, left_child + 2)
                for child, n_rows in enumerate(children["n_rows"].tolist(), left_child):
                    heapq.heappush(pending_nodes, (-n_rows, child, active_features.copy()))
            else:
                self.executor.update_progress(-negated_n_rows)
        return sorted(pending_nodes)

    def _count_bytes_written(self) -> int:
        """Return the number of bytes of bins and attribute lists that were written, initially and by partitioning."""
        n_binned = int(np.count_nonzero(self.is_binned))
        n_lists = 1 + self.n_features - n_binned
        n_entries = self.n_rows * n_lists + sum(worker.n_entries_written for worker in self.idle_workers)
        return _BYTES_PER_ENTRY * n_entries + self.n_rows * n_binned

    def _gather_values(self, features: IndexArray, indices: IndexArray) -> Float64Array:
        """Return the values of `features[i]` at `indices[:, i]`, which are bins if it is binned, and else rows."""
        values = np.empty(indices.shape)
        is_binned = self.is_binned[features]
        values[:, is_binned] = self.bin_values[features[is_binned], indices[:, is_binned]]
        values[:, ~is_binned] = self.data.table.gather_values(features[~is_binned], indices[:, ~is_binned])
        return values

    def _should_sort_per_node(self) -> bool:
        """Return whether nodes search so few features that presorting all of them would be slower."""
        table = self.data.table
        searches_few = 0 < _MIN_FEATURE_RATIO_FOR_NODE_SORT * self.data.parameters.max_features <= self.n_features
        if not searches_few or isinstance(self.storage, DiskStorage) or table.schema.count_category_codes().any():
            return False
        # Features of low cardinality are binned, which is faster than either way of sorting.
        sampled_features = range(0, self.n_features, self.n_features // _CARDINALITY_SAMPLE_FEATURES)
        samples = (table.get_feature(feature)[:_CARDINALITY_SAMPLE_ROWS] for feature in sampled_features)
        return any(len(np.unique(values)) > _MAX_LOW_CARDINALITY for values in samples)

    def _wrap_unsorted_features(self) -> FeatureData:
        """Return the features as one dense float matrix, from which each node sorts those that it searches."""
        X = self.data.table.to_matrix()
        if not isinstance(X, np.ndarray):
            X = X.toarray()
        row_entries = np.empty(self.n_rows, np.uint64)
        build_categorical_list(self.config, None, self.data.labels, row_entries)
        return FeatureData.from_unsorted(self.config, row_entries, X.astype(get_float_dtype(X.dtype), copy=False))

    def _presort_features(self) -> FeatureData:
        """Bin each feature of low cardinality, and build a sorted attribute list for every other feature."""
        data = self.data
        n_rows = self.n_rows
        n_features = self.n_features
        # Each feature is written to only one of these arrays, so its pages in the other are never committed.
        attribute_lists = self.storage.allocate((n_features, n_rows), np.uint64)
        bins_by_feature = self.storage.allocate((n_features, n_rows), np.uint8)
        n_bins = data.table.schema.count_category_codes()
        is_categorical = n_bins > 0
        max_histogram_bins = _MAX_HISTOGRAM_SIZE // (data.parameters.n_classes + 1)
        max_bins = max(2, min(_MAX_BINS, max_histogram_bins, n_rows // _MIN_ROWS_PER_BIN))
        self.bin_values = np.zeros((n_features, max_bins))

        def prepare_features(start: int, stop: int) -> None:
            for feature in range(start, stop):
                values = data.get_kernel_values(feature, self.storage)
                if not is_categorical[feature]:
                    n_bins[feature] = bin_numeric_feature(values, bins_by_feature[feature], self.bin_values[feature])
                elif n_bins[feature] <= max_bins:
                    bins_by_feature[feature] = values
                if 0 < n_bins[feature] <= max_bins:
                    self.is_binned[feature] = True
                else:
                    data.build_attribute_list(feature, values, data.labels, attribute_lists[feature])

        self.executor.parallel_for(prepare_features, n_features, ceil_div(_MIN_VALUES_PER_TASK, n_rows))
        has_missing_bin = self.is_binned & np.isnan(self.bin_values).any(axis=1)
        missing_bins = np.where(has_missing_bin, n_bins - 1, -1).astype(np.int32)
        binned_features = np.flatnonzero(self.is_binned)
        X_binned = self.storage.allocate((n_rows, len(binned_features)), np.uint8)
        row_entries = self.storage.allocate((n_rows,), np.uint64)
        transpose_rows = partial(transpose_binned_features, bins_by_feature, binned_features, X_binned)
        self.executor.parallel_for(transpose_rows, n_rows, ceil_div(_MIN_VALUES_PER_TRANSPOSE_TASK, n_features))
        build_categorical_list(self.config, None, data.labels, row_entries)
        binned_column_indices = np.where(self.is_binned, np.cumsum(self.is_binned) - 1, -1).astype(np.int32)
        return FeatureData(
            self.config,
            attribute_lists,
            row_entries,
            X_binned,
            binned_column_indices,
            n_bins,
            missing_bins,
            is_categorical.view(np.uint8),
        )

    @contextmanager
    def _acquire_worker(self) -> Iterator[DepthFirstWorker]:
        """Provide an idle worker, or a new one, and return it to the pool afterward."""
        try:
            worker = self.idle_workers.pop()
        except IndexError:
            scratch = self.storage.allocate((self.n_rows,), np.uint64)
            worker = DepthFirstWorker(self.feature_data, scratch, self.executor.check_cancelled)
        yield worker
        self.idle_workers.append(worker)

    def _split_node_parallel(self, tree: TreeBuffer, node: int, active_features: Array) -> int:
        """Split `node`, dividing its `active_features` among the threads. Return the left child, or 0 for a leaf."""
        splits = np.empty(self.n_features * SPLIT_RECORD_BYTES, np.uint8)
        task_masks = self._partition_features(active_features)

        def search_features(task: int, _: int) -> None:
            with self._acquire_worker() as worker:
                worker.search_node(tree, node, task_masks[task], splits)

        def partition_lists(task: int, _: int) -> None:
            with self._acquire_worker() as worker:
                worker.partition_node(tree, node, task_masks[task] & active_features)

        self.executor.parallel_for(search_features, len(task_masks), 1)
        with self._acquire_worker() as worker:
            left_child = worker.split_node(tree, node, active_features, splits)
        if left_child and active_features[~self.is_binned].any():
            self.executor.parallel_for(partition_lists, len(task_masks), 1)
        return left_child

    def _partition_features(self, active_features: Array) -> Array:
        """Return one feature mask per task. The sorted and the binned `active_features` are each divided evenly."""
        n_active = int(np.count_nonzero(active_features))
        min_tasks = max(self.executor.n_threads, self.n_rows * n_active // _MAX_VALUES_PER_TASK)
        n_tasks = max(1, min(n_active, min_tasks))
        task_masks = np.zeros((n_tasks, self.n_features), np.uint8)
        # The two groups are assigned in opposite task orders, so that their remainders go to different tasks.
        for in_group, masks in (~self.is_binned, task_masks), (self.is_binned, task_masks[::-1]):
            features = np.flatnonzero(active_features & in_group)
            tasks = np.arange(len(features)) * n_tasks // max(1, len(features))
            masks[tasks, features] = 1
        return task_masks
