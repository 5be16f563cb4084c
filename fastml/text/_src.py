"""Sparse representation classification: one lasso code over all rows (SRC), or over the most similar (KNN-SRC)."""

import numpy as np
from scipy.sparse import csr_array

from fastml._core.docstrings import substitute_docstring
from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, Matrix
from fastml._kernels.sparse.rows import CsrView
from fastml._kernels.text.gram import Gram
from fastml._kernels.text.lasso import compute_lasso_codes
from fastml._search import normalize_rows
from fastml._search.cost_model import LASSO_RELATIVE_COST
from fastml.text._atom_index import AtomIndex, choose_chunk_size
from fastml.text._base import SHARED_DOCS, RepresentationClassifier, check_n_neighbors, convert_gains_to_scores

# Each round searches at least this many atoms of each sign of correlation to add to a query's working set.
_MIN_WORKING_SET_GROWTH = 48
_INITIAL_WORKING_SET_SIZE = 2 * _MIN_WORKING_SET_GROWTH
# The number of working sets per query that the decision to precompute the Gram matrix assumes.
_EXPECTED_ROUNDS = 3
# Larger than the kernel's tolerance, so that every round makes progress.
_TOLERANCE = 1e-9


@substitute_docstring(SHARED_DOCS)
class SRCClassifier(RepresentationClassifier):
    """Reconstruct a query from the training rows by the lasso.

    The predicted class is the one whose part of the code leaves the smallest residual.

    Parameters
    ----------
    alpha : float, default=0.05
        The lasso penalty. The code minimizes half the squared residual plus `alpha` times its L1 norm.
    n_neighbors : int, default=None
        The number of most similar rows to use for a query (KNN-SRC), at most 1,000. None uses all rows.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.text import SRCClassifier
    >>> SRCClassifier().fit([[1, 1, 0], [0, 1, 1]], ["a", "b"]).predict([[0, 1, 3]]).tolist()
    ['b']
    """

    def __init__(
        self, alpha: float = 0.05, *, n_neighbors: int | None = None, n_jobs: int | None = None, verbose: bool = False
    ) -> None:
        self.alpha = alpha
        self.n_neighbors = n_neighbors
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.n_neighbors is not None:
            check_n_neighbors(self.n_neighbors)

    def _score_queries(self, queries: Matrix, executor: Executor) -> Float64Array:
        index = self._corpus.global_index
        n_queries = queries.shape[0]
        n_classes = len(self.classes_)
        gains = np.zeros((n_queries, n_classes))
        if not index.atoms.n_rows:
            return convert_gains_to_scores(gains)
        uses_all_atoms = self.n_neighbors is None
        atom_labels = self._labels[index.atoms.row_indices]
        query_rows = CsrView(queries)
        k = min(self.n_neighbors or _INITIAL_WORKING_SET_SIZE, index.atoms.n_rows)
        index.get_search_index()
        packed_gram = index.precompute_gram(n_queries * (_EXPECTED_ROUNDS if uses_all_atoms else 1), k, executor)

        def solve_chunk(start: int, stop: int) -> None:
            """Solve over the `k` most similar atoms. For SRC, grow that working set until the code is optimal."""
            unconverged = np.arange(start, stop)
            atom_indices, correlations = index.find_similar_atoms(query_rows, unconverged, k)
            codes = np.zeros(atom_indices.shape)
            while len(unconverged):
                executor.check_cancelled()
                round_gains = np.zeros((len(unconverged), n_classes))
                gram = Gram(index.atoms, packed_gram, atom_indices.shape[1])
                compute_lasso_codes(
                    gram,
                    atom_labels,
                    atom_indices,
                    correlations,
                    self.alpha,
                    codes,
                    round_gains,
                    executor.check_cancelled,
                )
                gains[unconverged] = round_gains
                if not uses_all_atoms:
                    break
                has_grown, atom_indices, correlations, codes = _grow_working_set(
                    index, queries[unconverged], atom_indices, codes, self.alpha
                )
                unconverged = unconverged[has_grown]

        query_ns = index.estimate_query_ns(k) * (LASSO_RELATIVE_COST if uses_all_atoms else 1)
        executor.parallel_for(solve_chunk, n_queries, choose_chunk_size(n_queries, query_ns, executor))
        return convert_gains_to_scores(gains)


def _grow_working_set(
    index: AtomIndex, queries: Matrix, atom_indices: Array, codes: Float64Array, alpha: float
) -> tuple[Array, Array, Float64Array, Float64Array]:
    """Build each query's next working set: the support of its code, and the atoms that most violate optimality.

    An atom violates optimality if its absolute correlation with the residual exceeds `alpha`. Return a mask of the
    queries that have such atoms and, for those queries only, the new atom indices, correlations and codes.
    """
    # Move each support to the first columns, and drop the other atoms.
    n_queries = len(codes)
    max_support_size = np.count_nonzero(codes, axis=1).max()
    support_columns = np.argsort(codes == 0, axis=1, kind="stable")[:, :max_support_size]
    codes = np.take_along_axis(codes, support_columns, axis=1)
    support = np.where(codes != 0, np.take_along_axis(atom_indices, support_columns, axis=1), -1)

    X = index.atoms.matrix
    nonzeros = np.nonzero(codes)
    coordinates = (nonzeros[0].astype(np.int32), index.atoms.row_indices[support[nonzeros]].astype(np.int32))
    code_matrix = csr_array((codes[nonzeros], coordinates), shape=(n_queries, X.shape[0]))
    residuals = queries - code_matrix @ X
    residual_norms = normalize_rows(residuals, Executor(1))[:, None]

    n_new_atoms = min(max(_MIN_WORKING_SET_GROWTH, support.shape[1] // 2), index.atoms.n_rows)
    new_atoms = []
    # At the optimum over the previous working set, the support's correlations are alpha times the code's signs.
    correlations = [alpha * np.sign(codes)]
    for sign in (1, -1):
        candidates, cosines = index.find_similar_atoms(CsrView(sign * residuals), np.arange(n_queries), n_new_atoms)
        abs_correlations = cosines * residual_norms
        is_in_support = (candidates[:, :, None] == support[:, None]).any(axis=2)
        new_atoms.append(np.where((abs_correlations > alpha + _TOLERANCE) & ~is_in_support, candidates, -1))
        correlations.append(sign * abs_correlations)
    has_grown = np.maximum(*new_atoms).max(axis=1) >= 0
    atom_indices = np.hstack([support, *new_atoms])
    codes = np.pad(codes, ((0, 0), (0, 2 * n_new_atoms)))
    return has_grown, atom_indices[has_grown], np.hstack(correlations)[has_grown], codes[has_grown]
