"""Allocation of large working arrays, in memory or in a temporary file."""

import math
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from fastml._core.arithmetic import round_up
from fastml._core.typing import Array

_ROWS_PER_SLICE = 1 << 17
_ALIGNMENT_BYTES = 64
# An array smaller than a page stays in memory.
_MIN_MAPPED_BYTES = 4096
_MAX_WRITE_BYTES = 1 << 20
_SIZE_PATTERN = re.compile(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_PREFIX_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Storage:
    """Allocates arrays in memory."""

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return an uninitialized array."""
        return np.empty(shape, dtype)

    def close(self) -> None:
        pass


class DiskStorage(Storage):
    """Maps arrays from one unnamed file in `directory`, which the system deletes however the process ends."""

    def __init__(self, directory: Any) -> None:
        self.file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        self.directory = directory or tempfile.gettempdir()
        self.file_size = 0
        self.lock = threading.Lock()

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        n_bytes = round_up(math.prod(shape) * np.dtype(dtype).itemsize, _ALIGNMENT_BYTES)
        if n_bytes < _MIN_MAPPED_BYTES:
            return np.empty(shape, dtype)
        with self.lock:
            offset = self.file_size
            self.file_size += n_bytes
            try:
                self._reserve_range(offset, n_bytes)
            except OSError as error:
                message = (
                    f"{error.strerror}: temp_dir must have space for at least {self.file_size / 1e6:,.0f} MB; "
                    f"got {self.directory}."
                )
                raise OSError(error.errno, message) from error
            return np.asarray(np.memmap(self.file, dtype, "r+", offset, shape))

    def close(self) -> None:
        self.file.close()

    def _reserve_range(self, offset: int, n_bytes: int) -> None:
        """Allocate disk blocks for a range of the file. Writing to a mapped page on a full disk raises SIGBUS."""
        if hasattr(os, "posix_fallocate"):
            return os.posix_fallocate(self.file.fileno(), offset, n_bytes)
        while n_bytes:
            n_written = os.pwrite(self.file.fileno(), bytes(min(n_bytes, _MAX_WRITE_BYTES)), offset)
            offset += n_written
            n_bytes -= n_written


def iter_row_slices(n_rows: int) -> Iterator[slice]:
    """Yield slices that cover `n_rows`, short enough that temporary arrays are negligible for `memory_limit`."""
    return (slice(start, min(start + _ROWS_PER_SLICE, n_rows)) for start in range(0, n_rows, _ROWS_PER_SLICE))


def parse_memory_limit(memory_limit: Any) -> int:
    """Return `memory_limit` in bytes. It is a positive number, or a string such as "256MB" or "2GiB"."""
    if isinstance(memory_limit, Real) and not isinstance(memory_limit, bool) and 0 < float(memory_limit) < math.inf:
        return int(float(memory_limit))
    match = _SIZE_PATTERN.fullmatch(memory_limit) if isinstance(memory_limit, str) else None
    if match is None:
        raise ValueError(
            f"memory_limit must be a positive number of bytes, or a size such as '256MB'; got {memory_limit!r}."
        )
    number, prefix, binary_marker = match.groups(default="")
    base = 1024 if binary_marker else 1000
    return int(float(number) * base ** _PREFIX_EXPONENTS[prefix.lower()])
