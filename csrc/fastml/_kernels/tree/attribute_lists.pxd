from libc.stdint cimport uint64_t

from fastml._kernels.core.sorting cimport KeyIndexPair
from fastml._kernels.tree.params cimport TreeParams


cdef void build_list_from_pairs(const TreeParams* params, KeyIndexPair* pairs, Py_ssize_t n_entries,
                                uint64_t* entries) noexcept nogil
