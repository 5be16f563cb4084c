"""Refit the coefficients of fastml/_search/cost_model.py on this processor, with one thread.

python -m benchmarks.cost_model [words that a group's name must contain]

Each group times one operation on a grid of sizes, and fits its coefficients by least squares on the logarithm of
estimated over measured time. Later groups use the coefficients fitted by earlier ones. Copy a value to the cost model
only if the sweep confirms it: the estimates are compared with each other, so their ratios matter most.
"""

import sys
import timeit
from functools import partial
from itertools import product

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import random_array

from fastml._core.threads import Executor
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.assign_unpacked import UnpackedAssigner
from fastml._kernels.search.pairwise import compute_paired_distances
from fastml._kernels.sparse.rows import CsrView
from fastml._search import cost_model
from fastml._search.assignment import CenterAssigner
from fastml._search.brute_force import BruteForceIndex
from fastml._search.index import SearchParameters
from fastml._search.index_factory import DEFAULT_LEAF_SIZE, select_index
from fastml._search.ivf.index import IVFQuantizedIndex
from fastml._search.packing import make_assignment_encodings, pack_points
from fastml._search.sparse import normalize_rows
from fastml._search.tree import TreeIndex
from fastml.neighbors._list_training import train_lists
from fastml.text._atom_index import AtomIndex

EXECUTOR = Executor(1)
N_POINTS = 20_000
N_QUERIES = 200
DIMS = (4, 16, 64, 256)
# Pulls a coefficient that the measurements do not determine towards its current value.
PRIOR_WEIGHT = 0.02


def measure_ns(function, *arguments):
    """Return the minimum time of three calls."""
    return 1e9 * min(timeit.repeat(partial(function, *arguments), number=1, repeat=3))


def make_points(n_points, n_dims, dtype=np.float32, metric="euclidean", p=2):
    """Return Gaussian points. The seed is `n_points`, so that queries differ from the indexed points."""
    values = 20 * np.random.default_rng(n_points).standard_normal((n_points, n_dims))
    return Points(values.astype(dtype), Metric(metric, n_dims, p))


def measure_query_ns(index, points, k, n_queries=N_QUERIES):
    """Return the time per query of a k-nearest search in `index`, which holds `points`."""
    queries = make_points(n_queries, points.metric.n_dims).array
    return measure_ns(index.search_knn, queries, k, EXECUTOR) / n_queries


# Each function below yields (a function that returns the estimate, the measured time).


def sample_brute_force():
    for n_points, n_dims, k in product((2000, 50_000), DIMS, (1, 10, 100)):
        points = make_points(n_points, n_dims)
        estimate = partial(cost_model.estimate_brute_force_query_ns, points, k)
        yield estimate, measure_query_ns(BruteForceIndex(points, EXECUTOR), points, k)


def sample_float32_filter():
    for n_dims in DIMS:
        points = make_points(N_POINTS, n_dims)
        index = BruteForceIndex(points, EXECUTOR)
        del index.filter_stages[:-1]
        estimate = partial(cost_model.estimate_float32_filter_ns, points.metric)
        yield estimate, measure_query_ns(index, points, 1) / N_POINTS


def sample_unfiltered_scan():
    for n_dims, n_queries, (metric, p) in product(DIMS, (1, 100), (("euclidean", 2), ("minkowski", 3))):
        points = make_points(N_POINTS // 4, n_dims, metric=metric, p=p)
        query_ns = measure_query_ns(BruteForceIndex(points, EXECUTOR, use_filter=False), points, 1, n_queries)
        yield (
            partial(cost_model.estimate_unfiltered_ns, points.metric, n_queries),
            query_ns * n_queries / points.n_points,
        )


def sample_refinement():
    pairs = np.random.default_rng(0).integers(N_POINTS, size=(N_POINTS, 2))
    for n_dims, (metric, p) in product(DIMS, (("euclidean", 2), ("minkowski", 3), ("minkowski", 2.5))):
        points = make_points(N_POINTS, n_dims, metric=metric, p=p)
        total_ns = measure_ns(compute_paired_distances, points, pairs, np.empty(len(pairs)), 0, len(pairs))
        yield partial(cost_model.estimate_refine_ns, points.metric), total_ns / len(pairs)


def sample_index_build():
    for n_dims in 16, 64, 256, 1024:
        points = make_points(N_POINTS, n_dims)
        total_ns = measure_ns(select_index, points, DEFAULT_LEAF_SIZE, 5, EXECUTOR)
        yield partial(cost_model.estimate_build_ns, points.metric), total_ns / N_POINTS


def sample_tree_build():
    for n_points, n_dims in product((5000, 100_000), (4, 16, 64)):
        points = make_points(n_points, n_dims)
        total_ns = measure_ns(TreeIndex, points, "kd_tree", DEFAULT_LEAF_SIZE, EXECUTOR)
        yield partial(cost_model.estimate_tree_build_ns, points), total_ns


def sample_tree_search():
    for n_points, n_dims in product((5000, 100_000), (6, 12, 32)):
        points = make_points(n_points, n_dims)
        index = TreeIndex(points, "kd_tree", DEFAULT_LEAF_SIZE, EXECUTOR)
        visit_ns = measure_query_ns(index, points, 5) / index.estimate_visits_per_query(5, EXECUTOR)
        yield partial(cost_model.estimate_tree_visit_ns, points), visit_ns


def sample_unpacked_assignment():
    labels = np.empty(N_POINTS, np.int32)
    for n_dims, n_centers, dtype in product(DIMS, (4, 16, 64), (np.float32, np.int16)):
        points = make_points(N_POINTS, n_dims, dtype)
        assigner = UnpackedAssigner(points, make_points(n_centers, n_dims, np.float64).array)
        estimate = partial(cost_model.estimate_unpacked_assign_ns, points, n_centers)
        yield estimate, measure_ns(assigner.assign, labels, 0, N_POINTS) / N_POINTS


def sample_packed_assignment():
    for n_dims, n_centers in product(DIMS, (4, 16, 64)):
        points = make_points(N_POINTS, n_dims)
        centers = make_points(n_centers, n_dims, np.float64).array
        assigner = CenterAssigner(points, centers, EXECUTOR)
        assigner.remaining_unpacked_passes = 0
        assigner.update_centers(centers)

        # Negating the centers invalidates every margin, so that no center is skipped.
        def assign_twice(assigner=assigner, centers=centers):
            assigner.update_centers(-centers)
            assigner.update_centers(centers)

        estimate = partial(cost_model.estimate_packed_assign_ns, points, n_centers)
        yield estimate, measure_ns(assign_twice) / (2 * N_POINTS)


def sample_packing():
    def pack(points):
        pack_points(points, make_assignment_encodings(points)[0], EXECUTOR)

    for n_points, n_dims in product((500, 50_000), DIMS):
        points = make_points(n_points, n_dims)
        yield partial(cost_model.estimate_pack_ns, points), measure_ns(pack, points) / n_points


def sample_inverted_lists():
    for n_dims, dtype, metric in (
        (64, np.int8, "euclidean"),
        (256, np.float32, "euclidean"),
        (128, np.float32, "cosine"),
    ):
        points = make_points(N_POINTS, n_dims, dtype, metric)
        queries = make_points(5 * N_QUERIES, n_dims, dtype).array
        lists = train_lists(points, 100, np.arange(N_POINTS), 0, EXECUTOR)
        for n_components in None, 32:
            components = None if n_components is None else np.eye(n_components, n_dims, dtype=np.float32)
            index = IVFQuantizedIndex(points, lists, components, EXECUTOR)
            for params in map(SearchParameters._make, product((2, 20), (12, 100))):
                n_scanned = index.compute_scan_fraction(queries, EXECUTOR, params=params) * N_POINTS
                n_scanned -= params.shortlist_size
                total_ns = measure_ns(partial(index.search_knn, params=params), queries, 10, EXECUTOR)
                estimate = partial(cost_model.estimate_ivf_query_ns, points, n_components, n_scanned, *params)
                yield estimate, total_ns / len(queries)


def make_atom_index(n_atoms, values_per_row, *, is_dense):
    """Return an index over random normalized rows. Sparse rows have 50 times as many columns as values."""
    if is_dense:
        atoms = np.random.default_rng(0).random((n_atoms, values_per_row))
    else:
        atoms = random_array((n_atoms, 50 * values_per_row), density=1 / 50, format="csr", rng=0)
    normalize_rows(atoms, EXECUTOR)
    return AtomIndex(CsrView(atoms), values_per_row)


def sample_gram_matrix():
    for n_atoms, values_per_row, is_dense in product((200, 1500), (20, 200), (True, False)):
        index = make_atom_index(n_atoms, values_per_row, is_dense=is_dense)
        estimate = partial(cost_model.estimate_gram_ns, n_atoms, values_per_row, is_dense=is_dense)
        yield estimate, measure_ns(index.precompute_gram, 10**6, 100, EXECUTOR)


def sample_dictionary_query():
    for n_atoms, values_per_row, k in product((300, 3000), (20, 200), (5, 30, 100)):
        index = make_atom_index(n_atoms, values_per_row, is_dense=False)
        packed_gram = index.precompute_gram(10**6, 100, EXECUTOR)
        total_ns = measure_ns(index.solve_ridge, index.atoms, np.arange(N_QUERIES), k, 1.0, packed_gram)
        yield partial(index.estimate_query_ns, k), total_ns / N_QUERIES


# Name: (sampling function, the coefficients that it determines).
GROUPS = {
    "brute force": (sample_brute_force, "TILE_PAIR_NS TILE_DIM_NS CANDIDATE_NS CANDIDATE_DIM_NS"),
    "float32 filter": (sample_float32_filter, "FLOAT32_FILTER_DIM_NS FLOAT32_FILTER_OVERHEAD_DIMS"),
    "unfiltered scan": (
        sample_unfiltered_scan,
        "EXACT_SCAN_DIM_NS EXACT_SCAN_OVERHEAD_DIMS MINKOWSKI_SCAN_PAIR_NS MINKOWSKI_SCAN_DIM_NS "
        "UNPACKED_SCAN_PAIR_NS UNPACKED_SCAN_DIM_NS",
    ),
    "refinement": (
        sample_refinement,
        "REFINE_PAIR_NS REFINE_DIM_NS REFINE_INTEGER_POWER_DIM_NS REFINE_REAL_POWER_DIM_NS",
    ),
    "index build": (sample_index_build, "BUILD_POINT_NS BUILD_DIM_NS"),
    "tree build": (sample_tree_build, "TREE_BUILD_VALUE_LEVEL_NS"),
    "tree search": (sample_tree_search, "TREE_VISIT_NS TREE_VISIT_DIM_NS CACHE_MISS_PENALTY"),
    "unpacked assignment": (
        sample_unpacked_assignment,
        "UNPACKED_ASSIGN_POINT_NS UNPACKED_ASSIGN_VECTOR_NS UNPACKED_ASSIGN_VECTOR_DIM_NS "
        "INTEGER_CONVERSION_POINT_NS INTEGER_CONVERSION_DIM_NS",
    ),
    "packed assignment": (
        sample_packed_assignment,
        "PACKED_ASSIGN_POINT_NS PACKED_ASSIGN_DIM_NS PACKED_ASSIGN_OVERHEAD_DIMS",
    ),
    "packing": (sample_packing, "PACK_POINT_NS PACK_DIM_NS PACK_SETUP_NS"),
    "inverted lists": (
        sample_inverted_lists,
        "IVF_QUERY_NS IVF_QUERY_DIM_NS IVF_PROJECTION_NS IVF_PROBE_NS IVF_RELATIVE_TILE_COST IVF_REFINE_PAIR_NS "
        "IVF_REFINE_BYTE_NS IVF_REFINE_EMBEDDED_DIM_NS IVF_REFINE_MULTIBYTE_DIM_NS",
    ),
    "Gram matrix": (
        sample_gram_matrix,
        "DENSE_GRAM_PAIR_NS DENSE_GRAM_VALUE_NS SPARSE_GRAM_INDEX_VALUE_NS SPARSE_GRAM_PAIR_NS SPARSE_GRAM_VALUE_NS",
    ),
    "dictionary query": (
        sample_dictionary_query,
        "DICTIONARY_QUERY_NS DICTIONARY_QUERY_VALUE_NS DICTIONARY_ATOM_NS DICTIONARY_ATOM_VALUE_NS "
        "RIDGE_QUADRATIC_NS RIDGE_CUBIC_NS",
    ),
}


def fit_coefficients(samples, names):
    """Set the coefficients `names` to their best fit. Return the RMS log error before and after."""
    initial_values = np.array([getattr(cost_model, name) for name in names], float)

    def compute_residuals(log_factors):
        vars(cost_model).update(zip(names, initial_values * np.exp(log_factors), strict=True))
        log_errors = [np.log(estimate() / measured_ns) for estimate, measured_ns in samples]
        return np.append(log_errors, PRIOR_WEIGHT * log_factors)

    def compute_rms_error(log_factors):
        return np.sqrt(np.mean(compute_residuals(log_factors)[: len(samples)] ** 2))

    initial_factors = np.zeros(len(names))
    error_before = compute_rms_error(initial_factors)
    return error_before, compute_rms_error(least_squares(compute_residuals, initial_factors).x)


def main():
    print("| Operation | Typical error factor, current | Refitted | Coefficients, current -> refitted |")
    print("|" + " --- |" * 4)
    for group, (sample, coefficients) in GROUPS.items():
        if not all(word in group for word in sys.argv[1:]):
            continue
        current_values = {name: getattr(cost_model, name) for name in coefficients.split()}
        error_before, error_after = fit_coefficients(list(sample()), list(current_values))
        changes = (f"{name} {value:.3g} -> {getattr(cost_model, name):.3g}" for name, value in current_values.items())
        print(
            f"| {group} | {np.exp(error_before):.2f} | {np.exp(error_after):.2f} | {', '.join(changes)} |", flush=True
        )


if __name__ == "__main__":
    main()
