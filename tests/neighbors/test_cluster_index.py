import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from fastml._core.threads import Executor
from fastml._kernels.core import simd
from fastml._search.index import SearchParameters
from fastml._search.ivf import validation_set
from fastml.neighbors import ClusterIndex, KNeighborsClassifier, KNeighborsTransformer, NearestNeighbors
from tests import data_generators, reference
from tests.real_data import get_shared_path, load_fashion_mnist
from tests.subprocess_utils import run_script

requires_int8 = pytest.mark.skipif(not simd.has_int8_kernels(), reason="the search is exact without int8 kernels")


def make_low_rank_data(rng, n_rows, n_features):
    """Return noisy clusters in a 12-dimensional subspace, which resemble real data."""
    centers = 2 * rng.standard_normal((60, 12))
    latent_rows = centers[rng.integers(60, size=n_rows)] + rng.standard_normal((n_rows, 12))
    rows = latent_rows @ rng.standard_normal((12, n_features))
    return (rows + 0.5 * rng.standard_normal((n_rows, n_features))).astype(np.float32)


def make_duplicated_data(rng, n_rows, n_features):
    """Return low-rank rows, a few of which have very many duplicates."""
    n_distinct = n_rows // 2
    distinct_rows = make_low_rank_data(rng, n_distinct, n_features)
    return distinct_rows[(n_distinct * rng.random(n_rows) ** 6).astype(int)]


def make_outlier_data(rng, n_rows, n_features):
    """Return low-rank rows far from the origin, of which every 400th is scaled by up to 1e59."""
    X = make_low_rank_data(rng, n_rows, n_features).astype(np.float64) + 1e9
    X[::400] *= 10.0 ** rng.integers(1, 60, (len(X[::400]), 1))
    return X


def measure_recall(model, X, Q, k):
    """Return the recall of `model`, after asserting that neighbors are distinct, sorted and at exact distances."""
    distances, indices = model.kneighbors(Q, k)
    assert (np.diff(np.sort(indices), axis=1) > 0).all()
    assert (np.diff(distances, axis=1) >= 0).all()
    queries = X if Q is None else Q
    for query, query_distances, neighbors in zip(queries[:20], distances, indices, strict=False):
        assert_array_equal(
            query_distances, reference.compute_distances([query], X[neighbors], model.effective_metric_)[0]
        )
    true_neighbors = NearestNeighbors(metric=model.metric).fit(X).kneighbors(Q, k)[1]
    return (indices[:, None] == true_neighbors[:, :, None]).any(axis=2).mean()


parametrize_targets = pytest.mark.parametrize(
    ("target_recall", "k", "metric"), [(0.9, 1, "euclidean"), (0.95, 10, "cosine"), (0.99, 30, "euclidean")]
)
parametrize_data = pytest.mark.parametrize(
    "make_data",
    [
        make_low_rank_data,
        make_duplicated_data,
        make_outlier_data,
        data_generators.make_gaussian,
        data_generators.make_mixed_scales,
    ],
)


@requires_int8
@parametrize_targets
@parametrize_data
def test_approximate_search_meets_target_recall_on_new_queries(make_data, target_recall, k, metric, monkeypatch):
    # On several of these data sets, the tuner would otherwise select exact search, whose recall is trivially 1.
    monkeypatch.setattr(validation_set, "estimate_exact_query_ns", lambda *_: np.inf)
    Q, X = np.split(make_data(np.random.default_rng(k), 14_000, 72), [2000])
    model = NearestNeighbors(n_neighbors=k, metric=metric, algorithm=ClusterIndex(target_recall)).fit(X)
    assert 0 < model.index_.n_probe_ < model.index_.n_clusters_
    assert model.index_.recall_ >= target_recall
    with monkeypatch.context() as patch:
        # Any fallback to exact search at query time now raises.
        patch.setattr(model._index, "exact_index", None)
        assert measure_recall(model, X, Q, k) >= target_recall - 0.01
    assert measure_recall(model, X, Q[:200], k + 1) == 1


@parametrize_targets
@parametrize_data
def test_index_selected_by_cost_meets_target_recall_on_new_queries(make_data, target_recall, k, metric):
    Q, X = np.split(make_data(np.random.default_rng(k), 14_000, 72), [2000])
    model = NearestNeighbors(n_neighbors=k, metric=metric, algorithm=ClusterIndex(target_recall)).fit(X)
    assert model.index_.recall_ >= target_recall
    assert measure_recall(model, X, Q, k) >= target_recall - 0.01
    assert measure_recall(model, X, Q[:200], k + 1) == 1


@pytest.mark.parametrize("k", [1, 5])
@pytest.mark.parametrize("n_duplicates", [2, 7, 30])
def test_recall_meets_target_with_duplicate_training_rows(k, n_duplicates):
    Q, X = np.split(make_low_rank_data(np.random.default_rng(0), 6000, 72), [2000])
    X = X.repeat(n_duplicates, axis=0)
    model = NearestNeighbors(n_neighbors=k, algorithm=ClusterIndex()).fit(X)
    assert measure_recall(model, X, Q, k) >= 0.94


@pytest.mark.parametrize("enhance", [False, True])
def test_queries_are_accurate_and_reproducible_on_each_instruction_set(instruction_set, enhance):
    Q, X = np.split(make_low_rank_data(np.random.default_rng(0), 9000, 100), [1000])
    model = NearestNeighbors(algorithm=ClusterIndex(0.9, enhance=enhance)).fit(X)
    assert (model.index_.scan_fraction(Q) < 0.2) == simd.has_int8_kernels()
    for queries, k in (Q, 5), (Q, 2), (None, 5):
        assert measure_recall(model, X, queries, k) >= 0.89
    assert not (model.kneighbors()[1] == np.arange(len(X))[:, None]).any()
    assert (model.radius_neighbors_graph(Q, 25) != NearestNeighbors().fit(X).radius_neighbors_graph(Q, 25)).nnz == 0
    expected = model.kneighbors(Q)
    assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(Q), expected)
    assert_array_equal(np.hstack([model.kneighbors(query[None]) for query in Q[:50]]), np.array(expected)[:, :50])
    assert_array_equal(model.set_params(n_jobs=1).kneighbors(Q), expected)


def test_search_parameters_apply_to_one_call_only():
    Q, X = np.split(make_low_rank_data(np.random.default_rng(0), 1200, 20), [200])
    model = NearestNeighbors(algorithm=ClusterIndex(n_probe=1)).fit(X)
    approximate = model.kneighbors(Q)
    exact = NearestNeighbors().fit(X).kneighbors(Q)
    assert not np.array_equal(approximate, exact)
    for params in None, SearchParameters(model.index_.n_clusters_):
        assert_array_equal(model._index.search_knn(Q, 5, Executor(), params=params), exact)
        assert_array_equal(model.kneighbors(Q), approximate)


def test_model_loaded_on_another_instruction_set_meets_target_recall(instruction_set):
    Q, X = np.split(make_low_rank_data(np.random.default_rng(0), 7000, 64), [1000])
    simd.set_instruction_set(simd.list_instruction_sets()[0])
    saved_model = pickle.dumps(NearestNeighbors(algorithm=ClusterIndex(0.9)).fit(X))
    simd.set_instruction_set(instruction_set)
    assert measure_recall(pickle.loads(saved_model), X, Q, 5) >= 0.89


@requires_int8
def test_fashion_mnist_meets_target_recall_with_small_scan_fraction():
    X = load_fashion_mnist("train")[0]
    Q = load_fashion_mnist("t10k")[0][:2000]
    model = NearestNeighbors(n_neighbors=10, algorithm=ClusterIndex()).fit(X)
    assert measure_recall(model, X, Q, 10) >= 0.94
    assert model.index_.scan_fraction(Q) < 0.05


def search_reference_lists(X, Q, centers, k, n_probe, enhance, metric):
    """Yield each query's `k` nearest rows in its `n_probe` nearest lists, or in more if those hold fewer than `k`."""
    labels = reference.compute_distances(X, centers, metric).argmin(axis=1)
    lists = [set(np.flatnonzero(labels == list_index)) for list_index in range(len(centers))]
    if enhance:
        neighbors = reference.select_nearest(reference.compute_distances(X, X, metric), k, query_is_train=True)[1]
        lists = [rows | set(neighbors[sorted(rows)].ravel()) for rows in lists]
    probe_orders = np.argsort(reference.compute_distances(Q, centers, metric), kind="stable")
    for query, probe_order in zip(Q, probe_orders, strict=True):
        candidates = set()
        for rank, list_index in enumerate(probe_order):
            if rank < n_probe or len(candidates) < k:
                candidates |= lists[list_index]
        rows = np.array(sorted(candidates))
        yield rows[reference.select_nearest(reference.compute_distances([query], X[rows], metric), k)[1][0]]


@pytest.mark.parametrize("enhance", [False, True])
@pytest.mark.parametrize(("n_clusters", "n_probe", "k"), [("canopy", 1, 5), (12, 3, 40), (60, 1, 9)])
@pytest.mark.parametrize(
    ("make_data", "n_features", "metric"),
    [
        (make_low_rank_data, 30, "cosine"),
        (data_generators.make_small_integers, 14, "euclidean"),
        (data_generators.make_large_offset, 3, "euclidean"),
    ],
)
def test_fixed_n_probe_matches_reference(
    instruction_set, make_data, n_features, metric, n_clusters, n_probe, k, enhance
):
    Q, X = np.split(make_data(np.random.default_rng(k), 360, n_features), [60])
    index = ClusterIndex(n_clusters=n_clusters, n_probe=n_probe, enhance=enhance)
    model = NearestNeighbors(n_neighbors=k, metric=metric, algorithm=index).fit(X)
    expected = search_reference_lists(X, Q, model.index_.cluster_centers_, k, n_probe, enhance, metric)
    assert_array_equal(model.kneighbors(Q)[1], list(expected))


def test_usps_accuracy_with_canopy_lists_matches_known_values():
    usps = np.load(get_shared_path("images/usps.npz"))
    for enhance, expected_accuracy in (False, 0.905), (True, 0.928):
        index = ClusterIndex(n_clusters="canopy", n_probe=1, enhance=enhance)
        model = KNeighborsClassifier(algorithm=index).fit(usps["X_train"], usps["y_train"])
        assert model.score(usps["X_test"], usps["y_test"]) == pytest.approx(expected_accuracy, abs=0.015)
        assert model.index_.scan_fraction(usps["X_test"]) < 0.13


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "index", [ClusterIndex(), ClusterIndex(n_probe=1), ClusterIndex(n_clusters="canopy", n_probe=9, enhance=True)]
)
@pytest.mark.parametrize("X", [np.ones((1, 3)), np.eye(2), np.ones((3000, 20)), np.eye(40)])
def test_kneighbors_returns_every_row_when_k_equals_n_samples(index, X):
    indices = NearestNeighbors(n_neighbors=1, algorithm=index).fit(X).kneighbors(X[:2], len(X))[1]
    assert_array_equal(np.sort(indices[0]), np.arange(len(X)))


def test_cluster_index_supports_grid_search_and_is_cloned_by_fit():
    X = make_low_rank_data(np.random.default_rng(0), 500, 20)
    y = X[:, 0] > 0
    index = ClusterIndex(n_probe=1)
    search = GridSearchCV(KNeighborsClassifier(algorithm=index), {"algorithm__n_probe": [1, 5]}).fit(X, y)
    assert search.best_estimator_.index_.n_probe_ == search.best_params_["algorithm__n_probe"]
    assert KNeighborsTransformer(algorithm=index).fit_transform(X).nnz == 6 * 500
    assert not hasattr(search.best_estimator_.set_params(algorithm="auto").fit(X, y), "index_")
    with pytest.raises(NotFittedError):
        index.scan_fraction(X)


@pytest.mark.parametrize(
    ("index", "metric", "X", "message"),
    [
        (ClusterIndex(95), "euclidean", np.eye(9), "at most 1"),
        (ClusterIndex(n_probe=0), "euclidean", np.eye(9), "n_probe"),
        (ClusterIndex(n_clusters=10), "euclidean", np.eye(9), "n_clusters must be at most n_samples=9; got 10"),
        (ClusterIndex(), "manhattan", np.eye(9), "metric must be euclidean, sqeuclidean or cosine"),
        (ClusterIndex(), "euclidean", scipy.sparse.eye(9), "dense"),
    ],
)
def test_fit_rejects_invalid_parameters_and_data(index, metric, X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NearestNeighbors(algorithm=index, metric=metric).fit(X)


@requires_int8
def test_memory_stays_within_brute_force_bound():
    script = """
        import tracemalloc
        from sklearn.datasets import make_blobs
        from fastml.neighbors import ClusterIndex, NearestNeighbors
        X = make_blobs(100_000, 64, centers=300, random_state=0)[0].astype(np.float32)
        NearestNeighbors(algorithm=ClusterIndex()).fit(X[:20_000])  # Keeps lazy imports out of the measurement.
        tracemalloc.start()
        model = NearestNeighbors(algorithm=ClusterIndex()).fit(X)
        # Each list is padded to whole panels of up to 64 rows, so by 32 rows on average.
        n_padded_rows = len(X) + 32 * model.index_.n_clusters_
        print(n_padded_rows > len(X), tracemalloc.get_traced_memory()[0] < X.nbytes + (64 + 32) * n_padded_rows)
        print(measure_peak_memory(lambda: model.kneighbors(X)) < 64 + 8)
    """
    assert run_script(script) == ["True"] * 3
