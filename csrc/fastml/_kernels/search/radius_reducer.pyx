"""The reducer that keeps every row within a radius."""
from libc.stdint cimport int64_t
from libc.stdlib cimport free, realloc

from fastml._kernels.core.points cimport Points
from fastml._kernels.core.sorting cimport KeyIndexPair, sort_by_row, sort_entries
from fastml._kernels.search.reducer cimport QueryState, Reducer

cdef enum:
    REFINE_BATCH_SIZE = 64  # Candidates are refined in batches, so that their rows can be prefetched.
    SORT_WORK_PER_NEIGHBOR = 16  # The approximate cost of sorting, in the units of `Reducer.record_work`.


cdef inline int ensure_capacity(QueryState* state, Py_ssize_t n_additional) except -1 nogil:
    """Grow `state.entries` geometrically if it has no capacity for `n_additional` more entries."""
    cdef Py_ssize_t capacity
    cdef void* entries
    if state.n_entries + n_additional > state.capacity:
        capacity = 3 * (state.n_entries + n_additional) // 2
        entries = realloc(state.entries, capacity * sizeof(KeyIndexPair))
        if entries == NULL:
            raise_result_too_large(capacity)
        state.entries = <KeyIndexPair*>entries
        state.capacity = capacity
    return 0


cdef int raise_result_too_large(Py_ssize_t capacity) except -1 with gil:
    raise MemoryError(
        f"The rows within the radius must fit in memory; could not allocate {capacity * sizeof(KeyIndexPair)} bytes."
    )


cdef class RadiusReducer(Reducer):
    """Writes each query's number of neighbors within `radii` to `counts`, and holds the results for `copy_to`.

    A result is sorted by (distance, row) if `sort_results` is true, and otherwise by row. If neither `sort_results`
    nor `return_distance` is true, points whose upper bound is within the radius are accepted without refinement.
    """
    cdef const double[:] radii
    cdef int64_t[::1] counts
    cdef bint sort_results, accepts_by_bound
    # A growable array. For each query: a header entry, whose `row` is the query index, then its neighbors.
    cdef QueryState results

    def __init__(
        self, Points queries, Points points, self_offset, check_cancelled, radii, counts, sort_results, return_distance
    ):
        Reducer.__init__(self, queries, points, self_offset, check_cancelled)
        self.radii = radii
        self.counts = counts
        self.sort_results = sort_results
        self.accepts_by_bound = not (sort_results or return_distance)

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.n_states):
            free(self.states[i].entries)
        free(self.results.entries)

    cdef int begin_query(self, QueryState* state, Py_ssize_t query) except -1 nogil:
        state.threshold = self.distance_to_threshold(self.radii[query])
        return Reducer.begin_query(self, state, query)

    cdef int add_candidate(self, QueryState* state, int64_t point, double lower, double upper) except -1 nogil:
        cdef double padded_upper
        ensure_capacity(state, 1)
        state.entries[state.n_entries] = KeyIndexPair(lower, point)
        state.n_entries += 1
        if not self.needs_refinement:
            state.n_refined = state.n_entries
            return 0
        if self.accepts_by_bound:
            # The threshold exceeds the norms at the radius by at most the metric's distortion and tolerance.
            padded_upper = upper * self.points.metric.norm_distortion ** 2 + 2 * self.points.metric.absolute_tolerance
            if padded_upper < state.threshold:
                state.entries[state.n_entries - 1] = state.entries[state.n_refined]
                state.entries[state.n_refined] = KeyIndexPair(0, point)
                state.n_refined += 1
        if state.n_entries - state.n_refined == REFINE_BATCH_SIZE:
            self.refine_pending(state)
        return 0

    cdef int refine_pending(self, QueryState* state) except -1 nogil:
        """Refine the unrefined candidates of `state`, and remove those outside the radius."""
        cdef double radius = self.radii[state.query]
        cdef Py_ssize_t start = state.n_refined
        cdef Py_ssize_t n_kept = start
        cdef KeyIndexPair entry
        cdef Py_ssize_t i
        self.refine_entries(state, state.n_entries)
        for i in range(start, state.n_entries):
            entry = state.entries[i]
            state.entries[n_kept] = entry
            n_kept += entry.key <= radius
        self.n_false_positives += state.n_entries - n_kept
        state.n_refined = n_kept
        state.n_entries = n_kept
        return 0

    cdef int end_query(self, QueryState* state) except -1 nogil:
        cdef bint has_duplicates = self.queries is not None and self.points.duplicate_indices != NULL
        cdef Py_ssize_t n_found = 0
        cdef Py_ssize_t i, point, max_rows
        cdef KeyIndexPair* neighbors
        self.refine_pending(state)
        max_rows = state.n_entries
        if has_duplicates:
            for i in range(state.n_entries):
                point = state.entries[i].index
                max_rows += self.points.duplicate_offsets[point + 1] - self.points.duplicate_offsets[point] - 1
        # The header, the neighbors, and as many entries of scratch for the sort.
        ensure_capacity(&self.results, 1 + 2 * max_rows)
        neighbors = self.results.entries + self.results.n_entries + 1
        if self.self_offset < 0 and not has_duplicates:
            n_found = state.n_entries
            for i in range(n_found):
                neighbors[i] = state.entries[i]
        else:
            for i in range(state.n_entries):
                n_found += self.expand_duplicates(state, state.entries[i], max_rows, neighbors + n_found)
        if self.sort_results:
            sort_entries(neighbors, n_found, neighbors + n_found)
        else:
            sort_by_row(neighbors, n_found, neighbors + n_found)
        self.results.entries[self.results.n_entries].index = state.query
        self.counts[state.query] = n_found
        self.results.n_entries += 1 + n_found
        return self.record_work(SORT_WORK_PER_NEIGHBOR * n_found)

    def copy_to(self, const int64_t[::1] offsets, double[::1] distances, int64_t[::1] indices):
        """Write the result of each query i to `distances` and `indices`, from `offsets[i]`. `distances` may be None."""
        cdef KeyIndexPair* header = self.results.entries
        cdef Py_ssize_t i, offset, n_neighbors
        with nogil:
            while header != self.results.entries + self.results.n_entries:
                offset = offsets[header.index]
                n_neighbors = self.counts[header.index]
                for i in range(n_neighbors):
                    indices[offset + i] = header[1 + i].index
                if distances is not None:
                    for i in range(n_neighbors):
                        distances[offset + i] = header[1 + i].key
                header += 1 + n_neighbors
