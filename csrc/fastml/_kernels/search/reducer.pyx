"""The base class of reducers, which turn the candidates from a filter or a tree into search results."""
from libc.float cimport DBL_EPSILON
from libc.math cimport sqrt
from libc.stdint cimport uint8_t
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from fastml._kernels.core.metric cimport EUCLIDEAN
from fastml._kernels.core.simd cimport DTYPE_U8, simd
from fastml._kernels.search.constants cimport EXTRA_ROUNDINGS, LOAD_SCRATCH_ROWS, PAIR_SCRATCH_ROWS

# posix.time relies on Python.h for this header, which the limited API does not include.
cdef extern from "<time.h>":
    pass

cdef enum:
    PREFETCH_DISTANCE = 16  # Candidates are in random order, so the hardware prefetcher cannot predict their rows.
    MAX_UINT8_DIMS = 1 << 16  # Keeps a sum of squared uint8 differences within 32 bits.
    WORK_PER_POLL = 1 << 18  # Values that are read between two reads of the clock.

cdef double CANCELLATION_CHECK_SECONDS = 0.05


cdef class Reducer:
    """Turns candidates into results, on one thread.

    For each query, a search calls `begin_query`, then `add_candidate` for every point whose norm may be at most
    the state's threshold, then `end_query`. A search that supplies exact distances clears `needs_refinement`
    before it calls `reserve`. `queries` and `points` may then be None.

    If `self_offset >= 0`, query i is row `self_offset + i`, and that row is excluded from its result.
    `check_cancelled` is called several times per second, and may raise to stop the search.
    """

    def __init__(self, Points queries, Points points, Py_ssize_t self_offset, check_cancelled):
        self.queries = queries
        self.points = points
        self.self_offset = self_offset
        self.check_cancelled = check_cancelled
        self.needs_refinement = queries is not None
        if queries is not None:
            self.scratch = Buffer(PAIR_SCRATCH_ROWS * points.metric.n_dims * sizeof(double))
            self.relative_error = (points.metric.n_dims + EXTRA_ROUNDINGS) * DBL_EPSILON
            self.uses_uint8_distance = (
                points.metric.metric_type == EUCLIDEAN
                and points.metric.n_dims <= MAX_UINT8_DIMS
                and queries.dtype == points.dtype == DTYPE_U8
                and queries.column_stride == points.column_stride == 1
            )

    cdef int allocate_states(self, Py_ssize_t n_states) except -1:
        """Allocate `n_states` query states. A search calls this exactly once."""
        self.state_memory = Buffer(n_states * sizeof(QueryState))
        self.states = <QueryState*>self.state_memory.data
        self.n_states = n_states
        memset(self.states, 0, n_states * sizeof(QueryState))
        return 0

    cdef int begin_query(self, QueryState* state, Py_ssize_t query) except -1 nogil:
        """Reset `state` for the query with index `query`."""
        state.query = query
        state.n_refined = 0
        state.n_entries = 0
        return 0

    cdef int add_candidate(self, QueryState* state, int64_t point, double lower, double upper) except -1 nogil:
        """Add `point`, whose norm is in [lower, upper], to `state`. This may decrease `state.threshold`."""
        raise NotImplementedError

    cdef Py_ssize_t count_excess_candidates(self, QueryState* state) noexcept nogil:
        """Return how many more candidates `state` is known to have than its result needs."""
        return 0

    cdef int end_query(self, QueryState* state) except -1 nogil:
        """Refine the remaining candidates of `state`, and write its result."""
        raise NotImplementedError

    cdef int begin_all_queries(self, Py_ssize_t query_start) except -1 nogil:
        """Begin query `query_start + i` in each state i."""
        cdef Py_ssize_t i
        for i in range(self.n_states):
            self.begin_query(self.states + i, query_start + i)
        return 0

    cdef int end_all_queries(self) except -1 nogil:
        """End the query of every state."""
        cdef Py_ssize_t i
        for i in range(self.n_states):
            self.end_query(self.states + i)
        return 0

    cdef double distance_to_threshold(self, double distance) noexcept nogil:
        """Return the `QueryState.threshold` that admits every point within `distance`."""
        return self.points.metric.distance_to_norm_bound(distance) if self.needs_refinement else distance

    cdef int refine_entries(self, QueryState* state, Py_ssize_t stop) except -1 nogil:
        """Replace the keys of `state.entries[state.n_refined:stop]` with exact distances."""
        cdef Py_ssize_t start = state.n_refined
        state.n_refined = stop
        if not self.needs_refinement or stop == start:
            return 0
        cdef Py_ssize_t n_dims = self.points.metric.n_dims
        cdef double* query_scratch = <double*>self.scratch.data
        cdef double* point_scratch = query_scratch + LOAD_SCRATCH_ROWS * n_dims
        cdef const double* query = NULL
        cdef const uint8_t* query_row
        cdef const uint8_t* point_row
        cdef Py_ssize_t i
        for i in range(start, min(start + PREFETCH_DISTANCE, stop)):
            self.points.prefetch_row(state.entries[i].index)
        if not self.uses_uint8_distance:
            query = self.queries.load(state.query, query_scratch)
        for i in range(start, stop):
            if i + PREFETCH_DISTANCE < stop:
                self.points.prefetch_row(state.entries[i + PREFETCH_DISTANCE].index)
                self.record_work(n_dims)
            if self.uses_uint8_distance:
                query_row = <const uint8_t*>self.queries.get_row_address(state.query)
                point_row = <const uint8_t*>self.points.get_row_address(state.entries[i].index)
                state.entries[i].key = sqrt(simd.compute_squared_l2_uint8(query_row, point_row, n_dims))
            else:
                state.entries[i].key = self.points.distance_to(state.entries[i].index, query, point_scratch)
        return self.record_work(PREFETCH_DISTANCE * n_dims)

    cdef Py_ssize_t expand_duplicates(
        self, QueryState* state, KeyIndexPair entry, Py_ssize_t max_rows, KeyIndexPair* out
    ) noexcept nogil:
        """Write the first `max_rows` rows that the point of `entry` represents to `out`, and return their number.

        The query's self row is skipped.
        """
        cdef Py_ssize_t self_row = self.self_offset + state.query if self.self_offset >= 0 else -1
        cdef Py_ssize_t n_rows = 0
        cdef Py_ssize_t i
        if self.queries is None or self.points.duplicate_indices == NULL:
            out[0] = entry
            return entry.index != self_row
        for i in range(self.points.duplicate_offsets[entry.index], self.points.duplicate_offsets[entry.index + 1]):
            out[n_rows] = KeyIndexPair(entry.key, self.points.duplicate_indices[i])
            n_rows += self.points.duplicate_indices[i] != self_row
            if n_rows == max_rows:
                break
        return n_rows

    cdef int record_work(self, Py_ssize_t n_values) except -1 nogil:
        """Record that about `n_values` values were read, and call `check_cancelled` if its interval has elapsed."""
        cdef timespec clock
        cdef double now
        self.work_since_poll += n_values
        if self.work_since_poll < WORK_PER_POLL:
            return 0
        self.work_since_poll = 0
        clock_gettime(CLOCK_MONOTONIC, &clock)
        now = clock.tv_sec + 1e-9 * clock.tv_nsec
        if self.last_check_time == 0:
            self.last_check_time = now
        elif now - self.last_check_time > CANCELLATION_CHECK_SECONDS:
            self.last_check_time = now
            with gil:
                self.check_cancelled()
        return 0
