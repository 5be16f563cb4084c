"""Removal of the offset that dense rows share, which would make them all point in one direction."""

import numpy as np
from scipy.sparse import issparse

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, IndexArray, Matrix
from fastml._search import normalize_rows
from fastml.text._base import is_mostly_zero
from fastml.text._corpus import has_negative_values, to_dense

# The center of this many rows has a squared error of about 0.1% of the rows' squared distance from it.
_SAMPLE_SIZE = 1024
# The mean cosine between rows is about 0.3 for counts of frequent terms, which lose accuracy by centering, and 0.6 to
# 0.7 for pixels, which gain.
_MAX_UNCENTERED_MEAN_COSINE = 0.5
# A row at more than this multiple of the median distance from the column medians does not contribute to the center.
_MAX_DISTANCE_RATIO = 10


def find_center(X: Matrix, labels: IndexArray, executor: Executor) -> Float64Array | None:
    """Return the mean of the class means of a sample of the float64 rows `X`, without outliers and rows of zeros.

    Return None for term weights, whose origin is meaningful: rows that are mostly zeros, and non-negative rows that
    are stored sparsely or have no dominant direction.
    """
    is_signed = has_negative_values(X)
    if issparse(X) and (not is_signed or is_mostly_zero(X)):
        return None
    sample_rows = _sample_each_class(labels)
    sample = to_dense(X[sample_rows])
    is_nonzero = sample.any(axis=1)
    sample = sample[is_nonzero]
    if not len(sample) or (not is_signed and _compute_mean_cosine(sample, executor) <= _MAX_UNCENTERED_MEAN_COSINE):
        return None

    distances = np.abs(sample - np.median(sample, axis=0)).max(axis=1)
    median_distance = np.median(distances[distances > 0]) if distances.any() else 0
    is_inlier = distances / _MAX_DISTANCE_RATIO <= median_distance
    # Classes have equal weight, since the rows of a dominant class would have no direction from their own mean.
    inlier_labels = labels[sample_rows][is_nonzero][is_inlier]
    weights = 1 / np.bincount(inlier_labels)[inlier_labels]
    return (weights / weights.sum()) @ sample[is_inlier]


def subtract_center(X: Float64Array, center: Float64Array) -> None:
    """Subtract `center` from the rows of `X` in place. A row of zeros represents an empty text, and is unchanged."""
    is_zero = ~X.any(axis=1)
    X -= center
    X[is_zero] = 0


def _sample_each_class(labels: IndexArray) -> IndexArray:
    """Return the indices of about `_SAMPLE_SIZE` rows, evenly spaced within each class, in equal numbers per class."""
    class_counts = np.bincount(labels)
    strides = [ceil_div(count * len(class_counts), _SAMPLE_SIZE) for count in class_counts.tolist()]
    rows_by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(class_counts)[:-1])
    return np.concatenate([rows[::stride] for rows, stride in zip(rows_by_class, strides, strict=True)])


def _compute_mean_cosine(X: Float64Array, executor: Executor) -> float:
    """Return the mean cosine of the pairs of different rows of `X`, none of which is zero."""
    directions = X.copy()
    normalize_rows(directions, executor)
    n_rows = len(X)
    return float(np.sum(directions.sum(axis=0) ** 2) - n_rows) / max(1, n_rows * (n_rows - 1))
