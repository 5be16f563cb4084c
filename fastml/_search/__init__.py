"""The exact and approximate indexes, distance matrices, and the cost model that selects among them."""

from fastml._search.assignment import CenterAssigner, assign_labels, compute_assigned_distances, compute_min_distances
from fastml._search.brute_force import BruteForceIndex
from fastml._search.duplicates import deduplicate_points
from fastml._search.index import Index
from fastml._search.index_factory import ALGORITHMS, build_index, select_index
from fastml._search.metric_names import (
    get_canonical_metric,
    is_compiled,
    is_translation_invariant,
    make_compiled_metric,
    resolve_metric,
)
from fastml._search.pairwise import compute_cluster_distance_sums, compute_distance_matrix, for_each_distance_block
from fastml._search.radius_membership import find_radius_members
from fastml._search.sparse import SparseIndex, check_int32_shape, copy_to_csr, normalize_rows

__all__ = [
    "ALGORITHMS",
    "BruteForceIndex",
    "CenterAssigner",
    "Index",
    "SparseIndex",
    "assign_labels",
    "build_index",
    "check_int32_shape",
    "compute_assigned_distances",
    "compute_cluster_distance_sums",
    "compute_distance_matrix",
    "compute_min_distances",
    "copy_to_csr",
    "deduplicate_points",
    "find_radius_members",
    "for_each_distance_block",
    "get_canonical_metric",
    "is_compiled",
    "is_translation_invariant",
    "make_compiled_metric",
    "normalize_rows",
    "resolve_metric",
    "select_index",
]
