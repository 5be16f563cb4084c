from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, uint8_t, uint64_t

from fastml._kernels.core.sorting cimport KeyIndexPair
from fastml._kernels.tree.params cimport TreeParams, get_label, get_weight
from fastml._kernels.tree.splitter cimport SplitterState


# One node's class counts for each bin or category of one feature. With weights, each bin ends with its row count.
cdef struct Histogram:
    double* bins
    int32_t* nonempty_bins  # In increasing order.
    Py_ssize_t n_nonempty
    KeyIndexPair* sorted_bins  # Scratch for two pairs per bin.
    uint8_t* goes_right        # For each bin, its direction in the best categorical split.


# Calls `check_cancelled`, a borrowed reference, whenever categorical searches have done enough work.
cdef struct CancellationCheck:
    PyObject* check_cancelled
    Py_ssize_t work


cdef void find_threshold_split(SplitterState* splitter, const Histogram* histogram, int32_t missing_bin) noexcept nogil
cdef int find_categorical_split(SplitterState* splitter, Histogram* histogram,
                                CancellationCheck* cancellation) except -1 nogil
cdef void build_histogram(const TreeParams* params, Histogram* histogram, const uint64_t* entries,
                          Py_ssize_t n_entries) noexcept nogil
cdef void clear_histogram(const SplitterState* splitter, Histogram* histogram) noexcept nogil


cdef inline void add_to_bin(const TreeParams* params, double* bin_counts, uint64_t entry) noexcept nogil:
    bin_counts[get_label(params, entry)] += get_weight(params, entry)
    if params.weights != NULL:
        bin_counts[params.n_classes] += 1


cdef inline Py_ssize_t get_bin_stride(const TreeParams* params) noexcept nogil:
    return params.n_classes + (params.weights != NULL)


cdef inline void export_category_directions(const Histogram* histogram, int32_t* directions) noexcept nogil:
    """Write `2 * category + goes_right` to `directions` for each category that occurs in the node."""
    cdef Py_ssize_t i
    cdef int32_t category
    for i in range(histogram.n_nonempty):
        category = histogram.nonempty_bins[i]
        directions[i] = 2 * category + histogram.goes_right[category]
