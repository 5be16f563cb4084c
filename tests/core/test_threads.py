"""Thread counts, work distribution and error propagation of the thread pool."""

import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

from fastml._core.threads import Executor, run_interruptibly
from fastml.neighbors import NearestNeighbors
from tests.subprocess_utils import run_script

N_CORES = joblib.cpu_count()


@pytest.fixture(autouse=True)
def _clear_thread_limits(monkeypatch):
    """Remove the thread limits that the test process may have inherited."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("fastml._core.threads._OMP_NUM_THREADS", "")
    monkeypatch.setattr("fastml._core.threads._thread_limit.n_threads", None)


@pytest.mark.parametrize(
    ("n_jobs", "expected"), [(None, N_CORES), (-1, N_CORES), (1, 1), (10**6, N_CORES), (-(10**6), 1)]
)
def test_n_jobs_determines_thread_count(n_jobs, expected):
    assert Executor(n_jobs).n_threads == expected


def test_threadpool_limits_caps_thread_count_until_exit():
    with threadpool_limits(1):
        assert Executor().n_threads == 1
    assert Executor().n_threads == N_CORES


@pytest.mark.parametrize(("omp_num_threads", "expected"), [("1", 1), ("", N_CORES)])
def test_omp_num_threads_is_read_at_import(omp_num_threads, expected):
    script = (
        "from fastml._core.threads import Executor; os.environ['OMP_NUM_THREADS'] = '1'; print(Executor().n_threads)"
    )
    assert run_script(script, OMP_NUM_THREADS=omp_num_threads) == [str(expected)]


def test_joblib_workers_divide_cores_evenly():
    thread_counts = joblib.Parallel(2)(joblib.delayed(lambda: Executor().n_threads)() for _ in range(2))
    assert thread_counts == [max(1, N_CORES // 2)] * 2


def test_parallel_for_processes_each_item_once():
    processed_items = []
    Executor().parallel_for(lambda start, stop: processed_items.extend(range(start, stop)), 1000, 7)
    assert sorted(processed_items) == list(range(1000))


@pytest.mark.skipif(N_CORES < 2, reason="requires two cores")
def test_parallel_for_propagates_worker_exception():
    barrier = threading.Barrier(2, timeout=60)

    def task(start, stop):
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            raise KeyError("from the pool")

    with pytest.raises(KeyError, match="from the pool"):
        Executor(2).parallel_for(task, 2, 1)


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_concurrent_queries_match_sequential_query(algorithm):
    X = np.random.default_rng(0).random((6000, 12))
    model = NearestNeighbors(algorithm=algorithm).fit(X)
    with ThreadPoolExecutor(6) as pool:
        batch_indices = list(pool.map(lambda rows: model.kneighbors(rows)[1], np.split(X, 12)))
    assert_array_equal(np.concatenate(batch_indices), model.kneighbors(X)[1])


def test_threadpool_limit_applies_only_to_its_own_thread():
    with ThreadPoolExecutor(1) as pool, threadpool_limits(1, "openmp"):
        assert pool.submit(lambda: Executor().n_threads).result() == joblib.cpu_count()
        assert Executor().without_progress().n_threads == 1


def test_run_interruptibly_returns_raises_and_stops_on_interrupt():
    assert run_interruptibly(divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        run_interruptibly(divmod, 7, 0)
    script = """
        from fastml._core.threads import run_interruptibly
        print(is_interrupted(lambda: run_interruptibly(threading.Event().wait)))
    """
    assert run_script(script) == ["True"]
