import numpy as np
import pytest
import sklearn.neighbors
from numpy.testing import assert_allclose

from fastml.neighbors import KNeighborsRegressor


@pytest.mark.parametrize("weights", ["uniform", "distance", np.exp])
@pytest.mark.parametrize("target_shape", [(200,), (200, 1), (200, 3)])
def test_predictions_match_scikit_learn(weights, target_shape):
    rng = np.random.default_rng(0)
    X = rng.random((200, 4))
    y = rng.standard_normal(target_shape)
    model = KNeighborsRegressor(weights=weights).fit(X, y)
    reference_model = sklearn.neighbors.KNeighborsRegressor(weights=weights).fit(X, y)
    for queries in (rng.random((30, 4)), X, None):
        assert_allclose(model.predict(queries), reference_model.predict(queries), strict=True)


def test_uint8_targets_are_copied_and_averaged_without_overflow():
    y = np.uint8([200, 250])
    model = KNeighborsRegressor(2).fit([[0], [1]], y)
    y[:] = 0
    assert model.predict([[0]]).tolist() == [225]
