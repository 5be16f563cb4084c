"""Memory that is aligned to a cache line."""
from libc.stdint cimport SIZE_MAX
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

import math

import numpy as np

cdef enum:
    CACHE_LINE_BYTES = 64
    MIN_HUGE_PAGE_BYTES = 4 << 20  # The size from which numpy requests huge pages.


cdef extern from * nogil:
    """
    #include <sys/mman.h>
    /* Request huge pages for an allocation, as numpy does. Faulting in small pages takes several times as long. */
    static void advise_huge_pages(char *start, size_t n_bytes) {
    #ifdef MADV_HUGEPAGE
        const size_t page_bytes = 4096;
        madvise(start + (-(size_t)start & (page_bytes - 1)), n_bytes - page_bytes, MADV_HUGEPAGE);
    #endif
    }
    """
    void advise_huge_pages(char* start, size_t n_bytes)


def aligned_zeros(shape, dtype=np.float64):
    """Return a zero-filled array of `shape` and `dtype` that is aligned to a cache line."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(n_bytes + CACHE_LINE_BYTES, np.uint8)
    offset = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[offset:][:n_bytes].view(dtype).reshape(shape)


cdef class Buffer:
    """A growable block of at least `n_bytes` uninitialized bytes, which is freed with this object."""

    def __cinit__(self, size_t n_bytes):
        self.reserve(n_bytes)

    cdef char* reserve(self, size_t n_bytes) except NULL nogil:
        """Grow the capacity to at least `n_bytes`, preserving the contents, and return `data`."""
        cdef char* allocation
        cdef char* data
        if n_bytes <= self.capacity and self.data != NULL:
            return self.data
        n_bytes = max(n_bytes, self.capacity + self.capacity // 2)
        allocation = <char*>malloc(n_bytes + CACHE_LINE_BYTES) if n_bytes < SIZE_MAX // 2 else NULL
        if allocation == NULL:
            with gil:
                raise MemoryError(f"Could not allocate {n_bytes} bytes of working memory.")
        if n_bytes >= MIN_HUGE_PAGE_BYTES:
            advise_huge_pages(allocation, n_bytes)
        data = allocation + (-<size_t>allocation & (CACHE_LINE_BYTES - 1))
        if self.capacity:
            memcpy(data, self.data, self.capacity)
        free(self.allocation)
        self.allocation = allocation
        self.data = data
        self.capacity = n_bytes
        return data

    def __dealloc__(self):
        free(self.allocation)


cdef class Arena:
    """An allocator whose allocations are all freed with this object."""

    def __cinit__(self):
        self.arrays = []

    cdef void* allocate_zeros(self, Py_ssize_t n_bytes) except NULL:
        """Allocate `n_bytes` zero-filled bytes. The pointer is valid even if `n_bytes` is 0."""
        cdef unsigned char[::1] memory = aligned_zeros((n_bytes + 1,), np.uint8)
        self.arrays.append(memory)
        return &memory[0]
