"""A local Dask cluster of worker processes, and sharded test data for it."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster


@contextmanager
def start_local_client(memory_limit=None):
    """Start two single-threaded worker processes, each with `memory_limit`, and yield their client."""
    cluster_options = {
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": memory_limit,
        # The scheduler serves health checks even without a dashboard, by default on a fixed port.
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    # LocalCluster leaves its workers' thread limits in os.environ, so restore it afterward.
    with (
        patch.dict(os.environ),
        LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def make_sharded_array(X, rng, n_splits=5):
    """Return `X` as a Dask array with `n_splits` random chunk boundaries, a one-row chunk and an empty chunk."""
    offsets = np.sort(np.append(rng.integers(2, len(X), n_splits), [0, 1, 1, len(X)]))
    row_counts = tuple(np.diff(offsets).tolist())
    return da.from_array(X, chunks=(row_counts, *X.shape[1:]))
