"""Read-only attribute lists, and the passes over them that split one level of nodes."""

from typing import NamedTuple

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.tree.level_pass import NO_NODE, LevelSplitter
from fastml._kernels.tree.params import TreeConfig
from fastml._kernels.tree.tree_buffer import SPLIT_RECORD_BYTES
from fastml.tree._data.storage import Storage, iter_row_slices
from fastml.tree._growth.training_data import TrainingData

# Maps a node's index in its frontier to the category directions of its split.
type CategoricalSplits = dict[int, Array]


class Frontier(NamedTuple):
    """Nodes of one level, in increasing order, with their row counts and class counts."""

    nodes: IndexArray
    row_counts: IndexArray
    class_counts: Float64Array


class SelectedSplits(NamedTuple):
    """For each node of a frontier: its feature (-1 for a leaf), its split record, and its left child (0 for a leaf)."""

    features: IndexArray
    splits: Array
    left_children: IndexArray


class AttributeLists:
    """One sorted list per feature. With `use_class_list`, as in SLIQ, labels are stored outside the lists.

    The methods take `node_of_row`, which holds each row's node index and direction bit.
    """

    def __init__(
        self, data: TrainingData, storage: Storage, executor: Executor, *, use_class_list: bool = False
    ) -> None:
        self.labels = data.labels
        self.weights = data.weights
        self.parameters = data.parameters
        self.n_features = data.table.n_features
        self.n_categories = data.table.schema.count_category_codes().tolist()
        self.class_list = np.array(data.labels) if use_class_list else None
        self.entries = storage.allocate((self.n_features, data.table.n_rows), np.uint64)
        entry_labels = None if use_class_list else data.labels

        def build_list(feature: int, _: int) -> None:
            values = data.get_kernel_values(feature, storage)
            data.build_attribute_list(feature, values, entry_labels, self.entries[feature])

        executor.parallel_for(build_list, self.n_features, 1)

    def assign_rows_to_root(self, row_mask: Array | None) -> Array:
        """Return the initial `node_of_row`. The rows outside `row_mask` belong to no node."""
        node_of_row = np.zeros(len(self.labels), np.uint32)
        if row_mask is not None:
            for rows in iter_row_slices(len(row_mask)):
                node_of_row[rows][~row_mask[rows]] = NO_NODE
        return node_of_row

    def find_best_splits(self, node_of_row: Array, frontier: Frontier, executor: Executor) -> Array:
        """Return the best split record for each node of `frontier` and each feature."""
        splitter = self._make_splitter(node_of_row, frontier, executor)
        splits = np.empty((len(frontier.nodes), self.n_features, SPLIT_RECORD_BYTES), np.uint8)

        def search_feature(feature: int, _: int) -> None:
            splitter.find_best_splits(self.entries[feature], self.n_categories[feature], splits[:, feature])

        executor.parallel_for(search_feature, self.n_features, 1)
        return splits

    def set_row_directions(
        self, node_of_row: Array, frontier: Frontier, selected: SelectedSplits, executor: Executor
    ) -> CategoricalSplits:
        """Set the direction bit of each row that goes right. Features outside these lists are skipped."""
        splitter = self._make_splitter(node_of_row, frontier, executor)
        categorical_splits: CategoricalSplits = {}
        features = np.intersect1d(selected.features, np.arange(self.n_features)).tolist()

        def process_feature(index: int, _: int) -> None:
            feature = features[index]
            slot_mask = (selected.features == feature).view(np.uint8)
            categorical_splits.update(
                splitter.set_row_directions(
                    self.entries[feature], self.n_categories[feature], slot_mask, selected.splits
                )
            )

        executor.parallel_for(process_feature, len(features), 1)
        return categorical_splits

    def move_rows_to_children(
        self, node_of_row: Array, frontier: Frontier, left_children: IndexArray
    ) -> tuple[IndexArray, Float64Array]:
        """Update `node_of_row` by its direction bits, and return the children's row counts and class counts."""
        splitter = self._make_splitter(node_of_row, frontier, Executor(1))
        return splitter.move_rows_to_children(self.labels, left_children)

    def _make_splitter(self, node_of_row: Array, frontier: Frontier, executor: Executor) -> LevelSplitter:
        config = TreeConfig(self.parameters, len(self.labels), self.weights)
        return LevelSplitter(config, frontier, node_of_row, self.class_list, executor.check_cancelled)
