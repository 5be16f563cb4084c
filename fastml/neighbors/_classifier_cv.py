"""Selection of `n_neighbors` and `weights` by leave-one-out cross-validation, from a single search."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse

from fastml._core.docstrings import substitute_docstring
from fastml._core.parameters import check_choice, check_integer
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, Float64Array, IndexArray
from fastml.neighbors._base import SHARED_DOCSTRING_SECTIONS
from fastml.neighbors._classifier import KNeighborsClassifierBase
from fastml.neighbors._duplicate_groups import DuplicateGroups
from fastml.neighbors._ties import Neighborhoods
from fastml.neighbors._votes import count_votes

# A float64 weight and a float64 temporary, then for each output an int64 prefix prediction and its comparison.
_SCORING_BYTES_PER_NEIGHBOR = 16
_SCORING_BYTES_PER_PREDICTION = 9

# The search for large groups of duplicates grows by this factor, up to this many neighbors of all rows together.
_GROUP_SEARCH_GROWTH = 4
_MAX_GROUP_SEARCH_NEIGHBORS = 1 << 24


@substitute_docstring(SHARED_DOCSTRING_SECTIONS)
class KNeighborsClassifierCV(KNeighborsClassifierBase):
    """A :class:`KNeighborsClassifier` that selects the k and the weighting with the best leave-one-out accuracy.

    The result for k is a prefix of the result for k + 1, so one search scores every candidate. Among equal
    scores, the smallest k is selected, and then the first weighting.

    Duplicates and near-duplicates whose labels are copies are held out together, in groups of up to the largest k.
    Rows that repeat naturally, such as those of a few binary columns, are held out one at a time.

    Parameters
    ----------
    n_neighbors : sequence of int, default=1 to 30
        The candidate values of k. Those that exceed `n_samples - 1` are skipped.
    weights : str or sequence of str, default=("uniform", "distance")
        The candidate weightings.
    {parameters}

    Attributes
    ----------
    n_neighbors_ : int
        The selected k.
    weights_ : str
        The selected weighting.
    best_score_ : float
        The leave-one-out accuracy of the selection. With several outputs, a row is correct if all outputs are.
    cv_results_ : dict
        One entry per candidate in each of "params", "param_n_neighbors", "param_weights",
        "mean_test_score", "std_test_score" and "rank_test_score". It can be passed to `pandas.DataFrame`.
    classes_ : ndarray of shape (n_classes,), or a list of one for each output
        The sorted class labels.
    outputs_2d_ : bool
        Whether `y` had several columns.
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from fastml.neighbors import KNeighborsClassifierCV
    >>> model = KNeighborsClassifierCV().fit(*load_iris(return_X_y=True))
    >>> model.n_neighbors_, model.weights_, model.best_score_
    (19, 'uniform', 0.98)
    """

    def __init__(
        self,
        n_neighbors: Iterable[int] = tuple(range(1, 31)),
        *,
        weights: str | Iterable[str] = ("uniform", "distance"),
        algorithm: Any = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            n_neighbors,
            weights=weights,
            algorithm=algorithm,
            leaf_size=leaf_size,
            p=p,
            metric=metric,
            metric_params=metric_params,
            n_jobs=n_jobs,
            verbose=verbose,
        )

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Store and index the training rows, then score every candidate.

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
        k_values = _list_candidates("n_neighbors", self.n_neighbors, Integral)
        k_values = sorted({check_integer("n_neighbors", k, 1) for k in k_values})
        weightings = _list_candidates("weights", self.weights, str)
        for weighting in weightings:
            check_choice("weights", weighting, ("uniform", "distance"))
        with self._rollback_on_error():
            self._fit_index(X, k_values[-1])
            self._fit_labels(y)
            # If every k is too large, the smallest is kept so that the search raises an error for it.
            k_values = [k for k in k_values if k < self.n_samples_fit_] or k_values[:1]
            accuracies = self._compute_accuracies(k_values[-1], weightings)
            scores = accuracies[np.array(k_values) - 1].ravel()
            candidates = [(k, weighting) for k in k_values for weighting in weightings]
            self.n_neighbors_, self.weights_ = candidates[scores.argmax()]
            self.best_score_ = float(scores.max())
            self.cv_results_ = {
                "params": [{"n_neighbors": k, "weights": weighting} for k, weighting in candidates],
                "param_n_neighbors": np.repeat(k_values, len(weightings)),
                "param_weights": np.tile(weightings, len(k_values)),
                "mean_test_score": scores,
                "std_test_score": np.sqrt(scores * (1 - scores)),
                "rank_test_score": 1 + np.searchsorted(np.sort(-scores), -scores),
            }
        return self

    def _compute_accuracies(self, max_k: int, weightings: list[str]) -> Float64Array:
        """Return an array whose entry (k - 1, j) is the leave-one-out accuracy of k neighbors and `weightings[j]`."""
        queries, executor = self._prepare_queries(None)
        self._check_n_neighbors(max_k, query_is_train=True)
        all_rows = np.arange(self.n_samples_fit_)
        groups = DuplicateGroups(queries, self._labels, self._class_sizes)
        n_correct = np.zeros((max_k, len(weightings)), np.int64)
        for batch, neighborhoods in self._iter_neighborhoods(
            queries, max_k, all_rows, executor, self._get_scoring_bytes_per_neighbor()
        ):
            n_correct += self._count_correct(all_rows[batch], neighborhoods, max_k, weightings)
            groups.add_batch(batch, neighborhoods)
        held_out_counts = self._widen_groups(groups, max_k, executor).get_held_out_counts()
        if held_out_counts.any():
            n_correct += self._count_held_out_change(held_out_counts, max_k, weightings, executor)
        return n_correct / self.n_samples_fit_

    def _widen_groups(self, groups: DuplicateGroups, width: int, executor: Executor) -> DuplicateGroups:
        """Return `groups`, collected again from wider searches while some row's `width` neighbors all equal it."""
        X = self._fit_X
        all_rows = np.arange(self.n_samples_fit_)
        max_width = min(self._count_available_neighbors(all_rows), _MAX_GROUP_SEARCH_NEIGHBORS // len(all_rows))
        while groups.is_truncated and width < max_width:
            width = min(_GROUP_SEARCH_GROWTH * width, max_width)
            groups = DuplicateGroups(X, self._labels, self._class_sizes)
            for batch, neighborhoods in self._iter_neighborhoods(
                X, width, all_rows, executor, self._get_scoring_bytes_per_neighbor()
            ):
                groups.add_batch(batch, neighborhoods)
        return groups

    def _count_available_neighbors(self, rows: IndexArray) -> int:
        """Return the largest k for which each of the training `rows` has k neighbors."""
        is_graph = self.effective_metric_ == "precomputed" and issparse(self._fit_X)
        return int(np.diff(self._fit_X.indptr)[rows].min() if is_graph else self.n_samples_fit_) - 1

    def _count_held_out_change(
        self, held_out_counts: IndexArray, max_k: int, weightings: list[str], executor: Executor
    ) -> IndexArray:
        """Return the change of `_count_correct` if each row's first `held_out_counts` neighbors do not vote."""
        X = self._fit_X
        rows = np.flatnonzero(held_out_counts)
        n_available = self._count_available_neighbors(rows)
        width = min(max_k + int(held_out_counts.max()), max(max_k, n_available))
        change = np.zeros((max_k, len(weightings)), np.int64)
        for batch, neighborhoods in self._iter_neighborhoods(
            X if len(rows) == X.shape[0] else X[rows], width, rows, executor, self._get_scoring_bytes_per_neighbor()
        ):
            batch_rows = rows[batch]
            change -= self._count_correct(batch_rows, neighborhoods, max_k, weightings)
            counts = held_out_counts[batch_rows]
            for count in np.unique(counts):
                queries = np.flatnonzero(counts == count)
                remaining = neighborhoods.select(queries, int(count))
                change += self._count_correct(batch_rows[queries], remaining, max_k, weightings)
        return change

    def _count_correct(
        self, rows: IndexArray, neighborhoods: Neighborhoods, max_k: int, weightings: list[str]
    ) -> IndexArray:
        """Return an array whose entry (k - 1, j) counts the training `rows` that k votes and `weightings[j]` predict.

        If there are fewer than k neighbors, all of them vote.
        """
        width = neighborhoods.indices.shape[1]
        n_correct = np.empty((width, len(weightings)), np.int64)
        for column, weighting in enumerate(weightings):
            predictions = count_votes(self._labels, self._class_sizes, neighborhoods, weighting, n_prefixes=width)
            n_correct[:, column] = (predictions == self._labels[:, rows, None]).all(axis=0).sum(axis=0)
        return n_correct[np.minimum(np.arange(max_k), width - 1)]

    def _get_scoring_bytes_per_neighbor(self) -> int:
        return _SCORING_BYTES_PER_NEIGHBOR + _SCORING_BYTES_PER_PREDICTION * len(self._labels)

    def _get_default_n_neighbors(self) -> int:
        return self.n_neighbors_

    def _get_weighting(self) -> str:
        return self.weights_


def _list_candidates(name: str, value: Any, scalar_type: type) -> list[Any]:
    """Return the parameter `name` as a non-empty list. A `value` of `scalar_type` is a single candidate."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, scalar_type)
    candidates = list(value) if is_collection else [value]
    if not candidates:
        raise ValueError(f"{name} must contain at least one candidate; got {value!r}.")
    return candidates
