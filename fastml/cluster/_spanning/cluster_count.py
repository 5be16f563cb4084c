"""Estimation of the number of clusters from the scores of a spanning tree's cuts."""

import numpy as np

from fastml._core.typing import Array, Float64Array
from fastml.cluster._spanning.cutting import CutRule, CutSequence
from fastml.cluster._spanning.separation import MIN_LOG_LENGTH_SPREAD, Partition

# The number of cuts that are always evaluated. It doubles while the last cuts are long edges.
_N_INITIAL_CUTS = 120
# An edge is long if its log length exceeds the median by intercept + slope * s times s, where s is the median
# minus the lower quartile. Balanced cuts of noise are shorter, even in one dimension, where s is largest.
_LONG_EDGE_INTERCEPT = 1.4
_LONG_EDGE_SLOPE = 1.5
_MIN_DISTINCT_ROWS_PER_CLUSTER = 4
# With a lower balance_power, each cut can rescan most rows, so the balanced rule bounds the number of cuts.
_MIN_BALANCED_POWER = 1.0
_BALANCED_RULE = CutRule(balance_power=1.5, size_power=1.0, min_cluster_size=None)

# The drop in log score after k clusters is weighted by k to this power.
_DROP_WEIGHT_EXPONENT = 0.25
# Scores are raised to at least this fraction of the highest, so that their logarithms are finite.
_MIN_RELATIVE_SCORE = 1e-12
# A larger number of clusters is a candidate if its weighted drop is at least this fraction of the maximum.
_MIN_RELATIVE_DROP = 0.5

# With at most this many distinct rows, and this many occurrences of each on average, each distinct row is a cluster.
_MAX_FEW_DISTINCT_ROWS = 23
_MIN_MEAN_OCCURRENCES = 8


def estimate_n_clusters(cuts: CutSequence, X: Array, metric: str) -> int:
    """Extend `cuts`, and return the number of clusters after which their scores drop most, or 1 if `X` is unimodal.

    The tree of `cuts` is that of `X` under `metric`.
    """
    if cuts.n_distinct_rows <= 2 or _has_few_distinct_rows(cuts):
        cuts.extend(cuts.n_distinct_rows - 1)
        return cuts.max_clusters
    _extend_past_long_edges(cuts, X, metric)
    # The drop after k clusters needs the score of cut k, which may be undersized.
    drops = _compute_weighted_drops(cuts.scores[: cuts.max_clusters])
    n_clusters = int(drops.argmax())
    if n_clusters == 1 or not Partition(cuts, n_clusters, X, metric).is_multimodal():
        return 1
    while n_clusters + 1 < len(drops):
        candidate = n_clusters + 1 + int(drops[n_clusters + 1 :].argmax())
        if drops[candidate] < _MIN_RELATIVE_DROP * drops.max():
            break
        if not Partition(cuts, candidate, X, metric).has_valleys(first_cut=n_clusters - 1):
            break
        n_clusters = candidate
    return n_clusters


def _has_few_distinct_rows(cuts: CutSequence) -> bool:
    """Return whether the rows are many duplicates of a few points. The scores drop to 0 once those are separated."""
    n_distinct = cuts.n_distinct_rows
    return n_distinct <= _MAX_FEW_DISTINCT_ROWS and cuts.total_size >= _MIN_MEAN_OCCURRENCES * n_distinct


def _extend_past_long_edges(cuts: CutSequence, X: Array, metric: str) -> None:
    """Extend `cuts` until their last half consists mostly of ordinary edges, which lie within clusters."""
    max_cuts = max(2, cuts.n_distinct_rows // _MIN_DISTINCT_ROWS_PER_CLUSTER)
    cuts.extend(min(_N_INITIAL_CUTS, max_cuts))
    if len(cuts.edges) == max_cuts:
        return
    if cuts.rule.balance_power < _MIN_BALANCED_POWER:
        balanced_cuts = CutSequence(cuts.tree, cuts.weights, _BALANCED_RULE)
        cuts.extend(min(2 * estimate_n_clusters(balanced_cuts, X, metric), max_cuts))
        return

    lengths = cuts.tree.lengths
    lower_quartile, median = np.log(np.quantile(lengths[lengths > 0], [0.25, 0.5]))
    spread = max(median - lower_quartile, MIN_LOG_LENGTH_SPREAD)
    max_log_length = median + spread * (_LONG_EDGE_INTERCEPT + _LONG_EDGE_SLOPE * spread)
    while (n_cuts := len(cuts.edges)) < min(max_cuts, cuts.max_clusters):
        if np.median(np.log(lengths[cuts.edges[n_cuts // 2 :]])) <= max_log_length:
            return
        cuts.extend(min(2 * n_cuts, max_cuts))


def _compute_weighted_drops(scores: Float64Array) -> Float64Array:
    """Return an array whose entry k is the weighted drop in log `scores` after k clusters.

    Its maximum is at k = 1 only if there is a single score.
    """
    min_score = _MIN_RELATIVE_SCORE * scores.max() + np.finfo(float).smallest_subnormal
    log_scores = np.log(np.maximum(scores, min_score))
    # An outlier's cut scores high once the minimum size allows it. The running minimum ignores the drop after that.
    drops = np.minimum.accumulate(log_scores)[:-1] - log_scores[1:]
    cluster_counts = np.arange(2, len(scores) + 1)
    return np.concatenate([[-np.inf, np.finfo(float).min], cluster_counts**_DROP_WEIGHT_EXPONENT * drops])
