cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

from fastml._kernels.tree.params cimport TreeConfig, TreeParams, hash_combine
from fastml._kernels.tree.splitter cimport SplitRecord


# Must match NODE_DTYPE in tree_buffer.pyx.
cdef struct Node:
    int64_t left_child     # 0 in a leaf. The right child is left_child + 1.
    int64_t start, n_rows  # The node's range in the attribute lists.
    uint64_t seed          # A hash of the path from the root.
    int64_t depth, feature, missing_direction
    # The values adjacent to the threshold. During growth, they hold the two indices of the SplitRecord instead.
    double left_value, right_value
    int64_t category_start, category_stop  # The node's range in `category_directions`.


@cython.final
cdef class TreeBuffer:
    cdef TreeConfig config
    cdef const TreeParams* params
    cdef Node* nodes
    cdef double* class_counts
    cdef int32_t* category_directions
    cdef readonly Py_ssize_t n_nodes
    cdef Py_ssize_t node_capacity, n_categories, category_capacity

    cdef Py_ssize_t add_nodes(self, Py_ssize_t n_new_nodes) except -1 nogil
    cpdef bint is_splittable(self, Py_ssize_t node) noexcept nogil
    cdef Py_ssize_t select_best_split(self, Py_ssize_t node, const SplitRecord* splits, Py_ssize_t n_splits,
                                      double* scratch, const int32_t* features=*) noexcept nogil
    cdef int add_children(self, Py_ssize_t node, Py_ssize_t feature, const SplitRecord* split) except -1 nogil
    cdef Py_ssize_t partition_rows(self, Py_ssize_t node, const uint8_t* goes_right, uint64_t* row_entries,
                                   uint64_t* scratch) noexcept nogil
    cdef int32_t* reserve_categories(self, Py_ssize_t node, Py_ssize_t n_categories) except NULL nogil

    cdef inline double* get_class_counts(self, Py_ssize_t node) noexcept nogil:
        return self.class_counts + node * self.params.n_classes


cdef inline double get_feature_priority(uint64_t seed, Py_ssize_t feature) noexcept nogil:
    """Return the sort key of `feature` in the random feature order of the node with this `seed`."""
    # The salts 0 and 1 give the children's seeds. The shift leaves 53 bits, which a double holds exactly.
    return hash_combine(seed, 2 + feature) >> 11
