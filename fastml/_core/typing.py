"""Aliases for the array types that cross module boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Plain assignments, so that the signatures of public functions display `NDArray`.
Array = NDArray[Any]
Float64Array = NDArray[np.float64]
IndexArray = NDArray[np.int64]

# A validated 2-D array or CSR matrix.
type Matrix = Any
# Unvalidated input: an array, list, data frame, tensor or sparse matrix.
type ArrayLike = Any
