"""Traversals of a whole tree. A parent's index is lower than its children's, and a leaf's children are -1."""
from libc.stdint cimport int64_t, uint8_t

import numpy as np


def traverse_preorder(const int64_t[::1] children_left, const int64_t[::1] children_right,
                      const uint8_t[::1] split_mask):
    """Return the nodes in preorder and their depths, descending only below the nodes in `split_mask`."""
    cdef Py_ssize_t n_nodes = children_left.shape[0]
    cdef int64_t[::1] order = np.empty(n_nodes, np.int64)
    cdef int64_t[::1] stack = np.zeros(n_nodes + 1, np.int64)
    cdef int64_t[::1] depths = np.zeros(n_nodes, np.int64)
    cdef Py_ssize_t node
    cdef Py_ssize_t n_visited = 0
    cdef Py_ssize_t top = 0
    while top >= 0:
        node = stack[top]
        top -= 1
        order[n_visited] = node
        n_visited += 1
        if split_mask[node]:
            stack[top + 1] = children_right[node]
            stack[top + 2] = children_left[node]
            top += 2
            depths[children_left[node]] = depths[node] + 1
            depths[children_right[node]] = depths[node] + 1
    visited_nodes = np.asarray(order)[:n_visited]
    return visited_nodes, np.asarray(depths)[visited_nodes]


def select_min_cost_subtree(const int64_t[::1] children_left, const int64_t[::1] children_right,
                            const double[::1] leaf_costs, const double[:] split_costs):
    """Prune bottom up, and return the mask of the nodes that are cheaper as splits than as leaves.

    A split costs `split_costs[node]` plus its children's minimum costs, and a leaf costs `leaf_costs[node]`.
    """
    cdef double[::1] min_costs = np.array(leaf_costs)
    cdef uint8_t[::1] split_mask = np.zeros(children_left.shape[0], np.uint8)
    cdef Py_ssize_t node
    cdef double subtree_cost
    for node in range(children_left.shape[0] - 1, -1, -1):
        if children_left[node] >= 0:
            subtree_cost = split_costs[node] + min_costs[children_left[node]] + min_costs[children_right[node]]
            split_mask[node] = subtree_cost < min_costs[node]
            min_costs[node] = min(subtree_cost, min_costs[node])
    return np.asarray(split_mask).view(bool)


def accumulate_to_root(const int64_t[::1] children_left, const int64_t[::1] children_right, double[:, ::1] values):
    """Set each internal node's row of `values` to the sum of its children's rows, bottom up."""
    cdef Py_ssize_t node, j
    for node in range(children_left.shape[0] - 1, -1, -1):
        if children_left[node] >= 0:
            for j in range(values.shape[1]):
                values[node, j] = values[children_left[node], j] + values[children_right[node], j]


def fill_decision_paths(const int64_t[::1] parents, const int64_t[::1] leaves, const int64_t[::1] indptr,
                        int64_t[::1] nodes):
    """Write the path from the root to `leaves[i]` to `nodes[indptr[i]:indptr[i + 1]]`, for each i."""
    cdef Py_ssize_t i, position, node
    with nogil:
        for i in range(leaves.shape[0]):
            node = leaves[i]
            for position in range(indptr[i + 1] - 1, indptr[i] - 1, -1):
                nodes[position] = node
                node = parents[node]
