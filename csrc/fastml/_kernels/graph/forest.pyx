"""The state of Boruvka's algorithm. In each round, every component adds its shortest edge to another component."""
cimport cython
from libc.math cimport INFINITY

import numpy as np


cdef inline int32_t find_root(int32_t* parents, int32_t node) noexcept nogil:
    """Return the root of `node` in the union-find forest `parents`, with path halving."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@cython.final
cdef class BoruvkaForest:
    """A spanning forest with one point for each of the distinct `keys`. Initially, each point is a component.

    Edges are ordered by (length, smaller endpoint key, larger endpoint key), so the minimum spanning tree is unique.
    A round updates `nearest_external` and `candidate_distances`, and then calls `merge_components`,
    `relabel_components` and `invalidate_internal_edges`, in that order. forest.pxd describes the attributes.
    """

    def __init__(self, keys):
        n_points = len(keys)
        self.keys = keys
        self.n_components = n_points
        self.edges = np.empty((n_points - 1, 2), np.int64)
        self.components = np.arange(n_points, dtype=np.int32)
        self.nearest_external = np.full(n_points, -1, np.int32)
        self.candidate_distances = np.zeros(n_points)
        self.upper_bounds = np.full(n_points, np.inf)

    cdef bint edge_precedes(self, Py_ssize_t point_a, Py_ssize_t point_b) noexcept nogil:
        """Return whether the edge from `point_a` to its nearest external point precedes that of `point_b`."""
        if self.candidate_distances[point_a] != self.candidate_distances[point_b]:
            return self.candidate_distances[point_a] < self.candidate_distances[point_b]
        cdef int64_t source_key_a = self.keys[point_a]
        cdef int64_t target_key_a = self.keys[self.nearest_external[point_a]]
        cdef int64_t source_key_b = self.keys[point_b]
        cdef int64_t target_key_b = self.keys[self.nearest_external[point_b]]
        cdef int64_t min_key_a = min(source_key_a, target_key_a)
        cdef int64_t min_key_b = min(source_key_b, target_key_b)
        if min_key_a != min_key_b:
            return min_key_a < min_key_b
        return max(source_key_a, target_key_a) < max(source_key_b, target_key_b)

    def merge_components(self):
        """Add each component's shortest candidate edge, unless an unresolved point may have one that precedes it.

        This updates `n_components` and `new_labels`, and resets `upper_bounds`.
        """
        # Per component: the point with the first candidate edge, and the least lower bound of points that have none.
        cdef int32_t[::1] best_points = np.full(self.n_components, -1, np.int32)
        cdef double[::1] unresolved_lower_bounds = np.full(self.n_components, np.inf)
        cdef int32_t[::1] parents = np.arange(self.n_components, dtype=np.int32)
        # Shares the memory of `best_points`, which is no longer needed when the labels are assigned.
        cdef int32_t[::1] new_labels = best_points
        cdef Py_ssize_t n_points = self.keys.shape[0]
        cdef Py_ssize_t n_edges = n_points - self.n_components
        cdef Py_ssize_t n_labels = 0
        cdef Py_ssize_t point, component
        cdef int32_t source_root, target_root
        cdef double distance
        with nogil:
            for point in range(n_points):
                component = self.components[point]
                distance = self.candidate_distances[point]
                if distance <= self.upper_bounds[component]:
                    if self.nearest_external[point] < 0:
                        unresolved_lower_bounds[component] = min(unresolved_lower_bounds[component], distance)
                    elif best_points[component] < 0 or self.edge_precedes(point, best_points[component]):
                        best_points[component] = point

            for component in range(self.n_components):
                point = best_points[component]
                if point >= 0 and self.candidate_distances[point] < unresolved_lower_bounds[component]:
                    source_root = find_root(&parents[0], component)
                    target_root = find_root(&parents[0], self.components[self.nearest_external[point]])
                    if source_root != target_root:
                        parents[max(source_root, target_root)] = min(source_root, target_root)
                        self.edges[n_edges, 0] = point
                        self.edges[n_edges, 1] = self.nearest_external[point]
                        n_edges += 1

            # A parent has a lower index than its children, so its new label is assigned before theirs.
            for component in range(self.n_components):
                self.upper_bounds[component] = INFINITY
                new_labels[component] = n_labels if parents[component] == component else new_labels[parents[component]]
                n_labels += parents[component] == component
        self.new_labels = new_labels
        self.n_components = n_labels

    def relabel_components(self, Py_ssize_t start, Py_ssize_t stop):
        """Apply the labels of the last `merge_components` to the points in `range(start, stop)`."""
        cdef Py_ssize_t point
        with nogil:
            for point in range(start, stop):
                self.components[point] = self.new_labels[self.components[point]]

    def invalidate_internal_edges(self, Py_ssize_t start, Py_ssize_t stop):
        """Discard the candidate edges of the points in `range(start, stop)` that now lie within one component.

        The remaining candidate edges lower the upper bounds of their components.
        """
        cdef Py_ssize_t point
        cdef int32_t component
        with nogil:
            for point in range(start, stop):
                if self.nearest_external[point] < 0:
                    continue
                component = self.components[point]
                if self.components[self.nearest_external[point]] == component:
                    self.nearest_external[point] = -1
                else:
                    self.upper_bounds[component] = min(self.upper_bounds[component], self.candidate_distances[point])

    def scan_neighbor_lists(self, const int64_t[:, ::1] neighbors, const double[:, ::1] distances, bint has_all_edges,
                            Py_ssize_t start, Py_ssize_t stop):
        """Find the nearest external point of each unresolved point in `range(start, stop)` among its `neighbors`.

        With `has_all_edges`, each row of `neighbors` lists all of a point's edges in the graph. Otherwise it lists
        the point's nearest neighbors by increasing distance, so the last distance is a lower bound for all others.
        Neighbors with equal `distances` must be in order of key.
        """
        cdef Py_ssize_t n_neighbors = neighbors.shape[1]
        cdef Py_ssize_t point, column, best_column
        cdef int32_t component
        cdef bint is_external
        cdef double distance, min_distance
        with nogil:
            for point in range(start, stop):
                if self.nearest_external[point] >= 0 or self.candidate_distances[point] == INFINITY:
                    continue
                component = self.components[point]
                best_column = 0
                min_distance = INFINITY
                for column in range(n_neighbors):
                    is_external = self.components[neighbors[point, column]] != component
                    distance = distances[point, column] if is_external else INFINITY
                    best_column = column if distance < min_distance else best_column
                    min_distance = min(min_distance, distance)
                if min_distance < INFINITY:
                    self.nearest_external[point] = neighbors[point, best_column]
                    self.candidate_distances[point] = min_distance
                    self.upper_bounds[component] = min(self.upper_bounds[component], min_distance)
                elif has_all_edges:
                    self.candidate_distances[point] = INFINITY
                else:
                    distance = distances[point, n_neighbors - 1]
                    self.candidate_distances[point] = max(self.candidate_distances[point], distance)
