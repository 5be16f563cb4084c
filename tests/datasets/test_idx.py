import gzip
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastml.datasets import load_idx

VALID_CONTENT = bytes([0, 0, 8, 1, 0, 0, 0, 3, 7, 2, 1])


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize(("type_code", "dtype"), [(8, "u1"), (9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")])
def test_load_idx_returns_writable_array_for_every_dtype(type_code, dtype, encode, tmp_path):
    expected = np.arange(24, dtype=dtype).reshape(2, 3, 4)
    header = struct.pack(">HBB3I", 0, type_code, 3, 2, 3, 4)
    (tmp_path / "file").write_bytes(encode(header + expected.byteswap().tobytes()))
    actual = load_idx(tmp_path / "file")
    assert_array_equal(actual, expected, strict=True)
    assert actual.flags.writeable


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must start with .*; got b''"),
        (b"<html>", "must start with .*; got b'<htm'"),
        (VALID_CONTENT[:6], "header must have 4 bytes of dimension sizes; got 2"),
        (VALID_CONTENT[:-1], r"must have 3 bytes for shape \(3,\); got only 2"),
        (VALID_CONTENT + b"\0", "got more"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "got only 0"),
        (gzip.compress(VALID_CONTENT, mtime=0)[:-9], "not a valid IDX file"),
    ],
)
def test_load_idx_rejects_invalid_file(content, message, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_idx(tmp_path / "file")
