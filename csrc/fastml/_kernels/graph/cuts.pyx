"""Scoring of a spanning tree's edges, and repeated removal of the edge with the highest score."""
cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport pow, sqrt
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memmove

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport prefetch

import heapq

import numpy as np

cdef enum:
    # Vertices are visited in random memory order, so their records are prefetched this many iterations ahead.
    PREFETCH_DISTANCE = 16

# Keeps the reciprocal of the maximum edge length finite.
cdef double MIN_LENGTH_DIVISOR = 1e-300
# The pruning threshold is lowered by these, so that neither rounding nor underflow skips an edge that ties the best.
cdef double PRUNING_RELATIVE_TOLERANCE = 1e-9
cdef double PRUNING_ABSOLUTE_TOLERANCE = 1e-300


# A vertex, the edge to its parent, and its subtree. A component is a contiguous range of these, in preorder.
cdef struct SubtreeRecord:
    double edge_length
    double weight
    int32_t n_vertices
    int32_t edge


# Until the vertex becomes a leaf, `parent` and `edge` hold the XOR of its remaining neighbors and of their edges.
cdef struct VertexRecord:
    int32_t degree
    int32_t parent
    int32_t edge
    int32_t subtree_size


@cython.final
cdef class RootedTree:
    """The tree with the given `edges`, rooted at vertex 0.

    Parents are found by repeated removal of leaves. Each vertex stores the XOR of its remaining neighbors, which for
    a leaf is its parent, so no adjacency lists are needed.
    """
    cdef Buffer buffer
    cdef VertexRecord* vertices
    # Every vertex precedes its parent. The root is last.
    cdef int32_t[::1] bottom_up_order
    cdef Py_ssize_t n_vertices

    def __init__(self, const int64_t[:, ::1] edges):
        cdef Py_ssize_t n_queued
        self.n_vertices = edges.shape[0] + 1
        self.buffer = Buffer(self.n_vertices * sizeof(VertexRecord))
        self.vertices = <VertexRecord*>self.buffer.data
        self.bottom_up_order = np.zeros(self.n_vertices, np.int32)
        with nogil:
            self.accumulate_edges(edges)
            n_queued = self.remove_leaves()
        if n_queued != edges.shape[0]:
            raise ValueError(f"edges must form a tree on {self.n_vertices} vertices; got a graph with a cycle.")
        self.bottom_up_order[n_queued] = 0

    cdef void accumulate_edges(self, const int64_t[:, ::1] edges) noexcept nogil:
        """Initialize each vertex with its degree, and the XOR of its neighbors and of its indices in `edges`."""
        cdef Py_ssize_t vertex, edge, endpoint
        cdef Py_ssize_t n_edges = edges.shape[0]
        cdef VertexRecord* record
        for vertex in range(self.n_vertices):
            self.vertices[vertex] = VertexRecord(degree=0, parent=0, edge=0, subtree_size=1)
        for edge in range(n_edges):
            for endpoint in range(2):
                prefetch(self.vertices + edges[min(edge + PREFETCH_DISTANCE, n_edges - 1), endpoint])
                record = self.vertices + edges[edge, endpoint]
                record.degree += 1
                record.parent ^= edges[edge, 1 - endpoint]
                record.edge ^= edge

    cdef Py_ssize_t remove_leaves(self) noexcept nogil:
        """Remove leaves other than the root until none is left, and return their number.

        `bottom_up_order` serves as the queue.
        """
        cdef Py_ssize_t vertex, upcoming_vertex
        cdef Py_ssize_t n_queued = 0
        cdef Py_ssize_t n_removed = 0
        cdef VertexRecord* leaf
        cdef VertexRecord* parent
        for vertex in range(1, self.n_vertices):
            if self.vertices[vertex].degree == 1:
                self.bottom_up_order[n_queued] = vertex
                n_queued += 1
        while n_removed < n_queued:
            upcoming_vertex = self.bottom_up_order[min(n_removed + PREFETCH_DISTANCE, n_queued - 1)]
            prefetch(self.vertices + self.vertices[upcoming_vertex].parent)
            vertex = self.bottom_up_order[n_removed]
            n_removed += 1
            leaf = self.vertices + vertex
            parent = self.vertices + leaf.parent
            parent.degree -= 1
            parent.parent ^= vertex
            parent.edge ^= leaf.edge
            parent.subtree_size += leaf.subtree_size
            # Branchless append: the entry is kept only if the parent has become a leaf.
            self.bottom_up_order[n_queued] = leaf.parent
            n_queued += (parent.degree == 1) & (leaf.parent != 0)
        return n_queued

    def label_components(self, const int64_t[::1] cut_edges):
        """Return each vertex's component after `cut_edges` are removed. Labels are in order of first occurrence."""
        cdef unsigned char[::1] is_cut = np.zeros(self.n_vertices, np.uint8)
        cdef int32_t[::1] labels = np.zeros(self.n_vertices, np.int32)
        cdef int32_t[::1] final_labels = np.full(cut_edges.shape[0] + 1, -1, np.int32)
        cdef const VertexRecord* record
        cdef Py_ssize_t i, vertex
        cdef Py_ssize_t n_labels = 1
        with nogil:
            for i in range(cut_edges.shape[0]):
                is_cut[cut_edges[i]] = True
            for i in range(self.n_vertices - 2, -1, -1):
                vertex = self.bottom_up_order[i]
                record = self.vertices + vertex
                labels[vertex] = n_labels if is_cut[record.edge] else labels[record.parent]
                n_labels += is_cut[record.edge]
            n_labels = 0
            for vertex in range(self.n_vertices):
                if final_labels[labels[vertex]] < 0:
                    final_labels[labels[vertex]] = n_labels
                    n_labels += 1
                labels[vertex] = final_labels[labels[vertex]]
        return np.asarray(labels)


@cython.final
cdef class EdgeCutter:
    """Removes the edges of `tree` one at a time, each time the one with the highest score.

    An edge that splits a component of weight C into m and n, in a tree of weight N, has the score
    length * balance ** balance_power * (C / N) ** size_power, where balance = sqrt(2 m n) / C.
    Of equal scores, the edge with the lower entry in `tie_keys` is cut first. An edge is never cut if its length is 0,
    or if m or n is less than `min_weight`.

    Every sum of the vertex `weights` must be exact in float64. None means a weight of 1 each.
    """
    cdef Buffer buffer
    cdef SubtreeRecord* subtrees
    cdef SubtreeRecord* scratch
    cdef const uint64_t[::1] tie_keys
    cdef double balance_power, size_power, min_weight, total_weight
    cdef Py_ssize_t n_vertices
    # Maps lengths to [0, 1], so that their squares cannot overflow.
    cdef double length_scale
    # The best edge of each component, as (-score, tie key, the component's start, the edge's offset from that start).
    cdef list component_heap

    def __init__(self, RootedTree tree, const double[::1] lengths, tie_keys, const double[::1] weights, balance_power,
                 size_power, min_weight):
        self.n_vertices = tree.n_vertices
        self.buffer = Buffer(2 * tree.n_vertices * sizeof(SubtreeRecord))
        self.subtrees = <SubtreeRecord*>self.buffer.data
        self.scratch = self.subtrees + tree.n_vertices
        self.tie_keys = tie_keys
        self.balance_power = balance_power
        self.size_power = size_power
        self.length_scale = 1 / max(np.max(lengths, initial=0), MIN_LENGTH_DIVISOR)
        self.build_subtree_records(tree, lengths, weights)
        self.set_min_weight(min_weight)

    def set_min_weight(self, double min_weight):
        """Set `min_weight` for the later cuts, and rescore every component."""
        cdef Py_ssize_t start = 0
        self.min_weight = min_weight
        self.component_heap = []
        while start < self.n_vertices:
            PyErr_CheckSignals()
            self.push_best_edge(start)
            start += self.subtrees[start].n_vertices

    def can_cut(self):
        """Return whether any component has an edge that may be cut."""
        return bool(self.component_heap)

    cdef int build_subtree_records(self, RootedTree tree, const double[::1] lengths,
                                   const double[::1] weights) except -1:
        """Fill `subtrees` with the vertices of `tree` in preorder, and set `total_weight`."""
        cdef bint is_weighted = weights is not None
        cdef double[::1] subtree_weights = np.array(weights) if is_weighted else None
        # The position in `subtrees` of each vertex's next child.
        cdef int32_t[::1] next_positions = np.empty(tree.n_vertices, np.int32)
        cdef const VertexRecord* record
        cdef Py_ssize_t i, vertex, position
        with nogil:
            if is_weighted:
                for i in range(tree.n_vertices - 1):
                    vertex = tree.bottom_up_order[i]
                    subtree_weights[tree.vertices[vertex].parent] += subtree_weights[vertex]
            self.total_weight = subtree_weights[0] if is_weighted else tree.n_vertices
            self.subtrees[0] = SubtreeRecord(
                edge_length=0, weight=self.total_weight, n_vertices=tree.n_vertices, edge=0
            )
            next_positions[0] = 1
            for i in range(tree.n_vertices - 2, -1, -1):
                # Two prefetch stages: first a vertex's record, later the entries that the record refers to.
                prefetch(tree.vertices + tree.bottom_up_order[max(i - 2 * PREFETCH_DISTANCE, 0)])
                record = tree.vertices + tree.bottom_up_order[max(i - PREFETCH_DISTANCE, 0)]
                prefetch(&next_positions[record.parent])
                prefetch(&lengths[record.edge])

                vertex = tree.bottom_up_order[i]
                record = tree.vertices + vertex
                position = next_positions[record.parent]
                next_positions[record.parent] = position + record.subtree_size
                next_positions[vertex] = position + 1
                self.subtrees[position] = SubtreeRecord(
                    edge_length=lengths[record.edge],
                    weight=subtree_weights[vertex] if is_weighted else record.subtree_size,
                    n_vertices=record.subtree_size,
                    edge=record.edge,
                )
        return 0

    cdef int push_best_edge(self, Py_ssize_t start) except -1:
        """Score the edges of the component that begins at `subtrees[start]`, and push the best onto the heap.

        A bound avoids most calls to `pow`. The balance is at most sqrt(1/2). With r = balance / sqrt(1/2), the factor
        r ** balance_power is at most r if balance_power >= 1, and at most 1 otherwise.
        """
        cdef const SubtreeRecord* component = self.subtrees + start
        cdef double component_weight = component[0].weight
        cdef double inverse_weight = 1 / component_weight if component_weight else 0
        cdef double max_balance_factor = pow(sqrt(0.5), self.balance_power)
        cdef bint bound_uses_balance = self.balance_power >= 1
        cdef double subtree_weight, other_weight, scaled_length, squared_relative_balance, squared_bound, balance, score
        cdef double best_score = -1
        cdef double squared_threshold = 0
        cdef Py_ssize_t i
        # The root has no edge, so 0 means that no edge can be cut.
        cdef Py_ssize_t best_offset = 0
        with nogil:
            for i in range(1, component[0].n_vertices):
                subtree_weight = component[i].weight
                other_weight = component_weight - subtree_weight
                scaled_length = component[i].edge_length * self.length_scale
                squared_relative_balance = (subtree_weight * inverse_weight) * (4 * other_weight * inverse_weight)
                squared_bound = scaled_length * scaled_length * (squared_relative_balance if bound_uses_balance else 1)
                if squared_bound < squared_threshold or component[i].edge_length == 0:
                    continue
                if min(subtree_weight, other_weight) < self.min_weight:
                    continue
                balance = sqrt(2 * subtree_weight * other_weight) / component_weight if component_weight else 0
                score = component[i].edge_length * pow(balance, self.balance_power)
                if score > best_score or (
                    score == best_score
                    and self.tie_keys[component[i].edge] < self.tie_keys[component[best_offset].edge]
                ):
                    best_offset = i
                    best_score = score
                    squared_threshold = (score * self.length_scale / max_balance_factor) ** 2
                    squared_threshold *= 1 - PRUNING_RELATIVE_TOLERANCE
                    squared_threshold -= PRUNING_ABSOLUTE_TOLERANCE
        if best_offset:
            score = best_score * pow(component_weight / self.total_weight, self.size_power)
            tie_key = self.tie_keys[component[best_offset].edge]
            heapq.heappush(self.component_heap, (-score, tie_key, start, best_offset))
        return 0

    def cut_best_edge(self):
        """Remove the edge with the highest score of all components, and return (edge index, score)."""
        cdef Py_ssize_t i, start, cut_offset, n_remaining
        negated_score, _, start, cut_offset = heapq.heappop(self.component_heap)
        cdef SubtreeRecord* component = self.subtrees + start
        cdef SubtreeRecord detached = component[cut_offset]
        cdef size_t detached_bytes = detached.n_vertices * sizeof(SubtreeRecord)
        with nogil:
            # The ancestors of the detached subtree are the records whose ranges contain it.
            for i in range(cut_offset):
                if i + component[i].n_vertices > cut_offset:
                    component[i].n_vertices -= detached.n_vertices
                    component[i].weight -= detached.weight
            # Move the subtree behind the remaining vertices, so that both components are contiguous.
            n_remaining = component[0].n_vertices
            memcpy(self.scratch, component + cut_offset, detached_bytes)
            memmove(
                component + cut_offset,
                component + cut_offset + detached.n_vertices,
                (n_remaining - cut_offset) * sizeof(SubtreeRecord),
            )
            memcpy(component + n_remaining, self.scratch, detached_bytes)
        self.push_best_edge(start)
        self.push_best_edge(start + n_remaining)
        return detached.edge, -negated_score
