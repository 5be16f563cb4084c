import pickle

import numpy as np
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn import config_context
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline

from fastml.cluster import MSTClustering, minimum_spanning_tree, plot_spanning_tree
from tests import data_generators, reference
from tests.real_data import get_shared_path
from tests.subprocess_utils import run_script


def compute_prim_lengths(distances):
    """Return the sorted edge lengths of the minimum spanning tree of the matrix `distances`, by Prim's algorithm."""
    distances_to_tree = distances[0].copy()
    is_unvisited = np.arange(len(distances)) > 0
    lengths = []
    while is_unvisited.any():
        row = np.flatnonzero(is_unvisited)[distances_to_tree[is_unvisited].argmin()]
        lengths.append(distances_to_tree[row])
        is_unvisited[row] = False
        distances_to_tree = np.minimum(distances_to_tree, distances[row])
    return np.sort(lengths)


def label_components(edges, n_rows):
    """Return the connected component of each of `n_rows` vertices in the graph with `edges`."""
    graph = scipy.sparse.coo_array((np.ones(len(edges)), edges.T), (n_rows, n_rows))
    _, labels = connected_components(graph, directed=False)
    return labels


def compute_reference_cuts(edges, lengths, weights, score_exponents, min_cluster_size, n_cuts):
    """Return (cut edges, cut scores, labels), evaluating the documented score for every edge before each cut."""
    balance_power, size_power = score_exponents
    remaining_edges = list(range(len(edges)))
    cut_edges = []
    cut_scores = []
    for _ in range(n_cuts):
        scores = []
        for edge in remaining_edges:
            labels = label_components(edges[[other for other in remaining_edges if other != edge]], len(weights))
            weight_a, weight_b = (weights[labels == labels[endpoint]].sum() for endpoint in edges[edge])
            component_weight = weight_a + weight_b
            balance = np.sqrt(2 * weight_a * weight_b) / component_weight
            score = lengths[edge] * balance**balance_power * (component_weight / weights.sum()) ** size_power
            is_allowed = min_cluster_size == 1 or min(weight_a, weight_b) >= min_cluster_size
            scores.append(score if is_allowed else -1)
        cut_edges.append(remaining_edges.pop(np.argmax(scores)))
        cut_scores.append(max(scores))
    return cut_edges, cut_scores, label_components(edges[remaining_edges], len(weights))


@pytest.mark.parametrize("generate_data", data_generators.DATA_GENERATORS)
@pytest.mark.parametrize(
    ("n_features", "metric"),
    [
        (1, "euclidean"),
        (2, "euclidean"),
        (5, "manhattan"),
        (6, "cosine"),
        (12, "euclidean"),
        (20, "cosine"),
        (9, "manhattan"),
    ],
)
def test_mst_spans_all_rows_and_matches_prim(instruction_set, generate_data, n_features, metric):
    X = generate_data(np.random.default_rng(n_features), 300, n_features)
    distances = reference.compute_distances(X, X, metric)
    edges, lengths = minimum_spanning_tree(X, metric)
    assert not label_components(edges, len(X)).any()
    assert_array_equal(lengths, distances[edges[:, 0], edges[:, 1]])
    assert_allclose(np.sort(lengths), compute_prim_lengths(distances), rtol=1e-12, atol=1e-323)


@pytest.mark.parametrize("n_features", [2, 5, 10])
def test_mst_matches_prim_with_many_separated_clusters(n_features):
    X, _ = make_blobs(3000, n_features, centers=40, cluster_std=0.3, random_state=0)
    distances = cdist(X, X)
    expected = compute_prim_lengths(distances)
    assert_allclose(np.sort(minimum_spanning_tree(X)[1]), expected)
    assert_array_equal(np.sort(minimum_spanning_tree(distances, "precomputed")[1]), expected)


def test_mst_resolves_tiny_distances_despite_huge_outlier():
    X = 1e-15 * np.random.default_rng(0).standard_normal((300, 2))
    _, lengths = minimum_spanning_tree(np.r_[X, [[1e300, 1e300]]])
    assert_allclose(np.sort(lengths)[:-1], compute_prim_lengths(cdist(X, X)))


@pytest.mark.parametrize("score_exponents", [(1.5, 1), (1, 1), (0.3, 2), (6, 0), (0, 1), (0, 0)])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("min_cluster_size", [1, 3])
def test_cuts_match_reference_scores(score_exponents, is_weighted, min_cluster_size):
    rng = np.random.default_rng(0)
    X = rng.standard_t(3, (60, 2))
    weights = rng.exponential(1.5, size=60) if is_weighted else np.ones(60)
    model = MSTClustering(9, *score_exponents, min_cluster_size=min_cluster_size)
    model.fit(X, sample_weight=weights if is_weighted else None)
    expected_edges, expected_scores, expected_labels = compute_reference_cuts(
        model.edges_, model.lengths_, weights, score_exponents, min_cluster_size, 8
    )
    assert_array_equal(model.cut_edges_, expected_edges)
    assert_allclose(model.cut_scores_, expected_scores)
    assert adjusted_rand_score(model.labels_, expected_labels) == 1
    two_cluster_model = MSTClustering(2, *score_exponents, min_cluster_size=min_cluster_size).fit(
        X, sample_weight=weights
    )
    assert_array_equal(two_cluster_model.labels_for(9), model.labels_)


def test_zero_powers_match_single_linkage():
    X = np.random.default_rng(0).random((2000, 3))
    expected = fcluster(linkage(X, "single"), 30, "maxclust")
    assert adjusted_rand_score(MSTClustering(30, 0, 0).fit_predict(X), expected) == 1


@pytest.mark.parametrize(
    ("n_features", "metric"), [(2, "euclidean"), (4, "manhattan"), (11, "euclidean"), (3, "precomputed")]
)
def test_clusters_are_independent_of_row_order_with_tied_lengths(n_features, metric):
    rng = np.random.default_rng(0)
    n_distinct_values = max(2, 60 // n_features**2 * 2)
    X = rng.integers(n_distinct_values, size=(900, n_features))
    permutation = rng.permutation(900)
    X_shuffled = X[permutation]
    if metric == "precomputed":
        X = cdist(X, X)
        X_shuffled = cdist(X_shuffled, X_shuffled)
    model = MSTClustering(40, metric=metric).fit(X)
    shuffled_labels = MSTClustering(40, metric=metric, n_jobs=1).fit_predict(X_shuffled)
    assert adjusted_rand_score(model.labels_[permutation], shuffled_labels) == 1
    assert_array_equal(model.predict(X), model.labels_)


def test_duplicate_rows_are_never_separated():
    X = np.array([[0.0, 0], [-0.0, 1], [0, 1], [5, 5], [9, 9]])[np.arange(30_000) % 5]
    assert_array_equal(MSTClustering(4).fit_predict(X)[:5] == 0, [False, True, True, False, False])
    with pytest.raises(ValueError, match="only 4 of the n_samples=30000 rows are distinct"):
        MSTClustering(5).fit(X)
    assert [MSTClustering().fit(subset).n_clusters_ for subset in (X[:1], X[::5], X[:2])] == [1, 1, 2]
    assert MSTClustering().fit(np.eye(10).repeat(100, axis=0)).n_clusters_ == 10


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_zero_weight_rows_do_not_connect_clusters(metric):
    X = np.r_[0:6, 20:23, 26:29, 6:20][:, None]
    weights = np.arange(26) < 12
    if metric == "precomputed":
        X = cdist(X, X)
    model = MSTClustering(2, 0, 0, metric=metric).fit(X, sample_weight=weights)
    assert adjusted_rand_score(model.labels_, np.repeat([0, 1, 0, 1], [6, 6, 7, 7])) == 1
    assert_array_equal(model.predict(X), model.labels_)


def test_clustering_recovers_clusters_of_unequal_size():
    X, expected = make_blobs([900, 50, 50], centers=[[0, 0], [100, 0], [0, 100]], random_state=0)
    assert adjusted_rand_score(MSTClustering(3).fit_predict(X), expected) == 1


@pytest.mark.parametrize("n_outliers", [0, 3])
def test_adjusted_rand_index_on_benchmark_suite_matches_documentation(n_outliers):
    suite = np.load(get_shared_path("clustering/clustering_suite.npz"))
    names = [key.removesuffix(".X") for key in suite if key.endswith(".X") and len(suite[key]) <= 10_000]
    dataset_scores = []
    for name in names:
        X = suite[f"{name}.X"]
        directions = np.random.default_rng(0).normal(size=(n_outliers, X.shape[1]))
        X = np.r_[X, X.mean(axis=0) + 100 * np.ptp(X, axis=0) * directions]
        default_model = MSTClustering().fit(X)
        paper_model = MSTClustering(2, 1, 1, min_cluster_size=1).fit(X)
        labeling_scores = []
        for expected in suite[f"{name}.labels"]:
            n_clusters = expected.max()
            labeled_rows = np.flatnonzero(expected)
            results = default_model.labels_for(n_clusters), paper_model.labels_for(n_clusters), default_model.labels_
            labeling_scores.append(
                [adjusted_rand_score(expected[labeled_rows], actual[labeled_rows]) for actual in results]
            )
        dataset_scores.append(np.mean(labeling_scores, axis=0))
    default_score, paper_score, auto_score = np.mean(dataset_scores, axis=0)
    assert default_score >= 0.8
    assert paper_score == pytest.approx(0.285 if n_outliers else 0.788, abs=0.005)
    assert auto_score >= 0.767


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("n_features", [1, 10])
@pytest.mark.parametrize(("dtype", "offset"), [(np.int64, 2**62), (np.int64, -(2**62)), (np.uint64, 2**63 + 5)])
def test_integers_beyond_float64_precision_are_exact(metric, n_features, dtype, offset):
    X_small = (make_blobs(90, centers=np.outer([50, 100, 150], np.ones(n_features)), random_state=0)[0] * 4).astype(
        dtype
    )
    X = X_small + dtype(offset)
    expected_lengths = np.sort(minimum_spanning_tree(X_small, metric)[1])
    assert_array_equal(np.sort(minimum_spanning_tree(X, metric)[1]), expected_lengths)
    expected = MSTClustering(3, metric=metric).fit_predict(X_small)
    for weights in None, np.arange(90) > 0:
        model = MSTClustering(metric=metric).fit(X, sample_weight=weights)
        assert adjusted_rand_score(model.labels_, expected) == 1
        assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X + dtype(1)), model.labels_)


@pytest.mark.parametrize(
    ("X", "metric"), [([[2**62 + 1, 1], [2**62, 2]], "cosine"), ([[2**62 + 1], [3], [-(2**62)]], "euclidean")]
)
def test_integers_that_no_shift_makes_exact_are_rejected(X, metric):
    with pytest.raises(ValueError, match="Column 0 of X must hold integers that float64 represents exactly"):
        minimum_spanning_tree(X, metric)
    with pytest.raises(ValueError, match="Column 0 of X must hold integers that float64 represents exactly"):
        MSTClustering(metric=metric).fit(X)


def test_pipeline_routes_sample_weight():
    X = np.r_[0:6, 20:26, 6:20][:, None]
    weights = np.arange(26) < 12
    expected = MSTClustering(2).fit(X, sample_weight=weights).lengths_
    assert expected.max() == 15
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(MSTClustering(2).set_fit_request(sample_weight=True))
        for fit in pipeline.fit, pipeline.fit_predict:
            fit(X, sample_weight=weights)
            assert_array_equal(pipeline[-1].lengths_, expected)


@pytest.mark.parametrize(
    ("X", "metric", "message"),
    [
        (np.eye(3), "chebyshev", "metric must be"),
        (np.ones((3, 2)), "precomputed", "square"),
        (np.eye(3), "precomputed", "diagonal"),
        (np.tri(3, k=-1), "precomputed", "symmetric"),
        (-np.eye(3), "precomputed", "Negative"),
        ([[1e308], [-1e308]], "euclidean", "too large"),
        (scipy.sparse.eye(3), "euclidean", "dense"),
    ],
)
def test_mst_rejects_invalid_input(X, metric, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimum_spanning_tree(X, metric)


def test_keyboard_interrupt_stops_fit():
    script = """
        from fastml.cluster import MSTClustering
        for X in rng.random((10**6, 8)), rng.random((10**5, 99)):
            print(is_interrupted(lambda: MSTClustering().fit(X)))
    """
    assert run_script(script) == ["True", "True"]


@pytest.mark.parametrize("n_features", [1, 2, 5])
def test_plot_draws_every_tree_edge_and_cut_edge(n_features):
    X, _ = make_blobs(50, n_features, random_state=0)
    axes = plot_spanning_tree(MSTClustering(3).fit(X), ax=Figure().subplots())
    # Each edge is two vertices and a NaN separator.
    assert [len(line.get_xdata()) // 3 for line in axes.lines] == [47, 2]
