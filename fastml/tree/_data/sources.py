"""Column-wise access to each type of `X` that a tree accepts."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
from scipy.sparse import issparse

from fastml._core.containers import detach_tensor, select_feature_keys
from fastml._core.large_integers import MAX_EXACT_INTEGER, has_large_integers
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Matrix
from fastml._core.validation import NotFiniteError, check_finite, check_matrix
from fastml.tree._data.column_chunks import ColumnChunk, read_array
from fastml.tree._data.series import read_series, read_vectors

_MAX_BATCH_ROWS = 1 << 16
# Converting a data frame of mixed dtypes to one matrix copies it, at 8 bytes per value.
_MAX_COPIED_VALUES = 1 << 22


class Source(ABC):
    """A table that is read by column, in chunks."""

    shape: tuple[int, int]
    # None unless every column name is a string.
    column_names: list[str] | None = None
    # The column names as strings, if a data frame has some that are not.
    column_labels: list[str] | None = None
    # The index of the first column, if this source is part of a wider table.
    column_offset = 0
    is_numeric_matrix = False

    def get_column_name(self, column: int) -> str:
        """Return the quoted name of `column`, or else its index, for use in error messages."""
        if self.column_labels is not None:
            return self.column_labels[column]
        return str(self.column_offset + column) if self.column_names is None else repr(self.column_names[column])

    def check_no_infinity(self, values: Matrix, columns: Sequence[int] | None, executor: Executor) -> None:
        """Raise ValueError if `values` contains infinity. It holds the given `columns`, or all if that is None."""
        try:
            check_finite(values, executor, allow_nan=True)
        except NotFiniteError as error:
            index = error.args[3]
            name = self.get_column_name(columns[index] if columns else index)
            raise ValueError(f"Column {name} of X contains infinity; its values must be finite or NaN.") from None

    def to_numeric_matrix(self, columns: list[int] | None) -> Matrix | None:
        """Return the given `columns` (None for all) as one numeric matrix, or None if that would be expensive."""
        return None

    @abstractmethod
    def iter_column_chunks(self, column: int, as_category: bool) -> Iterator[ColumnChunk]:
        """Yield the values of `column` in row order. With `as_category`, numbers are read as categories."""

    @abstractmethod
    def iter_batches(self, max_rows: int) -> Iterator[Source]:
        """Yield consecutive sources of at most `max_rows` rows, each of which returns a column as one chunk."""


class ArraySource(Source):
    """A 2-D numpy array of any dtype."""

    def __init__(self, X: Array) -> None:
        self.X = X
        self.shape = X.shape
        self.is_numeric_matrix = X.dtype.kind in "biuf"

    def to_numeric_matrix(self, columns: list[int] | None) -> Matrix | None:
        return self.X if self.is_numeric_matrix else None

    def find_large_integer_columns(self) -> Array:
        """Return the mask of the columns that hold integers that float64 can merge."""
        mask = np.zeros(self.shape[1], bool)
        if self.X.dtype.kind in "iu":
            for start in range(0, len(self.X), _MAX_BATCH_ROWS):
                rows = self.X[start : start + _MAX_BATCH_ROWS]
                if has_large_integers(rows):
                    mask |= (rows.max(axis=0) >= MAX_EXACT_INTEGER) | (rows.min(axis=0) <= -MAX_EXACT_INTEGER)
        return mask

    def get_column(self, column: int) -> Array:
        return self.X[:, column]

    def iter_column_chunks(self, column: int, as_category: bool) -> Iterator[ColumnChunk]:
        for start in range(0, len(self.X), _MAX_BATCH_ROWS):
            yield read_array(self.X[start : start + _MAX_BATCH_ROWS, column], self.get_column_name(column), as_category)

    def iter_batches(self, max_rows: int) -> Iterator[Source]:
        batch_size = min(max_rows, _MAX_BATCH_ROWS)
        return (ArraySource(self.X[start : start + batch_size]) for start in range(0, len(self.X), batch_size))


class SparseSource(Source):
    """A CSR matrix."""

    def __init__(self, X: Matrix) -> None:
        self.X = X
        self.shape = X.shape
        self.is_numeric_matrix = True

    @cached_property
    def X_csc(self) -> Matrix:
        return self.X.tocsc()

    def to_numeric_matrix(self, columns: list[int] | None) -> Matrix | None:
        return self.X

    def find_large_integer_columns(self) -> Array:
        """Return the mask of the columns that hold integers that float64 can merge."""
        mask = np.zeros(self.shape[1], bool)
        if has_large_integers(self.X.data):
            mask[self.X.indices[np.abs(self.X.data.astype(np.float64)) >= MAX_EXACT_INTEGER]] = True
        return mask

    def get_column(self, column: int) -> Array:
        """Return `column` as a dense float64 array, with duplicate entries summed."""
        start, stop = self.X_csc.indptr[column : column + 2]
        values = np.bincount(self.X_csc.indices[start:stop], self.X_csc.data[start:stop], self.shape[0])
        return values.astype(np.float64, copy=False)

    def iter_column_chunks(self, column: int, as_category: bool) -> Iterator[ColumnChunk]:
        # `get_column` would round large integers, and hide that categories are float32.
        values = self.X_csc[:, [column]].toarray()[:, 0]
        yield read_array(values, self.get_column_name(column), as_category)

    def iter_batches(self, max_rows: int) -> Iterator[Source]:
        return (SparseSource(self.X[start : start + max_rows]) for start in range(0, self.shape[0], max_rows))


class FrameSource(Source):
    """The columns `column_keys` of an in-memory data frame of any library that narwhals supports.

    With `expand_vectors`, a column "x" of vectors becomes the columns "x[0]", "x[1]" and so on.
    """

    def __init__(self, frame: nw.DataFrame[Any], column_keys: list[Any], expand_vectors: bool = False) -> None:
        self.frame = frame
        self.vector_elements: dict[str, Array] = {}
        self.column_keys = self._expand_vectors(column_keys) if expand_vectors else column_keys
        self.shape = (len(frame), len(self.column_keys))
        if all(isinstance(key, str) for key in self.column_keys):
            self.column_names = list(self.column_keys)
        else:
            self.column_labels = list(map(str, self.column_keys))

    def _expand_vectors(self, column_keys: list[Any]) -> list[Any]:
        """Fill `vector_elements`, and return `column_keys` with each column of vectors replaced by its elements."""
        element_keys = {}
        for key in _find_nested_columns(self.frame):
            matrix = read_vectors(self.frame.get_column(key))
            if matrix is not None:
                element_keys[key] = [f"{key}[{index}]" for index in range(matrix.shape[1])]
                self.vector_elements.update(zip(element_keys[key], matrix.T, strict=True))
        if not element_keys:
            return column_keys
        return [element_key for key in column_keys for element_key in element_keys.get(key, [key])]

    def to_numeric_matrix(self, columns: list[int] | None) -> Matrix | None:
        native = self.frame.to_native()
        if not self.frame.implementation.is_pandas() or self.vector_elements or native.shape[1] != self.shape[1]:
            return None
        selected = native if columns in (None, list(range(self.shape[1]))) else native.iloc[:, columns]
        dtypes = set(selected.dtypes.tolist())
        is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)
        if is_numeric and (len(dtypes) == 1 or selected.size < _MAX_COPIED_VALUES):
            return check_matrix(selected.to_numpy(), allow_large_integers=True)
        return None

    def iter_column_chunks(self, column: int, as_category: bool) -> Iterator[ColumnChunk]:
        key = self.column_keys[column]
        if key in self.vector_elements:
            yield read_array(self.vector_elements[key], self.get_column_name(column), as_category)
        else:
            yield read_series(self.frame.get_column(key), self.get_column_name(column), as_category)

    def iter_batches(self, max_rows: int) -> Iterator[Source]:
        if max_rows >= self.shape[0]:
            yield self
            return
        for start in range(0, self.shape[0], max_rows):
            batch = copy(self)
            batch.frame = self.frame[start : start + max_rows]
            batch.vector_elements = {
                key: values[start : start + max_rows] for key, values in self.vector_elements.items()
            }
            batch.shape = (len(batch.frame), self.shape[1])
            yield batch


class DatasetSource(Source):
    """The columns `column_names` of a pyarrow dataset, which may be larger than memory."""

    column_names: list[str]

    def __init__(self, dataset: Any, column_names: list[str]) -> None:
        self.dataset = dataset
        self.column_names = column_names
        self.shape = (dataset.count_rows(), len(self.column_names))

    def iter_column_chunks(self, column: int, as_category: bool) -> Iterator[ColumnChunk]:
        name = self.column_names[column]
        for frame in self._iter_frames([name], _MAX_BATCH_ROWS):
            yield read_series(frame.get_column(name), self.get_column_name(column), as_category)

    def iter_batches(self, max_rows: int) -> Iterator[Source]:
        frames = self._iter_frames(self.column_names, min(max_rows, _MAX_BATCH_ROWS))
        return (FrameSource(frame, self.column_names) for frame in frames)

    def _iter_frames(self, names: list[str], max_rows: int) -> Iterator[nw.DataFrame[Any]]:
        """Yield the columns `names` in frames of at most `max_rows` rows.

        Each row group is scanned separately, because a scan of the whole dataset buffers many batches ahead.
        """
        import pyarrow

        for fragment in self.dataset.get_fragments():
            row_groups = fragment.split_by_row_group() if hasattr(fragment, "split_by_row_group") else [fragment]
            for row_group in row_groups:
                for batch in row_group.to_batches(
                    schema=self.dataset.schema, columns=names, batch_size=max_rows, batch_readahead=0, use_threads=False
                ):
                    if batch.num_rows:
                        yield nw.from_native(pyarrow.Table.from_batches([batch]), eager_only=True)
        pyarrow.default_memory_pool().release_unused()


def _find_nested_columns(frame: nw.DataFrame[Any]) -> list[Any]:
    """Return the keys of the columns of `frame` whose dtype can hold vectors."""
    native = frame.to_native()
    if frame.implementation.is_polars():
        return [key for key, dtype in native.schema.items() if dtype.is_nested() and hasattr(dtype, "inner")]
    if frame.implementation.is_pyarrow():
        return [field.name for field in native.schema if _is_arrow_list(field.type)]
    dtypes = native.dtypes.tolist()
    nested_dtypes = {
        dtype
        for dtype in set(dtypes)
        if dtype == np.dtype(object) or _is_arrow_list(getattr(dtype, "pyarrow_dtype", None))
    }
    return (
        [key for key, dtype in zip(frame.columns, dtypes, strict=True) if dtype in nested_dtypes]
        if nested_dtypes
        else []
    )


def _is_arrow_list(arrow_type: Any) -> bool:
    return hasattr(arrow_type, "value_field")


def make_source(
    X: ArrayLike, *, allow_text: bool, required_names: Collection[str] = (), expand_vectors: bool = True
) -> Source:
    """Validate `X`, and wrap it in a `Source`. An array must be numeric or temporal unless `allow_text` is set.

    A saved index is omitted unless it is in `required_names`. `expand_vectors` is as in `FrameSource`.
    """
    source = _wrap_input(X, allow_text, required_names, expand_vectors)
    if 0 in source.shape:
        raise ValueError(f"X must have at least one row and one column; got shape {source.shape}.")
    return source


def _wrap_input(X: ArrayLike, allow_text: bool, required_names: Collection[str], expand_vectors: bool) -> Source:
    """Return the `Source` for the type of `X`, without importing an optional library."""
    if not (isinstance(X, np.ndarray) or issparse(X)):
        dataset_module = sys.modules.get("pyarrow.dataset")
        if dataset_module and isinstance(X, dataset_module.Dataset):
            row_filter = X._scan_options.get("filter")
            if row_filter is not None:
                raise ValueError(
                    f"X must be an unfiltered dataset, because it is read by row group; got the filter {row_filter}. "
                    "Write the filtered rows to a new dataset first."
                )
            return DatasetSource(X, select_feature_keys(X.schema.names, X.schema, required_names))
        pyarrow = sys.modules.get("pyarrow")
        if pyarrow and isinstance(X, pyarrow.RecordBatch):
            X = pyarrow.Table.from_batches([X])
        frame = nw.from_native(X, pass_through=True)
        if isinstance(frame, nw.DataFrame) and nw.get_level(frame) == "full":
            arrow_schema = frame.to_native().schema if frame.implementation.is_pyarrow() else None
            return FrameSource(frame, select_feature_keys(frame.columns, arrow_schema, required_names), expand_vectors)
        if isinstance(frame, nw.DataFrame | nw.LazyFrame | dict | str | os.PathLike):
            raise TypeError(
                f"X must be an array, an in-memory data frame or a pyarrow dataset; got {type(X).__name__}."
            )
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "Mm":
        return ArraySource(np.asarray(detach_tensor(X)))
    if allow_text and not issparse(X):
        values = np.asarray(detach_tensor(X), object if isinstance(X, list | tuple) else None)
        if values.ndim == 2 and values.dtype.kind in "OSUT":
            return ArraySource(values)
    try:
        X = check_matrix(X, allow_large_integers=True)
    except ValueError as error:
        if "float64 represents exactly" in str(error):  # A list or an object array has large integers and floats.
            return ArraySource(np.asarray(X, object))
        if "string" in str(error):
            raise ValueError(
                f"{error}. If X is an array, the indices of its text columns must be listed in categorical_features."
            ) from error
        raise
    return SparseSource(X) if issparse(X) else ArraySource(X)
