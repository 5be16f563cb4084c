"""Collaborative representation classification (CRC): one ridge code over all training rows."""

import numpy as np

from fastml._core.docstrings import substitute_docstring
from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, Matrix
from fastml.text._base import SHARED_DOCS, RepresentationClassifier, convert_gains_to_scores
from fastml.text._ridge import RidgeSolver

# A Cholesky factor of this order takes 288 MB, and about a second to compute.
_MAX_CHOLESKY_SIZE = 6000
# The number of queries per chunk, and a bound on the size of the solver's dense temporary arrays.
_MIN_CHUNK_SIZE = 4
_MAX_ITERATIVE_CHUNK_SIZE = 32
_MAX_CHOLESKY_CHUNK_SIZE = 256
# LAPACK holds the GIL during a solve, which takes about 0.25 s for this many queries times factor entries.
_MAX_CHOLESKY_CHUNK_WORK = 128 * 6000**2
_MAX_CHUNK_VALUES = 1 << 21


@substitute_docstring(SHARED_DOCS)
class CRCClassifier(RepresentationClassifier):
    """Reconstruct a query from all training rows by ridge regression.

    The predicted class is the one whose part of the code leaves the smallest residual. Prediction is fast with at most
    6,000 rows or at most 6,000 terms. Otherwise each query is solved by conjugate gradients.

    Parameters
    ----------
    alpha : float, default=0.2
        The ridge penalty: the weight of the code's squared L2 norm.
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.text import CRCClassifier
    >>> CRCClassifier().fit([[1, 1, 0], [0, 1, 1]], ["a", "b"]).predict([[0, 1, 3]]).tolist()
    ['b']
    """

    _transient_attributes = ("_corpus", "_solver_by_alpha")

    def __init__(self, alpha: float = 0.2, *, n_jobs: int | None = None, verbose: bool = False) -> None:
        self.alpha = alpha
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _rebuild_transient_state(self) -> None:
        super()._rebuild_transient_state()
        self._solver_by_alpha: dict[float, RidgeSolver] = {}

    def _get_solver(self, executor: Executor) -> RidgeSolver:
        """Return the solver for the current `alpha`. It is built on first use, and replaces any cached one."""
        solver = self._solver_by_alpha.get(self.alpha)
        if solver is None:
            self._solver_by_alpha.clear()
            corpus = self._corpus
            dictionary = corpus.X[corpus.class_sorted_index.atoms.row_indices]
            solver = RidgeSolver(dictionary, corpus.class_offsets, self.alpha, _MAX_CHOLESKY_SIZE, executor)
            self._solver_by_alpha[self.alpha] = solver
        return solver

    def _score_queries(self, queries: Matrix, executor: Executor) -> Float64Array:
        gains = np.zeros((queries.shape[0], len(self.classes_)))
        if not len(self._corpus.nonzero_rows):
            return convert_gains_to_scores(gains)
        solver = self._get_solver(executor)

        def solve_chunk(start: int, stop: int) -> None:
            gains[start:stop] = solver.compute_gains(queries[start:stop], executor)

        max_chunk_size = max(_MIN_CHUNK_SIZE, _MAX_CHUNK_VALUES // max(solver.dictionary.shape))
        if solver.cholesky is None:
            executor.parallel_for(solve_chunk, len(gains), min(_MAX_ITERATIVE_CHUNK_SIZE, max_chunk_size))
        else:
            # LAPACK has its own threads, and is most efficient with many right-hand sides.
            chunk_size = min(_MAX_CHOLESKY_CHUNK_SIZE, _MAX_CHOLESKY_CHUNK_WORK // solver.cholesky.size, max_chunk_size)
            Executor(1).parallel_for(solve_chunk, len(gains), chunk_size)
        return convert_gains_to_scores(gains)
