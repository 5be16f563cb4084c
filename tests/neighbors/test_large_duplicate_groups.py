"""Groups of duplicates that exceed the largest k are held out together."""

import numpy as np
import pytest

from fastml.neighbors import KNeighborsClassifierCV


@pytest.mark.parametrize(("n_copies", "n_neighbors"), [(6, [1, 3, 5]), (40, range(1, 31))])
def test_score_of_random_labels_is_near_chance(n_copies, n_neighbors):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.standard_normal((150, 3)), n_copies, axis=0)
    y = np.repeat(rng.integers(2, size=150), n_copies)
    assert KNeighborsClassifierCV(list(n_neighbors)).fit(X, y).best_score_ < 0.65
