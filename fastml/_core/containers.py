"""Preparation of tensors, data frames and columns of vectors for their conversion to numpy arrays."""

import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
from sklearn import get_config

from fastml._core.large_integers import check_exact_conversion
from fastml._core.typing import Array, ArrayLike

# The names under which pandas and Dask save an unnamed index.
_INDEX_NAME_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")


def detach_tensor(X: ArrayLike) -> ArrayLike:
    """Convert a torch tensor, a list of them, or another array API array to numpy. Return other input unchanged.

    Raise ValueError for masked values, whose mask the conversion would drop.
    """
    if isinstance(X, np.ndarray | np.generic):
        if np.ma.isMaskedArray(X) and np.ma.is_masked(X):
            raise ValueError("The input must have no masked values. Fill them or drop their rows first.")
        return X
    if _is_tensor(X):
        # numpy has no bfloat16 or float8.
        return (X.float() if X.is_floating_point() and X.element_size() < 4 else X).numpy(force=True)
    if isinstance(X, list | tuple) and X and _is_tensor(X[0]):
        return [detach_tensor(row) for row in X]
    return np.asarray(X) if hasattr(type(X), "__array_namespace__") else X


def convert_to_input_namespace(result: Array, X: ArrayLike) -> Any:
    """Return `result` in the array library and on the device of `X` if scikit-learn's array API dispatch is on."""
    if not get_config()["array_api_dispatch"]:
        return result
    if _is_tensor(X):
        import torch

        return torch.asarray(result, device=X.device)
    return X.__array_namespace__().asarray(result, device=X.device) if hasattr(X, "__array_namespace__") else result


def select_feature_keys(keys: list[Any], arrow_schema: Any, required_names: Collection[str]) -> list[Any]:
    """Return `keys` without the columns that hold a saved index, except `required_names`. It can leak the labels."""
    metadata = {} if arrow_schema is None else arrow_schema.pandas_metadata or {}
    index_names = metadata.get("index_columns", [])
    return [
        key
        for key in keys
        if not (isinstance(key, str) and (key in index_names or _INDEX_NAME_PATTERN.fullmatch(key)))
        or key in required_names
    ]


def select_numeric_features(X: ArrayLike, name: str, required_names: Collection[str], *, is_exact: bool) -> ArrayLike:
    """Return a data frame without its saved index, except `required_names`. Return other input unchanged.

    With `is_exact`, raise for a column whose conversion to numbers would lose its unit or merge its decimals.
    """
    if not nw.dependencies.is_into_dataframe(X):
        return X
    if nw.dependencies.is_pandas_dataframe(X) and not X.columns.is_unique:
        return X
    frame = nw.from_native(X, eager_only=True)
    keys = select_feature_keys(frame.columns, X.schema if frame.implementation.is_pyarrow() else None, required_names)
    if len(keys) < frame.shape[1]:
        frame = frame[:, [index for index, key in enumerate(frame.columns) if key in keys]]
    # narwhals reads the schema of a wide pandas frame slowly.
    if is_exact and not (frame.implementation.is_pandas() and all(dtype.kind in "biuf" for dtype in set(X.dtypes))):
        for index, dtype in enumerate(frame.schema.dtypes()):
            if not (dtype.is_float() or dtype.is_integer()):
                _check_keeps_meaning(frame[:, index], name)
    return frame.to_native()


def _check_keeps_meaning(series: Any, name: str) -> None:
    """Raise if `series` is temporal, or holds decimals that are equal in float64."""
    column_name = f"Column {series.name!r} of {name}"
    if series.dtype.is_temporal():
        raise TypeError(f"{column_name} must hold numbers; got {series.dtype}. Convert it to a unit, such as days.")
    if len(series) and (series.dtype == nw.Decimal or isinstance(series[0], Decimal)):
        decimal_by_float: dict[float, Decimal] = {}
        for cell in series.to_list():
            if (
                isinstance(cell, Decimal)
                and cell.is_finite()
                and decimal_by_float.setdefault(float(cell), cell) != cell
            ):
                raise ValueError(
                    f"{column_name} must hold values that stay distinct in float64; "
                    f"got {decimal_by_float[float(cell)]} and {cell}. Subtract a constant, or convert it to float64."
                )


def stack_vector_series(X: ArrayLike, name: str) -> ArrayLike:
    """Return a series, one-column frame or 1-D array of vectors as a 2-D array. Return other input unchanged."""
    is_frame = nw.dependencies.is_into_dataframe(X) and X.shape[1] == 1
    if is_frame or nw.dependencies.is_into_series(X):
        series = nw.from_native(X, eager_only=True)[:, 0] if is_frame else nw.from_native(X, series_only=True)
        if series.dtype.is_numeric():
            return X
        if is_frame:
            name = f"Column {series.name!r} of {name}"
        if series.dtype == nw.Array and not series.null_count() and (values := series.to_numpy()).ndim == 2:
            return values
        cells = series.to_list()
    elif isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype == object:
        cells = X.tolist()
    elif hasattr(X, "to_pylist") and not hasattr(X, "columns"):  # A pyarrow Array.
        cells = X.to_pylist()
    else:
        return X
    return _stack_vectors(cells, name) if any(map(_is_vector, cells)) else X


def expand_vector_columns(X: ArrayLike, name: str) -> ArrayLike | None:
    """Return a data frame with one column per element of each vector column, or None if `X` has no such column.

    Raise ValueError for a column of text.
    """
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return None
    columns: dict[str, Any] = {}
    has_vectors = False
    for series in frame.iter_columns():
        column_name = f"Column {series.name!r} of {name}"
        native = series.to_native()
        vectors = stack_vector_series(native, column_name)
        if vectors is native:
            _check_no_text(series, column_name)
            columns[str(series.name)] = series.to_numpy()
        else:
            has_vectors = True
            columns |= {f"{series.name}[{index}]": values for index, values in enumerate(vectors.T)}
    return nw.from_dict(columns, backend=frame.implementation).to_native() if has_vectors else None


def _is_tensor(X: ArrayLike) -> bool:
    return type(X).__module__.startswith("torch") and hasattr(X, "detach")


def _is_vector(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _stack_vectors(cells: list[Any], name: str) -> Array:
    """Return equally long vectors as the rows of an array."""
    length = len(next(filter(_is_vector, cells)))
    for row, cell in enumerate(cells):
        if not _is_vector(cell) or len(cell) != length:
            actual = f"length {len(cell)}" if _is_vector(cell) else repr(cell)
            raise ValueError(f"{name} must hold vectors of one length, {length}; got {actual} at row {row}.")
    vectors = [detach_tensor(cell) for cell in cells]
    matrix = np.array(vectors)
    if matrix.ndim == 2:
        check_exact_conversion(vectors, matrix, name)
    return matrix


def _check_no_text(series: Any, name: str) -> None:
    """Raise ValueError for the first string in `series` that is not a number."""
    for row, cell in enumerate([] if series.dtype.is_numeric() else series.to_list()):
        if isinstance(cell, str):
            try:
                float(cell)
            except ValueError:
                raise ValueError(
                    f"{name} must hold numbers; got {cell!r} at row {row}. Correct the cell, or encode the column."
                ) from None
