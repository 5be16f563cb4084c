from libc.stdint cimport int64_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.sorting cimport KeyIndexPair
from fastml._kernels.search.constants cimport NORM_OVERFLOW_BOUND, NORM_UNDERFLOW_BOUND


cdef struct QueryState:
    Py_ssize_t query
    double threshold  # No point with a greater norm can enter the result.
    # The keys of the first `n_refined` entries are exact distances. The others are lower bounds of the norm.
    KeyIndexPair* entries
    Py_ssize_t n_refined, n_entries, capacity
    double* upper_bounds  # The smallest upper bounds of the candidates' norms.
    Py_ssize_t n_upper_bounds


cdef class Reducer:
    cdef Points queries, points
    cdef Py_ssize_t self_offset
    cdef Py_ssize_t n_to_keep  # The number of points that a query keeps, or 0 if there is no maximum.
    cdef Py_ssize_t n_false_positives  # Points that were refined and then rejected.
    cdef QueryState* states
    cdef Py_ssize_t n_states
    cdef Buffer state_memory, scratch
    cdef object check_cancelled
    cdef Py_ssize_t work_since_poll
    cdef double last_check_time
    cdef double relative_error  # Bounds the rounding error of a float64 norm.
    cdef bint needs_refinement  # If false, bounds and thresholds are exact distances.
    cdef bint uses_uint8_distance  # Whether exact distances can be summed in integers.

    cdef int allocate_states(self, Py_ssize_t n_states) except -1
    cdef int begin_query(self, QueryState* state, Py_ssize_t query) except -1 nogil
    cdef int add_candidate(self, QueryState* state, int64_t point, double lower, double upper) except -1 nogil
    cdef Py_ssize_t count_excess_candidates(self, QueryState* state) noexcept nogil
    cdef int end_query(self, QueryState* state) except -1 nogil

    cdef int begin_all_queries(self, Py_ssize_t query_start) except -1 nogil
    cdef int end_all_queries(self) except -1 nogil
    cdef double distance_to_threshold(self, double distance) noexcept nogil
    cdef int refine_entries(self, QueryState* state, Py_ssize_t stop) except -1 nogil
    cdef Py_ssize_t expand_duplicates(
        self, QueryState* state, KeyIndexPair entry, Py_ssize_t max_rows, KeyIndexPair* out
    ) noexcept nogil
    cdef int record_work(self, Py_ssize_t n_values) except -1 nogil

    cdef inline int add_candidate_by_norm(self, QueryState* state, int64_t point, double norm) except -1 nogil:
        """Add `point` unless it is beyond the threshold. `norm` is in float64, and may have over- or underflowed."""
        cdef double lower = min(norm, NORM_OVERFLOW_BOUND) * (1 - self.relative_error) - NORM_UNDERFLOW_BOUND
        if lower <= state.threshold:
            self.points.prefetch_row(point)
            self.add_candidate(state, point, lower, norm * (1 + self.relative_error) + NORM_UNDERFLOW_BOUND)
        return 0
