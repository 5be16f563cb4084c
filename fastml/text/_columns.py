"""Removal of unused columns, so that no array has to be as wide as a hashed vocabulary."""

import numpy as np
from scipy.sparse import csr_array

from fastml._core.typing import Array, Matrix
from fastml.text._long_calls import run_serial_pass

# Arrays of this length are cheap, so narrower matrices keep all of their columns.
_MAX_UNCOMPACTED_FEATURES = 1 << 18


def find_used_columns(X: Matrix) -> Array | None:
    """Return the sorted columns in which `X` stores a value, or None to keep all columns.

    All are kept if they outnumber neither the stored values nor `_MAX_UNCOMPACTED_FEATURES`.
    """
    if X.shape[1] <= max(X.size, _MAX_UNCOMPACTED_FEATURES):
        return None
    return run_serial_pass(X.size, np.unique, X.indices) if X.size else np.zeros(1, np.int32)


def find_shared_columns(X: Matrix) -> Array:
    """Return a mask of the columns in which more than one row of the CSR matrix `X` stores a value."""
    return np.bincount(X.indices, minlength=X.shape[1]) > 1


def select_columns(X: Matrix, columns: Array | None) -> Matrix:
    """Return `X[:, columns]` for sorted `columns`, in time independent of `X.shape[1]`. None selects all columns."""
    if columns is None:
        return X
    new_indices = run_serial_pass(X.size, np.searchsorted, columns, X.indices)
    new_indices = new_indices.clip(max=len(columns) - 1).astype(X.indices.dtype)
    is_selected = columns[new_indices] == X.indices
    indptr = np.concatenate([[0], np.cumsum(is_selected)])[X.indptr].astype(X.indptr.dtype)
    return csr_array((X.data[is_selected], new_indices[is_selected], indptr), shape=(X.shape[0], len(columns)))
