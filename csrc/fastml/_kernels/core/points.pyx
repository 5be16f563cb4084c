"""A view of an array of any real dtype and layout as float64 points of a metric."""
cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

from fastml._kernels.core.arithmetic cimport ceil_div
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport DTYPE_F32, DTYPE_F64, NORM_L2, simd

import numpy as np

# Maps each supported dtype to its value in the Dtype enum of simd.h.
DTYPES = {np.dtype(name): code for code, name in enumerate("u1 u2 u4 u8 i1 i2 i4 i8 f4 f8".split())}
DTYPES[np.dtype(bool)] = DTYPES[np.dtype("u1")]

cdef enum:
    MAX_PREFETCH_BYTES = 512  # Beyond this offset in a row, the hardware prefetcher takes over.


@cython.final
cdef class Points:
    """The rows of `array`, or those whose indices are in `rows`, as points of `metric`.

    If `groups` is given, as (duplicate_indices, duplicate_offsets), each group of identical rows is one point.
    """

    def __init__(self, array, Metric metric, groups=None, rows=None):
        cdef Py_buffer view
        cdef const int64_t[::1] duplicate_indices, duplicate_offsets, row_indices
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        self.data = <const char*>view.buf
        self.n_points = view.shape[0]
        self.row_stride = view.strides[0]
        self.column_stride = view.strides[1]
        if self.column_stride == view.itemsize:
            self.last_prefetch_offset = min(view.shape[1] * view.itemsize - 1, <Py_ssize_t>MAX_PREFETCH_BYTES)
        else:
            self.last_prefetch_offset = 0
        PyBuffer_Release(&view)
        self.array = array
        self.metric = metric
        self.groups = groups
        self.dtype = DTYPES[array.dtype]
        self.is_contiguous_float64 = self.dtype == DTYPE_F64 and self.column_stride == sizeof(double)
        self.is_contiguous_float32 = (
            self.dtype == DTYPE_F32 and self.column_stride == sizeof(float) and metric.norm == NORM_L2
            and not metric.has_embedding
        )
        if groups is not None:
            duplicate_indices, duplicate_offsets = groups
            self.duplicate_indices = &duplicate_indices[0]
            self.duplicate_offsets = &duplicate_offsets[0]
            # The first row of each group represents it.
            group_offsets = groups[1][:duplicate_offsets.shape[0] - 1]
            rows = groups[0][group_offsets]
        if rows is not None:
            row_indices = rows
            self.rows = rows
            self.row_indices = &row_indices[0]
            self.n_points = row_indices.shape[0]

    def select(self, indices):
        """Return a view of the points at `indices`, in that order."""
        return Points(self.array, self.metric, None, indices if self.rows is None else self.rows[indices])

    def get_rows(self, indices=slice(None)):
        """Return the rows of the points at `indices`, in their original dtype and without the embedding."""
        return self.array[indices if self.rows is None else self.rows[indices]]

    cdef const double* load(self, Py_ssize_t index, double* scratch) noexcept nogil:
        """Return a pointer to point `index`, in `array` or in `scratch`, which has capacity for 2 * n_dims values."""
        cdef const double* row = <const double*>self.get_row_address(index)
        if not self.is_contiguous_float64:
            simd.convert_to_float64(<const char*>row, self.column_stride, self.dtype, self.metric.n_features, scratch)
            row = scratch
        if not self.metric.has_embedding:
            return row
        self.metric.embed_row(row, scratch)
        return scratch

    def copy_to(self, double[:, :] out, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t step=1):
        """Write the points in range(start, stop, step) to consecutive rows of `out`."""
        cdef Py_ssize_t i, j
        cdef Py_ssize_t n_dims = self.metric.n_dims
        cdef Buffer scratch = Buffer(2 * n_dims * sizeof(double))
        cdef const double* point
        with nogil:
            for i in range(ceil_div(stop - start, step)):
                point = self.load(start + i * step, <double*>scratch.data)
                for j in range(n_dims):
                    out[i, j] = point[j]
