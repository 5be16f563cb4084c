"""Tests of the vector primitives of the other CPU architecture, cross-compiled and run under qemu."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference

IS_ARM_HOST = platform.machine() in ("aarch64", "arm64")
ARCHITECTURE = "x86_64" if IS_ARM_HOST else "aarch64"
# qemu emulates neither AVX-512 nor AVX-VNNI.
FASTEST_INSTRUCTION_SET = "avx2" if IS_ARM_HOST else "arm_dotprod"
COMPILER = f"{ARCHITECTURE}-linux-gnu-gcc"
EMULATOR = f"qemu-{ARCHITECTURE}"
SOURCE_DIRECTORY = Path(__file__).parents[2] / "csrc"

# These constants equal those of run_primitives.c and simd.h.
N_QUERIES = 7
N_ROWS = 64
TREE_FANOUT = 8
NORM_L2, NORM_L1, NORM_MAX, NORM_L0 = range(4)

REFERENCE_SUMS = {
    NORM_L2: lambda differences: reference.sum_by_lanes(differences * differences),
    NORM_L1: lambda differences: reference.sum_by_lanes(np.abs(differences)),
    NORM_MAX: lambda differences: np.abs(differences).max(axis=-1),
    NORM_L0: lambda differences: (differences != 0).sum(axis=-1),
}


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    """Cross-compile run_primitives.c, and return the path of the executable."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"requires {COMPILER} and {EMULATOR}")
    path = tmp_path_factory.mktemp("qemu") / "run_primitives"
    sources = [Path(__file__).with_name("run_primitives.c"), *SOURCE_DIRECTORY.glob("simd/*.c")]
    flags = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-static"]
    subprocess.run([COMPILER, *flags, f"-I{SOURCE_DIRECTORY}", *sources, "-lm", "-o", path], check=True)
    return path


def run_primitives(executable, instruction_set, norm, X, threshold):
    """Run `executable` under qemu on the queries and rows in `X`, and return its results by name."""
    command = [EMULATOR, "-cpu", "max", executable, instruction_set, str(norm), str(X.shape[1]), str(threshold)]
    output = subprocess.run(command, input=X.tobytes(), capture_output=True, check=True).stdout.decode()
    return {name: np.array(values, float) for name, *values in map(str.split, output.splitlines())}


@pytest.mark.parametrize("n_dims", [1, 7, 16, 37, 200])
@pytest.mark.parametrize("norm", list(REFERENCE_SUMS))
@pytest.mark.parametrize("instruction_set_name", [FASTEST_INSTRUCTION_SET, "baseline"])
def test_emulated_primitives_match_numpy(executable, instruction_set_name, norm, n_dims):
    X = np.random.default_rng(n_dims).standard_normal((N_QUERIES + N_ROWS, n_dims))
    if norm == NORM_L0:
        X = X.round()
    queries = X[:N_QUERIES]
    rows = X[N_QUERIES:]
    differences = queries[:, None] - rows
    compute_sums = REFERENCE_SUMS[norm]
    sum_to_norm = np.sqrt if norm == NORM_L2 else np.positive
    expected_sums = compute_sums(differences).ravel()
    expected_norms = sum_to_norm(expected_sums)
    threshold = np.quantile(expected_norms, 0.2, method="lower")

    actual = run_primitives(executable, instruction_set_name, norm, X, threshold * (1 + 1e-4))

    assert_array_equal(actual["exact_pairs"], expected_sums)
    assert_array_equal(actual["exact_panels"], expected_sums)

    selected_indices = actual["selected_indices"]
    max_selected_sum = expected_sums[selected_indices.astype(int)].max()
    assert_array_equal(selected_indices, np.flatnonzero(expected_sums[:-3] <= max_selected_sum))
    assert len(selected_indices) >= 5

    assert_array_equal(actual["sparse_gemv"], rows[2] + 2 * rows[0] + 4 * rows[5])

    assert_allclose(actual["point_norms"], expected_norms, rtol=1e-13)
    box_differences = np.maximum(np.abs(differences[:, :TREE_FANOUT]) - 0.5, 0)
    assert_allclose(actual["box_norms"], sum_to_norm(compute_sums(box_differences)).ravel(), atol=1e-12)

    tolerances = {"distances_float32": 1e-5, "distances_float64": 1e-13}
    if norm == NORM_L2:
        tolerances |= {"distances_dot32": 1e-5, "distances_dot64": 1e-13}
    for name, tolerance in tolerances.items():
        assert_allclose(actual[name], expected_sums, rtol=tolerance, atol=tolerance)

    if norm == NORM_L2:
        expected_labels = expected_sums.reshape(N_QUERIES, N_ROWS).argmin(axis=1)
        assert_array_equal(actual["labels32"], expected_labels)
        assert_array_equal(actual["labels64"], expected_labels)
        assert_array_equal(actual["exact_float32"], compute_sums(queries.astype(np.float32) - rows[0]))

    filter_names = ["filter_float32"]
    if norm == NORM_L2 and instruction_set_name == FASTEST_INSTRUCTION_SET:
        filter_names.append("filter_int8")
    for name in filter_names:
        assert actual[name][expected_norms <= threshold].all()
        assert not actual[name][expected_norms > 1.05 * threshold + 0.05].any()
