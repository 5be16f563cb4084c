"""The built-in networks. Each ends in a linear layer, whose input is the embedding.

Saved models store state dicts, whose keys are the positions of the layers and the attribute names of `_Residual`.
Neither may change.
"""

import math

from torch import Tensor, nn

from fastml._core.arithmetic import ceil_div

Shape = tuple[int, ...]

EMBEDDING_SIZE = 128
_DROPOUT_PROBABILITY = 0.5

# Image sizes are the longer side, in pixels.
_CNN_MIN_BLOCKS = 2
_CNN_MAX_OUTPUT_SIZE = 8
_CNN_MAX_UNPOOLED_SIZE = 4
_CNN_INITIAL_CHANNELS = 16
_CNN_CHANNEL_GROWTH = 3
_CNN_MAX_CHANNELS = 128

_RESNET_MAX_SMALL_IMAGE_SIZE = 64
_RESNET_STAGE_CHANNELS = (64, 128, 256, 512)


def build_mlp(sample_shape: Shape, n_classes: int) -> nn.Module:
    """Return a perceptron with two hidden layers, for flattened samples of `sample_shape`."""
    return nn.Sequential(nn.Flatten(), *_build_head(math.prod(sample_shape), n_classes))


def build_cnn(sample_shape: Shape, n_classes: int) -> nn.Module:
    """Return a network whose convolution blocks downsample images of `sample_shape` to at most 8 pixels a side."""
    in_channels, height, width = sample_shape
    out_channels = _CNN_INITIAL_CHANNELS
    layers: list[nn.Module] = []
    n_blocks = 0
    while n_blocks < _CNN_MIN_BLOCKS or max(height, width) > _CNN_MAX_OUTPUT_SIZE:
        pooling: nn.Module = nn.Identity()
        if max(height, width) > _CNN_MAX_UNPOOLED_SIZE:
            pooling = nn.MaxPool2d(2, ceil_mode=True)
            height = ceil_div(height, 2)
            width = ceil_div(width, 2)
        # Pooling precedes the normalization and the activation, to reduce their work.
        layers += [
            _build_convolution(in_channels, out_channels, kernel_size=3),
            pooling,
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        ]
        n_blocks += 1
        in_channels = out_channels
        out_channels = min(_CNN_CHANNEL_GROWTH * out_channels, _CNN_MAX_CHANNELS)
    return nn.Sequential(*layers, nn.Flatten(), *_build_head(in_channels * height * width, n_classes))


def build_resnet18(sample_shape: Shape, n_classes: int) -> nn.Module:
    """Return an untrained ResNet-18. If images of `sample_shape` are small, its stem does not downsample them."""
    image_channels, height, width = sample_shape
    in_channels = _RESNET_STAGE_CHANNELS[0]
    pooling: nn.Module
    if max(height, width) <= _RESNET_MAX_SMALL_IMAGE_SIZE:
        convolution = _build_convolution(image_channels, in_channels, kernel_size=3)
        pooling = nn.Identity()
    else:
        convolution = _build_convolution(image_channels, in_channels, kernel_size=7, stride=2)
        pooling = nn.MaxPool2d(kernel_size=3, stride=2, padding=1)
    layers = [convolution, nn.BatchNorm2d(in_channels), nn.ReLU(), pooling]
    for out_channels in _RESNET_STAGE_CHANNELS:
        layers += [_Residual(in_channels, out_channels), _Residual(out_channels, out_channels)]
        in_channels = out_channels
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, n_classes))


NETWORKS = {"mlp": build_mlp, "cnn": build_cnn, "resnet18": build_resnet18}
CONVOLUTIONAL_NETWORKS = ("cnn", "resnet18")


class _Residual(nn.Module):
    """ResNet's basic block. It downsamples by 2 if `out_channels` differs from `in_channels`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.path = nn.Sequential(
            _build_convolution(in_channels, out_channels, kernel_size=3, stride=stride),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            _build_convolution(out_channels, out_channels, kernel_size=3),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(_build_convolution(in_channels, out_channels, kernel_size=1, stride=stride))
            self.shortcut.append(nn.BatchNorm2d(out_channels))

    def forward(self, images: Tensor) -> Tensor:
        return (self.path(images) + self.shortcut(images)).relu()


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
    """Return a convolution with "same" padding and no bias, since batch normalization follows it."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


def _build_head(in_features: int, n_classes: int) -> list[nn.Module]:
    """Return two hidden layers and the output layer.

    The second hidden layer and the dropout remove most information other than the class from the embeddings, so that
    distances between embeddings agree with the logits.
    """
    return [
        nn.Linear(in_features, EMBEDDING_SIZE),
        nn.BatchNorm1d(EMBEDDING_SIZE),
        nn.ReLU(),
        nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE),
        nn.BatchNorm1d(EMBEDDING_SIZE),
        nn.ReLU(),
        nn.Dropout(_DROPOUT_PROBABILITY),
        nn.Linear(EMBEDDING_SIZE, n_classes),
    ]
