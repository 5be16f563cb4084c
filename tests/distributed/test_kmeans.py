import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs

from fastml import cluster, distributed
from tests import data_generators
from tests.distributed.clusters import make_sharded_array


@pytest.mark.filterwarnings("ignore:Only")
@pytest.mark.parametrize("seed", range(len(data_generators.DATA_GENERATORS)))
def test_fit_matches_local_kmeans_from_same_initial_centers(seed):
    rng = np.random.default_rng(seed)
    X = data_generators.DATA_GENERATORS[seed](rng, 500, rng.choice([2, 20]))
    n_clusters = int(rng.choice([3, 50]))
    # Resampling with replacement duplicates centers, which leaves clusters empty.
    center_indices = rng.integers(len(X), size=n_clusters)[rng.integers(n_clusters, size=n_clusters)]
    weights = rng.integers(0, 3, len(X)) * (np.arange(len(X)) > 100) * 0.3 if seed % 2 else None
    parameters = {"init": X[center_indices], "max_iter": 8, "tol": rng.choice([0, 1e-2])}
    X_sharded = make_sharded_array(X, rng, 12 if seed % 3 else 2)

    expected = cluster.KMeans(n_clusters, **parameters).fit(X, sample_weight=weights)
    actual = distributed.KMeans(n_clusters, **parameters).fit(X_sharded, sample_weight=weights)
    assert_array_equal(actual.labels_.compute(), expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-14)
    assert actual.cluster_centers_.dtype == expected.cluster_centers_.dtype
    assert actual.n_iter_ == expected.n_iter_
    assert actual.inertia_ == pytest.approx(expected.inertia_)


@pytest.mark.parametrize("n_splits", [2, 20])
def test_kmeans_plusplus_finds_small_distant_clusters_reproducibly(n_splits):
    X, y = make_blobs([2000] * 3 + [5] * 3, centers=1000 * np.eye(6), shuffle=False, random_state=0)
    X_sharded = make_sharded_array(X, np.random.default_rng(0), n_splits)
    model = distributed.KMeans(6, random_state=0).fit(X_sharded)
    labels = model.labels_.compute()
    assert len(set(zip(y, labels, strict=True))) == len(set(labels)) == 6
    assert_array_equal(distributed.KMeans(6, random_state=0).fit_predict(X_sharded), labels)


def test_methods_give_same_results_for_dask_and_local_input():
    rng = np.random.default_rng(0)
    X = rng.random((300, 4), np.float32)
    weights = rng.random(300)
    X_sharded = make_sharded_array(X, rng)
    model = distributed.KMeans(5, init="random", n_init=2, max_iter=3, random_state=0).fit(X_sharded)
    for method in model.predict, model.transform:
        lazy_result = method(X_sharded)
        assert isinstance(lazy_result, da.Array)
        assert lazy_result.dtype == lazy_result.compute().dtype == method(X).dtype
        assert_allclose(lazy_result, method(X), rtol=1e-4)
    assert model.score(X_sharded, sample_weight=make_sharded_array(weights, rng)) == pytest.approx(
        model.score(X, None, weights)
    )
    assert model.score(X) == pytest.approx(-model.inertia_)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.labels_)
    blockwise_labels = X_sharded[1:].rechunk(100).map_blocks(model.predict, drop_axis=1, dtype=int)
    assert_array_equal(blockwise_labels, model.labels_[1:])


def test_outlier_does_not_stop_iterations_early():
    X = np.vstack([make_blobs(600, centers=10, cluster_std=1.2, random_state=0)[0], [99_999, 0]])
    model = distributed.KMeans(11, init=X[-11:]).fit(da.from_array(X, chunks=(250, 2)))
    assert model.n_iter_ == cluster.KMeans(11, init=X[-11:]).fit(X).n_iter_
    assert model.inertia_ < 1.01 * cluster.KMeans(11, init=X[-11:], tol=0).fit(X).inertia_


@pytest.mark.parametrize("max_sampled_rows", [150, 1000])
def test_canopy_count_ignores_zero_weights_and_isolates_an_outlier(monkeypatch, max_sampled_rows):
    monkeypatch.setattr("fastml.distributed._kmeans._MAX_CANOPY_ROWS", max_sampled_rows)
    X, y = make_blobs([200] * 4, centers=20 * np.eye(4), shuffle=False, random_state=0)
    X[-1] = -1e6
    y[-1] = 4
    has_weight = y != 0
    model = distributed.KMeans("canopy").fit(da.from_array(X, chunks=(150, 4)), sample_weight=has_weight)
    assert model.n_clusters_ == 4
    assert len(set(zip(y[has_weight], model.labels_.compute()[has_weight], strict=True))) == 4
