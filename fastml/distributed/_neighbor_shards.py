"""The worker tasks of the neighbors estimators: indexing a shard, searching it, and merging the results."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from sklearn import clone

from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray, Matrix
from fastml._core.validation import check_matrix, check_metric_domain
from fastml._search.index import check_distance_overflow, merge_knn_results
from fastml._search.radius_results import RadiusResult
from fastml.distributed._graph import get_total_size
from fastml.neighbors import ClusterIndex
from fastml.neighbors._ties import Neighborhoods, concatenate_neighborhoods, count_columns
from fastml.neighbors._votes import count_votes, decode_labels

# Arrays of shape (n_queries, k): the distances and the global row indices.
type KnnResult = list[Array]

# An index takes from a quarter to twice the memory of float32 rows.
_INDEX_BYTES_PER_VALUE = 4


class VoteResult(NamedTuple):
    """The neighbors of one block of queries in some shards, with classes by their global indices."""

    # A `KnnResult`, followed by each output's class indices.
    neighbors: list[Array]
    # As `Neighborhoods.omitted_sums`.
    omitted_counts: csr_array | None
    # The number of rows of each class in these shards, with the outputs concatenated.
    class_sizes: IndexArray


class VoteSettings(NamedTuple):
    """The attributes of a classifier that turn a `VoteResult` into predictions."""

    classes_per_output: list[Array]
    weighting: Any
    shares_ties: bool
    has_compiled_metric: bool


class IndexShard:
    """A local estimator, fitted to the rows from `row_offset`. Dask spills and transfers it by its saved state."""

    def __init__(self, model: Any, row_offset: int) -> None:
        self.model = model
        self.row_offset = row_offset

    def get_local_offset(self, self_offset: int) -> int:
        """Convert a global `self_offset` to this shard's, which is -1 unless the queries are rows of this shard."""
        local_offset = self_offset - self.row_offset
        return local_offset if 0 <= local_offset < self.model.n_samples_fit_ else -1

    def limit_k(self, k: int, self_offset: int) -> int:
        """Return `k`, or the number of this shard's rows that a query can find if that is smaller."""
        return min(k, self.model.n_samples_fit_ - (self.get_local_offset(self_offset) >= 0))

    def __sizeof__(self) -> int:
        rows = self.model._fit_X
        return get_total_size(rows, getattr(self.model, "_labels", None)) + _INDEX_BYTES_PER_VALUE * rows.size


def fit_shard(template: Any, X: ArrayLike, row_offset: int, y: Array | None) -> IndexShard:
    """Fit a clone of the estimator `template` to one block of rows."""
    model = clone(template)
    X = check_matrix(X, allow_large_integers=True)
    if isinstance(model.algorithm, ClusterIndex) and isinstance(model.algorithm.n_clusters, int | np.integer):
        model.algorithm.n_clusters = min(model.algorithm.n_clusters, X.shape[0])
    return IndexShard(model.fit(X, y), row_offset)


def describe_shard(shard: IndexShard) -> tuple[bool, list[Array]]:
    """Return whether the shard's metric is compiled, and its classes for each output, if it has labels."""
    model = shard.model
    classes_per_output = model._get_classes_per_output() if hasattr(model, "classes_") else []
    return model._index.has_compiled_metric, classes_per_output


def get_shard_rows(shard: IndexShard) -> Matrix:
    return shard.model._fit_X


def check_query_block(metric: Any, block: ArrayLike) -> Matrix:
    """Return one block of queries as a matrix that is valid for the effective `metric`."""
    queries = check_matrix(block, allow_large_integers=True)
    check_metric_domain(queries, metric, Executor(1))
    return queries


def search_knn(k: int, n_jobs: int | None, shard: IndexShard, queries: Matrix, self_offset: int) -> KnnResult:
    """Return up to `k` nearest rows of `shard` for each query.

    `self_offset` is the global index of the first query if the queries are training rows, and otherwise -1.
    """
    model = shard.model
    k = shard.limit_k(k, self_offset)
    if not k:
        return list(_make_empty_neighborhoods(queries)[:2])
    local_offset = shard.get_local_offset(self_offset)
    distances, indices = model._index.search_knn(
        queries, k, Executor(n_jobs), self_offset=local_offset, params=model._get_search_parameters(k)
    )
    return [distances, indices + shard.row_offset]


def search_votes(
    classes_per_output: list[Array], k: int, n_jobs: int | None, shard: IndexShard, queries: Matrix, self_offset: int
) -> VoteResult:
    """Return the result of `search_knn` with its classes, and those of the rows that tie with its last neighbor."""
    model = shard.model
    k = shard.limit_k(k, self_offset)
    local_offset = shard.get_local_offset(self_offset)
    self_rows = local_offset + np.arange(queries.shape[0]) if local_offset >= 0 else None
    if k:
        batches = model._search_neighborhoods(queries, k, self_rows, Executor(n_jobs))
        distances, indices, omitted_counts = concatenate_neighborhoods([batch for _, batch in batches])
    else:
        distances, indices, omitted_counts = _make_empty_neighborhoods(queries)

    neighbors = [distances, indices + shard.row_offset]
    first_columns = _get_first_columns(classes_per_output)
    columns_per_output = []
    for output, classes in enumerate(classes_per_output):
        global_codes = np.searchsorted(classes, model._get_classes_per_output()[output]).astype(np.int32)
        neighbors.append(global_codes[model._labels[output][indices]])
        columns_per_output.append(first_columns[output] + global_codes)
    global_columns = np.concatenate(columns_per_output)
    class_sizes = np.zeros(first_columns[-1], np.int64)
    class_sizes[global_columns] = np.concatenate(model._class_sizes)
    if omitted_counts is not None:
        omitted_counts = omitted_counts @ count_columns(
            global_columns, np.arange(len(global_columns) + 1), len(class_sizes)
        )
    return VoteResult(neighbors, omitted_counts, class_sizes)


def _make_empty_neighborhoods(queries: Matrix) -> Neighborhoods:
    return Neighborhoods(np.empty((queries.shape[0], 0)), np.empty((queries.shape[0], 0), np.int64), None)


def _get_first_columns(classes_per_output: list[Array]) -> IndexArray:
    """Return the column of each output's first class among the concatenated classes, followed by their number."""
    return np.cumsum([0, *map(len, classes_per_output)])


def merge_vote_results(classes_per_output: list[Array], k: int, *results: VoteResult) -> VoteResult:
    """Return the `k` nearest neighbors in `results`, and the classes of all other rows at the k-th distance."""
    merged = merge_knn_results(k, *(result.neighbors for result in results))
    class_sizes = np.sum([result.class_sizes for result in results], axis=0)
    if merged[0].shape[1] < k:  # No row has been omitted yet.
        return VoteResult(merged, None, class_sizes)
    kth_distances = merged[0][:, -1:]
    kth_indices = merged[1][:, -1:]
    first_columns = _get_first_columns(classes_per_output)[:-1]
    parts = []
    for (distances, indices, *labels), omitted_counts, _ in results:
        is_tied = distances == kth_distances
        if omitted_counts is not None:
            parts.append(csr_array(omitted_counts.multiply(is_tied[:, -1:])))
        is_omitted = is_tied & (indices > kth_indices)
        if is_omitted.any():
            columns = np.column_stack([output_labels[is_omitted] for output_labels in labels]) + first_columns
            offsets = np.append(0, np.cumsum(is_omitted.sum(axis=1))) * len(labels)
            parts.append(count_columns(columns.ravel(), offsets, len(class_sizes)))
    if not parts:
        return VoteResult(merged, None, class_sizes)
    total_counts = sum(parts[1:], parts[0])
    total_counts.eliminate_zeros()
    return VoteResult(merged, total_counts, class_sizes)


def check_knn_result(has_compiled_metric: bool, result: KnnResult) -> KnnResult:
    """Return the merged `result`, or raise if the distance of one of its neighbors overflows."""
    if has_compiled_metric:
        check_distance_overflow(result[0][:, -1])
    return result


def search_radius(
    return_distance: bool, n_jobs: int | None, shard: IndexShard, queries: Matrix, radii: Float64Array, self_offset: int
) -> RadiusResult:
    """Return the rows of `shard` within each query's radius, by global index. `self_offset` is as in `search_knn`."""
    distances, indices, offsets = shard.model._index.search_radius(
        queries,
        radii,
        Executor(n_jobs),
        self_offset=shard.get_local_offset(self_offset),
        sort_results=False,
        return_distance=return_distance,
    )
    return RadiusResult(distances, indices + shard.row_offset, offsets)


def merge_radius_results(sort_results: bool, *results: RadiusResult) -> RadiusResult:
    """Merge the results of consecutive shards for the same queries. `sort_results` requires their distances."""
    distances = np.concatenate([result.distances for result in results])
    indices = np.concatenate([result.indices for result in results])
    offsets = np.sum([result.offsets for result in results], axis=0)
    query_range = np.arange(len(offsets) - 1)
    query_indices = np.concatenate([np.repeat(query_range, np.diff(result.offsets)) for result in results])
    # The sort is stable, so ties remain in the order of their row indices.
    order = np.lexsort((distances, query_indices) if sort_results else (query_indices,))
    return RadiusResult(distances[order] if len(distances) else distances, indices[order], offsets)


def predict_block(settings: VoteSettings, result: VoteResult) -> list[Array]:
    """Return the predicted labels of one block of queries, as a list of one array."""
    return [decode_labels(settings.classes_per_output, _count_block_votes(settings, result, None))]


def predict_proba_block(settings: VoteSettings, result: VoteResult) -> list[Array]:
    """Return the class probabilities of one block of queries, for each output."""
    n_queries = len(result.neighbors[0])
    probabilities = [np.zeros((n_queries, len(classes))) for classes in settings.classes_per_output]
    _count_block_votes(settings, result, probabilities)
    return probabilities


def _count_block_votes(settings: VoteSettings, result: VoteResult, probabilities: list[Float64Array] | None) -> Array:
    """Call `count_votes` with the class indices in `result`, by treating each neighbor as a distinct training row."""
    distances, _, *neighbor_labels = check_knn_result(settings.has_compiled_metric, result.neighbors)
    labels = np.array(neighbor_labels, np.int64).reshape(len(neighbor_labels), -1)
    neighbors = np.arange(distances.size).reshape(distances.shape)
    return count_votes(
        labels,
        np.split(result.class_sizes, _get_first_columns(settings.classes_per_output)[1:-1]),
        Neighborhoods(distances, neighbors, result.omitted_counts if settings.shares_ties else None),
        settings.weighting,
        shares_ties=settings.shares_ties,
        probabilities=probabilities,
    )[:, :, 0]
