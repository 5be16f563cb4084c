"""The growable node arrays of a tree, and the selection of a node's split among its features."""
cimport cython
from libc.math cimport INFINITY
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.sorting cimport quickselect
from fastml._kernels.tree.params cimport compute_impurity_term, compute_weighted_impurity, hash_combine
from fastml._kernels.tree.splitter cimport MISSING_LEFT, NO_MISSING, count_classes, partition_entries

import numpy as np

NODE_DTYPE = np.dtype([
    ("left_child", "i8"), ("start", "i8"), ("n_rows", "i8"), ("seed", "u8"), ("depth", "i8"), ("feature", "i8"),
    ("missing_direction", "i8"), ("left_value", "f8"), ("right_value", "f8"), ("category_start", "i8"),
    ("category_stop", "i8"),
])
SPLIT_RECORD_BYTES = sizeof(SplitRecord)
MISSING_DIRECTION_NONE = NO_MISSING
MISSING_DIRECTION_LEFT = MISSING_LEFT

# Accepts a gain that equals `min_gain` up to rounding.
cdef double RELATIVE_GAIN_TOLERANCE = 1e-12


cdef void* reallocate(void* memory, size_t n_bytes) except NULL nogil:
    memory = realloc(memory, n_bytes)
    if memory == NULL:
        with gil:
            raise MemoryError(
                f"Could not allocate {n_bytes} bytes for the tree. Decrease max_depth or increase min_samples_leaf."
            )
    return memory


@cython.final
cdef class TreeBuffer:
    """A tree during growth, starting from a `root` of dtype NODE_DTYPE and its `class_counts`.

    A categorical split stores `2 * category + goes_right` in `category_directions` for each category of its node.
    """

    def __init__(self, TreeConfig config, root, const double[::1] class_counts):
        cdef const unsigned char[::1] root_bytes = root.tobytes()
        self.config = config
        self.params = &config.params
        self.add_nodes(1)
        memcpy(self.nodes, &root_bytes[0], sizeof(Node))
        memcpy(self.class_counts, &class_counts[0], class_counts.shape[0] * sizeof(double))

    def __dealloc__(self):
        free(self.nodes)
        free(self.class_counts)
        free(self.category_directions)

    def export_nodes(self, Py_ssize_t start, Py_ssize_t stop):
        """Return copies of the nodes in `range(start, stop)` and of their class counts."""
        node_bytes = bytearray((<char*>(self.nodes + start))[:(stop - start) * sizeof(Node)])
        class_counts = np.array(<double[:stop - start, :self.params.n_classes]>self.get_class_counts(start))
        return np.frombuffer(node_bytes, NODE_DTYPE), class_counts

    def export_category_directions(self):
        """Return a copy of the category directions of all nodes."""
        if not self.n_categories:
            return np.empty(0, np.int32)
        return np.array(<int32_t[:self.n_categories]>self.category_directions)

    cdef Py_ssize_t add_nodes(self, Py_ssize_t n_new_nodes) except -1 nogil:
        """Append `n_new_nodes` zeroed nodes, and return the index of the first. This invalidates node pointers."""
        cdef Py_ssize_t start = self.n_nodes
        cdef Py_ssize_t stop = start + n_new_nodes
        cdef size_t count_bytes_per_node = self.params.n_classes * sizeof(double)
        if stop > self.node_capacity:
            self.nodes = <Node*>reallocate(self.nodes, 2 * stop * sizeof(Node))
            self.class_counts = <double*>reallocate(self.class_counts, 2 * stop * count_bytes_per_node)
            self.node_capacity = 2 * stop
        memset(self.nodes + start, 0, n_new_nodes * sizeof(Node))
        memset(self.get_class_counts(start), 0, n_new_nodes * count_bytes_per_node)
        self.n_nodes = stop
        return start

    cpdef bint is_splittable(self, Py_ssize_t node) noexcept nogil:
        """Return whether `node` is impure, is above `max_depth`, and has enough rows for a split."""
        cdef Py_ssize_t label
        cdef Py_ssize_t n_present_classes = 0
        for label in range(self.params.n_classes):
            n_present_classes += self.get_class_counts(node)[label] > 0
        return (
            n_present_classes > 1
            and self.nodes[node].depth < self.params.max_depth
            and self.nodes[node].n_rows >= max(self.params.min_samples_split, 2 * self.params.min_samples_leaf)
        )

    cdef Py_ssize_t select_best_split(self, Py_ssize_t node, const SplitRecord* splits, Py_ssize_t n_splits,
                                      double* scratch, const int32_t* features=NULL) noexcept nogil:
        """Return the index of the best of the `splits` of `node`, or -1 if none is valid and gains enough.

        Split i belongs to `features[i]`, or to feature i if `features` is NULL. Each node has its own random feature
        order, which breaks ties and selects the first `max_features` nonconstant features.
        """
        cdef const TreeParams* params = self.params
        cdef const double* class_counts = self.get_class_counts(node)
        cdef uint64_t seed = self.nodes[node].seed
        cdef Py_ssize_t i, label
        cdef Py_ssize_t best_index = -1
        cdef Py_ssize_t n_nonconstant = 0
        cdef double cost, priority, gain
        cdef double best_cost = INFINITY
        cdef double best_priority = INFINITY
        cdef double max_priority = INFINITY
        cdef double term_sum = 0
        cdef double weight = 0
        if params.max_features:
            for i in range(n_splits):
                if splits[i].is_nonconstant:
                    scratch[n_nonconstant] = get_feature_priority(seed, features[i] if features else i)
                    n_nonconstant += 1
            if n_nonconstant > params.max_features:
                max_priority = quickselect(scratch, n_nonconstant, params.max_features)
        for i in range(n_splits):
            cost = splits[i].cost
            if cost <= best_cost and cost < INFINITY:
                priority = get_feature_priority(seed, features[i] if features else i)
                if priority <= max_priority and (cost < best_cost or priority < best_priority):
                    best_index = i
                    best_cost = cost
                    best_priority = priority
        if params.min_gain > 0:
            for label in range(params.n_classes):
                term_sum += compute_impurity_term(params, class_counts[label])
                weight += class_counts[label]
            gain = compute_weighted_impurity(params, term_sum, weight) - best_cost
            if gain < params.min_gain * (1 - RELATIVE_GAIN_TOLERANCE):
                return -1
        return best_index

    cdef int add_children(self, Py_ssize_t node, Py_ssize_t feature, const SplitRecord* split) except -1 nogil:
        """Record the `split` of `node` by `feature`, and append its children. The caller sets their counts."""
        cdef Py_ssize_t side
        cdef Py_ssize_t left_child = self.add_nodes(2)
        cdef Node* parent = self.nodes + node
        parent.left_child = left_child
        parent.feature = feature
        parent.missing_direction = split.missing_direction
        parent.left_value = split.left_index
        parent.right_value = split.right_index
        for side in range(2):
            self.nodes[left_child + side].seed = hash_combine(parent.seed, side)
            self.nodes[left_child + side].depth = parent.depth + 1
        return 0

    cdef Py_ssize_t partition_rows(self, Py_ssize_t node, const uint8_t* goes_right, uint64_t* row_entries,
                                   uint64_t* scratch) noexcept nogil:
        """Partition the `row_entries` of `node`, set its children's ranges and counts, and return the left child."""
        cdef const Node* parent = self.nodes + node
        cdef Py_ssize_t label
        cdef Py_ssize_t left_child = parent.left_child
        cdef Py_ssize_t n_left = partition_entries(self.params, goes_right, row_entries, parent.n_rows, scratch)
        cdef const double* parent_counts = self.get_class_counts(node)
        cdef double* left_counts = self.get_class_counts(left_child)
        cdef double* right_counts = self.get_class_counts(left_child + 1)
        self.nodes[left_child].start = parent.start
        self.nodes[left_child].n_rows = n_left
        self.nodes[left_child + 1].start = parent.start + n_left
        self.nodes[left_child + 1].n_rows = parent.n_rows - n_left
        count_classes(self.params, row_entries, n_left, left_counts)
        for label in range(self.params.n_classes):
            right_counts[label] = parent_counts[label] - left_counts[label]
        return left_child

    cdef int32_t* reserve_categories(self, Py_ssize_t node, Py_ssize_t n_categories) except NULL nogil:
        """Allocate `n_categories` category directions for `node`, and return them for the caller to fill."""
        cdef Py_ssize_t start = self.n_categories
        cdef Py_ssize_t stop = start + n_categories
        if stop > self.category_capacity:
            self.category_directions = <int32_t*>reallocate(self.category_directions, 2 * stop * sizeof(int32_t))
            self.category_capacity = 2 * stop
        self.nodes[node].category_start = start
        self.nodes[node].category_stop = stop
        self.n_categories = stop
        return self.category_directions + start

    def apply_best_splits(self, const int64_t[::1] nodes, const unsigned char[:, :, ::1] splits):
        """Split each of the `nodes` by the best of its `splits`, which hold a SplitRecord per node and feature.

        Return each node's selected feature (-1 for a leaf) and its left child (0 for a leaf).
        """
        cdef Py_ssize_t n_features = splits.shape[1]
        cdef Buffer scratch = Buffer(n_features * sizeof(double))
        cdef int64_t[:, ::1] result = np.empty((2, nodes.shape[0]), np.int64)
        cdef const SplitRecord* node_splits
        cdef Py_ssize_t slot, feature
        for slot in range(nodes.shape[0]):
            node_splits = <const SplitRecord*>&splits[slot, 0, 0]
            feature = self.select_best_split(nodes[slot], node_splits, n_features, <double*>scratch.data)
            if feature >= 0:
                self.add_children(nodes[slot], feature, node_splits + feature)
            result[0, slot] = feature
            result[1, slot] = self.nodes[nodes[slot]].left_child
        return tuple(np.asarray(result))

    def set_child_statistics(self, const int64_t[::1] nodes, const int64_t[:, ::1] row_counts,
                             const double[:, :, ::1] class_counts, categorical_splits):
        """Store what `LevelSplitter` computed for `nodes` after `apply_best_splits`.

        `row_counts` and `class_counts` are indexed by slot and side. `categorical_splits` maps a slot to its
        category directions.
        """
        cdef const int32_t[::1] directions
        cdef Py_ssize_t slot, left_child, n_categories
        cdef size_t count_bytes_per_node = self.params.n_classes * sizeof(double)
        for slot in range(nodes.shape[0]):
            left_child = self.nodes[nodes[slot]].left_child
            if left_child:
                self.nodes[left_child].n_rows = row_counts[slot, 0]
                self.nodes[left_child + 1].n_rows = row_counts[slot, 1]
                memcpy(self.get_class_counts(left_child), &class_counts[slot, 0, 0], 2 * count_bytes_per_node)
        for slot, directions in categorical_splits.items():
            n_categories = directions.shape[0]
            memcpy(self.reserve_categories(nodes[slot], n_categories), &directions[0], n_categories * sizeof(int32_t))
