"""Conversion of values to and from a saved state, and checks that keep corrupted arrays out of the kernels."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from fastml._kernels.core.points import DTYPES

# Values for the `dtype` argument of `check_saved_array`.
FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
INDEX_DTYPES = (np.dtype(np.int32), np.dtype(np.int64))
NUMERIC_DTYPES = tuple(DTYPES)


def serialize_csr(value: Any) -> Any:
    """Return a CSR matrix as a dict of its arrays, independent of scipy's version. Return other values unchanged."""
    if getattr(value, "format", None) != "csr":
        return value
    return {"csr": type(value).__name__, "arrays": (value.data, value.indices, value.indptr), "shape": value.shape}


def align_arrays(value: Any) -> Any:
    """Return `value` with each unaligned array replaced by an aligned copy. Buffers from Dask can be unaligned."""
    if isinstance(value, np.ndarray):
        return value if value.flags.aligned else value.copy()
    if isinstance(value, partial):
        return partial(align_arrays(value.func), *align_arrays(value.args), **align_arrays(value.keywords))
    if type(value) is dict:
        return {name: align_arrays(item) for name, item in value.items()}
    if isinstance(value, tuple) or type(value) is list:
        make_sequence = getattr(value, "_make", type(value))
        return make_sequence(map(align_arrays, value))
    return value


def deserialize_value(value: Any) -> Any:
    """Align the arrays in a loaded value, and invert `serialize_csr`."""
    value = align_arrays(value)
    if not (isinstance(value, dict) and value.keys() == {"csr", "arrays", "shape"}):
        return value
    container = scipy.sparse.csr_matrix if value["csr"] == "csr_matrix" else scipy.sparse.csr_array
    matrix = container(value["arrays"], shape=value["shape"])
    matrix.check_format(full_check=True)
    return matrix


def check_saved_array(
    name: str,
    values: Any,
    shape: tuple[int | None, ...],
    dtype: Any = None,
    *,
    index_bound: int | None = None,
    finite: bool = True,
    sparse: bool = False,
) -> None:
    """Raise ValueError unless `values` is an array of the given shape and dtype.

    None in `shape` allows any length. `dtype` is one dtype, a tuple of them, or None for any. With `index_bound`,
    the values must lie in `range(index_bound)`. `finite` rejects NaN and infinity, and `sparse` allows a CSR matrix.
    """
    is_dense = isinstance(values, np.ndarray)
    if not (is_dense or (sparse and getattr(values, "format", None) == "csr")):
        raise ValueError(f"{name} must be an array; got {type(values).__name__}.")
    if values.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, values.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape {shape}; got {values.shape}.")
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    if dtype is not None and values.dtype not in dtypes:
        dtype_names = " or ".join(np.dtype(allowed).name for allowed in dtypes)
        raise ValueError(f"{name} must have dtype {dtype_names}; got {values.dtype}.")

    elements = values if is_dense else values.data
    if elements.size and (index_bound is not None or values.dtype.kind == "f"):
        minimum = elements.min()
        maximum = elements.max()
        if index_bound is not None and not 0 <= minimum <= maximum < index_bound:
            raise ValueError(f"{name} must lie in [0, {index_bound}); got values from {minimum} to {maximum}.")
        if finite and not np.isfinite([minimum, maximum]).all():
            raise ValueError(f"{name} must be finite; got NaN or infinity.")


def check_offsets(name: str, offsets: Any, n_groups: int, total: int, *, min_size: int = 0) -> None:
    """Raise ValueError unless `offsets` divides `total` values into `n_groups` groups of at least `min_size`."""
    check_saved_array(name, offsets, (n_groups + 1,), INDEX_DTYPES)
    if offsets[0] != 0 or offsets[-1] != total or (np.diff(offsets) < min_size).any():
        raise ValueError(
            f"{name} must start at 0, end at {total} and increase by at least {min_size} per entry; "
            f"got first={offsets[0]}, last={offsets[-1]}."
        )
