"""The training loop of a torch classifier."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fastml._core.typing import IndexArray

# Label smoothing makes the embeddings of each class one compact cluster, which is what Canopy detects.
_LABEL_SMOOTHING = 0.1
_WEIGHT_DECAY = 0.05
# The fraction of the steps in which the learning rate increases.
_WARMUP_FRACTION = 0.2
# Keeps the warmup phase longer than one step.
_MIN_SCHEDULE_STEPS = 8
# The remaining epochs use unshifted images, so that a vote over their embeddings agrees with the network.
_SHIFTED_EPOCH_FRACTION = 0.7


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for the CPU and `device`, from which layers draw, and restore them on exit."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def train_classifier(
    module: nn.Module,
    load_batch: Callable[[IndexArray], Tensor],
    labels: IndexArray,
    *,
    n_epochs: int,
    batch_size: int,
    learning_rate: float,
    use_random_shifts: bool,
    update_progress: Callable[[int], object],
) -> None:
    """Train `module` in place to predict `labels`, with AdamW and a one-cycle schedule that peaks at `learning_rate`.

    `load_batch` returns the input tensor for an array of sample indices. `update_progress` receives the number of
    samples after each batch.
    """
    n_batches = max(1, len(labels) // batch_size)
    n_classes = labels.max() + 1
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("network must have trainable parameters; got none. Pass epochs=0 to use it without training.")
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    n_steps = max(_MIN_SCHEDULE_STEPS, n_epochs * n_batches)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, n_steps, pct_start=_WARMUP_FRACTION)
    module.train()
    for epoch in range(n_epochs):
        is_shifted_epoch = use_random_shifts and epoch < _SHIFTED_EPOCH_FRACTION * n_epochs
        for indices in np.array_split(torch.randperm(len(labels)).numpy(), n_batches):
            batch = load_batch(indices)
            if is_shifted_epoch:
                batch = apply_random_shift(batch)
            logits = _check_logits(module(batch), int(n_classes))
            targets = torch.from_numpy(labels[indices]).to(logits.device)
            loss = nn.functional.cross_entropy(logits, targets, label_smoothing=_LABEL_SMOOTHING)
            if not math.isfinite(loss.item()):
                raise ValueError(
                    f"The training loss must be finite; got NaN or infinity in epoch {epoch + 1} with "
                    f"learning_rate={learning_rate}. Lower learning_rate, or scale X."
                )
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            scheduler.step()
            update_progress(len(indices))
    optimizer.zero_grad()


def apply_random_shift(images: Tensor) -> Tensor:
    """Return `images`, each translated at random by -1, 0 or 1 pixel along both axes. Border pixels are replicated."""
    n_images, _, height, width = images.shape
    padded = nn.functional.pad(images, (1, 1, 1, 1), "replicate")
    # All 3 x 3 crops of each padded image, as a view of shape (n_images, n_channels, 3, 3, height, width).
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)
    row_offsets, column_offsets = torch.randint(3, (2, n_images))
    return crops[torch.arange(n_images), :, row_offsets, column_offsets]


def _check_logits(output: object, n_classes: int) -> Tensor:
    """Return the network's `output`, or raise unless it is a matrix with at least `n_classes` columns."""
    if isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] >= n_classes:
        return output
    description = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    raise ValueError(f"network must return a score for each of the {n_classes} classes; got {description}.")
