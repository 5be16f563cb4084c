"""Approximate search. Each peer is timed at its fastest setting that is within 0.002 of the required recall.

The required recall is fastml's target or, if that is lower, the recall that fastml reaches.
"""

import time
from functools import lru_cache, partial

import numpy as np
import pytest

from benchmarks import approximate, data
from benchmarks.searches import K, search_with_numpy
from fastml._search.ivf import ListAssignment
from fastml.neighbors import ClusterIndex, NearestNeighbors

N_QUERIES = 2000
N_LATENCY_QUERIES = 500
N_NUMPY_QUERIES = 200
# The documented bound on how far the recall of new queries is below the target.
RECALL_TOLERANCE = 0.01
PEER_RECALL_TOLERANCE = 0.002
# The loader and the target speedup of each data set.
DATASETS = {
    "Fashion-MNIST, uint8": (partial(data.load_images, "Fashion-MNIST"), 3),
    "Fashion-MNIST, float32": (partial(data.load_images, "Fashion-MNIST", "float32"), 2),
    "MNIST, uint8": (partial(data.load_images, "MNIST"), 3),
    "MNIST, float32": (partial(data.load_images, "MNIST", "float32"), 2),
    "neural codes": (data.compute_neural_codes, 2),
    "sentence embeddings": (data.load_sentence_embeddings, 2),
    "clustered 1M x 128": (data.make_clustered_rows, 2),
}


@lru_cache(maxsize=1)
def sweep_peer_parameters(dataset):
    """Load `dataset`, and find each peer's Pareto frontier of recall and time."""
    load_data, _ = DATASETS[dataset]
    X, Q = load_data()
    Q = Q[:N_QUERIES]
    metric = "cosine" if dataset == "sentence embeddings" else "euclidean"
    true_neighbors = NearestNeighbors(n_neighbors=K, metric=metric).fit(X).kneighbors(Q)[1]

    def compute_recall(indices):
        return (np.asarray(indices)[:, None, :] == true_neighbors[:, :, None]).any(axis=2).mean()

    hnsw_searches, hnsw_build_seconds = approximate.make_hnsw_searches(X, Q)
    peers = {
        "LoRANN": approximate.make_lorann_searches(X, Q, metric == "cosine"),
        "FastScan": approximate.make_fast_scan_searches(X, Q),
        "HNSW": hnsw_searches,
    }
    frontiers = {peer: approximate.find_pareto_frontier(searches, compute_recall) for peer, searches in peers.items()}
    return X, Q, metric, compute_recall, frontiers, hnsw_build_seconds


@pytest.mark.parametrize(
    ("dataset", "target_recall"), [(dataset, recall) for dataset in DATASETS for recall in (0.9, 0.95, 0.99)]
)
def test_query_time_at_target_recall(compare_runtimes, dataset, target_recall):
    X, Q, metric, compute_recall, frontiers, hnsw_build_seconds = sweep_peer_parameters(dataset)
    _, target_speedup = DATASETS[dataset]
    start_time = time.perf_counter()
    model = NearestNeighbors(n_neighbors=K, metric=metric, algorithm=ClusterIndex(target_recall)).fit(X)
    fit_seconds = time.perf_counter() - start_time
    recall = compute_recall(model.kneighbors(Q)[1])
    start_time = time.perf_counter()
    for query in Q[:N_LATENCY_QUERIES, None]:
        model.kneighbors(query)
    latency_seconds = (time.perf_counter() - start_time) / N_LATENCY_QUERIES

    def check_recall(indices, library):
        if library != "fastml":
            assert compute_recall(indices) >= target_recall - (RECALL_TOLERANCE + PEER_RECALL_TOLERANCE)
            return None
        assert compute_recall(indices) >= target_recall - RECALL_TOLERANCE
        fit_note = f"fit {fit_seconds:.1f} s to HNSW's {hnsw_build_seconds:.1f}"
        return f"recall {recall:.3f}, {fit_note}, one row {1e6 * latency_seconds:.0f} µs"

    min_peer_recall = min(recall, target_recall) - PEER_RECALL_TOLERANCE
    eligible_searches = {
        peer: [search for peer_recall, _, search in frontier if peer_recall >= min_peer_recall]
        for peer, frontier in frontiers.items()
    }
    numpy_search = partial(search_with_numpy, X.astype(np.float32), Q[:N_NUMPY_QUERIES].astype(np.float32))
    compare_runtimes(
        f"{N_QUERIES:,} queries at recall {target_recall:.2f}, {dataset}",
        lambda: model.kneighbors(Q)[1],
        {peer: searches[0] for peer, searches in eligible_searches.items() if searches},
        unranked={"exact numpy": (numpy_search, N_NUMPY_QUERIES / N_QUERIES)},
        check=check_recall,
        target=target_speedup,
        charted=target_recall == 0.95,
        curves={
            "data": dataset,
            "queries": N_QUERIES,
            "recall": recall,
            "baselines": {peer: [point[:2] for point in frontier] for peer, frontier in frontiers.items()},
        },
    )


def test_list_enhancement_time(compare_runtimes):
    """Time the search for every row's neighbors, and their union with each list."""
    X = data.load_images("MNIST")[0][:20_000]
    X_float32 = X.astype(np.float32)
    index = NearestNeighbors(algorithm=ClusterIndex(n_probe=1)).fit(X).index_
    lists = ListAssignment(index.cluster_centers_, index._list_indices, index._list_offsets)

    def enhance_with_fastml():
        neighbors = NearestNeighbors(n_neighbors=K).fit(X).kneighbors(return_distance=False)
        return len(lists.add_neighbors(neighbors).point_indices)

    def enhance_with_numpy():
        neighbors = search_with_numpy(X_float32, X_float32, k=K + 1)
        rows_per_list = np.split(lists.point_indices, lists.offsets[1:-1])
        return sum(len(np.union1d(rows, neighbors[rows])) for rows in rows_per_list)

    expected_size = enhance_with_fastml()
    compare_runtimes(
        "Enhancing the lists of 20,000 MNIST rows",
        enhance_with_fastml,
        {"numpy": enhance_with_numpy},
        check=lambda total_size, library: np.testing.assert_allclose(total_size, expected_size, 1e-3),
        target=4,
        rounds=1,
    )
