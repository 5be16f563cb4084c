"""Detection of the duplicates and near-duplicates that leak a held-out row's label into its own vote."""

from itertools import pairwise

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.typing import Array, IndexArray, Matrix
from fastml._kernels.search.distance_gaps import find_distance_gaps
from fastml.neighbors._ties import Neighborhoods
from fastml.neighbors._votes import count_votes

# The bands of the ratio by which near-duplicates are nearer than the next row. Among independent rows of intrinsic
# dimension d, the nearest has a ratio above r with probability r^-d, so each band needs its own evidence.
_GAP_RATIO_BANDS = (np.inf, 3, 2, 1.5, 1.2)
# Real tables have a few close pairs, and so will new rows. Near-duplicates are held out only if that misclassifies
# this fraction of all rows, counting only the rows with a ratio above `_MIN_EVIDENT_GAP_RATIO`.
_MIN_LEAKED_FRACTION = 0.05
_MIN_EVIDENT_GAP_RATIO = 2
# Copies have the same label. Holding them out multiplies the errors of the nearest neighbor by at least this ratio,
# and adds at least `_MIN_EXTRA_ERRORS`, which chance seldom does.
_MIN_ERROR_RATIO = 4
_MIN_EXTRA_ERRORS = 5
# Rows repeat naturally if this fraction of the repeated rows is one step from the nearest distinct row.
_MIN_LATTICE_FRACTION = 0.5
_LATTICE_TOLERANCE = 1e-6
# The number of repeated rows whose columns are compared with those of the nearest distinct row.
_MAX_COMPARED_ROWS = 256
# The sizes of this many natural groups have a common divisor with a probability of about 2^-10.
_MIN_GROUPS_FOR_DIVISOR = 10


class DuplicateGroups:
    """Collects, from each training row's leave-one-out neighbors, the evidence of whether its duplicates are copies.

    `X` holds the training rows, and `labels` and `class_sizes` are as for `count_votes`. A row's duplicates and
    near-duplicates are a prefix of its neighbors, so they are represented by their number.
    """

    def __init__(self, X: Matrix, labels: IndexArray, class_sizes: list[IndexArray]) -> None:
        self.X = X
        self.labels = labels
        self.class_sizes = class_sizes
        n_rows = labels.shape[1]
        # Whether some row's duplicates fill its whole neighborhood, so that their number is unknown.
        self.is_truncated = False
        self.duplicate_counts = np.zeros(n_rows, np.int64)
        # The number of neighbors before the largest gap between positive distances, and the ratio of that gap.
        self.near_duplicate_counts = np.zeros(n_rows, np.int64)
        self.gap_ratios = np.ones(n_rows)
        # The nearest distinct row of a row with duplicates, and its distance.
        self.distinct_rows = np.zeros(n_rows, np.int64)
        self.distinct_distances = np.zeros(n_rows)
        # Whether the nearest neighbor misclassifies a row: at first, after its duplicates are held out, and after its
        # near-duplicates are too.
        self.is_error = np.zeros((3, n_rows), bool)

    def add_batch(self, batch: slice, neighborhoods: Neighborhoods) -> None:
        """Record the groups of a `batch` of training rows that end within their `neighborhoods`."""
        distances, indices, _ = neighborhoods
        self.is_truncated |= not distances[:, -1].all()
        labels = self.labels[:, batch]
        duplicate_counts = self.duplicate_counts[batch]
        near_counts = self.near_duplicate_counts[batch]
        find_distance_gaps(distances, duplicate_counts, near_counts, self.gap_ratios[batch])
        # A group that can contain its whole class is a cluster, and without it the class could not be predicted.
        own_class_sizes = np.min([sizes[codes] for sizes, codes in zip(self.class_sizes, labels, strict=True)], axis=0)
        max_counts = np.minimum(own_class_sizes - 2, distances.shape[1] - 1)
        duplicate_counts *= duplicate_counts <= max_counts
        near_counts *= (near_counts <= max_counts) & (self.gap_ratios[batch] >= _GAP_RATIO_BANDS[-1])

        duplicated = np.flatnonzero(duplicate_counts)
        self.distinct_rows[batch][duplicated] = indices[duplicated, duplicate_counts[duplicated]]
        self.distinct_distances[batch][duplicated] = distances[duplicated, duplicate_counts[duplicated]]
        stages = (
            (duplicated, np.zeros_like(duplicate_counts)),
            (np.flatnonzero(duplicate_counts | near_counts), duplicate_counts),
            (np.flatnonzero(near_counts), near_counts),
        )
        for is_error, (queries, counts) in zip(self.is_error[:, batch], stages, strict=True):
            predictions = self._predict_by_nearest(neighborhoods, queries, counts[queries])
            is_error[queries] = (predictions != labels[:, queries]).any(axis=0)

    def get_held_out_counts(self) -> IndexArray:
        """Return, for each training row, the number of its nearest neighbors to hold out with it."""
        return np.maximum(
            self.duplicate_counts * self._find_copies(), self.near_duplicate_counts * self._find_near_copies()
        )

    def _predict_by_nearest(self, neighborhoods: Neighborhoods, queries: IndexArray, ranks: IndexArray) -> IndexArray:
        """Return each output's predictions for k = 1, if each of `queries` skips the neighbors before its rank."""
        distances, indices, _ = neighborhoods
        predictions = self.labels[:, indices[queries, ranks]]
        next_ranks = np.minimum(ranks + 1, distances.shape[1] - 1)
        may_tie = distances[queries, ranks] == distances[queries, next_ranks]
        for rank in np.unique(ranks[may_tie]):
            is_selected = may_tie & (ranks == rank)
            remaining = neighborhoods.select(queries[is_selected], rank)
            width = remaining.indices.shape[1]
            prefix_predictions = count_votes(self.labels, self.class_sizes, remaining, "uniform", n_prefixes=width)
            predictions[:, is_selected] = prefix_predictions[:, :, 0]
        return predictions

    def _find_copies(self) -> Array:
        """Return a mask of the rows whose duplicates leak their label."""
        is_copy = self.duplicate_counts > 0
        if is_copy.any() and self._fills_lattice(np.flatnonzero(is_copy)):
            # New rows will equal training rows too. If the whole table was replicated, only its smallest groups
            # are certain to be copies.
            sizes = self.duplicate_counts[is_copy] + 1
            n_replicas = np.gcd.reduce(sizes)
            is_replicated = n_replicas < sizes.max() and (1 / sizes).sum() >= _MIN_GROUPS_FOR_DIVISOR
            is_copy &= is_replicated & (self.duplicate_counts + 1 == n_replicas)
        return is_copy & _leaks_labels(self.is_error[:2, is_copy])

    def _fills_lattice(self, rows: IndexArray) -> bool:
        """Return whether the repeated `rows` are mostly one step from a distinct row, as with a few discrete columns.

        A step is the smallest such distance or, if the groups have irregular sizes, any change in one column.
        """
        distances = self.distinct_distances[rows]
        if np.mean(distances <= distances.min() * (1 + _LATTICE_TOLERANCE)) >= _MIN_LATTICE_FRACTION:
            return True
        if np.gcd.reduce(self.duplicate_counts[rows] + 1) > 1:
            return False
        sample = rows[:: ceil_div(len(rows), _MAX_COMPARED_ROWS)]
        n_changed_columns = (self.X[sample] != self.X[self.distinct_rows[sample]]).sum(axis=1)
        return bool(np.mean(n_changed_columns == 1) >= _MIN_LATTICE_FRACTION)

    def _find_near_copies(self) -> Array:
        """Return a mask of the rows whose near-duplicates leak their label."""
        has_gap = self.near_duplicate_counts > 0
        is_copy = np.zeros_like(has_gap)
        for upper, lower in pairwise(_GAP_RATIO_BANDS):
            is_in_band = has_gap & (lower < self.gap_ratios) & (self.gap_ratios <= upper)
            if _leaks_labels(self.is_error[1:, is_in_band]):
                is_copy |= is_in_band
        is_evident = is_copy & (self.gap_ratios > _MIN_EVIDENT_GAP_RATIO)
        n_errors, n_held_out_errors = self.is_error[1:, is_evident].sum(axis=1)
        return is_copy & (n_held_out_errors - n_errors >= _MIN_LEAKED_FRACTION * len(is_copy))


def _leaks_labels(is_error: Array) -> bool:
    """Return whether the errors before and after holding groups out, the rows of `is_error`, indicate copied labels."""
    n_errors, n_held_out_errors = is_error.sum(axis=1)
    return bool(n_held_out_errors >= _MIN_ERROR_RATIO * n_errors + _MIN_EXTRA_ERRORS)
