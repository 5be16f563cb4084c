"""Two single-threaded workers compared with two local threads. Each job starts with its rows in memory."""

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import wait
from numpy.testing import assert_array_equal

from fastml import cluster, distributed, neighbors, tree
from fastml.datasets import make_agrawal
from fastml.tree._growth.level_wise import LevelWiseGrower
from tests.distributed.clusters import start_local_client


@pytest.fixture(scope="module", autouse=True)
def client():
    with start_local_client() as client:
        yield client


def make_clustered_rows(n_rows, n_features, seed):
    rng = np.random.default_rng(seed)
    centers = np.random.default_rng(0).standard_normal((1000, n_features), np.float32)
    return centers[rng.integers(1000, size=n_rows)] + rng.standard_normal((n_rows, n_features), np.float32)


def make_agrawal_rows(n_rows, n_features, seed):
    return np.column_stack(make_agrawal(n_rows, random_state=seed)).astype(np.float32)


def make_local_and_sharded_rows(make_rows, n_rows, n_features, n_shards=4):
    """Return the same generated rows as a local array, and as a Dask array that is persisted on the workers."""
    shard_arguments = [(n_rows // n_shards, n_features, seed) for seed in range(1, n_shards + 1)]
    parts = [
        da.from_delayed(dask.delayed(make_rows)(*arguments), arguments[:2], np.float32) for arguments in shard_arguments
    ]
    shards = da.concatenate(parts).persist()
    wait(shards)
    return np.concatenate([make_rows(*arguments) for arguments in shard_arguments]), shards


def measure_bytes_sent(call, *arguments):
    """Return the bytes sent during `call` on the loopback interface, which the client, scheduler and workers use."""
    initial_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    call(*arguments)
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - initial_bytes


def compare_with_local(compare_runtimes, job, run, shards, local_arguments, note, **report_options):
    """Time `run(distributed, shards)` against `run(*local_arguments)`, and check that their results are equal."""
    results = []

    def check_result(result, name):
        results.append(result)
        assert_array_equal(result, results[0])
        return note if name == "fastml" else None

    baselines = {"two local threads": lambda: run(*local_arguments)}
    compare_runtimes(
        f"Two workers: {job}",
        lambda: run(distributed, shards),
        baselines,
        check=check_result,
        rounds=2,
        charted=False,
        **report_options,
    )


def test_search(compare_runtimes):
    X, shards = make_local_and_sharded_rows(make_clustered_rows, 1_000_000, 128)
    queries = make_clustered_rows(10_000, 128, 9)

    def find_neighbors(module, rows):
        return module.NearestNeighbors(n_neighbors=10).fit(rows).kneighbors(queries)[1]

    model = distributed.NearestNeighbors(n_neighbors=10).fit(shards)
    bytes_per_query = measure_bytes_sent(model.kneighbors, queries) / len(queries)
    del model  # Releases the index on the workers.
    job = "10,000 queries, 1M x 128"
    note = f"{bytes_per_query:,.0f} bytes per query"
    compare_with_local(compare_runtimes, job, find_neighbors, shards, (neighbors, X), note, target=0.77)


def test_k_means(compare_runtimes):
    X, shards = make_local_and_sharded_rows(make_clustered_rows, 1_000_000, 128)

    def fit(module, rows, max_iter=20):
        return module.KMeans(256, init=X[:256], max_iter=max_iter, tol=0).fit(rows).labels_

    # Traffic per iteration is independent of the row count, and Dask is less likely to move a small shard.
    subsample = shards[::10].persist()
    wait(subsample)
    short_fit_bytes = measure_bytes_sent(fit, distributed, subsample, 2)
    long_fit_bytes = measure_bytes_sent(fit, distributed, subsample, 12)
    bytes_per_iteration = (long_fit_bytes - short_fit_bytes) / 10
    job = "20 Lloyd iterations, 1M x 128, k = 256"
    note = f"{bytes_per_iteration / 1e6:.1f} MB per iteration"
    compare_with_local(compare_runtimes, job, fit, shards, (cluster, X), note, target=0.67)


def test_tree(compare_runtimes, monkeypatch):
    X, shards = make_local_and_sharded_rows(make_agrawal_rows, 2_000_000, 10)

    def fit(module, rows, **parameters):
        model = module.DecisionTreeClassifier(max_depth=12, **parameters)
        return model.fit(rows[:, :9], rows[:, 9].astype(np.uint8)).tree_.threshold

    growth_bytes = []
    split_levels = LevelWiseGrower.split_levels

    def split_levels_and_record_bytes(*arguments):
        growth_bytes.append(measure_bytes_sent(split_levels, *arguments))

    with monkeypatch.context() as patch:
        patch.setattr(LevelWiseGrower, "split_levels", split_levels_and_record_bytes)
        fit(distributed, shards)
    job = "a tree, Agrawal 2M rows, depth 12"
    note = f"{growth_bytes[0] / 12e6:.1f} MB per level"
    unranked = {"local flags": (lambda: fit(tree, X, algorithm="flags"), 1)}
    compare_with_local(compare_runtimes, job, fit, shards, (tree, X), note, target=None, unranked=unranked)
