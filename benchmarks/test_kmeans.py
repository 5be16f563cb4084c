"""Lloyd iterations from fixed initial centers, and complete fits with default parameters."""

import os
import pickle
import platform
import sys
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

import faiss
import numpy as np
import pytest
import sklearn.cluster
from scipy.sparse import csr_array

import fastml.cluster
from benchmarks import data

N_ITERATIONS = 20


def run_lloyd_with_estimator(module, X, initial_centers, **params):
    """Return the centers of `module.KMeans` after `N_ITERATIONS` iterations from `initial_centers`."""
    model = module.KMeans(len(initial_centers), init=initial_centers, n_init=1, max_iter=N_ITERATIONS, tol=0, **params)
    return model.fit(X).cluster_centers_


def run_lloyd_with_faiss(X, initial_centers):
    model = faiss.Kmeans(X.shape[1], len(initial_centers), niter=N_ITERATIONS, max_points_per_centroid=len(X))
    model.train(X, init_centroids=initial_centers)
    return model.centroids


@pytest.fixture(scope="module")
def run_lloyd_with_superkmeans():
    """A function that returns the centers of superkmeans on Fashion-MNIST. Its assignments are approximate.

    superkmeans accepts no initial centers. It samples random rows, which is how the other libraries' are chosen.
    """
    command = [Path(sys.prefix, "superkmeans/bin/python"), Path(__file__).with_name("superkmeans_server.py")]
    with Popen(command, stdin=PIPE, stdout=PIPE) as server:

        def fit_centers(n_clusters):
            pickle.dump((n_clusters, N_ITERATIONS), server.stdin)
            server.stdin.flush()
            return pickle.load(server.stdout)

        pickle.dump(data.load_images("Fashion-MNIST", "float32")[0], server.stdin)
        fit_centers(2)  # Waits until the server has loaded the data.
        yield fit_centers


def assign_labels(X, centers):
    squared_norms = (centers * centers).sum(axis=1)
    blocks = np.array_split(X, 30)
    return np.concatenate([(squared_norms - 2 * (block @ centers.T)).argmin(axis=1) for block in blocks])


def run_lloyd_with_numpy(X, centers, n_iterations=N_ITERATIONS):
    for _ in range(n_iterations):
        labels = assign_labels(X, centers)
        membership = csr_array((np.ones(len(X), X.dtype), (labels, np.arange(len(X)))), (len(centers), len(X)))
        centers = membership @ X / np.maximum(membership.sum(axis=1), 1)[:, None]
    return centers


def compute_inertia(X, centers):
    return np.square(X - centers[assign_labels(X, centers)]).sum(dtype=np.float64)


@pytest.mark.parametrize(("k", "target"), [(10, 2), (256, 3), (1024, 3)])
def test_lloyd_iterations(compare_runtimes, run_lloyd_with_superkmeans, k, target):
    X = data.load_images("Fashion-MNIST", "float32")[0]
    initial_centers = X[np.random.default_rng(0).choice(len(X), k, replace=False)]
    baselines = {
        "scikit-learn": partial(run_lloyd_with_estimator, sklearn.cluster, X, initial_centers),
        "scikit-learn elkan": partial(run_lloyd_with_estimator, sklearn.cluster, X, initial_centers, algorithm="elkan"),
        "faiss": partial(run_lloyd_with_faiss, X, initial_centers),
        "superkmeans": partial(run_lloyd_with_superkmeans, k),
    }
    if platform.machine() == "x86_64" and "FASTML_SIMD" not in os.environ:
        import sklearnex.cluster

        baselines["intelex"] = partial(run_lloyd_with_estimator, sklearnex.cluster, X, initial_centers)
    expected = compute_inertia(X, run_lloyd_with_estimator(fastml.cluster, X, initial_centers))

    def check_inertia(centers, library):
        assert compute_inertia(X, centers) == pytest.approx(expected, rel=0.05 if library == "superkmeans" else 1e-3)

    compare_runtimes(
        f"20 Lloyd iterations, Fashion-MNIST, k = {k:,}",
        partial(run_lloyd_with_estimator, fastml.cluster, X, initial_centers),
        baselines,
        unranked={"numpy": (partial(run_lloyd_with_numpy, X, initial_centers, 4), 4 / N_ITERATIONS)},
        check=check_inertia,
        target=target,
    )


@pytest.mark.parametrize(
    ("dataset", "k", "target"), [("Fashion-MNIST", 256, 8), ("1M pixels", 16, 3), ("1M pixels", 64, 3)]
)
def test_default_fit(compare_runtimes, dataset, k, target):
    X = data.load_pixels().astype(np.float32) if dataset == "1M pixels" else data.load_images(dataset, "float32")[0]
    inertias = {}

    def check_inertia(model, library):
        inertias[library] = compute_inertia(X, model.cluster_centers_)
        if dataset == "Fashion-MNIST":
            assert inertias["fastml"] <= 1.005 * inertias[library]
        return f"inertia {inertias[library]:.4g}, {model.n_iter_} iterations"

    fit_with_fastml = partial(fastml.cluster.KMeans(k, random_state=0).fit, X)
    # The numpy time excludes k-means++, and is extrapolated from 3 iterations to fastml's iteration count.
    iterate_with_numpy = partial(run_lloyd_with_numpy, X, X[:: len(X) // k][:k], 3)
    compare_runtimes(
        f"Default k-means fit, {dataset}, k = {k}",
        fit_with_fastml,
        {"scikit-learn": partial(sklearn.cluster.KMeans(k, random_state=0).fit, X)},
        unranked={"numpy iterations": (iterate_with_numpy, 3 / fit_with_fastml().n_iter_)},
        check=check_inertia,
        target=target,
        rounds=1 if dataset == "Fashion-MNIST" else 3,
    )
