import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import clone
from sklearn.datasets import load_digits, load_iris, make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline

from fastml._kernels.core import simd
from fastml.cluster import KMeans
from tests import data_generators
from tests.cluster import reference
from tests.subprocess_utils import run_script

ignore_empty_cluster_warning = pytest.mark.filterwarnings("ignore:Only")


def make_clustered_data(seed, n_rows, n_features):
    return make_blobs(n_rows, n_features, centers=12, cluster_std=4, random_state=seed)[0]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_clusters"), [(50, 1, 1), (300, 2, 7), (2500, 3, 300), (900, 40, 13), (2500, 70, 45)]
)
def test_kmeans_matches_reference_from_same_initial_centers(instruction_set, n_rows, n_features, n_clusters, weighted):
    X = make_clustered_data(n_rows, n_rows, n_features)
    weights = np.random.default_rng(0).integers(0, 4, n_rows) * 0.3 if weighted else None
    expected_centers, expected_labels = reference.run_lloyd(X, X[:n_clusters], 12, weights)
    model = KMeans(n_clusters, init=X[:n_clusters], max_iter=12, tol=0).fit(X, sample_weight=weights)
    assert_allclose(model.cluster_centers_, expected_centers, atol=1e-12)
    assert_array_equal(model.labels_, expected_labels)
    assert_array_equal(model.predict(X), expected_labels)
    differences = X - expected_centers[expected_labels]
    expected_inertia = np.sum(differences.T**2 * (1 if weights is None else weights))
    assert_allclose([model.inertia_, -model.score(X, sample_weight=weights)], expected_inertia)
    assert_allclose(model.transform(X), cdist(X, model.cluster_centers_), rtol=1e-9)


@ignore_empty_cluster_warning
@pytest.mark.parametrize("n_duplicates", [1, 30])
def test_empty_clusters_are_relocated_to_farthest_rows(n_duplicates):
    X = make_clustered_data(0, 100, 4).repeat(n_duplicates, axis=0)
    initial_centers = np.vstack([X[:1], np.full((3, 4), 1e3)])
    for n_iter in (1, 2, 9):
        model = KMeans(4, init=initial_centers, max_iter=n_iter, tol=0).fit(X)
        expected_centers, _ = reference.run_lloyd(X, initial_centers, n_iter)
        assert_allclose(model.cluster_centers_, expected_centers, atol=1e-12)


def test_centers_match_reference_after_outliers_are_reassigned():
    X = np.vstack([[[1e60], [1e40], [1e20]], make_clustered_data(0, 200, 1)])
    initial_centers = np.array([[0], [-1e61], [-1e62], [-1e63], [-1e64]])
    model = KMeans(5, init=initial_centers, tol=0).fit(X)
    expected_centers, _ = reference.run_lloyd(X, initial_centers, model.n_iter_)
    assert_allclose(model.cluster_centers_, expected_centers, rtol=1e-12)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("n_features", [3, 50])
def test_kmeans_matches_scikit_learn_with_same_seed(instruction_set, init, n_features):
    X = make_clustered_data(1, 3000, n_features)
    actual = KMeans(25, init=init, n_init=2, random_state=3).fit(X)
    expected = sklearn.cluster.KMeans(25, init=init, n_init=2, random_state=3).fit(X)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, atol=1e-9)
    assert actual.n_iter_ == expected.n_iter_


@ignore_empty_cluster_warning
@pytest.mark.parametrize("make_data", data_generators.DATA_GENERATORS)
@pytest.mark.parametrize("n_features", [2, 30])
def test_centers_are_identical_on_every_instruction_set(make_data, n_features, instruction_set):
    X = make_data(np.random.default_rng(n_features), 2200, n_features)
    model = KMeans(41, random_state=0, max_iter=6).fit(X)
    assert_array_equal(model.predict(X), model.labels_)
    simd.set_instruction_set("baseline")
    assert_array_equal(clone(model).fit(X).cluster_centers_, model.cluster_centers_)


@pytest.mark.parametrize("scale", [1e-200, 1e160])
def test_labels_are_invariant_to_extreme_scaling(scale):
    X = make_clustered_data(2, 500, 5)
    expected = KMeans(6, random_state=0).fit(X).labels_
    assert_array_equal(KMeans(6, random_state=0).fit(X * scale).labels_, expected)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1.7e9, 1), (0, 1e-200), (0, 1e100)])
def test_sparse_input_matches_dense_input(offset, scale):
    X = scipy.sparse.random(400, 300, 0.05, "lil", random_state=0)
    X[:, 0] = offset
    X *= scale
    weights = np.arange(400) % 3
    sparse_model = KMeans(5, random_state=0).fit(X, sample_weight=weights)
    dense_model = KMeans(5, random_state=0).fit(X.toarray(), sample_weight=weights)
    assert_array_equal(sparse_model.labels_, dense_model.labels_)
    assert_array_equal(sparse_model.predict(X), dense_model.labels_)
    assert_allclose(sparse_model.cluster_centers_, dense_model.cluster_centers_, atol=1e-12 * scale)
    assert_allclose(sparse_model.transform(X), dense_model.transform(X.toarray()), rtol=1e-8)
    assert_allclose(sparse_model.inertia_, dense_model.inertia_)


def test_centers_match_reference_above_max_tile_dims():
    X = make_clustered_data(0, 12, 70_000)
    expected_centers, _ = reference.run_lloyd(X, X[:3], 9)
    assert_allclose(KMeans(3, init=X[:3]).fit(X).cluster_centers_, expected_centers, atol=1e-12)


@pytest.mark.parametrize("outlier_value", [99_999, 1e12])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_outlier_does_not_stop_iterations_early(outlier_value, is_sparse):
    X = make_blobs(2000, centers=10, cluster_std=1.2, random_state=0)[0]
    X = np.pad(np.vstack([X, [outlier_value, 0]]), [(0, 0), (0, 30)])
    initial_centers = X[-11:]
    X = scipy.sparse.csr_array(X) if is_sparse else X
    converged_inertia = KMeans(11, init=initial_centers, tol=0).fit(X).inertia_
    assert KMeans(11, init=initial_centers).fit(X).inertia_ < 1.01 * converged_inertia


@pytest.mark.parametrize("n_features", [1, 2, 30])
def test_tolerance_stops_at_the_same_iteration_as_scikit_learn_without_outliers(n_features):
    X = np.random.default_rng(0).standard_normal((3000, n_features))
    parameters = {"init": X[:9], "tol": 3e-3}
    n_iter = KMeans(9, **parameters).fit(X).n_iter_
    assert n_iter == sklearn.cluster.KMeans(9, **parameters).fit(X).n_iter_
    assert n_iter < KMeans(9, init=X[:9], tol=0).fit(X).n_iter_


def test_metadata_routing_passes_sample_weight_without_a_request():
    X = load_iris().data
    weights = np.arange(150) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(KMeans(3, random_state=0)).fit(X, sample_weight=weights)
        score = pipeline.score(X, sample_weight=weights)
    assert score == pytest.approx(-KMeans(3, random_state=0).fit(X, sample_weight=weights).inertia_)


@pytest.mark.parametrize("convert_layout", data_generators.LAYOUTS)
def test_centers_are_identical_for_every_memory_layout(convert_layout, tmp_path):
    X = load_digits().data[:300].repeat(12, axis=0)
    X_converted = convert_layout(X, tmp_path)
    expected = KMeans(random_state=0).fit(X).cluster_centers_
    assert_array_equal(KMeans(random_state=0).fit(X_converted).cluster_centers_, expected)


def test_predict_is_exact_for_close_float32_coordinates_far_from_origin():
    X = (np.array([48.8, 2.3]) + 0.1 * np.random.default_rng(0).random((5000, 2))).astype(np.float32)
    model = KMeans(50, random_state=0).fit(X)
    assert_array_equal(model.predict(X), cdist(X, model.cluster_centers_).argmin(axis=1))


def test_centers_are_exact_for_million_row_float32_clusters():
    X = np.repeat(np.float32([0.1, 100.1]), 1_000_000)[:, None]
    assert_array_equal(np.sort(KMeans(2).fit(X).cluster_centers_, axis=0), X[[0, -1]])


@pytest.mark.parametrize("init", ["k-means++", "random", np.arange(4.0)[:, None]])
@pytest.mark.parametrize("n_duplicates", [7, 700])
def test_fit_warns_with_fewer_distinct_rows_than_clusters(init, n_duplicates):
    with pytest.warns(ConvergenceWarning, match="Only 2 of the 4"):
        model = KMeans(4, init=init, random_state=0).fit(np.repeat([[0.1], [0.7]], n_duplicates, axis=0))
    assert model.inertia_ == 0


def test_fit_warns_and_converges_at_once_on_identical_sparse_rows():
    X = scipy.sparse.csr_matrix(np.tile(np.r_[0.1, 0.3, 0.7, np.zeros(197)], (500, 1)))
    with pytest.warns(ConvergenceWarning):
        model = KMeans(3, random_state=0).fit(X)
    assert model.n_iter_ == 1
    assert model.inertia_ == 0


def test_center_is_accurate_when_only_a_tiny_weight_remains():
    X = [[-1.4], [-1], [1], [1.4], [0.2]]
    model = KMeans(3, init=[[-2.5], [0], [2.5]], tol=0).fit(X, sample_weight=[1, 0.1, 0.2, 1, 1e-40])
    assert_allclose(model.cluster_centers_[1], 0.2)


def test_inertia_ignores_outlier_of_zero_weight():
    X = [[0], [1], [10], [11], [1e170]]
    assert KMeans(2, random_state=0).fit(X, sample_weight=[1, 1, 1, 1, 0]).inertia_ == 1


def test_result_is_independent_of_thread_count():
    X = np.random.default_rng(0).standard_normal((20_000, 24), np.float32)
    serial_model = KMeans(50, random_state=0, max_iter=30, n_jobs=1).fit(X)
    parallel_model = KMeans(50, random_state=0, max_iter=30, n_jobs=2).fit(X)
    assert_array_equal(serial_model.cluster_centers_, parallel_model.cluster_centers_)
    assert_array_equal(serial_model.labels_, parallel_model.labels_)
    assert serial_model.inertia_ == parallel_model.inertia_


@pytest.mark.parametrize(
    ("parameters", "weights", "message"),
    [
        ({"n_clusters": 9}, None, "n_clusters must be at most n_samples=4; got 9"),
        ({"n_clusters": "auto"}, None, "'canopy'"),
        ({"n_clusters": "canopy", "init": "random"}, None, "init must be .* n_clusters='canopy' .* got 'random'"),
        ({"init": np.zeros((3, 4))}, None, r"init must have shape .* \(2, 4\); got \(3, 4\)"),
        ({"init": np.full((2, 4), np.nan)}, None, "init contains NaN"),
        ({"tol": -1}, None, "tol must be"),
        ({}, [1, 1, -1, 1], "negative"),
        ({}, [0, 0, 0, 0], "zero"),
        ({}, [1, 1], r"sample_weight must .* shape \(4,\); got shape \(2,\)"),
    ],
)
def test_fit_rejects_invalid_parameters_and_weights(parameters, weights, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**{"n_clusters": 2} | parameters).fit(np.eye(4), sample_weight=weights)


def test_fit_bounds_memory_works_after_fork_and_rolls_back_on_interrupt():
    script = """
        from fastml.cluster import DensityCanopy, KMeans
        X = rng.integers(0, 256, (100_000, 160), np.uint8)
        print(measure_peak_memory(lambda: KMeans(64, max_iter=3).fit(X)) < 64)
        child_pid = os.fork()
        if child_pid == 0:
            os._exit(KMeans(3, max_iter=2).fit(X).n_iter_)
        print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
        for model in KMeans(20_000), KMeans(20_000, init="random"), DensityCanopy(None, radius="mean"):
            print(is_interrupted(lambda: model.fit(X)) and not hasattr(model, "n_features_in_"))
    """
    assert run_script(script) == ["True", "2", "True", "True", "True"]
