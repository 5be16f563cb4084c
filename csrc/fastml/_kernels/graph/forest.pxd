cimport cython
from libc.stdint cimport int32_t, int64_t


@cython.final
cdef class BoruvkaForest:
    cdef readonly Py_ssize_t n_components
    # Per point: the key that breaks ties between edges of equal length.
    cdef const int64_t[::1] keys
    # Per point: its component, in range(n_components).
    cdef readonly int32_t[::1] components
    # Per point: the nearest point in another component, or -1 if that is unknown.
    cdef readonly int32_t[::1] nearest_external
    # Per point: the distance to `nearest_external`, or a lower bound on that distance if it is -1.
    cdef readonly double[::1] candidate_distances
    # Per component: the length of one of its outgoing edges, or infinity. Threads lower it without a lock, because
    # the length of any outgoing edge is a valid bound.
    cdef readonly double[::1] upper_bounds
    # Per component before the last merge: its label after that merge.
    cdef int32_t[::1] new_labels
    # The first n_points - n_components rows are the edges that have been added.
    cdef readonly int64_t[:, ::1] edges

    cdef bint edge_precedes(self, Py_ssize_t point_a, Py_ssize_t point_b) noexcept nogil
