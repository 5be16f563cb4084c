"""The assignment of points to their nearest centers equals a float64 brute force."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastml._core.threads import Executor
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.kmeans.assign_unpacked import UnpackedAssigner
from fastml._search import CenterAssigner, assign_labels, compute_min_distances
from tests import data_generators, reference


@pytest.mark.parametrize("generator", data_generators.DATA_GENERATORS)
@pytest.mark.parametrize(("n_features", "n_centers"), [(1, 3), (2, 570), (21, 37)])
@pytest.mark.parametrize("n_unpacked_passes", [0, 3])
def test_labels_match_reference_after_center_updates(
    instruction_set, generator, n_features, n_centers, n_unpacked_passes, monkeypatch
):
    monkeypatch.setattr("fastml._search.assignment._estimate_break_even_passes", lambda *_: n_unpacked_passes)
    rng = np.random.default_rng(n_features)
    X, centers = data_generators.make_rows_and_queries(rng, generator, 700, n_centers, n_features)
    X = X[np.argsort(X[:, 0])]
    centers = centers.astype(np.float64)
    points = Points(X, Metric("euclidean", n_features))
    assigner = CenterAssigner(points, centers, Executor())
    for step_size in (0, 1e-9, 1e-3, 0.03, 1, 0.01):
        is_moved = rng.random(n_centers) < 0.4
        centers[is_moved] += step_size * (X[rng.integers(len(X), size=is_moved.sum())] - centers[is_moved])
        assigner.update_centers(centers)
        assert_array_equal(assigner.labels, reference.compute_distances(centers, X).argmin(axis=0))
    assert_array_equal(assign_labels(points, centers, Executor()), assigner.labels)
    assert_array_equal(
        compute_min_distances(points, centers, Executor()), reference.compute_distances(centers, X).min(axis=0)
    )


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e3, 1), (1e6, 1), (0, 1e-22), (0, 1e-40), (0, 1e25)])
def test_unpacked_assigner_matches_reference_on_near_ties(instruction_set, layout, dtype, offset, scale):
    rng = np.random.default_rng(0)
    for n_features, n_centers in (1, 1), (3, 2), (20, 8), (9, 17), (300, 5):
        centers = (offset + rng.standard_normal((n_centers, n_features))) * scale
        centers[-1] = centers[n_centers // 2]
        midpoints = centers[rng.integers(n_centers, size=(2, 203))].mean(axis=0)
        perturbations = scale * rng.standard_normal(midpoints.shape) * 10.0 ** rng.integers(-18, 1, (len(midpoints), 1))
        X = np.array(midpoints + perturbations, dtype, order=layout)
        labels = np.empty(len(midpoints), np.int32)
        UnpackedAssigner(Points(X, Metric("euclidean", n_features)), centers).assign(labels, 0, len(X))
        assert_array_equal(labels, reference.compute_distances(centers, X).argmin(axis=0))
