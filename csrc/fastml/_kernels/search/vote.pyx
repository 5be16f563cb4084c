"""Weighted voting by nearest neighbors. A level is the set of a query's neighbors that are at one distance."""
cimport cython
from libc.math cimport INFINITY, nextafter
from libc.stdint cimport int64_t
from libc.string cimport memset

import numpy as np

from fastml._kernels.core.buffer cimport Buffer


cdef struct ClassVote:
    double weight  # From the completed levels.
    double level_rows  # The number of rows in the current level.
    Py_ssize_t first_rank  # The 1-based rank at which the nearest level of this class starts, or 0 if there is none.


@cython.final
@cython.internal
cdef class VoteCounter:
    """The votes of one query, which are added level by level."""
    cdef const int64_t[::1] class_sizes
    cdef Buffer memory
    cdef ClassVote* votes
    # The classes that have a row in any level, and in the current one.
    cdef Py_ssize_t* seen_labels
    cdef Py_ssize_t* level_labels
    cdef Py_ssize_t n_seen_labels, n_level_labels
    cdef double level_rows

    def __init__(self, class_sizes):
        cdef Py_ssize_t n_classes = len(class_sizes)
        self.class_sizes = class_sizes
        self.memory = Buffer(n_classes * sizeof(ClassVote) + 2 * (n_classes + 1) * sizeof(Py_ssize_t))
        self.votes = <ClassVote*>self.memory.data
        memset(self.votes, 0, n_classes * sizeof(ClassVote))
        self.seen_labels = <Py_ssize_t*>(self.votes + n_classes)
        self.level_labels = self.seen_labels + n_classes + 1

    cdef Py_ssize_t add_distinct_neighbors(
        self, const int64_t* neighbor_labels, const double* weights, Py_ssize_t k, int64_t* winners
    ) noexcept nogil:
        """Add `k` levels of one row each to empty votes. Write the winner after each to `winners`, and return the last.

        `weights` is NULL for uniform weights. The comparisons are unpredictable, so the loop is branchless.
        """
        cdef ClassVote* votes = self.votes
        cdef Py_ssize_t* seen_labels = self.seen_labels
        cdef Py_ssize_t n_seen_labels = 0
        cdef Py_ssize_t best_rank = 1
        cdef double best_weight = 0
        cdef Py_ssize_t rank, label, first_rank, is_new, is_better
        cdef double weight
        for rank in range(k):
            label = neighbor_labels[rank]
            is_new = votes[label].first_rank == 0
            first_rank = votes[label].first_rank + ((rank + 1) & -is_new)
            weight = votes[label].weight + (1 if weights == NULL else weights[rank])
            votes[label].first_rank = first_rank
            votes[label].weight = weight
            seen_labels[n_seen_labels] = label
            n_seen_labels += is_new
            is_better = (weight > best_weight) | ((weight == best_weight) & (first_rank < best_rank))
            best_rank += (first_rank - best_rank) & -is_better
            best_weight = max(best_weight, weight)
            winners[rank] = neighbor_labels[best_rank - 1]
        self.n_seen_labels = n_seen_labels
        return winners[k - 1]

    cdef inline void add_level_rows(self, Py_ssize_t label, double n_rows, Py_ssize_t rank) noexcept nogil:
        """Add `n_rows`, which is positive, of class `label` to the current level, which starts at `rank`."""
        cdef ClassVote* vote = self.votes + label
        cdef bint is_new = vote.first_rank == 0
        self.seen_labels[self.n_seen_labels] = label
        self.n_seen_labels += is_new
        vote.first_rank += is_new * (rank + 1)
        self.level_labels[self.n_level_labels] = label
        self.n_level_labels += vote.level_rows == 0
        vote.level_rows += n_rows
        self.level_rows += n_rows

    cdef inline bint wins_tie(self, Py_ssize_t label, Py_ssize_t other) noexcept nogil:
        """Return whether class `label` precedes `other` by (nearest distance, decreasing size, class index)."""
        if self.votes[label].first_rank != self.votes[other].first_rank:
            return self.votes[label].first_rank < self.votes[other].first_rank
        if self.class_sizes[label] != self.class_sizes[other]:
            return self.class_sizes[label] > self.class_sizes[other]
        return label < other

    cdef inline double get_scaled_weight(self, Py_ssize_t label, double level_weight) noexcept nogil:
        """Return the weight of class `label` times `level_rows`, which is an exact integer for uniform weights."""
        return self.votes[label].weight * self.level_rows + level_weight * self.votes[label].level_rows

    cdef Py_ssize_t select_class(self, Py_ssize_t best_label, double level_weight) noexcept nogil:
        """Return the winner if the current level's rows share `level_weight`. `best_label` wins without that level."""
        cdef double best_weight = self.get_scaled_weight(best_label, level_weight)
        cdef double weight
        cdef Py_ssize_t i, label
        for i in range(self.n_level_labels):
            label = self.level_labels[i]
            weight = self.get_scaled_weight(label, level_weight)
            if weight > best_weight or (weight == best_weight and self.wins_tie(label, best_label)):
                best_label = label
                best_weight = weight
        return best_label

    cdef void end_level(self, double level_weight) noexcept nogil:
        """Divide `level_weight` equally among the rows of the current level, and clear the level."""
        cdef ClassVote* vote
        cdef Py_ssize_t i
        for i in range(self.n_level_labels):
            vote = self.votes + self.level_labels[i]
            vote.weight += level_weight * vote.level_rows / self.level_rows
            vote.level_rows = 0
        self.n_level_labels = 0
        self.level_rows = 0

    cdef void write_probabilities(self, Py_ssize_t best_label, double total_weight, double* out) noexcept nogil:
        """Write each seen class's fraction of `total_weight` to `out`, with `best_label` strictly the largest."""
        cdef Py_ssize_t i, label
        out[best_label] = self.votes[best_label].weight / total_weight
        for i in range(self.n_seen_labels):
            label = self.seen_labels[i]
            if label != best_label:
                out[label] = self.votes[label].weight / total_weight
                if out[label] >= out[best_label]:
                    out[best_label] = nextafter(out[label], INFINITY)

    cdef inline void clear_votes(self) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n_seen_labels):
            self.votes[self.seen_labels[i]] = ClassVote(0, 0, 0)
        self.n_seen_labels = 0


cdef inline bint has_equal_neighbors(const double* distances, Py_ssize_t k) noexcept nogil:
    """Return whether two of the `k` sorted `distances` are equal."""
    cdef bint has_tie = False
    cdef Py_ssize_t rank
    for rank in range(1, k):
        has_tie |= distances[rank] == distances[rank - 1]
    return has_tie


def accumulate_votes(
    const int64_t[:] labels, class_sizes, const int64_t[:, ::1] neighbors, const double[:, ::1] distances,
    const double[:, ::1] weights, omitted_counts, int64_t[:, ::1] predictions, double[:, ::1] probabilities,
):
    """Write the class with the most weight among each query's `neighbors` to the last column of `predictions`.

    The preceding columns, if any, receive the winners among successively fewer neighbors. The rows of a level share
    the weight of its counted ranks. With `distances=None`, each neighbor is a level. `omitted_counts` is None, or a
    CSR matrix with the positive number of further rows of each class in each query's last level.

    `weights` must be non-negative and equal within a level, or None for uniform weights. `probabilities` must be
    zeros, or None. It receives the class probabilities, in which that of the predicted class is strictly the largest.
    """
    cdef VoteCounter counter = VoteCounter(class_sizes)
    cdef bint is_tied_at_k
    cdef const int64_t[::1] omitted_offsets = None
    cdef const int64_t[::1] omitted_labels = None
    cdef const double[::1] omitted_rows = None
    cdef Py_ssize_t k = neighbors.shape[1]
    cdef Py_ssize_t first_predicted_rank = k - predictions.shape[1]
    cdef Buffer scratch = Buffer(2 * k * sizeof(int64_t))
    cdef int64_t* neighbor_labels = <int64_t*>scratch.data
    cdef int64_t* winners = neighbor_labels + k  # Entry i is the winner among i + 1 neighbors.
    cdef const double* query_weights = NULL
    cdef Py_ssize_t query, start, stop, rank, entry, best_label
    cdef double weight, total_weight
    if omitted_counts is not None:
        omitted_offsets = np.asarray(omitted_counts.indptr, np.int64)
        omitted_labels = np.asarray(omitted_counts.indices, np.int64)
        omitted_rows = omitted_counts.data
    with nogil:
        for query in range(neighbors.shape[0]):
            for rank in range(k):
                neighbor_labels[rank] = labels[neighbors[query, rank]]
            if weights is not None:
                query_weights = &weights[query, 0]
            is_tied_at_k = omitted_offsets is not None and omitted_offsets[query] < omitted_offsets[query + 1]
            if distances is None or not (is_tied_at_k or has_equal_neighbors(&distances[query, 0], k)):
                best_label = counter.add_distinct_neighbors(neighbor_labels, query_weights, k, winners)
            else:
                best_label = neighbor_labels[0]
                start = 0
                while start < k:
                    stop = start
                    while stop < k and distances[query, stop] == distances[query, start]:
                        counter.add_level_rows(neighbor_labels[stop], 1, start)
                        stop += 1
                    if stop == k and is_tied_at_k:
                        for entry in range(omitted_offsets[query], omitted_offsets[query + 1]):
                            counter.add_level_rows(omitted_labels[entry], omitted_rows[entry], start)
                    weight = 1 if weights is None else query_weights[start]
                    for rank in range(min(max(start, first_predicted_rank), stop - 1), stop):
                        winners[rank] = counter.select_class(best_label, weight * (rank + 1 - start))
                    best_label = winners[stop - 1]
                    counter.end_level(weight * (stop - start))
                    start = stop
            for rank in range(first_predicted_rank, k):
                predictions[query, rank - first_predicted_rank] = winners[rank]
            if probabilities is not None:
                total_weight = 0
                for rank in range(k):
                    total_weight += 1 if weights is None else query_weights[rank]
                counter.write_probabilities(best_label, total_weight, &probabilities[query, 0])
            counter.clear_votes()
