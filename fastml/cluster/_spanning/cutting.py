"""Selection of the edges to cut from a spanning tree."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._core.typing import Array, Float64Array
from fastml._graph.spanning_tree import SpanningTree
from fastml._kernels.graph.cuts import EdgeCutter, RootedTree

# With min_cluster_size="auto", smaller groups of rows are outliers.
AUTO_MIN_CLUSTER_SIZE = 5
# So that small inputs can have small clusters, that size is at most the mean cluster size divided by this.
_MEAN_TO_MIN_SIZE_RATIO = 4
# Absorbs the rounding error of the mean weight, in rows.
_SIZE_TOLERANCE = 1e-6


class CutRule(NamedTuple):
    """The parameters of MSTClustering that determine the order of the cuts."""

    balance_power: float
    size_power: float
    # None means "auto".
    min_cluster_size: int | None


class CutSequence:
    """The cuts of `tree` under `rule`, in order, computed on demand. `weights` has one entry per row.

    When no edge leaves the minimum cluster size on both sides, that size is lowered until one does. The cuts from
    then on are called undersized.
    """

    def __init__(self, tree: SpanningTree, weights: Float64Array | None, rule: CutRule) -> None:
        self.tree = tree
        self.weights = weights
        self.rule = rule
        self.rooted_tree = RootedTree(tree.edges)
        # Each duplicate row has an edge of length 0.
        self.n_distinct_rows = 1 + int(np.count_nonzero(tree.lengths))
        self.edges = np.empty(0, np.int64)
        self.scores = np.empty(0)
        self._first_undersized_cut = len(tree.edges)

        # A weight of 1 counts as one row, unless the weights are normalized to a smaller mean.
        total_weight = len(tree.hashes) if weights is None else float(weights.sum())
        self._weight_per_row = 1.0 if weights is None else min(1.0, total_weight / int(np.count_nonzero(weights)))
        self.total_size = round(total_weight / self._weight_per_row)
        self._is_single_linkage = rule in ((0, 0, None), (0, 0, 1))
        self._min_size = self._get_min_size(n_clusters=2)

    @property
    def max_clusters(self) -> int:
        """The number of clusters that the computed cuts give, without the undersized ones."""
        return 1 + min(len(self.edges), self._first_undersized_cut)

    def cut_into(self, n_clusters: int, parameter_name: str) -> None:
        """Compute the cuts for `n_clusters` clusters, or raise a ValueError that names `parameter_name`."""
        if n_clusters > self.n_distinct_rows:
            raise ValueError(
                f"{parameter_name} must be at most the number of distinct rows; got {n_clusters}, "
                f"but only {self.n_distinct_rows} of the n_samples={len(self.tree.hashes)} rows are distinct."
            )
        self.extend(n_clusters - 1)
        if self.rule.min_cluster_size is not None and n_clusters > self.max_clusters:
            raise ValueError(
                f"{parameter_name} must be at most {self.max_clusters} with "
                f"min_cluster_size={self.rule.min_cluster_size}, because any further cut leaves a smaller cluster; "
                f"got {n_clusters}."
            )

    def extend(self, n_cuts: int) -> None:
        """Extend `edges` and `scores` to `n_cuts` cuts, or to as many as separate all distinct rows."""
        n_cuts = min(n_cuts, self.n_distinct_rows - 1)
        if n_cuts <= len(self.edges):
            return
        if self._is_single_linkage:
            self._select_longest_edges(n_cuts)
            return
        cuts = np.array([self._cut_next_edge(cut_index) for cut_index in range(len(self.edges), n_cuts)])
        self.edges = np.append(self.edges, cuts[:, 0].astype(np.int64))
        self.scores = np.append(self.scores, cuts[:, 1])

    @cached_property
    def _tie_keys(self) -> Array:
        endpoint_hashes = self.tree.hashes.take(self.tree.edges)
        return endpoint_hashes[:, 0] + endpoint_hashes[:, 1]

    @cached_property
    def _cutter(self) -> EdgeCutter:
        exponents = (self.rule.balance_power, self.rule.size_power)
        min_weight = self._get_min_weight()
        return EdgeCutter(self.rooted_tree, self.tree.lengths, self._tie_keys, self.weights, *exponents, min_weight)

    def _select_longest_edges(self, n_cuts: int) -> None:
        """Cut the `n_cuts` longest edges. Rescoring would be slow, because these cuts can be unbalanced."""
        lengths = self.tree.lengths
        min_cut_length = np.partition(lengths, -n_cuts)[-n_cuts]
        candidates = np.flatnonzero(lengths >= min_cut_length)
        order = np.lexsort((self._tie_keys[candidates], -lengths[candidates]))
        self.edges = candidates[order[:n_cuts]]
        self.scores = lengths[self.edges]

    def _cut_next_edge(self, cut_index: int) -> tuple[int, float]:
        """Make the cut at `cut_index`, and return (edge index, score)."""
        min_size = self._get_min_size(n_clusters=cut_index + 2)
        if min_size < self._min_size:
            self._set_min_size(min_size)
        while self._min_size > 1 and not self._cutter.can_cut():
            self._first_undersized_cut = min(self._first_undersized_cut, cut_index)
            self._set_min_size(ceil_div(self._min_size, 2))
        return self._cutter.cut_best_edge()

    def _get_min_size(self, n_clusters: int) -> int:
        """Return the minimum cluster size for the cut that gives `n_clusters` clusters."""
        if self.rule.min_cluster_size is not None:
            # No larger size changes the result, and this one is within the range of a float.
            return min(self.rule.min_cluster_size, self.total_size + 1)
        return min(AUTO_MIN_CLUSTER_SIZE, ceil_div(self.total_size, _MEAN_TO_MIN_SIZE_RATIO * n_clusters))

    def _set_min_size(self, min_size: int) -> None:
        self._min_size = min_size
        self._cutter.set_min_weight(self._get_min_weight())

    def _get_min_weight(self) -> float:
        """Return the weight of a cluster of the current minimum size. A size of 1 allows any weight."""
        return 0.0 if self._min_size == 1 else (self._min_size - _SIZE_TOLERANCE) * self._weight_per_row
