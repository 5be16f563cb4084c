"""Cross-validation folds that hold out duplicates and near-duplicates together."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.threads import Executor
from fastml._core.typing import IndexArray, Matrix
from fastml._kernels.sparse.inverted_index import InvertedIndex
from fastml._kernels.sparse.rows import CsrView
from fastml._kernels.text.near_duplicates import select_validation_rows
from fastml._search import normalize_rows
from fastml.text._columns import find_shared_columns
from fastml.text._long_calls import run_serial_pass

_N_FOLDS = 5
# Each fold costs a fit, so no fold is started after the minimum number of validation rows. A fold has at most the
# maximum, which keeps the time linear in the number of rows.
_MIN_VALIDATION_SIZE = 1000
_MAX_VALIDATION_SIZE = 2000
# The random rows of a fold are few, so that its training rows stay representative. The maximum is for all folds.
_RANDOM_FRACTION = 0.05
_MAX_RANDOM_ROWS = 500
# A near-duplicate's cosine distance from a row is at most this fraction of that row's mean distance to all rows.
# The limit is relative, so that a template that all texts share does not make them near-duplicates.
_MAX_RELATIVE_DISTANCE = 0.5
# Terms in more than this fraction of the rows take most of the search time. A row is compared without them if it has
# enough other terms to estimate its cosines.
_MAX_RARE_TERM_FRACTION = 0.05
_MIN_RARE_TERMS = 32
# Exceeds the rounding error of the cosine of two equal rows.
_SIMILARITY_TOLERANCE = 1e-9


class Fold(NamedTuple):
    """Disjoint row indices: the training rows, and two kinds of validation rows."""

    training_rows: IndexArray
    # Their near-duplicates are held out with them, and are not validated.
    isolated_rows: IndexArray
    # Their near-duplicates remain among the training rows.
    random_rows: IndexArray


def iter_folds(X: Matrix, executor: Executor) -> Iterator[Fold]:
    """Yield up to `_N_FOLDS` folds of the rows of the non-negative CSR matrix `X`."""
    # A term of a single row, such as a ticket number, is unknown to a model that is fitted without that row.
    is_shared_term = find_shared_columns(X)
    X = X.copy()
    norms = normalize_rows(X, executor, is_shared_term.astype(np.float64))
    X.eliminate_zeros()
    index = run_serial_pass(X.size, InvertedIndex, CsrView(X))
    queries = _drop_frequent_terms(X, executor)
    mean_distances = 1 - queries @ (X.T @ np.full(X.shape[0], 1 / X.shape[0]))
    min_similarities = 1 - _MAX_RELATIVE_DISTANCE * mean_distances - _SIMILARITY_TOLERANCE

    # A row without a shared term gets equal scores, which do not depend on the temperature.
    random_state = np.random.RandomState(0)
    candidates = random_state.permutation(np.flatnonzero(norms))
    fold_size = ceil_div(X.shape[0], _N_FOLDS)
    n_validated = 0
    max_random_rows = _MAX_RANDOM_ROWS
    for _ in range(_N_FOLDS):
        if n_validated >= _MIN_VALIDATION_SIZE or not len(candidates):
            break
        is_held_out = np.zeros(X.shape[0], bool)
        validation_rows = select_validation_rows(
            index,
            CsrView(queries),
            min_similarities,
            candidates,
            _MAX_VALIDATION_SIZE,
            fold_size,
            is_held_out,
            executor.check_cancelled,
        )
        other_rows = np.flatnonzero(~is_held_out)
        n_random_rows = min(int(_RANDOM_FRACTION * len(other_rows)), max_random_rows)
        max_random_rows -= n_random_rows
        random_positions = random_state.choice(len(other_rows), n_random_rows, replace=False)
        yield Fold(np.delete(other_rows, random_positions), validation_rows, other_rows[random_positions])
        n_validated += len(validation_rows)
        candidates = candidates[~is_held_out[candidates]]


def _drop_frequent_terms(X: Matrix, executor: Executor) -> Matrix:
    """Return the normalized `X` without the frequent terms of long rows, each scaled to product 1 with its original."""
    row_lengths = np.diff(X.indptr)
    is_rare = (np.bincount(X.indices) <= _MAX_RARE_TERM_FRACTION * X.shape[0])[X.indices]
    rare_term_counts = np.diff(np.cumulative_sum(is_rare, include_initial=True)[X.indptr])
    queries = X.copy()
    queries.data *= is_rare | np.repeat(rare_term_counts < _MIN_RARE_TERMS, row_lengths)
    queries.eliminate_zeros()
    norms = normalize_rows(queries, executor)
    queries.data /= np.repeat(norms, np.diff(queries.indptr))
    return queries
