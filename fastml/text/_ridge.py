"""Ridge codes over a dictionary that is too large for the kernel, by Cholesky factorization or conjugate gradients."""

from itertools import pairwise

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.blas import dgemm, dsyrk, dtrsm
from scipy.sparse import csr_array

from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, IndexArray, Matrix
from fastml.text._columns import select_columns
from fastml.text._corpus import to_dense
from fastml.text._long_calls import run_serial_pass

# Conjugate gradients stop at this residual norm, relative to that of the right-hand side.
_TOLERANCE = 1e-11
_GRAM_ROWS_PER_TASK = 256
_GRAM_PRODUCTS_PER_TASK = 1 << 24
# The product of two tiles of this order takes about 0.2 s on one core.
_TILE_SIZE = 1500
# One call factorizes this order in about 0.3 s, without the copies that tiles need.
_MAX_UNTILED_ORDER = 3000


class RidgeSolver:
    """Solves (D D' + alpha I) a = D q for queries q, where D is `dictionary`.

    Class c has the rows `class_offsets[c]:class_offsets[c + 1]`. A system of order up to `max_cholesky_size` is
    factorized, and a larger one is solved by conjugate gradients.
    """

    def __init__(
        self, dictionary: Matrix, class_offsets: IndexArray, alpha: float, max_cholesky_size: int, executor: Executor
    ) -> None:
        is_dense = isinstance(dictionary, np.ndarray)
        self.used_columns = None if is_dense else run_serial_pass(dictionary.size, np.unique, dictionary.indices)
        self.dictionary = select_columns(dictionary, self.used_columns)
        self.class_offsets = class_offsets
        self.alpha = alpha
        # By the Woodbury identity, (D D' + alpha I)^-1 D = D (D'D + alpha I)^-1, so solve the smaller system.
        n_atoms, n_features = self.dictionary.shape
        self.solves_primal = n_features < n_atoms
        # The system's matrix is gram_factor @ gram_factor.T + alpha I.
        self.gram_factor = self.dictionary.T if self.solves_primal else self.dictionary
        self.cholesky = self._factorize_system(executor) if min(n_atoms, n_features) <= max_cholesky_size else None
        self.class_blocks = run_serial_pass(dictionary.size, _split_by_class, self.dictionary, class_offsets)

    def compute_gains(self, queries: Matrix, executor: Executor) -> Float64Array:
        """Return the decrease in each query's squared residual by each class's part of its code: 2 a.s - |D'a|^2."""
        query_columns = to_dense(select_columns(queries, self.used_columns).T)
        similarities = self.dictionary @ query_columns
        if self.solves_primal:
            codes = self.dictionary @ self._solve_system(query_columns, executor)
        else:
            codes = self._solve_system(similarities, executor)
        # A class's gain is the sum of a * (2 s - D D'a) over its rows, with D and a restricted to the class.
        gain_factors = 2 * similarities
        for row_slice, block in self.class_blocks:
            gain_factors[row_slice] -= block @ (block.T @ codes[row_slice])
        has_atoms = np.diff(self.class_offsets) > 0
        gains = np.zeros((len(has_atoms), query_columns.shape[1]))
        gains[has_atoms] = np.add.reduceat(codes * gain_factors, self.class_offsets[:-1][has_atoms])
        return gains.T

    def _factorize_system(self, executor: Executor) -> Float64Array:
        """Return the Cholesky factor of the system's matrix, in the upper triangle of a Fortran-ordered array."""
        order = self.gram_factor.shape[0]
        if isinstance(self.gram_factor, np.ndarray):
            gram = run_serial_pass(self.gram_factor.size, np.matmul, self.gram_factor, self.gram_factor.T)
        else:
            gram = np.empty((order, order))
            factor = run_serial_pass(self.gram_factor.size, self.gram_factor.tocsr)
            transposed = run_serial_pass(self.gram_factor.size, self.gram_factor.T.tocsr)

            def fill_rows(start: int, stop: int) -> None:
                (factor[start:stop] @ transposed).toarray(out=gram[start:stop])

            # Each stored value of a row is multiplied by all the values of its column.
            n_products = np.sum(np.diff(transposed.indptr).astype(np.float64) ** 2)
            rows_per_task = int(np.clip(_GRAM_PRODUCTS_PER_TASK * order / (n_products + 1), 1, _GRAM_ROWS_PER_TASK))
            executor.parallel_for(fill_rows, order, rows_per_task)
        gram.flat[:: order + 1] += self.alpha
        # The transpose is in Fortran order, which LAPACK requires.
        _factorize_in_place(gram.T)
        return gram.T

    def _solve_system(self, right_hand_sides: Float64Array, executor: Executor) -> Float64Array:
        """Return the solution of the system for each column of `right_hand_sides`."""
        if self.cholesky is not None:
            return np.ascontiguousarray(cho_solve((self.cholesky, False), right_hand_sides, check_finite=False))
        # Run conjugate gradients on all columns at once. Converged columns take steps of size 0.
        n_columns = right_hand_sides.shape[1]
        solution = np.zeros(right_hand_sides.shape)
        residual = right_hand_sides.copy()
        direction = right_hand_sides.copy()
        squared_norms = _dot_columns(residual, residual)
        thresholds = _TOLERANCE**2 * squared_norms
        while (is_active := squared_norms > thresholds).any():
            executor.check_cancelled()
            product = self.gram_factor @ (self.gram_factor.T @ direction) + self.alpha * direction
            curvatures = _dot_columns(direction, product)
            step_sizes = np.divide(squared_norms, curvatures, out=np.zeros(n_columns), where=is_active)
            solution += step_sizes * direction
            residual -= step_sizes * product
            previous_squared_norms = squared_norms
            squared_norms = _dot_columns(residual, residual)
            beta = np.divide(squared_norms, previous_squared_norms, out=np.zeros(n_columns), where=is_active)
            direction = residual + beta * direction
        return solution


def _factorize_in_place(matrix: Float64Array) -> None:
    """Overwrite the upper triangle of the positive definite, Fortran-ordered `matrix` with its Cholesky factor.

    scipy holds the GIL during each call, which delays Ctrl-C, so a large matrix is factorized by tiles.
    """
    tile_size = _TILE_SIZE if len(matrix) > _MAX_UNTILED_ORDER else _MAX_UNTILED_ORDER
    tiles = [slice(start, start + tile_size) for start in range(0, len(matrix), tile_size)]
    while tiles:
        pivot = tiles.pop(0)
        pivot_factor, _ = cho_factor(matrix[pivot, pivot], overwrite_a=True, check_finite=False)
        matrix[pivot, pivot] = pivot_factor
        panels = [dtrsm(1, pivot_factor, matrix[pivot, tile], trans_a=True) for tile in tiles]
        for index, (columns, panel) in enumerate(zip(tiles, panels, strict=True)):
            matrix[pivot, columns] = panel
            matrix[columns, columns] = dsyrk(-1, panel, 1, matrix[columns, columns], trans=True)
            for rows, row_panel in zip(tiles[:index], panels[:index], strict=True):
                matrix[rows, columns] = dgemm(-1, row_panel, panel, 1, matrix[rows, columns], trans_a=True)


def _split_by_class(dictionary: Matrix, class_offsets: IndexArray) -> list[tuple[slice, Matrix]]:
    """Return (row slice, block) pairs, whose products `block @ block.T` hold only the within-class dot products.

    A dense `dictionary` gives one block per class. A sparse one gives one block, with separate columns for each class.
    """
    if isinstance(dictionary, np.ndarray):
        return [(slice(start, stop), dictionary[start:stop]) for start, stop in pairwise(class_offsets)]
    value_classes = np.repeat(np.arange(len(class_offsets) - 1), np.diff(dictionary.indptr[class_offsets]))
    _, columns = np.unique(value_classes * dictionary.shape[1] + dictionary.indices, return_inverse=True)
    block = csr_array((dictionary.data, columns.astype(dictionary.indices.dtype), dictionary.indptr))
    return [(slice(None), block)]


def _dot_columns(a: Float64Array, b: Float64Array) -> Float64Array:
    """Return the dot product of each column of `a` with the same column of `b`."""
    return np.einsum("ij,ij->j", a, b)
