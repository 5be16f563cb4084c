cimport cython
from libc.stdint cimport int64_t

from fastml._kernels.core.encoding cimport Encoding
from fastml._kernels.core.simd cimport TileContext


@cython.final
cdef class InvertedLists:
    cdef readonly Encoding encoding
    cdef const unsigned char[:, ::1] panels
    cdef const int64_t[::1] point_indices, offsets, panel_offsets
    cdef Py_ssize_t max_padded_size  # The rows of the longest list, with the padding of its last panel.
    cdef bint has_overlap

    cdef void select_list(self, TileContext* context, Py_ssize_t list_index) noexcept nogil
