"""The persistent thread pool, and the executor through which one public call uses it."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from queue import SimpleQueue
from typing import Any

import joblib
import threadpoolctl

from fastml import __version__
from fastml._core.arithmetic import ceil_div

# Processes the items in range(start, stop).
Task = Callable[[int, int], object]

# joblib and Dask limit their worker processes by this variable. It is read once, as OpenMP reads it, because Dask
# also leaves it set in the parent process.
_OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()


class _ThreadLimit(threading.local):
    """The limit that threadpoolctl has set. Like OpenMP's, it applies only to the thread that set it."""

    n_threads: int | None = None


_thread_limit = _ThreadLimit()
# The main thread runs signal handlers at least this often while it waits.
_SIGNAL_POLL_SECONDS = 0.05


class _PoolController(threadpoolctl.LibController):
    """Registers the pool with threadpoolctl under the "openmp" API, which is what limits scikit-learn's threads."""

    user_api = "openmp"
    internal_api = "fastml"
    filename_prefixes = ("simd.",)
    check_symbols = ("fastml_simd_table",)

    def get_num_threads(self) -> int:
        return get_max_threads()

    def set_num_threads(self, num_threads: int) -> None:
        # threadpoolctl removes a limit by restoring the previous count, which must not become a limit itself.
        _thread_limit.n_threads = None
        if num_threads != get_max_threads():
            _thread_limit.n_threads = num_threads

    def get_version(self) -> str:
        return __version__


threadpoolctl.register(_PoolController)


@cache
def _get_cpu_count() -> int:
    return joblib.cpu_count()


def get_max_threads() -> int:
    """Return the number of cores that CPU affinity and quotas allow, capped by threadpoolctl or OMP_NUM_THREADS."""
    environment_limit = int(_OMP_NUM_THREADS) if _OMP_NUM_THREADS.isdecimal() else 0
    limit = _thread_limit.n_threads or environment_limit or _get_cpu_count()
    return max(1, min(limit, _get_cpu_count()))


class _Job:
    """A parallel loop over `range(n_items)`. Each thread takes the next chunk from a shared counter."""

    def __init__(self, executor: Executor, task: Task, n_items: int, chunk_size: int) -> None:
        self.executor = executor
        self.task: Task | None = task
        self.n_items = n_items
        self.chunk_size = chunk_size
        self.chunk_starts = itertools.count(0, chunk_size)
        self.worker_locks: list[threading.Lock] = []

    def run_chunks(self) -> None:
        """Process chunks until none is left. An exception cancels the executor."""
        try:
            while (start := next(self.chunk_starts)) < self.n_items and (task := self.task):
                self.executor.check_cancelled()
                task(start, min(start + self.chunk_size, self.n_items))
        except BaseException as error:
            self.executor.cancel(error)

    def run_on_worker(self) -> None:
        """Process chunks on a pool thread, holding a lock on which the caller can wait."""
        lock = threading.Lock()
        with lock:
            self.worker_locks.append(lock)
            self.run_chunks()

    def wait_for_workers(self) -> None:
        """Wait for the pool threads that joined, then release the task so that queued references hold no data."""
        for lock in self.worker_locks:
            with lock:
                pass
        self.task = None


class _Pool:
    """Daemon threads that are started on demand and take jobs from one queue."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discard all state. A forked child inherits none of the threads."""
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self.n_workers = 0
        self.resize_lock = threading.Lock()

    def submit_job(self, job: _Job, n_workers: int) -> None:
        """Queue `job` for `n_workers` threads, or for fewer if the system cannot start that many."""
        with self.resize_lock, suppress(RuntimeError):
            while self.n_workers < n_workers:
                threading.Thread(target=self.run_worker_loop, name="fastml", daemon=True).start()
                self.n_workers += 1
        for _ in range(min(n_workers, self.n_workers)):
            self.jobs.put(job)

    def run_worker_loop(self) -> None:
        while True:
            self.jobs.get().run_on_worker()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


class _CancelledError(Exception):
    """Unwinds a task after another thread has failed."""


class Executor:
    """Runs the parallel loops of one public call. The first exception on any thread cancels all of them."""

    def __init__(self, n_jobs: int | None = None) -> None:
        self.n_jobs = n_jobs
        self.error: BaseException | None = None
        self.update_progress: Callable[[int], object] = _ignore_progress

    @cached_property
    def n_threads(self) -> int:
        """The number of threads, the caller's included. A negative `n_jobs` follows joblib's convention."""
        if self.n_jobs is not None and self.n_jobs > 0:
            return min(self.n_jobs, _get_cpu_count())
        return max(1, get_max_threads() + 1 + (self.n_jobs or -1))

    def without_progress(self) -> Executor:
        """Return an executor with the same thread count that does not update the progress bar."""
        return Executor(self.n_threads)

    def parallel_for(self, task: Task, n_items: int, chunk_size: int) -> None:
        """Call `task(start, stop)` for each chunk of `range(n_items)`. The calling thread processes chunks too."""
        if n_items <= chunk_size:
            if n_items:
                task(0, n_items)
            return
        job = _Job(self, task, n_items, chunk_size)
        try:
            _pool.submit_job(job, min(self.n_threads, ceil_div(n_items, chunk_size)) - 1)
            job.run_chunks()
            job.wait_for_workers()
        except BaseException as error:  # KeyboardInterrupt while waiting.
            self.cancel(error)
        if self.error is not None:
            raise self.error

    def get_chunk_size(self, n_items: int, max_size: int, multiple: int = 1) -> int:
        """Return a chunk size that gives every thread the same number of chunks.

        It is at most `max_size` before it is rounded up to `multiple`.
        """
        n_chunks = ceil_div(n_items, max(1, max_size) * self.n_threads) * self.n_threads
        return ceil_div(n_items, n_chunks * multiple) * multiple

    def check_cancelled(self) -> None:
        """Raise if the call was cancelled. Long kernels call this, which on the main thread also delivers Ctrl-C."""
        if self.error is not None:
            raise _CancelledError

    def cancel(self, error: BaseException) -> None:
        """Stop all threads at their next check. `parallel_for` raises the first `error`."""
        if self.error is None:
            self.error = error

    @contextmanager
    def show_progress(self, total: int, unit: str) -> Iterator[None]:
        """Display a progress bar that `update_progress` advances."""
        from tqdm.auto import tqdm

        lock = threading.Lock()
        with tqdm(total=total, unit=unit) as bar:

            def update_progress(n_completed: int) -> None:
                with lock:
                    bar.update(n_completed)

            self.update_progress = update_progress
            yield


def run_interruptibly[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, computed on a daemon thread so that Ctrl-C interrupts the caller at once.

    This is for one library call that releases the GIL and cannot be divided. After an interrupt the call runs to
    its end in the background, so it must not write to anything that the caller still uses.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="fastml", daemon=True).start()
    except RuntimeError:  # The system cannot start another thread.
        return function(*arguments)
    while not future.done():
        wait([future], _SIGNAL_POLL_SECONDS)
    return future.result()


def _ignore_progress(n_completed: int) -> None:
    pass
