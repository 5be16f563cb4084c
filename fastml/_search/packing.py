"""Preparation of points for the tile kernels: the affine transform, the precision, and the packed panels."""

import math
from functools import partial

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array
from fastml._kernels.core import simd
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points

# Beyond this dimension, one panel takes too much memory and int8 sums could overflow.
MAX_TILE_DIMS = 1 << 16
# A multiple of the panel height of every instruction set.
MAX_PANEL_ROWS = 64

# Up to this dimension, float32 panels are about as small and as fast as int8 ones.
_MAX_FLOAT32_PANEL_DIMS = 12
# The transform is estimated from a smaller sample from `_MIN_HIGH_DIMS` dimensions on.
_N_SAMPLE_POINTS = 63
_N_HIGH_DIM_SAMPLE_POINTS = 7
_MIN_HIGH_DIMS = 4096
# Keeps the scale and its reciprocal within the range of float64.
_MAX_SCALE_EXPONENT = 1000


def estimate_center_and_scale(points: Points, *, centered: bool) -> tuple[Float64Array, float]:
    """Return a center (zeros unless `centered`), and the power of two that scales typical centered points to about 1.

    Both are medians of a sample, so that outliers do not move them. They affect only speed.
    """
    n_dims = points.metric.n_dims
    if points.metric.name == "hamming":
        return np.zeros(n_dims), 1.0
    stride = ceil_div(points.n_points, _N_SAMPLE_POINTS if n_dims < _MIN_HIGH_DIMS else _N_HIGH_DIM_SAMPLE_POINTS)
    sample = np.empty((n_dims, ceil_div(points.n_points, stride)))
    points.copy_to(sample.T, 0, points.n_points, stride)
    center = np.sort(sample)[:, sample.shape[1] // 2].copy() if centered else np.zeros(n_dims)
    # Halving first prevents an overflow in the difference.
    magnitudes = np.sort(np.abs(sample / 2 - center[:, None] / 2).max(axis=0))
    magnitudes = magnitudes[magnitudes > 0]
    exponent = math.frexp(magnitudes[len(magnitudes) // 2])[1] if len(magnitudes) else 0
    return center, math.ldexp(1, min(max(-exponent, -_MAX_SCALE_EXPONENT), _MAX_SCALE_EXPONENT))


def make_assignment_encodings(points: Points) -> list[Encoding]:
    """Return the encodings in which to compare `points` with centers: the fastest, then a finer one if there is one."""
    center, scale = estimate_center_and_scale(points, centered=True)
    uses_int8 = points.metric.n_dims > _MAX_FLOAT32_PANEL_DIMS and simd.has_int8_kernels()
    precisions = ["int8", "float32"] if uses_int8 else ["float32"]
    return [Encoding(precision, points.metric, center, scale) for precision in precisions]


def pack_points(points: Points, encoding: Encoding, executor: Executor) -> Array:
    """Return `points` encoded and interleaved into panels, one panel per row of the result."""
    panels = encoding.allocate_panels(points.n_points)
    executor.parallel_for(partial(encoding.pack_panels, points, panels), len(panels), 2 * encoding.block_panels)
    return panels
