"""The bound on the scale of `tol`, which keeps a few far rows from stopping k-means early."""

import math
from typing import Any

import numpy as np
from scipy.sparse import issparse

from fastml.cluster._kmeans.lloyd import get_power_of_two_scale

_SAMPLE_SIZE = 64
# Without outliers, this quantile of the distance between two rows is over 1.4 times their root mean square deviation.
_DISTANCE_QUANTILE = 0.9
# The sampled pairs form a cycle, so one row is in this many of them.
_PAIRS_PER_ROW = 2


def estimate_max_deviation(dataset: Any) -> float:
    """Return a high quantile of the distance between two rows of `dataset`, which one row cannot determine."""
    rows, _ = dataset.sample_rows(_SAMPLE_SIZE)
    n_rows = rows.shape[0]
    # Halving keeps the differences finite.
    rows = rows.astype(np.float64) / 2
    differences = abs(rows - rows[np.arange(n_rows) - 1])
    values = differences.data if issparse(differences) else differences
    scale = get_power_of_two_scale(np.array(values.max(initial=0)))
    values *= scale
    values *= values
    squared_distances = np.sort(differences.sum(axis=1))
    rank = max(0, min(int(_DISTANCE_QUANTILE * n_rows), n_rows - 1 - _PAIRS_PER_ROW))
    return 2 * math.sqrt(squared_distances[rank]) / scale
