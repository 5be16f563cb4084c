import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits, load_iris, load_wine

from fastml.cluster import Canopy, DensityCanopy
from tests import data_generators
from tests.cluster import reference
from tests.real_data import get_shared_path
from tests.reference import compute_distances


def make_compact_clusters(rng, n_rows, n_features):
    centers = rng.standard_normal((25, n_features))
    return centers[rng.integers(25, size=n_rows)] + 0.05 * rng.standard_normal((n_rows, n_features))


def make_heavy_tailed_data(rng, n_rows, n_features):
    return rng.standard_t(2, (n_rows, n_features))


DATA_GENERATORS = [
    data_generators.make_gaussian,
    data_generators.make_large_offset,
    data_generators.make_small_integers,
    data_generators.make_sorted_rows,
    make_compact_clusters,
    make_heavy_tailed_data,
]


@pytest.mark.parametrize("make_data", DATA_GENERATORS)
@pytest.mark.parametrize(("n_rows", "n_features"), [(9, 2), (150, 1), (700, 5), (1100, 40)])
def test_mean_radius_matches_reference(make_data, n_rows, n_features):
    X = make_data(np.random.default_rng(n_rows), n_rows, n_features)
    distance_matrix = cdist(X, X)
    radius, canopies, medoids = reference.run_density_canopy(distance_matrix)
    model = DensityCanopy(radius="mean").fit(X)
    assert_allclose(model.radius_, radius)
    assert model.canopies_.tolil().rows.tolist() == [canopy.tolist() for canopy in canopies]
    assert_array_equal(model.center_indices_, medoids)
    assert_array_equal(model.outliers_, np.setdiff1d(np.arange(n_rows), np.concatenate(canopies)))
    assert_array_equal(model.labels_, distance_matrix[medoids].argmin(axis=0))


def test_mean_radius_gives_known_values_on_standard_datasets():
    assert round(DensityCanopy(radius="mean").fit(load_iris().data).radius_, 4) == 2.5446
    assert [DensityCanopy(radius="mean").fit(load().data).n_clusters_ for load in (load_wine, load_digits)] == [4, 7]


def test_mean_radius_finds_19_clusters_in_usps():
    X = np.load(get_shared_path("images/usps.npz"))["X_train"]
    assert DensityCanopy(max_samples=None, radius="mean").fit(X).n_clusters_ == 19


@pytest.mark.parametrize(("X", "expected_outliers"), [([[3, 4]], []), (np.ones((90, 3)), []), (np.eye(70), range(70))])
def test_mean_radius_finds_one_cluster_in_degenerate_data(X, expected_outliers):
    model = DensityCanopy(radius="mean").fit(X)
    assert model.center_indices_.tolist() == [0]
    assert model.outliers_.tolist() == list(expected_outliers)
    assert not model.labels_.any()


def test_mean_radius_sample_is_deterministic_and_uses_original_row_indices():
    X = make_compact_clusters(np.random.default_rng(0), 3000, 4)
    first_model = DensityCanopy(max_samples=200, radius="mean").fit(X)
    second_model = DensityCanopy(max_samples=200, radius="mean").fit(X)
    assert first_model.canopies_.nnz + len(first_model.outliers_) == 200
    assert_array_equal(first_model.cluster_centers_, X[second_model.center_indices_])


@pytest.mark.parametrize("make_data", DATA_GENERATORS)
@pytest.mark.parametrize(("n_features", "t2_quantile"), [(2, 0.002), (2, 0.3), (40, 0.002), (40, 0.3)])
def test_canopy_matches_reference(instruction_set, make_data, n_features, t2_quantile):
    X = make_data(np.random.default_rng(n_features), 500, n_features).astype(np.float64)
    distance_matrix = compute_distances(X, X)
    t2, t1 = np.quantile(distance_matrix[distance_matrix > 0], [t2_quantile, 0.7], method="lower")
    expected_centers, expected_canopies = reference.run_canopy(distance_matrix, t1, t2)
    model = Canopy(t1, t2).fit(X)
    assert_array_equal(model.center_indices_, expected_centers)
    assert_array_equal(model.canopies_.toarray(), expected_canopies)
    assert_array_equal(model.predict(X), distance_matrix[expected_centers].argmin(axis=0))


def test_canopy_memberships_and_labels_are_exact_with_thousands_of_canopies():
    X = np.random.default_rng(0).random((6000, 2))
    model = Canopy(0.01, 0.002).fit(X)
    assert model.n_clusters_ > 5000
    assert_array_equal(model.canopies_[:300].toarray(), cdist(model.cluster_centers_[:300], X) < 0.01)
    assert_array_equal(model.labels_[:300], cdist(X[:300], model.cluster_centers_).argmin(axis=1))


def test_canopy_derives_unset_thresholds():
    X = load_iris().data
    mean_distance = pdist(X).mean()
    models = [model.fit(X) for model in (Canopy(), Canopy(t1=3), Canopy(t2=4))]
    actual = [(model.t1_, model.t2_) for model in models]
    assert_allclose(actual, [(1.5 * mean_distance, mean_distance), (3, 2), (6, 4)])
    assert Canopy().fit(np.ones((5, 2))).canopies_.toarray().tolist() == [[True] * 5]


@pytest.mark.parametrize("outlier_index", [0, 70])
@pytest.mark.parametrize("outlier_value", [-999, 1e300])
def test_canopy_default_thresholds_ignore_an_outlier(outlier_index, outlier_value):
    X = load_iris().data
    model = Canopy().fit(np.insert(X, outlier_index, outlier_value, axis=0))
    assert model.t2_ == pytest.approx(pdist(X).mean())
    assert model.n_clusters_ == Canopy().fit(X).n_clusters_ + 1


def test_canopy_with_random_state_covers_every_row_with_separated_centers():
    X = load_iris().data
    model = Canopy(1, 0.5, random_state=1).fit(X)
    assert pdist(model.cluster_centers_).min() >= 0.5
    assert cdist(X, model.cluster_centers_).min(axis=1).max() < 0.5
    assert model.center_indices_[0] != 0


def test_fit_rejects_invalid_thresholds_sparse_input_and_overflow():
    with pytest.raises(ValueError, match="t1 must be greater than t2"):
        Canopy(1, 1).fit(np.eye(3))
    with pytest.raises(TypeError, match="dense"):
        DensityCanopy().fit(scipy.sparse.eye(3))
    for radius in "auto", "mean":
        with pytest.raises(ValueError, match="too large"):
            DensityCanopy(radius=radius).fit([[1e308], [-1e308]])
    with pytest.raises(ValueError, match="radius must be one of 'auto', 'mean'; got 2"):
        DensityCanopy(radius=2).fit(np.eye(3))
    with pytest.raises(ValueError, match=r"sample_weight must be equal with radius='mean'; got 1\.0 and 2\.0"):
        DensityCanopy(radius="mean").fit(np.eye(3), sample_weight=[0, 1, 2])
