"""The input and the output of every growth algorithm."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._core.validation import get_float_dtype
from fastml._kernels.tree.attribute_lists import build_categorical_list, build_numeric_list
from fastml._kernels.tree.params import TreeConfig
from fastml._kernels.tree.tree_buffer import NODE_DTYPE, TreeBuffer
from fastml.tree._data.storage import Storage, iter_row_slices
from fastml.tree._data.table import TrainingTable
from fastml.tree._data.targets import count_classes

# An attribute-list entry holds a rank, a row index and a label.
_ENTRY_BITS = 64


class GrowthParameters(NamedTuple):
    """The criterion and the stopping rules, with fractions resolved to absolute values."""

    n_classes: int
    uses_entropy: bool
    max_depth: int
    # 0 selects all features.
    max_features: int
    min_samples_split: int
    min_samples_leaf: int
    min_weight_leaf: float
    # In the units of `compute_weighted_impurity` in params.pxd.
    min_gain: float


class TrainingData(NamedTuple):
    """The features, class indices and weights of the training rows, with the parameters of growth."""

    table: TrainingTable
    labels: Array
    weights: Float64Array | None
    parameters: GrowthParameters

    def select_rows(self, rows: IndexArray) -> TrainingData:
        weights = None if self.weights is None else self.weights[rows]
        return TrainingData(self.table.select_rows(rows), self.labels[rows], weights, self.parameters)

    def make_config(self) -> TreeConfig:
        return TreeConfig(self.parameters, self.table.n_rows, self.weights)

    def get_kernel_values(self, feature: int, storage: Storage) -> Array:
        """Return `feature` in a dtype that the kernels read: float32, float64 or int32 category codes."""
        values = self.table.get_feature(feature)
        dtype = get_float_dtype(values.dtype)
        if values.dtype == dtype or self.table.schema.categories[feature] is not None:
            return values
        converted = storage.allocate(values.shape, dtype)
        converted[:] = values
        return converted

    def build_attribute_list(self, feature: int, values: Array, labels: Array | None, out: Array) -> None:
        """Fill `out` with the sorted attribute list of `feature`, given its `values` from `get_kernel_values`."""
        if self.table.schema.categories[feature] is not None:
            build_categorical_list(self.make_config(), values, labels, out)
        else:
            build_numeric_list(self.make_config(), values, labels, out)


class GrowerOutput(NamedTuple):
    """A tree in the layout of `TreeBuffer`, and the number of attribute-list bytes that its growth wrote."""

    nodes: Array
    class_counts: Float64Array
    category_directions: Array
    bytes_written: int = 0

    @classmethod
    def from_buffer(cls, tree: TreeBuffer) -> GrowerOutput:
        return cls(*tree.export_nodes(0, tree.n_nodes), tree.export_category_directions())

    def attach_subtrees(self, subtrees: dict[int, GrowerOutput]) -> GrowerOutput:
        """Return the tree in which each leaf in `subtrees` is replaced by its subtree. The inputs are modified."""
        bytes_written = self.bytes_written + sum(subtree.bytes_written for subtree in subtrees.values())
        if len(self.nodes) == len(subtrees) == 1:
            return subtrees[0]._replace(bytes_written=bytes_written)
        node_blocks = [self.nodes]
        count_blocks = [self.class_counts]
        direction_blocks = [self.category_directions]
        n_nodes = len(self.nodes)
        n_directions = len(self.category_directions)
        for leaf, subtree in subtrees.items():
            subtree.nodes["left_child"] += (n_nodes - 1) * (subtree.nodes["left_child"] > 0)
            subtree.nodes["category_start"] += n_directions
            subtree.nodes["category_stop"] += n_directions
            self.nodes[leaf] = subtree.nodes[0]
            node_blocks.append(subtree.nodes[1:])
            count_blocks.append(subtree.class_counts[1:])
            direction_blocks.append(subtree.category_directions)
            n_nodes += len(subtree.nodes) - 1
            n_directions += len(subtree.category_directions)
        # numpy concatenates bytes faster than a structured dtype.
        nodes = np.concatenate([block.view(np.uint8) for block in node_blocks]).view(self.nodes.dtype)
        return GrowerOutput(nodes, np.concatenate(count_blocks), np.concatenate(direction_blocks), bytes_written)

    def resolve_split_values(self, gather_values: Callable[[IndexArray, IndexArray], Float64Array]) -> None:
        """Replace the two indices adjacent to each threshold by their values, `gather_values(features, indices)`."""
        nodes = self.nodes
        is_numeric_split = (nodes["left_child"] > 0) & (nodes["category_stop"] == nodes["category_start"])
        split_nodes = np.flatnonzero(is_numeric_split)
        indices = np.array([nodes["left_value"][split_nodes], nodes["right_value"][split_nodes]], np.int64)
        values = np.where(indices < 0, np.inf, gather_values(nodes["feature"][split_nodes], indices))
        nodes["left_value"][split_nodes] = values[0]
        nodes["right_value"][split_nodes] = values[1]


def make_root_node(
    labels: Array, weights: Float64Array | None, row_mask: Array | None, n_classes: int
) -> tuple[Array, Float64Array]:
    """Return the root, without a seed, and its class counts. `row_mask` selects the rows, or is None for all."""
    n_rows = len(labels)
    row_bits = (n_rows + 2).bit_length()
    label_bits = max(1, (n_classes - 1).bit_length())
    if 2 * row_bits + label_bits > _ENTRY_BITS:
        raise ValueError(
            f"n_samples^2 * n_classes must fit in {_ENTRY_BITS} bits; got n_samples={n_rows:,}, "
            f"n_classes={n_classes:,}."
        )
    root = np.zeros(1, NODE_DTYPE)
    if row_mask is None:
        root["n_rows"] = n_rows
    else:
        root["n_rows"] = sum(np.count_nonzero(row_mask[rows]) for rows in iter_row_slices(n_rows))
    return root, count_classes(labels, n_classes, weights, row_mask)
