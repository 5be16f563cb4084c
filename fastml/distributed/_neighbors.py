"""Neighbors estimators over row shards, each with its own index."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from operator import getitem
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn.utils.validation import check_is_fitted

from fastml import neighbors
from fastml._core.docstrings import extract_docstring_sections, substitute_docstring
from fastml._core.parameters import check_choice
from fastml._core.serialization import check_offsets, check_saved_array
from fastml._core.sparse import make_csr
from fastml._core.targets import check_targets, merge_classes, ravel_column_vector
from fastml._core.typing import Array, ArrayLike
from fastml._core.validation import check_features
from fastml._search.index import merge_knn_results
from fastml._search.radius_results import RadiusResult
from fastml.distributed import _neighbor_shards as shards
from fastml.distributed._blocks import Blocks, align_blocks, align_radius_blocks, make_meta, split_into_row_blocks
from fastml.distributed._collections import is_dask, unify_collections
from fastml.distributed._graph import (
    Delayed,
    check_alive,
    compute,
    make_task,
    persist,
    persist_value,
    tree_reduce,
)
from fastml.distributed._predictions import compute_accuracy
from fastml.neighbors._base import GRAPH_MODES, NeighborsBase
from fastml.neighbors._kneighbors import KNeighborsMixin
from fastml.neighbors._votes import decode_labels
from fastml.neighbors._weights import check_weights

# The most neighbors in the result of one shard for one block of queries.
_MAX_NEIGHBORS_PER_RESULT = 1 << 19

# The dtype of an output array, followed by the shape of one of its rows.
type _OutputSpec = tuple[Any, ...]


class _ShardedNeighborsBase(KNeighborsMixin):
    """Holds `_shards`, of which shard i indexes the rows from `_shard_offsets[i]` to `_shard_offsets[i + 1]`."""

    _transient_attributes: ClassVar[tuple[str, ...]] = ("_shards",)

    def kneighbors(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find each query's nearest training rows, sorted by (distance, row index).

        The results are numpy arrays for local queries, and otherwise lazy Dask arrays.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_queries, n_features), default=None
            The queries. None means the training rows, each excluded from its own result.
        n_neighbors : int, default=None
            The number of neighbors per query. None means the estimator's setting.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : float64 array of shape (n_queries, n_neighbors)
            The distance to each neighbor. Only returned if `return_distance` is true.
        indices : int64 array of shape (n_queries, n_neighbors)
            The index of each neighbor in the training rows.
        """
        queries, k, tasks = self._make_knn_tasks(X, n_neighbors, shards.search_knn, merge_knn_results)
        tasks = [make_task(partial(shards.check_knn_result, self._has_compiled_metric), task) for task in tasks]
        distances, indices = self._assemble_outputs(X, queries, tasks, [(np.float64, k), (np.int64, k)])
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> csr_array | csr_matrix:
        """Gather the result of :meth:`kneighbors` into a local sparse graph.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_queries, n_features), default=None
            The queries. None means the training rows, each excluded from its own result.
        n_neighbors : int, default=None
            The number of neighbors per query. None means the estimator's setting.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the value of an edge is 1 or the distance.

        Returns
        -------
        CSR matrix of shape (n_queries, n_samples_fit_)
            Row i has one edge for each neighbor of query i.
        """
        check_choice("mode", mode, GRAPH_MODES)
        distances, indices = compute(self.kneighbors(X, n_neighbors))
        values = distances.ravel() if mode == "distance" else np.ones(distances.size)
        indptr = np.arange(0, indices.size + 1, indices.shape[1])
        return make_csr(values, indices.ravel(), indptr, self.n_samples_fit_)

    def _fit_shards(self, X: ArrayLike, y: ArrayLike, local_class: type[NeighborsBase]) -> list[Array]:
        """Fit a `local_class` estimator to each block of `X`, and return the classes of each output of `y`."""
        self._resolve_parameters(self.n_neighbors)
        self.__dict__.pop("index_", None)
        if self.metric == "precomputed":
            raise ValueError(
                "metric='precomputed' is not supported over shards. Pass the rows, or use fastml.neighbors."
            )
        X, y = unify_collections(X=X, y=y)
        blocks = self._check_blocks(X, reset=True)
        template = local_class(**self.get_params(deep=False) | {"verbose": False})
        label_blocks = align_blocks(blocks, y, "y")
        self._shards = persist(
            blocks.map_blocks(partial(shards.fit_shard, template), blocks.offsets[:-1], label_blocks)
        )
        self._shard_offsets = blocks.offsets
        self.n_samples_fit_ = blocks.n_rows
        descriptions = compute([make_task(shards.describe_shard, shard) for shard in self._shards])
        has_compiled_metric, classes_per_shard = zip(*descriptions, strict=True)
        self._has_compiled_metric = all(has_compiled_metric)
        return [merge_classes(shard_classes) for shard_classes in zip(*classes_per_shard, strict=True)]

    def _check_blocks(self, X: ArrayLike, *, reset: bool) -> Blocks:
        """Return `X` as row blocks. The values of a Dask collection are validated later, by the workers."""
        if not is_dask(X):
            return split_into_row_blocks(self._check_rows(X, self._make_executor(), reset=reset))
        check_features(self, make_meta(X), reset=reset)
        blocks = split_into_row_blocks(X)
        if reset:  # Each shard's `fit` validates its block.
            return blocks
        check_block = partial(shards.check_query_block, self.effective_metric_)
        return blocks._replace(tasks=blocks.map_blocks(check_block))

    def _prepare_query_blocks(self, X: ArrayLike) -> Blocks:
        """Return the blocks of queries, which are the rows of the shards if `X` is None."""
        check_is_fitted(self, "_shards")
        check_alive(self._shards[0])
        if X is None:
            return Blocks([make_task(shards.get_shard_rows, shard) for shard in self._shards], self._shard_offsets)
        return self._check_blocks(X, reset=False)

    def _make_knn_tasks(
        self, X: ArrayLike, n_neighbors: int | None, search: Callable[..., Any], merge: Callable[..., Any]
    ) -> tuple[Blocks, int, list[Delayed]]:
        """Return the blocks of queries, the validated k, and for each block a task that computes its neighbors.

        The task applies `merge(k, *results)` to each shard's `search(k, n_jobs, shard, block, self_offset)`.
        """
        queries = self._prepare_query_blocks(X)
        k = self._check_n_neighbors(n_neighbors, X is None)
        queries = queries.split_blocks(max(1, _MAX_NEIGHBORS_PER_RESULT // k))
        search_shard = partial(search, k, self.n_jobs)
        tasks = []
        for block, start in zip(queries.tasks, queries.offsets[:-1], strict=True):
            self_offset = start if X is None else -1
            shard_results = [
                make_task(search_shard, shard, block, self_offset, name="search_knn") for shard in self._shards
            ]
            tasks.append(tree_reduce(partial(merge, k), shard_results))
        return queries, k, tasks

    def _assemble_outputs(
        self, X: ArrayLike, queries: Blocks, tasks: list[Delayed], output_specs: list[_OutputSpec]
    ) -> list[Any]:
        """Concatenate each output across blocks: into a numpy array if `X` is local, and otherwise a Dask array.

        Each of `tasks` computes, for one block of `queries`, a list of one array per entry of `output_specs`.
        """
        if X is not None and not is_dask(X):
            results = [result for _, result in self._iter_results(queries, tasks)]
            return [np.concatenate(output_blocks) for output_blocks in zip(*results, strict=True)]
        return [
            queries.to_dask_array([make_task(getitem, task, output) for task in tasks], *output_spec)
            for output, output_spec in enumerate(output_specs)
        ]

    def _iter_results(self, queries: Blocks, tasks: list[Delayed]) -> Iterator[tuple[slice, Any]]:
        """Start the task of every block of `queries`, and yield (query rows, result) in order."""
        executor = self._make_executor()
        with self._show_progress(executor, queries.n_rows, "query"):
            for task, (start, stop) in zip(persist(tasks), pairwise(queries.offsets), strict=True):
                yield slice(start, stop), task.compute()
                executor.update_progress(stop - start)

    def __dask_tokenize__(self) -> Any:
        if hasattr(self, "_shards"):
            raise TypeError("A model over shards cannot go into a task. Pass the Dask collection to its own methods.")
        return type(self), self.get_params()

    def __getstate__(self) -> dict[str, Any]:
        """Gather the models of the shards into the state, since the workers' copies do not outlive the cluster."""
        state = super().__getstate__()
        if hasattr(self, "_shards"):
            check_alive(self._shards[0])
            state["_models"] = [shard.compute().model for shard in self._shards]
        return state

    def _validate_state(self) -> None:
        """Validate `_shard_offsets` against `_models`, each of which validated its own state when it was loaded."""
        check_offsets("_shard_offsets", np.array(self._shard_offsets), len(self._models), self.n_samples_fit_)
        for model, n_rows in zip(self._models, np.diff(self._shard_offsets).tolist(), strict=True):
            shape = n_rows, self.n_features_in_
            check_saved_array("_fit_X of a shard", model._fit_X, shape, finite=False, sparse=True)

    def _rebuild_transient_state(self) -> None:
        models = self.__dict__.pop("_models")
        self._shards = [
            persist_value(shards.IndexShard(model, row_offset))
            for model, row_offset in zip(models, self._shard_offsets[:-1], strict=True)
        ]


@substitute_docstring(extract_docstring_sections(neighbors.NearestNeighbors))
class NearestNeighbors(_ShardedNeighborsBase, neighbors.NearestNeighbors):
    """:class:`fastml.neighbors.NearestNeighbors` over the row shards of a Dask array, with the same results.

    It has no `index_`, and `n_jobs` is the number of threads of each task.
    Graphs and the results of radius searches are gathered to the client.

    {sections}

    Examples
    --------
    >>> import dask.array as da
    >>> from fastml.distributed import NearestNeighbors
    >>> X = da.from_array([[0, 0], [3, 4], [9, 9]], chunks=(2, 2))
    >>> NearestNeighbors(n_neighbors=2).fit(X).kneighbors([[9, 4]])
    (array([[5., 6.]]), array([[2, 1]]))
    """

    def _fit_index(self, X: ArrayLike, n_neighbors: int | None) -> None:
        self._fit_shards(X, None, neighbors.NearestNeighbors)

    def _search_radius(self, X: ArrayLike, radius: Any, sort_results: bool, return_distance: bool) -> RadiusResult:
        results = [result for _, result in self._search_radius_batches(X, radius, sort_results, return_distance)]
        distances, indices, offsets = zip(*results, strict=True)
        result_sizes = np.concatenate([[0], *map(np.diff, offsets)])
        return RadiusResult(np.concatenate(distances), np.concatenate(indices), np.cumsum(result_sizes))

    def _search_radius_batches(
        self, X: ArrayLike, radius: Any, sort_results: bool, return_distance: bool
    ) -> Iterator[tuple[slice, RadiusResult]]:
        """Return an iterator of (query rows, result), with one batch per block of queries."""
        X, radius = unify_collections(X=X, radius=radius)
        queries = self._prepare_query_blocks(X)
        radius_blocks = align_radius_blocks(queries, radius, self._check_radii)
        search_shard = partial(shards.search_radius, return_distance or sort_results, self.n_jobs)
        tasks = []
        for block, radii, start in zip(queries.tasks, radius_blocks, queries.offsets[:-1], strict=True):
            self_offset = start if X is None else -1
            shard_results = [make_task(search_shard, shard, block, radii, self_offset) for shard in self._shards]
            tasks.append(tree_reduce(partial(shards.merge_radius_results, sort_results), shard_results))
        return self._iter_results(queries, tasks)


@substitute_docstring(extract_docstring_sections(neighbors.KNeighborsClassifier))
class KNeighborsClassifier(_ShardedNeighborsBase, neighbors.KNeighborsClassifier):
    """:class:`fastml.neighbors.KNeighborsClassifier` over the row shards of a Dask array, with the same results.

    It has no `index_`, and `n_jobs` is the number of threads of each task.

    {sections}

    Examples
    --------
    >>> import dask.array as da
    >>> from fastml.distributed import KNeighborsClassifier
    >>> X = da.from_array([[0], [1], [5], [6]], chunks=(1, 1))
    >>> model = KNeighborsClassifier(3).fit(X, ["low", "low", "high", "high"])
    >>> model.predict([[2], [4]]).tolist(), model.predict(X).compute().tolist()
    (['low', 'high'], ['low', 'low', 'high', 'high'])
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Index each shard on the worker that holds it, and store its labels there.

        Parameters
        ----------
        X : Dask array or data frame of shape (n_samples, n_features)
            The training rows. Each block of rows becomes one shard.
        y : Dask or local array-like of shape (n_samples,) or (n_samples, n_outputs)
            The class labels. Their chunks need not match those of `X`.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_weights(self.weights)
        if not is_dask(y):
            y = ravel_column_vector(check_targets(self, y, None, numeric=False, copy=False))
        elif y.ndim == 2 and ravel_column_vector(np.asarray(make_meta(y))).ndim == 1:
            y = y.squeeze(axis=1)
        with self._rollback_on_error():
            classes_per_output = self._fit_shards(X, y, neighbors.KNeighborsClassifier)
            self.outputs_2d_ = y.ndim == 2
            self.classes_ = classes_per_output if self.outputs_2d_ else classes_per_output[0]
            self._shares_ties = True
        return self

    def predict(self, X: ArrayLike) -> Any:
        """Predict the class with the most votes. Rows that tie at the k-th distance share the remaining votes.

        A tied vote goes to the class with the nearest neighbor, then to the largest, then to the first in `classes_`.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_queries, n_features), or None
            The queries. None means the training rows, each excluded from its own vote.

        Returns
        -------
        array of shape (n_queries,) or (n_queries, n_outputs)
            The predicted labels: a numpy array for local queries, and otherwise a lazy Dask array.
        """
        check_is_fitted(self, "_shards")
        classes_per_output = self._get_classes_per_output()
        meta = decode_labels(classes_per_output, np.zeros((len(classes_per_output), 1), np.int64))
        return self._classify_blocks(X, shards.predict_block, [(meta.dtype, *meta.shape[1:])])[0]

    def predict_proba(self, X: ArrayLike) -> Any:
        """Return each class's fraction of the vote.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_queries, n_features), or None
            The queries. None means the training rows, each excluded from its own vote.

        Returns
        -------
        array of shape (n_queries, n_classes), or a list of one for each output
            The class probabilities: numpy arrays for local queries, and otherwise lazy Dask arrays.
        """
        check_is_fitted(self, "_shards")
        output_specs = [(np.float64, len(classes)) for classes in self._get_classes_per_output()]
        probabilities = self._classify_blocks(X, shards.predict_proba_block, output_specs)
        return probabilities if self.outputs_2d_ else probabilities[0]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of :meth:`predict`, without gathering lazy predictions.

        Parameters
        ----------
        X : Dask array or data frame, or local data, of shape (n_queries, n_features)
            The queries.
        y : Dask or local array-like of shape (n_queries,) or (n_queries, n_outputs)
            The true labels.
        sample_weight : Dask or local array-like of shape (n_queries,), default=None
            The weight of each query. None means equal weights.

        Returns
        -------
        float
            The weighted fraction of queries that are predicted correctly.
        """
        return compute_accuracy(self.predict, X, y, sample_weight)

    def _classify_blocks(
        self, X: ArrayLike, classify_block: Callable[..., list[Array]], output_specs: list[_OutputSpec]
    ) -> list[Any]:
        """Apply `classify_block(settings, result)` to each block's neighbors, and concatenate."""
        check_weights(self.weights)
        classes_per_output = self._get_classes_per_output()
        search = partial(shards.search_votes, classes_per_output)
        merge = partial(shards.merge_vote_results, classes_per_output)
        queries, _, knn_tasks = self._make_knn_tasks(X, None, search, merge)
        settings = shards.VoteSettings(classes_per_output, self.weights, self._shares_ties, self._has_compiled_metric)
        tasks = [make_task(partial(classify_block, settings), task) for task in knn_tasks]
        return self._assemble_outputs(X, queries, tasks, output_specs)

    def _validate_state(self) -> None:
        super()._validate_state()
        classes_per_shard = [model._get_classes_per_output() for model in self._models]
        for classes, *shard_classes in zip(self._get_classes_per_output(), *classes_per_shard, strict=True):
            check_saved_array("classes_", classes, merge_classes(shard_classes).shape)
