"""Validation of `y`, and factorization of class labels."""

import warnings
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array

from fastml._core.containers import detach_tensor
from fastml._core.parameters import InvalidTypeError
from fastml._core.typing import Array, ArrayLike, IndexArray

# Non-negative integer labels below this value are factorized by counting, which is faster than sorting.
_MAX_COUNTED_LABEL = 1024


def check_targets(
    estimator: BaseEstimator, y: ArrayLike, n_rows: int | None, *, numeric: bool, copy: bool = True
) -> Array:
    """Return `y` as a 1-D or 2-D array of regression targets (`numeric`) or of labels.

    Its length is compared with `n_rows` unless that is None.
    """
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if issparse(y):
        raise TypeError("y must be dense; got a sparse matrix. Call its toarray() method first.")
    y = detach_tensor(y) if numeric else convert_labels(y)
    if type(y) is np.ndarray and y.ndim == 1 and len(y) and y.dtype.kind in "biu":
        y = y.copy() if copy else y
    else:
        dtype = "numeric" if numeric else None
        ensure_finite = numeric or y.dtype != object
        y = check_array(y, ensure_2d=False, dtype=dtype, ensure_all_finite=ensure_finite, copy=copy, input_name="y")
    if n_rows is not None:
        check_length("y", len(y), n_rows)
    return y


def convert_labels(y: ArrayLike, name: str = "y") -> Array:
    """Convert labels to an array without changing their values, and raise ValueError for a null or None label.

    Python integers, booleans or floats in an object array get their numpy dtype. scikit-learn's `check_array` would
    convert pandas' nullable integers to floats, which merges large labels.
    """
    # numpy replaces the nulls of a pyarrow dictionary array by another label.
    for column in y.itercolumns() if hasattr(y, "itercolumns") else [y]:
        if isinstance(getattr(column, "null_count", None), int) and column.null_count:
            raise _make_missing_label_error(name, None, np.argmax(np.asarray(column.is_null())))
    try:
        labels = np.asarray(detach_tensor(y))
    except ValueError as error:
        raise ValueError(f"{name} must have equally many labels in each row: {error}") from error
    if labels.dtype.kind in "mM" and labels.ndim and np.isnat(labels).any():
        raise _make_missing_label_error(name, "NaT", np.argwhere(np.isnat(labels))[0, 0])
    # numpy converts a NaN or a number in a list of strings to a string.
    is_converted_list = labels.dtype.kind == "U" and isinstance(y, list | tuple) and labels.ndim == 1
    if is_converted_list and not all(isinstance(label, str) for label in y):
        labels = np.array(y, object)
    elif labels.dtype.kind == "T":
        labels = labels.astype(object)
    return _convert_object_labels(labels, name) if labels.dtype == object else labels


def _convert_object_labels(labels: Array, name: str) -> Array:
    """Reject missing values in an object array, and give it a numeric dtype if that changes no value."""
    values = labels.ravel().tolist()
    types = set(map(type, values))
    if types <= {str}:
        return labels
    for index, value in enumerate(values):
        if is_missing(value):
            raise _make_missing_label_error(name, value, np.unravel_index(index, labels.shape or (1,))[0])
    if all(issubclass(label_type, Real | np.bool_) for label_type in types):
        numbers = np.array(values)
        if numbers.tolist() == values:
            return numbers.reshape(labels.shape)
    return labels


def is_missing(value: Any) -> bool:
    """Return whether a Python object is None, NaN, NaT or pandas' NA."""
    return value is None or type(value).__name__ == "NAType" or bool(np.any(value != value))


def _make_missing_label_error(name: str, value: Any, row: Any) -> ValueError:
    return InvalidTypeError(f"{name} must have a label in every row, but some are missing; got {value} at row {row}.")


def check_length(name: str, length: int, n_rows: int) -> None:
    """Raise ValueError unless `length`, the row count of the argument `name`, equals `n_rows`, that of X."""
    if length != n_rows:
        raise ValueError(f"{name} must have {n_rows} rows, like X; got {length}.")


def ravel_column_vector(y: Array) -> Array:
    """Return a `y` of shape (n, 1) as a vector, with scikit-learn's warning. Return other shapes unchanged."""
    if y.ndim == 2 and y.shape[1] == 1:
        # scikit-learn's estimator checks match the start of this message.
        message = "A column-vector y was passed when a 1d array was expected. It is converted to shape (n_samples,)."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        return y[:, 0]
    return y


def check_labels(estimator: BaseEstimator, y: ArrayLike, n_rows: int) -> tuple[Any, IndexArray]:
    """Validate a single-output `y`, and return the sorted classes and each row's class index."""
    y = ravel_column_vector(check_targets(estimator, y, n_rows, numeric=False, copy=False))
    if y.ndim > 1:
        raise ValueError(f"y must have one label per row for {type(estimator).__name__}; got shape {y.shape}.")
    return encode_labels(y)


def encode_labels(labels: Array) -> tuple[Any, IndexArray]:
    """Return the sorted classes and each label's class index. Raise ValueError if `labels` is continuous."""
    classes, codes = factorize_labels(labels)
    # scikit-learn rejects all objects other than strings, such as the intervals of `pandas.cut`.
    if labels.dtype == object and isinstance(classes[0], Decimal):
        check_classification_targets(labels.astype(np.float64))
    has_discrete_objects = labels.dtype == object and not isinstance(classes[0], str | float | tuple)
    if labels.dtype.kind not in "biuSU" and not has_discrete_objects:
        check_classification_targets(labels)
    return classes, codes


def merge_classes(chunk_classes: Sequence[Array]) -> Array:
    """Return the sorted classes of a `y`, given the classes of each of its chunks."""
    if len(chunk_classes) == 1 and chunk_classes[0].dtype.kind in "biu":
        return np.sort(chunk_classes[0])
    # scikit-learn warns that most labels are distinct, which is expected of a list of classes.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return encode_labels(np.concatenate(chunk_classes))[0]


def factorize_objects(values: list[Any]) -> tuple[list[Any], Array]:
    """Return the distinct hashable `values` in order of first occurrence, and each value's int32 index among them."""
    distinct_values = list(dict.fromkeys(values))
    code_by_value = {value: code for code, value in enumerate(distinct_values)}
    return distinct_values, np.fromiter(map(code_by_value.__getitem__, values), np.int32, len(values))


def factorize_labels(labels: Array) -> tuple[Any, IndexArray]:
    """Return the sorted distinct `labels`, and each label's index among them."""
    try:
        if labels.dtype == object:
            # Hashing every label and sorting the distinct ones is faster than sorting every label.
            distinct_labels, codes = factorize_objects(labels.tolist())
            classes, ranks = np.unique(np.fromiter(distinct_labels, object), return_inverse=True)
            return classes, ranks[codes]
        if labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < _MAX_COUNTED_LABEL:
            values = labels.astype(np.int64, copy=False)
            is_present = np.bincount(values, minlength=1) > 0
            return np.flatnonzero(is_present).astype(labels.dtype), (np.cumsum(is_present) - 1)[values]
        return np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"Labels must be sortable, but some are missing or their types are mixed: {error}.") from error
