from libc.stdint cimport int64_t

from fastml._kernels.core.encoding cimport Encoding
from fastml._kernels.core.simd cimport TileContext
from fastml._kernels.search.reducer cimport QueryState, Reducer


# The point indices of consecutive panel rows: `ids[start:]` or, if `ids` is NULL, the integers from `start`.
cdef struct IdRange:
    Py_ssize_t start
    const int64_t* ids
    bint may_repeat  # Whether some of the points may already be candidates of a query.


cdef int scan_block(
    Reducer reducer, QueryState** states, Encoding encoding, TileContext* context, IdRange id_range
) except -1 nogil
