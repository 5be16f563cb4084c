"""Base classes of the representation-based classifiers, which map normalized rows to one score per class."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import issparse
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fastml._core.arithmetic import ceil_div
from fastml._core.classifier import ClassifierMixin
from fastml._core.estimator import Estimator
from fastml._core.parameters import check_integer, check_number
from fastml._core.serialization import check_saved_array
from fastml._core.targets import check_labels
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray, Matrix
from fastml._core.validation import check_features, check_finite
from fastml._search import check_int32_shape, copy_to_csr, normalize_rows
from fastml.text._columns import select_columns
from fastml.text._corpus import Corpus

MAX_NEIGHBORS = 1000
# Added to the score of the most frequent class if all scores of a query are equal.
TIE_BREAK_INCREMENT = 2.0**-52
# With a smaller alpha, rounding error would dominate the code of a dictionary that has duplicate rows.
_MIN_ALPHA = 1e-8
_MAX_ALPHA = 1 / _MIN_ALPHA
# These bound the memory for one batch of queries.
_MAX_BATCH_SCORES = 1 << 21
_MAX_BATCH_VALUES = 1 << 23
# A dense array with more than this many elements per nonzero is faster to process as CSR.
_MAX_DENSE_ELEMENTS_PER_NONZERO = 8

SHARED_DOCS = {
    "parameters": """n_jobs : int, default=None
        The number of threads. None uses every allowed core.
    verbose : bool, default=False
        Whether to show a progress bar during prediction.""",
    "attributes": """classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    n_features_in_ : int
        The number of features seen during :meth:`fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of those features. Defined only if they are all strings.""",
}


class ScoringMixin(ClassifierMixin):
    """Implements `predict` and `decision_function` by `_compute_class_scores`."""

    classes_: Array

    @abstractmethod
    def _compute_class_scores(self, X: ArrayLike) -> Float64Array:
        """Validate the queries `X`, and return their scores, of shape (n_queries, n_classes)."""

    def decision_function(self, X: ArrayLike) -> NDArray[np.float64]:
        """Compute the score of each class. The predicted class has the highest score.

        If all scores of a query are equal, that of the most frequent class is raised by 2^-52, to agree with
        :meth:`predict`.

        Parameters
        ----------
        X : array-like or sparse matrix
            The queries, in any form that :meth:`fit` accepts.

        Returns
        -------
        ndarray of shape (n_queries, n_classes) or (n_queries,)
            The scores. With two classes, the score of `classes_[1]` minus that of `classes_[0]`.
        """
        scores = self._compute_class_scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class with the highest score.

        A query that shares no term with any training row gets the most frequent class.

        Parameters
        ----------
        X : array-like or sparse matrix
            The queries, in any form that :meth:`fit` accepts.

        Returns
        -------
        ndarray of shape (n_queries,)
            The predicted labels.
        """
        # This call raises NotFittedError, so it must precede the access to `classes_`.
        class_indices = self._predict_indices(X)
        return self.classes_.take(class_indices)

    def _predict_indices(self, X: ArrayLike) -> IndexArray:
        """Return the index in `classes_` of each query's predicted class."""
        return self._compute_class_scores(X).argmax(axis=1)


class RepresentationClassifier(ScoringMixin, Estimator):
    """A classifier that stores its normalized training rows in `_fit_X` and their class indices in `_labels`."""

    _transient_attributes: ClassVar[tuple[str, ...]] = ("_corpus",)
    alpha: float

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the classifier to the rows of `X`, each scaled to L2 norm 1.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows, such as TF-IDF vectors or embeddings.
        y : array-like of shape (n_samples,)
            The class label of each row.

        Returns
        -------
        self
            The fitted classifier.
        """
        self._check_parameters()
        with self._rollback_on_error():
            executor = self._make_executor()
            X = self._check_rows(X, executor, reset=True)
            self.classes_, self._labels = check_labels(self, y, X.shape[0])
            rows = copy_to_float64(X, executor, sparse=issparse(X) or is_mostly_zero(X))
            self._fit_X = self._fit_rows(rows, executor)
            self._rebuild_transient_state()
        return self

    @abstractmethod
    def _score_queries(self, queries: Matrix, executor: Executor) -> Float64Array:
        """Return the class scores of `queries`, which are normalized and have the columns of the corpus."""

    def _fit_rows(self, rows: Matrix, executor: Executor) -> Matrix:
        """Fit any further state to `rows`, a float64 copy of `X`, and return the normalized rows for `_fit_X`."""
        normalize_rows(rows, executor)
        return rows

    def _validate_state(self, n_columns: int | None = None) -> None:
        """Validate the loaded arrays. `_fit_X` must have `n_columns` columns, by default `n_features_in_`."""
        check_saved_array("classes_", self.classes_, (None,))
        check_saved_array("_labels", self._labels, (None,), np.int64, index_bound=len(self.classes_))
        expected_shape = (len(self._labels), n_columns or self.n_features_in_)
        check_saved_array("_fit_X", self._fit_X, expected_shape, np.float64, sparse=True)

    def _rebuild_transient_state(self) -> None:
        self._corpus = Corpus(self._fit_X, self._labels, len(self.classes_))

    def _check_parameters(self) -> None:
        if not _MIN_ALPHA <= check_number("alpha", self.alpha, allow_zero=False) <= _MAX_ALPHA:
            raise ValueError(f"alpha must be from {_MIN_ALPHA:g} to {_MAX_ALPHA:g}; got {self.alpha}.")

    def _check_rows(self, X: ArrayLike, executor: Executor, *, reset: bool) -> Matrix:
        """Return `X` as a finite numeric matrix. `reset` records its features instead of checking them."""
        is_flat = isinstance(X, list | tuple) or len(getattr(X, "shape", ())) == 1
        if isinstance(X, str) or (is_flat and isinstance(next(iter(X), None), str)):
            raise TypeError(f"X must be numeric for {type(self).__name__}; got strings. For texts, use TextClassifier.")
        X = check_features(self, X, reset=reset)
        check_int32_shape(X)
        check_finite(X, executor)
        return X

    def _preprocess_queries(self, X: Matrix, executor: Executor) -> Matrix:
        """Return a normalized copy of `X`, in the format and with the columns of the corpus."""
        queries = copy_to_float64(X, executor, sparse=issparse(self._fit_X))
        normalize_rows(queries, executor)
        return select_columns(queries, self._corpus.used_columns)

    def _iter_score_batches(self, X: ArrayLike) -> Iterator[Float64Array]:
        """Validate the queries `X`, and yield the class scores of consecutive batches of them."""
        check_is_fitted(self, "classes_")
        self._check_parameters()
        executor = self._make_executor()
        class_counts = self._corpus.class_counts
        X = self._check_rows(X, executor, reset=False)
        n_queries = X.shape[0]
        n_scores = n_queries * len(class_counts)
        n_values = X.size if issparse(self._fit_X) else n_queries * X.shape[1]
        n_batches = max(1, ceil_div(n_scores, _MAX_BATCH_SCORES), ceil_div(n_values, _MAX_BATCH_VALUES))
        batch_size = ceil_div(n_queries, n_batches)
        with self._show_progress(executor, n_queries, "query"):
            for start in range(0, n_queries, batch_size):
                batch = X if batch_size == n_queries else X[start : start + batch_size]
                scores = self._score_queries(self._preprocess_queries(batch, executor), executor.without_progress())
                is_tied = (scores == scores[:, :1]).all(axis=1)
                scores[is_tied, class_counts.argmax()] += TIE_BREAK_INCREMENT
                executor.update_progress(len(scores))
                yield scores

    def _compute_class_scores(self, X: ArrayLike) -> Float64Array:
        return np.concatenate(list(self._iter_score_batches(X)))

    def _predict_indices(self, X: ArrayLike) -> IndexArray:
        return np.concatenate([scores.argmax(axis=1) for scores in self._iter_score_batches(X)])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        # Only the direction of a row is used, which does not separate the 2-D classes of the estimator checks.
        tags.classifier_tags.poor_score = True
        return tags


class DictionaryClassifier(RepresentationClassifier):
    """A classifier that codes each query over the `n_neighbors` most similar rows of `n_candidates` classes."""

    def __init__(
        self,
        n_neighbors: int = 10,
        *,
        alpha: float = 0.2,
        n_candidates: int | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.alpha = alpha
        self.n_candidates = n_candidates
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_n_neighbors(self.n_neighbors)
        if self.n_candidates is not None:
            check_integer("n_candidates", self.n_candidates, 1)


def check_n_neighbors(n_neighbors: Any) -> None:
    """Raise unless `n_neighbors` is an integer from 1 to `MAX_NEIGHBORS`."""
    if check_integer("n_neighbors", n_neighbors, 1) > MAX_NEIGHBORS:
        raise ValueError(f"n_neighbors must be at most {MAX_NEIGHBORS}; got {n_neighbors}.")


def is_mostly_zero(X: Matrix) -> bool:
    """Return whether `X` has so few nonzeros that it is faster to process as CSR."""
    n_nonzeros = X.nnz if issparse(X) else np.count_nonzero(X)
    return bool(n_nonzeros * _MAX_DENSE_ELEMENTS_PER_NONZERO < X.shape[0] * X.shape[1])


def copy_to_float64(X: Matrix, executor: Executor, *, sparse: bool) -> Matrix:
    """Return a float64 copy of `X`: a CSR matrix if `sparse`, and otherwise a C-contiguous array."""
    if sparse:
        return copy_to_csr(X, executor, ordered=False)
    return np.array(X.toarray() if issparse(X) else X, np.float64, order="C")


def convert_gains_to_scores(gains: Float64Array) -> Float64Array:
    """Return each class's negated residual norm.

    A class's gain is the decrease in a normalized query's squared residual by that class's part of the code.
    """
    return -np.sqrt(np.maximum(1 - gains, 0))
