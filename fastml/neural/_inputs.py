"""Validation of samples, and their conversion to scaled batches on a device."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from fastml._core.arithmetic import ceil_div
from fastml._core.containers import detach_tensor
from fastml._core.typing import Array, ArrayLike, Float64Array

# Bounds the temporary arrays of `fit_standard_scaling`.
_VALUES_PER_CHUNK = 1 << 21
# A feature whose standard deviation is at most about this fraction of its magnitude is treated as constant.
_MIN_RELATIVE_DEVIATION = 1e-12
# RGBA.
_MAX_COLOR_CHANNELS = 4
_MAX_UINT8 = 255.0


class Scaling(NamedTuple):
    """The transform (value - mean) / scale, with one entry per image channel or per tabular feature."""

    mean: Float64Array
    scale: Float64Array

    def make_batch(self, samples: Array, device: torch.device) -> Tensor:
        """Return the scaled `samples` as a float32 tensor on `device`."""
        broadcast_shape = (-1,) + (1,) * (samples.ndim - 2)
        scaled = (samples - self.mean.reshape(broadcast_shape)) / self.scale.reshape(broadcast_shape)
        return torch.from_numpy(scaled.astype(np.float32, order="C")).to(device)


def check_samples(estimator: BaseEstimator, X: ArrayLike, fitted_shape: tuple[int, ...] | None) -> Array:
    """Return `X` with shape (n_samples, n_features) or (n_samples, n_channels, height, width).

    Each sample must have `fitted_shape`. If that is None, the feature count and names are recorded on `estimator`.
    """
    samples = check_array(detach_tensor(X), allow_nd=True, input_name="X")
    input_shape = samples.shape
    if samples.ndim > 4 or samples.size == 0:
        raise ValueError(
            "X must be nonempty, with shape (n_samples, n_features), (n_samples, height, width) or "
            f"(n_samples, n_channels, height, width); got shape {input_shape}."
        )
    if samples.ndim == 3:
        samples = samples[:, None]
    is_tabular = samples.ndim == 2
    if fitted_shape is not None and samples.shape[1:] != fitted_shape:
        # For tabular data, `validate_data` reports the mismatch in scikit-learn's wording.
        involves_images = not is_tabular or len(fitted_shape) > 1
        if involves_images:
            raise ValueError(f"X must have samples of shape {fitted_shape}, as in fit; got shape {input_shape}.")
    # For images, a placeholder row gives `validate_data` the number of values per sample.
    features = X if is_tabular else np.broadcast_to(0, (1, samples[0].size))
    validate_data(estimator, features, reset=fitted_shape is None, skip_check_array=True)
    return samples


def check_channels_first(samples: Array) -> None:
    """Raise if the shape of `samples` indicates images whose last axis is the channel."""
    if samples.ndim == 4 and samples.shape[3] <= _MAX_COLOR_CHANNELS < min(samples.shape[1:3]):
        raise ValueError(
            f"X must have shape (n_samples, n_channels, height, width); got {samples.shape}, which has the "
            "channels last. Pass X.transpose(0, 3, 1, 2)."
        )


def fit_standard_scaling(samples: Array) -> Scaling:
    """Return the mean and standard deviation of each channel or feature of `samples`. A constant one has scale 1."""
    axes = (0, *range(2, samples.ndim))
    chunks = np.array_split(samples, ceil_div(samples.size, _VALUES_PER_CHUNK))
    values_per_feature = samples.size // samples.shape[1]

    # The moments are computed after division by a power of two near the largest magnitude, so that squares neither
    # overflow nor underflow.
    extremes = [samples.min(axis=axes, keepdims=True), samples.max(axis=axes, keepdims=True)]
    _, exponents = np.frexp(np.abs(extremes, dtype=np.float64).max(axis=0))
    magnitudes = np.ldexp(1.0, exponents - 1)

    chunk_sums = [(chunk / magnitudes).sum(axis=axes, keepdims=True) for chunk in chunks]
    means = np.sum(chunk_sums, axis=0) / values_per_feature
    chunk_squared_errors = [np.square(chunk / magnitudes - means).sum(axis=axes, keepdims=True) for chunk in chunks]
    deviations = np.sqrt(np.sum(chunk_squared_errors, axis=0) / values_per_feature)
    scale = np.where(deviations > _MIN_RELATIVE_DEVIATION, deviations * magnitudes, 1)
    return Scaling((means * magnitudes).ravel(), scale.ravel())


def get_pretrained_scaling(samples: Array) -> Scaling:
    """Return the scaling that pretrained modules expect: uint8 images to [0, 1], and all other `samples` unchanged."""
    scale = _MAX_UINT8 if samples.ndim == 4 and samples.dtype == np.uint8 else 1.0
    return Scaling(np.zeros(samples.shape[1]), np.full(samples.shape[1], scale))
