"""Class labels and sample weights, processed in chunks so that they can be larger than memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import column_or_1d

from fastml._core.targets import check_targets, encode_labels, factorize_labels, merge_classes
from fastml._core.typing import Array, ArrayLike, Float64Array
from fastml._core.validation import check_sample_weight, quantize_weights
from fastml.tree._data.schema import CATEGORY, MIXED
from fastml.tree._data.sources import Source
from fastml.tree._data.storage import Storage, iter_row_slices


def read_labels(estimator: BaseEstimator, y: ArrayLike, n_rows: int | None, storage: Storage) -> tuple[Array, Array]:
    """Validate `y`, and return the sorted classes and each row's int32 class index."""
    y = check_targets(estimator, y, n_rows, numeric=False, copy=False)
    if y.ndim == 2 and y.shape[1] > 1:
        raise ValueError(
            f"y must have one column, because multi-output trees are not supported; got shape {y.shape}. "
            "Fit one tree per output."
        )
    if y.ndim == 2:
        y = column_or_1d(y, warn=True)
    return _merge_label_chunks((factorize_labels(y[rows]) for rows in iter_row_slices(len(y))), len(y), storage)


def find_label_column(source: Source, name: str) -> int:
    """Return the index of the column `name`, or raise ValueError unless `source` has it and at least one other."""
    if source.column_names is None or name not in source.column_names or len(source.column_names) < 2:
        raise ValueError(f"y must name a column of X, and X must have at least one other column; got y={name!r}.")
    return source.column_names.index(name)


def read_label_column(source: Source, column: int, storage: Storage) -> tuple[Array, Array]:
    """Return the sorted classes in `column` of `source`, and each row's int32 class index."""

    def iter_label_chunks() -> Iterator[tuple[Array, Array]]:
        for chunk in source.iter_column_chunks(column, as_category=True):
            if chunk.feature_type != CATEGORY or chunk.subtype == MIXED or chunk.values.min() < 0:
                raise ValueError(
                    f"The label column {source.get_column_name(column)} must hold a class in every row; "
                    "got missing values or mixed types."
                )
            dtype = object if isinstance(chunk.categories[0], str) else None
            yield np.array(chunk.categories, dtype), chunk.values

    return _merge_label_chunks(iter_label_chunks(), source.shape[0], storage)


def _merge_label_chunks(chunks: Iterable[tuple[Array, Array]], n_rows: int, storage: Storage) -> tuple[Array, Array]:
    """Merge separately factorized `chunks` of (classes, class indices) into sorted classes and indices among them."""
    labels = storage.allocate((n_rows,), np.int32)
    chunk_classes = []
    chunk_rows = []
    start = 0
    for classes, class_indices in chunks:
        rows = slice(start, start + len(class_indices))
        labels[rows] = class_indices
        chunk_classes.append(classes)
        chunk_rows.append(rows)
        start = rows.stop
        if classes.dtype.kind == "f":
            encode_labels(classes)  # Rejects continuous targets before the remaining chunks are read.
    all_classes = merge_classes(chunk_classes)
    for classes, rows in zip(chunk_classes, chunk_rows, strict=True):
        if not np.array_equal(classes, all_classes):
            labels[rows] = np.searchsorted(all_classes, classes)[labels[rows]]
    return all_classes, labels


def compute_row_weights(
    sample_weight: ArrayLike, class_weight: Any, classes: Array, labels: Array
) -> tuple[Float64Array | None, float]:
    """Return the product of `sample_weight` and `class_weight`, and the scale that restores its original units.

    The weights are quantized so that all their sums are exact. They are None if all are 1.
    """
    if sample_weight is None and class_weight is None:
        return None, 1
    weights = np.array(check_sample_weight(sample_weight, len(labels)))
    class_weights = _compute_class_weights(class_weight, classes, labels)
    for rows in iter_row_slices(len(labels)):
        weights[rows] *= class_weights[labels[rows]]
    total_weight = weights.sum()
    if not 0 < total_weight < math.inf:
        raise ValueError(
            f"The sum of sample_weight times class_weight must be finite and greater than zero; got {total_weight}."
        )
    if weights.min() == weights.max() == 1:
        return None, 1
    return weights, quantize_weights(weights)


def get_nonzero_weight_mask(weights: Float64Array | None, storage: Storage) -> Array | None:
    """Return the mask of the rows with a positive weight, or None if that is every row."""
    if weights is None or weights.all():
        return None
    row_mask = storage.allocate(weights.shape, bool)
    for rows in iter_row_slices(len(weights)):
        row_mask[rows] = weights[rows] > 0
    return row_mask


def count_classes(
    labels: Array, n_classes: int, weights: Float64Array | None = None, row_mask: Array | None = None
) -> Float64Array:
    """Return the total weight of each class over the rows in `row_mask`, or over all rows if it is None."""
    class_counts = np.zeros(n_classes)
    for rows in iter_row_slices(len(labels)):
        selected = slice(None) if row_mask is None else row_mask[rows]
        selected_weights = None if weights is None else weights[rows][selected]
        class_counts += np.bincount(labels[rows][selected], selected_weights, n_classes)
    return class_counts


def _compute_class_weights(class_weight: Any, classes: Array, labels: Array) -> Float64Array:
    """Validate `class_weight`, and return the weight of each of the `classes`."""
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return len(labels) / (len(classes) * count_classes(labels, len(classes)))
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {class_weight!r}.")
    # A cross-validation fold can lack a class, so an unknown key is an error only if it could be a misspelling.
    unknown_keys = set(class_weight) - set(classes.tolist())
    unweighted_classes = set(classes.tolist()) - set(class_weight)
    if unknown_keys and unweighted_classes:
        raise ValueError(
            f"The keys of class_weight must be classes of y; got {unknown_keys}, "
            f"and no weight for {unweighted_classes}."
        )
    weights = np.array([class_weight.get(label, 1) for label in classes.tolist()], np.float64)
    if not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError(f"The values of class_weight must be finite and non-negative; got {class_weight!r}.")
    return weights
