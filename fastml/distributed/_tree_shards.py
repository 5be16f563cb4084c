"""The worker tasks of distributed tree growth: repartitioning row blocks by feature, and passes over each shard."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

from fastml._core.serialization import align_arrays
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray
from fastml._core.validation import check_sample_weight
from fastml._kernels.tree.level_pass import GOES_RIGHT_SHIFT
from fastml.distributed._graph import get_total_size
from fastml.tree._data.column_chunks import ColumnChunk
from fastml.tree._data.schema import Schema
from fastml.tree._data.sources import FrameSource, Source, make_source
from fastml.tree._data.storage import Storage, iter_row_slices
from fastml.tree._data.table import TrainingTable
from fastml.tree._data.targets import compute_row_weights, get_nonzero_weight_mask, read_label_column, read_labels
from fastml.tree._growth.attribute_lists import AttributeLists, CategoricalSplits, Frontier, SelectedSplits
from fastml.tree._growth.training_data import GrowthParameters, TrainingData, make_root_node


class _ConcatenatedSource(Source):
    """Consecutive row `blocks` of the same columns, the first of which has the index `column_offset`."""

    def __init__(self, blocks: tuple[ArrayLike, ...], column_offset: int) -> None:
        self.sources = [make_source(block, allow_text=True, expand_vectors=False) for block in blocks]
        for source in self.sources:
            source.column_offset = column_offset
        self.column_offset = column_offset
        self.column_names = self.sources[0].column_names
        self.column_labels = self.sources[0].column_labels
        self.shape = (sum(source.shape[0] for source in self.sources), self.sources[0].shape[1])

    def iter_column_chunks(self, column: int, as_category: bool) -> Iterator[ColumnChunk]:
        return (chunk for source in self.sources for chunk in source.iter_column_chunks(column, as_category))

    def iter_batches(self, max_rows: int) -> Iterator[Source]:
        return (batch for source in self.sources for batch in source.iter_batches(max_rows))


def check_block(allow_text: bool, block: ArrayLike) -> ArrayLike:
    """Validate a row `block`, and return it as an array, or as a data frame without index columns."""
    source: Any = make_source(block, allow_text=allow_text, expand_vectors=False)
    return block[source.column_keys] if isinstance(source, FrameSource) else source.X


def select_columns(columns: list[int], block: ArrayLike) -> ArrayLike:
    """Return a copy of the `columns` of `block`, so that the block can be released."""
    return block.iloc[:, columns].copy() if hasattr(block, "iloc") else block[:, columns]


class Targets(NamedTuple):
    """The sorted classes, each row's class index and quantized weight, and the scale of those weights."""

    classes: Array
    labels: Array
    weights: Float64Array | None
    weight_scale: float


def read_targets(
    estimator: BaseEstimator, is_label_column: bool, sample_weight: Float64Array | None, *label_blocks: ArrayLike
) -> Targets:
    """Concatenate and validate the targets.

    The `label_blocks` are separate arguments because Dask can lose uploaded values that are passed in a list.
    """
    if is_label_column:
        classes, labels = read_label_column(_ConcatenatedSource(label_blocks, 0), 0, Storage())
    else:
        classes, labels = read_labels(estimator, np.concatenate(label_blocks), None, Storage())
    return Targets(classes, labels, *compute_row_weights(sample_weight, estimator.class_weight, classes, labels))


def concatenate_weights(*blocks: ArrayLike) -> Float64Array | None:
    """Concatenate and validate the `blocks` of sample weights, which are None if the rows are unweighted."""
    if blocks[0] is None:
        return None
    weights = np.concatenate(blocks)
    return check_sample_weight(weights, len(weights))


def summarize_targets(targets: Targets) -> tuple[Array, float, bool, Array, Float64Array]:
    """Return the classes, the weight scale, whether the rows are weighted, the root node, and its class counts."""
    row_mask = get_nonzero_weight_mask(targets.weights, Storage())
    root, class_counts = make_root_node(targets.labels, targets.weights, row_mask, len(targets.classes))
    return targets.classes, targets.weight_scale, targets.weights is not None, root, class_counts


class ColumnShard:
    """All rows of the features from `feature_offset` on, concatenated from row `blocks`.

    After the attribute lists are built, only the final thresholds need these values, so Dask can spill them.
    """

    def __init__(
        self, feature_offset: int, as_category: Array, sample_weight: Float64Array | None, *blocks: ArrayLike
    ) -> None:
        source = _ConcatenatedSource(blocks, feature_offset)
        self.table = TrainingTable(
            source, list(range(len(as_category))), as_category, Storage(), math.inf, sample_weight
        )
        self.table.check_no_infinity(Executor(1))
        source.sources = []  # The table holds every feature, so the blocks can be released.

    def __sizeof__(self) -> int:
        return get_total_size(*self.table.converted_features.values(), *self.table.sorted_pairs.values())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.table = state["table"]
        self.table.converted_features = align_arrays(self.table.converted_features)


def summarize_shard(shard: ColumnShard) -> tuple[Schema, bool]:
    """Return the schema of `shard`, and whether one of its features holds ranks."""
    return shard.table.schema, bool(shard.table.sorted_pairs)


def convert_rank_thresholds(shard: ColumnShard, features: IndexArray, thresholds: Float64Array) -> dict[int, complex]:
    return shard.table.convert_rank_thresholds(features, thresholds)


def gather_values(shard: ColumnShard, features: IndexArray, rows: IndexArray) -> Float64Array:
    return shard.table.gather_values(features, rows)


class AttributeListShard(AttributeLists):
    """The attribute lists of a `ColumnShard`. Task inputs are immutable, so each level creates a new `node_of_row`."""

    def __init__(self, parameters: GrowthParameters, n_jobs: int | None, shard: ColumnShard, targets: Targets) -> None:
        data = TrainingData(shard.table, targets.labels, targets.weights, parameters)
        super().__init__(data, Storage(), Executor(n_jobs))
        self.n_jobs = n_jobs

    def __sizeof__(self) -> int:
        return get_total_size(self.entries, self.labels, self.weights)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(align_arrays(state))


def assign_rows_to_root(lists: AttributeListShard) -> Array:
    return lists.assign_rows_to_root(get_nonzero_weight_mask(lists.weights, Storage()))


def find_best_splits(frontier: Frontier, lists: AttributeListShard, node_of_row: Array) -> Array:
    return lists.find_best_splits(np.require(node_of_row, requirements="W"), frontier, Executor(lists.n_jobs))


def compute_split_bitmap(
    frontier: Frontier, selected: SelectedSplits, lists: AttributeListShard, node_of_row: Array
) -> tuple[Array, CategoricalSplits]:
    """Return the bitmap of the rows that this shard's features send right, and its categorical splits."""
    node_of_row = node_of_row.copy()
    categorical_splits = lists.set_row_directions(node_of_row, frontier, selected, Executor(lists.n_jobs))
    row_slices = iter_row_slices(len(node_of_row))
    bitmap = np.concatenate([np.packbits(node_of_row[rows] >= 1 << GOES_RIGHT_SHIFT) for rows in row_slices])
    return bitmap, categorical_splits


def merge_split_bitmaps(*results: tuple[Array, CategoricalSplits]) -> tuple[Array, CategoricalSplits]:
    """Return the union of several `results` of `compute_split_bitmap`."""
    categorical_splits = {slot: directions for _, splits in results for slot, directions in splits.items()}
    return reduce(np.bitwise_or, (bitmap for bitmap, _ in results)), categorical_splits


def move_rows_to_children(
    frontier: Frontier, left_children: IndexArray, lists: AttributeListShard, node_of_row: Array, bitmap: Array
) -> tuple[Array, IndexArray, Float64Array]:
    """Apply the merged `bitmap`, and return the new `node_of_row` and the children's row counts and class counts."""
    new_node_of_row = np.empty_like(node_of_row)
    for rows in iter_row_slices(len(node_of_row)):
        goes_right = np.unpackbits(bitmap[rows.start // 8 :], count=rows.stop - rows.start).astype(np.uint32)
        new_node_of_row[rows] = node_of_row[rows] | (goes_right << GOES_RIGHT_SHIFT)
    row_counts, class_counts = lists.move_rows_to_children(new_node_of_row, frontier, left_children)
    return new_node_of_row, row_counts, class_counts
