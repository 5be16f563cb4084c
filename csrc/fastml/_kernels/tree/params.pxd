cimport cython
from libc.math cimport log
from libc.stdint cimport int64_t, uint64_t

cdef enum:
    XLOGX_TABLE_SIZE = 4096  # x * log(x) is precomputed for the integers below this.


cdef struct TreeParams:
    Py_ssize_t n_classes, max_depth, max_features
    int64_t min_samples_split, min_samples_leaf
    double min_weight_leaf, min_gain
    bint uses_entropy
    const double* weights      # NULL if every weight is 1.
    const double* xlogx_table  # NULL unless class counts are integers.
    # An attribute-list entry packs, from its high bits down: the value's rank, the row index and the label.
    int label_bits, rank_shift
    uint64_t missing_rank


@cython.final
cdef class TreeConfig:
    cdef TreeParams params
    cdef const double[::1] weights


cdef inline Py_ssize_t get_label(const TreeParams* params, uint64_t entry) noexcept nogil:
    return entry & ((<uint64_t>1 << params.label_bits) - 1)


cdef inline Py_ssize_t get_row_index(const TreeParams* params, uint64_t entry) noexcept nogil:
    return (entry & ((<uint64_t>1 << params.rank_shift) - 1)) >> params.label_bits


cdef inline uint64_t get_rank(const TreeParams* params, uint64_t entry) noexcept nogil:
    return entry >> params.rank_shift


cdef inline bint have_different_ranks(const TreeParams* params, uint64_t first, uint64_t second) noexcept nogil:
    return (first ^ second) >> params.rank_shift != 0


cdef inline bint is_missing(const TreeParams* params, uint64_t entry) noexcept nogil:
    return entry >> params.rank_shift == params.missing_rank


cdef inline double get_weight(const TreeParams* params, uint64_t entry) noexcept nogil:
    return 1 if params.weights == NULL else params.weights[get_row_index(params, entry)]


cdef inline double compute_impurity_term(const TreeParams* params, double class_count) noexcept nogil:
    """Return one class's term of the impurity sum: the square of `class_count` for Gini, or its x * log(x)."""
    if not params.uses_entropy:
        return class_count * class_count
    if params.xlogx_table != NULL and class_count < XLOGX_TABLE_SIZE:
        return params.xlogx_table[<Py_ssize_t>class_count]
    return class_count * log(class_count) if class_count > 0 else 0


cdef inline double compute_weighted_impurity(const TreeParams* params, double term_sum, double weight) noexcept nogil:
    """Return a node's impurity times its `weight`, given the sum of its impurity terms. Entropy is in nats.

    Adding a row to the node never decreases the result.
    """
    if params.uses_entropy:
        return compute_impurity_term(params, weight) - term_sum
    return weight - term_sum / weight if weight > 0 else 0


cdef inline uint64_t hash_combine(uint64_t seed, uint64_t salt) noexcept nogil:
    """Return a 64-bit hash of `seed` and `salt`. The multipliers are those of SplitMix64."""
    seed = (seed ^ seed >> 31) * 0xBF58476D1CE4E5B9ULL + salt * 0x9E3779B97F4A7C15ULL
    seed = (seed ^ seed >> 29) * 0x94D049BB133111EBULL
    return seed ^ seed >> 32
