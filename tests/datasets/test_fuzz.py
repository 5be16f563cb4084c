"""For a corrupted file, a loader either returns the file's values or raises a ValueError that names the file."""

import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from fastml.datasets import load_digit_files, load_idx

N_TRIALS = 600


def mutate_bytes(content, rng):
    """Return `content` with 1 to 3 random insertions, replacements or deletions, which favor the first 16 bytes."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        max_start = min(len(content), rng.choice([16, 1000]))
        start = int(rng.integers(max_start + 1))
        replacement = rng.choice([rng.bytes(1), b"", b"\xff" * 4, b"\n", b"1"])
        n_replaced = rng.choice([0, 1, 1, 4, 1000])
        content[start : start + n_replaced] = replacement
    return bytes(content)


@pytest.mark.parametrize("seed", range(4))
def test_load_idx_returns_values_or_names_file_after_mutation(seed, tmp_path):
    rng = np.random.default_rng(seed)
    path = tmp_path / "file"
    # These type codes have 1, 2, 4 and 8 bytes per value.
    type_code = [8, 11, 13, 14][seed]
    valid_content = struct.pack(">HBB3I", 0, type_code, 3, 2, 3, 4) + bytes(24 << seed)
    n_handled = 0
    for trial in range(N_TRIALS):
        mutated_content = mutate_bytes(valid_content, rng)
        # Each case is (the file's bytes, the uncompressed content that a successful load must match).
        cases = [
            (mutated_content, mutated_content),
            (gzip.compress(mutated_content), mutated_content),
            (mutate_bytes(gzip.compress(valid_content, mtime=0), rng), valid_content),
        ]
        file_content, expected_content = cases[trial % len(cases)]
        path.write_bytes(file_content)
        try:
            values = load_idx(path)
        except ValueError as error:
            n_handled += str(path) in str(error)
        else:
            n_handled += 1
            header_bytes = 4 + 4 * values.ndim
            assert values.byteswap().tobytes() == expected_content[header_bytes:]
    assert n_handled == N_TRIALS


@pytest.mark.parametrize("seed", range(4))
def test_load_digit_files_returns_digits_or_names_file_after_mutation(seed, tmp_path):
    rng = np.random.default_rng(seed)
    path = tmp_path / "3_0.txt"
    n_handled = 0
    for _ in range(N_TRIALS):
        content = mutate_bytes(b"0110\r\n1001\r\n0110\r\n", rng)
        path.write_bytes(content)
        try:
            X, _ = load_digit_files(tmp_path)
        except ValueError as error:
            n_handled += str(path) in str(error)
        else:
            n_handled += X[0].tolist() == [byte - ord("0") for byte in content if byte in b"01"]
    assert n_handled == N_TRIALS


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_load_idx_does_not_allocate_size_declared_by_corrupted_header(encode, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(encode(struct.pack(">HBB2I", 0, 14, 2, 2**32 - 1, 2**32 - 1) + bytes(100)))
    tracemalloc.start()
    with pytest.raises(ValueError, match="got only 100"):
        load_idx(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20e6
