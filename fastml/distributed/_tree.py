"""Parallel SPRINT: level-wise tree growth with the attribute lists sharded by feature."""

from functools import partial
from itertools import chain, compress, pairwise
from operator import getitem
from typing import Any, Self

import dask
import numpy as np
from dask.utils import parse_bytes
from scipy.sparse import csr_array, csr_matrix
from sklearn import clone
from sklearn.utils.validation import check_is_fitted

from fastml import tree
from fastml._core.arithmetic import ceil_div
from fastml._core.docstrings import extract_docstring_sections, substitute_docstring
from fastml._core.parameters import check_choice
from fastml._core.targets import check_targets
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray
from fastml._kernels.tree.params import TreeConfig
from fastml._kernels.tree.tree_buffer import TreeBuffer
from fastml.distributed import _tree_shards as shards
from fastml.distributed._blocks import (
    Blocks,
    align_blocks,
    align_weight_blocks,
    make_meta,
    split_into_row_blocks,
)
from fastml.distributed._collections import is_dask, unify_collections
from fastml.distributed._graph import Delayed, compute, count_threads, make_task, persist, tree_reduce
from fastml.distributed._predictions import compute_accuracy, predict_blockwise, to_local_estimator
from fastml.tree._data.schema import Schema
from fastml.tree._data.sources import make_source
from fastml.tree._data.targets import find_label_column
from fastml.tree._growth.attribute_lists import CategoricalSplits, Frontier, SelectedSplits
from fastml.tree._growth.level_wise import LevelWiseGrower
from fastml.tree._growth.training_data import GrowerOutput, GrowthParameters
from fastml.tree._parameters import check_parameters
from fastml.tree._tree import get_decision_paths

# The memory for the nodes of one pass, on the client and in each task.
_WORKING_BYTES = 1 << 26
_BYTES_PER_ENTRY = 8


@substitute_docstring(extract_docstring_sections(tree.DecisionTreeClassifier))
class DecisionTreeClassifier(tree.DecisionTreeClassifier):
    """:class:`fastml.tree.DecisionTreeClassifier` for Dask arrays and data frames. It grows the same tree.

    `n_jobs` is the number of threads per task. With Dask input, `fit` rejects `pruning="cv"`, `memory_limit`,
    `temp_dir`, and any `algorithm` other than "auto" or "flags". The fitted model is local: it needs no cluster, and
    is pickled as the local class. Predictions for Dask input are lazy.

    {sections}

    Examples
    --------
    >>> import dask.array as da
    >>> from fastml.distributed import DecisionTreeClassifier
    >>> X = da.from_array([[0, 7], [1, 7], [5, 7], [6, 7]], chunks=(3, 2))
    >>> DecisionTreeClassifier().fit(X, ["low", "low", "high", "high"]).predict([[2, 0]]).tolist()
    ['low']
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, check_input: bool = True) -> Self:
        """Grow the tree, and prune it.

        Parameters
        ----------
        X : Dask array or data frame of shape (n_samples, n_features)
            The training rows. Local input is fitted locally.
        y : Dask or local array-like of shape (n_samples,), or str
            The class labels, or the name of the column of `X` that holds them.
        sample_weight : Dask or local array-like of shape (n_samples,), default=None
            Non-negative row weights. Rows of weight 0 are excluded.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        self
            The fitted estimator.
        """
        if not is_dask(X):
            return super().fit(X, y, sample_weight)
        self._check_distributed_parameters()
        with self._rollback_on_error():
            X, y, sample_weight = unify_collections(X=X, y=y, sample_weight=sample_weight)
            meta = make_meta(X)
            blocks = split_into_row_blocks(X)
            targets, column_shards, shard_offsets = self._persist_shards(blocks, meta, y, sample_weight)
            [summary] = compute([make_task(shards.summarize_targets, targets)])
            self.classes_, weight_scale, has_weights, root, class_counts = summary
            summaries = compute([make_task(shards.summarize_shard, shard) for shard in column_shards])
            schemas, has_ranks = zip(*summaries, strict=True)
            self._set_schema(Schema(*(list(chain(*fields)) for fields in zip(*schemas, strict=True))))

            parameters = self._make_growth_parameters(blocks.n_rows, class_counts.sum())
            executor = self._make_executor()
            root = root.copy()
            root["seed"] = self._draw_seed()
            build_lists = partial(shards.AttributeListShard, parameters, self.n_jobs)
            list_shards = [make_task(build_lists, shard, targets) for shard in column_shards]
            # The client reads no row weights. The placeholder only declares that class counts can be fractional.
            config = TreeConfig(parameters, blocks.n_rows, np.ones(1) if has_weights else None)
            tree_buffer = TreeBuffer(config, root, class_counts)
            with self._show_progress(executor, int(root["n_rows"][0]), "row"):
                # No reference to the grower is kept, so that the workers release the lists when it returns.
                _ShardedLevelWiseGrower(list_shards, shard_offsets, self._schema, parameters, executor).split_levels(
                    tree_buffer
                )

            output = GrowerOutput.from_buffer(tree_buffer)
            output.resolve_split_values(partial(_gather_values, column_shards, shard_offsets))
            pruned = self._build_pruned_tree(output, weight_scale)
            threshold_tasks = [
                make_task(shards.convert_rank_thresholds, shard, pruned.feature - offset, pruned.threshold)
                for shard, offset in compress(zip(column_shards, shard_offsets, strict=False), has_ranks)
            ]
            exact_thresholds = {node: pair for pairs in compute(threshold_tasks) for node, pair in pairs.items()}
            self._set_fitted_attributes(pruned, exact_thresholds)
        return self

    def predict(self, X: ArrayLike, check_input: bool = True) -> Any:
        """Return the class with the largest weight in each row's leaf. A tie goes to the first class.

        Parameters
        ----------
        X : Dask or local array or data frame of shape (n_samples, n_features)
            The rows to classify.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        Dask array or ndarray of shape (n_samples,)
            The predicted labels, which are lazy for Dask input.
        """
        return self._call_blockwise("predict", X)

    def predict_proba(self, X: ArrayLike, check_input: bool = True) -> Any:
        """Return each class's fraction of the training weight in each row's leaf.

        Parameters
        ----------
        X : Dask or local array or data frame of shape (n_samples, n_features)
            The rows to classify.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        Dask array or ndarray of shape (n_samples, n_classes)
            The class probabilities, which are lazy for Dask input.
        """
        return self._call_blockwise("predict_proba", X)

    def apply(self, X: ArrayLike, check_input: bool = True) -> Any:
        """Return the index of each row's leaf.

        Parameters
        ----------
        X : Dask or local array or data frame of shape (n_samples, n_features)
            The input rows.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        Dask array or ndarray of shape (n_samples,)
            Node indices into the arrays of `tree_`, which are lazy for Dask input.
        """
        return self._call_blockwise("apply", X)

    def decision_path(self, X: ArrayLike, check_input: bool = True) -> csr_array | csr_matrix:
        """Return the nodes that each row visits. The result is computed immediately and held on the client.

        Parameters
        ----------
        X : Dask or local array or data frame of shape (n_samples, n_features)
            The input rows.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        CSR matrix of shape (n_samples, n_nodes)
            An indicator matrix with a 1 for each node on a row's path.
        """
        [leaves] = compute([self.apply(X)])
        return get_decision_paths(self.tree_, leaves)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of :meth:`predict`.

        Parameters
        ----------
        X : Dask or local array or data frame of shape (n_samples, n_features)
            The rows to classify.
        y : Dask or local array-like of shape (n_samples,), or str
            The true labels, or the name of the column of `X` that holds them.
        sample_weight : Dask or local array-like of shape (n_samples,), default=None
            The weight of each row in the accuracy.

        Returns
        -------
        float
            The weighted fraction of the rows that are classified correctly.
        """
        if not is_dask(X):
            return super().score(X, y, sample_weight)
        if isinstance(y, str):
            find_label_column(make_source(make_meta(X), allow_text=False), y)  # Raises if the column is missing.
        return compute_accuracy(self.predict, X, X[y] if isinstance(y, str) else y, sample_weight)

    def _check_distributed_parameters(self) -> None:
        """Validate the parameters, and reject those that apply only to local input."""
        check_parameters(self)
        check_choice("For Dask input, pruning", self.pruning, (None, "mdl"))
        check_choice("For Dask input, algorithm", self.algorithm, ("auto", "flags"))
        if self.memory_limit is not None or self.temp_dir is not None:
            raise ValueError(
                "For Dask input, memory_limit and temp_dir must be None, because the workers' settings apply; "
                f"got memory_limit={self.memory_limit!r}, temp_dir={self.temp_dir!r}."
            )

    def _call_blockwise(self, method_name: str, X: ArrayLike) -> Any:
        """Call the local method `method_name` on `X`, lazily and per block if `X` is a Dask collection."""
        local_method = getattr(tree.DecisionTreeClassifier, method_name)
        if not is_dask(X):
            return local_method(self, X)
        check_is_fitted(self, "tree_")
        # Reports mismatched columns now, instead of when the result is computed.
        self._predictor.match_columns(make_source(make_meta(X), allow_text=False))
        # Each has the dtype and the trailing dimensions of the method's result.
        metas = {"predict": self.classes_, "predict_proba": self.tree_.class_counts, "apply": self.tree_.feature}
        local_model = to_local_estimator(self, tree.DecisionTreeClassifier)
        return predict_blockwise(local_model, local_method, X, metas[method_name])

    def _persist_shards(
        self, blocks: Blocks, meta: ArrayLike, y: ArrayLike, sample_weight: ArrayLike
    ) -> tuple[Delayed, list[Delayed], list[int]]:
        """Repartition the row `blocks` by feature. Return the targets, the column shards and their feature offsets."""
        source = make_source(meta, allow_text=False)
        columns, as_category = self._select_features(source, y)
        check_block = partial(shards.check_block, self.categorical_features is not None)
        blocks = blocks._replace(tasks=blocks.map_blocks(check_block))
        if isinstance(y, str):
            label_blocks = blocks.map_blocks(partial(shards.select_columns, [find_label_column(source, y)]))
        else:
            labels = y if is_dask(y) else check_targets(self, y, None, numeric=False, copy=False)
            label_blocks = align_blocks(blocks, labels, "y")
        read_targets = partial(shards.read_targets, clone(self), isinstance(y, str))
        weights = make_task(shards.concatenate_weights, *align_weight_blocks(blocks, sample_weight))
        targets = make_task(read_targets, weights, *label_blocks)

        shard_offsets = _compute_shard_offsets(blocks.n_rows, len(columns))
        column_shards = []
        for start, stop in pairwise(shard_offsets):
            column_blocks = blocks.map_blocks(partial(shards.select_columns, columns[start:stop]))
            read_shard = partial(shards.ColumnShard, start, as_category[start:stop])
            column_shards.append(make_task(read_shard, weights, *column_blocks))
        targets, *column_shards = persist([targets, *column_shards])
        return targets, column_shards, shard_offsets

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not hasattr(self, "tree_"):
            return super().__reduce_ex__(protocol)
        return tree.DecisionTreeClassifier, (), self.__getstate__()


def _compute_shard_offsets(n_rows: int, n_features: int) -> list[int]:
    """Return the feature offsets of one shard per thread, or of more if their lists would exceed Dask's chunk size."""
    max_shard_bytes = parse_bytes(dask.config.get("array.chunk-size"))
    max_features_per_shard = max(1, max_shard_bytes // (_BYTES_PER_ENTRY * n_rows))
    n_shards = min(n_features, max(count_threads(), ceil_div(n_features, max_features_per_shard)))
    return [n_features * shard // n_shards for shard in range(n_shards + 1)]


def _gather_values(
    column_shards: list[Delayed], shard_offsets: list[int], features: IndexArray, rows: IndexArray
) -> Float64Array:
    """Return an array whose column i holds the values of `features[i]` in the rows `rows[:, i]`."""
    shard_indices = np.searchsorted(shard_offsets, features, "right") - 1
    masks = {shard: shard_indices == shard for shard in np.unique(shard_indices).tolist()}
    tasks = [
        make_task(shards.gather_values, column_shards[shard], features[mask] - shard_offsets[shard], rows[:, mask])
        for shard, mask in masks.items()
    ]
    values = np.empty(rows.shape)
    for mask, shard_values in zip(masks.values(), compute(tasks), strict=True):
        values[:, mask] = shard_values
    return values


class _ShardedLevelWiseGrower(LevelWiseGrower):
    """Grows a tree from `list_shards`. Each shard tracks every row's node, so only direction bits are transferred."""

    def __init__(
        self,
        list_shards: list[Delayed],
        shard_offsets: list[int],
        schema: Schema,
        parameters: GrowthParameters,
        executor: Executor,
    ) -> None:
        super().__init__(schema, parameters, _WORKING_BYTES, executor)
        self.list_shards = persist(list_shards)
        self.shard_offsets = shard_offsets
        # Each shard's `node_of_row`.
        self.node_assignments = persist([make_task(shards.assign_rows_to_root, lists) for lists in self.list_shards])
        # Waiting raises any error from building the lists, which would be lost if the root cannot be split.
        compute([make_task(len, node_of_row) for node_of_row in self.node_assignments])

    def find_best_splits(self, frontier: Frontier) -> Array:
        search_shard = partial(shards.find_best_splits, frontier)
        return np.concatenate(compute([make_task(search_shard, *state) for state in self._get_shard_states()]), axis=1)

    def partition_rows(
        self, frontier: Frontier, selected: SelectedSplits
    ) -> tuple[IndexArray, Float64Array, CategoricalSplits]:
        states = self._get_shard_states()
        bitmap_tasks = []
        for state, (start, stop) in zip(states, pairwise(self.shard_offsets), strict=True):
            if ((start <= selected.features) & (selected.features < stop)).any():
                shard_selected = selected._replace(features=selected.features - start)
                bitmap_tasks.append(make_task(partial(shards.compute_split_bitmap, frontier, shard_selected), *state))
        merged = tree_reduce(shards.merge_split_bitmaps, bitmap_tasks)
        bitmap = make_task(getitem, merged, 0)

        move_rows = partial(shards.move_rows_to_children, frontier, selected.left_children)
        move_tasks = [make_task(move_rows, *state, bitmap) for state in states]
        splits_task = make_task(getitem, merged, 1)
        # Every shard computes the same counts.
        counts_task = make_task(getitem, move_tasks[0], slice(1, None))
        assignment_tasks = [make_task(getitem, task, 0) for task in move_tasks]
        splits_task, counts_task, *self.node_assignments = persist([splits_task, counts_task, *assignment_tasks])
        categorical_splits, (row_counts, class_counts) = compute([splits_task, counts_task])
        return row_counts, class_counts, categorical_splits

    def _get_shard_states(self) -> list[tuple[Delayed, Delayed]]:
        """Return each shard's attribute lists and `node_of_row`."""
        return list(zip(self.list_shards, self.node_assignments, strict=True))
