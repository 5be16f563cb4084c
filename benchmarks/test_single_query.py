"""Latency of a fitted model, with one query per call."""

import faiss
import numpy as np
import pytest
import sklearn.neighbors

from benchmarks import data
from benchmarks.searches import K, make_neighbor_check
from fastml.datasets import load_digit_files
from fastml.neighbors import NearestNeighbors


@pytest.mark.parametrize(("dataset", "n_calls"), [("digits32", 900), ("Fashion-MNIST", 100)])
def test_single_query_latency(compare_runtimes, dataset, n_calls, digit_directories):
    if dataset == "digits32":
        X, Q = (load_digit_files(directory)[0] for directory in digit_directories)
    else:
        X, Q = data.load_images(dataset)
    Q = Q[:n_calls]
    X_float32 = X.astype(np.float32)
    Q_float32 = Q.astype(np.float32)
    fastml_model = NearestNeighbors(n_neighbors=K).fit(X)
    sklearn_model = sklearn.neighbors.NearestNeighbors(n_neighbors=K, algorithm="brute").fit(X_float32)
    squared_norms = (X_float32 * X_float32).sum(axis=1)
    index = faiss.IndexFlatL2(X.shape[1])
    index.add(X_float32)

    def search_with_numpy(query):
        scores = squared_norms - 2 * (X_float32 @ query[0])
        top_k = np.argpartition(scores, K)[:K]
        return top_k[scores[top_k].argsort()]

    compare_runtimes(
        f"{n_calls} calls of one row, {dataset}",
        lambda: [fastml_model.kneighbors(query)[1][0] for query in Q[:, None]],
        {
            "faiss": lambda: [index.search(query, K)[1][0] for query in Q_float32[:, None]],
            "scikit-learn": lambda: [sklearn_model.kneighbors(query)[1][0] for query in Q_float32[:, None]],
        },
        unranked={"numpy": (lambda: [search_with_numpy(query) for query in Q_float32[:, None]], 1)},
        check=make_neighbor_check(X, Q),
        target=2,
    )
