cimport cython
from libc.stdint cimport int32_t

from fastml._kernels.sparse.inverted_index cimport DotProductAccumulator, InvertedIndex
from fastml._kernels.sparse.rows cimport CsrView


@cython.final
cdef class Gram:
    cdef CsrView atoms
    cdef Py_ssize_t max_size
    cdef const double[::1] precomputed
    cdef InvertedIndex index
    cdef DotProductAccumulator products

    cdef int compute_submatrix(self, const int32_t* atom_indices, Py_ssize_t n_atoms, double* out) except -1 nogil


cdef inline Py_ssize_t get_packed_offset(Py_ssize_t row) noexcept nogil:
    """Return the offset of `row` in a packed strictly lower triangle. If the diagonal is stored, pass `row + 1`."""
    return row * (row - 1) >> 1
