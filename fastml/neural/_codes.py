"""The NeuralCodes transformer, which returns the last hidden layer of a classifier as an embedding."""

import copy
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d
from torch import Tensor, nn

from fastml._core.docstrings import substitute_docstring
from fastml._core.parameters import check_choice, check_integer, check_number
from fastml._core.serialization import check_saved_array
from fastml._core.targets import check_targets, encode_labels
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, IndexArray
from fastml.neural._base import NETWORK_PARAMETERS, NetworkEstimator
from fastml.neural._inputs import (
    Scaling,
    check_channels_first,
    check_samples,
    fit_standard_scaling,
    get_pretrained_scaling,
)
from fastml.neural._networks import CONVOLUTIONAL_NETWORKS, NETWORKS
from fastml.neural._training import fork_seeded_rng, train_classifier

# epochs="auto" trains on about this many samples in total, within this range of epochs.
_TARGET_TRAINING_SAMPLES = 600_000
_MIN_AUTO_EPOCHS = 4
_MAX_AUTO_EPOCHS = 60
# learning_rate="auto". A custom module may be pretrained, so its rate is lower.
_BUILTIN_LEARNING_RATE = 5e-3
_CUSTOM_LEARNING_RATE = 5e-4
# Batch normalization needs two samples.
_MIN_BATCH_SIZE = 2
# Images with a shorter side than this, in pixels, are not augmented by random shifts.
_MIN_IMAGE_SIZE_FOR_SHIFTS = 12


@substitute_docstring({"parameters": NETWORK_PARAMETERS})
class NeuralCodes(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """Train a torch classifier, and transform samples into embeddings: the activations of its last hidden layer.

    Samples are tabular, with shape (n_samples, n_features), or images, with shape (n_samples, height, width) or
    (n_samples, n_channels, height, width). The built-in networks standardize each feature or channel. A custom module
    receives uint8 images divided by 255, and all other values unscaled.

    Parameters
    ----------
    {parameters}
    verbose : bool, default=False
        Whether to show a progress bar during training.

    Attributes
    ----------
    module_ : torch.nn.Module
        The trained network.
    classes_ : ndarray of shape (n_classes,) or None
        The sorted class labels, or None if `fit` received none.
    sample_shape_ : tuple
        The shape of one sample: (n_features,) or (n_channels, height, width).
    n_features_in_ : int
        The number of values in one sample.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from fastml.neural import NeuralCodes
    >>> digits = load_digits()
    >>> NeuralCodes(epochs=2).fit_transform(digits.images, digits.target).shape
    (1797, 128)
    """

    _transient_attributes = ("module_", "_lock")
    classes_: Any

    def __init__(
        self,
        network: Any = "auto",
        *,
        layer: str | None = None,
        epochs: int | str = "auto",
        batch_size: int = 128,
        learning_rate: float | str = "auto",
        device: Any = "auto",
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.network = network
        self.layer = layer
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Train the network to predict `y` from `X`.

        Parameters
        ----------
        X : array-like of 2, 3 or 4 dimensions
            The training samples: (n_samples, n_features), (n_samples, height, width) or
            (n_samples, n_channels, height, width).
        y : array-like of shape (n_samples,), default=None
            The class labels. Required unless `epochs` is 0.

        Returns
        -------
        self : NeuralCodes
            The fitted estimator.
        """
        device = self._resolve_device()
        seed = check_random_state(self.random_state).randint(2**31)
        with self._rollback_on_error(), fork_seeded_rng(seed, device), torch.inference_mode(False), torch.enable_grad():
            samples = check_samples(self, X, fitted_shape=None)
            check_channels_first(samples)
            self.sample_shape_ = samples.shape[1:]
            self.classes_ = None
            self._layer = self.layer
            self._architecture = self._resolve_architecture()
            n_epochs = self._resolve_n_epochs(len(samples))
            self._trained = n_epochs > 0
            if n_epochs or y is not None:
                targets = check_targets(self, y, len(samples), numeric=False)
                self.classes_, labels = encode_labels(column_or_1d(targets, warn=True))
            if self._uses_builtin_network():
                self._mean, self._scale = fit_standard_scaling(samples)
            self.module_ = self._build_module().to(device)
            self._lock = threading.Lock()
            self._n_features_out = self._run_inference(samples[:1], self._extract_embeddings).shape[1]
            if n_epochs:
                self._train_module(samples, labels, n_epochs, device)
            self._state_dict = {name: tensor.cpu().numpy() for name, tensor in self.module_.state_dict().items()}
        return self

    def transform(self, X: ArrayLike) -> NDArray[Any]:
        """Compute the embedding of each sample.

        Parameters
        ----------
        X : array-like of 2, 3 or 4 dimensions
            Samples of the same shape as in `fit`.

        Returns
        -------
        embeddings : float32 ndarray of shape (n_samples, embedding_size)
            The activations that `layer` selects, flattened.
        """
        check_is_fitted(self, "module_")
        samples = check_samples(self, X, self.sample_shape_)
        return self._run_inference(samples, self._extract_embeddings)

    def classify(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class of each sample from the network's output layer.

        Parameters
        ----------
        X : array-like of 2, 3 or 4 dimensions
            Samples of the same shape as in `fit`.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            The predicted class labels. If `epochs` was 0 and `classes_` does not have one label per output, the index
            of the largest output instead.
        """
        check_is_fitted(self, "module_")
        samples = check_samples(self, X, self.sample_shape_)
        logits = self._run_inference(samples, self.module_)
        outputs_have_labels = self.classes_ is not None and (self._trained or logits.shape[1] == len(self.classes_))
        if not outputs_have_labels:
            return logits.argmax(axis=1)
        return self.classes_[logits[:, : len(self.classes_)].argmax(axis=1)]

    def _resolve_device(self) -> torch.device:
        """Return the device that the `device` parameter selects, or raise if torch cannot allocate on it."""
        if self.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        try:
            return torch.empty(0, device=self.device).device
        except (RuntimeError, AssertionError, TypeError) as error:
            raise ValueError(f"device must be 'auto' or available to torch; got {self.device!r}: {error}") from error

    def _resolve_architecture(self) -> Any:
        """Return the name of the built-in network that `network` selects, or a CPU copy of the custom module."""
        if isinstance(self.network, nn.Module):
            return copy.deepcopy(self.network).cpu()
        check_choice("network, if not a torch module,", self.network, ("auto", *NETWORKS))
        is_tabular = len(self.sample_shape_) == 1
        if is_tabular and self.network in CONVOLUTIONAL_NETWORKS:
            raise ValueError(
                f"X must contain images for network={self.network!r}; got samples of shape {self.sample_shape_}. "
                "Reshape X to (n_samples, height, width)."
            )
        if self.network == "auto":
            return "mlp" if is_tabular else "cnn"
        return self.network

    def _resolve_n_epochs(self, n_samples: int) -> int:
        """Return the number of epochs that `epochs` selects for `n_samples` training samples."""
        if self.epochs == "auto":
            return int(np.clip(round(_TARGET_TRAINING_SAMPLES / n_samples), _MIN_AUTO_EPOCHS, _MAX_AUTO_EPOCHS))
        if self.epochs == 0 and self._uses_builtin_network():
            raise ValueError(f"network must be a pretrained torch module for epochs=0; got {self.network!r}.")
        return check_integer("epochs", self.epochs, 0)

    def _resolve_learning_rate(self) -> float:
        """Return the peak learning rate that `learning_rate` selects."""
        if self.learning_rate == "auto":
            return _BUILTIN_LEARNING_RATE if self._uses_builtin_network() else _CUSTOM_LEARNING_RATE
        return check_number("learning_rate", self.learning_rate, allow_zero=False)

    def _uses_builtin_network(self) -> bool:
        return isinstance(self._architecture, str)

    def _get_scaling(self, samples: Array) -> Scaling:
        """Return the scaling to apply to `samples`. For a custom module it depends on their dtype."""
        if self._uses_builtin_network():
            return Scaling(self._mean, self._scale)
        return get_pretrained_scaling(samples)

    def _build_module(self) -> nn.Module:
        """Return a randomly initialized built-in network, or a copy of the custom module."""
        if not self._uses_builtin_network():
            return copy.deepcopy(self._architecture)
        module = NETWORKS[self._architecture](self.sample_shape_, len(self.classes_))
        return module.to(memory_format=torch.channels_last)

    def _validate_state(self) -> None:
        if self._uses_builtin_network():
            check_saved_array("_mean", self._mean, self.sample_shape_[:1], np.float64)
            check_saved_array("_scale", self._scale, self.sample_shape_[:1], np.float64)

    def _rebuild_transient_state(self) -> None:
        # Building a module draws its initial weights, which must not advance torch's global generator.
        with fork_seeded_rng(0, torch.device("cpu")):
            self.module_ = self._build_module().eval()
        self._lock = threading.Lock()
        for name, tensor in self.module_.state_dict().items():
            check_saved_array(name, self._state_dict[name], tuple(tensor.shape), tensor.numpy().dtype, finite=False)
        self.module_.load_state_dict({name: torch.tensor(array) for name, array in self._state_dict.items()})

    def _train_module(self, samples: Array, labels: IndexArray, n_epochs: int, device: torch.device) -> None:
        """Train `module_` on `samples` and their encoded `labels`, and leave it in evaluation mode."""
        if len(self.classes_) < 2:
            raise ValueError("y must have at least 2 classes for training; got one class.")
        batch_size = check_integer("batch_size", self.batch_size, _MIN_BATCH_SIZE)
        learning_rate = self._resolve_learning_rate()
        scaling = self._get_scaling(samples)
        use_random_shifts = (
            self._architecture in CONVOLUTIONAL_NETWORKS and min(self.sample_shape_[1:]) >= _MIN_IMAGE_SIZE_FOR_SHIFTS
        )

        def load_batch(indices: IndexArray) -> Tensor:
            return scaling.make_batch(samples[indices], device)

        executor = Executor()
        with self._show_progress(executor, n_epochs * len(samples), "sample"):
            train_classifier(
                self.module_,
                load_batch,
                labels,
                n_epochs=n_epochs,
                batch_size=batch_size,
                learning_rate=learning_rate,
                use_random_shifts=use_random_shifts,
                update_progress=executor.update_progress,
            )
        self.module_.eval()

    def _run_inference(self, samples: Array, forward: Callable[[Tensor], Tensor]) -> Array:
        """Apply `forward` to scaled batches of `samples`, and return one flattened float32 row per sample."""
        # A model that was saved with device="cuda" may have been loaded on a machine without a GPU.
        is_gpu_missing = str(self.device).startswith("cuda") and not torch.cuda.is_available()
        scaling = self._get_scaling(samples)
        device = torch.device("cpu") if is_gpu_missing else self._resolve_device()
        batch_size = check_integer("batch_size", self.batch_size, _MIN_BATCH_SIZE)
        batch_outputs = []
        # Without the lock, the hooks of `_extract_embeddings` would also capture the batches of other threads.
        with self._lock, torch.no_grad():
            self.module_.to(device).eval()
            for start in range(0, len(samples), batch_size):
                batch = scaling.make_batch(samples[start : start + batch_size], device)
                try:
                    batch_outputs.append(forward(batch).reshape(len(batch), -1).float().cpu().numpy())
                except torch.cuda.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    raise ValueError(f"network failed on a batch of shape {tuple(batch.shape)}: {error}") from error
        outputs = np.concatenate(batch_outputs)
        if not np.isfinite(outputs).all():
            raise ValueError(
                "network must return finite values; got NaN or infinity. Check its weights and the scale of X."
            )
        return outputs

    def _find_embedding_modules(self) -> list[nn.Module]:
        """Return the submodule that `layer` names or, if it is None, every linear layer."""
        modules = dict(self.module_.named_modules())
        if self._layer is None:
            return [module for module in modules.values() if isinstance(module, nn.Linear)]
        if self._layer not in modules:
            names = ", ".join(name for name in modules if name)
            raise ValueError(f"layer must name a submodule of network ({names}); got {self._layer!r}.")
        return [modules[self._layer]]

    def _extract_embeddings(self, batch: Tensor) -> Tensor:
        """Run `module_` on `batch`, and return the output of `layer` or the input of the last linear layer to run."""
        embeddings: Tensor | None = None

        def capture_embeddings(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            nonlocal embeddings
            activations = inputs[0] if self._layer is None else output
            # A later layer may modify the tensor in place.
            embeddings = activations.clone() if isinstance(activations, Tensor) else None

        hooks = [module.register_forward_hook(capture_embeddings) for module in self._find_embedding_modules()]
        try:
            self.module_(batch)
        finally:
            for hook in hooks:
                hook.remove()
        if embeddings is None:
            problem = "runs no linear layer" if self._layer is None else "returns no tensor from that submodule"
            raise ValueError(
                "layer must name a submodule that returns a tensor, or be '' for the network's output; "
                f"got {self._layer!r}, but network {problem}."
            )
        return embeddings

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.epochs != 0
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
