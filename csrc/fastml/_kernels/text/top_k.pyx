"""Top-k selection for each query: of indexed rows by dot product, and of classes by score. Ties go to lower indices."""
from libc.float cimport DBL_MIN
from libc.stdint cimport int32_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport simd
from fastml._kernels.core.sorting cimport KeyIndexPair, quickselect, sort_entries
from fastml._kernels.sparse.inverted_index cimport DotProductAccumulator, InvertedIndex
from fastml._kernels.sparse.rows cimport CsrView


def find_top_k_by_dot_product(InvertedIndex index, CsrView queries, int32_t[:, ::1] row_indices,
                              double[:, ::1] products):
    """Write each query's k rows of largest positive dot product to `row_indices` and `products`, largest first.

    k is `row_indices.shape[1]`. If fewer products are positive, the result is padded with index -1 and product 0.
    """
    cdef Py_ssize_t k = row_indices.shape[1]
    # The selection kernels find minima, so the products are negated.
    cdef DotProductAccumulator negated = DotProductAccumulator(index.n_rows)
    cdef Buffer scratch = Buffer(0)
    cdef Py_ssize_t i, j, n_selected
    cdef double threshold
    cdef int32_t value_index, row
    cdef KeyIndexPair* entries
    with nogil:
        for i in range(queries.n_rows):
            index.compute_products_batched(queries, i, queries.n_rows, -1, True, negated)
            threshold = min(negated.bound_kth_smallest(negated.values, k), -DBL_MIN)
            n_selected = simd.select_indices_le64(negated.values, negated.n_values, threshold, negated.selected_indices)
            entries = <KeyIndexPair*>scratch.reserve(2 * n_selected * sizeof(KeyIndexPair))
            for j in range(n_selected):
                value_index = negated.selected_indices[j]
                row = negated.row_indices[value_index] if negated.is_sparse else value_index
                entries[j] = KeyIndexPair(negated.values[value_index], row)
            sort_entries(entries, n_selected, entries + n_selected)
            for j in range(k):
                row_indices[i, j] = entries[j].index if j < n_selected else -1
                products[i, j] = -entries[j].key if j < n_selected else 0


def mark_top_k(const double[:, :] scores, Py_ssize_t k, unsigned char[:, ::1] mask):
    """Set `mask` to True at the `k` largest `scores` of each row. `k` must be less than the number of columns."""
    cdef Py_ssize_t n_columns = scores.shape[1]
    cdef Buffer scratch = Buffer(n_columns * sizeof(double))
    cdef double* negated = <double*>scratch.data
    cdef Py_ssize_t i, j, n_ties_to_keep
    cdef double kth_largest
    with nogil:
        for i in range(scores.shape[0]):
            for j in range(n_columns):
                negated[j] = -scores[i, j]
            kth_largest = -quickselect(negated, n_columns, k)
            n_ties_to_keep = k
            for j in range(k):
                n_ties_to_keep -= -negated[j] > kth_largest
            for j in range(n_columns):
                mask[i, j] = (scores[i, j] > kth_largest) | ((scores[i, j] == kth_largest) & (n_ties_to_keep > 0))
                n_ties_to_keep -= scores[i, j] == kth_largest
