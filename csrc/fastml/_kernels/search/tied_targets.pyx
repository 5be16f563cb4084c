"""Sums of the targets of the rows that a `TieReducer` reports."""
cimport cython
from libc.stdint cimport int64_t

import numpy as np

from fastml._kernels.sparse.rows cimport CsrView, SparseRow


@cython.final
@cython.internal
cdef class RowAccumulator:
    """Fills the `values` and `columns` of a CSR matrix whose rows are sums of sparse rows."""
    cdef double[::1] values
    cdef int64_t[::1] columns
    cdef int64_t[::1] entry_of_column  # The 1-based index of each column's latest entry.
    cdef Py_ssize_t row_start, n_entries

    def __init__(self, values, columns, Py_ssize_t n_columns):
        self.values = values
        self.columns = columns
        self.entry_of_column = np.zeros(n_columns, np.int64)

    cdef inline void add_row(self, SparseRow row, double factor) noexcept nogil:
        """Add `factor * row` to the current row."""
        cdef Py_ssize_t i, column
        for i in range(row.n_values):
            column = row.columns[i]
            if self.entry_of_column[column] <= self.row_start:
                self.values[self.n_entries] = 0
                self.columns[self.n_entries] = column
                self.n_entries += 1
                self.entry_of_column[column] = self.n_entries
            self.values[self.entry_of_column[column] - 1] += factor * row.values[i]

    cdef inline Py_ssize_t end_row(self) noexcept nogil:
        """Remove the zeros of the current row, begin the next, and return the number of entries so far."""
        cdef Py_ssize_t entry
        for entry in range(self.row_start, self.n_entries):
            self.entry_of_column[self.columns[entry]] = 0
            self.values[self.row_start] = self.values[entry]
            self.columns[self.row_start] = self.columns[entry]
            self.row_start += self.values[entry] != 0
        self.n_entries = self.row_start
        return self.n_entries


def sum_omitted_targets(
    CsrView row_targets, CsrView group_targets, const double[:, ::1] distances, const int64_t[:, ::1] indices,
    const int64_t[::1] self_rows, const int64_t[:, ::1] tied_points, const int64_t[::1] n_tied_points,
):
    """Return the CSR (data, indices, indptr) of each query's sum of `row_targets` over its omitted tied rows.

    The last five arguments are those of a `TieReducer`. `group_targets` holds the sum for each point of merged
    duplicates, or is None if each point is a row. A query whose points did not fit in `tied_points` gets an empty row.
    """
    cdef CsrView point_targets = row_targets if group_targets is None else group_targets
    cdef Py_ssize_t n_queries = indices.shape[0]
    cdef Py_ssize_t k = indices.shape[1]
    cdef Py_ssize_t capacity = 0
    cdef Py_ssize_t query, i, n_values
    with nogil:
        for query in range(n_queries):
            if 0 < n_tied_points[query] <= tied_points.shape[1]:
                # Subtracted rows can add columns in which the sum of their group is 0.
                n_values = 0 if self_rows is None else row_targets.get_row(self_rows[query]).n_values
                for i in range(k):
                    n_values += row_targets.get_row(indices[query, i]).n_values
                for i in range(n_tied_points[query]):
                    n_values += point_targets.get_row(tied_points[query, i]).n_values
                capacity += min(n_values, row_targets.n_features)

    values = np.empty(capacity)
    columns = np.empty(capacity, np.int64)
    offsets = np.zeros(n_queries + 1, np.int64)
    cdef int64_t[::1] offset_view = offsets
    cdef RowAccumulator sums = RowAccumulator(values, columns, row_targets.n_features)
    with nogil:
        for query in range(n_queries):
            if 0 < n_tied_points[query] <= tied_points.shape[1]:
                for i in range(n_tied_points[query]):
                    sums.add_row(point_targets.get_row(tied_points[query, i]), 1)
                # Merged points also contain the rows of the result, and at distance 0 the query's own row.
                if group_targets is not None:
                    for i in range(k):
                        if distances[query, i] == distances[query, k - 1]:
                            sums.add_row(row_targets.get_row(indices[query, i]), -1)
                    if self_rows is not None and distances[query, k - 1] == 0:
                        sums.add_row(row_targets.get_row(self_rows[query]), -1)
            offset_view[query + 1] = sums.end_row()
    return values[:sums.n_entries], columns[:sums.n_entries], offsets
