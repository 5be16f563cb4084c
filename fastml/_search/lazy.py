"""An index that is built only after enough queries to amortize its construction."""

import os
from collections.abc import Callable
from threading import Lock

from fastml._core.threads import Executor
from fastml._core.typing import Float64Array, IndexArray, Matrix
from fastml._kernels.core.points import Points
from fastml._search.brute_force import BruteForceIndex
from fastml._search.cost_model import estimate_build_ns, estimate_unfiltered_ns
from fastml._search.index import Index, ReducerFactory, SearchParameters


class LazyIndex(Index):
    """Scans without a filter until the total cost exceeds that of calling `build`. The results are the same."""

    def __init__(self, points: Points, algorithm: str, build: Callable[[Executor], Index], executor: Executor) -> None:
        self.algorithm = algorithm
        self.n_rows = len(points.array)
        self.metric = points.metric
        self.index: Index = BruteForceIndex(points, executor, use_filter=False)
        self.remaining_budget_ns = estimate_build_ns(points.metric)
        # None once the index is built.
        self.build: Callable[[Executor], Index] | None = build
        # One lock per process ID, since a fork can copy a lock that another thread holds.
        self.locks: dict[int, Lock] = {}

    def reduce_queries(self, queries: Matrix, reducer_factory: ReducerFactory, executor: Executor) -> None:
        self._resolve_index(queries, executor).reduce_queries(queries, reducer_factory, executor)

    def search_knn_into(
        self,
        queries: Matrix,
        self_offset: int,
        distances: Float64Array,
        indices: IndexArray,
        executor: Executor,
        params: SearchParameters | None,
    ) -> None:
        index = self._resolve_index(queries, executor)
        index.search_knn_into(queries, self_offset, distances, indices, executor, params)

    def select_radius_index(self, queries: Matrix, radii: Float64Array, executor: Executor) -> Index:
        return self._resolve_index(queries, executor).select_radius_index(queries, radii, executor)

    def _resolve_index(self, queries: Matrix, executor: Executor) -> Index:
        """Charge `queries` to the budget, build the index if the budget is exhausted, and return the index to use."""
        if self.build is None:
            return self.index
        with self.locks.setdefault(os.getpid(), Lock()):
            self.remaining_budget_ns -= estimate_unfiltered_ns(self.metric, queries.shape[0])
            if self.build is not None and self.remaining_budget_ns < 0:
                try:
                    self.index = self.build(executor.without_progress())
                    self.build = None
                except MemoryError:  # The unfiltered scan needs no extra memory, so keep using it.
                    self.remaining_budget_ns = estimate_build_ns(self.metric)
        return self.index
