# Sorting by (key, row), and selection. The comparisons are unpredictable, so the inner loops are branchless.
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

cdef enum:
    MAX_RANK_SORT_RUN = 16  # Rank sort is quadratic, so longer runs are merged.
    # Short inputs use short digits, because each pass also visits every bucket.
    MAX_SHORT_RADIX_ENTRIES = 64
    SHORT_RADIX_BITS = 5
    RADIX_BITS = 8
    MAX_RADIX_BUCKETS = 256  # 2 ** RADIX_BITS


cdef struct KeyIndexPair:
    double key
    int64_t index


cdef inline bint precedes(const KeyIndexPair* a, const KeyIndexPair* b) noexcept nogil:
    """Return whether (a.key, a.row) < (b.key, b.row)."""
    return (a.key < b.key) | ((a.key == b.key) & (a.index < b.index))


cdef inline void rank_sort(const KeyIndexPair* entries, Py_ssize_t n_entries, KeyIndexPair* out) noexcept nogil:
    """Sort `entries` into `out` by counting the predecessors of each one."""
    cdef Py_ssize_t i, j, rank
    cdef Py_ssize_t rank_sum = 0
    for i in range(n_entries):
        rank = 0
        for j in range(n_entries):
            rank += entries[j].key < entries[i].key
        out[rank] = entries[i]
        rank_sum += rank
    # The ranks reach this sum only if all keys are distinct. Otherwise, rank again and break the ties.
    if 2 * rank_sum == n_entries * (n_entries - 1):
        return
    for i in range(n_entries):
        rank = 0
        for j in range(i):
            rank += not precedes(entries + i, entries + j)
        for j in range(i + 1, n_entries):
            rank += precedes(entries + j, entries + i)
        out[rank] = entries[i]


cdef inline void merge_runs(const KeyIndexPair* left, const KeyIndexPair* middle, const KeyIndexPair* end,
                            KeyIndexPair* out) noexcept nogil:
    """Merge the sorted runs [left, middle) and [middle, end) into `out`."""
    cdef const KeyIndexPair* right = middle
    cdef Py_ssize_t take_right
    while left < middle and right < end:
        take_right = precedes(right, left)
        out[0] = left[(right - left) & -take_right]  # right[0] if take_right else left[0]
        out += 1
        left += 1 - take_right
        right += take_right
    memcpy(out, left, (middle - left) * sizeof(KeyIndexPair))
    memcpy(out + (middle - left), right, (end - right) * sizeof(KeyIndexPair))


cdef inline void sort_entries(KeyIndexPair* entries, Py_ssize_t n_entries, KeyIndexPair* scratch) noexcept nogil:
    """Merge sort `entries` by (key, row). No key may be NaN. `scratch` has capacity for `n_entries` entries."""
    cdef KeyIndexPair* source = scratch
    cdef KeyIndexPair* target = entries
    cdef Py_ssize_t stop
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t run_length = n_entries
    while run_length > MAX_RANK_SORT_RUN:
        run_length = (run_length + 1) // 2
    while start < n_entries:
        rank_sort(entries + start, min(run_length, n_entries - start), scratch + start)
        start += run_length
    while run_length < n_entries:
        start = 0
        while start < n_entries:
            stop = min(start + 2 * run_length, n_entries)
            merge_runs(source + start, source + min(start + run_length, n_entries), source + stop, target + start)
            start = stop
        source, target = target, source
        run_length *= 2
    if source != entries:
        memcpy(entries, source, n_entries * sizeof(KeyIndexPair))


cdef inline void sort_by_row(KeyIndexPair* entries, Py_ssize_t n_entries, KeyIndexPair* scratch) noexcept nogil:
    """Radix sort `entries` by row only. `scratch` has capacity for `n_entries` entries."""
    cdef Py_ssize_t offsets[MAX_RADIX_BUCKETS]
    cdef Py_ssize_t i, offset, bucket_size
    cdef Py_ssize_t n_descents = 0
    cdef Py_ssize_t shift = 0
    cdef Py_ssize_t digit_bits = RADIX_BITS if n_entries > MAX_SHORT_RADIX_ENTRIES else SHORT_RADIX_BITS
    cdef Py_ssize_t digit_mask = (1 << digit_bits) - 1
    cdef int64_t varying_bits = 0
    for i in range(1, n_entries):
        varying_bits |= entries[i].index ^ entries[0].index
        n_descents += entries[i].index < entries[i - 1].index
    while n_descents and varying_bits >> shift:
        memset(offsets, 0, (digit_mask + 1) * sizeof(Py_ssize_t))
        for i in range(n_entries):
            offsets[(entries[i].index >> shift) & digit_mask] += 1
        offset = 0
        for i in range(digit_mask + 1):
            bucket_size = offsets[i]
            offsets[i] = offset
            offset += bucket_size
        for i in range(n_entries):
            scratch[offsets[(entries[i].index >> shift) & digit_mask]] = entries[i]
            offsets[(entries[i].index >> shift) & digit_mask] += 1
        memcpy(entries, scratch, n_entries * sizeof(KeyIndexPair))
        shift += digit_bits


cdef inline void replace_largest(double* descending, Py_ssize_t n_values, double value) noexcept nogil:
    """Insert `value` into the sorted array `descending`, and drop the largest of the `n_values + 1` values."""
    cdef Py_ssize_t i
    for i in range(n_values - 1):
        descending[i] = max(descending[i + 1], min(descending[i], value))
    descending[n_values - 1] = min(descending[n_values - 1], value)


cdef inline Py_ssize_t partition_values(double* values, Py_ssize_t start, Py_ssize_t stop, double pivot,
                                        bint include_equal) noexcept nogil:
    """Move the values[start:stop] below `pivot` (or equal, if `include_equal`) to the front, and return their end."""
    cdef Py_ssize_t i
    cdef double value
    for i in range(start, stop):
        value = values[i]
        values[i] = values[start]
        values[start] = value
        start += value <= pivot if include_equal else value < pivot
    return start


cdef inline double quickselect(double* values, Py_ssize_t n_values, Py_ssize_t k) noexcept nogil:
    """Move the `k` smallest `values` to the front, and return the largest of them."""
    cdef Py_ssize_t boundary
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t stop = n_values
    cdef double a, b, c, pivot
    while True:
        a = values[(3 * start + stop) // 4]
        b = values[(start + stop) // 2]
        c = values[stop - 1]
        pivot = max(min(a, b), min(max(a, b), c))  # The median of the three.
        boundary = partition_values(values, start, stop, pivot, False)
        if boundary >= k:
            stop = boundary
            continue
        if boundary == start:  # The pivot is the minimum. Including its duplicates guarantees progress.
            boundary = partition_values(values, start, stop, pivot, True)
            if boundary >= k:
                return pivot
        start = boundary
