"""The base class and the parameter documentation that the neural estimators share."""

import copy
from typing import Any

from sklearn.utils import Tags
from torch import nn

from fastml._core.estimator import Estimator

NETWORK_PARAMETERS = """network : {"auto", "mlp", "cnn", "resnet18"} or torch.nn.Module, default="auto"
        The architecture. "auto" is "cnn" for images and "mlp" for tabular data. A custom module is copied, and the
        original is never modified.
    layer : str, default=None
        The name of the submodule whose output is the embedding. None means the input of the last linear layer.
    epochs : int or "auto", default="auto"
        The number of passes over the data. "auto" is 10 for 60,000 samples, and from 4 to 60 in general.
        0 uses a pretrained module without training it.
    batch_size : int, default=128
        The number of samples per batch. In training, the remainder is distributed among the batches, so they may be
        larger.
    learning_rate : float or "auto", default="auto"
        The peak learning rate. "auto" is 0.005, or 0.0005 for a custom module.
    device : str or torch.device, default="auto"
        The device that runs the network. "auto" is a CUDA GPU if one is available, and otherwise the CPU.
    random_state : int or RandomState, default=None
        The seed for initialization and training, which makes CPU runs reproducible. torch's global random state is
        restored afterward."""


class NetworkEstimator(Estimator):
    """The base class of estimators that accept images, and whose `network` parameter can be a torch module."""

    network: Any

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with a CPU copy of `network`, because a module saved on a GPU needs one to load."""
        state = super().__getstate__()
        if isinstance(self.network, nn.Module):
            state["network"] = copy.deepcopy(self.network).cpu()
        return state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags
