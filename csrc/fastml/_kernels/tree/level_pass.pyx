"""Level-wise growth (SLIQ and flag arrays): one pass over each read-only attribute list serves a level of nodes.

The nodes' flag arrays are merged into one node index per row, whose top bit is set if the row goes right.
"""
cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fastml._kernels.core.buffer cimport Arena
from fastml._kernels.core.simd cimport prefetch
from fastml._kernels.core.sorting cimport KeyIndexPair
from fastml._kernels.tree.histogram cimport (
    CancellationCheck, Histogram, build_histogram, export_category_directions, find_categorical_split, get_bin_stride
)
from fastml._kernels.tree.params cimport (
    TreeConfig, TreeParams, get_rank, get_row_index, get_weight, have_different_ranks, is_missing
)
from fastml._kernels.tree.splitter cimport (
    MISSING_LEFT, MISSING_RIGHT, SplitRecord, SplitterState, rank_goes_right, reset_feature, reset_node, reset_scan,
    scan_entries
)

import numpy as np

cdef enum:
    DIRECTION_SHIFT = 31
    NODE_INDEX_MASK = 0x7FFFFFFF
    PREFETCH_DISTANCE = 32  # In entries.
    # Each chunk loops over all nodes, so it must have several entries per node.
    MIN_CHUNK_SIZE = 1 << 14
    CHUNK_ENTRIES_PER_NODE = 8
    CANCELLATION_CHECK_SHIFT = 22  # Cancellation is checked once per 2^22 entries.

GOES_RIGHT_SHIFT = DIRECTION_SHIFT
NO_NODE = NODE_INDEX_MASK  # The node index of a row that is excluded from training.


def get_bytes_per_node(n_classes, max_categories, n_features, n_threads):
    """Return the memory that a level pass needs per node, if no feature has more than `max_categories` codes."""
    # A grouped entry and its slot for each of the node's chunk entries, and one offset.
    chunk_bytes = CHUNK_ENTRIES_PER_NODE * (sizeof(uint64_t) + sizeof(int32_t)) + sizeof(int32_t)
    class_bytes = (n_classes + 1) * (2 * sizeof(double) + sizeof(int32_t))
    bytes_per_category = (n_classes + 1) * sizeof(double) + sizeof(int32_t) + sizeof(uint8_t)
    state_bytes = sizeof(SplitterState) + sizeof(Histogram)
    bytes_per_scan = state_bytes + chunk_bytes + class_bytes + max_categories * bytes_per_category
    return n_features * sizeof(SplitRecord) + n_threads * bytes_per_scan


@cython.final
cdef class LevelSplitter:
    """Splits the nodes of `frontier`, which belong to one level. A node's slot is its index in the frontier.

    `node_of_row` is each row's node index. For SLIQ, whose lists hold no labels, `class_list` is each row's label.
    """
    cdef TreeConfig config
    cdef const TreeParams* params
    cdef uint32_t[::1] node_of_row
    cdef const int32_t[::1] class_list, slot_of_node
    cdef const int64_t[:] nodes, row_counts
    cdef const double[:, ::1] class_counts
    cdef object check_cancelled

    def __init__(self, TreeConfig config, frontier, node_of_row, class_list, check_cancelled):
        nodes, self.row_counts, self.class_counts = frontier
        self.config = config
        self.params = &config.params
        self.node_of_row = node_of_row
        self.nodes = nodes
        self.class_list = class_list
        self.check_cancelled = check_cancelled
        # Indexed by the offset from the first node. The extra last element stands for every node out of range.
        slot_of_node = np.full(nodes[len(nodes) - 1] - nodes[0] + 2, -1, np.int32)
        slot_of_node[nodes - nodes[0]] = np.arange(len(nodes))
        self.slot_of_node = slot_of_node

    cdef inline int32_t get_slot(self, Py_ssize_t row) noexcept nogil:
        """Return the slot of the node that contains `row`, or -1 if that node is not in the frontier."""
        cdef size_t offset = <Py_ssize_t>(self.node_of_row[row] & NODE_INDEX_MASK) - self.nodes[0]
        return self.slot_of_node[min(offset, <size_t>self.slot_of_node.shape[0] - 1)]

    def find_best_splits(self, const uint64_t[::1] entries, Py_ssize_t n_categories, uint8_t[:, :] splits):
        """Write each node's best SplitRecord by one feature to `splits`.

        `entries` is the feature's attribute list. `n_categories` is its number of category codes, or 0 if numeric.
        """
        cdef FeatureScan scan = FeatureScan(self, n_categories)
        cdef Py_ssize_t n_entries = entries.shape[0]
        cdef Py_ssize_t n_nonmissing = n_entries
        cdef Py_ssize_t slot
        with nogil:
            scan.search_feature(&entries[0], n_entries)
            while n_nonmissing and not n_categories and is_missing(self.params, entries[n_nonmissing - 1]):
                n_nonmissing -= 1
            if n_nonmissing < n_entries:
                for slot in range(self.nodes.shape[0]):
                    if is_missing(self.params, scan.splitters[slot].last_entry):
                        scan.splitters[slot].best.missing_direction = MISSING_RIGHT
                    reset_scan(scan.splitters + slot, MISSING_LEFT)
                scan.process_entries(&entries[0] + n_nonmissing, n_entries - n_nonmissing)
                scan.process_entries(&entries[0], n_nonmissing)
            for slot in range(self.nodes.shape[0]):
                scan.splitters[slot].best.is_nonconstant = scan.is_nonconstant[slot]
                memcpy(&splits[slot, 0], &scan.splitters[slot].best, sizeof(SplitRecord))

    def set_row_directions(self, const uint64_t[::1] entries, Py_ssize_t n_categories, const uint8_t[::1] slot_mask,
                           const uint8_t[:, ::1] splits):
        """Set the top bit of `node_of_row` for the rows that go right, in the nodes that split by one feature.

        `slot_mask` selects those nodes, and `splits` holds each node's SplitRecord. For a categorical feature, return
        a dict from each selected slot to its category directions, in the format of `TreeBuffer`.
        """
        cdef FeatureScan scan = FeatureScan(self, n_categories)
        cdef Py_ssize_t n_entries = entries.shape[0]
        cdef Py_ssize_t i, slot, row
        cdef uint64_t rank, prefetched_entry
        cdef uint32_t goes_right
        cdef int32_t[::1] directions
        categorical_splits = {}
        if n_categories:
            with nogil:
                scan.search_feature(&entries[0], n_entries)
            for slot in np.flatnonzero(slot_mask):
                categorical_splits[slot] = np.empty(scan.histograms[slot].n_nonempty, np.int32)
                directions = categorical_splits[slot]
                export_category_directions(scan.histograms + slot, &directions[0])
        with nogil:
            for i in range(n_entries):
                prefetched_entry = entries[min(i + PREFETCH_DISTANCE, n_entries - 1)]
                prefetch(&self.node_of_row[get_row_index(self.params, prefetched_entry)])
                row = get_row_index(self.params, entries[i])
                rank = get_rank(self.params, entries[i])
                slot = self.get_slot(row)
                if slot >= 0 and slot_mask[slot]:
                    if n_categories:
                        goes_right = scan.histograms[slot].goes_right[rank]
                    else:
                        goes_right = rank_goes_right(self.params, <const SplitRecord*>&splits[slot, 0], rank)
                    self.node_of_row[row] |= goes_right << DIRECTION_SHIFT
        return categorical_splits

    def move_rows_to_children(self, const int32_t[::1] labels, const int64_t[:] left_children):
        """Move each row to the child that its direction bit selects. `left_children` is 0 for the slot of a leaf.

        Return the children's row counts and class counts, indexed by slot and side.
        """
        cdef int64_t[:, ::1] row_counts = np.zeros((left_children.shape[0], 2), np.int64)
        cdef double[:, :, ::1] class_counts = np.zeros((left_children.shape[0], 2, self.params.n_classes))
        cdef Py_ssize_t row, slot, side
        with nogil:
            for row in range(labels.shape[0]):
                slot = self.get_slot(row)
                if slot >= 0 and left_children[slot]:
                    side = self.node_of_row[row] >> DIRECTION_SHIFT
                    self.node_of_row[row] = left_children[slot] + side
                    row_counts[slot, side] += 1
                    class_counts[slot, side, labels[row]] += get_weight(self.params, row << self.params.label_bits)
        return np.asarray(row_counts), np.asarray(class_counts)


@cython.final
cdef class FeatureScan:
    """One pass over an attribute list, which distributes each chunk of entries to the splitters of their nodes."""
    cdef LevelSplitter level
    cdef Py_ssize_t n_nodes, chunk_size
    cdef bint is_categorical
    cdef Arena arena
    cdef SplitterState* splitters
    cdef Histogram* histograms
    cdef CancellationCheck cancellation
    cdef uint8_t* is_nonconstant
    cdef uint64_t* grouped_entries
    cdef int32_t* group_indices
    cdef int32_t* group_offsets

    def __init__(self, LevelSplitter level, Py_ssize_t n_categories):
        cdef Py_ssize_t slot
        cdef Py_ssize_t n_nodes = level.nodes.shape[0]
        cdef Py_ssize_t class_capacity = level.params.n_classes + 1
        cdef Py_ssize_t counts_per_node = 2 * class_capacity + n_categories * get_bin_stride(level.params)
        cdef Py_ssize_t indices_per_node = class_capacity + n_categories
        cdef Arena arena = Arena()
        self.arena = arena
        self.level = level
        self.cancellation = CancellationCheck(<PyObject*>level.check_cancelled, 0)
        self.n_nodes = n_nodes
        self.chunk_size = max(<Py_ssize_t>MIN_CHUNK_SIZE, CHUNK_ENTRIES_PER_NODE * n_nodes)
        self.is_categorical = n_categories > 0
        self.splitters = <SplitterState*>arena.allocate_zeros(n_nodes * sizeof(SplitterState))
        self.histograms = <Histogram*>arena.allocate_zeros(n_nodes * sizeof(Histogram))
        self.grouped_entries = <uint64_t*>arena.allocate_zeros(self.chunk_size * sizeof(uint64_t))
        self.group_indices = <int32_t*>arena.allocate_zeros(self.chunk_size * sizeof(int32_t))
        self.group_offsets = <int32_t*>arena.allocate_zeros((n_nodes + 1) * sizeof(int32_t))
        self.is_nonconstant = <uint8_t*>arena.allocate_zeros(n_nodes)
        cdef double* counts = <double*>arena.allocate_zeros(n_nodes * counts_per_node * sizeof(double))
        cdef int32_t* indices = <int32_t*>arena.allocate_zeros(n_nodes * indices_per_node * sizeof(int32_t))
        cdef uint8_t* goes_right = <uint8_t*>arena.allocate_zeros(n_nodes * n_categories)
        cdef KeyIndexPair* sorted_bins = <KeyIndexPair*>arena.allocate_zeros(2 * n_categories * sizeof(KeyIndexPair))
        for slot in range(n_nodes):
            self.splitters[slot].present_classes = indices
            self.splitters[slot].left_counts = counts
            self.splitters[slot].lookahead_counts = counts + class_capacity
            self.histograms[slot] = Histogram(
                counts + 2 * class_capacity, indices + class_capacity, 0, sorted_bins, goes_right + slot * n_categories
            )
            counts += counts_per_node
            indices += indices_per_node
            reset_node(self.splitters + slot, level.params, &level.class_counts[slot, 0], level.row_counts[slot])
            reset_feature(self.splitters + slot)

    cdef int search_feature(self, const uint64_t* entries, Py_ssize_t n_entries) except -1 nogil:
        """Find each node's best split of the complete list `entries`, with missing numeric values on the right."""
        cdef Py_ssize_t slot
        self.process_entries(entries, n_entries)
        if self.is_categorical:
            for slot in range(self.n_nodes):
                find_categorical_split(self.splitters + slot, self.histograms + slot, &self.cancellation)
                self.is_nonconstant[slot] = self.histograms[slot].n_nonempty > 1
        return 0

    cdef int process_entries(self, const uint64_t* entries, Py_ssize_t n_entries) except -1 nogil:
        """Pass the sorted `entries` to their nodes' splitters or, for a categorical feature, to their histograms."""
        cdef Py_ssize_t chunk_size, slot, group_size
        cdef Py_ssize_t n_processed = 0
        cdef SplitterState* splitter
        cdef const uint64_t* group
        cdef uint64_t first_entry
        while n_processed < n_entries:
            chunk_size = min(self.chunk_size, n_entries - n_processed)
            self.group_by_node(entries + n_processed, chunk_size)
            for slot in range(self.n_nodes):
                splitter = self.splitters + slot
                group = self.grouped_entries + self.group_offsets[slot]
                group_size = self.group_offsets[slot + 1] - self.group_offsets[slot]
                if self.is_categorical:
                    build_histogram(splitter.params, self.histograms + slot, group, group_size)
                elif group_size > 0:
                    first_entry = splitter.last_entry if splitter.n_left else group[0]
                    self.is_nonconstant[slot] |= have_different_ranks(
                        splitter.params, first_entry, group[group_size - 1]
                    )
                    scan_entries(splitter, group, group_size)
            n_processed += chunk_size
            if n_processed >> CANCELLATION_CHECK_SHIFT != (n_processed - chunk_size) >> CANCELLATION_CHECK_SHIFT:
                with gil:
                    self.level.check_cancelled()
        return 0

    cdef void group_by_node(self, const uint64_t* entries, Py_ssize_t n_entries) noexcept nogil:
        """Stably sort `entries` by slot into `grouped_entries`, with a counting sort.

        Slot s gets the range `group_offsets[s]:group_offsets[s + 1]`. The entries of other nodes come first.
        """
        cdef TreeParams params = self.level.params[0]
        cdef Py_ssize_t i, destination
        cdef uint64_t entry
        cdef int32_t group_size
        cdef int32_t offset = 0
        cdef bint has_labels = self.level.class_list is None
        memset(self.group_offsets, 0, (self.n_nodes + 1) * sizeof(int32_t))
        for i in range(n_entries):
            entry = entries[min(i + PREFETCH_DISTANCE, n_entries - 1)]
            prefetch(&self.level.node_of_row[get_row_index(&params, entry)])
            self.group_indices[i] = self.level.get_slot(get_row_index(&params, entries[i])) + 1
            self.group_offsets[self.group_indices[i]] += 1
        for i in range(self.n_nodes + 1):
            group_size = self.group_offsets[i]
            self.group_offsets[i] = offset
            offset += group_size
        for i in range(n_entries):
            destination = self.group_offsets[self.group_indices[i]]
            entry = entries[i]
            if not has_labels:
                entry |= self.level.class_list[get_row_index(&params, entry)]
            self.grouped_entries[destination] = entry
            self.group_offsets[self.group_indices[i]] = destination + 1
