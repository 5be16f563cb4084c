"""Classification by a vote of the nearest training rows."""

from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from fastml._core.classifier import ClassifierMixin
from fastml._core.docstrings import substitute_docstring
from fastml._core.serialization import check_saved_array
from fastml._core.targets import check_targets, encode_labels, ravel_column_vector
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray
from fastml.neighbors._base import SHARED_DOCSTRING_SECTIONS
from fastml.neighbors._supervised import SupervisedKNeighborsBase
from fastml.neighbors._ties import TargetTable
from fastml.neighbors._votes import count_votes, decode_labels, encode_one_hot
from fastml.neighbors._weights import check_weights

_BYTES_PER_WEIGHT = 8


class KNeighborsClassifierBase(ClassifierMixin, SupervisedKNeighborsBase):
    """Stores the class indices of the training rows, and predicts by a weighted vote."""

    _transient_attributes: ClassVar[tuple[str, ...]] = (*SupervisedKNeighborsBase._transient_attributes, "_class_sizes")

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class with the most votes. Rows that tie at the k-th distance share the remaining votes.

        A tied vote goes to the class with the nearest neighbor, then to the largest, then to the first in `classes_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None means the training rows, each excluded from its own vote.

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The predicted labels.
        """
        predictions, _ = self._classify_queries(X, return_probabilities=False)
        return decode_labels(self._get_classes_per_output(), predictions)

    def predict_proba(self, X: ArrayLike) -> Any:
        """Return each class's fraction of the vote. A tie's winner is raised by one ulp, to agree with :meth:`predict`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features), or None
            The queries. None means the training rows, each excluded from its own vote.

        Returns
        -------
        ndarray of shape (n_queries, n_classes), or a list of one for each output
            The class probabilities, in the order of `classes_`.
        """
        _, probabilities = self._classify_queries(X, return_probabilities=True)
        return probabilities if self.outputs_2d_ else probabilities[0]

    def _fit_labels(self, y: ArrayLike) -> None:
        """Validate `y`, and store each output's classes and each training row's class indices."""
        y = ravel_column_vector(check_targets(self, y, self.n_samples_fit_, numeric=False))
        outputs = [encode_labels(column) for column in y.reshape(len(y), -1).T]
        classes_per_output = [classes for classes, _ in outputs]
        self.outputs_2d_ = y.ndim == 2
        self.classes_: Any = classes_per_output if self.outputs_2d_ else classes_per_output[0]
        self._labels = np.array([codes for _, codes in outputs], np.int64)
        self._shares_ties = True
        self._prepare_targets()

    def _prepare_targets(self) -> None:
        n_classes_per_output = [len(classes) for classes in self._get_classes_per_output()]
        self._targets = TargetTable(partial(encode_one_hot, self._labels, n_classes_per_output))
        self._class_sizes = [
            np.bincount(labels, minlength=n_classes)
            for labels, n_classes in zip(self._labels, n_classes_per_output, strict=True)
        ]

    def _get_classes_per_output(self) -> list[Array]:
        """Return `classes_` as a list, also for a single output."""
        return self.classes_ if self.outputs_2d_ else [self.classes_]

    def _get_weighting(self) -> Any:
        """Return the value of `weights` that predictions use."""
        return self.weights

    def _classify_queries(self, X: ArrayLike, *, return_probabilities: bool) -> tuple[IndexArray, list[Float64Array]]:
        """Return the class indices of shape (n_outputs, n_queries), and each output's probabilities if requested."""
        queries, executor = self._prepare_queries(X)
        k = self._check_n_neighbors(None, X is None)
        n_queries = queries.shape[0]
        classes_per_output = self._get_classes_per_output()
        predictions = np.empty((len(classes_per_output), n_queries), np.int64)
        probabilities = []
        if return_probabilities:
            probabilities = [np.zeros((n_queries, len(classes))) for classes in classes_per_output]
        self_rows = np.arange(n_queries) if X is None else None
        for rows, neighborhoods in self._iter_neighborhoods(queries, k, self_rows, executor, _BYTES_PER_WEIGHT):
            predictions[:, rows] = count_votes(
                self._labels,
                self._class_sizes,
                neighborhoods,
                self._get_weighting(),
                shares_ties=self._shares_ties,
                probabilities=[output_probabilities[rows] for output_probabilities in probabilities],
            )[:, :, 0]
        return predictions, probabilities

    def _validate_state(self) -> None:
        super()._validate_state()
        classes_per_output = self._get_classes_per_output()
        check_saved_array("_labels", self._labels, (len(classes_per_output), self.n_samples_fit_), np.int64)
        for labels, classes in zip(self._labels, classes_per_output, strict=True):
            check_saved_array("classes_", classes, (None,))
            check_saved_array("_labels", labels, (None,), index_bound=len(classes))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@substitute_docstring(SHARED_DOCSTRING_SECTIONS)
class KNeighborsClassifier(KNeighborsClassifierBase):
    """Classify each query by a vote of its k nearest training rows.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of votes. Rows that tie at the k-th distance share the remaining ones equally.
    weights : {"uniform", "distance"} or callable, default="uniform"
        The weight of each vote: 1, 1 / distance, or the result of a function of an array of distances.
    {parameters}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list of one for each output
        The sorted class labels.
    outputs_2d_ : bool
        Whether `y` had several columns.
    {attributes}

    Examples
    --------
    >>> from fastml.neighbors import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [5], [6]], ["low", "low", "high", "high"])
    >>> model.predict([[2], [4]]).tolist()
    ['low', 'high']
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store and index the training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The class labels: integers, booleans, strings or bytes.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_weights(self.weights)
        with self._rollback_on_error():
            self._fit_index(X, self.n_neighbors)
            self._fit_labels(y)
        return self
