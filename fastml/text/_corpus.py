"""The normalized training rows, with lazily built indexes of all rows and of each class's rows."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray, Matrix
from fastml._kernels.sparse.rows import CsrView, find_nonzero_rows
from fastml._kernels.text.top_k import mark_top_k
from fastml.text._atom_index import AtomIndex, choose_chunk_size
from fastml.text._columns import find_shared_columns, find_used_columns, select_columns

# Processes one class, given its index, the indices of the queries for which it is a candidate, and an executor.
type ClassTask = Callable[[int, IndexArray, Executor], None]

# A class with more estimated work than this is processed by all threads.
_MAX_SERIAL_TASK_NS = 50_000_000
# The fixed cost of processing a class, as a number of queries.
_CLASS_OVERHEAD_QUERIES = 20
# Bounds the size of a dense block of similarities between rows and queries.
_MAX_BLOCK_VALUES = 1 << 21


class Corpus:
    """The normalized rows `X` and their class indices `labels`. Derived structures are computed on first use."""

    def __init__(self, X: Matrix, labels: IndexArray, n_classes: int) -> None:
        self.used_columns = find_used_columns(X)
        self.X = select_columns(X, self.used_columns)
        self.labels = labels
        self.n_classes = n_classes
        self.class_counts = np.bincount(labels, minlength=n_classes)
        self.rows = CsrView(self.X)
        self.nonzero_rows = np.flatnonzero(find_nonzero_rows(self.rows))

    @cached_property
    def global_index(self) -> AtomIndex:
        """The index of all nonzero rows, in their original order."""
        return self._make_index(self.nonzero_rows)

    @cached_property
    def class_sorted_index(self) -> AtomIndex:
        """The index of all nonzero rows, stably sorted by class."""
        # numpy uses a radix sort for 8-bit and 16-bit integers.
        labels = self.labels[self.nonzero_rows].astype(np.min_scalar_type(self.n_classes))
        return self._make_index(self.nonzero_rows[np.argsort(labels, kind="stable")])

    @cached_property
    def class_offsets(self) -> IndexArray:
        """The n_classes + 1 boundaries of the classes in `class_sorted_index`."""
        atoms_per_class = np.bincount(self.labels[self.nonzero_rows], minlength=self.n_classes)
        return np.concatenate([[0], np.cumsum(atoms_per_class)])

    @cached_property
    def class_indexes(self) -> list[AtomIndex]:
        """One index of the nonzero rows of each class."""
        rows_by_class = np.split(self.class_sorted_index.atoms.row_indices, self.class_offsets[1:-1])
        return [self._make_index(row_indices) for row_indices in rows_by_class]

    def _make_index(self, row_indices: IndexArray) -> AtomIndex:
        values_per_row = self.X.size / max(1, len(self.nonzero_rows))
        return AtomIndex(self.rows.select(row_indices), values_per_row)

    def for_each_class(self, candidate_mask: Array, k: int, task: ClassTask, executor: Executor) -> None:
        """Call `task` for each class that has nonzero rows and is a candidate for some query in `candidate_mask`.

        A class that takes long, or more than half of one thread's part of the work, is processed by all threads. The
        others are processed concurrently, on one thread each. `k` is the dictionary size, for the cost estimate.
        """
        indexes = self.class_indexes
        query_counts = np.count_nonzero(candidate_mask, axis=0)
        active_classes = np.flatnonzero(query_counts * np.diff(self.class_offsets)).tolist()
        costs_ns = {
            class_index: (_CLASS_OVERHEAD_QUERIES + query_counts[class_index])
            * indexes[class_index].estimate_query_ns(k)
            for class_index in active_classes
        }
        max_serial_ns = min(_MAX_SERIAL_TASK_NS, sum(costs_ns.values()) / (2 * executor.n_threads))
        serial_classes = []
        for class_index in sorted(costs_ns, key=costs_ns.__getitem__, reverse=True):
            if costs_ns[class_index] > max_serial_ns:
                indexes[class_index].get_search_index()
                task(class_index, np.flatnonzero(candidate_mask[:, class_index]), executor)
            else:
                serial_classes.append(class_index)

        def run_serial_task(start: int, stop: int) -> None:
            class_index = serial_classes[start]
            task(class_index, np.flatnonzero(candidate_mask[:, class_index]), Executor(1))

        executor.parallel_for(run_serial_task, len(serial_classes), 1)

    def solve_per_class(
        self, queries: CsrView, candidate_mask: Array, k: int, alpha: float, executor: Executor
    ) -> tuple[Float64Array, Float64Array]:
        """Compute each query's ridge code a over the `k` most similar rows of each candidate class, separately.

        Return the gains, and the dot products a.s of the codes with the similarities. Both have the shape of
        `candidate_mask`, and are 0 where it is False.
        """
        gains = np.zeros(candidate_mask.shape)
        code_similarities = np.zeros(candidate_mask.shape)

        def solve_class(class_index: int, query_indices: IndexArray, executor: Executor) -> None:
            index = self.class_indexes[class_index]
            packed_gram = index.precompute_gram(len(query_indices), k, executor)

            def solve_chunk(start: int, stop: int) -> None:
                chunk_queries = query_indices[start:stop]
                _, similarities, codes, chunk_gains = index.solve_ridge(queries, chunk_queries, k, alpha, packed_gram)
                gains[chunk_queries, class_index] = chunk_gains
                code_similarities[chunk_queries, class_index] = np.einsum("qk,qk->q", codes, similarities)

            chunk_size = choose_chunk_size(len(query_indices), index.estimate_query_ns(k), executor)
            executor.parallel_for(solve_chunk, len(query_indices), chunk_size)

        self.for_each_class(candidate_mask, k, solve_class, executor)
        return gains, code_similarities

    def compute_max_similarities(self, queries: CsrView, class_indices: IndexArray, executor: Executor) -> Float64Array:
        """Return the cosine of each of the normalized `queries` with its nearest row of `class_indices`, or else 0.

        The rows are sparse. A term that only one row has, such as a ticket number, does not count in that row's norm.
        """
        shared_norms = self._shared_term_norms
        max_similarities = np.zeros(len(class_indices))

        def search_class(class_index: int, query_indices: IndexArray, executor: Executor) -> None:
            index = self.class_indexes[class_index]

            def search_chunk(start: int, stop: int) -> None:
                chunk_queries = query_indices[start:stop]
                atom_indices, similarities = index.find_similar_atoms(queries, chunk_queries, 1)
                nearest_rows = index.atoms.row_indices[atom_indices[:, 0]]
                max_similarities[chunk_queries] = similarities[:, 0] / shared_norms[nearest_rows]

            chunk_size = choose_chunk_size(len(query_indices), index.estimate_query_ns(1), executor)
            executor.parallel_for(search_chunk, len(query_indices), chunk_size)

        self.for_each_class(class_indices[:, None] == np.arange(self.n_classes), 1, search_class, executor)
        return max_similarities

    def compute_mean_similarities(self, queries: Matrix) -> Float64Array:
        """Return the mean of max(cosine, 0) between each of the normalized `queries` and the rows of each class."""
        if not (self._has_negative_values or has_negative_values(queries)):
            # No cosine is negative, so their mean is the dot product with the class mean.
            return to_dense(queries @ self._class_means)
        n_queries = queries.shape[0]
        mean_similarities = np.empty((n_queries, self.n_classes))
        block_size = max(1, _MAX_BLOCK_VALUES // len(self.labels))
        for start in range(0, n_queries, block_size):
            cosines = to_dense(self.X @ queries[start : start + block_size].T)
            mean_similarities[start : start + block_size] = (self._averaging_matrix @ np.maximum(cosines, 0)).T
        return mean_similarities

    @cached_property
    def _shared_term_norms(self) -> Float64Array:
        """The norm of each row over the terms that it shares with another row, or 1 if it has none."""
        squares = csr_array((self.X.data**2, self.X.indices, self.X.indptr), shape=self.X.shape)
        norms = np.sqrt(squares @ find_shared_columns(self.X))
        return np.where(norms > 0, norms, 1)

    @cached_property
    def _has_negative_values(self) -> bool:
        return has_negative_values(self.X)

    @cached_property
    def _averaging_matrix(self) -> Matrix:
        """The matrix of shape (n_classes, n_rows) that averages the rows of each class."""
        return make_class_indicator(self.labels, 1 / np.maximum(self.class_counts, 1))

    @cached_property
    def _class_means(self) -> Matrix:
        """The mean row of each class, as a matrix of shape (n_features, n_classes)."""
        means = (self._averaging_matrix @ self.X).T
        return means if self.rows.is_dense else means.tocsr()


def make_class_indicator(labels: IndexArray, class_weights: Float64Array) -> Matrix:
    """Return the CSR matrix of shape (n_classes, n_rows) with `class_weights[labels[i]]` at `(labels[i], i)`."""
    coordinates = (labels.astype(np.int32), np.arange(len(labels), dtype=np.int32))
    return csr_array((class_weights[labels], coordinates), shape=(len(class_weights), len(labels)))


def has_negative_values(X: Matrix) -> bool:
    values = X if isinstance(X, np.ndarray) else X.data
    return bool(values.min(initial=0) < 0)


def to_dense(X: Matrix) -> Float64Array:
    return X if isinstance(X, np.ndarray) else X.toarray()


def select_top_classes(scores: Float64Array, n_candidates: int | None) -> Array:
    """Return a mask of the `n_candidates` highest `scores` of each row, or of all if None. Ties go to lower indices."""
    if n_candidates is None or n_candidates >= scores.shape[1]:
        return np.ones(scores.shape, bool)
    candidate_mask = np.zeros(scores.shape, bool)
    mark_top_k(scores, n_candidates, candidate_mask)
    return candidate_mask
