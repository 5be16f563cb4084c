cimport cython
from libc.stdint cimport int64_t

from fastml._kernels.core.simd cimport TREE_FANOUT, Norm


@cython.final
cdef class SpatialTree:
    cdef Norm norm
    cdef readonly Py_ssize_t depth, n_dims
    cdef readonly double[:, ::1] columns
    cdef readonly int64_t[::1] order
    cdef int64_t[::1] leaf_offsets
    cdef int64_t[::1] split_columns
    cdef double[::1] split_values
    cdef double[:, ::1] bound_blocks

    cdef inline Py_ssize_t get_node_start(self, Py_ssize_t node, Py_ssize_t level) noexcept nogil:
        """Return the offset of the first point of `node`, which is at `level`. It ends where `node + 1` starts."""
        return self.leaf_offsets[(node - (<Py_ssize_t>1 << level)) << (self.depth - level)]

    cdef inline double* get_radius_address(self, Py_ssize_t node) noexcept nogil:
        return &self.bound_blocks[node // TREE_FANOUT, node % TREE_FANOUT]

    cdef inline double* get_lower_address(self, Py_ssize_t node, Py_ssize_t column) noexcept nogil:
        """Return the address of the lower bound of the box of `node` in `column`."""
        return self.get_radius_address(node) + (2 * column + 1) * TREE_FANOUT

    cdef inline double* get_upper_address(self, Py_ssize_t node, Py_ssize_t column) noexcept nogil:
        """Return the address of the upper bound of the box of `node` in `column`."""
        return self.get_radius_address(node) + (2 * column + 2) * TREE_FANOUT

    cdef Py_ssize_t _find_max_spread_column(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef Py_ssize_t _partition_points(
        self, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t column, double pivot
    ) noexcept nogil
    cdef void _split_node(self, Py_ssize_t node, Py_ssize_t level) noexcept nogil
