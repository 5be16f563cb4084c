"""Level-wise growth. Each level takes two passes over the features: one finds the splits, and one applies them."""

from abc import ABC, abstractmethod

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.tree.level_pass import get_bytes_per_node
from fastml._kernels.tree.tree_buffer import TreeBuffer
from fastml.tree._data.schema import Schema
from fastml.tree._data.storage import Storage, iter_row_slices
from fastml.tree._growth.attribute_lists import AttributeLists, CategoricalSplits, Frontier, SelectedSplits
from fastml.tree._growth.depth_first import grow_depth_first
from fastml.tree._growth.training_data import GrowerOutput, GrowthParameters, TrainingData


class LevelWiseGrower(ABC):
    """The loop over levels. A subclass implements the two passes for local or distributed attribute lists.

    A level whose nodes need more than `working_bytes` is processed in several batches.
    """

    def __init__(self, schema: Schema, parameters: GrowthParameters, working_bytes: int, executor: Executor) -> None:
        self.executor = executor
        n_codes = schema.count_category_codes()
        bytes_per_node = get_bytes_per_node(parameters.n_classes, int(n_codes.max()), len(n_codes), executor.n_threads)
        self.nodes_per_pass = max(1, working_bytes // bytes_per_node)

    @abstractmethod
    def find_best_splits(self, frontier: Frontier) -> Array:
        """Return the best split record for each node of `frontier` and each feature."""

    @abstractmethod
    def partition_rows(
        self, frontier: Frontier, selected: SelectedSplits
    ) -> tuple[IndexArray, Float64Array, CategoricalSplits]:
        """Move the rows to the children, and return their row counts and class counts, and the categorical splits."""

    def split_levels(self, tree: TreeBuffer, max_in_memory_rows: int = 0) -> list[int]:
        """Grow `tree`, except for the splittable nodes of at most `max_in_memory_rows` rows, which are returned."""
        deferred_nodes: list[int] = []
        level_start = 0
        while level_start < tree.n_nodes:
            level_stop = tree.n_nodes
            nodes, class_counts = tree.export_nodes(level_start, level_stop)
            row_counts = nodes["n_rows"]
            is_splittable = np.array([tree.is_splittable(node) for node in range(level_start, level_stop)])
            is_deferred = is_splittable & (row_counts <= max_in_memory_rows)
            deferred_nodes += (level_start + np.flatnonzero(is_deferred)).tolist()
            indices_to_split = np.flatnonzero(is_splittable & ~is_deferred)
            for start in range(0, len(indices_to_split), self.nodes_per_pass):
                batch = indices_to_split[start : start + self.nodes_per_pass]
                self._split_frontier(tree, Frontier(level_start + batch, row_counts[batch], class_counts[batch]))
            is_leaf = tree.export_nodes(level_start, level_stop)[0]["left_child"] == 0
            self.executor.update_progress(int(row_counts[is_leaf & ~is_deferred].sum()))
            level_start = level_stop
        return deferred_nodes

    def _split_frontier(self, tree: TreeBuffer, frontier: Frontier) -> None:
        """Find and apply the best split of each node of `frontier`."""
        splits = self.find_best_splits(frontier)
        features, left_children = tree.apply_best_splits(frontier.nodes, splits)
        if left_children.any():
            selected = SelectedSplits(features, splits[np.arange(len(features)), features], left_children)
            tree.set_child_statistics(frontier.nodes, *self.partition_rows(frontier, selected))


class LocalLevelWiseGrower(LevelWiseGrower):
    """Grows a tree from attribute `lists` in this process, on the rows in `row_mask`, or on all if it is None."""

    def __init__(
        self, data: TrainingData, row_mask: Array | None, lists: AttributeLists, working_bytes: int, executor: Executor
    ) -> None:
        super().__init__(data.table.schema, data.parameters, working_bytes, executor)
        self.data = data
        self.lists = lists
        self.node_of_row = lists.assign_rows_to_root(row_mask)

    def find_best_splits(self, frontier: Frontier) -> Array:
        return self.lists.find_best_splits(self.node_of_row, frontier, self.executor)

    def partition_rows(
        self, frontier: Frontier, selected: SelectedSplits
    ) -> tuple[IndexArray, Float64Array, CategoricalSplits]:
        categorical_splits = self.lists.set_row_directions(self.node_of_row, frontier, selected, self.executor)
        row_counts, class_counts = self.lists.move_rows_to_children(self.node_of_row, frontier, selected.left_children)
        return row_counts, class_counts, categorical_splits

    def grow_tree(self, root: Array, class_counts: Float64Array, max_in_memory_rows: int) -> GrowerOutput:
        """Grow a tree from `root`. The nodes of at most `max_in_memory_rows` rows are grown depth first, in memory."""
        tree = TreeBuffer(self.data.make_config(), root, class_counts)
        deferred_nodes = self.split_levels(tree, max_in_memory_rows)
        top_tree = GrowerOutput.from_buffer(tree)._replace(bytes_written=self.lists.entries.nbytes)
        top_tree.resolve_split_values(self.data.table.gather_values)
        del self.lists
        subtrees = {}
        for node in deferred_nodes:
            node_data = self.data.select_rows(self._find_node_rows(node))
            subtree_root = top_tree.nodes[node : node + 1]
            subtree_counts = top_tree.class_counts[node]
            subtrees[node] = grow_depth_first(node_data, subtree_root, subtree_counts, Storage(), self.executor)
        return top_tree.attach_subtrees(subtrees)

    def _find_node_rows(self, node: int) -> IndexArray:
        row_slices = iter_row_slices(len(self.node_of_row))
        return np.concatenate([rows.start + np.flatnonzero(self.node_of_row[rows] == node) for rows in row_slices])
