"""A view of a float64 matrix as rows of (column, value) pairs, and kernels that check, sort and normalize rows."""
cimport cython
from libc.math cimport fabs, sqrt
from libc.stdint cimport int32_t, uint64_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.sorting cimport KeyIndexPair, sort_by_row

import numpy as np

cdef enum:
    MAX_MARKER_TABLE_SIZE = 1 << 20  # Columns beyond this share markers, which bounds the table at 4 MB.
    MAX_RANK_SORT_SIZE = 32          # Rows of up to this many values use a rank sort, and longer ones a radix sort.

# A sum of squares outside this range may have underflowed or overflowed.
cdef double MIN_SAFE_SQUARED_NORM = 1e-280
cdef double MAX_SAFE_SQUARED_NORM = 1e300


@cython.final
cdef class CsrView:
    """Row access to `matrix` without the GIL.

    `matrix` is a C-contiguous array, or a CSR matrix with fewer than 2^31 columns, whose indices may be unsorted.
    """

    def __init__(self, matrix):
        self.matrix = matrix
        self.is_dense = isinstance(matrix, np.ndarray)
        self.n_rows, self.n_features = matrix.shape
        self.row_indices_view = None
        if self.is_dense:
            self.values = matrix.ravel()
            self.columns = np.arange(self.n_features, dtype=np.int32)
            self.indptr = None
        elif len(matrix.data):
            self.values = np.require(matrix.data, np.float64, ["C", "A"])
            self.columns = np.require(matrix.indices, np.int32, ["C", "A"])
            self.indptr = np.require(matrix.indptr, np.int64, ["C", "A"])
        else:
            # Row access takes the address of element 0, so the arrays must not be empty.
            self.values = np.zeros(1)
            self.columns = np.zeros(1, np.int32)
            self.indptr = np.zeros(self.n_rows + 1, np.int64)

    def select(self, row_indices):
        """Return a view of the rows `row_indices` of `matrix`, in that order."""
        cdef CsrView view = CsrView.__new__(CsrView)
        view.matrix = self.matrix
        view.is_dense = self.is_dense
        view.n_features = self.n_features
        view.values = self.values
        view.columns = self.columns
        view.indptr = self.indptr
        view.row_indices = row_indices
        view.row_indices_view = row_indices
        view.n_rows = len(row_indices)
        return view


def find_nonzero_rows(CsrView rows):
    """Return a boolean mask of the `rows` that have a nonzero value."""
    mask = np.zeros(rows.n_rows, bool)
    cdef unsigned char[::1] is_nonzero = mask
    cdef Py_ssize_t i, k
    cdef SparseRow row
    with nogil:
        for i in range(rows.n_rows):
            row = rows.get_row(i)
            for k in range(row.n_values):
                if row.values[k] != 0:
                    is_nonzero[i] = True
                    break
    return mask


def may_repeat_columns(CsrView rows, Py_ssize_t start, Py_ssize_t stop):
    """Return whether a row in `range(start, stop)` may store a column twice. False positives are possible.

    The check takes a tenth of the time of sorting the indices.
    """
    cdef Py_ssize_t table_size = min(1 << int(rows.n_features).bit_length(), MAX_MARKER_TABLE_SIZE)
    cdef Py_ssize_t column_mask = table_size - 1
    # For each column, the marker of the last row that stored it.
    cdef int32_t[::1] markers = np.zeros(table_size, np.int32)
    cdef Py_ssize_t i, k, row_marker
    cdef bint has_repeat = False
    cdef bint is_unsorted
    cdef SparseRow row
    with nogil:
        for i in range(start, stop):
            row = rows.get_row(i)
            is_unsorted = False
            for k in range(1, row.n_values):
                is_unsorted |= row.columns[k] <= row.columns[k - 1]
            if not is_unsorted:
                continue
            row_marker = i - start + 1
            for k in range(row.n_values):
                has_repeat |= markers[row.columns[k] & column_mask] == row_marker
                markers[row.columns[k] & column_mask] = row_marker
    return has_repeat


def copy_with_sorted_indices(CsrView rows, double[::1] values, int32_t[::1] columns, Py_ssize_t start, Py_ssize_t stop):
    """Copy the rows in `range(start, stop)` to the same offsets of `values` and `columns`, each sorted by column."""
    cdef Buffer scratch = Buffer(0)
    cdef Py_ssize_t i, j, k, offset, rank
    cdef int64_t keys[MAX_RANK_SORT_SIZE]
    cdef KeyIndexPair* entries
    cdef SparseRow row
    with nogil:
        for i in range(start, stop):
            row = rows.get_row(i)
            offset = rows.indptr[i]
            if row.n_values <= MAX_RANK_SORT_SIZE:
                # Adding k makes the keys of repeated columns distinct.
                for k in range(row.n_values):
                    keys[k] = <int64_t>row.columns[k] * MAX_RANK_SORT_SIZE + k
                for k in range(row.n_values):
                    rank = 0
                    for j in range(row.n_values):
                        rank += <uint64_t>(keys[j] - keys[k]) >> 63  # The sign bit: keys[j] < keys[k].
                    values[offset + rank] = row.values[k]
                    columns[offset + rank] = row.columns[k]
                continue
            entries = <KeyIndexPair*>scratch.reserve(2 * row.n_values * sizeof(KeyIndexPair))
            for k in range(row.n_values):
                entries[k] = KeyIndexPair(row.values[k], row.columns[k])
            sort_by_row(entries, row.n_values, entries + row.n_values)
            for k in range(row.n_values):
                values[offset + k] = entries[k].key
                columns[offset + k] = entries[k].index


def normalize_row_range(CsrView rows, const double[::1] weights, double[::1] out, double[::1] norms, Py_ssize_t start,
                        Py_ssize_t stop):
    """Scale the rows in `range(start, stop)` to L2 norm 1, and write their previous norms to `norms`.

    `out` receives the values, at the offsets that they have in the matrix. Columns are first multiplied by `weights`,
    unless that is None. A row of zeros is unchanged.
    """
    cdef Py_ssize_t i, k
    cdef double squared_norm, scale, norm
    cdef double* normalized = NULL
    cdef SparseRow row
    with nogil:
        for i in range(start, stop):
            row = rows.get_row(i)
            squared_norm = 0
            scale = 1
            if row.n_values:
                normalized = &out[row.values - &rows.values[0]]
            for k in range(row.n_values):
                normalized[k] = row.values[k] if weights is None else row.values[k] * weights[row.columns[k]]
                squared_norm += normalized[k] * normalized[k]
            if not MIN_SAFE_SQUARED_NORM < squared_norm < MAX_SAFE_SQUARED_NORM:
                # Divide by the largest magnitude, and sum again.
                squared_norm = 0
                scale = 0
                for k in range(row.n_values):
                    scale = max(scale, fabs(normalized[k]))
                if scale != 0:
                    for k in range(row.n_values):
                        normalized[k] /= scale
                        squared_norm += normalized[k] * normalized[k]
            norm = sqrt(squared_norm)
            norms[i] = norm * scale
            if squared_norm != 0:
                for k in range(row.n_values):
                    normalized[k] /= norm
