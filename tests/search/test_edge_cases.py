"""Numerical edge cases, ties, invalid inputs and memory layouts of neighbor searches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml.neighbors import KNeighborsClassifier, NearestNeighbors
from tests import data_generators, reference


@pytest.fixture(params=["auto", "brute", "kd_tree", "ball_tree"])
def model(request):
    return NearestNeighbors(algorithm=request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(("offset", "dtype"), [(1.7e9, "float64"), (1.7e9, "int64"), (10_000, "float32")])
def test_kneighbors_is_exact_with_large_offset(model, offset, dtype):
    X = np.full((4, 16), offset).astype(dtype)
    X[:3, 0] += np.array([3, 1, 2], dtype)
    assert_array_equal(model.fit(X[:3]).kneighbors(X[3:], 3), [[[1, 2, 3]], [[1, 2, 0]]])


def test_kneighbors_is_exact_with_mixed_feature_scales(model, rng):
    X = rng.standard_normal((5100, 20))
    X[:, 0] = 1.7e9 + rng.integers(3600, size=len(X))
    expected = reference.select_nearest(reference.compute_distances(X[:100], X[100:]), 5)
    assert_array_equal(model.fit(X[100:]).kneighbors(X[:100]), expected)


def test_kneighbors_is_exact_for_closely_spaced_float32_coordinates(model, rng):
    X = ([48.85, 2.35] + 0.1 * rng.random((5100, 2))).astype(np.float32)
    expected = reference.select_nearest(reference.compute_distances(X[:100], X[100:]), 1)
    assert_array_equal(model.fit(X[100:]).kneighbors(X[:100], 1), expected)


def test_distance_between_identical_rows_is_zero(model, rng):
    X = (100 * rng.standard_normal((500, 50))).astype(np.float32)
    distances, indices = model.fit(X).kneighbors(X.copy(), 1)
    assert not distances.any()
    assert_array_equal(indices[:, 0], range(500))


@pytest.mark.parametrize(("scale", "dtype"), [(1e20, "float32"), (1e160, "float64"), (1e-170, "float64")])
def test_kneighbors_is_accurate_when_squares_overflow_or_underflow(model, scale, dtype):
    X = (np.array([[9, 12], [3, 4], [6, 8]]) * scale).astype(dtype)
    distances, indices = model.fit(X).kneighbors(np.zeros((1, 2), dtype), 3)
    assert indices.tolist() == [[1, 2, 0]]
    assert_allclose(distances, np.array([[5, 10, 15]]) * scale, rtol=1e-6)


def test_uint8_differences_do_not_wrap_around(model):
    actual = model.fit(np.uint8([[255], [85], [170]])).kneighbors(np.uint8([[0]]), 3)
    assert_array_equal(actual, [[[85, 170, 255]], [[1, 2, 0]]])


def test_result_for_smaller_k_is_prefix_of_result_for_larger_k(model, rng):
    X = rng.integers(3, size=(2200, 6))
    model.fit(X[200:])
    assert_array_equal(model.kneighbors(X[:200], 5)[1], model.kneighbors(X[:200], 10)[1][:, :5])


@pytest.mark.parametrize("labels", [["a", "b"], ["b", "a"]])
def test_tied_vote_predicts_class_of_nearest_neighbor(labels):
    model = KNeighborsClassifier(2).fit([[9], [1]], labels)
    assert model.predict([[0]]) == labels[1]
    assert model.classes_[model.predict_proba([[0]]).argmax()] == labels[1]


def test_kneighbors_excludes_self_but_not_duplicates(model):
    indices = model.fit(np.ones((6, 3))).kneighbors(n_neighbors=2, return_distance=False)
    assert indices.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 1], [2, np.nan]], "NaN at row 1, column 1"),
        ([[-np.inf, 1], [2, 3]], "infinity at row 0, column 0"),
        (np.empty((0, 2)), "0 sample"),
        (np.empty((2, 0)), "0 feature"),
        ([1, 2], "2D array"),
        (np.ones((2, 2, 2)), "dim 3"),
        ([["a", "b"]], "strings"),
        (np.ones((2, 2), complex), "Complex"),
        (np.ma.masked_equal([[0, 1]], 1), "masked"),
    ],
)
def test_fit_and_kneighbors_reject_invalid_arrays(model, rows, message):
    with pytest.raises(ValueError, match=message):
        model.fit(rows)
    with pytest.raises(ValueError, match=message):
        model.fit(np.eye(2)).kneighbors(rows, 1)


def test_kneighbors_rejects_invalid_n_neighbors_and_feature_count(model):
    model.fit(np.eye(3))
    with pytest.raises(ValueError, match="n_neighbors must be at most n_samples=3; got 4"):
        model.kneighbors(np.eye(3), 4)
    with pytest.raises(ValueError, match="excluded from its own result"):
        model.kneighbors(None, 3)
    with pytest.raises(ValueError, match=r"2 features, but .* 3 features"):
        model.kneighbors(np.eye(2), 1)


@pytest.mark.parametrize("convert_layout", data_generators.LAYOUTS)
@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "f4", "f8", "longdouble"])
def test_kneighbors_matches_reference_for_every_layout_and_dtype(model, convert_layout, dtype, rng, tmp_path):
    X = rng.integers(100, size=(300, 9)).astype(dtype)
    expected = reference.select_nearest(reference.compute_distances(X[:20], X), 5)
    X_converted = convert_layout(X, tmp_path)
    assert_array_equal(model.fit(X_converted).kneighbors(X_converted[:20]), expected)


def test_modifying_input_after_fit_does_not_change_results(model, rng):
    X, Q = rng.random((2, 600, 8))
    expected = model.fit(X).kneighbors(Q)
    X[:] = 0
    assert_array_equal(model.kneighbors(Q), expected)
