"""The vote of the nearest rows, for the local and the distributed classifiers."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.search.vote import accumulate_votes
from fastml.neighbors._ties import Neighborhoods, count_columns
from fastml.neighbors._weights import compute_neighbor_weights


def encode_one_hot(labels: IndexArray, n_classes_per_output: list[int]) -> csr_array:
    """Return the indicators of `labels[output, row]`, with the classes of all outputs as consecutive columns."""
    first_columns = np.cumsum([0, *n_classes_per_output[:-1]])
    columns = (labels.T + first_columns).ravel()
    return count_columns(columns, np.arange(0, len(columns) + 1, len(labels)), sum(n_classes_per_output))


def count_votes(
    labels: IndexArray,
    class_sizes: list[IndexArray],
    neighborhoods: Neighborhoods,
    weighting: Any,
    *,
    shares_ties: bool = True,
    n_prefixes: int = 1,
    probabilities: list[Float64Array] | None = None,
) -> IndexArray:
    """Return the predicted class indices for the last `n_prefixes` values of k: (n_outputs, n_queries, n_prefixes).

    `labels[output, row]` is the class index of a row, and `class_sizes[output]` counts the training rows per class.
    The columns of `neighborhoods.omitted_sums` are those of `encode_one_hot`. Without `shares_ties`, neighbors at
    equal distances count in the order of their row indices. `probabilities` may hold for each output a zeroed array of
    shape (n_queries, n_classes), which is filled.
    """
    distances, neighbors, omitted_sums = neighborhoods
    weights = compute_neighbor_weights(weighting, distances, shares_ties=shares_ties)
    predictions = np.empty((len(labels), len(neighbors), n_prefixes), np.int64)
    first_column = 0
    for output, sizes in enumerate(class_sizes):
        omitted_counts = omitted_sums
        if omitted_sums is not None and len(class_sizes) > 1:
            omitted_counts = omitted_sums[:, first_column : first_column + len(sizes)]
        accumulate_votes(
            labels[output],
            sizes,
            neighbors,
            distances if shares_ties else None,
            weights,
            omitted_counts,
            predictions[output],
            probabilities[output] if probabilities else None,
        )
        first_column += len(sizes)
    return predictions


def decode_labels(classes_per_output: list[Array], predictions: IndexArray) -> Array:
    """Convert class indices of shape (n_outputs, n_queries) to a vector of labels, or else one column per output."""
    if len(classes_per_output) == 1:
        return classes_per_output[0].take(predictions[0])
    return np.column_stack(
        [classes.take(codes) for classes, codes in zip(classes_per_output, predictions, strict=True)]
    )
