import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from sklearn.datasets import make_blobs

from fastml import distributed, neighbors
from tests import data_generators
from tests.distributed.clusters import make_sharded_array


def assert_arrays_equal(actual_arrays, expected_arrays):
    """Compute `actual_arrays`, and assert that their dtypes and values equal those of `expected_arrays`."""
    for actual, expected in zip(dask.compute(*actual_arrays), expected_arrays, strict=True):
        assert actual.dtype == expected.dtype
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("seed", range(len(data_generators.DATA_GENERATORS)))
def test_kneighbors_matches_local_estimator(seed):
    rng = np.random.default_rng(seed)
    metric = ["euclidean", "cosine", "manhattan", "hamming"][seed % 4]
    X, Q = data_generators.make_rows_and_queries(
        rng, data_generators.DATA_GENERATORS[seed], 300, 40, rng.choice([2, 20])
    )
    params = {"n_neighbors": int(rng.choice([1, 7, 150])), "metric": metric}
    has_few_shards = seed % 3 == 0
    local_model = neighbors.NearestNeighbors(**params).fit(X)
    model = distributed.NearestNeighbors(**params).fit(make_sharded_array(X, rng, 2 if has_few_shards else 12))
    assert_arrays_equal(model.kneighbors(Q), local_model.kneighbors(Q))
    assert_arrays_equal(model.kneighbors(make_sharded_array(Q, rng, 1)), local_model.kneighbors(Q))
    if has_few_shards:
        assert_arrays_equal(model.kneighbors(), local_model.kneighbors())


@pytest.mark.parametrize("query_is_train", [False, True])
def test_kneighbors_and_radius_graphs_match_local_estimator(query_is_train):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (200, 3))
    Q = None if query_is_train else rng.integers(0, 4, (30, 3))
    local_model = neighbors.NearestNeighbors().fit(X)
    model = distributed.NearestNeighbors().fit(make_sharded_array(X, rng, 1 if query_is_train else 9))
    radii = rng.uniform(0, 2, 200 if query_is_train else 30)
    for method, options in [
        ("kneighbors_graph", {"mode": "distance"}),
        ("radius_neighbors_graph", {"mode": "distance"}),
        ("radius_neighbors_graph", {"radius": radii, "sort_results": True}),
    ]:
        actual = getattr(model, method)(Q, **options)
        expected = getattr(local_model, method)(Q, **options)
        assert_arrays_equal(
            [actual.data, actual.indices, actual.indptr], [expected.data, expected.indices, expected.indptr]
        )


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_predictions_and_score_match_local_classifier(weights, n_outputs):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 3, (400, 4))
    Q = rng.integers(0, 3, (50, 4))
    # Sorted, so that no shard has every class.
    y = np.sort(rng.choice(list("abcdefg"), (400, n_outputs)), axis=0).squeeze()
    local_model = neighbors.KNeighborsClassifier(6, weights=weights).fit(X, y)
    model = distributed.KNeighborsClassifier(6, weights=weights).fit(
        make_sharded_array(X, rng), make_sharded_array(y, rng)
    )
    for queries in Q, make_sharded_array(Q, rng, 1):
        assert_arrays_equal([model.predict(queries)], [local_model.predict(Q)])
        assert_array_equal(dask.compute(model.predict_proba(queries))[0], local_model.predict_proba(Q))
    if n_outputs == 1:
        sample_weight = rng.integers(0, 3, 400)
        actual_score = model.score(make_sharded_array(X, rng, 1), make_sharded_array(y, rng), sample_weight)
        assert actual_score == pytest.approx(local_model.score(X, y, sample_weight))


@pytest.mark.parametrize("n_features", [2, 7])
def test_tied_votes_match_local_classifier_in_any_row_order(n_features):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (700, n_features))
    Q = rng.integers(0, 3, (40, n_features)) / 2
    y = rng.integers(3, size=700)
    order = np.argsort(y)
    local_model = neighbors.KNeighborsClassifier(4).fit(X, y)
    model = distributed.KNeighborsClassifier(4).fit(da.from_array(X[order], chunks=((1, 2, 397, 300), -1)), y[order])
    assert_array_equal(model.predict_proba(Q), local_model.predict_proba(Q))
    assert_array_equal(model.predict_proba(None).compute(), local_model.predict_proba(None)[order])


def test_fit_accepts_data_frames_unknown_chunk_sizes_and_sparse_shards():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 5, (200, 6)) * (rng.random((200, 6)) < 0.5)
    expected = neighbors.NearestNeighbors().fit(X).kneighbors(X)
    frame = dd.from_pandas(pd.DataFrame(X).add_prefix("x"), npartitions=3)
    model = distributed.NearestNeighbors().fit(frame)
    assert_arrays_equal(model.kneighbors(frame), expected)
    with pytest.raises(ValueError, match="same order"):
        model.kneighbors(frame[frame.columns[::-1]])
    for rows in (
        frame.to_dask_array(),
        da.from_array(X, chunks=(70, 4)),
        make_sharded_array(X, rng).map_blocks(csr_array),
        X,
    ):
        assert_arrays_equal(distributed.NearestNeighbors().fit(rows).kneighbors(X), expected)


@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_cluster_index_per_shard_meets_target_recall():
    X, Q = np.split(make_blobs(40_300, 64, centers=200, random_state=0)[0].astype(np.float32), [40_000])
    index = neighbors.ClusterIndex(0.9, n_clusters=150)
    model = distributed.NearestNeighbors(n_neighbors=10, algorithm=index)
    model.fit(da.from_array(X, chunks=((19_000, 3, 20_997), 64)))
    exact_distances = neighbors.NearestNeighbors(n_neighbors=10).fit(X).kneighbors(Q)[0]
    assert (model.kneighbors(Q)[0] <= exact_distances[:, -1:]).mean() >= 0.9
    assert [shard.model.index_.n_clusters_ > 0 for shard in dask.compute(*model._shards)] == [True, False, True]


def test_shard_search_uses_parameters_of_its_cluster_index():
    X, Q = np.split(np.random.default_rng(0).standard_normal((1100, 8)), [1000])
    index = neighbors.ClusterIndex(n_probe=1)
    expected = neighbors.NearestNeighbors(algorithm=index).fit(X).kneighbors(Q)
    assert not np.array_equal(expected, neighbors.NearestNeighbors().fit(X).kneighbors(Q))
    model = distributed.NearestNeighbors(algorithm=index).fit(da.from_array(X, chunks=-1))
    assert_arrays_equal(model.kneighbors(Q), expected)


def test_pickled_model_predicts_without_cluster():
    rng = np.random.default_rng(0)
    X = rng.random((50, 3))
    y = rng.integers(3, size=50)
    saved_model = pickle.dumps(distributed.KNeighborsClassifier().fit(make_sharded_array(X, rng), y))
    assert b"Future" not in saved_model
    with dask.config.set(scheduler="threads"):
        assert_array_equal(pickle.loads(saved_model).predict(X), neighbors.KNeighborsClassifier().fit(X, y).predict(X))


def test_distance_overflow_raises_only_for_returned_neighbors():
    X = da.from_array(np.array([[-1.7e308], [1.7e308], [1.6e308]]), chunks=1)
    model = distributed.NearestNeighbors(n_neighbors=2).fit(X)
    assert model.kneighbors([[1.7e308]])[1].tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="too large for float64"):
        model.kneighbors([[1.7e308]], 3)


def test_sharded_search_is_exact_for_large_integers_and_rejects_degrees():
    rows = 1_700_000_000_000_000_000 + np.array([[30], [10], [20], [41]])
    model = distributed.NearestNeighbors(n_neighbors=3).fit(da.from_array(rows, chunks=(2, 1)))
    assert model.kneighbors(da.from_array(rows[:1] - 29))[0].compute().tolist() == [[9, 19, 29]]
    model = distributed.NearestNeighbors(n_neighbors=1, metric="haversine").fit(da.eye(2))
    with pytest.raises(ValueError, match="Convert degrees"):
        model.kneighbors(da.full((1, 2), 48.9))[0].compute()
