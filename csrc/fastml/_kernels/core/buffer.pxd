cdef class Buffer:
    cdef void* allocation  # The pointer to free.
    cdef char* data        # The first cache line boundary in `allocation`.
    cdef size_t capacity

    cdef char* reserve(self, size_t n_bytes) except NULL nogil


cdef class Arena:
    cdef list arrays

    cdef void* allocate_zeros(self, Py_ssize_t n_bytes) except NULL
