cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.sparse.rows cimport CsrView, SparseRow


cdef enum:
    MAX_BATCH_SIZE = 64  # The number of queries that can share one pass over the dense table.


cdef struct HashSlot:
    int32_t column
    int32_t term_id  # 0 marks an empty slot, and is the id of every column that no indexed row stores.


cdef struct PostingList:
    int64_t offset       # Into `posting_rows` and `posting_values`.
    int32_t n_postings   # 0 for a dense term.
    int32_t dense_index  # The term's row in the dense table, or -1.


@cython.final
cdef class DotProductAccumulator:
    cdef Buffer memory, scratch
    # Each of these four arrays has one element per indexed row, padded to whole vectors.
    cdef double* values
    cdef int32_t* selected_indices  # Scratch for the caller's selection among `values`.
    cdef int32_t* row_indices
    cdef double* sparse_sums        # All zeros between queries, once `is_sparse_sums_zeroed`.
    cdef bint is_sparse_sums_zeroed
    # The result is `values[:n_values]`. If `is_sparse`, they belong to `row_indices`, and all other products are 0.
    cdef bint is_sparse
    cdef Py_ssize_t n_values
    # For the queries in range(batch_start, batch_stop): the dense terms' part of the products, and all term ids.
    cdef Buffer batch_dense_sums, batch_term_ids
    cdef Py_ssize_t batch_start, batch_stop
    cdef Py_ssize_t batch_term_offsets[MAX_BATCH_SIZE + 1]

    cdef double bound_kth_smallest(self, double* scores, Py_ssize_t k) except? -1 nogil


@cython.final
cdef class InvertedIndex:
    cdef readonly Py_ssize_t n_rows
    cdef Py_ssize_t n_terms, n_dense_terms
    # `dense_table` is a sequence of blocks of shape (n_dense_terms, block_rows).
    cdef Py_ssize_t block_rows
    cdef int hash_bits
    cdef uint32_t hash_multiplier
    cdef Buffer hash_slots, posting_lists, posting_rows, posting_values, dense_table
    cdef Buffer value_term_ids  # The term id of each stored value, row by row.

    cdef int build(self, CsrView rows, const int32_t* row_indices, Py_ssize_t n_rows) except -1 nogil
    cdef int assign_term_ids(self, SparseRow row, int32_t* term_ids) except -1 nogil
    cdef int resize_hash_table(self, int hash_bits) except -1 nogil
    cdef void find_term_ids(self, SparseRow query, int32_t* term_ids) noexcept nogil
    cdef int compute_batch_dense_sums(self, CsrView queries, Py_ssize_t start, Py_ssize_t stop, double scale,
                                      DotProductAccumulator out) except -1 nogil
    cdef int compute_products_batched(self, CsrView queries, Py_ssize_t query_index, Py_ssize_t query_stop,
                                      double scale, bint allow_sparse, DotProductAccumulator out) except -1 nogil
    cdef int compute_products(self, SparseRow query, const int32_t* term_ids, double scale, Py_ssize_t row_stop,
                              bint allow_sparse, DotProductAccumulator out, double* dense_sums=*) except -1 nogil
