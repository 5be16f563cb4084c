from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from fastml._kernels.tree.params cimport TreeParams, get_row_index


cdef enum MissingDirection:
    NO_MISSING, MISSING_LEFT, MISSING_RIGHT


# The best split of one node by one feature.
cdef struct SplitRecord:
    double cost              # The sum of the children's weighted impurities, or infinity if there is no valid split.
    uint64_t threshold_rank  # The largest rank that goes left.
    # The row indices, or the bins, of the values adjacent to the threshold. `right_index` is -1 if only missing
    # values go right.
    int64_t left_index, right_index
    MissingDirection missing_direction
    bint is_nonconstant


# The state of the split search in one node, during the scan of one feature.
cdef struct SplitterState:
    const TreeParams* params
    const double* class_counts
    int32_t* present_classes  # The classes with a positive count in the node.
    Py_ssize_t n_present_classes
    int64_t n_rows
    double weight
    double tolerance          # An upper bound on the rounding error of a cost.
    double* left_counts       # The class counts of the rows scanned so far.
    double* lookahead_counts  # Scratch of the same length.
    int64_t n_left
    uint64_t last_entry       # The entry that was last moved left.
    Py_ssize_t skip_size      # The number of entries to try to skip at once.
    MissingDirection missing_direction
    double best_cost_bound    # A split with a higher cost cannot be selected.
    SplitRecord best


cdef void reset_node(SplitterState* splitter, const TreeParams* params, const double* class_counts,
                     int64_t n_rows) noexcept nogil
cdef void reset_feature(SplitterState* splitter) noexcept nogil
cdef void reset_scan(SplitterState* splitter, MissingDirection missing_direction) noexcept nogil
cdef double compute_split_cost(const SplitterState* splitter) noexcept nogil
cdef bint update_best_split(SplitterState* splitter, uint64_t threshold_rank, int64_t left_index,
                            int64_t right_index) noexcept nogil
cdef void count_classes(const TreeParams* params, const uint64_t* entries, Py_ssize_t n_entries,
                        double* class_counts) noexcept nogil
cdef void scan_entries(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries) noexcept nogil
cdef void scan_feature(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries, Py_ssize_t n_negative,
                       uint64_t zero_entry) noexcept nogil
cdef void sample_splits(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries) noexcept nogil


cdef inline bint rank_goes_right(const TreeParams* params, const SplitRecord* split, uint64_t rank) noexcept nogil:
    """Return whether `split` sends a value of the given `rank` to the right child."""
    return (rank > split.threshold_rank) & ((rank != params.missing_rank) | (split.missing_direction != MISSING_LEFT))


cdef inline Py_ssize_t partition_entries(const TreeParams* params, const uint8_t* goes_right, uint64_t* entries,
                                         Py_ssize_t n_entries, uint64_t* scratch) noexcept nogil:
    """Stably move the `entries` whose rows are set in `goes_right` to the end, and return the number of the others."""
    cdef Py_ssize_t i
    cdef Py_ssize_t n_right = 0
    cdef TreeParams local_params = params[0]  # A copy cannot alias the stores below, so it stays in registers.
    cdef uint64_t entry
    for i in range(n_entries):
        entry = entries[i]
        entries[i - n_right] = entry
        scratch[n_right] = entry
        n_right += goes_right[get_row_index(&local_params, entry)]
    memcpy(entries + n_entries - n_right, scratch, n_right * sizeof(uint64_t))
    return n_entries - n_right
