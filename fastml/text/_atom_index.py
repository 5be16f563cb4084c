"""Selection of a query's dictionary: the normalized rows (atoms) most similar to it, and their Gram matrix."""

from functools import partial

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.sparse.inverted_index import InvertedIndex
from fastml._kernels.sparse.rows import CsrView
from fastml._kernels.text.gram import Gram, fill_packed_gram
from fastml._kernels.text.ridge import compute_ridge_codes
from fastml._kernels.text.top_k import find_top_k_by_dot_product
from fastml._search import BruteForceIndex
from fastml._search.cost_model import GRAM_LOOKUP_NS, GRAM_SETUP_NS, estimate_dictionary_query_ns, estimate_gram_ns
from fastml.text._long_calls import run_serial_pass

# A precomputed Gram matrix takes at most 512 MB, and is freed at the end of the call that it speeds up.
_MAX_GRAM_ENTRIES = 1 << 26
# The rounding error of a zero cosine that is computed as 1 - distance.
_ZERO_SIMILARITY_TOLERANCE = 1e-14
# Chunks of this duration balance the load. Loops shorter than the minimum do not justify waking a thread.
_TARGET_CHUNK_NS = 5_000_000
_MIN_PARALLEL_NS = 125_000
_MIN_CHUNK_SIZE_LIMIT = 32
# A longer chunk would delay Ctrl-C.
_MAX_CHUNK_NS = 100_000_000
# The ridge kernel solves one query per SIMD lane, so the chunks of a long loop are whole vectors of queries.
_CHUNK_SIZE_MULTIPLE = 8
_MAX_ITEMS_WITHOUT_MULTIPLE = 64


class AtomIndex:
    """The normalized, nonzero rows `atoms`, from which dictionaries are selected.

    An atom index is a position in `atoms`. `values_per_row` is the mean number of stored values, for cost estimates.
    """

    def __init__(self, atoms: CsrView, values_per_row: float) -> None:
        self.atoms = atoms
        self.values_per_row = values_per_row
        self._search_index: InvertedIndex | BruteForceIndex | None = None

    def get_search_index(self) -> InvertedIndex | BruteForceIndex:
        """Return the search index, building it on first use. Call this before threads search, or each may build one."""
        if self._search_index is None:
            atoms = self.atoms
            if atoms.is_dense:
                points = Points(atoms.matrix, Metric("cosine", atoms.n_features), rows=atoms.row_indices)
                self._search_index = BruteForceIndex(points, Executor(1))
            else:
                n_values = int(atoms.n_rows * self.values_per_row)
                self._search_index = run_serial_pass(n_values, InvertedIndex, atoms)
        return self._search_index

    def find_similar_atoms(self, queries: CsrView, query_indices: IndexArray, k: int) -> tuple[Array, Float64Array]:
        """Return the indices and the cosines of the `k` atoms most similar to each of `queries[query_indices]`.

        The queries are normalized. Only positive cosines qualify, and results are padded with index -1 and cosine 0.
        """
        search_index = self.get_search_index()
        if isinstance(search_index, InvertedIndex):
            atom_indices = np.empty((len(query_indices), k), np.int32)
            similarities = np.empty((len(query_indices), k))
            find_top_k_by_dot_product(search_index, queries.select(query_indices), atom_indices, similarities)
            return atom_indices, similarities
        distances, neighbors = search_index.search_knn(queries.matrix[query_indices], k, Executor(1))
        is_similar = distances < 1 - _ZERO_SIMILARITY_TOLERANCE
        return np.where(is_similar, neighbors, -1).astype(np.int32), np.where(is_similar, 1 - distances, 0)

    def solve_ridge(
        self, queries: CsrView, query_indices: IndexArray, k: int, alpha: float, packed_gram: Float64Array | None
    ) -> tuple[Array, Float64Array, Float64Array, Float64Array]:
        """Compute the ridge code of each of `queries[query_indices]` over its `k` most similar atoms.

        `packed_gram` is the result of `precompute_gram`. Return the atom indices, similarities, codes and gains.
        """
        k = min(k, self.atoms.n_rows)
        atom_indices, similarities = self.find_similar_atoms(queries, query_indices, k)
        codes = np.zeros(atom_indices.shape)
        gains = np.zeros((len(query_indices), 1))
        compute_ridge_codes(Gram(self.atoms, packed_gram, k), atom_indices, similarities, alpha, codes, gains)
        return atom_indices, similarities, codes, gains[:, 0]

    def precompute_gram(self, n_dictionaries: int, dictionary_size: int, executor: Executor) -> Float64Array | None:
        """Return the packed Gram matrix of all atoms, for `Gram`.

        Return None if it is too large, or slower than computing `n_dictionaries` matrices of order `dictionary_size`.
        """
        n_atoms = self.atoms.n_rows
        if n_atoms * n_atoms // 2 > _MAX_GRAM_ENTRIES:
            return None
        is_dense = self.atoms.is_dense
        dictionary_size = min(dictionary_size, n_atoms)
        dictionary_ns = estimate_gram_ns(dictionary_size, self.values_per_row, is_dense=is_dense)
        saved_ns = n_dictionaries * (dictionary_ns - GRAM_LOOKUP_NS * dictionary_size**2)
        full_gram_ns = estimate_gram_ns(n_atoms, self.values_per_row, is_dense=is_dense)
        if saved_ns < full_gram_ns + GRAM_SETUP_NS:
            return None
        # The extra element keeps the array nonempty for a single atom.
        packed_gram = np.empty(n_atoms * (n_atoms - 1) // 2 + 1)
        inverted_index = None if is_dense else self.get_search_index()
        assert not isinstance(inverted_index, BruteForceIndex)
        chunk_size = choose_chunk_size(n_atoms, full_gram_ns / n_atoms, executor)
        executor.parallel_for(partial(fill_packed_gram, self.atoms, inverted_index, packed_gram), n_atoms, chunk_size)
        return packed_gram

    def estimate_query_ns(self, dictionary_size: int) -> float:
        """Estimate the time to select `dictionary_size` atoms for one query and compute its code."""
        return estimate_dictionary_query_ns(self.atoms.n_rows, self.values_per_row, dictionary_size)


def choose_chunk_size(n_items: int, item_ns: float, executor: Executor) -> int:
    """Return the chunk size for a parallel loop over `n_items` items that take `item_ns` nanoseconds each."""
    if n_items * item_ns < _MIN_PARALLEL_NS:
        return max(1, n_items)
    max_chunk_size = max(_MIN_CHUNK_SIZE_LIMIT, int(_TARGET_CHUNK_NS / item_ns))
    max_chunk_size = min(max_chunk_size, int(_MAX_CHUNK_NS / item_ns))
    multiple = _CHUNK_SIZE_MULTIPLE if n_items > _MAX_ITEMS_WITHOUT_MULTIPLE else 1
    return executor.get_chunk_size(n_items, max_chunk_size, multiple)
