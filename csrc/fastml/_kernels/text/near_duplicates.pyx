"""Selection of a validation fold that has no near-duplicate among its training rows."""
from libc.stdint cimport int32_t, int64_t

from fastml._kernels.core.simd cimport simd
from fastml._kernels.sparse.inverted_index cimport DotProductAccumulator, InvertedIndex
from fastml._kernels.sparse.rows cimport CsrView

import numpy as np

cdef enum:
    QUERIES_PER_CANCELLATION_CHECK = 8  # A query takes under 10 ms per million indexed rows.


def select_validation_rows(InvertedIndex index, CsrView rows, const double[::1] min_similarities,
                           const int64_t[::1] candidates, Py_ssize_t max_validation_size, Py_ssize_t max_held_out,
                           unsigned char[::1] is_held_out, check_cancelled):
    """Return the validation rows: each of `candidates`, in order, that is no near-duplicate of an earlier one.

    `index` holds `rows`. The near-duplicates of row i are the rows whose dot product with it is at least
    `min_similarities[i]`, which is positive. They are set in `is_held_out`. The selection stops at
    `max_validation_size` rows, or once `max_held_out` rows are held out.
    """
    validation_array = np.empty(max_validation_size, np.int64)
    cdef int64_t[::1] validation_rows = validation_array
    # The selection kernel finds small values, so the products are negated.
    cdef DotProductAccumulator negated = DotProductAccumulator(index.n_rows)
    cdef Py_ssize_t n_validation_rows = 0
    cdef Py_ssize_t n_held_out = 0
    cdef Py_ssize_t i, j, candidate, n_matches
    cdef int32_t value_index, row
    with nogil:
        for i in range(candidates.shape[0]):
            if n_validation_rows >= max_validation_size or n_held_out >= max_held_out:
                break
            candidate = candidates[i]
            if is_held_out[candidate]:
                continue
            validation_rows[n_validation_rows] = candidate
            n_validation_rows += 1
            index.compute_products(rows.get_row(candidate), NULL, -1, index.n_rows, True, negated)
            n_matches = simd.select_indices_le64(
                negated.values, negated.n_values, -min_similarities[candidate], negated.selected_indices
            )
            for j in range(n_matches):
                value_index = negated.selected_indices[j]
                row = negated.row_indices[value_index] if negated.is_sparse else value_index
                n_held_out += not is_held_out[row]
                is_held_out[row] = True
            if n_validation_rows % QUERIES_PER_CANCELLATION_CHECK == 0:
                with gil:
                    check_cancelled()
    return validation_array[:n_validation_rows]
