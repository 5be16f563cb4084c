"""The gaps in sorted neighbor distances, which separate duplicates and near-duplicates from other rows."""
from libc.stdint cimport int64_t


def find_distance_gaps(
    const double[:, ::1] distances, int64_t[::1] zero_counts, int64_t[::1] gap_ranks, double[::1] gap_ratios
):
    """Write each row's number of zeros, and the rank and ratio of its largest step between positive `distances`.

    The rank is that of the distance after the step. A row without a step gets the rank 0 and the ratio 1.
    """
    cdef Py_ssize_t k = distances.shape[1]
    cdef Py_ssize_t query, rank, n_zeros, gap_rank
    cdef double ratio, gap_ratio
    with nogil:
        for query in range(distances.shape[0]):
            n_zeros = 0
            while n_zeros < k and distances[query, n_zeros] == 0:
                n_zeros += 1
            gap_rank = 0
            gap_ratio = 1
            for rank in range(n_zeros + 1, k):
                ratio = distances[query, rank] / distances[query, rank - 1]
                if ratio > gap_ratio:
                    gap_rank = rank
                    gap_ratio = ratio
            zero_counts[query] = n_zeros
            gap_ranks[query] = gap_rank
            gap_ratios[query] = gap_ratio
