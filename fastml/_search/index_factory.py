"""Selection and construction of the exact index that suits the data and the metric."""

import math
from collections.abc import Mapping
from typing import Any

from scipy.sparse import issparse

from fastml._core.large_integers import find_integer_offsets, subtract_offsets
from fastml._core.threads import Executor
from fastml._core.typing import Matrix
from fastml._kernels.core.points import Points
from fastml._search import cost_model
from fastml._search.brute_force import BruteForceIndex
from fastml._search.duplicates import deduplicate_points, has_many_duplicates
from fastml._search.index import Index
from fastml._search.lazy import LazyIndex
from fastml._search.metric_names import get_compiled_metric_name, is_translation_invariant, make_compiled_metric
from fastml._search.precomputed import FallbackIndex, PrecomputedIndex
from fastml._search.sparse import SPARSE_METRICS, SparseIndex
from fastml._search.tree import TreeIndex

ALGORITHMS = ("auto", "brute", "kd_tree", "ball_tree")
DEFAULT_LEAF_SIZE = 30

# Up to this many features scikit-learn builds a tree in `fit`, so its users expect a fast first query.
_MAX_EAGER_BUILD_FEATURES = 15
# A tree is always selected up to the first dimension, and never above the second.
_MAX_UNCONDITIONAL_TREE_DIMS = 3
_MAX_TREE_DIMS = 256
# Up to this many points no cost is estimated: a tree is selected if the data is also within the next two bounds.
_MAX_SMALL_POINTS = 512
_MAX_SMALL_TREE_VALUES = 8192
_MAX_SMALL_TREE_DIMS = 64
# The number of queries over which the time to build a tree is amortized.
_ASSUMED_N_QUERIES = 10_000
# The full tree is built and measured if its extrapolated cost is within this factor of brute force.
_TREE_COST_TOLERANCE = 1.2
# Every search of a tree visits at least a few leaves.
_MIN_TREE_VISITS = 150
# The two sample trees hold about `_N_SAMPLE_POINTS` points, and `_SAMPLE_RATIO` times fewer.
_N_SAMPLE_POINTS = 4096
_SAMPLE_RATIO = 4
_MIN_SAMPLE_STRIDE = 8
_SAMPLE_LEAF_SIZE = 8


def build_index(
    X: Matrix,
    metric: Any,
    executor: Executor,
    metric_params: Mapping[str, Any] = {},
    algorithm: str = "auto",
    leaf_size: int = DEFAULT_LEAF_SIZE,
    k: int = 1,
) -> Index:
    """Return an exact index that references `X`, a C-contiguous array or CSR matrix.

    `k` is the expected number of neighbors per query. It affects only the choice of `algorithm="auto"`.
    Integers beyond 2^53 are shifted by the index's `integer_offsets`. The caller checks that they are then exact.
    """
    if metric == "precomputed":
        return PrecomputedIndex(X)
    metric_name = get_compiled_metric_name(metric, metric_params)
    if issparse(X) and metric_name in SPARSE_METRICS:
        return SparseIndex(X, metric_name, executor)
    compiled_metric = None if issparse(X) else make_compiled_metric(metric, metric_params, X.shape[1])
    if compiled_metric is None:
        return FallbackIndex(X, metric, metric_params)

    offsets = find_integer_offsets(X) if is_translation_invariant(metric_name) else None
    if offsets is not None:
        index = build_index(
            subtract_offsets(X, offsets, None), metric, executor, metric_params, algorithm, leaf_size, k
        )
        index.integer_offsets = offsets
        return index

    def build_dense_index(executor: Executor) -> Index:
        if has_many_duplicates(X):
            points = deduplicate_points(X, compiled_metric, executor)
        else:
            points = Points(X, compiled_metric)
        if algorithm == "auto":
            return select_index(points, leaf_size, k, executor)
        if algorithm == "brute":
            return BruteForceIndex(points, executor)
        return TreeIndex(points, algorithm, leaf_size, executor)

    if algorithm == "brute" or (algorithm == "auto" and X.shape[1] > _MAX_EAGER_BUILD_FEATURES):
        return LazyIndex(Points(X, compiled_metric), algorithm, build_dense_index, executor)
    return build_dense_index(executor)


def select_index(points: Points, leaf_size: int, k: int, executor: Executor) -> BruteForceIndex | TreeIndex:
    """Build a k-d tree or a brute-force index, whichever is estimated to find `k` neighbors faster.

    The dimension alone does not decide, since real data often has a much lower intrinsic dimension. So the visits
    of tree searches are counted: first in small trees over samples and then, if those are promising, in the full tree.
    """
    n_points = points.n_points
    n_dims = points.metric.n_dims
    k = min(k, n_points)
    is_small = n_points <= _MAX_SMALL_POINTS
    fits_small_tree = n_points * n_dims <= _MAX_SMALL_TREE_VALUES and n_dims <= _MAX_SMALL_TREE_DIMS
    if n_dims <= _MAX_UNCONDITIONAL_TREE_DIMS or (is_small and fits_small_tree):
        return TreeIndex(points, "kd_tree", leaf_size, executor)
    if is_small or n_dims > _MAX_TREE_DIMS:
        return BruteForceIndex(points, executor)

    scan_ns = cost_model.estimate_brute_force_query_ns(points, k)
    visit_ns = cost_model.estimate_tree_visit_ns(points)
    budget_ns = scan_ns - cost_model.estimate_tree_build_ns(points) / min(n_points, _ASSUMED_N_QUERIES)
    if (
        _MIN_TREE_VISITS * visit_ns < budget_ns
        and _extrapolate_tree_visits(points, executor) * visit_ns < _TREE_COST_TOLERANCE * budget_ns
    ):
        index = TreeIndex(points, "kd_tree", leaf_size, executor)
        if index.estimate_visits_per_query(k, executor) * visit_ns < scan_ns:
            return index
    return BruteForceIndex(points, executor)


def estimate_exact_query_ns(index: BruteForceIndex | TreeIndex, k: int, executor: Executor) -> float:
    """Estimate the time that `index` takes to find one query's `k` nearest rows."""
    if isinstance(index, BruteForceIndex):
        return cost_model.estimate_brute_force_query_ns(index.points, k)
    return index.estimate_visits_per_query(k, executor) * cost_model.estimate_tree_visit_ns(index.points)


def _extrapolate_tree_visits(points: Points, executor: Executor) -> float:
    """Estimate the visits per query in a tree over all `points`, by a power law fitted to trees over two samples."""

    def count_visits(stride: int) -> float:
        sample = Points(points.array[::stride], points.metric)
        return TreeIndex(sample, "kd_tree", _SAMPLE_LEAF_SIZE, executor).estimate_visits_per_query(1, executor)

    stride = max(_MIN_SAMPLE_STRIDE, points.n_points // _N_SAMPLE_POINTS)
    small_sample_visits = count_visits(_SAMPLE_RATIO * stride)
    large_sample_visits = count_visits(stride)
    growth = max(1, large_sample_visits / small_sample_visits)
    return large_sample_visits * growth ** math.log(stride, _SAMPLE_RATIO)
