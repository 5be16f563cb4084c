"""Traversal of a fitted tree from the root to each row's leaf."""
cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.sparse.rows cimport CsrView, SparseRow

import numpy as np

ctypedef fused real_t:
    float
    double

cdef enum:
    INTERLEAVED_ROWS = 8  # Dense rows are traversed together, so that their memory reads overlap.
    N_BITSET_CATEGORIES = 63


cdef union SplitCondition:
    double threshold
    uint64_t right_categories  # One bit for each code below N_BITSET_CATEGORIES, and the last bit for all others.


cdef struct PredictorNode:
    SplitCondition condition
    int32_t children[2]  # Both children of a leaf are the leaf itself.
    int32_t column
    uint8_t missing_goes_right, is_categorical
    uint8_t exceeds_bitset     # Whether the node lists a code that has no bit of its own.
    uint8_t listed_goes_right  # The direction of the codes that the node lists.


cdef inline bint value_goes_right(const PredictorNode* node, double value) noexcept nogil:
    return (value > node.condition.threshold) | ((value != value) & node.missing_goes_right)


@cython.final
cdef class TreePredictor:
    """The nodes of `tree`, packed for traversal.

    Node i reads column `columns[i]` of the input. For a categorical split, that column holds category codes.
    """
    cdef Buffer node_buffer
    cdef PredictorNode* nodes
    cdef const int64_t[::1] category_offsets
    cdef const int32_t[::1] categories
    cdef bint has_categorical_splits

    def __init__(self, tree, const int64_t[::1] columns):
        cdef const int64_t[::1] children_left = tree.children_left
        cdef const int64_t[::1] children_right = tree.children_right
        cdef const double[::1] thresholds = tree.threshold
        cdef const uint8_t[::1] missing_goes_left = tree.missing_go_to_left
        cdef const uint8_t[::1] listed_goes_left = tree.levels_go_to_left
        cdef Py_ssize_t node_index, i
        cdef PredictorNode* node
        cdef bint is_split
        self.category_offsets = tree.level_starts
        self.categories = tree.levels
        self.has_categorical_splits = len(tree.levels) > 0
        self.node_buffer = Buffer(children_left.shape[0] * sizeof(PredictorNode))
        self.nodes = <PredictorNode*>self.node_buffer.data
        for node_index in range(children_left.shape[0]):
            node = self.nodes + node_index
            is_split = children_left[node_index] >= 0
            node.children[0] = children_left[node_index] if is_split else node_index
            node.children[1] = children_right[node_index] if is_split else node_index
            node.column = columns[node_index] if is_split else 0
            node.condition.threshold = thresholds[node_index]
            node.missing_goes_right = not missing_goes_left[node_index]
            node.listed_goes_right = not listed_goes_left[node_index]
            node.is_categorical = self.category_offsets[node_index + 1] > self.category_offsets[node_index]
            node.exceeds_bitset = False
            if node.is_categorical:
                node.condition.right_categories = 0 if node.listed_goes_right else ~<uint64_t>0
                for i in range(self.category_offsets[node_index], self.category_offsets[node_index + 1]):
                    if self.categories[i] < N_BITSET_CATEGORIES:
                        node.condition.right_categories ^= <uint64_t>1 << (self.categories[i] & 63)
                    else:
                        node.exceeds_bitset = True

    cdef bint category_goes_right(self, Py_ssize_t node_index, Py_ssize_t code) noexcept nogil:
        """Return whether a node sends the category `code` right, from its bitset or else by binary search."""
        cdef const PredictorNode* node = self.nodes + node_index
        cdef Py_ssize_t low = self.category_offsets[node_index]
        cdef Py_ssize_t high = self.category_offsets[node_index + 1]
        cdef Py_ssize_t middle
        if code < N_BITSET_CATEGORIES or not node.exceeds_bitset:
            return (node.condition.right_categories >> min(code, N_BITSET_CATEGORIES)) & 1
        while high - low > 1:
            middle = (low + high) // 2
            if self.categories[middle] <= code:
                low = middle
            else:
                high = middle
        return (self.categories[low] == code) == node.listed_goes_right

    def apply_sparse(self, CsrView rows, int64_t[::1] leaves, Py_ssize_t start, Py_ssize_t stop):
        """Write the leaf of each row in `range(start, stop)` to `leaves`. The tree must have no categorical splits.

        Each row is scattered into a dense buffer of zeros, which is reset after the traversal.
        """
        cdef double[::1] dense_row = np.zeros(rows.n_features)
        cdef Py_ssize_t i, k, node_index
        cdef const PredictorNode* node
        cdef SparseRow row
        with nogil:
            for i in range(start, stop):
                row = rows.get_row(i)
                node_index = 0
                node = self.nodes
                for k in range(row.n_values):
                    dense_row[row.columns[k]] += row.values[k]
                while node.children[0] != node_index:
                    # Most values are 0, so a branch is well predicted and faster than indexing by the direction.
                    if value_goes_right(node, dense_row[node.column]):
                        node_index = node.children[1]
                    else:
                        node_index = node.children[0]
                    node = self.nodes + node_index
                leaves[i] = node_index
                for k in range(row.n_values):
                    dense_row[row.columns[k]] = 0

    def apply_dense(self, const real_t[:, :] X, int64_t[::1] leaves):
        """Write the leaf of each row of `X` to `leaves`."""
        cdef const char* rows[INTERLEAVED_ROWS]
        cdef int32_t node_indices[INTERLEAVED_ROWS]
        cdef Py_ssize_t lane, side
        cdef Py_ssize_t block_start = 0
        cdef Py_ssize_t column_stride = X.strides[1]
        cdef Py_ssize_t n_rows = X.shape[0]
        cdef Py_ssize_t n_lanes = min(n_rows, INTERLEAVED_ROWS)
        cdef const PredictorNode* nodes = self.nodes
        cdef const PredictorNode* node
        cdef double value
        cdef int32_t any_moved
        cdef bint has_categorical_splits = self.has_categorical_splits
        with nogil:
            while block_start < n_rows:
                for lane in range(n_lanes):
                    rows[lane] = <const char*>&X[min(block_start + lane, n_rows - 1), 0]
                    node_indices[lane] = 0
                any_moved = True
                while any_moved:
                    any_moved = False
                    for lane in range(n_lanes):
                        node = nodes + node_indices[lane]
                        value = (<const real_t*>(rows[lane] + node.column * column_stride))[0]
                        side = value_goes_right(node, value)
                        if has_categorical_splits and node.is_categorical:
                            side = self.category_goes_right(node_indices[lane], <Py_ssize_t>value)
                        any_moved |= node.children[side] ^ node_indices[lane]
                        node_indices[lane] = node.children[side]
                for lane in range(min(n_lanes, n_rows - block_start)):
                    leaves[block_start + lane] = node_indices[lane]
                block_start += INTERLEAVED_ROWS
