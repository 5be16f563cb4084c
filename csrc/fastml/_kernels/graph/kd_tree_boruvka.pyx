"""The search for each point's nearest point in another component, on a k-d tree.

The points of one leaf occupy the SIMD lanes of a `QueryGroup`, and traverse the tree together, upward from that leaf.
"""
cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset

from fastml._kernels.core.arithmetic cimport round_up
from fastml._kernels.core.simd cimport EXACT_LANES, MAX_GROUP_QUERIES, NORM_L2, QueryGroup, simd
from fastml._kernels.graph.forest cimport BoruvkaForest
from fastml._kernels.search.spatial_tree cimport SpatialTree

import numpy as np

# The number of coordinates that a `QueryGroup` holds per query.
MAX_KD_TREE_DIMS = EXACT_LANES

cdef enum:
    # A vector mask has one bit for each SIMD vector of a group's queries.
    ALL_VECTORS_MASK = 0xFFFF
    # The float64 lanes in a vector of the widest instruction set.
    MAX_VECTOR_LANES = 8
    # The stack holds at most one node per tree level, plus one.
    MAX_STACK_DEPTH = 64


cdef inline double next_float_up(double value) noexcept nogil:
    """Return the next float64 above the finite, non-negative `value`."""
    cdef int64_t bits
    memcpy(&bits, &value, sizeof(double))
    bits += 1
    memcpy(&value, &bits, sizeof(double))
    return value


@cython.final
cdef class KDTreeBoruvka:
    """Finds the nearest external points of `forest`, whose points are those of `tree` in leaf order.

    The low bits of each key in `forest` must be the index of its point. All distances are reduced distances (squared,
    for the Euclidean norm), and must not overflow. The root is node 1, and the children of node i are 2i and 2i + 1.
    """
    cdef BoruvkaForest forest
    cdef SpatialTree tree
    cdef Py_ssize_t first_leaf_node
    # Per node: the component that contains all of its points, or -1 if there is none.
    cdef int32_t[::1] node_components

    def __init__(self, BoruvkaForest forest, SpatialTree tree):
        self.forest = forest
        self.tree = tree
        self.first_leaf_node = <Py_ssize_t>1 << tree.depth
        self.node_components = np.full(2 * self.first_leaf_node, -1, np.int32)

    def update_leaf_components(self, Py_ssize_t leaf_start, Py_ssize_t leaf_stop):
        """Update `node_components` for the leaves in `range(leaf_start, leaf_stop)`."""
        cdef const int32_t* components = &self.forest.components[0]
        cdef Py_ssize_t leaf, point, start, stop
        cdef int32_t differing_bits
        with nogil:
            for leaf in range(leaf_start, leaf_stop):
                start = self.tree.leaf_offsets[leaf]
                stop = self.tree.leaf_offsets[leaf + 1]
                differing_bits = 0
                for point in range(start, stop):
                    differing_bits |= components[point] ^ components[start]
                if not differing_bits and start < stop:
                    self.node_components[self.first_leaf_node + leaf] = components[start]

    def update_internal_components(self):
        """Propagate `node_components` from the leaves to the root."""
        cdef Py_ssize_t node
        cdef int32_t left_component, right_component
        for node in range(self.first_leaf_node - 1, 0, -1):
            left_component = self.node_components[2 * node]
            right_component = self.node_components[2 * node + 1]
            self.node_components[node] = left_component if left_component == right_component else -1

    cdef inline void scan_leaf(self, QueryGroup* group, Py_ssize_t node, uint32_t vector_mask) noexcept nogil:
        """Compare the queries of `group` that `vector_mask` selects with every point of the leaf `node`."""
        cdef Py_ssize_t leaf = node - self.first_leaf_node
        cdef Py_ssize_t start = self.tree.leaf_offsets[leaf]
        cdef Py_ssize_t n_points = self.tree.leaf_offsets[leaf + 1] - start
        simd.update_nearest_external(
            self.tree.norm, group, vector_mask, &self.tree.columns[0, 0] + start, self.tree.columns.shape[1],
            &self.forest.components[0] + start, &self.forest.keys[0] + start, n_points,
        )

    cdef void search_subtree(self, QueryGroup* group, Py_ssize_t root) noexcept nogil:
        """Search the subtree at `root` depth first, skipping the boxes that cannot improve a query of `group`."""
        cdef Py_ssize_t node_stack[MAX_STACK_DEPTH]
        cdef uint32_t mask_stack[MAX_STACK_DEPTH]
        cdef Py_ssize_t stack_size = 1
        cdef Py_ssize_t node, near_child
        cdef uint32_t vector_mask
        cdef double first_query_value
        node_stack[0] = root
        mask_stack[0] = ALL_VECTORS_MASK
        while stack_size:
            stack_size -= 1
            node = node_stack[stack_size]
            vector_mask = simd.test_box_bounds(
                self.tree.norm, group, self.tree.get_lower_address(node, 0), self.node_components[node],
                mask_stack[stack_size]
            )
            if not vector_mask:
                continue
            if node >= self.first_leaf_node:
                self.scan_leaf(group, node, vector_mask)
            else:
                # The child on the side of the first query is pushed last, and so searched first.
                first_query_value = group.columns[self.tree.split_columns[node]][0]
                near_child = 2 * node + (first_query_value >= self.tree.split_values[node])
                node_stack[stack_size] = near_child ^ 1
                node_stack[stack_size + 1] = near_child
                mask_stack[stack_size] = vector_mask
                mask_stack[stack_size + 1] = vector_mask
                stack_size += 2

    cdef void search_from_leaf(self, QueryGroup* group, Py_ssize_t leaf_node) noexcept nogil:
        """Search `leaf_node`, which holds the queries of `group`, and then each sibling on its path to the root."""
        cdef int32_t leaf_component = self.node_components[leaf_node]
        cdef Py_ssize_t node = leaf_node
        cdef Py_ssize_t sibling, lane, column
        cdef double separation
        cdef double max_distance = INFINITY
        cdef bint is_max_distance_stale = True
        if leaf_component < 0:
            self.scan_leaf(group, leaf_node, ALL_VECTORS_MASK)
        while node > 1:
            sibling = node ^ 1
            if leaf_component < 0 or self.node_components[sibling] != leaf_component:
                if is_max_distance_stale:
                    max_distance = 0
                    for lane in range(group.n_queries):
                        max_distance = max(max_distance, group.sums[lane])
                    is_max_distance_stale = False
                # The separation from the leaf along the parent's split column alone excludes most siblings.
                column = self.tree.split_columns[node >> 1]
                separation = max(
                    self.tree.get_lower_address(sibling, column)[0] - self.tree.get_upper_address(leaf_node, column)[0],
                    self.tree.get_lower_address(leaf_node, column)[0] - self.tree.get_upper_address(sibling, column)[0],
                    0.,
                )
                if (separation * separation if self.tree.norm == NORM_L2 else separation) <= max_distance:
                    self.search_subtree(group, sibling)
                    is_max_distance_stale = True
            node >>= 1

    cdef inline void load_group(self, QueryGroup* group, const Py_ssize_t* points, Py_ssize_t n_queries) noexcept nogil:
        """Fill `group` with `n_queries` `points`. Each starts with its component's upper bound, and no result."""
        cdef Py_ssize_t lane, column, point
        cdef int32_t component
        group.n_queries = n_queries
        # A negative bound disables the unused lanes of the last vector.
        for lane in range(n_queries, min(round_up(n_queries, MAX_VECTOR_LANES), MAX_GROUP_QUERIES)):
            group.sums[lane] = -1
        for lane in range(n_queries):
            point = points[lane]
            component = self.forest.components[point]
            group.components[lane] = component
            group.keys[lane] = INT64_MAX
            group.sums[lane] = self.forest.upper_bounds[component]
            for column in range(group.n_dims):
                group.columns[column][lane] = self.tree.columns[column, point]

    cdef inline void store_results(self, const QueryGroup* group, const Py_ssize_t* points,
                                   int64_t index_mask) noexcept nogil:
        """Copy the results of `group` to its `points` in the forest. `index_mask` extracts the index from a key."""
        cdef int32_t* nearest_external = &self.forest.nearest_external[0]
        cdef const int32_t* components = &self.forest.components[0]
        cdef double* candidate_distances = &self.forest.candidate_distances[0]
        cdef double* upper_bounds = &self.forest.upper_bounds[0]
        cdef Py_ssize_t lane, point
        cdef double distance
        for lane in range(group.n_queries):
            point = points[lane]
            distance = group.sums[lane]
            if group.keys[lane] == INT64_MAX:
                # No external point lies within the bound, so the next float64 is a lower bound.
                candidate_distances[point] = next_float_up(distance)
            else:
                nearest_external[point] = group.keys[lane] & index_mask
                candidate_distances[point] = distance
                upper_bounds[components[point]] = min(upper_bounds[components[point]], distance)

    def find_nearest_external(self, Py_ssize_t leaf_start, Py_ssize_t leaf_stop):
        """Search for the unresolved points of the leaves in `range(leaf_start, leaf_stop)`.

        A point is skipped if its lower bound shows that it cannot have its component's shortest edge.
        """
        cdef const int32_t* nearest_external = &self.forest.nearest_external[0]
        cdef const int32_t* components = &self.forest.components[0]
        cdef const double* candidate_distances = &self.forest.candidate_distances[0]
        cdef const double* upper_bounds = &self.forest.upper_bounds[0]
        cdef int64_t index_mask = (1 << int(len(self.forest.keys)).bit_length()) - 1
        cdef Py_ssize_t query_points[MAX_GROUP_QUERIES + 1]
        cdef Py_ssize_t leaf, point, stop, n_queries
        cdef bint is_within_bound
        cdef QueryGroup group
        memset(&group, 0, sizeof(group))
        group.n_dims = self.tree.n_dims
        with nogil:
            for leaf in range(leaf_start, leaf_stop):
                point = self.tree.leaf_offsets[leaf]
                stop = self.tree.leaf_offsets[leaf + 1]
                while point < stop:
                    n_queries = 0
                    while point < stop and n_queries < MAX_GROUP_QUERIES:
                        # Branchless append: the entry is kept only if the point needs a search.
                        query_points[n_queries] = point
                        is_within_bound = candidate_distances[point] <= upper_bounds[components[point]]
                        n_queries += (nearest_external[point] < 0) & is_within_bound
                        point += 1
                    if n_queries:
                        self.load_group(&group, query_points, n_queries)
                        self.search_from_leaf(&group, self.first_leaf_node + leaf)
                        self.store_results(&group, query_points, index_mask)
