"""The guided classifier: a linear model selects candidate classes, and their dictionaries refine the scores."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from fastml._core.docstrings import substitute_docstring
from fastml._core.serialization import check_saved_array
from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, IndexArray, Matrix
from fastml._kernels.sparse.rows import CsrView
from fastml._search import normalize_rows
from fastml.text._base import SHARED_DOCS, DictionaryClassifier, copy_to_float64
from fastml.text._centering import find_center, subtract_center
from fastml.text._columns import find_used_columns, select_columns
from fastml.text._corpus import has_negative_values, select_top_classes, to_dense
from fastml.text._linear_model import compute_term_weights, fit_linear_coefficients


class Contributions(NamedTuple):
    """One class's score for one query, decomposed by the query's columns, and its dictionary part by training rows."""

    columns: IndexArray
    term_weights: Float64Array
    rows: IndexArray
    row_weights: Float64Array
    similarities: Float64Array


@substitute_docstring(SHARED_DOCS)
class GuidedLRCClassifier(DictionaryClassifier):
    """Score each class by a linear model of all rows, plus the reconstruction of the query by its most similar rows.

    Terms are first weighted by their information about the class. Rows of small classes get higher weights.
    Dense rows, such as embeddings or pixels, are centered instead, so a common offset does not change the result.

    Parameters
    ----------
    n_neighbors : int, default=10
        The number of rows in each class's dictionary, at most 1,000.
    alpha : float, default=1.0
        The ridge penalty: the weight of the squared L2 norm of a dictionary's code.
    n_candidates : int, default=4
        The number of classes whose dictionaries are used for a query: those with the highest linear scores.
        None uses all classes.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.text import GuidedLRCClassifier
    >>> GuidedLRCClassifier().fit([[1, 1, 0], [0, 1, 1]], ["a", "b"]).predict([[0, 1, 3]]).tolist()
    ['b']
    """

    def __init__(
        self,
        n_neighbors: int = 10,
        *,
        alpha: float = 1.0,
        n_candidates: int | None = 4,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(n_neighbors, alpha=alpha, n_candidates=n_candidates, n_jobs=n_jobs, verbose=verbose)

    def _fit_rows(self, rows: Matrix, executor: Executor) -> Matrix:
        self._center = find_center(rows, self._labels, executor)
        if self._center is not None:
            rows = to_dense(rows)
            subtract_center(rows, self._center)
        normalize_rows(rows, executor)
        class_counts = np.bincount(self._labels)
        self._used_columns = find_used_columns(rows)
        rows = select_columns(rows, self._used_columns)
        self._term_weights = None
        if len(class_counts) > 1 and self._center is None and not has_negative_values(rows):
            self._term_weights = compute_term_weights(rows, self._labels, class_counts)
            normalize_rows(rows, executor, self._term_weights)
        self._coef = fit_linear_coefficients(rows, self._labels, class_counts, executor)
        return rows

    def _validate_state(self, n_columns: int | None = None) -> None:
        if self._used_columns is not None:
            check_saved_array("_used_columns", self._used_columns, (None,), index_bound=self.n_features_in_)
        n_columns = self.n_features_in_ if self._used_columns is None else len(self._used_columns)
        super()._validate_state(n_columns)
        check_saved_array("_coef", self._coef, (n_columns, len(self.classes_)), np.float64, sparse=True)
        if self._term_weights is not None:
            check_saved_array("_term_weights", self._term_weights, (n_columns,), np.float64)
        if self._center is not None:
            check_saved_array("_center", self._center, (self.n_features_in_,), np.float64)

    def _preprocess_queries(self, X: Matrix, executor: Executor) -> Matrix:
        queries = copy_to_float64(X, executor, sparse=issparse(self._fit_X))
        if self._center is not None:
            subtract_center(queries, self._center)
        if self._term_weights is None:
            normalize_rows(queries, executor)
            return select_columns(queries, self._used_columns)
        # An unused column has weight 0, so it does not contribute to the norm.
        queries = select_columns(queries, self._used_columns)
        normalize_rows(queries, executor, self._term_weights)
        return queries

    def _score_queries(self, queries: Matrix, executor: Executor) -> Float64Array:
        linear_scores = to_dense(queries @ self._coef)
        candidate_mask = select_top_classes(linear_scores, self.n_candidates)
        _, code_similarities = self._corpus.solve_per_class(
            CsrView(queries), candidate_mask, self.n_neighbors, self.alpha, executor
        )
        return linear_scores + np.sqrt(np.maximum(code_similarities, 0))

    def _compute_max_similarities(self, X: Matrix, class_indices: IndexArray) -> Float64Array:
        """Return the similarity of each sparse row `X[i]` to its nearest training row of class `class_indices[i]`."""
        executor = self._make_executor()
        queries = CsrView(self._preprocess_queries(X, executor))
        return self._corpus.compute_max_similarities(queries, class_indices, executor)

    def _compute_contributions(self, X: Matrix, class_index: int) -> Contributions:
        """Decompose the score of class `class_index` for `X`, a sparse matrix with one row."""
        query = self._preprocess_queries(X, Executor(1))
        query.eliminate_zeros()
        columns = query.indices
        term_coefficients = to_dense(self._coef[columns])[:, class_index]
        rows = np.empty(0, np.int64)
        row_weights = np.empty(0)
        similarities = np.empty(0)

        index = self._corpus.class_indexes[class_index]
        is_candidate = select_top_classes(to_dense(query @ self._coef), self.n_candidates)[0, class_index]
        if index.atoms.n_rows and is_candidate:
            atom_indices, padded_similarities, padded_code, _ = index.solve_ridge(
                CsrView(query), np.arange(1), self.n_neighbors, self.alpha, packed_gram=None
            )
            is_valid = atom_indices >= 0
            rows = index.atoms.row_indices[atom_indices[is_valid]]
            similarities = padded_similarities[is_valid]
            code = padded_code[is_valid]
            # The dictionary's score is r = sqrt(a.s). It equals the sum of a_i s_i / r over the rows, and the sum of
            # q_t (D'a)_t / r over the terms.
            scaled_code = code / np.sqrt(code @ similarities or 1)
            row_weights = scaled_code * similarities
            term_coefficients = term_coefficients + scaled_code @ to_dense(self._fit_X[rows][:, columns])

        if self._used_columns is not None:
            columns = self._used_columns[columns]
        return Contributions(columns.astype(np.int64), term_coefficients * query.data, rows, row_weights, similarities)
