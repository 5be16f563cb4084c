"""CND-LRC and CCND-LRC: ridge codes over each class's most similar rows, solved per class or jointly."""

import threading
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse, vstack

from fastml._core.docstrings import substitute_docstring
from fastml._core.targets import check_labels, factorize_labels
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray, Matrix
from fastml._kernels.sparse.rows import CsrView
from fastml._kernels.text.gram import Gram
from fastml._kernels.text.ridge import compute_ridge_codes
from fastml._search import normalize_rows
from fastml.text._atom_index import choose_chunk_size
from fastml.text._base import (
    MAX_NEIGHBORS,
    SHARED_DOCS,
    DictionaryClassifier,
    RepresentationClassifier,
    convert_gains_to_scores,
    copy_to_float64,
)
from fastml.text._corpus import Corpus, select_top_classes
from fastml.text._ridge import RidgeSolver

# Bounds the memory for the stacked dictionaries of one batch of queries.
_MAX_BATCH_ATOMS = 1 << 21
# For a single query, conjugate gradients are faster than a larger Cholesky factorization.
_MAX_CHOLESKY_SIZE = 500
# The kernel solves only the dual system, of order n_atoms. If there are more atoms than both of these limits allow,
# the primal system, of order n_features, is faster.
_MAX_DUAL_ATOMS_PER_FEATURE = 4
_MIN_ATOMS_FOR_PRIMAL = 256
_MERGE_LOCK = threading.Lock()

_DOCS = SHARED_DOCS | {
    "dictionaries": """n_neighbors : int, default=10
        The number of rows in each class's dictionary, at most 1,000.
    alpha : float, default=0.2
        The ridge penalty: the weight of the code's squared L2 norm.
    n_candidates : int, default=None
        The number of classes to consider for a query: those whose rows have the highest mean similarity to it.
        None considers all classes."""
}


class _ClassNeighborsClassifier(DictionaryClassifier):
    """Incremental fitting and the selection of candidate classes, for CND-LRC and CCND-LRC."""

    _transient_attributes = ("_corpus", "_pending_batches")

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Add training rows of known or new classes. The model equals that of one :meth:`fit` on all rows so far.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to add.
        y : array-like of shape (n_samples,)
            The class label of each row.
        classes : array-like, default=None
            Labels to include in `classes_` before they have rows. It is never required.

        Returns
        -------
        self
            The updated classifier.
        """
        self._check_parameters()
        with self._rollback_on_error():
            batch = self._prepare_batch(X, y) if hasattr(self, "classes_") else None
            if batch is None:
                self.fit(X, y)
            if classes is not None:
                if not np.iterable(classes) or isinstance(classes, str):
                    raise TypeError(f"classes must be a list of labels; got {classes!r}.")
                declared_labels = list(classes)
                if declared_labels:
                    declared_classes, _ = check_labels(self, declared_labels, len(declared_labels))
                    self._add_classes(declared_classes)
            # The rollback does not undo changes to a list, so this step is last.
            if batch is not None:
                self._pending_batches.append(batch)
        return self

    def _prepare_batch(self, X: ArrayLike, y: ArrayLike) -> tuple[Matrix, Array]:
        """Validate `X` and `y`, add any new classes to `classes_`, and return the normalized rows and their labels."""
        executor = self._make_executor()
        X = self._check_rows(X, executor, reset=False)
        classes, class_indices = check_labels(self, y, X.shape[0])
        rows = copy_to_float64(X, executor, sparse=issparse(self._fit_X))
        normalize_rows(rows, executor)
        self._add_classes(classes)
        return rows, classes.astype(self.classes_.dtype)[class_indices]

    def _rebuild_transient_state(self) -> None:
        super()._rebuild_transient_state()
        # Rows and labels from `partial_fit`. They are merged lazily, so that each call does not copy `_fit_X`.
        self._pending_batches: list[tuple[Matrix, Array]] = []

    def _merge_pending_batches(self) -> None:
        """Append `_pending_batches` to `_fit_X` and `_labels`."""
        with _MERGE_LOCK:
            if not getattr(self, "_pending_batches", None):
                return
            batch_rows, batch_labels = zip(*self._pending_batches, strict=True)
            blocks = [self._fit_X, *batch_rows]
            merged_rows = vstack(blocks, format="csr") if issparse(self._fit_X) else np.vstack(blocks)
            class_indices = np.searchsorted(self.classes_, np.concatenate(batch_labels).astype(self.classes_.dtype))
            with self._rollback_on_error():
                self._fit_X = merged_rows
                self._labels = np.concatenate([self._labels, class_indices])
                self._rebuild_transient_state()

    def _iter_score_batches(self, X: ArrayLike) -> Iterator[Float64Array]:
        self._merge_pending_batches()
        return super()._iter_score_batches(X)

    def __getstate__(self) -> dict[str, Any]:
        self._merge_pending_batches()
        return super().__getstate__()

    def _add_classes(self, classes: Array) -> None:
        """Merge the sorted `classes` into `classes_`, and update the class indices in `_labels`."""
        known_classes = self.classes_
        if isinstance(classes[0], str | bytes) != isinstance(known_classes[0], str | bytes):
            raise TypeError(
                f"Labels must be of the same kind as classes_, which contains {known_classes.item(0)!r}; "
                f"got {classes.item(0)!r}."
            )
        new_labels = set(classes.tolist()).difference(known_classes.tolist())
        if not new_labels:
            return
        dtype = np.result_type(known_classes, classes)
        # numpy promotes int64 and uint64 to float64, which would merge large labels.
        if dtype.kind == "f" and known_classes.dtype.kind in "iu" and classes.dtype.kind in "iu":
            dtype = np.dtype(np.int64 if min(known_classes[0], classes[0]) < 0 else np.uint64)
        merged_classes, _ = factorize_labels(np.fromiter([*known_classes.tolist(), *new_labels], object))
        self.classes_ = np.array(merged_classes.tolist(), dtype)
        self._labels = np.searchsorted(self.classes_, known_classes.astype(dtype))[self._labels]
        # This class's override would discard the pending batches.
        RepresentationClassifier._rebuild_transient_state(self)

    def _select_candidates(self, queries: Matrix) -> Array:
        """Return a mask, of shape (n_queries, n_classes), of the classes to consider for each query."""
        if self.n_candidates is None:
            return np.ones((queries.shape[0], len(self.classes_)), bool)
        return select_top_classes(self._corpus.compute_mean_similarities(queries), self.n_candidates)


@substitute_docstring(_DOCS)
class CNDLRCClassifier(_ClassNeighborsClassifier):
    """Reconstruct a query from each class's most similar rows by ridge regression.

    The predicted class is the one with the smallest residual.

    Parameters
    ----------
    {dictionaries}
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.text import CNDLRCClassifier
    >>> model = CNDLRCClassifier().fit([[1, 1, 0], [0, 1, 1]], ["a", "b"])
    >>> model.partial_fit([[1, 0, 1]], ["c"]).predict([[0, 1, 3], [2, 0, 3]]).tolist()
    ['b', 'c']
    """

    def _score_queries(self, queries: Matrix, executor: Executor) -> Float64Array:
        candidate_mask = self._select_candidates(queries)
        gains, _ = self._corpus.solve_per_class(
            CsrView(queries), candidate_mask, self.n_neighbors, self.alpha, executor
        )
        return convert_gains_to_scores(gains)


@substitute_docstring(_DOCS)
class CCNDLRCClassifier(_ClassNeighborsClassifier):
    """Reconstruct a query from the most similar rows of all classes by one ridge regression.

    The predicted class is the one whose part of the code leaves the smallest residual.

    Parameters
    ----------
    {dictionaries}
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from fastml.text import CCNDLRCClassifier
    >>> CCNDLRCClassifier().fit([[1, 1, 0], [0, 1, 1]], ["a", "b"]).predict([[0, 1, 3]]).tolist()
    ['b']
    """

    def _score_queries(self, queries: Matrix, executor: Executor) -> Float64Array:
        corpus = self._corpus
        candidate_mask = self._select_candidates(queries)
        n_queries, n_classes = candidate_mask.shape
        k = max(1, min(self.n_neighbors, int(np.diff(corpus.class_offsets).max())))
        max_atoms = k * int(candidate_mask[0].sum())
        max_dual_atoms = max(_MAX_DUAL_ATOMS_PER_FEATURE * corpus.rows.n_features, _MIN_ATOMS_FOR_PRIMAL)
        max_kernel_atoms = min(MAX_NEIGHBORS, max_dual_atoms)
        packed_gram = None
        if max_atoms <= max_kernel_atoms:
            packed_gram = corpus.class_sorted_index.precompute_gram(n_queries, max_atoms, executor)

        batch_size = max(1, _MAX_BATCH_ATOMS // (k * n_classes))
        gains = []
        for start in range(0, n_queries, batch_size):
            batch = queries if batch_size >= n_queries else queries[start : start + batch_size]
            batch_mask = candidate_mask[start : start + batch_size]
            atom_indices, similarities = _find_stacked_dictionaries(corpus, CsrView(batch), batch_mask, k, executor)
            gains.append(
                self._compute_gains(
                    batch, atom_indices, similarities, packed_gram, max_atoms, max_kernel_atoms, executor
                )
            )
        return convert_gains_to_scores(np.concatenate(gains))

    def _compute_gains(
        self,
        queries: Matrix,
        atom_indices: Array,
        similarities: Float64Array,
        packed_gram: Float64Array | None,
        max_atoms: int,
        max_kernel_atoms: int,
        executor: Executor,
    ) -> Float64Array:
        """Return each class's gain for `queries`, whose dictionaries in `atom_indices` have up to `max_atoms` atoms.

        The kernel solves the dictionaries of up to `max_kernel_atoms` atoms, and `RidgeSolver` the larger ones.
        """
        index = self._corpus.class_sorted_index
        n_queries = len(atom_indices)
        gains = np.zeros((n_queries, len(self.classes_)))

        def solve_chunk(start: int, stop: int) -> None:
            chunk_atoms = atom_indices[start:stop]
            chunk_gains = gains[start:stop]
            is_large = np.count_nonzero(chunk_atoms >= 0, axis=1) > max_kernel_atoms
            for i in np.flatnonzero(is_large):
                chunk_gains[i] = self._compute_large_dictionary_gains(queries[[start + i]], chunk_atoms[i], executor)
                chunk_atoms[i] = -1
            gram = Gram(index.atoms, packed_gram, min(max_atoms, max_kernel_atoms))
            codes = np.empty(chunk_atoms.shape)
            compute_ridge_codes(gram, chunk_atoms, similarities[start:stop], self.alpha, codes, chunk_gains)

        chunk_size = choose_chunk_size(n_queries, index.estimate_query_ns(max_atoms), executor)
        executor.parallel_for(solve_chunk, n_queries, chunk_size)
        return gains

    def _compute_large_dictionary_gains(self, query: Matrix, atom_indices: Array, executor: Executor) -> Float64Array:
        """Return each class's gain for one `query`, whose dictionary `atom_indices` is too large for the kernel."""
        corpus = self._corpus
        is_valid = atom_indices >= 0
        atoms_per_class = is_valid.reshape(len(self.classes_), -1).sum(axis=1)
        class_offsets = np.cumsum([0, *atoms_per_class])
        dictionary = corpus.X[corpus.class_sorted_index.atoms.row_indices[atom_indices[is_valid]]]
        solver = RidgeSolver(dictionary, class_offsets, self.alpha, _MAX_CHOLESKY_SIZE, Executor(1))
        return solver.compute_gains(query, executor)[0]


def _find_stacked_dictionaries(
    corpus: Corpus, queries: CsrView, candidate_mask: Array, k: int, executor: Executor
) -> tuple[Array, Float64Array]:
    """Return each query's `k` most similar atoms of each candidate class, and their similarities.

    Both arrays have shape (n_queries, n_classes * k). Indices refer to `corpus.class_sorted_index`, and -1 is padding.
    """
    n_queries, n_classes = candidate_mask.shape
    atom_indices = np.full((n_queries, n_classes, k), -1, np.int32)
    similarities = np.zeros((n_queries, n_classes, k))

    def search_class(class_index: int, query_indices: IndexArray, executor: Executor) -> None:
        index = corpus.class_indexes[class_index]
        class_offset = corpus.class_offsets[class_index]

        def search_chunk(start: int, stop: int) -> None:
            chunk_queries = query_indices[start:stop]
            class_atoms, class_similarities = index.find_similar_atoms(queries, chunk_queries, k)
            atom_indices[chunk_queries, class_index] = np.where(class_atoms < 0, -1, class_atoms + class_offset)
            similarities[chunk_queries, class_index] = class_similarities

        chunk_size = choose_chunk_size(len(query_indices), index.estimate_query_ns(k), executor)
        executor.parallel_for(search_chunk, len(query_indices), chunk_size)

    corpus.for_each_class(candidate_mask, k, search_class, executor)
    return atom_indices.reshape(n_queries, -1), similarities.reshape(n_queries, -1)
