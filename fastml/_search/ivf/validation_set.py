"""Training rows that serve as queries, to measure the recall of an approximate search."""

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._search.brute_force import BruteForceIndex
from fastml._search.index import Index, SearchParameters
from fastml._search.index_factory import estimate_exact_query_ns
from fastml._search.tree import TreeIndex

# The most rows at distance 0, the query's own row included, that can be excluded from a result.
_MAX_DUPLICATES = 16
# Queries with more duplicates than this quantile are dropped, since the maximum lengthens the search of every query.
_DUPLICATE_QUANTILE = 0.95


class ValidationSet:
    """The rows `X[row_indices]` as queries, with their exact `k` nearest neighbors.

    Each query's own row and its duplicates are excluded from its result, as they would be absent for a new query.
    """

    def __init__(
        self, X: Array, row_indices: IndexArray, k: int, exact_index: BruteForceIndex | TreeIndex, executor: Executor
    ) -> None:
        self.k = k
        self.executor = executor
        self.exact_query_ns = estimate_exact_query_ns(exact_index, k, executor)

        n_searched = min(k + _MAX_DUPLICATES, len(X))
        distances, indices = exact_index.search_knn(X[row_indices], n_searched, executor)
        duplicate_counts = np.count_nonzero(distances == 0, axis=1)
        max_duplicates = min(np.quantile(duplicate_counts, _DUPLICATE_QUANTILE, method="higher"), n_searched - k)
        selected = np.flatnonzero(duplicate_counts <= max_duplicates)
        # False if most rows have too many duplicates to predict the recall of a query that has none.
        self.is_informative = 2 * len(selected) >= len(row_indices)
        if not self.is_informative:
            selected = np.arange(len(row_indices))

        self.queries = X[row_indices[selected]]
        # Each search requests this many neighbors in addition to k.
        self.n_excluded = int(min(duplicate_counts[selected].max(), n_searched - k))
        true_distances, self.true_neighbors = self._exclude_duplicates(distances[selected], indices[selected])
        self.kth_distances = true_distances.max(axis=1, keepdims=True)

    def find_true_positives(
        self, index: Index, *, params: SearchParameters, n_queries: int | None = None
    ) -> tuple[Array, IndexArray]:
        """Search `index` for the first `n_queries` queries, or for all, and return (is_true_positive, neighbors).

        A neighbor is a true positive if it is no farther than the exact k-th neighbor.
        """
        distances, neighbors = index.search_knn(
            self.queries[:n_queries], self.k + self.n_excluded, self.executor, params=params
        )
        distances, neighbors = self._exclude_duplicates(distances, neighbors)
        return distances <= self.kth_distances[:n_queries], neighbors

    def _exclude_duplicates(self, distances: Float64Array, indices: IndexArray) -> tuple[Float64Array, IndexArray]:
        """Return the first `k` neighbors of each query, after moving those at distance 0 to the end."""
        columns = np.argsort(distances == 0, axis=1, kind="stable")[:, : self.k]
        return np.take_along_axis(distances, columns, axis=1), np.take_along_axis(indices, columns, axis=1)
