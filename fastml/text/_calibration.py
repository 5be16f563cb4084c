"""Temperature scaling: a softmax from scores to probabilities, whose inverse temperature is fitted to held-out rows.

A query that repeats a training row is far easier to classify than a new one, so each kind has its own temperature.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn import clone

from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml.text._base import TIE_BREAK_INCREMENT
from fastml.text._folds import iter_folds
from fastml.text._guided import GuidedLRCClassifier

# A query is a repeat if its cosine with a training row of its predicted class is at least this.
_MIN_REPEAT_SIMILARITY = 0.9
# A typical value on real data sets. The prior matters only if few rows can be held out.
_PRIOR_INVERSE_TEMPERATURE = 7.0
_PRIOR_WEIGHT = 2
# The search interval and the tolerance for the logarithm of the inverse temperature.
_LOG_BOUNDS = (-5, 5)
_LOG_TOLERANCE = 1e-3


class _ScoredRows(NamedTuple):
    """The class scores of held-out rows, and the column of each row's true class."""

    scores: Float64Array
    class_indices: IndexArray


def fit_inverse_temperatures(model: GuidedLRCClassifier, X: Matrix, labels: IndexArray) -> tuple[float, float]:
    """Return the inverse temperatures for new queries and for repeats, by cross-validating clones of `model`."""
    new_rows = []
    repeated_rows = []
    for fold in iter_folds(X, model._make_executor()):
        rows = np.concatenate([fold.isolated_rows, fold.random_rows])
        # A class with no training row has no score.
        rows = rows[np.isin(labels[rows], labels[fold.training_rows])]
        if not len(rows):
            continue
        fold_model = clone(model).set_params(verbose=False).fit(X[fold.training_rows], labels[fold.training_rows])
        queries = X[rows]
        scores = fold_model._compute_class_scores(queries)
        class_indices = np.searchsorted(fold_model.classes_, labels[rows])
        is_repeat = find_repeats(fold_model, queries, scores)
        is_new = np.isin(rows, fold.isolated_rows) & ~is_repeat
        new_rows.append(_ScoredRows(scores[is_new], class_indices[is_new]))
        if is_repeat.any():
            repeated_rows.append(_ScoredRows(scores[is_repeat], class_indices[is_repeat]))
    inverse_temperature = _minimize_log_loss(new_rows)
    return inverse_temperature, _minimize_log_loss(repeated_rows) if repeated_rows else inverse_temperature


def _minimize_log_loss(folds: list[_ScoredRows]) -> float:
    """Return the inverse temperature that minimizes the log loss of `folds`, plus a log-normal prior."""

    def compute_loss(log_inverse_temperature: float) -> float:
        log_likelihood = 0.0
        for scores, class_indices in folds:
            log_probabilities = log_softmax(np.exp(log_inverse_temperature) * scores, axis=1)
            log_likelihood += np.sum(log_probabilities[np.arange(len(class_indices)), class_indices])
        penalty = _PRIOR_WEIGHT * (log_inverse_temperature - np.log(_PRIOR_INVERSE_TEMPERATURE)) ** 2
        return penalty - log_likelihood

    result = minimize_scalar(compute_loss, bounds=_LOG_BOUNDS, method="bounded", options={"xatol": _LOG_TOLERANCE})
    return float(np.exp(result.x))


def find_repeats(model: GuidedLRCClassifier, queries: Matrix, scores: Float64Array) -> Array:
    """Return a mask of the `queries` that repeat a training row of the class with the highest of their `scores`."""
    return model._compute_max_similarities(queries, scores.argmax(axis=1)) >= _MIN_REPEAT_SIMILARITY


def compute_probabilities(
    scores: Float64Array, inverse_temperatures: Float64Array, class_counts: IndexArray
) -> Float64Array:
    """Return the softmax of each row of `scores` at its temperature. Equal scores give the class frequencies."""
    probabilities = softmax(inverse_temperatures[:, None] * scores, axis=1)
    is_tied = np.ptp(scores, axis=1) <= TIE_BREAK_INCREMENT
    probabilities[is_tied] = class_counts / class_counts.sum()
    return probabilities
