"""Conversion of a feature to a sorted attribute list or, if it has few distinct values, to uint8 bin indices."""
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, uint8_t, uint64_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memset

from fastml._kernels.core.sorting cimport sort_entries
from fastml._kernels.tree.params cimport TreeConfig, get_row_index

import numpy as np

ctypedef fused real_t:
    float
    double

cdef enum:
    KEY_BITS = 64
    N_UINT8_VALUES = 256
    HASH_BITS = 11
    HASH_TABLE_SIZE = 2048  # 2^HASH_BITS slots for at most 255 keys.
    TRANSPOSE_BLOCK_ROWS = 512  # Keeps the output rows of one block in cache.


cdef inline uint64_t get_sort_key(double value) noexcept nogil:
    """Return an integer that sorts as `value` does, with NaN last. The low bits of a float32's key are zero."""
    cdef uint64_t bits
    cdef uint64_t sign_bit = <uint64_t>1 << 63
    cdef double magnitude = fabs(value)
    memcpy(&bits, &magnitude, sizeof(double))
    if value != value:
        return ~<uint64_t>0
    return sign_bit - bits if value < 0 else sign_bit + bits


cdef int compare_entries(const void* first, const void* second) noexcept nogil:
    cdef uint64_t first_entry = (<uint64_t*>first)[0]
    cdef uint64_t second_entry = (<uint64_t*>second)[0]
    return (first_entry > second_entry) - (first_entry < second_entry)


cdef uint64_t assign_ranks(const TreeParams* params, const char* values, Py_ssize_t stride, uint64_t* entries,
                           Py_ssize_t n_entries, int n_sorted_bits, uint64_t rank) noexcept nogil:
    """Replace the truncated sort keys in the sorted `entries` by ranks starting at `rank`, and return the next rank.

    The entries are sorted by the first `n_sorted_bits` bits of their keys. Ties are resolved recursively by the next
    bits, which are read from the float64 `values` at the given byte `stride`. If `values` is NULL, ties are equal.
    """
    cdef int shift = params.rank_shift
    cdef int n_digit_bits = KEY_BITS - shift
    cdef uint64_t payload_mask = (<uint64_t>1 << shift) - 1
    cdef uint64_t digit, remaining_key
    cdef Py_ssize_t i, stop
    cdef Py_ssize_t start = 0
    cdef double value
    cdef bint has_ties, is_sorted
    while start < n_entries:
        digit = entries[start] >> shift
        stop = start + 1
        if digit == params.missing_rank and n_sorted_bits == n_digit_bits:
            break
        if values == NULL or n_sorted_bits >= KEY_BITS:
            entries[start] = (rank << shift) | (entries[start] & payload_mask)
            rank += stop == n_entries or entries[stop] >> shift != digit
            start = stop
            continue
        while stop < n_entries and entries[stop] >> shift == digit:
            stop += 1
        has_ties = stop > start + 1
        if has_ties:
            is_sorted = True
            for i in range(start, stop):
                value = (<const double*>(values + stride * get_row_index(params, entries[i])))[0]
                remaining_key = get_sort_key(value) << n_sorted_bits
                entries[i] = (remaining_key & ~payload_mask) | (entries[i] & payload_mask)
                is_sorted &= i == start or entries[i - 1] < entries[i]
            if not is_sorted:
                qsort(entries + start, stop - start, sizeof(uint64_t), compare_entries)
        rank = assign_ranks(
            params, values if has_ties else NULL, stride, entries + start, stop - start, n_sorted_bits + n_digit_bits,
            rank,
        )
        start = stop
    return rank


cdef void build_list_from_pairs(const TreeParams* params, KeyIndexPair* pairs, Py_ssize_t n_entries,
                                uint64_t* entries) noexcept nogil:
    """Fill `entries` with the sorted list of `pairs`, each a value and an entry without a rank.

    `pairs` must have capacity for `2 * n_entries`. Ranks start at 1 and skip one where the sign changes, which
    reserves a rank for the implicit zeros of a sparse feature.
    """
    cdef Py_ssize_t i
    cdef uint64_t rank = 0
    cdef double value
    cdef double previous_value = -INFINITY
    for i in range(n_entries):
        value = pairs[i].key
        pairs[i].key = value if value == value else INFINITY
    sort_entries(pairs, n_entries, pairs + n_entries)
    for i in range(n_entries):
        value = pairs[i].key
        rank += (value != previous_value) + (previous_value < 0 < value)
        previous_value = value
        entries[i] = ((rank if value < INFINITY else params.missing_rank) << params.rank_shift) | pairs[i].index


def build_numeric_list(TreeConfig config, const real_t[:] values, const int32_t[::1] labels, out):
    """Fill `out` with the sorted attribute list of `values`, which must not be infinite. `labels` may be None."""
    cdef const TreeParams* params = &config.params
    cdef uint64_t[::1] entries = out
    cdef uint64_t key
    cdef uint64_t key_union = 0
    cdef uint64_t payload_mask = (<uint64_t>1 << params.rank_shift) - 1
    cdef Py_ssize_t row
    cdef bint has_labels = labels is not None
    cdef const double[:] float64_values
    with nogil:
        for row in range(values.shape[0]):
            key = get_sort_key(values[row])
            key_union |= key if values[row] == values[row] else 0
            entries[row] = (key & ~payload_mask) | (row << params.label_bits) | (labels[row] if has_labels else 0)
    out.sort()
    # The truncated keys serve as ranks unless the truncation discarded a nonzero bit.
    if key_union & payload_mask:
        float64_values = np.asarray(values, np.float64)
        with nogil:
            assign_ranks(
                params, <const char*>&float64_values[0], float64_values.strides[0], &entries[0], entries.shape[0],
                KEY_BITS - params.rank_shift, 0,
            )


def build_categorical_list(TreeConfig config, const int32_t[:] codes, const int32_t[::1] labels, out):
    """Fill `out` with the sorted attribute list whose ranks are the category `codes`. `labels` may be None.

    If `codes` is None, every rank is 0 and the entries are in row order.
    """
    cdef uint64_t[::1] entries = out
    cdef Py_ssize_t row
    cdef bint has_codes = codes is not None
    cdef bint has_labels = labels is not None
    with nogil:
        for row in range(entries.shape[0]):
            entries[row] = (
                (<uint64_t>(codes[row] if has_codes else 0) << config.params.rank_shift)
                | (row << config.params.label_bits)
                | (labels[row] if has_labels else 0)
            )
    if has_codes:
        out.sort()


def bin_numeric_feature(const real_t[:] values, uint8_t[::1] bin_indices, double[::1] bin_values):
    """Write the sorted distinct `values` to `bin_values`, NaN last, and each row's index among them to `bin_indices`.

    Return the number of bins, or 0 if `bin_values` is too short.
    """
    cdef uint64_t keys[HASH_TABLE_SIZE]
    cdef uint8_t distinct_indices[HASH_TABLE_SIZE]
    cdef double distinct_values[N_UINT8_VALUES]
    cdef uint8_t ranks[N_UINT8_VALUES]
    cdef uint64_t key
    cdef Py_ssize_t i, j, row, slot
    cdef Py_ssize_t n_bins = 0
    with nogil:
        memset(keys, 0, sizeof(keys))
        for row in range(values.shape[0]):
            key = get_sort_key(values[row])
            # Fibonacci hashing with linear probing.
            slot = ((key ^ key >> 32) * 0x9E3779B97F4A7C15ULL) >> (KEY_BITS - HASH_BITS)
            while keys[slot] != key and keys[slot] != 0:
                slot = (slot + 1) & (HASH_TABLE_SIZE - 1)
            if keys[slot] == 0:
                if n_bins == bin_values.shape[0]:
                    n_bins = 0
                    break
                keys[slot] = key
                distinct_indices[slot] = n_bins
                distinct_values[n_bins] = values[row] + 0.  # Converts -0.0 to 0.0.
                n_bins += 1
            bin_indices[row] = distinct_indices[slot]
        for i in range(n_bins):
            keys[i] = get_sort_key(distinct_values[i])
        for i in range(n_bins):
            ranks[i] = 0
            for j in range(n_bins):
                ranks[i] += keys[j] < keys[i]
            bin_values[ranks[i]] = distinct_values[i]
        if n_bins:
            for row in range(values.shape[0]):
                bin_indices[row] = ranks[bin_indices[row]]
    return n_bins


def transpose_binned_features(const uint8_t[:, ::1] bins_by_feature, const Py_ssize_t[::1] features,
                              uint8_t[:, ::1] X_binned, Py_ssize_t start, Py_ssize_t stop):
    """Fill `X_binned[start:stop]` with the transpose of `bins_by_feature[features, start:stop]`."""
    cdef Py_ssize_t i, row, block_stop
    cdef Py_ssize_t block_start = start
    with nogil:
        while block_start < stop:
            block_stop = min(block_start + TRANSPOSE_BLOCK_ROWS, stop)
            for i in range(features.shape[0]):
                for row in range(block_start, block_stop):
                    X_binned[row, i] = bins_by_feature[features[i], row]
            block_start = block_stop
