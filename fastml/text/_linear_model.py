"""The guided classifier's global model: an entropy-based weight for each term, and ridge coefficients per class."""

import numpy as np
from scipy.sparse import csc_array, hstack
from scipy.special import xlogy

from fastml._core.arithmetic import round_up
from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, IndexArray, Matrix
from fastml._kernels.core import simd
from fastml._kernels.core.buffer import aligned_zeros
from fastml._kernels.sparse.rows import CsrView
from fastml._kernels.text.ridge import run_gauss_seidel_sweep
from fastml.text._corpus import make_class_indicator

# Additive smoothing of each term's class frequencies, divided equally among the classes.
_SMOOTHING = 0.5
# Smaller values of 1 - entropy are rounding errors, which the cube root would amplify.
_ENTROPY_TOLERANCE = 1e-12

_N_SWEEPS = 8
# Enough classes to amortize the reading of the rows, and few enough that their coefficients stay in the cache.
_MAX_CLASSES_PER_TASK = 32
_VALUES_PER_CANCELLATION_CHECK = 1 << 20
# The work per class is the number of stored values plus an overhead per row. Less total work runs on one thread.
_ROW_OVERHEAD_VALUES = 20
_MIN_PARALLEL_WORK = 100_000
# Coefficients of up to 128 MB are stored densely. Larger ones are pruned to `_ENTRIES_PER_NONZERO` per stored value
# of X, but not below a quarter of the dense limit (32 MB).
_MAX_DENSE_ENTRIES = 1 << 24
_ENTRIES_PER_NONZERO = 2


def compute_term_weights(X: Matrix, labels: IndexArray, class_counts: IndexArray) -> Float64Array:
    """Return, for each column of the non-negative `X`, the cube root of 1 minus its normalized entropy over classes.

    The weight is near 1 for a term of one class, and 0 for a term that is absent or uniformly distributed.
    """
    n_classes = len(class_counts)
    n_features = X.shape[1]
    class_sums = make_class_indicator(labels, np.sqrt(class_counts.mean() / class_counts)) @ X
    if isinstance(class_sums, np.ndarray):
        class_sums = csc_array(class_sums).tocsr()
    pseudocount = _SMOOTHING / n_classes
    frequencies = class_sums.data + pseudocount
    totals = np.bincount(class_sums.indices, class_sums.data, n_features) + _SMOOTHING
    # Sum F ln F over the classes, as its value with F = pseudocount for all, plus a correction for each stored sum.
    corrections = frequencies * np.log(frequencies) - xlogy(pseudocount, pseudocount)
    xlogx_sums = np.bincount(class_sums.indices, corrections, n_features) + _SMOOTHING * np.log(pseudocount)
    one_minus_entropy = 1 + (xlogx_sums / totals - np.log(totals)) / np.log(n_classes)
    return np.cbrt(np.where(one_minus_entropy > _ENTROPY_TOLERANCE, one_minus_entropy, 0))


def fit_linear_coefficients(X: Matrix, labels: IndexArray, class_counts: IndexArray, executor: Executor) -> Matrix:
    """Return W = X'A, where (XX' + diag(d)) A = one_hot(labels), by Gauss-Seidel sweeps in a fixed random order.

    A row's penalty d is the square root of its class's count over the mean count. If W would be much larger than `X`,
    each class keeps only its largest coefficients, and W is returned as CSR.
    """
    n_rows, n_features = X.shape
    n_classes = len(class_counts)
    n_lanes = simd.get_float64_lanes()
    order = np.random.RandomState(0).permutation(n_rows)
    shuffled_rows = CsrView(X).select(order)
    shuffled_labels = labels[order]
    penalties = np.sqrt(class_counts / class_counts.mean())[shuffled_labels]
    rows_per_check = max(1, _VALUES_PER_CANCELLATION_CHECK * n_rows // (X.size + n_rows))

    max_entries_per_class = max(_MAX_DENSE_ENTRIES // 4, _ENTRIES_PER_NONZERO * X.size) // n_classes
    is_dense = max_entries_per_class >= n_features or n_features * n_classes <= _MAX_DENSE_ENTRIES
    dense_coef = np.empty((n_features if is_dense else 0, n_classes))
    pruned_blocks = {}

    def fit_classes(class_start: int, class_stop: int) -> None:
        n_block_classes = class_stop - class_start
        n_padded_classes = round_up(n_block_classes, n_lanes)
        dual_coef = np.zeros((n_rows, n_padded_classes))
        coef = aligned_zeros((n_features, n_padded_classes))
        for _ in range(_N_SWEEPS):
            for start in range(0, n_rows, rows_per_check):
                executor.check_cancelled()
                stop = min(start + rows_per_check, n_rows)
                run_gauss_seidel_sweep(
                    shuffled_rows, shuffled_labels, penalties, class_start, dual_coef, coef, start, stop
                )
        if is_dense:
            dense_coef[:, class_start:class_stop] = coef[:, :n_block_classes]
        else:
            pruned_blocks[class_start] = _prune_columns(coef[:, :n_block_classes], max_entries_per_class)

    if (X.size + _ROW_OVERHEAD_VALUES * n_rows) * n_classes < _MIN_PARALLEL_WORK:
        classes_per_task = _MAX_CLASSES_PER_TASK
    else:
        classes_per_task = executor.get_chunk_size(n_classes, _MAX_CLASSES_PER_TASK, n_lanes)
    executor.parallel_for(fit_classes, n_classes, classes_per_task)
    if is_dense:
        return dense_coef
    return hstack([pruned_blocks[class_start] for class_start in sorted(pruned_blocks)], format="csc").tocsr()


def _prune_columns(coef: Float64Array, n_entries: int) -> Matrix:
    """Return a CSC matrix with the `n_entries` entries of largest magnitude in each column of `coef`."""
    indices = np.array([np.argpartition(-np.abs(column), n_entries)[:n_entries] for column in coef.T], np.int32)
    values = np.take_along_axis(coef.T, indices, axis=1)
    indptr = np.arange(len(indices) + 1, dtype=np.int32) * n_entries
    return csc_array((values.ravel(), indices.ravel(), indptr), shape=coef.shape)
