"""Euclidean and cosine search over an inverted index.

A squared distance is |q|^2 + |r|^2 - 2 q.r, and a cosine distance is half the squared distance of normalized rows.
If that sum cancels, overflows or underflows, the distance is recomputed from the differences.
"""
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport int32_t

from fastml._kernels.core.simd cimport simd
from fastml._kernels.search.reducer cimport QueryState, Reducer
from fastml._kernels.sparse.inverted_index cimport DotProductAccumulator, InvertedIndex
from fastml._kernels.sparse.rows cimport CsrView, SparseRow

ctypedef fused real_t:
    float
    double

cdef enum:
    # The work that `Reducer.record_work` counts toward its next cancellation check.
    WORK_PER_SCORE = 4
    WORK_PER_QUERY_TERM = 16
    WORK_PER_DIRECT_PAIR = 16
    WORK_PER_RECOMPUTED_TERM = 4
    # The relative error of a sum of n terms is bounded by ROUNDING_FACTOR * (n + ROUNDING_EXTRA_TERMS) * DBL_EPSILON.
    ROUNDING_FACTOR = 8
    ROUNDING_EXTRA_TERMS = 1024

# A squared distance below this fraction of |q|^2 + |r|^2 has lost three digits to cancellation.
cdef double CANCELLATION_THRESHOLD = 1e-3
# A smaller sum of squares may have lost terms to underflow.
cdef double MIN_SAFE_SQUARED_DISTANCE = 1e-280
# If a row's largest magnitude is within this range, its squared norm neither underflows nor overflows.
cdef double MIN_SAFE_MAGNITUDE = 1e-130
cdef double MAX_SAFE_MAGNITUDE = 1e130


cdef inline double sum_squared_differences(SparseRow a, SparseRow b, double scale, double* max_abs) noexcept nogil:
    """Return the sum of ((a - b) / scale)^2, and raise `max_abs[0]` to the largest magnitude of (a - b) / scale.

    Both rows must have sorted indices.
    """
    cdef Py_ssize_t i = 0
    cdef Py_ssize_t j = 0
    cdef double total = 0
    cdef double difference
    cdef bint is_in_a, is_in_b
    while i < a.n_values or j < b.n_values:
        is_in_a = j == b.n_values or (i < a.n_values and a.columns[i] <= b.columns[j])
        is_in_b = i == a.n_values or (j < b.n_values and b.columns[j] <= a.columns[i])
        difference = ((a.values[i] if is_in_a else 0) - (b.values[j] if is_in_b else 0)) / scale
        total += difference * difference
        max_abs[0] = max(max_abs[0], fabs(difference))
        i += is_in_a
        j += is_in_b
    return total


cdef double compute_direct_distance(SparseRow a, SparseRow b, bint is_cosine) noexcept nogil:
    """Return the distance between `a` and `b` from their differences, rescaled if the squares are out of range."""
    cdef double max_abs = 0
    cdef double squared_distance = sum_squared_differences(a, b, 1, &max_abs)
    if is_cosine:
        return squared_distance / 2
    if MIN_SAFE_SQUARED_DISTANCE < squared_distance < INFINITY or max_abs == 0 or max_abs == INFINITY:
        return sqrt(squared_distance)
    cdef double scaled_max_abs = 0
    return max_abs * sqrt(sum_squared_differences(a, b, max_abs, &scaled_max_abs))


def fill_squared_norms(CsrView rows, double[::1] squared_norms, unsigned char[::1] norm_in_range):
    """Write each row's |r|^2 to `squared_norms`, and whether it is far from over- and underflow to `norm_in_range`."""
    cdef Py_ssize_t i, k
    cdef double squared_norm, max_abs
    cdef SparseRow row
    with nogil:
        for i in range(rows.n_rows):
            row = rows.get_row(i)
            squared_norm = 0
            max_abs = 0
            for k in range(row.n_values):
                squared_norm += row.values[k] * row.values[k]
                max_abs = max(max_abs, fabs(row.values[k]))
            squared_norms[i] = squared_norm
            norm_in_range[i] = max_abs == 0 or MIN_SAFE_MAGNITUDE < max_abs < MAX_SAFE_MAGNITUDE


cdef class SparseSearch:
    """Exact search over `rows`, which have sorted indices.

    `squared_norms` holds each row's |r|^2. With `is_cosine`, the rows are normalized and those are all 1. Unless
    `all_norms_in_range`, a square may overflow or underflow, so every distance is computed from the differences.
    """

    cdef CsrView rows
    cdef InvertedIndex index
    cdef const double[::1] squared_norms
    cdef double min_squared_norm
    cdef bint is_cosine, all_norms_in_range

    def __init__(self, CsrView rows, squared_norms, bint is_cosine, bint all_norms_in_range):
        self.rows = rows
        self.index = InvertedIndex(rows)
        self.squared_norms = squared_norms
        self.min_squared_norm = squared_norms.min()
        self.is_cosine = is_cosine
        self.all_norms_in_range = all_norms_in_range

    def search(self, Reducer reducer, CsrView queries, const double[::1] squared_norms,
               const unsigned char[::1] norm_in_range, Py_ssize_t start, Py_ssize_t stop):
        """Pass the candidate rows of `queries[start:stop]` to `reducer`.

        `squared_norms` and `norm_in_range` describe the queries, as `fill_squared_norms` writes them.
        """
        cdef DotProductAccumulator products = DotProductAccumulator(self.rows.n_rows)
        cdef Py_ssize_t i, row
        cdef double distance
        cdef SparseRow query
        reducer.allocate_states(1)
        with nogil:
            for i in range(start, stop):
                reducer.begin_query(reducer.states, i)
                query = queries.get_row(i)
                if not (self.all_norms_in_range and norm_in_range[i]):
                    for row in range(self.rows.n_rows):
                        distance = compute_direct_distance(query, self.rows.get_row(row), False)
                        if distance <= reducer.states.threshold:
                            reducer.add_candidate(reducer.states, row, distance, distance)
                        reducer.record_work(query.n_values + WORK_PER_DIRECT_PAIR)
                elif not self.try_add_candidates(reducer, queries, i, stop, squared_norms[i], True, products):
                    self.try_add_candidates(reducer, queries, i, stop, squared_norms[i], False, products)
                reducer.end_query(reducer.states)

    def fill_distances(self, CsrView queries, const double[::1] squared_norms, const unsigned char[::1] norm_in_range,
                       real_t[:, ::1] out, Py_ssize_t start, Py_ssize_t stop):
        """Write the distances from `queries[start:stop]` to all rows to `out[start:stop]`.

        `squared_norms` and `norm_in_range` describe the queries, as `fill_squared_norms` writes them.
        """
        cdef DotProductAccumulator products = DotProductAccumulator(self.rows.n_rows)
        cdef const double* row_squared_norms = &self.squared_norms[0]
        cdef Py_ssize_t i, row
        cdef double* squared_distances
        cdef real_t* distances
        cdef bint is_in_range
        with nogil:
            for i in range(start, stop):
                self.index.compute_products_batched(queries, i, stop, -2, False, products)
                squared_distances = products.values
                distances = &out[i, 0]
                for row in range(self.rows.n_rows):
                    squared_distances[row] += squared_norms[i] + row_squared_norms[row]
                if self.is_cosine:
                    for row in range(self.rows.n_rows):
                        distances[row] = min(squared_distances[row] / 2, 2.)
                else:
                    for row in range(self.rows.n_rows):
                        distances[row] = sqrt(squared_distances[row])
                is_in_range = self.all_norms_in_range and norm_in_range[i]
                for row in range(self.rows.n_rows):
                    if (
                        squared_distances[row] < CANCELLATION_THRESHOLD * (squared_norms[i] + row_squared_norms[row])
                        or not is_in_range
                    ):
                        distances[row] = compute_direct_distance(
                            queries.get_row(i), self.rows.get_row(row), self.is_cosine
                        )

    cdef int try_add_candidates(self, Reducer reducer, CsrView queries, Py_ssize_t query_index, Py_ssize_t query_stop,
                                double query_squared_norm, bint allow_sparse,
                                DotProductAccumulator products) except -1 nogil:
        """Pass to `reducer` the rows that may be in the result of `queries[query_index]`, and return 1.

        With `allow_sparse`, the products may omit the rows that share no term with the query. If such a row may be in
        the result, pass no rows and return 0.
        """
        self.index.compute_products_batched(queries, query_index, query_stop, -2, allow_sparse, products)
        cdef SparseRow query = queries.get_row(query_index)
        cdef QueryState* state = reducer.states
        cdef const double* row_squared_norms = &self.squared_norms[0]
        # A squared distance is `score_offset` plus a score. For cosine, all norms are 1, so the scores are -2 q.r.
        cdef double* scores = products.values
        cdef double score_offset = 2 if self.is_cosine else 0
        cdef Py_ssize_t n_scores = products.n_values
        cdef Py_ssize_t i
        if not self.is_cosine:
            if products.is_sparse:
                for i in range(n_scores):
                    scores[i] += query_squared_norm + row_squared_norms[products.row_indices[i]]
            else:
                for i in range(n_scores):
                    scores[i] += query_squared_norm + row_squared_norms[i]
        reducer.record_work(WORK_PER_SCORE * n_scores + WORK_PER_QUERY_TERM * query.n_values)

        # The error of a squared distance is proportional to |q|^2 + |r|^2, which is at most 3 |q|^2 + 2 |q - r|^2.
        cdef double relative_error = ROUNDING_FACTOR * (query.n_values + ROUNDING_EXTRA_TERMS) * DBL_EPSILON
        cdef double squared_threshold = 2 * state.threshold if self.is_cosine else state.threshold * state.threshold
        if reducer.n_to_keep:
            squared_threshold = max(score_offset + products.bound_kth_smallest(scores, reducer.n_to_keep), 0.)
        squared_threshold += relative_error * (query_squared_norm + squared_threshold)
        if products.is_sparse and squared_threshold >= query_squared_norm + self.min_squared_norm:
            return 0

        # A dense result is in row order, so a row that ties with the threshold cannot enter a k-NN result. Skipping
        # such rows avoids passing every row that shares no term with the query.
        cdef bint skip_ties = reducer.n_to_keep and not products.is_sparse
        cdef Py_ssize_t n_selected = simd.select_indices_le64(
            scores, n_scores, squared_threshold - score_offset, products.selected_indices
        )
        cdef int32_t score_index, row
        cdef double distance, squared_distance
        for i in range(n_selected):
            score_index = products.selected_indices[i]
            row = products.row_indices[score_index] if products.is_sparse else score_index
            squared_distance = score_offset + scores[score_index]
            if squared_distance < CANCELLATION_THRESHOLD * (query_squared_norm + row_squared_norms[row]):
                distance = compute_direct_distance(query, self.rows.get_row(row), self.is_cosine)
                reducer.record_work(WORK_PER_RECOMPUTED_TERM * query.n_values)
            else:
                distance = min(squared_distance / 2, 2.) if self.is_cosine else sqrt(squared_distance)
            if distance < state.threshold or (distance == state.threshold and not skip_ties):
                reducer.add_candidate(state, row, distance, distance)
        return 1
