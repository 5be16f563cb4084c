"""Blockwise prediction and scoring for the rows of a Dask collection."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from fastml._core.classifier import compute_accuracy_score
from fastml._core.typing import Array, ArrayLike
from fastml.distributed._blocks import Blocks, align_blocks, split_into_row_blocks, sum_block_scores
from fastml.distributed._collections import is_dask, unify_collections
from fastml.distributed._graph import persist_value


def to_local_estimator(model: BaseEstimator, local_class: type[BaseEstimator]) -> Any:
    """Return a shallow copy of `model` as a `local_class`, with None for attributes that are Dask collections."""
    local_model = local_class()
    vars(local_model).update((name, None if is_dask(value) else value) for name, value in vars(model).items())
    return local_model


def predict_blockwise(
    model: BaseEstimator, method: Callable[[Any, ArrayLike], Array], X: ArrayLike, output_meta: Array
) -> Any:
    """Return `method(model, X)` as a lazy Dask array with the dtype and row shape of `output_meta`."""
    blocks = split_into_row_blocks(X)
    persisted_model = persist_value(model)
    predictions = blocks.map_blocks(partial(_predict_block, method), [persisted_model] * len(blocks.tasks))
    return blocks.to_dask_array(predictions, output_meta.dtype, *output_meta.shape[1:])


def _predict_block(method: Callable[[Any, ArrayLike], Array], block: ArrayLike, model: BaseEstimator) -> Array:
    return np.asarray(method(model, block))


def compute_accuracy(
    predict: Callable[[ArrayLike], ArrayLike], X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike
) -> float:
    """Return the weighted fraction of `predict(X)` that equals `y`, without gathering a Dask array."""
    X, y, sample_weight = unify_collections(X=X, y=y, sample_weight=sample_weight)
    predictions = predict(X)
    if not is_dask(predictions):
        return compute_accuracy_score(y, predictions, sample_weight)
    # Optimizing the predictions alone would copy the tasks that they share with `y` and `sample_weight`.
    tasks = predictions.to_delayed(optimize_graph=False).ravel().tolist()
    blocks = Blocks(tasks, [0, *accumulate(predictions.chunks[0])])
    correct_weight, total_weight = sum_block_scores(_count_correct, blocks, sample_weight, align_blocks(blocks, y, "y"))
    return correct_weight / total_weight


def _count_correct(predictions: Array, weights: Array | None, y: Array) -> float:
    return compute_accuracy_score(y, predictions, weights, normalize=False)
