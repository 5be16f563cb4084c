"""NDC-KNN+: neural codes, density Canopy, k-means, enhancement, and a vote within the nearest cluster."""

from typing import Any, Self

from numpy.typing import NDArray
from sklearn import config_context
from sklearn.utils.validation import check_is_fitted

from fastml._core.classifier import ClassifierMixin
from fastml._core.docstrings import substitute_docstring
from fastml._core.parameters import check_integer, check_n_jobs
from fastml._core.typing import Array, ArrayLike
from fastml.neighbors import ClusterIndex, KNeighborsClassifier
from fastml.neural._base import NETWORK_PARAMETERS, NetworkEstimator
from fastml.neural._codes import NeuralCodes


@substitute_docstring({"parameters": NETWORK_PARAMETERS})
class NDCKNNClassifier(ClassifierMixin, NetworkEstimator):
    """Classify by a vote of the nearest training samples in a network's embedding space, within the nearest cluster.

    Samples have the same shapes as for :class:`NeuralCodes`.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of training samples that vote.
    {parameters}
    n_jobs : int, default=None
        The number of threads for the neighbor search. None means every available core. torch keeps its own setting.
    verbose : bool, default=False
        Whether to show a progress bar during training.

    Attributes
    ----------
    codes_ : NeuralCodes
        The fitted transformer from samples to embeddings.
    neighbors_ : KNeighborsClassifier
        The classifier fitted on the embeddings.
    index_ : ClusterIndex
        The index of `neighbors_`. Its queries are embeddings.
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_features_in_ : int
        The number of values in one sample.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from fastml.neural import NDCKNNClassifier
    >>> digits = load_digits()
    >>> model = NDCKNNClassifier(epochs=5, random_state=0).fit(digits.images[10:], digits.target[10:])
    >>> model.predict(digits.images[:5])
    array([0, 1, 2, 3, 4])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        network: Any = "auto",
        *,
        layer: str | None = None,
        epochs: int | str = "auto",
        batch_size: int = 128,
        learning_rate: float | str = "auto",
        device: Any = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.network = network
        self.layer = layer
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train the network, and index the embeddings of the training samples.

        Parameters
        ----------
        X : array-like of 2, 3 or 4 dimensions
            The training samples: (n_samples, n_features), (n_samples, height, width) or
            (n_samples, n_channels, height, width).
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self : NDCKNNClassifier
            The fitted estimator.
        """
        network_params = self.get_params(deep=False)
        n_neighbors = check_integer("n_neighbors", network_params.pop("n_neighbors"), 1)
        n_jobs = check_n_jobs(network_params.pop("n_jobs"))
        with self._rollback_on_error():
            self.codes_ = NeuralCodes(**network_params).fit(X, y)
            index = ClusterIndex(n_clusters="canopy", n_probe=1, enhance=True)
            classifier = KNeighborsClassifier(n_neighbors, algorithm=index, n_jobs=n_jobs)
            self.neighbors_ = classifier.fit(self._compute_embeddings(X), y)
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class with the most votes for each sample.

        Parameters
        ----------
        X : array-like of 2, 3 or 4 dimensions
            Samples of the same shape as in `fit`.

        Returns
        -------
        labels : ndarray of shape (n_queries,)
            The predicted class labels.
        """
        embeddings = self._compute_embeddings(X)
        return self.neighbors_.predict(embeddings)

    def predict_proba(self, X: ArrayLike) -> NDArray[Any]:
        """Return the fraction of each sample's votes that each class receives.

        Parameters
        ----------
        X : array-like of 2, 3 or 4 dimensions
            Samples of the same shape as in `fit`.

        Returns
        -------
        probabilities : ndarray of shape (n_queries, n_classes)
            The class probabilities, in the order of `classes_`.
        """
        embeddings = self._compute_embeddings(X)
        return self.neighbors_.predict_proba(embeddings)

    def kneighbors(self, X: ArrayLike, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find the nearest training samples of each sample, as `NearestNeighbors.kneighbors` does.

        Parameters
        ----------
        X : array-like of 2, 3 or 4 dimensions, or None
            Samples of the same shape as in `fit`. None means the training samples, each excluded from its own result.
        n_neighbors : int, default=None
            The number of neighbors per sample. None means the estimator's `n_neighbors`.
        return_distance : bool, default=True
            Whether to return the distances as well as the indices.

        Returns
        -------
        distances : ndarray of shape (n_queries, n_neighbors)
            The distances between embeddings. Returned only with `return_distance`.
        indices : ndarray of shape (n_queries, n_neighbors)
            The indices of the neighbors among the training samples, nearest first.
        """
        check_is_fitted(self, "codes_")
        embeddings = None if X is None else self._compute_embeddings(X)
        return self.neighbors_.kneighbors(embeddings, n_neighbors, return_distance)

    def _compute_embeddings(self, X: ArrayLike) -> Array:
        """Return the embeddings of `X` as an array, regardless of scikit-learn's `transform_output` setting."""
        check_is_fitted(self, "codes_")
        with config_context(transform_output="default"):
            return self.codes_.transform(X)

    @property
    def index_(self) -> ClusterIndex:
        """The index over the embeddings of the training samples."""
        return self.neighbors_.index_

    @property
    def classes_(self) -> NDArray[Any]:
        """The sorted class labels."""
        return self.neighbors_.classes_

    @property
    def n_features_in_(self) -> int:
        """The number of values in one sample."""
        return self.codes_.n_features_in_

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The column names seen in `fit`, if they were all strings."""
        return self.codes_.feature_names_in_
