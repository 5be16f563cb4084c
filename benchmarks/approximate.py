"""The baselines of ClusterIndex, and the parameter sweep that finds their fastest settings for each recall.

A search is a function without arguments that returns the neighbor indices of all queries. A series is a list of
searches of increasing cost. Each baseline provides a list of series for each index that it builds.
"""

import math
import time
from functools import partial
from typing import NamedTuple

import faiss
import lorann
import numpy as np

from benchmarks.searches import K
from fastml._core.arithmetic import ceil_div

N_PROBE_VALUES = sorted({round(1.2**power) for power in range(32)})
SHORTLIST_SIZES = (10, 12, 15, 20, 26, 35, 50, 75, 120, 200)
EF_SEARCH_VALUES = [round(8 * 1.15**power) for power in range(30)]
HNSW_LINKS = 16
MAX_TRAINING_ROWS = 100_000
# Larger datasets get one LoRANN index, without dimensionality reduction.
MAX_ROWS_FOR_REDUCED_LORANN = 500_000

# A series ends above this recall, or when one step gains less than MIN_RECALL_GAIN.
MAX_RECALL = 0.995
MIN_RECALL_GAIN = 0.0003
# It also ends when a search with a recall of at least HIGH_RECALL is faster by more than DOMINATION_RATIO.
HIGH_RECALL = 0.993
DOMINATION_RATIO = 1.2


class OperatingPoint(NamedTuple):
    recall: float
    seconds: float
    search: partial


def list_code_dimensions(X):
    """Return the two largest candidate dimensionalities of the compressed rows of `X`."""
    n_features = X.shape[1]
    dimensions = [n_dims for n_dims in (64, 128, 256) if n_features / 13 < n_dims < n_features]
    if n_features < 400:
        dimensions.append(n_features)
    return dimensions[-2:]


def make_lorann_searches(X, Q, cosine):
    """Yield the series of each LoRANN index over `X`: one per shortlist size, with increasing probe counts."""
    n_lists = round(math.sqrt(len(X)))
    for n_dims in list_code_dimensions(X) if len(X) < MAX_ROWS_FOR_REDUCED_LORANN else [X.shape[1]]:
        index = lorann.LorannIndex(X, n_lists, n_dims, distance=lorann.IP if cosine else lorann.L2)
        index.build()
        yield [
            [partial(index.search, Q, K, n_probe, shortlist_size) for n_probe in N_PROBE_VALUES if n_probe**2 < len(X)]
            for shortlist_size in SHORTLIST_SIZES
        ]


def make_fast_scan_searches(X, Q):
    """Yield the series of each faiss FastScan index over `X`: one per shortlist size, with increasing probe counts."""
    refinement = "Refine(SQ8_direct)" if X.dtype == np.uint8 else "RFlat"
    X = X.astype(np.float32)
    Q = Q.astype(np.float32)
    n_lists = round(math.sqrt(len(X)))

    def search_index(index, n_probe, shortlist_size):
        index.k_factor = shortlist_size / K
        faiss.extract_index_ivf(index).nprobe = n_probe
        return index.search(Q, K)[1]

    for n_dims in list_code_dimensions(X):
        for n_subquantizers in n_dims, n_dims // 2:
            index = faiss.index_factory(X.shape[1], f"PCAR{n_dims},IVF{n_lists},PQ{n_subquantizers}x4fs,{refinement}")
            index.train(X[:: ceil_div(len(X), MAX_TRAINING_ROWS)])
            index.add(X)
            yield [
                [partial(search_index, index, n_probe, shortlist_size) for n_probe in N_PROBE_VALUES]
                for shortlist_size in SHORTLIST_SIZES
            ]


def make_hnsw_searches(X, Q):
    """Return the series of one faiss HNSW index over `X`, and its build time in seconds."""
    X = X.astype(np.float32)
    Q = Q.astype(np.float32)
    start = time.perf_counter()
    index = faiss.IndexHNSWFlat(X.shape[1], HNSW_LINKS)
    index.add(X)
    build_seconds = time.perf_counter() - start

    def search_index(ef_search):
        index.hnsw.efSearch = ef_search
        return index.search(Q, K)[1]

    series = [partial(search_index, ef_search) for ef_search in EF_SEARCH_VALUES]
    return [[series]], build_seconds


def find_pareto_frontier(series_by_index, compute_recall):
    """Time the searches in `series_by_index`, and return the Pareto-optimal operating points, fastest first."""
    points = []
    for index_series in series_by_index:
        for series in index_series:
            previous_recall = 0
            for search in series:
                start = time.perf_counter()
                indices = search()
                seconds = time.perf_counter() - start
                recall = compute_recall(indices)
                points.append(OperatingPoint(recall, seconds, search))
                is_dominated = any(
                    point.recall >= HIGH_RECALL and DOMINATION_RATIO * point.seconds < seconds for point in points
                )
                if recall > MAX_RECALL or 0 < recall - previous_recall < MIN_RECALL_GAIN or is_dominated:
                    break
                previous_recall = recall
    optimal_points = []
    for point in sorted(points, key=lambda point: point.seconds):
        if not optimal_points or point.recall > optimal_points[-1].recall:
            optimal_points.append(point)
    return optimal_points
