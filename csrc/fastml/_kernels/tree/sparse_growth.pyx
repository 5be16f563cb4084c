"""Depth-first growth on a sparse matrix. One list holds the nonzeros by feature and rank, and zeros are implicit."""
cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from fastml._kernels.core.buffer cimport Arena, Buffer
from fastml._kernels.core.sorting cimport KeyIndexPair, quickselect
from fastml._kernels.tree.attribute_lists cimport build_list_from_pairs
from fastml._kernels.tree.params cimport TreeConfig, TreeParams, get_rank, get_row_index, have_different_ranks
from fastml._kernels.tree.splitter cimport (
    SplitRecord, SplitterState, rank_goes_right, reset_feature, reset_node, scan_feature
)
from fastml._kernels.tree.tree_buffer cimport Node, TreeBuffer, get_feature_priority

import numpy as np

cdef enum:
    MAX_STACK_DEPTH = 64  # The smaller child is grown first, so the stack holds O(log n_rows) nodes.
    WORK_PER_PROGRESS_UPDATE = 1 << 21  # In entries and rows.


# The entries of one node, or of one feature in a node.
cdef struct EntryRange:
    Py_ssize_t start, stop


@cython.final
cdef class SparseGrower:
    """Grows a tree on a float64 CSC `matrix` that stores no zeros, infinities or duplicates.

    `row_entries` is an attribute list without ranks. In a split, the row index `n_rows` represents the value 0.
    """
    cdef TreeConfig config
    cdef const TreeParams* params
    cdef Arena arena
    cdef SplitterState splitter
    cdef uint64_t[::1] row_entries
    cdef uint64_t* entries
    cdef uint64_t* scratch_entries
    cdef uint64_t* zero_entries  # For each feature, the entry that represents its implicit zeros.
    cdef int32_t* entry_features
    cdef int32_t* scratch_features
    cdef uint8_t* goes_right
    # The features that the current node searches, with their entries and their best splits.
    cdef int32_t* selected_features
    cdef EntryRange* feature_ranges
    cdef SplitRecord* splits
    cdef double* priorities

    def __init__(self, TreeConfig config, matrix, row_entries):
        cdef const int64_t[::1] indptr = matrix.indptr.astype(np.int64)
        cdef const int32_t[::1] row_indices = matrix.indices.astype(np.int32, copy=False)
        cdef const double[::1] values = matrix.data
        cdef Py_ssize_t n_rows = matrix.shape[0]
        cdef Py_ssize_t n_features = matrix.shape[1]
        cdef Py_ssize_t n_nonzeros = len(values)
        cdef Py_ssize_t n_classes = config.params.n_classes
        cdef Py_ssize_t i, feature, start, stop, n_negative
        cdef uint64_t zero_rank
        cdef Buffer pair_buffer = Buffer(2 * n_rows * sizeof(KeyIndexPair))
        cdef KeyIndexPair* pairs = <KeyIndexPair*>pair_buffer.data
        cdef Arena arena = Arena()
        self.arena = arena
        self.config = config
        self.params = &config.params
        self.row_entries = row_entries
        self.entries = <uint64_t*>arena.allocate_zeros(n_nonzeros * sizeof(uint64_t))
        self.entry_features = <int32_t*>arena.allocate_zeros(n_nonzeros * sizeof(int32_t))
        self.scratch_entries = <uint64_t*>arena.allocate_zeros(max(n_nonzeros, n_rows) * sizeof(uint64_t))
        self.scratch_features = <int32_t*>arena.allocate_zeros(n_nonzeros * sizeof(int32_t))
        self.goes_right = <uint8_t*>arena.allocate_zeros(n_rows)
        self.zero_entries = <uint64_t*>arena.allocate_zeros(n_features * sizeof(uint64_t))
        self.selected_features = <int32_t*>arena.allocate_zeros(n_features * sizeof(int32_t))
        self.feature_ranges = <EntryRange*>arena.allocate_zeros((n_features + 1) * sizeof(EntryRange))
        self.splits = <SplitRecord*>arena.allocate_zeros(n_features * sizeof(SplitRecord))
        self.priorities = <double*>arena.allocate_zeros(2 * n_features * sizeof(double))
        self.splitter.present_classes = <int32_t*>arena.allocate_zeros(n_classes * sizeof(int32_t))
        self.splitter.left_counts = <double*>arena.allocate_zeros(2 * (n_classes + 1) * sizeof(double))
        self.splitter.lookahead_counts = self.splitter.left_counts + n_classes + 1
        with nogil:
            for feature in range(n_features):
                start = indptr[feature]
                stop = indptr[feature + 1]
                n_negative = 0
                for i in range(start, stop):
                    pairs[i - start] = KeyIndexPair(values[i], self.row_entries[row_indices[i]])
                    self.entry_features[i] = feature
                    n_negative += values[i] < 0
                build_list_from_pairs(self.params, pairs, stop - start, self.entries + start)
                zero_rank = 1 + (get_rank(self.params, self.entries[start + n_negative - 1]) if n_negative else 0)
                self.zero_entries[feature] = (
                    (zero_rank << self.params.rank_shift) | (<uint64_t>n_rows << self.params.label_bits)
                )

    cdef Py_ssize_t select_features(self, const Node* node, EntryRange node_range) noexcept nogil:
        """Fill `selected_features` and `feature_ranges` with the node's nonconstant features, and return their number.

        With `max_features`, only that many are kept: the first in the node's random feature order.
        """
        cdef Py_ssize_t i
        cdef Py_ssize_t n_present = 1
        cdef Py_ssize_t n_nonconstant = 0
        cdef Py_ssize_t n_selected = 0
        cdef Py_ssize_t max_features = self.params.max_features
        cdef const int32_t* entry_features = self.entry_features
        cdef EntryRange* ranges = self.feature_ranges
        cdef EntryRange feature_range
        cdef double max_priority
        if node_range.start == node_range.stop:
            return 0
        ranges[0].start = node_range.start
        for i in range(node_range.start + 1, node_range.stop):
            ranges[n_present].start = i
            n_present += entry_features[i] != entry_features[i - 1]
        ranges[n_present].start = node_range.stop
        for i in range(n_present):
            feature_range = EntryRange(ranges[i].start, ranges[i + 1].start)
            ranges[n_nonconstant] = feature_range
            self.selected_features[n_nonconstant] = entry_features[feature_range.start]
            n_nonconstant += feature_range.stop - feature_range.start < node.n_rows or have_different_ranks(
                self.params, self.entries[feature_range.start], self.entries[feature_range.stop - 1]
            )
        if not 0 < max_features < n_nonconstant:
            return n_nonconstant
        # quickselect reorders its input, so it gets a second copy of the priorities.
        for i in range(n_nonconstant):
            self.priorities[i] = get_feature_priority(node.seed, self.selected_features[i])
            self.priorities[n_nonconstant + i] = self.priorities[i]
        max_priority = quickselect(self.priorities + n_nonconstant, n_nonconstant, max_features)
        for i in range(n_nonconstant):
            ranges[n_selected] = ranges[i]
            self.selected_features[n_selected] = self.selected_features[i]
            n_selected += self.priorities[i] <= max_priority
        return n_selected

    cdef Py_ssize_t split_node(self, TreeBuffer tree, Py_ssize_t node_index, EntryRange node_range) except -1 nogil:
        """Find and apply the node's best split, setting `goes_right`. Return the left child, or 0 for a leaf."""
        cdef Py_ssize_t n_selected = self.select_features(tree.nodes + node_index, node_range)
        cdef Py_ssize_t n_rows = tree.nodes[node_index].n_rows
        cdef Py_ssize_t i, best_index, n_entries, n_negative
        cdef const uint64_t* entries
        cdef uint64_t zero_entry
        reset_node(&self.splitter, self.params, tree.get_class_counts(node_index), n_rows)
        for i in range(n_selected):
            entries = self.entries + self.feature_ranges[i].start
            n_entries = self.feature_ranges[i].stop - self.feature_ranges[i].start
            zero_entry = self.zero_entries[self.selected_features[i]]
            n_negative = 0
            while n_negative < n_entries and entries[n_negative] < zero_entry:
                n_negative += 1
            reset_feature(&self.splitter)
            scan_feature(&self.splitter, entries, n_entries, n_negative, zero_entry)
            self.splits[i] = self.splitter.best
        best_index = tree.select_best_split(
            node_index, self.splits, n_selected, self.priorities, self.selected_features
        )
        if best_index < 0:
            return 0

        cdef Py_ssize_t feature = self.selected_features[best_index]
        cdef const SplitRecord* split = self.splits + best_index
        cdef uint64_t* row_entries = &self.row_entries[tree.nodes[node_index].start]
        cdef uint64_t rank = get_rank(self.params, self.zero_entries[feature])
        cdef bint zero_goes_right = rank_goes_right(self.params, split, rank)
        tree.add_children(node_index, feature, split)
        for i in range(n_rows):
            self.goes_right[get_row_index(self.params, row_entries[i])] = zero_goes_right
        for i in range(self.feature_ranges[best_index].start, self.feature_ranges[best_index].stop):
            rank = get_rank(self.params, self.entries[i])
            self.goes_right[get_row_index(self.params, self.entries[i])] = rank_goes_right(self.params, split, rank)
        return tree.partition_rows(node_index, self.goes_right, row_entries, self.scratch_entries)

    cdef Py_ssize_t partition_entries(self, EntryRange node_range) noexcept nogil:
        """Stably move the entries of the rows that go right to the end of `node_range`, and return their start."""
        cdef TreeParams params = self.params[0]
        cdef Py_ssize_t i, right_start
        cdef Py_ssize_t n_right = 0
        cdef uint64_t* entries = self.entries
        cdef uint64_t* scratch_entries = self.scratch_entries
        cdef int32_t* entry_features = self.entry_features
        cdef int32_t* scratch_features = self.scratch_features
        cdef const uint8_t* goes_right = self.goes_right
        cdef uint64_t entry
        cdef int32_t feature
        for i in range(node_range.start, node_range.stop):
            entry = entries[i]
            feature = entry_features[i]
            entries[i - n_right] = entry
            scratch_entries[n_right] = entry
            entry_features[i - n_right] = feature
            scratch_features[n_right] = feature
            n_right += goes_right[get_row_index(&params, entry)]
        right_start = node_range.stop - n_right
        memcpy(entries + right_start, scratch_entries, n_right * sizeof(uint64_t))
        memcpy(entry_features + right_start, scratch_features, n_right * sizeof(int32_t))
        return right_start

    def grow_tree(self, TreeBuffer tree, Py_ssize_t n_nonzeros, update_progress):
        """Grow `tree` from its root. `update_progress` gets the number of rows newly in leaves, and may raise."""
        cdef Py_ssize_t node_stack[MAX_STACK_DEPTH]
        cdef EntryRange range_stack[MAX_STACK_DEPTH]
        cdef EntryRange node_range
        cdef Py_ssize_t node_index, left_child, right_start, larger_side
        cdef Py_ssize_t top = 0
        cdef Py_ssize_t work = 0
        cdef Py_ssize_t n_completed_rows = 0
        node_stack[0] = 0
        range_stack[0] = EntryRange(0, n_nonzeros)
        with nogil:
            while top >= 0:
                node_index = node_stack[top]
                node_range = range_stack[top]
                top -= 1
                left_child = self.split_node(tree, node_index, node_range) if tree.is_splittable(node_index) else 0
                if left_child:
                    right_start = self.partition_entries(node_range)
                    larger_side = tree.nodes[left_child + 1].n_rows > tree.nodes[left_child].n_rows
                    node_stack[top + 1] = left_child + larger_side
                    node_stack[top + 2] = left_child + 1 - larger_side
                    range_stack[top + 1 + larger_side] = EntryRange(node_range.start, right_start)
                    range_stack[top + 2 - larger_side] = EntryRange(right_start, node_range.stop)
                    top += 2
                else:
                    n_completed_rows += tree.nodes[node_index].n_rows
                work += node_range.stop - node_range.start + tree.nodes[node_index].n_rows
                if work > WORK_PER_PROGRESS_UPDATE or top < 0:
                    with gil:
                        update_progress(n_completed_rows)
                    work = 0
                    n_completed_rows = 0
