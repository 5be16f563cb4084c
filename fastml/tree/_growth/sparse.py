"""Growth on a sparse matrix, in time and memory proportional to its number of nonzeros."""

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.tree.attribute_lists import build_categorical_list
from fastml._kernels.tree.sparse_growth import SparseGrower
from fastml._kernels.tree.tree_buffer import TreeBuffer
from fastml.tree._growth.training_data import GrowerOutput, TrainingData

BYTES_PER_NONZERO = 48


def grow_sparse(data: TrainingData, root: Array, class_counts: Float64Array, executor: Executor) -> GrowerOutput:
    """Grow a tree on all rows of `data`, whose table is a sparse matrix, from `root` and its `class_counts`."""
    matrix = data.table.to_matrix().tocsc().astype(np.float64, copy=False)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    n_rows = data.table.n_rows
    config = data.make_config()
    tree = TreeBuffer(config, root, class_counts)
    row_entries = np.empty(n_rows, np.uint64)
    build_categorical_list(config, None, data.labels, row_entries)
    SparseGrower(config, matrix, row_entries).grow_tree(tree, matrix.nnz, executor.update_progress)

    def gather_values(features: IndexArray, rows: IndexArray) -> Float64Array:
        values = np.zeros(rows.shape)
        # The row index `n_rows` represents an implicit zero.
        is_stored = (rows >= 0) & (rows < n_rows)
        if is_stored.any():
            columns = np.broadcast_to(features, rows.shape)
            values[is_stored] = np.ravel(matrix[rows[is_stored], columns[is_stored]])
        return values

    output = GrowerOutput.from_buffer(tree)
    output.resolve_split_values(gather_values)
    return output
