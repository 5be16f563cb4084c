"""Selection of the fastest code dimension and search parameters that reach a target recall on a validation set."""

import math
from typing import NamedTuple

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._search.cost_model import estimate_ivf_query_ns
from fastml._search.index import SearchParameters
from fastml._search.ivf.index import IVFQuantizedIndex
from fastml._search.ivf.list_assignment import ListAssignment
from fastml._search.ivf.quantizer import apply_random_rotation, compute_principal_components
from fastml._search.ivf.validation_set import ValidationSet
from fastml._search.pairwise import compute_distance_matrix

_CODE_DIMS = (16, 32, 48, 64, 96, 128, 192, 256)
# A projection is tried only if it keeps at most this fraction of the dimensions.
_MAX_CODE_DIM_FRACTION = 0.75
# The first code dimension to try is the smallest that explains this fraction of the variance.
_INITIAL_EXPLAINED_VARIANCE = 0.9
# The estimated speedup over exact search must be at least this, since the cost model is approximate.
_MIN_SPEEDUP = 1.5

# Training rows are often correlated, such as one writer's digits, so validation overestimates recall. The target is
# raised by this fraction of `1 - recall`.
_RECALL_BIAS_MARGIN = 0.1
# The recall of new queries may be this much below the target.
_RECALL_TOLERANCE = 0.01
# `recall - _RECALL_TOLERANCE` must be at least this many standard errors below the validation recall.
_N_STANDARD_ERRORS = 4

# Trial searches probe enough lists that the other lists account for at most `1 / _TRIAL_MISS_DIVISOR` of the
# allowed misses. They use `1 / _TRIAL_QUERY_DIVISOR` of the queries, and at least `_MIN_TRIAL_QUERIES`.
_TRIAL_MISS_DIVISOR = 5
_TRIAL_QUERY_DIVISOR = 4
_MIN_TRIAL_QUERIES = 256
# Trial shortlists are shorter than `_MAX_SHORTLIST_PER_NEIGHBOR * k + _MAX_SHORTLIST_BASE`.
_MAX_SHORTLIST_PER_NEIGHBOR = 64
_MAX_SHORTLIST_BASE = 256
# The trial shortlist grows by the fine factor once its miss rate is below twice the allowed one.
_COARSE_SHORTLIST_GROWTH = 1.5
_FINE_SHORTLIST_GROWTH = 1.15
# The factors by which verification adjusts the search parameters.
_VERIFICATION_GROWTH = 1.05
_VERIFICATION_DECAY = 0.95


class OperatingPoint(NamedTuple):
    """An index, the search parameters at which it reaches the target recall, and the estimated time per query."""

    query_ns: float
    components: Array | None
    ivf_index: IVFQuantizedIndex
    params: SearchParameters


def reserve_self_match(params: SearchParameters) -> SearchParameters:
    """Return `params` for a validation query, whose own row takes one more entry of the shortlist."""
    return SearchParameters(params.n_probe, params.shortlist_size + 1)


class Tuner:
    """Searches for the fastest operating point over the lists of `assignment`.

    `primary_assignment` holds the same lists before any enhancement, so it has each point in exactly one list.
    """

    def __init__(
        self,
        points: Points,
        assignment: ListAssignment,
        primary_assignment: ListAssignment,
        validation_set: ValidationSet,
        target_recall: float,
        executor: Executor,
    ) -> None:
        self.points = points
        self.assignment = assignment
        self.validation_set = validation_set
        self.target_recall = target_recall
        self.executor = executor
        self.n_lists = len(assignment.centers)
        self.primary_lists = primary_assignment.compute_row_labels(points)

        queries = Points(validation_set.queries, points.metric)
        centers = Points(assignment.centers, points.metric)
        probe_order = compute_distance_matrix(queries, centers, np.float64, executor).argsort(axis=1)
        # Entry (i, j) is the rank of list j in the probe order of query i.
        self.list_ranks = np.empty(probe_order.shape, np.int32)
        np.put_along_axis(self.list_ranks, probe_order, np.arange(self.n_lists, dtype=np.int32), axis=1)
        # Entry i is the mean number of codes and centers that i + 1 probes scan.
        list_sizes = np.diff(assignment.offsets)
        self.scan_counts = np.cumsum(list_sizes[probe_order].mean(axis=0)) + self.n_lists

    def find_operating_point(self, training_indices: IndexArray, seed: int) -> OperatingPoint | None:
        """Return the fastest operating point, or None if exact search is about as fast.

        From an initial code dimension, larger and then smaller ones are tried while the estimated time decreases.
        """
        candidates, initial = self._list_candidate_components(training_indices, seed)
        best = None
        budget_ns = self.validation_set.exact_query_ns / _MIN_SPEEDUP
        for ordered_candidates in candidates[initial:], candidates[:initial][::-1]:
            for components in ordered_candidates:
                rotated_components = None if components is None else apply_random_rotation(components, seed)
                operating_point = self._tune_search_parameters(rotated_components, budget_ns)
                if operating_point is not None:
                    best = operating_point
                    budget_ns = operating_point.query_ns
                elif best is not None:
                    break
        return None if best is None else self._verify_operating_point(best)

    def _list_candidate_components(self, training_indices: IndexArray, seed: int) -> tuple[list[Array | None], int]:
        """Return the components of each code dimension in increasing order, and the index of the first to try.

        The last candidate is None, for codes without a projection.
        """
        code_dims = [n_dims for n_dims in _CODE_DIMS if n_dims <= _MAX_CODE_DIM_FRACTION * self.points.metric.n_dims]
        if not code_dims:
            return [None], 0
        components, explained_variance = compute_principal_components(
            self.points, training_indices, code_dims[-1], seed
        )
        code_dims = [n_dims for n_dims in code_dims if n_dims <= len(components)]
        initial = sum(explained_variance[n_dims - 1] < _INITIAL_EXPLAINED_VARIANCE for n_dims in code_dims)
        return [*(components[:n_dims] for n_dims in code_dims), None], int(initial)

    def _tune_search_parameters(self, components: Array | None, budget_ns: float) -> OperatingPoint | None:
        """Return the fastest operating point with `components`, or None if it is not faster than `budget_ns`.

        For each shortlist size, one trial search with many probes gives the recall of every smaller `n_probe`.
        """
        validation_set = self.validation_set
        k = validation_set.k
        allowed_miss_rate = 1 - self.target_recall
        true_neighbors = validation_set.true_neighbors
        max_recalls = self._compute_recall_curve(np.ones_like(true_neighbors, bool), true_neighbors)
        min_n_probe = 1 + int(np.argmax(max_recalls >= self.target_recall))
        trial_n_probe = 1 + int(np.argmax(max_recalls >= 1 - allowed_miss_rate / _TRIAL_MISS_DIVISOR))
        if self._estimate_query_ns(components, SearchParameters(min_n_probe, k)) > budget_ns:
            return None

        index = IVFQuantizedIndex(self.points, self.assignment, components, self.executor)
        n_trial_queries = max(_MIN_TRIAL_QUERIES, len(validation_set.queries) // _TRIAL_QUERY_DIVISOR)
        best = None
        # A shortlist must hold all `k + n_excluded` results of a validation search. `reserve_self_match` adds one.
        shortlist_size = k + validation_set.n_excluded - 1
        while shortlist_size < _MAX_SHORTLIST_PER_NEIGHBOR * k + _MAX_SHORTLIST_BASE:
            if self._estimate_query_ns(components, SearchParameters(min_n_probe, shortlist_size)) >= budget_ns:
                break
            trial_params = reserve_self_match(SearchParameters(trial_n_probe, shortlist_size))
            is_true_positive, neighbors = validation_set.find_true_positives(
                index, params=trial_params, n_queries=n_trial_queries
            )
            recalls = self._compute_recall_curve(is_true_positive, neighbors)
            is_sufficient = recalls >= self._compute_required_recall(is_true_positive)
            if is_sufficient.any():
                params = SearchParameters(1 + int(is_sufficient.argmax()), shortlist_size)
                query_ns = self._estimate_query_ns(components, params)
                if query_ns < budget_ns:
                    best = OperatingPoint(query_ns, components, index, params)
                    budget_ns = query_ns
            is_near_target = is_true_positive.mean() > 1 - 2 * allowed_miss_rate
            growth = _FINE_SHORTLIST_GROWTH if is_near_target else _COARSE_SHORTLIST_GROWTH
            shortlist_size = math.ceil(shortlist_size * growth)
        return best

    def _verify_operating_point(self, operating_point: OperatingPoint) -> OperatingPoint | None:
        """Adjust the parameters until a search of the whole validation set just reaches the required recall.

        Return None if that would be slower than exact search.
        """
        _, components, index, params = operating_point
        while not self._meets_required_recall(index, params):
            params = SearchParameters(
                min(math.ceil(_VERIFICATION_GROWTH * params.n_probe), self.n_lists),
                math.ceil(_VERIFICATION_GROWTH * params.shortlist_size),
            )
            if self._estimate_query_ns(components, params) > self.validation_set.exact_query_ns:
                return None
        while params.n_probe > 1:
            reduced_params = params._replace(n_probe=int(_VERIFICATION_DECAY * params.n_probe))
            if not self._meets_required_recall(index, reduced_params):
                break
            params = reduced_params
        return operating_point._replace(params=params)

    def _meets_required_recall(self, index: IVFQuantizedIndex, params: SearchParameters) -> bool:
        is_true_positive, _ = self.validation_set.find_true_positives(index, params=reserve_self_match(params))
        return bool(is_true_positive.mean() >= self._compute_required_recall(is_true_positive))

    def _compute_required_recall(self, is_true_positive: Array) -> float:
        """Return the target recall plus margins for the bias and the sampling error of the validation set.

        The sampling margin is one standard error, or more if `_RECALL_TOLERANCE` does not cover the others.
        """
        allowed_miss_rate = 1 - self.target_recall
        binomial_deviation = math.sqrt(self.target_recall * allowed_miss_rate / self.validation_set.k)
        deviation = max(is_true_positive.mean(axis=1).std(), binomial_deviation)
        standard_error = deviation / math.sqrt(len(self.validation_set.queries))
        sampling_margin = max(standard_error, _N_STANDARD_ERRORS * standard_error - _RECALL_TOLERANCE)
        return min(1, self.target_recall + _RECALL_BIAS_MARGIN * allowed_miss_rate + sampling_margin)

    def _compute_recall_curve(self, is_true_positive: Array, neighbors: IndexArray) -> Float64Array:
        """Return an array whose entry i is the recall of the `neighbors` in each query's i + 1 nearest lists."""
        ranks = np.take_along_axis(self.list_ranks[: len(neighbors)], self.primary_lists[neighbors], axis=1)
        return np.cumsum(np.bincount(ranks[is_true_positive], minlength=self.n_lists)) / is_true_positive.size

    def _estimate_query_ns(self, components: Array | None, params: SearchParameters) -> float:
        n_components = None if components is None else len(components)
        n_scanned = self.scan_counts[params.n_probe - 1]
        return estimate_ivf_query_ns(self.points, n_components, n_scanned, params.n_probe, params.shortlist_size)
