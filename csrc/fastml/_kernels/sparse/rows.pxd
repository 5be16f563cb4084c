cimport cython
from libc.stdint cimport int32_t, int64_t


cdef struct SparseRow:
    const int32_t* columns
    const double* values
    Py_ssize_t n_values  # The number of stored values.


@cython.final
cdef class CsrView:
    cdef readonly object matrix
    cdef readonly object row_indices  # The argument of `select`, or None if the view has all rows.
    cdef readonly Py_ssize_t n_rows, n_features
    cdef readonly bint is_dense
    cdef const double[::1] values
    cdef const int32_t[::1] columns
    cdef const int64_t[::1] indptr
    cdef const int64_t[::1] row_indices_view

    cdef inline SparseRow get_row(self, Py_ssize_t index) noexcept nogil:
        """Return row `index` of the view. A dense row stores every column."""
        cdef int64_t matrix_row = index if self.row_indices_view is None else self.row_indices_view[index]
        if self.is_dense:
            return SparseRow(&self.columns[0], &self.values[matrix_row * self.n_features], self.n_features)
        cdef int64_t start = self.indptr[matrix_row]
        return SparseRow(&self.columns[0] + start, &self.values[0] + start, self.indptr[matrix_row + 1] - start)
