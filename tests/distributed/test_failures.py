"""Invalid input, worker failures, and data that exceeds a worker's memory."""

import os
import signal

import dask
import numpy as np
import pytest
from distributed import Client, WorkerPlugin
from numpy.testing import assert_array_equal, assert_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from fastml import cluster, distributed, neighbors, tree
from tests.distributed.clusters import make_sharded_array
from tests.subprocess_utils import run_script

rng = np.random.default_rng(0)
X = rng.integers(0, 9, (600, 6)).astype(float)
y = rng.integers(3, size=600)

# Each distributed estimator, and its local equivalent.
ESTIMATOR_PAIRS = {
    "neighbors": (distributed.KNeighborsClassifier(), neighbors.KNeighborsClassifier()),
    "kmeans": (distributed.KMeans(5, init=X[:5], max_iter=9), cluster.KMeans(5, init=X[:5], max_iter=9)),
    "tree": (distributed.DecisionTreeClassifier(max_depth=7), tree.DecisionTreeClassifier(max_depth=7)),
}
# The name of a function that each estimator runs repeatedly on the workers. The keys of those tasks start with it.
TASK_PREFIXES = {"neighbors": "search_knn", "kmeans": "compute_cluster_sums", "tree": "compute_split_bitmap"}
parametrize_estimators = pytest.mark.parametrize("name", ESTIMATOR_PAIRS)


def get_error_message(function, *arguments):
    """Return the first line of the error that computing `function(*arguments)` must raise."""
    with pytest.raises((ValueError, TypeError)) as exception_info:
        dask.compute(function(*arguments))
    return str(exception_info.value).splitlines()[0]


@parametrize_estimators
def test_invalid_data_in_one_shard_raises_local_error_message(name):
    model, local_model = map(clone, ESTIMATOR_PAIRS[name])
    X_infinite = X.copy()
    X_infinite[444, 5] = np.inf
    expected = get_error_message(local_model.fit, X_infinite, y)
    assert get_error_message(model.fit, make_sharded_array(X_infinite, rng), y) == expected
    with pytest.raises(NotFittedError):
        model.predict(make_sharded_array(X, rng))

    model.fit(make_sharded_array(X, rng, 1), y)
    local_model.fit(X, y)
    for X_invalid in X_infinite, X[:, :4], X[:, 0]:
        expected = get_error_message(local_model.predict, X_invalid)
        assert get_error_message(model.predict, make_sharded_array(X_invalid, rng)) == expected


@pytest.mark.parametrize("name", ["neighbors", "tree"])
@pytest.mark.parametrize("y_invalid", [y[:-1], np.where(np.arange(600) == 444, np.nan, y), y + 0.5, None])
def test_invalid_labels_raise_local_error_message(name, y_invalid):
    model, local_model = map(clone, ESTIMATOR_PAIRS[name])
    y_sharded = None if y_invalid is None else make_sharded_array(y_invalid, rng)
    expected = get_error_message(local_model.fit, X, y_invalid)
    assert get_error_message(model.fit, make_sharded_array(X, rng), y_sharded) == expected


@parametrize_estimators
def test_score_rejects_all_zero_weights(name):
    X_sharded = make_sharded_array(X, rng, 1)
    model = clone(ESTIMATOR_PAIRS[name][0]).fit(X_sharded, y)
    with pytest.raises(ValueError, match="every sample weight is zero"):
        model.score(X_sharded, y, make_sharded_array(np.zeros(600), rng))


def test_sharded_model_raises_inside_task_and_after_client_closes(client):
    with Client(client.scheduler.address):
        X_sharded = make_sharded_array(X, rng)
        model = distributed.NearestNeighbors().fit(X_sharded)
        with pytest.raises(TypeError, match="cannot go into a task"):
            X_sharded.map_blocks(model.kneighbors, dtype=int)
    for method in model.kneighbors, model.__getstate__:
        with pytest.raises(RuntimeError, match="has closed"):
            method()


class KillWorkerPlugin(WorkerPlugin):
    """Kills the first worker that starts its third task whose key has `task_prefix`, and creates `marker_path`."""

    def __init__(self, task_prefix, marker_path):
        self.task_prefix = task_prefix
        self.marker_path = marker_path
        self.n_started_tasks = 0

    def transition(self, key, start, finish, **_):
        if finish == "executing" and str(key).startswith(self.task_prefix):
            self.n_started_tasks += 1
        if self.n_started_tasks == 3 and not self.marker_path.exists():
            self.marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)


@parametrize_estimators
def test_result_matches_local_estimator_after_worker_is_killed(name, client, tmp_path):
    model, local_model = map(clone, ESTIMATOR_PAIRS[name])
    marker_path = tmp_path / "killed"
    client.register_plugin(KillWorkerPlugin(TASK_PREFIXES[name], marker_path), name="kill_worker")
    try:
        predictions = model.fit(make_sharded_array(X, rng, 7), y).predict(X)
    finally:
        client.wait_for_workers(2, timeout=60)
        client.unregister_worker_plugin("kill_worker")
    assert marker_path.exists()
    assert_array_equal(predictions, local_model.fit(X, y).predict(X))
    if name == "tree":
        assert_equal(model.tree_.arrays, local_model.tree_.arrays)


def test_client_memory_stays_bounded_for_data_larger_than_worker_memory():
    script = """
        import dask, dask.array as da
        from fastml import distributed
        from tests.distributed.clusters import start_local_client

        def make_block(index):
            return np.random.default_rng(index).random((20_000, 100)) + 3 * (np.arange(20_000) % 2)[:, None]

        X = da.concatenate([da.from_delayed(dask.delayed(make_block)(i), (20_000, 100), float) for i in range(45)])
        y = da.arange(len(X), chunks=100_000) % 2
        with dask.config.set({"array.chunk-size": "16MB"}), start_local_client(memory_limit="700MB") as client:
            worker_pids = client.run(os.getpid)

            def run_estimators():
                print(*distributed.NearestNeighbors(n_neighbors=1).fit(X).kneighbors(make_block(44)[:2])[1].ravel())
                labels = distributed.KMeans(2, init=make_block(0)[:2], max_iter=1).fit(X).labels_
                print((labels == y).all().compute())
                print(distributed.DecisionTreeClassifier().fit(X, y).tree_.n_node_samples.tolist() == [9e5, 45e4, 45e4])

            print(X.nbytes > 700e6, measure_peak_memory(run_estimators) < 100, client.run(os.getpid) == worker_pids)
    """
    assert run_script(script) == ["880000", "880001"] + ["True"] * 5
