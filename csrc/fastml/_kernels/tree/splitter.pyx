"""The scan of a sorted attribute list for a node's best threshold, shared by all growth algorithms.

Only `compute_split_cost` decides between splits, and it reads only exact class counts. Bounds and running sums only
skip splits that cannot be the best, so the result does not depend on how the entries are batched.
"""
from libc.math cimport INFINITY, fabs, log

from fastml._kernels.tree.params cimport (
    compute_impurity_term, compute_weighted_impurity, get_label, get_rank, get_row_index, get_weight,
    have_different_ranks, is_missing
)

cdef enum:
    MIN_SKIP_SIZE = 12
    MAX_SKIP_SIZE = 4096
    # A skip test is O(n_classes), so each class, up to this many, adds one entry to the minimum skip size.
    MAX_CLASSES_IN_SKIP_SIZE = 200
    INITIAL_SKIP_DIVISOR = 8  # The first skip of a scan covers n_rows / 8 entries.
    N_SAMPLED_SPLITS = 16
    MAX_PACKED_LABEL_BITS = 3  # One register holds a one-byte counter for each of 2^3 classes.
    MAX_PACKED_COUNT = 255

# Bounds the rounding error of a cost, relative to the node's weight. Entropy multiplies it by a logarithmic factor.
cdef double RELATIVE_COST_TOLERANCE = 1e-11
cdef double ENTROPY_TOLERANCE_OFFSET = 40
# Bounds the rounding error of the running Gini sums, relative to the square of the node's weight.
cdef double RELATIVE_GINI_SUM_ERROR = 1e-13
# Replaces an infinite bound, whose product with a zero weight would be NaN.
cdef double MAX_FINITE_COST = 1e100


# The sum of impurity terms and the weight of each child.
cdef struct ChildSums:
    double left_terms, left_weight, right_terms, right_weight


cdef void reset_node(SplitterState* splitter, const TreeParams* params, const double* class_counts,
                     int64_t n_rows) noexcept nogil:
    """Start the search of a node with `n_rows` rows and the given `class_counts`.

    `present_classes`, `left_counts` and `lookahead_counts` must each have capacity for every class.
    """
    cdef Py_ssize_t label
    cdef double error_factor
    splitter.params = params
    splitter.class_counts = class_counts
    splitter.n_rows = n_rows
    splitter.n_present_classes = 0
    splitter.weight = 0
    for label in range(params.n_classes):
        splitter.present_classes[splitter.n_present_classes] = label
        splitter.n_present_classes += class_counts[label] > 0
        splitter.weight += class_counts[label]
    error_factor = ENTROPY_TOLERANCE_OFFSET + fabs(log(splitter.weight)) if params.uses_entropy else 1
    splitter.tolerance = RELATIVE_COST_TOLERANCE * splitter.weight * error_factor
    splitter.best_cost_bound = INFINITY


cdef void reset_feature(SplitterState* splitter) noexcept nogil:
    """Start the search of the node's next feature."""
    splitter.best = SplitRecord(INFINITY, 0, 0, 0, NO_MISSING, False)
    # Feature sampling can exclude the features searched so far, so their costs are not a valid bound.
    if splitter.params.max_features:
        splitter.best_cost_bound = INFINITY
    reset_scan(splitter, NO_MISSING)


cdef void reset_scan(SplitterState* splitter, MissingDirection missing_direction) noexcept nogil:
    """Move every row back to the right child, keeping the best split. Later splits record `missing_direction`."""
    cdef Py_ssize_t i
    for i in range(splitter.n_present_classes):
        splitter.left_counts[splitter.present_classes[i]] = 0
    splitter.n_left = 0
    splitter.last_entry = 0
    splitter.missing_direction = missing_direction
    splitter.skip_size = splitter.n_rows // INITIAL_SKIP_DIVISOR


cdef inline void compute_child_sums(const SplitterState* splitter, const double* left_counts,
                                    const double* excluded_counts, ChildSums* sums) noexcept nogil:
    """Fill `sums` for a left child of `left_counts` and a right child of the node's counts minus `excluded_counts`."""
    cdef Py_ssize_t i, label
    cdef double right_count
    cdef double left_terms = 0
    cdef double left_weight = 0
    cdef double right_terms = 0
    cdef double right_weight = 0
    for i in range(splitter.n_present_classes):
        label = splitter.present_classes[i]
        right_count = splitter.class_counts[label] - excluded_counts[label]
        left_terms += compute_impurity_term(splitter.params, left_counts[label])
        left_weight += left_counts[label]
        right_terms += compute_impurity_term(splitter.params, right_count)
        right_weight += right_count
    sums[0] = ChildSums(left_terms, left_weight, right_terms, right_weight)


cdef inline double sum_child_impurities(const TreeParams* params, const ChildSums* sums) noexcept nogil:
    return (
        compute_weighted_impurity(params, sums.left_terms, sums.left_weight)
        + compute_weighted_impurity(params, sums.right_terms, sums.right_weight)
    )


cdef double compute_split_cost(const SplitterState* splitter) noexcept nogil:
    """Return the cost of the split at the current scan position, or infinity if a child would be too small."""
    cdef const TreeParams* params = splitter.params
    cdef ChildSums sums
    if min(splitter.n_left, splitter.n_rows - splitter.n_left) < params.min_samples_leaf:
        return INFINITY
    compute_child_sums(splitter, splitter.left_counts, splitter.left_counts, &sums)
    if min(sums.left_weight, sums.right_weight) < params.min_weight_leaf:
        return INFINITY
    return sum_child_impurities(params, &sums)


cdef bint update_best_split(SplitterState* splitter, uint64_t threshold_rank, int64_t left_index,
                            int64_t right_index) noexcept nogil:
    """Record the current split if it costs less than every earlier one of this feature, and return whether it does."""
    cdef double cost = compute_split_cost(splitter)
    if not cost < splitter.best.cost:
        return False
    splitter.best = SplitRecord(cost, threshold_rank, left_index, right_index, splitter.missing_direction, True)
    splitter.best_cost_bound = min(splitter.best_cost_bound, cost)
    return True


cdef inline void evaluate_split_before(SplitterState* splitter, uint64_t entry) noexcept nogil:
    """Evaluate the split between `last_entry` and `entry`."""
    cdef const TreeParams* params = splitter.params
    cdef uint64_t last_entry = splitter.last_entry
    cdef int64_t right_index = -1 if is_missing(params, entry) else get_row_index(params, entry)
    update_best_split(splitter, get_rank(params, last_entry), get_row_index(params, last_entry), right_index)


cdef void count_classes(const TreeParams* params, const uint64_t* entries, Py_ssize_t n_entries,
                        double* class_counts) noexcept nogil:
    """Add the weight of each of the `entries` to its class in `class_counts`."""
    cdef Py_ssize_t i, block_size
    cdef uint64_t label_mask, packed_counts
    cdef uint64_t n_positive = 0
    if params.label_bits == 1 and params.weights == NULL:
        for i in range(n_entries):
            n_positive += entries[i] & 1
        class_counts[0] += n_entries - n_positive
        class_counts[1] += n_positive
    elif params.label_bits <= MAX_PACKED_LABEL_BITS and params.weights == NULL:
        # One byte per class in a register, so that repeated increments of one class have no memory dependency.
        label_mask = (1 << params.label_bits) - 1
        while n_entries:
            packed_counts = 0
            block_size = min(n_entries, MAX_PACKED_COUNT)
            for i in range(block_size):
                packed_counts += <uint64_t>1 << (8 * (entries[i] & label_mask))
            for i in range(params.n_classes):
                class_counts[i] += (packed_counts >> (8 * i)) & 0xFF
            entries += block_size
            n_entries -= block_size
    else:
        for i in range(n_entries):
            class_counts[get_label(params, entries[i])] += get_weight(params, entries[i])


cdef inline double get_padded_cost_bound(const SplitterState* splitter) noexcept nogil:
    return min(splitter.best_cost_bound, MAX_FINITE_COST) + splitter.tolerance


cdef void evaluate_splits(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries) noexcept nogil:
    """Evaluate the split before each of the `entries`, and move them left.

    Running sums estimate each cost in constant time. Only a split whose estimate is within the bound is computed
    exactly.
    """
    cdef TreeParams params = splitter.params[0]
    cdef ChildSums sums
    compute_child_sums(splitter, splitter.left_counts, splitter.left_counts, &sums)
    # The Gini sums are biased upward by more than their rounding error, so that no cost is overestimated.
    cdef double bias = 0 if params.uses_entropy else RELATIVE_GINI_SUM_ERROR * splitter.weight * splitter.weight
    cdef double left_terms = sums.left_terms + bias
    cdef double right_terms = sums.right_terms + bias
    cdef double left_weight = sums.left_weight
    cdef double cost_bound = get_padded_cost_bound(splitter)
    cdef double weight, right_weight, left_count, right_count
    cdef uint64_t entry
    cdef uint64_t last_entry = splitter.last_entry
    cdef int64_t initial_n_left = splitter.n_left
    cdef Py_ssize_t i, label
    cdef bint is_candidate
    for i in range(n_entries):
        entry = entries[i]
        right_weight = splitter.weight - left_weight
        if params.uses_entropy:
            is_candidate = (
                compute_weighted_impurity(&params, left_terms, left_weight)
                + compute_weighted_impurity(&params, right_terms, right_weight)
            ) <= cost_bound
        else:
            # cost <= cost_bound, multiplied by both children's weights to avoid the divisions.
            is_candidate = left_terms * right_weight + right_terms * left_weight >= (
                (splitter.weight - cost_bound) * left_weight * right_weight
            )
        if is_candidate & have_different_ranks(&params, entry, last_entry):
            splitter.n_left = initial_n_left + i
            splitter.last_entry = last_entry
            evaluate_split_before(splitter, entry)
            cost_bound = get_padded_cost_bound(splitter)
        label = get_label(&params, entry)
        weight = get_weight(&params, entry)
        last_entry = entry
        left_count = splitter.left_counts[label]
        right_count = splitter.class_counts[label] - left_count
        left_terms += compute_impurity_term(&params, left_count + weight) - compute_impurity_term(&params, left_count)
        right_terms += (
            compute_impurity_term(&params, right_count - weight) - compute_impurity_term(&params, right_count)
        )
        splitter.left_counts[label] = left_count + weight
        left_weight += weight
    splitter.n_left = initial_n_left + n_entries
    splitter.last_entry = last_entry


cdef bint try_skip_block(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries) noexcept nogil:
    """Move all `entries` left if no split among them can be within the cost bound, and return whether they moved.

    The left child of each such split contains the current left child, and its right child contains the rows after
    the block. The impurities of those two sets are therefore a lower bound on its cost.
    """
    cdef const TreeParams* params = splitter.params
    cdef ChildSums sums
    cdef Py_ssize_t i, label
    for i in range(splitter.n_present_classes):
        label = splitter.present_classes[i]
        splitter.lookahead_counts[label] = splitter.left_counts[label]
    count_classes(params, entries, n_entries, splitter.lookahead_counts)
    if splitter.n_left == 0 or have_different_ranks(params, entries[n_entries - 1], splitter.last_entry):
        compute_child_sums(splitter, splitter.left_counts, splitter.lookahead_counts, &sums)
        if sum_child_impurities(params, &sums) <= splitter.best_cost_bound + splitter.tolerance:
            return False
    splitter.left_counts, splitter.lookahead_counts = splitter.lookahead_counts, splitter.left_counts
    splitter.n_left += n_entries
    splitter.last_entry = entries[n_entries - 1]
    return True


cdef void scan_entries(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries) noexcept nogil:
    """Continue the scan over the node's next sorted `entries`. The skip size grows on success, and else shrinks."""
    cdef Py_ssize_t block_size
    cdef Py_ssize_t min_block_size = MIN_SKIP_SIZE + min(splitter.n_present_classes, MAX_CLASSES_IN_SKIP_SIZE)
    while n_entries:
        block_size = max(min(splitter.skip_size, MAX_SKIP_SIZE), min_block_size)
        block_size = min(block_size, n_entries)
        if block_size >= min_block_size and try_skip_block(splitter, entries, block_size):
            splitter.skip_size = block_size + block_size // 2
        elif block_size >= 2 * min_block_size:
            splitter.skip_size = block_size // 4
            continue
        else:
            evaluate_splits(splitter, entries, block_size)
        entries += block_size
        n_entries -= block_size


cdef inline void scan_with_implicit_zeros(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries,
                                          Py_ssize_t n_negative, uint64_t zero_entry) noexcept nogil:
    """Scan the rest of the node: `entries`, with the rows that have no entry inserted after the first `n_negative`."""
    cdef Py_ssize_t i, label
    if splitter.n_left + n_entries < splitter.n_rows:
        scan_entries(splitter, entries, n_negative)
        evaluate_split_before(splitter, zero_entry)
        entries += n_negative
        n_entries -= n_negative
        for i in range(splitter.n_present_classes):
            splitter.lookahead_counts[splitter.present_classes[i]] = 0
        count_classes(splitter.params, entries, n_entries, splitter.lookahead_counts)
        for i in range(splitter.n_present_classes):
            label = splitter.present_classes[i]
            splitter.left_counts[label] = splitter.class_counts[label] - splitter.lookahead_counts[label]
        splitter.n_left = splitter.n_rows - n_entries
        splitter.last_entry = zero_entry
    scan_entries(splitter, entries, n_entries)


cdef void scan_feature(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries, Py_ssize_t n_negative,
                       uint64_t zero_entry) noexcept nogil:
    """Find the best threshold of a nonconstant feature, with its missing values on the right and then on the left.

    A sparse feature has fewer `entries` than the node has rows. `zero_entry` then represents the other rows, and
    sorts after the first `n_negative` entries.
    """
    cdef Py_ssize_t n_nonmissing = n_entries
    while n_nonmissing and is_missing(splitter.params, entries[n_nonmissing - 1]):
        n_nonmissing -= 1
    if n_nonmissing < n_entries:
        splitter.missing_direction = MISSING_RIGHT
    scan_with_implicit_zeros(splitter, entries, n_entries, n_negative, zero_entry)
    if n_nonmissing < n_entries:
        reset_scan(splitter, MISSING_LEFT)
        scan_entries(splitter, entries + n_nonmissing, n_entries - n_nonmissing)
        scan_with_implicit_zeros(splitter, entries, n_nonmissing, n_negative, zero_entry)
    splitter.best.is_nonconstant = True


cdef void sample_splits(SplitterState* splitter, const uint64_t* entries, Py_ssize_t n_entries) noexcept nogil:
    """Tighten `best_cost_bound` with evenly spaced splits of a node's complete list, so that scans skip more."""
    cdef Py_ssize_t step = n_entries // N_SAMPLED_SPLITS + 1
    reset_scan(splitter, NO_MISSING)
    while splitter.n_left + step < n_entries:
        count_classes(splitter.params, entries, step, splitter.left_counts)
        entries += step
        splitter.n_left += step
        if have_different_ranks(splitter.params, entries[0], (entries - 1)[0]):
            splitter.best_cost_bound = min(splitter.best_cost_bound, compute_split_cost(splitter))
    reset_scan(splitter, NO_MISSING)
