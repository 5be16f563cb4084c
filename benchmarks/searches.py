"""Exact k-nearest-neighbor search in each library, at its best settings, and the check of the results.

Each search returns the indices of the `K` rows of `X` that are nearest to each row of `Q`.
"""

import os
import platform
from functools import partial

import faiss
import numpy as np
import sklearn.neighbors
import torch
from scipy.spatial.distance import cdist

import fastml.neighbors

K = 10
N_CHECKED_QUERIES = 40
QUERY_BLOCK_SIZE = 256
MAX_SCORES_PER_BLOCK = 50_000_000
# The baselines compute in float32, so they may misorder near ties.
MIN_BASELINE_ACCURACY = 0.95


def search_with_fastml(X, Q, metric="euclidean"):
    return fastml.neighbors.NearestNeighbors(n_neighbors=K, metric=metric).fit(X).kneighbors(Q)[1]


def search_with_scikit_learn(X, Q, metric="euclidean", module=sklearn.neighbors):
    return module.NearestNeighbors(n_neighbors=K, algorithm="brute", metric=metric).fit(X).kneighbors(Q)[1]


def search_with_faiss(X, Q, metric="euclidean"):
    index = faiss.IndexFlat(X.shape[1], faiss.METRIC_L1) if metric == "manhattan" else faiss.IndexFlatL2(X.shape[1])
    index.add(X)
    return index.search(Q, K)[1]


def search_with_torch(X, Q):
    X = torch.from_numpy(X)
    Q = torch.from_numpy(Q)
    squared_norms = (X * X).sum(dim=1)
    buffer = torch.empty(QUERY_BLOCK_SIZE, len(X), dtype=X.dtype)
    indices = []
    for block in Q.split(QUERY_BLOCK_SIZE):
        scores = torch.addmm(squared_norms, block, X.T, alpha=-2, out=buffer[: len(block)])
        indices.append(scores.topk(K, largest=False).indices)
    return torch.cat(indices).numpy()


def search_with_numpy(X, Q, metric="euclidean", k=K):
    squared_norms = np.einsum("ij,ij->i", X, X)
    block_size = 1 if metric == "manhattan" else max(1, min(QUERY_BLOCK_SIZE, MAX_SCORES_PER_BLOCK // len(X)))
    indices = []
    for start in range(0, len(Q), block_size):
        block = Q[start : start + block_size]
        scores = np.abs(X - block).sum(axis=1)[None] if metric == "manhattan" else squared_norms - 2 * block @ X.T
        top_k = np.argpartition(scores, k, axis=1)[:, :k]
        order = np.take_along_axis(scores, top_k, axis=1).argsort(axis=1)
        indices.append(np.take_along_axis(top_k, order, axis=1))
    return np.concatenate(indices)


BRUTE_FORCE_BASELINES = {
    "faiss": search_with_faiss,
    "scikit-learn": search_with_scikit_learn,
    "torch": search_with_torch,
}
# intelex cannot be restricted to AVX2, so it is excluded when the other libraries are.
if platform.machine() == "x86_64" and "FASTML_SIMD" not in os.environ:
    import sklearnex.neighbors

    BRUTE_FORCE_BASELINES["intelex"] = partial(search_with_scikit_learn, module=sklearnex.neighbors)


def make_neighbor_check(X, Q, metric="euclidean", query_is_train=False):
    """Return a check of neighbor indices on a sample of `Q`. All of fastml's must be exact, and 95% of a baseline's."""
    sample = np.linspace(0, len(Q) - 1, N_CHECKED_QUERIES).astype(int)
    distances = cdist(Q[sample], X, {"manhattan": "cityblock"}.get(metric, metric))
    if query_is_train:
        distances[np.arange(len(sample)), sample] = np.inf
    expected = np.sort(distances, axis=1)[:, :K]

    def check_neighbors(indices, library):
        actual = np.take_along_axis(distances, np.asarray(indices, np.int64)[sample], axis=1)
        accuracy = np.isclose(actual, expected, rtol=1e-11, atol=0).mean()
        assert accuracy >= (1 if library == "fastml" else MIN_BASELINE_ACCURACY), library

    return check_neighbors
