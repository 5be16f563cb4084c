"""The reducers that keep the k nearest rows."""
from libc.float cimport DBL_EPSILON, DBL_MIN
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int64_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport prefetch
from fastml._kernels.core.sorting cimport KeyIndexPair, quickselect, replace_largest, sort_entries
from fastml._kernels.search.constants cimport DOUBLES_PER_CACHE_LINE
from fastml._kernels.search.reducer cimport QueryState, Reducer

cdef enum:
    MAX_SORTED_BOUNDS = 32  # Up to this many upper bounds are kept sorted. More are buffered for quickselect.
    # A query's capacity for candidates, in addition to 2 * n_to_keep. Its maximum grows with the number of points.
    MIN_EXTRA_CAPACITY = 96
    MAX_EXTRA_CAPACITY = 768
    POINTS_PER_EXTRA_CANDIDATE = 32
    MAX_PREFETCHED_RESULTS = 32  # The hardware prefetcher loads the remainder of a longer output row.


def get_query_state_bytes(Py_ssize_t k):
    """Return an upper bound of the memory that a `KnnReducer` allocates per query for `k` neighbors."""
    cdef Py_ssize_t n_to_keep = k + 1
    cdef Py_ssize_t entry_bytes = (2 * n_to_keep + MAX_EXTRA_CAPACITY) * sizeof(KeyIndexPair)
    return sizeof(QueryState) + entry_bytes + 2 * n_to_keep * sizeof(double)


cdef inline void prune_candidates(QueryState* state) noexcept nogil:
    """Remove the unrefined candidates whose lower bound exceeds `state.threshold`."""
    cdef KeyIndexPair* entries = state.entries
    cdef double threshold = state.threshold
    cdef Py_ssize_t n_kept = state.n_refined
    cdef KeyIndexPair entry
    cdef Py_ssize_t i
    for i in range(state.n_refined, state.n_entries):
        entry = entries[i]
        entries[n_kept] = entry
        n_kept += entry.key <= threshold
    state.n_entries = n_kept


cdef class KnnReducer(Reducer):
    """Writes each query's result to its row of `distances` and `indices`, padded with (inf, INT64_MAX).

    The threshold tracks the k-th smallest upper bound, so most candidates are pruned without being refined. If the
    bounds are only estimates, `shortlist_size` points, which is more than k, are refined.
    """
    cdef double[:, ::1] distances
    cdef int64_t[:, ::1] indices
    cdef Buffer entry_memory, upper_bound_memory
    cdef KeyIndexPair* entry_scratch  # 2 * max_capacity entries.
    cdef Py_ssize_t max_capacity
    cdef bint keeps_bounds_sorted
    cdef double norm_distortion, absolute_tolerance

    def __init__(
        self, Points queries, Points points, self_offset, check_cancelled, distances, indices, shortlist_size=0
    ):
        Reducer.__init__(self, queries, points, self_offset, check_cancelled)
        self.distances = distances
        self.indices = indices
        self.n_to_keep = max(self.indices.shape[1], shortlist_size) + (self.self_offset >= 0)
        self.keeps_bounds_sorted = self.n_to_keep <= MAX_SORTED_BOUNDS and not shortlist_size

    cdef int allocate_states(self, Py_ssize_t n_states) except -1:
        cdef Py_ssize_t i, extra_capacity
        if self.needs_refinement:
            extra_capacity = min(self.points.n_points // POINTS_PER_EXTRA_CANDIDATE, MAX_EXTRA_CAPACITY)
            self.norm_distortion = self.points.metric.norm_distortion
            self.absolute_tolerance = self.points.metric.absolute_tolerance
        else:
            extra_capacity = 0
            self.norm_distortion = 1
            self.absolute_tolerance = 0
        self.max_capacity = 2 * self.n_to_keep + max(extra_capacity, MIN_EXTRA_CAPACITY)
        Reducer.allocate_states(self, n_states)
        self.entry_memory = Buffer((n_states + 2) * self.max_capacity * sizeof(KeyIndexPair))
        self.upper_bound_memory = Buffer(n_states * 2 * self.n_to_keep * sizeof(double))
        self.entry_scratch = <KeyIndexPair*>self.entry_memory.data + n_states * self.max_capacity
        for i in range(n_states):
            self.states[i].entries = <KeyIndexPair*>self.entry_memory.data + i * self.max_capacity
            self.states[i].upper_bounds = <double*>self.upper_bound_memory.data + i * 2 * self.n_to_keep
        return 0

    cdef int begin_query(self, QueryState* state, Py_ssize_t query) except -1 nogil:
        # The output rows are not aligned, so they can extend into one more cache line.
        cdef Py_ssize_t prefetch_stop = min(self.n_to_keep + DOUBLES_PER_CACHE_LINE - 1, MAX_PREFETCHED_RESULTS)
        cdef Py_ssize_t column = 0
        cdef Py_ssize_t i
        if self.keeps_bounds_sorted:
            for i in range(self.n_to_keep):
                state.upper_bounds[i] = INFINITY
        state.n_upper_bounds = 0
        state.capacity = 2 * self.n_to_keep + MIN_EXTRA_CAPACITY
        while column < prefetch_stop:
            prefetch(&self.distances[query, 0] + column)
            prefetch(&self.indices[query, 0] + column)
            column += DOUBLES_PER_CACHE_LINE
        state.threshold = INFINITY
        return Reducer.begin_query(self, state, query)

    cdef int add_candidate(self, QueryState* state, int64_t point, double lower, double upper) except -1 nogil:
        state.entries[state.n_entries] = KeyIndexPair(lower, point)
        state.n_entries += 1
        if self.keeps_bounds_sorted:
            replace_largest(state.upper_bounds, self.n_to_keep, upper)
            state.threshold = min(
                state.threshold, state.upper_bounds[0] * self.norm_distortion + self.absolute_tolerance
            )
        else:
            state.upper_bounds[state.n_upper_bounds] = upper
            state.n_upper_bounds += upper < state.threshold
            # Select at 7/4 n_to_keep bounds, which amortizes the quickselect and fits the buffer of 2 n_to_keep.
            if 4 * state.n_upper_bounds > 7 * self.n_to_keep:
                self.select_upper_bounds(state)
        if state.n_entries == state.capacity:
            self.compact_candidates(state)
        return 0

    cdef int compact_candidates(self, QueryState* state) except -1 nogil:
        """Free capacity in a full `state` by the cheapest sufficient method: prune, grow, or refine."""
        prune_candidates(state)
        # Pruning suffices if it frees a quarter of the capacity beyond n_to_keep.
        if 4 * state.n_entries <= self.n_to_keep + 3 * state.capacity:
            return 0
        if 2 * self.count_excess_candidates(state) > state.capacity - self.n_to_keep:
            if state.capacity < self.max_capacity:
                state.capacity = min(2 * state.capacity, self.max_capacity)
            else:
                self.refine_and_sort(state)
        return 0

    cdef Py_ssize_t count_excess_candidates(self, QueryState* state) noexcept nogil:
        """Update the threshold, prune `state`, and return its number of candidates beyond `n_to_keep`."""
        self.select_upper_bounds(state)
        prune_candidates(state)
        return max(0, state.n_entries - self.n_to_keep)

    cdef void select_upper_bounds(self, QueryState* state) noexcept nogil:
        """Keep the `n_to_keep` smallest buffered upper bounds, and decrease the threshold to the largest of them."""
        cdef double kth_bound
        if state.n_upper_bounds >= self.n_to_keep:
            kth_bound = quickselect(state.upper_bounds, state.n_upper_bounds, self.n_to_keep)
            state.threshold = min(state.threshold, kth_bound * self.norm_distortion + self.absolute_tolerance)
            state.n_upper_bounds = self.n_to_keep

    cdef int refine_best_candidates(self, QueryState* state) except -1 nogil:
        """Refine the candidates with the smallest lower bounds until `n_to_keep` are exact, and prune the others.

        Their exact distances give a tighter threshold than upper bounds can.
        """
        cdef Py_ssize_t start = state.n_refined
        cdef Py_ssize_t stop = start
        cdef double* lower_bounds = <double*>self.entry_scratch
        cdef double max_distance = 0
        cdef double pivot
        cdef KeyIndexPair entry
        cdef Py_ssize_t i
        for i in range(start, state.n_entries):
            lower_bounds[i - start] = state.entries[i].key
        pivot = quickselect(lower_bounds, state.n_entries - start, self.n_to_keep - start)
        for i in range(start, state.n_entries):
            entry = state.entries[i]
            state.entries[i] = state.entries[stop]
            state.entries[stop] = entry
            stop += entry.key <= pivot
        self.refine_entries(state, stop)
        for i in range(stop):
            max_distance = max(max_distance, state.entries[i].key)
        state.threshold = min(state.threshold, self.distance_to_threshold(max_distance))
        prune_candidates(state)
        return 0

    cdef int refine_and_sort(self, QueryState* state) except -1 nogil:
        """Refine the remaining candidates of `state`, and keep the nearest `n_to_keep`, sorted."""
        cdef Py_ssize_t n_to_keep = self.n_to_keep
        # With fewer excess candidates, refining all of them costs less than selecting the best.
        cdef Py_ssize_t min_excess = 4 + n_to_keep // 8
        if state.n_refined < n_to_keep and state.n_entries > n_to_keep + min_excess:
            self.refine_best_candidates(state)
        self.refine_entries(state, state.n_entries)
        sort_entries(state.entries, state.n_entries, self.entry_scratch)
        if state.n_entries >= n_to_keep:
            if state.n_entries > n_to_keep and state.entries[n_to_keep].key == state.entries[n_to_keep - 1].key:
                self.record_evicted_ties(state)
            self.n_false_positives += state.n_entries - n_to_keep
            state.n_refined = n_to_keep
            state.n_entries = n_to_keep
            state.threshold = min(state.threshold, self.distance_to_threshold(state.entries[n_to_keep - 1].key))
        return 0

    cdef void record_evicted_ties(self, QueryState* state) noexcept nogil:
        """Handle the sorted entries beyond `n_to_keep` that tie with the last kept one, before they are removed."""

    cdef int end_query(self, QueryState* state) except -1 nogil:
        cdef Py_ssize_t k = self.indices.shape[1]
        cdef KeyIndexPair* neighbors = self.entry_scratch
        cdef KeyIndexPair* sort_scratch = neighbors + self.max_capacity
        cdef Py_ssize_t n_found = 0
        cdef bint needs_sort = False
        cdef Py_ssize_t i, n_added
        self.count_excess_candidates(state)  # Called for its pruning.
        self.refine_and_sort(state)
        for i in range(state.n_entries):
            if n_found >= k and state.entries[i].key > state.entries[i - 1].key:
                break
            n_added = self.expand_duplicates(state, state.entries[i], k, neighbors + n_found)
            # The row indices of the duplicates of two equidistant points can interleave.
            if (
                n_added
                and n_found
                and neighbors[n_found].key == neighbors[n_found - 1].key
                and neighbors[n_found].index < neighbors[n_found - 1].index
            ):
                needs_sort = True
            n_found += n_added
            if n_found > k:
                if needs_sort:
                    sort_entries(neighbors, n_found, sort_scratch)
                n_found = k
                needs_sort = False
        if needs_sort:
            sort_entries(neighbors, n_found, sort_scratch)
        for i in range(k):
            self.distances[state.query, i] = neighbors[i].key if i < n_found else INFINITY
            self.indices[state.query, i] = neighbors[i].index if i < n_found else INT64_MAX
        return 0


cdef struct TieState:
    double distance  # The distance of the recorded points.
    Py_ssize_t n_points


cdef class TieReducer(KnnReducer):
    """A `KnnReducer` that also reports the rows that tie with the k-th nearest, but are omitted from the result.

    If query i has such rows, `n_tied_points[i]` receives the number of their points, and `tied_points[i]` as many of
    those as fit. If duplicates are merged, these are all points at that distance, including those in the result and
    that of the query's own row.

    `self_rows` is None, or the strictly increasing row that is excluded from each query's result.
    """
    cdef const int64_t[::1] self_rows
    cdef int64_t[:, ::1] tied_points
    cdef int64_t[::1] n_tied_points
    cdef Buffer tie_memory
    cdef TieState* tie_states
    cdef bint merges_duplicates

    def __init__(
        self, Points queries, Points points, self_rows, check_cancelled, distances, indices, tied_points, n_tied_points
    ):
        KnnReducer.__init__(self, queries, points, -1 if self_rows is None else 0, check_cancelled, distances, indices)
        self.self_rows = self_rows
        self.tied_points = tied_points
        self.n_tied_points = n_tied_points
        self.merges_duplicates = points is not None and points.duplicate_indices != NULL

    cdef int allocate_states(self, Py_ssize_t n_states) except -1:
        KnnReducer.allocate_states(self, n_states)
        self.tie_memory = Buffer(n_states * sizeof(TieState))
        self.tie_states = <TieState*>self.tie_memory.data
        if not self.needs_refinement:
            # A scan of exact distances skips those that equal the threshold, so the threshold must exceed a tie.
            self.norm_distortion = 1 + 2 * DBL_EPSILON
            self.absolute_tolerance = DBL_MIN
        return 0

    cdef double distance_to_threshold(self, double distance) noexcept nogil:
        if self.needs_refinement:
            return self.points.metric.distance_to_norm_bound(distance)
        return distance * self.norm_distortion + self.absolute_tolerance

    cdef int begin_query(self, QueryState* state, Py_ssize_t query) except -1 nogil:
        self.tie_states[state - self.states] = TieState(-1, 0)
        return KnnReducer.begin_query(self, state, query)

    cdef void record_evicted_ties(self, QueryState* state) noexcept nogil:
        cdef double distance = state.entries[self.n_to_keep].key
        cdef Py_ssize_t i
        for i in range(self.n_to_keep, state.n_entries):
            if state.entries[i].key != distance:
                break
            self.record_tie(state, state.entries[i])

    cdef void record_tie(self, QueryState* state, KeyIndexPair entry) noexcept nogil:
        """Append the point of `entry` to the query's tied points, and discard those at another distance."""
        cdef TieState* ties = self.tie_states + (state - self.states)
        if not self.merges_duplicates and self.self_rows is not None and entry.index == self.self_rows[state.query]:
            return
        if ties.distance != entry.key:
            ties[0] = TieState(entry.key, 0)
        if ties.n_points < self.tied_points.shape[1]:
            self.tied_points[state.query, ties.n_points] = entry.index
        ties.n_points += 1

    cdef int end_query(self, QueryState* state) except -1 nogil:
        cdef TieState* ties = self.tie_states + (state - self.states)
        cdef Py_ssize_t k = self.indices.shape[1]
        cdef Py_ssize_t i
        if self.self_rows is not None:
            self.self_offset = self.self_rows[state.query] - state.query
        KnnReducer.end_query(self, state)
        cdef double kth_distance = self.distances[state.query, k - 1]
        cdef int64_t kth_row = self.indices[state.query, k - 1]
        if self.merges_duplicates:
            if ties.distance == kth_distance or self.count_rows_within(state, kth_distance) > k:
                for i in range(state.n_entries):
                    if state.entries[i].key == kth_distance:
                        self.record_tie(state, state.entries[i])
        elif state.n_entries > k and state.entries[k].key == kth_distance and state.entries[k].index > kth_row:
            # This entry was kept in case the query's own row was among the nearest.
            self.record_tie(state, state.entries[k])
        if ties.distance == kth_distance:
            self.n_tied_points[state.query] = ties.n_points
        return 0

    cdef Py_ssize_t count_rows_within(self, QueryState* state, double distance) noexcept nogil:
        """Return the number of rows of the merged points in `state` within `distance`, without the query's own row."""
        cdef const int64_t* offsets = self.points.duplicate_offsets
        cdef Py_ssize_t n_rows = 0
        cdef Py_ssize_t i
        for i in range(state.n_entries):
            if state.entries[i].key <= distance:
                n_rows += offsets[state.entries[i].index + 1] - offsets[state.entries[i].index]
        return n_rows - (self.self_rows is not None)
