"""The accuracy of a classifier, for every kind of label that `fit` accepts."""

import numpy as np
import sklearn.base
from sklearn.metrics import accuracy_score

from fastml._core.containers import detach_tensor
from fastml._core.targets import check_length, convert_labels
from fastml._core.typing import ArrayLike


class ClassifierMixin(sklearn.base.ClassifierMixin):
    """scikit-learn's mixin, with a `score` that also takes labels of object dtype."""

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict(X)`. With several outputs, a row is correct only if all of them are.

        Parameters
        ----------
        X : array-like of n_samples rows
            The input of `predict`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row. None gives equal weights.

        Returns
        -------
        float
            The weighted fraction of correct rows.
        """
        return compute_accuracy_score(y, self.predict(X), sample_weight)


def compute_accuracy_score(
    y: ArrayLike, predictions: ArrayLike, sample_weight: ArrayLike = None, *, normalize: bool = True
) -> float:
    """Return scikit-learn's `accuracy_score`, which by itself rejects all objects other than strings."""
    labels = convert_labels(y)
    predictions = convert_labels(predictions)
    if labels.dtype == object and labels.size and not isinstance(labels.flat[0], str):
        check_length("y", len(labels), len(predictions))
        is_correct = labels.reshape(len(labels), -1) == predictions.reshape(len(labels), -1)
        predictions = is_correct.all(axis=1)
        labels = np.ones_like(predictions)
    return accuracy_score(labels, predictions, sample_weight=detach_tensor(sample_weight), normalize=normalize)
