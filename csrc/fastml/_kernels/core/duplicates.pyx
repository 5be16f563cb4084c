"""Detection and grouping of duplicate rows."""
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from fastml._kernels.core.simd cimport prefetch

cdef enum:
    WORD_BYTES = 8
    PREFETCH_DISTANCE = 16  # In rows. Hash table accesses are random, so each one misses the cache.


def hash_rows(const unsigned char[:, ::1] rows, uint64_t[::1] hashes, Py_ssize_t start, Py_ssize_t stop):
    """Write a 48-bit hash of the bytes of each of rows[start:stop] to hashes[start:stop]."""
    cdef Py_ssize_t row, offset
    cdef Py_ssize_t row_bytes = rows.shape[1]
    cdef uint64_t state, word
    cdef uint64_t word_multiplier = 0x9E3779B97F4A7C15ULL
    cdef uint64_t final_multiplier = 0xD6E8FEB86659FD93ULL
    with nogil:
        for row in range(start, stop):
            state = 0
            offset = 0
            while offset < row_bytes:
                if offset + WORD_BYTES <= row_bytes:
                    memcpy(&word, &rows[row, offset], WORD_BYTES)
                    offset += WORD_BYTES
                else:
                    word = 0
                    while offset < row_bytes:
                        word = (word << 8) | rows[row, offset]
                        offset += 1
                state = (state ^ word ^ (word >> 32)) * word_multiplier
                state ^= state >> 29
            hashes[row] = (state * final_multiplier) >> 16


def fill_first_occurrences(const unsigned char[:, ::1] rows, const uint64_t[::1] hashes, int64_t[::1] hash_table,
                           int64_t[::1] first_occurrences, Py_ssize_t start, Py_ssize_t stop):
    """Set first_occurrences[row] to the lowest index of a row with the same bytes, for `row` in range(start, stop).

    Successive calls must cover the rows in order. `hash_table` is initially filled with -1, and its length is a power
    of two greater than the number of rows. Collisions are resolved by linear probing.
    """
    cdef Py_ssize_t row, other
    cdef uint64_t slot
    cdef uint64_t slot_mask = hash_table.shape[0] - 1
    with nogil:
        for row in range(start, stop):
            prefetch(&hash_table[hashes[min(row + PREFETCH_DISTANCE, stop - 1)] & slot_mask])
            slot = hashes[row] & slot_mask
            while hash_table[slot] >= 0:
                other = hash_table[slot]
                if hashes[other] == hashes[row] and memcmp(&rows[other, 0], &rows[row, 0], rows.shape[1]) == 0:
                    break
                slot = (slot + 1) & slot_mask
            else:
                hash_table[slot] = row
            first_occurrences[row] = hash_table[slot]


def sort_rows_by_group(const int64_t[::1] groups, int64_t[::1] write_offsets, int64_t[::1] sorted_rows):
    """Write the row indices to `sorted_rows`, ordered by `groups`, with a stable counting sort.

    `write_offsets` initially holds the offset of each group in `sorted_rows`, and is overwritten.
    """
    cdef Py_ssize_t row
    with nogil:
        for row in range(groups.shape[0]):
            sorted_rows[write_offsets[groups[row]]] = row
            write_offsets[groups[row]] += 1
