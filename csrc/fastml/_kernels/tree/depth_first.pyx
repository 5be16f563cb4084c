"""Depth-first growth (SPRINT): each split partitions the attribute lists, so a node's entries stay contiguous."""
cimport cython
from cpython.ref cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from fastml._kernels.core.buffer cimport Arena, Buffer
from fastml._kernels.core.metric cimport Metric
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport DTYPE_F64, pop_lowest_bit, prefetch
from fastml._kernels.core.sorting cimport KeyIndexPair, quickselect
from fastml._kernels.tree.attribute_lists cimport build_list_from_pairs
from fastml._kernels.tree.histogram cimport (
    CancellationCheck, Histogram, add_to_bin, build_histogram, clear_histogram, export_category_directions,
    find_categorical_split, find_threshold_split, get_bin_stride
)
from fastml._kernels.tree.params cimport (
    TreeConfig, TreeParams, get_label, get_rank, get_row_index, have_different_ranks
)
from fastml._kernels.tree.splitter cimport (
    SplitRecord, SplitterState, partition_entries, rank_goes_right, reset_feature, reset_node, sample_splits,
    scan_feature
)
from fastml._kernels.tree.tree_buffer cimport Node, TreeBuffer, get_feature_priority

import numpy as np

cdef enum:
    FEATURES_PER_PASS = 32  # The number of histograms built in one pass over a node's rows.
    PREFETCH_DISTANCE = 16  # In rows.
    BIN_BITMAP_WORDS = 4    # One bit for each of 256 bins.
    MIN_ROWS_FOR_SPLIT_SAMPLING = 128
    MAX_STACK_DEPTH = 64    # The smaller child is grown first, so the stack holds O(log n_rows) nodes.
    # Work is counted in feature values. The fixed cost of a node equals that of NODE_OVERHEAD_ROWS rows.
    WORK_PER_CANCELLATION_CHECK = 1 << 23
    NODE_OVERHEAD_ROWS = 16


@cython.final
cdef class FeatureData:
    """The features of the training rows, shared by all threads.

    A feature is column `binned_column_indices[feature]` of `X_binned` or, if that index is -1, the attribute list
    `attribute_lists[feature]`. `row_entries` is a list without ranks. `n_bins` is the number of bins or category codes
    of each binned or categorical feature, and `missing_bins` is each feature's bin for NaN, or -1.
    """
    cdef TreeConfig config
    cdef uint64_t[:, ::1] attribute_lists
    cdef uint64_t[::1] row_entries
    cdef const uint8_t[:, ::1] X_binned
    cdef const int32_t[::1] binned_column_indices, n_bins, missing_bins
    cdef const uint8_t[::1] is_categorical
    cdef uint8_t[::1] goes_right
    cdef Py_ssize_t max_binned_bins, max_bins  # Over the binned features, and over all features.
    cdef Points X_unsorted

    def __init__(self, config, attribute_lists, row_entries, X_binned, binned_column_indices, n_bins, missing_bins,
                 is_categorical):
        self.config = config
        self.attribute_lists = attribute_lists
        self.row_entries = row_entries
        self.X_binned = X_binned
        self.binned_column_indices = binned_column_indices
        self.n_bins = n_bins
        self.missing_bins = missing_bins
        self.is_categorical = is_categorical
        self.goes_right = np.empty(len(row_entries), np.uint8)
        self.max_binned_bins = n_bins[binned_column_indices >= 0].max(initial=0)
        self.max_bins = n_bins.max()

    @staticmethod
    def from_unsorted(config, row_entries, X):
        """Wrap the float matrix `X` without attribute lists. Each node then sorts the features that it searches."""
        zeros = np.zeros(X.shape[1], np.int32)
        empty_lists = np.empty((0, 0), np.uint64)
        empty_bins = np.empty((0, 0), np.uint8)
        cdef FeatureData data = FeatureData(
            config, empty_lists, row_entries, empty_bins, zeros - 1, zeros, zeros, zeros.astype(np.uint8)
        )
        data.X_unsorted = Points(X, Metric("euclidean", 1))  # Only addresses are used, so the metric is irrelevant.
        return data

    cdef inline bint is_binned(self, Py_ssize_t feature) noexcept nogil:
        return self.binned_column_indices[feature] >= 0


@cython.final
cdef class DepthFirstWorker:
    """One thread's state for splitting nodes. `scratch` must have capacity for the entries of any node."""
    cdef FeatureData data
    cdef const TreeParams* params
    cdef Py_ssize_t n_features
    cdef uint64_t[::1] scratch
    cdef Arena arena
    cdef SplitterState splitter
    cdef Histogram histogram
    cdef object check_cancelled
    cdef CancellationCheck cancellation
    cdef double* histogram_bins
    cdef double* priorities
    cdef uint8_t* selected_features
    cdef KeyIndexPair* pairs
    cdef readonly Py_ssize_t n_entries_written

    def __init__(self, FeatureData data, scratch, check_cancelled):
        cdef Arena arena = Arena()
        self.arena = arena
        self.data = data
        self.params = &data.config.params
        self.scratch = scratch
        self.check_cancelled = check_cancelled
        self.cancellation = CancellationCheck(<PyObject*>check_cancelled, 0)
        self.n_features = data.binned_column_indices.shape[0]
        cdef Py_ssize_t n_classes = self.params.n_classes
        cdef Py_ssize_t n_pairs = 0 if data.X_unsorted is None else 2 * len(scratch)
        cdef Py_ssize_t n_bins = max(FEATURES_PER_PASS * data.max_binned_bins, data.max_bins)
        self.splitter.present_classes = <int32_t*>arena.allocate_zeros(n_classes * sizeof(int32_t))
        self.splitter.left_counts = <double*>arena.allocate_zeros(2 * (n_classes + 1) * sizeof(double))
        self.splitter.lookahead_counts = self.splitter.left_counts + n_classes + 1
        self.priorities = <double*>arena.allocate_zeros(2 * self.n_features * sizeof(double))
        self.selected_features = <uint8_t*>arena.allocate_zeros(self.n_features)
        self.pairs = <KeyIndexPair*>arena.allocate_zeros(n_pairs * sizeof(KeyIndexPair))
        self.histogram_bins = <double*>arena.allocate_zeros(n_bins * get_bin_stride(self.params) * sizeof(double))
        self.histogram.nonempty_bins = <int32_t*>arena.allocate_zeros(data.max_bins * sizeof(int32_t))
        self.histogram.sorted_bins = <KeyIndexPair*>arena.allocate_zeros(2 * data.max_bins * sizeof(KeyIndexPair))
        self.histogram.goes_right = <uint8_t*>arena.allocate_zeros(data.max_bins)

    cdef void build_histograms(self, const Node* node, const Py_ssize_t* features,
                               Py_ssize_t n_features) noexcept nogil:
        """Build the histograms of up to FEATURES_PER_PASS binned `features` in one pass over the rows of `node`."""
        cdef TreeParams params = self.params[0]
        cdef Py_ssize_t bin_stride = get_bin_stride(&params)
        cdef Py_ssize_t histogram_stride = self.data.max_binned_bins * bin_stride
        cdef Py_ssize_t row_stride = self.data.X_binned.shape[1]
        cdef Py_ssize_t n_rows = node.n_rows
        cdef const uint64_t* entries = &self.data.row_entries[node.start]
        cdef const uint8_t* X_binned = &self.data.X_binned[0, 0]
        cdef const uint8_t* row_bins
        cdef double* histograms[FEATURES_PER_PASS]
        cdef Py_ssize_t columns[FEATURES_PER_PASS]
        cdef Py_ssize_t i, j, label
        for j in range(n_features):
            histograms[j] = self.histogram_bins + j * histogram_stride
            columns[j] = self.data.binned_column_indices[features[j]]
        for i in range(n_rows):
            if i + PREFETCH_DISTANCE < n_rows:
                prefetch(X_binned + row_stride * get_row_index(&params, entries[i + PREFETCH_DISTANCE]) + columns[0])
            row_bins = X_binned + row_stride * get_row_index(&params, entries[i])
            label = get_label(&params, entries[i])
            if params.weights != NULL:
                for j in range(n_features):
                    add_to_bin(&params, histograms[j] + row_bins[columns[j]] * bin_stride, entries[i])
            else:
                for j in range(n_features):
                    histograms[j][row_bins[columns[j]] * bin_stride + label] += 1

    cdef void find_nonempty_bins(self, const Node* node, Py_ssize_t feature) noexcept nogil:
        """List the nonempty bins of a binned `feature`, from the node's rows or its counts, whichever are fewer."""
        cdef Histogram* histogram = &self.histogram
        cdef Py_ssize_t n_bins = self.data.n_bins[feature]
        cdef Py_ssize_t column = self.data.binned_column_indices[feature]
        cdef Py_ssize_t i, bin_index
        cdef uint64_t bitmap[BIN_BITMAP_WORDS]
        cdef const double* bin_counts
        cdef double bin_weight
        if node.n_rows < n_bins * self.splitter.n_present_classes:
            memset(bitmap, 0, sizeof(bitmap))
            for i in range(node.start, node.start + node.n_rows):
                bin_index = self.data.X_binned[get_row_index(self.params, self.data.row_entries[i]), column]
                bitmap[bin_index >> 6] |= <uint64_t>1 << (bin_index & 63)
            for i in range(BIN_BITMAP_WORDS):
                while bitmap[i]:
                    histogram.nonempty_bins[histogram.n_nonempty] = 64 * i + pop_lowest_bit(bitmap + i)
                    histogram.n_nonempty += 1
            return
        for bin_index in range(n_bins):
            bin_counts = histogram.bins + bin_index * get_bin_stride(self.params)
            bin_weight = 0
            for i in range(self.splitter.n_present_classes):
                bin_weight += bin_counts[self.splitter.present_classes[i]]
            histogram.nonempty_bins[histogram.n_nonempty] = bin_index
            histogram.n_nonempty += bin_weight > 0

    cdef int search_histogram(self, const Node* node, Py_ssize_t feature, Py_ssize_t histogram_index) except -1 nogil:
        """Find the best split of `node` by a binned or categorical `feature`. The caller clears the histogram.

        For a binned feature, `build_histograms` must have filled histogram `histogram_index`.
        """
        cdef Py_ssize_t histogram_stride = self.data.max_binned_bins * get_bin_stride(self.params)
        self.histogram.bins = self.histogram_bins + histogram_index * histogram_stride
        reset_feature(&self.splitter)
        if self.data.is_binned(feature):
            self.find_nonempty_bins(node, feature)
        else:
            build_histogram(self.params, &self.histogram, &self.data.attribute_lists[feature, node.start], node.n_rows)
        if self.data.is_categorical[feature]:
            find_categorical_split(&self.splitter, &self.histogram, &self.cancellation)
        else:
            find_threshold_split(&self.splitter, &self.histogram, self.data.missing_bins[feature])
        return 0

    cdef const uint64_t* get_sorted_entries(self, const Node* node, Py_ssize_t feature) noexcept nogil:
        """Return the attribute list of `feature` in `node`. For unsorted data, it is built in `scratch`."""
        if self.data.X_unsorted is None:
            return &self.data.attribute_lists[feature, node.start]
        cdef const uint64_t* row_entries = &self.data.row_entries[node.start]
        cdef Py_ssize_t column_offset = feature * self.data.X_unsorted.column_stride
        cdef bint is_float64 = self.data.X_unsorted.dtype == DTYPE_F64
        cdef const char* address
        cdef double value
        cdef Py_ssize_t i
        for i in range(node.n_rows):
            address = self.data.X_unsorted.get_row_address(get_row_index(self.params, row_entries[i])) + column_offset
            value = (<const double*>address)[0] if is_float64 else (<const float*>address)[0]
            self.pairs[i] = KeyIndexPair(value, row_entries[i])
        build_list_from_pairs(self.params, self.pairs, node.n_rows, &self.scratch[0])
        return &self.scratch[0]

    cdef void search_attribute_list(self, const Node* node, Py_ssize_t feature) noexcept nogil:
        """Find the best threshold of `node` on a numeric `feature` that is not binned."""
        cdef const uint64_t* entries = self.get_sorted_entries(node, feature)
        reset_feature(&self.splitter)
        if have_different_ranks(self.params, entries[0], entries[node.n_rows - 1]):
            scan_feature(&self.splitter, entries, node.n_rows, 0, 0)

    cdef int search_sampled_features(self, TreeBuffer tree, Py_ssize_t node_index, const uint8_t* active_features,
                                     SplitRecord* splits) except -1 nogil:
        """Search the `active_features` in the node's random order until `max_features` of them are nonconstant.

        Without `max_features`, all active features are searched.
        """
        cdef Py_ssize_t feature, n_remaining, batch_size
        cdef Py_ssize_t n_needed = self.params.max_features
        cdef Py_ssize_t n_extra = 0
        cdef double* priorities = self.priorities
        cdef double* remaining_priorities = priorities + self.n_features
        cdef double searched_priority = -1  # The features up to this priority have been searched.
        cdef double max_priority
        if not n_needed:
            self.search_features(tree, node_index, active_features, splits)
            return 0
        for feature in range(self.n_features):
            if active_features[feature]:
                priorities[feature] = get_feature_priority(tree.nodes[node_index].seed, feature)
                splits[feature].cost = INFINITY
                splits[feature].is_nonconstant = True
            else:
                priorities[feature] = -1
        while n_needed > 0 and searched_priority < INFINITY:
            n_remaining = 0
            for feature in range(self.n_features):
                remaining_priorities[n_remaining] = priorities[feature]
                n_remaining += priorities[feature] > searched_priority
            batch_size = n_needed + n_extra
            max_priority = INFINITY
            if n_remaining > batch_size:
                max_priority = quickselect(remaining_priorities, n_remaining, batch_size)
            for feature in range(self.n_features):
                self.selected_features[feature] = (
                    (priorities[feature] > searched_priority) & (priorities[feature] <= max_priority)
                )
            self.search_features(tree, node_index, self.selected_features, splits)
            for feature in range(self.n_features):
                n_needed -= self.selected_features[feature] & splits[feature].is_nonconstant
            searched_priority = max_priority
            # Batches grow geometrically, which bounds their number when most features are constant.
            n_extra = 2 * n_extra + n_needed
        return 0

    cdef int search_features(self, TreeBuffer tree, Py_ssize_t node_index, const uint8_t* feature_mask,
                             SplitRecord* splits) except -1 nogil:
        """Write the node's best split by each feature in `feature_mask` to `splits`."""
        cdef const Node* node = tree.nodes + node_index
        cdef Py_ssize_t batch[FEATURES_PER_PASS]
        cdef Py_ssize_t i, feature
        cdef Py_ssize_t batch_size = 0
        reset_node(&self.splitter, self.params, tree.get_class_counts(node_index), node.n_rows)
        for feature in range(self.n_features):
            batch[batch_size] = feature
            batch_size += (feature_mask[feature] != 0) & self.data.is_binned(feature)
            if batch_size == FEATURES_PER_PASS or (batch_size and feature == self.n_features - 1):
                self.build_histograms(node, batch, batch_size)
                for i in range(batch_size):
                    self.search_histogram(node, batch[i], i)
                    clear_histogram(&self.splitter, &self.histogram)
                    splits[batch[i]] = self.splitter.best
                batch_size = 0
        if node.n_rows >= MIN_ROWS_FOR_SPLIT_SAMPLING and not self.params.max_features:
            for feature in range(self.n_features):
                if feature_mask[feature] and not self.data.is_binned(feature) and not self.data.is_categorical[feature]:
                    sample_splits(&self.splitter, &self.data.attribute_lists[feature, node.start], node.n_rows)
        for feature in range(self.n_features):
            if feature_mask[feature] and not self.data.is_binned(feature):
                if self.data.is_categorical[feature]:
                    self.search_histogram(node, feature, 0)
                    clear_histogram(&self.splitter, &self.histogram)
                else:
                    self.search_attribute_list(node, feature)
                splits[feature] = self.splitter.best
        return 0

    cdef int set_row_directions(self, TreeBuffer tree, Py_ssize_t node_index, Py_ssize_t feature,
                                const SplitRecord* split) except -1 nogil:
        """Set `goes_right` for each row of the node. A categorical `split` also stores its categories in `tree`."""
        cdef const Node* node = tree.nodes + node_index
        cdef TreeParams params = self.params[0]
        cdef Py_ssize_t column = self.data.binned_column_indices[feature]
        cdef bint is_binned = column >= 0
        cdef bint is_categorical = self.data.is_categorical[feature]
        cdef uint8_t* row_goes_right = &self.data.goes_right[0]
        cdef uint8_t* bin_goes_right = self.histogram.goes_right
        cdef const uint64_t* entries
        cdef uint64_t rank
        cdef Py_ssize_t i, row
        if is_binned:
            entries = &self.data.row_entries[node.start]
        else:
            entries = self.get_sorted_entries(node, feature)
        if is_categorical:
            # A SplitRecord does not hold the subset of categories, so the search is repeated.
            reset_node(&self.splitter, self.params, tree.get_class_counts(node_index), node.n_rows)
            if is_binned:
                self.build_histograms(node, &feature, 1)
            self.search_histogram(node, feature, 0)
            export_category_directions(&self.histogram, tree.reserve_categories(node_index, self.histogram.n_nonempty))
            clear_histogram(&self.splitter, &self.histogram)
        elif is_binned:
            for i in range(self.data.n_bins[feature]):
                rank = params.missing_rank if i == self.data.missing_bins[feature] else i
                bin_goes_right[i] = rank_goes_right(&params, split, rank)
        for i in range(node.n_rows):
            row = get_row_index(&params, entries[i])
            if is_binned:
                row_goes_right[row] = bin_goes_right[self.data.X_binned[row, column]]
            elif is_categorical:
                row_goes_right[row] = bin_goes_right[get_rank(&params, entries[i])]
            else:
                row_goes_right[row] = rank_goes_right(&params, split, get_rank(&params, entries[i]))
        return 0

    cdef Py_ssize_t apply_best_split(self, TreeBuffer tree, Py_ssize_t node_index, uint8_t* active_features,
                                     SplitRecord* splits) except -1 nogil:
        """Split a node by the best of `splits`, partitioning its rows but not its attribute lists.

        Return the left child, or 0 for a leaf. Constant features are removed from `active_features`.
        """
        cdef Py_ssize_t feature
        cdef uint64_t* row_entries
        for feature in range(self.n_features):
            if not active_features[feature]:
                splits[feature].cost = INFINITY
                splits[feature].is_nonconstant = False
            active_features[feature] = splits[feature].is_nonconstant
        feature = tree.select_best_split(node_index, splits, self.n_features, self.priorities)
        if feature < 0:
            return 0
        tree.add_children(node_index, feature, splits + feature)
        self.set_row_directions(tree, node_index, feature, splits + feature)
        self.n_entries_written += tree.nodes[node_index].n_rows
        row_entries = &self.data.row_entries[tree.nodes[node_index].start]
        return tree.partition_rows(node_index, &self.data.goes_right[0], row_entries, &self.scratch[0])

    cdef void partition_attribute_lists(self, TreeBuffer tree, Py_ssize_t node_index,
                                        const uint8_t* active_features) noexcept nogil:
        """Partition a split node's lists of the `active_features`, unless neither child can be split."""
        cdef const Node* node = tree.nodes + node_index
        cdef Py_ssize_t feature
        cdef uint64_t* entries
        if self.data.X_unsorted is not None:
            return
        if not (tree.is_splittable(node.left_child) or tree.is_splittable(node.left_child + 1)):
            return
        for feature in range(self.n_features):
            if active_features[feature] and not self.data.is_binned(feature):
                entries = &self.data.attribute_lists[feature, node.start]
                partition_entries(self.params, &self.data.goes_right[0], entries, node.n_rows, &self.scratch[0])
                self.n_entries_written += node.n_rows

    def search_node(self, TreeBuffer tree, Py_ssize_t node_index, const uint8_t[::1] active_features,
                    uint8_t[::1] splits):
        """Write a SplitRecord to `splits` for each of the `active_features`.

        This is the first of three steps by which threads share the features of a large node. `split_node` and
        `partition_node` follow.
        """
        with nogil:
            self.search_sampled_features(tree, node_index, &active_features[0], <SplitRecord*>&splits[0])

    def split_node(self, TreeBuffer tree, Py_ssize_t node_index, uint8_t[::1] active_features, uint8_t[::1] splits):
        """Apply the best of `splits` to the node's rows, and return the left child, or 0 for a leaf."""
        cdef Py_ssize_t left_child
        with nogil:
            left_child = self.apply_best_split(tree, node_index, &active_features[0], <SplitRecord*>&splits[0])
        return left_child

    def partition_node(self, TreeBuffer tree, Py_ssize_t node_index, const uint8_t[::1] active_features):
        """Partition the node's attribute lists of the `active_features`, after `split_node`."""
        with nogil:
            self.partition_attribute_lists(tree, node_index, &active_features[0])

    def grow_tree(self, TreeBuffer tree, const uint8_t[::1] root_features):
        """Grow `tree` from its root, in which the mask `root_features` gives the active features."""
        cdef Buffer mask_stack = Buffer(MAX_STACK_DEPTH * self.n_features)
        cdef Buffer split_buffer = Buffer(self.n_features * sizeof(SplitRecord))
        cdef SplitRecord* splits = <SplitRecord*>split_buffer.data
        cdef Py_ssize_t node_stack[MAX_STACK_DEPTH]
        cdef Py_ssize_t node_index, left_child, larger_side
        cdef Py_ssize_t top = 0
        cdef Py_ssize_t work = 0
        cdef uint8_t* active_features
        node_stack[0] = 0
        memcpy(mask_stack.data, &root_features[0], self.n_features)
        with nogil:
            while top >= 0:
                node_index = node_stack[top]
                active_features = <uint8_t*>mask_stack.data + top * self.n_features
                top -= 1
                if not tree.is_splittable(node_index):
                    continue
                work += (tree.nodes[node_index].n_rows + NODE_OVERHEAD_ROWS) * self.n_features
                if work > WORK_PER_CANCELLATION_CHECK:
                    work = 0
                    with gil:
                        self.check_cancelled()
                self.search_sampled_features(tree, node_index, active_features, splits)
                left_child = self.apply_best_split(tree, node_index, active_features, splits)
                if left_child:
                    self.partition_attribute_lists(tree, node_index, active_features)
                    larger_side = tree.nodes[left_child + 1].n_rows > tree.nodes[left_child].n_rows
                    node_stack[top + 1] = left_child + larger_side
                    node_stack[top + 2] = left_child + 1 - larger_side
                    memcpy(active_features + self.n_features, active_features, self.n_features)
                    top += 2
