"""Validation and conversion of feature matrices and sample weights."""

import math
from collections.abc import Callable, Collection
from copy import copy
from functools import partial

import numpy as np
from narwhals.stable.v1.dependencies import is_pandas_dataframe
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from fastml._core.containers import detach_tensor, expand_vector_columns, select_numeric_features, stack_vector_series
from fastml._core.large_integers import check_exact_conversion, check_exact_integers, has_large_integers
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, Matrix
from fastml._kernels.core.points import DTYPES

_VALUES_PER_TASK = 1 << 18
# Leaves headroom below the float64 maximum for sums of weighted terms.
_MAX_TOTAL_WEIGHT = 1e300
# Weights are rescaled if the binary exponent of their sum reaches this magnitude.
_MAX_WEIGHT_EXPONENT = 100
_FLOAT64_MANTISSA_BITS = 52
_RADIAN_BOUNDS = {"latitudes from -pi/2 to pi/2": math.pi / 2, "longitudes from -2 pi to 2 pi": 2 * math.pi}
# Admits a bound that was rounded up, as it is in float32.
_RADIAN_TOLERANCE = 1 + 1e-4


class NotFiniteError(ValueError):
    """A non-finite input value. The arguments are the input's name, "NaN" or "infinity", the row and the column."""

    def __str__(self) -> str:
        return "{} contains {} at row {}, column {}. Impute it or drop that row.".format(*self.args)


def check_matrix(X: ArrayLike, name: str = "X", *, allow_large_integers: bool = False) -> Matrix:
    """Return `X` as a 2-D array or CSR matrix that the kernels can read. It may still contain NaN.

    An integer that float64 would round is an error, unless the result has an integer dtype and the caller handles
    such values (`allow_large_integers`).
    """
    if _is_kernel_compatible(X):
        X = X if type(X) is np.ndarray else _check_csr(X)
    else:
        X = _convert_matrix(X, name, partial(check_array, input_name=name))
    if not allow_large_integers:
        check_exact_integers(X, name)
    return X


def check_features(
    estimator: BaseEstimator, X: ArrayLike, *, reset: bool, allow_large_integers: bool = False
) -> Matrix:
    """Convert `X` like `check_matrix`, and record (`reset`) or compare the estimator's feature count and names."""
    if reset:
        vars(estimator).pop("_rounds_large_integers", None)
    # Only a model that was saved in format 1 has this attribute.
    is_exact = not hasattr(estimator, "_rounds_large_integers")
    skips_scikit_learn = _is_kernel_compatible(X) and not hasattr(estimator, "feature_names_in_")
    if reset or not skips_scikit_learn:
        _check_column_order(estimator, X, reset=reset)
    if skips_scikit_learn and reset:
        estimator.n_features_in_ = X.shape[1]
    if skips_scikit_learn and X.shape[1] == estimator.n_features_in_:
        X = X if type(X) is np.ndarray else _check_csr(X)
    else:
        required_names = () if reset else getattr(estimator, "feature_names_in_", ())
        X = _convert_matrix(X, "X", partial(validate_data, estimator, reset=reset), required_names, is_exact=is_exact)
    if not is_exact:
        return X.astype(np.float64) if has_large_integers(X) else X
    if not allow_large_integers:
        check_exact_integers(X)
    return X


def _check_column_order(estimator: BaseEstimator, X: ArrayLike, *, reset: bool) -> None:
    """Record or compare the order of column labels other than strings, which scikit-learn ignores."""
    has_other_labels = is_pandas_dataframe(X) and X.shape[1] > 0 and not isinstance(X.columns[0], str)
    labels = list(map(str, X.columns)) if has_other_labels else None
    if reset:
        vars(estimator).pop("_column_order", None)
        if labels is not None:
            estimator._column_order = labels
        return
    expected = getattr(estimator, "_column_order", None)
    if labels is not None and expected is not None and labels != expected and set(labels) == set(expected):
        index = next(index for index, label in enumerate(labels) if expected[index : index + 1] != [label])
        raise ValueError(
            f"The columns of X must be in the same order as in fit; got column {labels[index]} at position {index}."
        )


def _convert_matrix(
    X: ArrayLike,
    name: str,
    validate: Callable[..., Matrix],
    required_names: Collection[str] = (),
    *,
    is_exact: bool = True,
) -> Matrix:
    """Convert any supported container by `validate`, which takes the keywords of scikit-learn's `check_array`.

    A saved index is dropped unless it is in `required_names`. With `is_exact`, a lossy conversion is an error.
    """

    def convert(container: ArrayLike) -> Matrix:
        matrix = _to_kernel_dtype(validate(container, accept_sparse="csr", ensure_all_finite=False), name)
        if is_exact:
            check_exact_conversion(container, matrix, name)
        return matrix

    X = stack_vector_series(select_numeric_features(detach_tensor(X), name, required_names, is_exact=is_exact), name)
    try:
        return convert(X)
    except TypeError, ValueError:
        # Columns are inspected only after a failure, since that is slow for a wide frame.
        expanded = expand_vector_columns(X, name)
        if expanded is None:
            raise
    return convert(expanded)


def _is_kernel_compatible(X: ArrayLike) -> bool:
    """Return whether `X` needs no conversion, so that scikit-learn's slower validation can be skipped."""
    if type(X) is np.ndarray:
        return X.ndim == 2 and X.size > 0 and X.dtype in DTYPES and X.flags.aligned
    return type(X) in (csr_array, csr_matrix) and X.ndim == 2 and min(X.shape) > 0 and X.dtype in DTYPES


def _check_csr(X: Matrix) -> Matrix:
    """Validate the index arrays of a CSR matrix, without modifying the caller's object."""
    X = copy(X)  # `check_format` may replace its arrays.
    X.check_format(full_check=True)
    # Kernels sum duplicate entries as floats, whereas `toarray` saturates booleans and wraps small integers.
    if X.dtype.kind != "f" and X.dtype.itemsize < 8 and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _to_kernel_dtype(X: Matrix, name: str) -> Matrix:
    """Convert the result of `check_array` to an aligned array of a native dtype in `DTYPES`, or to valid CSR."""
    if X.dtype == object:  # For example, a list that contains Decimals or None.
        X = X.astype(np.float64)
    if X.dtype.kind not in "biuf":
        raise TypeError(f"{name} must contain real numbers; got dtype {X.dtype}.")
    if issparse(X):
        return _check_csr(X)
    dtype = X.dtype.newbyteorder("=")
    return np.require(X, dtype if dtype in DTYPES else get_float_dtype(dtype), ["ALIGNED", "ENSUREARRAY"])


def get_float_dtype(dtype: np.dtype) -> type[np.floating]:
    """Return float32 if it represents every value of `dtype`, and float64 otherwise."""
    return np.float32 if dtype.itemsize < 4 or dtype == np.float32 else np.float64


def check_finite(X: Matrix, executor: Executor, name: str = "X", *, allow_nan: bool = False) -> None:
    """Raise NotFiniteError if `X` contains infinity, or NaN without `allow_nan`."""
    if X.dtype.kind != "f":
        return
    values = X if isinstance(X, np.ndarray) else X.data[:, None]

    def check_chunk(start: int, stop: int) -> None:
        chunk = values[start:stop]
        if math.isfinite(chunk.min()) and math.isfinite(chunk.max()):
            return
        is_invalid = np.isinf(chunk) if allow_nan else ~np.isfinite(chunk)
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            description = "NaN" if np.isnan(chunk[row, column]) else "infinity"
            row += start
            if values is not X:  # `row` is an index into `X.data`.
                column = X.indices[row]
                row = np.searchsorted(X.indptr, row, side="right") - 1
            raise NotFiniteError(name, description, int(row), int(column))

    executor.parallel_for(check_chunk, len(values), _get_rows_per_task(values))


def check_metric_domain(X: Matrix, metric: object, executor: Executor) -> None:
    """Raise ValueError if `X` has a value for which the effective `metric` is not defined."""
    check_finite(X, executor, allow_nan=metric == "nan_euclidean")
    if metric == "haversine":
        check_radians(X)


def check_radians(X: Matrix, name: str = "X") -> None:
    """Raise ValueError unless the (latitude, longitude) rows of a dense `X` are within the range of radians."""
    if not isinstance(X, np.ndarray) or X.shape[1] != 2:
        return
    for column, (description, bound) in enumerate(_RADIAN_BOUNDS.items()):
        extreme = max(X[:, column].min().item(), X[:, column].max().item(), key=abs)
        if abs(extreme) > bound * _RADIAN_TOLERANCE:
            raise ValueError(
                f"Column {column} of {name} must hold {description} for the haversine metric; got {extreme}. "
                "Convert degrees with numpy.radians, and put latitude first."
            )


def copy_c_contiguous(X: Matrix, executor: Executor) -> Matrix:
    """Return a copy of `X`, in C order if it is dense, so that a fitted model does not alias its input."""
    if not isinstance(X, np.ndarray):
        return X.copy()
    result = np.empty(X.shape, X.dtype)

    def copy_chunk(start: int, stop: int) -> None:
        np.copyto(result[start:stop], X[start:stop])

    executor.parallel_for(copy_chunk, len(X), 4 * _get_rows_per_task(X))
    return result


def _get_rows_per_task(X: Array) -> int:
    return max(1, _VALUES_PER_TASK // X.shape[1])


def check_sample_weight(sample_weight: ArrayLike, n_rows: int) -> Float64Array:
    """Return a read-only array of `n_rows` finite, non-negative weights. None means all ones."""
    if sample_weight is None:
        return np.broadcast_to(1.0, n_rows)
    try:
        weights = np.asarray(detach_tensor(sample_weight), np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"sample_weight must hold numbers: {error}") from error
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight must be a scalar or have shape ({n_rows},); got shape {weights.shape}.")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        raise ValueError(f"sample_weight must be finite and non-negative; got {weights[~is_valid][0]}.")
    max_weight = _MAX_TOTAL_WEIGHT / n_rows
    if weights.max() > max_weight:
        raise ValueError(
            f"sample_weight must be at most {max_weight:.3g}, or its sum is too large for float64; "
            f"got {weights.max():.3g}. Scale the weights down."
        )
    if not weights.any():
        raise ValueError("sample_weight must contain a positive value, but every sample weight is zero.")
    return np.broadcast_to(np.require(weights, requirements="A"), n_rows)


def quantize_weights(weights: Float64Array) -> float:
    """Round each weight up in place, by less than 2^-51 of the total, so that every sum of weights is exact.

    Weights whose squares could leave the range of float64 are also rescaled. Return the factor that undoes that.
    """
    exponent = math.frexp(weights.sum())[1]
    result_exponent = exponent if abs(exponent) < _MAX_WEIGHT_EXPONENT else 0
    np.ldexp(weights, _FLOAT64_MANTISSA_BITS - exponent, out=weights)
    np.ceil(weights, out=weights)
    np.ldexp(weights, result_exponent - _FLOAT64_MANTISSA_BITS, out=weights)
    return math.ldexp(1, exponent - result_exponent)
