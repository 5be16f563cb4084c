"""The constructor and the search that the k-neighbors classifiers and the regressor have in common."""

from collections.abc import Iterator
from typing import Any, ClassVar

from sklearn.base import MultiOutputMixin

from fastml._core.parameters import check_bool
from fastml._core.threads import Executor
from fastml._core.typing import IndexArray, Matrix
from fastml._search.index import check_distance_overflow
from fastml._search.ivf import IVFIndex
from fastml.neighbors._kneighbors import KNeighborsMixin
from fastml.neighbors._ties import (
    TIE_BYTES_PER_QUERY,
    Neighborhoods,
    TargetTable,
    search_neighborhoods,
    search_without_ties,
)

# A float64 distance and an int64 index.
_RESULT_BYTES_PER_NEIGHBOR = 16


class SupervisedKNeighborsBase(MultiOutputMixin, KNeighborsMixin):
    """A k-neighbors estimator with a `weights` parameter."""

    _transient_attributes: ClassVar[tuple[str, ...]] = ("_index", "_targets")
    _targets: TargetTable
    # Whether rows at equal distances share their votes. False in a model saved in format 1, which keeps its outputs.
    _shares_ties: bool

    def __init__(
        self,
        n_neighbors: Any = 5,
        *,
        weights: Any = "uniform",
        algorithm: Any = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        super().__init__(algorithm, leaf_size, metric, p, metric_params, n_jobs, verbose)
        self.weights = weights

    def _prepare_targets(self) -> None:
        """Set `_targets`, and the other transient attributes that derive from the stored `y`."""
        raise NotImplementedError

    def _iter_neighborhoods(
        self, queries: Matrix, k: int, self_rows: IndexArray | None, executor: Executor, bytes_per_neighbor: int
    ) -> Iterator[tuple[slice, Neighborhoods]]:
        """Yield the batches of `_search_neighborhoods` with a progress bar, and raise if a distance overflows.

        Call this in the `for` statement itself, so that an exception in the loop closes the progress bar at once.
        """
        with self._show_progress(executor, queries.shape[0], "query"):
            for rows, neighborhoods in self._search_neighborhoods(queries, k, self_rows, executor, bytes_per_neighbor):
                if self._index.has_compiled_metric:
                    check_distance_overflow(neighborhoods.distances[:, -1])
                yield rows, neighborhoods

    def _search_neighborhoods(
        self, queries: Matrix, k: int, self_rows: IndexArray | None, executor: Executor, bytes_per_neighbor: int = 0
    ) -> Iterator[tuple[slice, Neighborhoods]]:
        """Yield (query rows, neighborhoods) for each batch of `queries`.

        `self_rows` is None, or the increasing indices of the training rows that the queries are. `bytes_per_neighbor`
        is the caller's extra memory for a batch. An approximate search does not find every row at a distance, so it
        reports no omitted rows.
        """
        index = self._index
        params = self._get_search_parameters(k) if index.algorithm == IVFIndex.algorithm else None
        # The approximate search excludes only consecutive rows, so others are searched exactly.
        is_consecutive = self_rows is None or self_rows[-1] - self_rows[0] < len(self_rows)
        reports_ties = (self._shares_ties and params is None) or not is_consecutive
        bytes_per_query = k * (_RESULT_BYTES_PER_NEIGHBOR + bytes_per_neighbor)
        bytes_per_query += TIE_BYTES_PER_QUERY if reports_ties else index.get_scratch_bytes_per_query(params)
        for rows, batch in index.iter_query_batches(queries, bytes_per_query):
            if reports_ties:
                batch_self_rows = None if self_rows is None else self_rows[rows]
                yield rows, search_neighborhoods(index, batch, k, batch_self_rows, self._targets, executor)
            else:
                self_offset = -1 if self_rows is None else int(self_rows[rows.start])
                yield rows, search_without_ties(index, batch, k, self_offset, executor, params)

    def _rebuild_transient_state(self) -> None:
        super()._rebuild_transient_state()
        self._prepare_targets()

    def _validate_state(self) -> None:
        super()._validate_state()
        check_bool("_shares_ties", self._shares_ties)
