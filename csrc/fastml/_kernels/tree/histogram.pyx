"""The search of a node's histogram of class counts for the best threshold or the best subset of categories."""
from libc.math cimport INFINITY

from fastml._kernels.core.simd cimport find_lowest_bit
from fastml._kernels.core.sorting cimport sort_entries
from fastml._kernels.tree.params cimport get_rank
from fastml._kernels.tree.splitter cimport (
    MISSING_LEFT, MISSING_RIGHT, NO_MISSING, compute_split_cost, reset_scan, update_best_split
)

cdef enum:
    MAX_EXHAUSTIVE_CATEGORIES = 10  # The exhaustive search is O(2^n_categories).
    MAX_GREEDY_CATEGORIES = 128     # The greedy search is O(n_categories^2).
    WORK_PER_CANCELLATION_CHECK = 1 << 23  # In class counts read.


cdef void build_histogram(const TreeParams* params, Histogram* histogram, const uint64_t* entries,
                          Py_ssize_t n_entries) noexcept nogil:
    """Add a node's next sorted `entries` to `histogram`. The rank of each entry is its bin index."""
    cdef Py_ssize_t i, bin_index
    for i in range(n_entries):
        bin_index = get_rank(params, entries[i])
        if histogram.n_nonempty == 0 or histogram.nonempty_bins[histogram.n_nonempty - 1] != bin_index:
            histogram.nonempty_bins[histogram.n_nonempty] = bin_index
            histogram.n_nonempty += 1
        add_to_bin(params, histogram.bins + bin_index * get_bin_stride(params), entries[i])


cdef void clear_histogram(const SplitterState* splitter, Histogram* histogram) noexcept nogil:
    """Reset `histogram` to zero, writing only the nonempty bins and the classes that occur in the node."""
    cdef Py_ssize_t i, j
    cdef Py_ssize_t bin_stride = get_bin_stride(splitter.params)
    cdef double* bin_counts
    for i in range(histogram.n_nonempty):
        bin_counts = histogram.bins + histogram.nonempty_bins[i] * bin_stride
        bin_counts[bin_stride - 1] = 0
        for j in range(splitter.n_present_classes):
            bin_counts[splitter.present_classes[j]] = 0
    histogram.n_nonempty = 0


cdef inline void move_bin_left(SplitterState* splitter, const Histogram* histogram, Py_ssize_t bin_index,
                               double sign) noexcept nogil:
    """Move the rows of a bin to the left child if `sign` is 1, or back to the right child if it is -1."""
    cdef const double* bin_counts = histogram.bins + bin_index * get_bin_stride(splitter.params)
    cdef Py_ssize_t i, label
    cdef double bin_weight = 0
    for i in range(splitter.n_present_classes):
        label = splitter.present_classes[i]
        splitter.left_counts[label] += sign * bin_counts[label]
        bin_weight += bin_counts[label]
    cdef double n_rows = bin_weight if splitter.params.weights == NULL else bin_counts[splitter.params.n_classes]
    splitter.n_left += <Py_ssize_t>(sign * n_rows)


cdef void find_threshold_split(SplitterState* splitter, const Histogram* histogram, int32_t missing_bin) noexcept nogil:
    """Find the best threshold of a binned feature, evaluating the splits in the same order as `scan_feature`.

    `missing_bin` is the last bin if the feature has missing values, and otherwise -1.
    """
    cdef const int32_t* bins = histogram.nonempty_bins
    cdef bint has_missing = bins[histogram.n_nonempty - 1] == missing_bin
    cdef Py_ssize_t i
    splitter.missing_direction = MISSING_RIGHT if has_missing else NO_MISSING
    for i in range(histogram.n_nonempty - 1):
        move_bin_left(splitter, histogram, bins[i], 1)
        update_best_split(splitter, bins[i], bins[i], -1 if bins[i + 1] == missing_bin else bins[i + 1])
    if has_missing:
        reset_scan(splitter, MISSING_LEFT)
        move_bin_left(splitter, histogram, missing_bin, 1)
        for i in range(histogram.n_nonempty - 2):
            move_bin_left(splitter, histogram, bins[i], 1)
            update_best_split(splitter, bins[i], bins[i], bins[i + 1])
    splitter.best.is_nonconstant = histogram.n_nonempty > 1


cdef void find_split_by_class_ratio(SplitterState* splitter, Histogram* histogram, Py_ssize_t label) noexcept nogil:
    """Sort the categories by their fraction of class `label`, and evaluate each prefix. For 2 classes this is exact."""
    cdef Py_ssize_t i, j
    cdef Py_ssize_t best_prefix_length = 0
    cdef const double* bin_counts
    cdef double bin_weight
    for i in range(histogram.n_nonempty):
        bin_counts = histogram.bins + histogram.nonempty_bins[i] * get_bin_stride(splitter.params)
        bin_weight = 0
        for j in range(splitter.n_present_classes):
            bin_weight += bin_counts[splitter.present_classes[j]]
        histogram.sorted_bins[i] = KeyIndexPair(bin_counts[label] / bin_weight, histogram.nonempty_bins[i])
    sort_entries(histogram.sorted_bins, histogram.n_nonempty, histogram.sorted_bins + histogram.n_nonempty)
    reset_scan(splitter, NO_MISSING)
    for i in range(1, histogram.n_nonempty):
        move_bin_left(splitter, histogram, histogram.sorted_bins[i - 1].index, 1)
        if update_best_split(splitter, 0, 0, 0):
            best_prefix_length = i
    if best_prefix_length:
        for i in range(histogram.n_nonempty):
            histogram.goes_right[histogram.sorted_bins[i].index] = i >= best_prefix_length


cdef void find_split_exhaustive(SplitterState* splitter, Histogram* histogram) noexcept nogil:
    """Evaluate every subset of the categories in Gray code order, in which each step moves one category."""
    cdef Py_ssize_t i, step
    cdef Py_ssize_t left_mask = 0
    cdef Py_ssize_t best_left_mask = 0
    for step in range(1, <Py_ssize_t>1 << (histogram.n_nonempty - 1)):
        i = find_lowest_bit(step)
        left_mask ^= 1 << i
        move_bin_left(splitter, histogram, histogram.nonempty_bins[i], 1 if (left_mask >> i) & 1 else -1)
        if update_best_split(splitter, 0, 0, 0):
            best_left_mask = left_mask
    for i in range(histogram.n_nonempty):
        histogram.goes_right[histogram.nonempty_bins[i]] = not (best_left_mask >> i) & 1


cdef void find_split_greedy(SplitterState* splitter, Histogram* histogram) noexcept nogil:
    """Move the best remaining category left until the cost stops decreasing.

    While every move leaves a child too small, the first remaining category is moved.
    """
    cdef Py_ssize_t i, category, best_category, _step
    cdef double cost, min_cost
    for i in range(histogram.n_nonempty):
        histogram.goes_right[histogram.nonempty_bins[i]] = True
    for _step in range(histogram.n_nonempty - 1):
        best_category = -1
        min_cost = INFINITY
        for i in range(histogram.n_nonempty):
            category = histogram.nonempty_bins[i]
            if histogram.goes_right[category]:
                move_bin_left(splitter, histogram, category, 1)
                cost = compute_split_cost(splitter)
                move_bin_left(splitter, histogram, category, -1)
                if best_category < 0 or cost < min_cost:
                    best_category = category
                    min_cost = cost
        move_bin_left(splitter, histogram, best_category, 1)
        if not update_best_split(splitter, 0, 0, 0) and splitter.best.cost < INFINITY:
            return
        histogram.goes_right[best_category] = False


cdef inline int add_work(CancellationCheck* cancellation, Py_ssize_t work) except -1 nogil:
    cancellation.work += work
    if cancellation.work > WORK_PER_CANCELLATION_CHECK:
        cancellation.work = 0
        with gil:
            (<object>cancellation.check_cancelled)()
    return 0


cdef int find_categorical_split(SplitterState* splitter, Histogram* histogram,
                                CancellationCheck* cancellation) except -1 nogil:
    """Find the best subset of the node's categories, and store it in `histogram.goes_right`."""
    cdef Py_ssize_t i
    cdef Py_ssize_t histogram_size = histogram.n_nonempty * splitter.n_present_classes
    if histogram.n_nonempty < 2:
        return 0
    if splitter.n_present_classes == 2:
        find_split_by_class_ratio(splitter, histogram, splitter.present_classes[0])
    elif histogram.n_nonempty <= MAX_EXHAUSTIVE_CATEGORIES:
        find_split_exhaustive(splitter, histogram)
        add_work(cancellation, splitter.n_present_classes << histogram.n_nonempty)
    elif histogram.n_nonempty <= MAX_GREEDY_CATEGORIES:
        find_split_greedy(splitter, histogram)
        add_work(cancellation, histogram_size * histogram.n_nonempty)
    else:
        for i in range(splitter.n_present_classes):
            find_split_by_class_ratio(splitter, histogram, splitter.present_classes[i])
            add_work(cancellation, histogram_size)
    splitter.best.is_nonconstant = True
    return 0
