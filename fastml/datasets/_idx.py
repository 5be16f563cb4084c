"""A loader for IDX, the file format of MNIST.

A file consists of a magic number (two zero bytes, a type code and the number of dimensions), the size of each
dimension as a uint32, and the values. Sizes and values are big-endian.
"""

import gzip
import math
import os
import struct
import zlib
from io import BufferedIOBase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.typing import Array

_DTYPES_BY_TYPE_CODE = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}
_MAGIC_NUMBER_BYTES = 4
_BYTES_PER_DIMENSION = 4
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 22


def load_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Load an array from a file in IDX format, which MNIST and Fashion-MNIST use.

    Parameters
    ----------
    path : str or path-like
        The file to read. gzip compression is detected from the content, not from the name.

    Returns
    -------
    values : ndarray
        An array with the shape and dtype that the file declares. For one row of pixels per image, use
        `.reshape(len(images), -1)`.

    Raises
    ------
    ValueError
        If the file is not in IDX format, is truncated, or has trailing data.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from fastml.datasets import load_idx
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "labels-idx1-ubyte")
    ...     _ = path.write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 3, 7, 2, 1]))
    ...     load_idx(path)
    array([7, 2, 1], dtype=uint8)
    """
    with open(os.fspath(path), "rb") as file:
        try:
            is_compressed = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=file) if is_compressed else file
            shape, dtype = _read_header(stream)
            return _read_values(stream, shape, dtype)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{os.fspath(path)} is not a valid IDX file: {error}") from None


def _read_header(stream: BufferedIOBase) -> tuple[tuple[int, ...], np.dtype]:
    """Read the header from `stream`, and return the shape and the dtype that it declares."""
    magic = stream.read(_MAGIC_NUMBER_BYTES)
    if len(magic) < _MAGIC_NUMBER_BYTES or magic[:2] != b"\0\0" or magic[2] not in _DTYPES_BY_TYPE_CODE:
        raise ValueError(f"the header must start with two zero bytes and a known type code; got {magic!r}.")
    type_code, n_dims = magic[2:]
    expected_bytes = _BYTES_PER_DIMENSION * n_dims
    packed_shape = stream.read(expected_bytes)
    if len(packed_shape) < expected_bytes:
        raise ValueError(f"the header must have {expected_bytes} bytes of dimension sizes; got {len(packed_shape)}.")
    return struct.unpack(f">{n_dims}I", packed_shape), np.dtype(_DTYPES_BY_TYPE_CODE[type_code])


def _read_values(stream: BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Read the rest of `stream` as an array of `shape`, and convert it to `dtype` in native byte order."""
    expected_bytes = math.prod(shape) * dtype.itemsize
    # The buffer grows with the data that is read, so a corrupted header cannot cause a large allocation.
    data = bytearray()
    while len(data) <= expected_bytes and (chunk := stream.read(_CHUNK_BYTES)):
        data += chunk
    if len(data) != expected_bytes:
        actual = "more" if len(data) > expected_bytes else f"only {len(data)}"
        raise ValueError(f"the data must have {expected_bytes} bytes for shape {shape}; got {actual}.")
    return np.frombuffer(data, dtype.newbyteorder(">")).astype(dtype, copy=False).reshape(shape)
