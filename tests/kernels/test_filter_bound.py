"""Tests of the filter's error bound, which scan.pyx derives, on pairs with worst-case rounding errors."""

import numpy as np
import pytest

from fastml._kernels.core import simd
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.search.radius_reducer import RadiusReducer
from fastml._kernels.search.scan import scan_tiles
from tests import reference

FILTERS = [("int8", "euclidean"), ("float32", "euclidean"), ("float32", "manhattan"), ("float32", "chebyshev")]


def count_passing_pairs(Q, X, radii, precision, metric_name, error_multiplier=1):
    """Return, for each query in `Q`, the number of rows of `X` that pass the filter and are within its radius."""
    if precision == "int8" and not simd.has_int8_kernels():
        pytest.skip("this instruction set has no int8 kernels")
    metric = Metric(metric_name, X.shape[1])
    counts = np.zeros(len(Q), np.int64)
    encoding = Encoding(precision, metric, np.zeros(X.shape[1]), 1, error_multiplier)
    reducer = RadiusReducer(Points(Q, metric), Points(X, metric), -1, lambda: None, radii, counts, False, True)
    assert scan_tiles(reducer, encoding, None, 0, len(Q), 0, len(X), np.inf)
    return counts


@pytest.mark.parametrize("n_queries", [1, 40])
@pytest.mark.parametrize("n_features", [2, 16, 67, 3000])
@pytest.mark.parametrize(("precision", "metric"), FILTERS)
def test_filter_keeps_pairs_with_worst_case_rounding_error(precision, metric, n_features, n_queries, instruction_set):
    """In every feature, each query and its row are `epsilon` from a rounding boundary, on opposite sides."""
    rng = np.random.default_rng(n_features)
    boundary = 0.5 if precision == "int8" else 1 + 2.0**-24  # 0.5 is 63.5 quantization steps of 1 / 127.
    epsilon = 1e-6 if precision == "int8" else 1e-12
    signs = rng.choice([-1.0, 1.0], (n_queries, n_features))
    Q = signs * (boundary - epsilon)
    X = signs * (boundary + epsilon)
    if precision == "int8":  # Set the quantization range of every row to 1.
        Q[:, 0] = 1
        X[:, 0] = 1
    distances = reference.compute_distances(Q, X, metric)
    radii = distances.diagonal().copy()
    expected_counts = (radii[:, None] >= distances).sum(axis=1)
    assert count_passing_pairs(Q, X, radii, precision, metric).tolist() == expected_counts.tolist()
    # The bound is tight for these pairs: halving it discards all of them.
    assert not count_passing_pairs(Q, X, radii, precision, metric, error_multiplier=0.5).any()


@pytest.mark.parametrize("n_features", [3, 64, 1001])
@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1, 1e14, 1e16, 1e200])
@pytest.mark.parametrize(("precision", "metric"), FILTERS)
def test_filter_keeps_exactly_quantized_pairs_at_any_scale(precision, metric, scale, n_features, instruction_set):
    """int8 represents these rows exactly, so the only errors are the kernel's cancellation, underflow and overflow."""
    rng = np.random.default_rng(n_features)
    X = 127 - rng.integers(0, 2, (70, n_features)) * (np.arange(n_features) > 0)
    X = X * rng.choice([-1, 1], n_features) * scale * rng.uniform(1, 2)
    distances = reference.compute_distances(X, X, metric)
    for rank in (0, 1, 35, 69):
        radii = np.sort(distances, axis=1)[:, rank].copy()
        expected_counts = (radii[:, None] >= distances).sum(axis=1)
        assert count_passing_pairs(X, X, radii, precision, metric).tolist() == expected_counts.tolist()
