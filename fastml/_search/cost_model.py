"""Estimated running times, in nanoseconds, by which every choice of algorithm is made.

Exact results do not depend on these estimates. `make bench-cost-model` refits the coefficients on this processor.
"""

import math

import numpy as np

from fastml._core.arithmetic import ceil_div
from fastml._kernels.core import simd
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points

# The int8 tile, for one pair, with AVX-512 VNNI.
TILE_PAIR_NS = 0.045
TILE_DIM_NS = 0.002
# The cost of a tile with each instruction set, relative to the scalar code around it.
RELATIVE_TILE_COST = {"amx": 1, "avx512_vnni": 1, "avx_vnni": 1.6, "avx2": 2, "arm_dotprod": 2}
BASELINE_RELATIVE_TILE_COST = 4
# The number of int8 dimensions that cost as much as one float32 dimension.
FLOAT32_L2_DIM_RATIO = 4
FLOAT32_OTHER_DIM_RATIO = 7.75


def estimate_tile_ns(n_points: float, n_dims: float) -> float:
    """Estimate the time of the int8 tile for one query and `n_points` points."""
    relative_cost = RELATIVE_TILE_COST.get(simd.get_instruction_set(), BASELINE_RELATIVE_TILE_COST)
    return n_points * (TILE_PAIR_NS + TILE_DIM_NS * n_dims) * relative_cost


FLOAT32_FILTER_DIM_NS = 0.008
FLOAT32_FILTER_OVERHEAD_DIMS = 4


def estimate_float32_filter_ns(metric: Metric) -> float:
    """Estimate the time of the float32 filter for one pair."""
    return FLOAT32_FILTER_DIM_NS * (metric.n_dims + FLOAT32_FILTER_OVERHEAD_DIMS)


# Per vector of pairs.
EXACT_SCAN_DIM_NS = 0.2
EXACT_SCAN_OVERHEAD_DIMS = 8
MINKOWSKI_SCAN_PAIR_NS = 10
MINKOWSKI_SCAN_DIM_NS = 1


def estimate_exact_scan_ns(metric: Metric) -> float:
    """Estimate the time of the packed exact scan for one pair."""
    if metric.name == "minkowski":
        return MINKOWSKI_SCAN_PAIR_NS + MINKOWSKI_SCAN_DIM_NS * metric.n_dims
    return EXACT_SCAN_DIM_NS * (metric.n_dims + EXACT_SCAN_OVERHEAD_DIMS) / simd.get_float64_lanes()


REFINE_PAIR_NS = 25
REFINE_DIM_NS = 0.25
REFINE_INTEGER_POWER_DIM_NS = 1
REFINE_REAL_POWER_DIM_NS = 8
# Packing one point costs about as much as this many refinements.
REFINEMENTS_PER_PACKED_POINT = 2


def estimate_refine_ns(metric: Metric) -> float:
    """Estimate the time to compute the exact distance of one pair that passed a filter."""
    if metric.name != "minkowski":
        dim_ns = REFINE_DIM_NS
    else:
        dim_ns = REFINE_INTEGER_POWER_DIM_NS if metric.p.is_integer() else REFINE_REAL_POWER_DIM_NS
    return REFINE_PAIR_NS + metric.n_dims * dim_ns


UNPACKED_SCAN_PAIR_NS = 4
UNPACKED_SCAN_DIM_NS = 0.15
# Packing a point for the exact scan costs as much as scanning it unpacked for this many queries.
MAX_UNPACKED_QUERIES = 3


def estimate_unfiltered_ns(metric: Metric, n_queries: int) -> float:
    """Estimate the time to compute the exact distances from one point to `n_queries` queries."""
    read_ns = min(n_queries, MAX_UNPACKED_QUERIES) * (UNPACKED_SCAN_PAIR_NS + UNPACKED_SCAN_DIM_NS * metric.n_dims)
    return read_ns + n_queries * estimate_exact_scan_ns(metric)


BUILD_POINT_NS = 50
BUILD_DIM_NS = 0.7


def estimate_build_ns(metric: Metric) -> float:
    """Estimate the time per point to select and build an index."""
    return BUILD_POINT_NS + BUILD_DIM_NS * metric.n_dims


CANDIDATE_NS = 17
CANDIDATE_DIM_NS = 1 / 6
# A scan in arbitrary order accepts about (k + 3) log2(1 + n / (15 k + 100)) candidates that a tree never visits.
EXTRA_CANDIDATES = 3
WARMUP_POINTS_PER_NEIGHBOR = 15
WARMUP_POINTS = 100


def estimate_brute_force_query_ns(points: Points, k: int) -> float:
    """Estimate the time of a filtered brute-force search for one query's `k` nearest points."""
    metric = points.metric
    if not metric.has_euclidean_norm:
        int8_dims = metric.n_dims * FLOAT32_OTHER_DIM_RATIO
    else:
        int8_dims = metric.n_dims * (1 if simd.has_int8_kernels() else FLOAT32_L2_DIM_RATIO)
    n_doublings = math.log2(1 + points.n_points / (WARMUP_POINTS_PER_NEIGHBOR * k + WARMUP_POINTS))
    candidate_ns = CANDIDATE_NS + CANDIDATE_DIM_NS * metric.n_dims
    return estimate_tile_ns(points.n_points, int8_dims) + (k + EXTRA_CANDIDATES) * candidate_ns * n_doublings


TREE_BUILD_VALUE_LEVEL_NS = 0.4


def estimate_tree_build_ns(points: Points) -> float:
    """Estimate the time to build a k-d tree."""
    return points.n_points * points.metric.n_dims * TREE_BUILD_VALUE_LEVEL_NS * math.log2(points.n_points)


TREE_VISIT_NS = 0.3
TREE_VISIT_DIM_NS = 0.085
# Beyond this many values, each doubling of the tree adds `CACHE_MISS_PENALTY` to the relative cost of a visit.
CACHED_TREE_VALUES = 300_000
CACHE_MISS_PENALTY = 0.2


def estimate_tree_visit_ns(points: Points) -> float:
    """Estimate the time of a tree search to visit one point or bounding box."""
    n_dims = points.metric.n_dims
    cache_factor = 1 + CACHE_MISS_PENALTY * math.log2(1 + points.n_points * n_dims / CACHED_TREE_VALUES)
    return (TREE_VISIT_NS + TREE_VISIT_DIM_NS * n_dims) * cache_factor


UNPACKED_ASSIGN_POINT_NS = 4
UNPACKED_ASSIGN_VECTOR_NS = 1.5
UNPACKED_ASSIGN_VECTOR_DIM_NS = 0.17
INTEGER_CONVERSION_POINT_NS = 5
INTEGER_CONVERSION_DIM_NS = 0.1


def estimate_unpacked_assign_ns(points: Points, n_centers: int) -> float:
    """Estimate the time to find the nearest of `n_centers` centers to one unpacked point."""
    dtype = points.array.dtype
    n_dims = points.metric.n_dims
    n_vectors = ceil_div(n_centers, simd.get_float64_lanes() * (2 if dtype == np.float32 else 1))
    conversion_ns = 0 if dtype.kind == "f" else INTEGER_CONVERSION_POINT_NS + INTEGER_CONVERSION_DIM_NS * n_dims
    vector_ns = UNPACKED_ASSIGN_VECTOR_NS + UNPACKED_ASSIGN_VECTOR_DIM_NS * n_dims
    return UNPACKED_ASSIGN_POINT_NS + conversion_ns + n_vectors * vector_ns


PACKED_ASSIGN_POINT_NS = 5.5
PACKED_ASSIGN_DIM_NS = 0.02
# Selecting the nearest center from a tile's sums costs as much as this many more dimensions.
PACKED_ASSIGN_OVERHEAD_DIMS = 50


def estimate_packed_assign_ns(points: Points, n_centers: int) -> float:
    """Estimate the time to find the nearest of `n_centers` centers to one packed point."""
    n_dims = points.metric.n_dims
    tile_ns = estimate_tile_ns(n_centers, n_dims + PACKED_ASSIGN_OVERHEAD_DIMS)
    return PACKED_ASSIGN_POINT_NS + PACKED_ASSIGN_DIM_NS * n_dims + tile_ns


PACK_POINT_NS = 15
PACK_DIM_NS = 0.4
PACK_SETUP_NS = 200_000


def estimate_pack_ns(points: Points) -> float:
    """Estimate the time per point to choose an encoding and pack `points`."""
    return PACK_POINT_NS + PACK_DIM_NS * points.metric.n_dims + PACK_SETUP_NS / points.n_points


# A tree over the centers assigns points faster than tiles do above a center count that grows with the dimension.
MAX_CENTER_TREE_DIMS = 8
MIN_TREE_CENTERS = 400
MIN_TREE_CENTERS_PER_DIM = 80


def is_center_tree_faster(n_centers: int, n_dims: int) -> bool:
    """Return whether one assignment pass is faster with a k-d tree over the centers than with tiles."""
    return n_dims <= MAX_CENTER_TREE_DIMS and n_centers > MIN_TREE_CENTERS + MIN_TREE_CENTERS_PER_DIM * n_dims


IVF_QUERY_NS = 300
IVF_QUERY_DIM_NS = 0.5
IVF_PROJECTION_NS = 60
IVF_PROBE_NS = 50
# Lists are short, so their tiles are partly empty.
IVF_RELATIVE_TILE_COST = 1.3
IVF_REFINE_PAIR_NS = 35
IVF_REFINE_BYTE_NS = 0.035
IVF_REFINE_EMBEDDED_DIM_NS = 0.3
IVF_REFINE_MULTIBYTE_DIM_NS = 0.06


def estimate_ivf_query_ns(
    points: Points, n_components: int | None, n_scanned: float, n_probe: int, shortlist_size: int
) -> float:
    """Estimate the time of one query that scans `n_scanned` codes in `n_probe` lists and refines a shortlist.

    `n_components` is the dimension of the codes, or None if the points are not projected.
    """
    n_dims = points.metric.n_dims
    itemsize = points.array.itemsize
    projection_ns = 0 if n_components is None else estimate_tile_ns(n_components, n_dims) + IVF_PROJECTION_NS
    scan_ns = IVF_RELATIVE_TILE_COST * estimate_tile_ns(n_scanned, n_components or n_dims) + IVF_PROBE_NS * n_probe
    dim_ns = IVF_REFINE_EMBEDDED_DIM_NS if points.metric.has_embedding else IVF_REFINE_MULTIBYTE_DIM_NS * (itemsize > 1)
    refine_ns = IVF_REFINE_PAIR_NS + IVF_REFINE_BYTE_NS * itemsize * n_dims + dim_ns * n_dims
    return IVF_QUERY_NS + IVF_QUERY_DIM_NS * n_dims + projection_ns + scan_ns + shortlist_size * refine_ns


DENSE_GRAM_PAIR_NS = 5
DENSE_GRAM_VALUE_NS = 0.15
SPARSE_GRAM_INDEX_VALUE_NS = 10
SPARSE_GRAM_PAIR_NS = 1
SPARSE_GRAM_VALUE_NS = 0.015


def estimate_gram_ns(n_atoms: int, values_per_row: float, *, is_dense: bool) -> float:
    """Estimate the time to compute the dot products of all pairs of `n_atoms` rows."""
    n_pairs = n_atoms * n_atoms / 2
    if is_dense:
        return n_pairs * (DENSE_GRAM_PAIR_NS + DENSE_GRAM_VALUE_NS * values_per_row)
    indexing_ns = n_atoms * values_per_row * SPARSE_GRAM_INDEX_VALUE_NS
    return indexing_ns + n_pairs * (SPARSE_GRAM_PAIR_NS + SPARSE_GRAM_VALUE_NS * values_per_row)


# Reading one entry of a precomputed Gram matrix, and the fixed cost of precomputing one.
GRAM_LOOKUP_NS = 1
GRAM_SETUP_NS = 10_000

DICTIONARY_QUERY_NS = 500
DICTIONARY_QUERY_VALUE_NS = 5
DICTIONARY_ATOM_NS = 0.5
DICTIONARY_ATOM_VALUE_NS = 0.02
RIDGE_QUADRATIC_NS = 4
RIDGE_CUBIC_NS = 0.05
# The lasso over all atoms repeats the search and the solve about this many times.
LASSO_RELATIVE_COST = 20


def estimate_dictionary_query_ns(n_atoms: int, values_per_row: float, dictionary_size: int) -> float:
    """Estimate the time to select `dictionary_size` of `n_atoms` rows for one query and solve a ridge system."""
    size = min(dictionary_size, n_atoms)
    search_ns = n_atoms * (DICTIONARY_ATOM_NS + DICTIONARY_ATOM_VALUE_NS * values_per_row)
    solve_ns = size**2 * (RIDGE_QUADRATIC_NS + RIDGE_CUBIC_NS * size)
    return DICTIONARY_QUERY_NS + DICTIONARY_QUERY_VALUE_NS * values_per_row + search_ns + solve_ns
