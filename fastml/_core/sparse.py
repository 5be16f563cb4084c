"""Sparse results in the container that scikit-learn is configured to return."""

import numpy as np
import scipy.sparse
from sklearn import get_config

from fastml._core.typing import Array, IndexArray, Matrix


def make_csr(values: Array, indices: Array, indptr: IndexArray, n_columns: int) -> Matrix:
    """Return a `csr_array` or `csr_matrix`, by the `sparse_interface` setting, with int32 indices if they fit."""
    container = scipy.sparse.csr_array if get_config()["sparse_interface"] == "sparray" else scipy.sparse.csr_matrix
    if max(len(values), n_columns) < 2**31:
        indices = indices.astype(np.int32, copy=False)
        indptr = indptr.astype(np.int32)
    return container((values, indices, indptr), shape=(len(indptr) - 1, n_columns))
