"""Conversion of an image to intensities that are independent of its dtype, value range and transparent pixels."""

from typing import Any

import numpy as np

from fastml._core.containers import detach_tensor
from fastml._core.typing import Array, ArrayLike, Float64Array

# The Pillow modes whose arrays hold intensities. Images in other modes are converted to one of these.
_UNCONVERTED_IMAGE_MODES = ("L", "LA", "RGB", "RGBA", "F", "I", "I;16", "I;16B", "I;16L", "I;16N")
_MAX_CHANNELS = 4
# With these numbers of channels, the last one is alpha.
_CHANNEL_COUNTS_WITH_ALPHA = (2, 4)

# Floats from 0 to 1 are usually 8-bit or 16-bit integers divided by one of these.
_INTEGER_DIVISORS = (255, 65535)
# Such a float is within this many machine epsilons of the exact quotient.
_MAX_QUOTIENT_ERROR = 2
# So that a few saturated pixels cannot compress the others, the value range is at most this multiple of the range
# between these quantiles.
_MAX_RANGE_RATIO = 8
_RANGE_QUANTILES = (0.005, 0.995)
# The quantiles are estimated from about this many pixels.
_N_QUANTILE_PIXELS = 20_000
# Keeps the squared distance to an outlier finite.
_MAX_INTENSITY = 1e100


def check_image(image: ArrayLike) -> Float64Array:
    """Validate `image`, and return its intensities, with shape (height, width, n_channels).

    The colors of the visible pixels are scaled to a range of 1, and multiplied by the opacity. The opacity is the last
    channel, unless it is constant.
    """
    values = _convert_pillow_image(image) if hasattr(image, "getbands") else np.asarray(detach_tensor(image))
    if values.ndim not in (2, 3) or not values.size or values.shape[2:] > (_MAX_CHANNELS,):
        raise ValueError(
            f"image must be nonempty, with shape (height, width) or (height, width, 1 to {_MAX_CHANNELS} channels); "
            f"got {values.shape}."
        )
    if values.dtype.kind not in "biuf":
        raise TypeError(f"image must have a boolean, integer or floating-point dtype; got {values.dtype}.")
    values = np.atleast_3d(values)
    if values.shape[2] not in _CHANNEL_COUNTS_WITH_ALPHA:
        return _normalize_colors(values)

    colors = values[..., :-1]
    alpha = _convert_to_float64(values[..., -1], include_zero=True)
    is_visible = alpha > 0
    if alpha.min() == alpha.max():
        return _normalize_colors(colors) if is_visible.all() else np.zeros(colors.shape)
    opacity = alpha / alpha.max()
    intensities = np.zeros(colors.shape)
    intensities[is_visible] = _normalize_colors(colors[is_visible])
    return np.dstack([intensities * opacity[..., None], opacity])


def _convert_pillow_image(image: Any) -> Array:
    """Return the pixels of the Pillow `image`, with an alpha channel if it has any form of transparency."""
    if image.mode == "La":
        image = image.convert("LA")
    elif image.mode not in _UNCONVERTED_IMAGE_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    values = np.atleast_3d(np.asarray(image))
    transparent_color = image.info.get("transparency")
    if transparent_color is None or values.shape[2] in _CHANNEL_COUNTS_WITH_ALPHA:
        return values
    # Pillow's own conversion to RGBA would clip 16-bit values.
    return np.dstack([values, (values != transparent_color).any(axis=2)])


def _normalize_colors(colors: Array) -> Float64Array:
    """Return `colors`, whose last axis is the channel, shifted to a minimum of 0 and divided by their range."""
    values = _convert_to_float64(colors)
    pixels = values.reshape(-1, values.shape[-1])
    sample = pixels[:: 1 + len(pixels) // _N_QUANTILE_PIXELS]
    lower, upper = np.quantile(sample, _RANGE_QUANTILES, method="nearest")
    value_range = values.max()
    if 0 < upper - lower < value_range / _MAX_RANGE_RATIO:
        value_range = _MAX_RANGE_RATIO * (upper - lower)
    if value_range > 0:
        values /= max(value_range, values.max() / _MAX_INTENSITY)
    return values


def _convert_to_float64(values: Array, *, include_zero: bool = False) -> Float64Array:
    """Return `values` minus their minimum, in any unit. With `include_zero`, that minimum is at most 0."""
    if values.dtype.kind == "f":
        is_finite = np.isfinite(values)
        if not is_finite.all():
            raise ValueError(f"image must be finite; got {str(values[~is_finite][0]).replace('nan', 'NaN')}.")
        # Halving keeps the differences finite.
        values = _recover_integers(values) / 2
    minimum = values.min(initial=0) if include_zero else values.min()
    if values.dtype.kind in "iu" and values.itemsize == np.dtype(np.uint64).itemsize:
        # The differences are exact in modular arithmetic, even if float64 cannot hold the values.
        return (values.astype(np.uint64) - minimum.astype(np.uint64)).astype(np.float64, order="C")
    return np.subtract(values, minimum, dtype=np.float64, order="C")


def _recover_integers(values: Array) -> Float64Array:
    """Return the integers of which the floats `values` are rounded quotients, or else `values`, as float64.

    Rounding errors would break ties between edges differently than in the integer image.
    """
    tolerance = _MAX_QUOTIENT_ERROR * float(np.finfo(values.dtype).eps)
    values = values.astype(np.float64)
    if np.abs(values).max() <= 1:
        for divisor in _INTEGER_DIVISORS:
            integers = np.rint(values * divisor)
            if (np.abs(integers / divisor - values) <= tolerance * np.abs(values)).all():
                return integers
    return values
