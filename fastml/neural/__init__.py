"""Nearest-neighbor classification on the embeddings (neural codes) of a neural network. Requires torch."""

from fastml._core.optional_dependencies import require_package as _require_package
from fastml._core.public_api import set_public_module as _set_public_module

with _require_package("torch", "fastml.neural"):
    from fastml.neural._classifier import NDCKNNClassifier
    from fastml.neural._codes import NeuralCodes

__all__ = ["NDCKNNClassifier", "NeuralCodes"]

_set_public_module(__name__)
