"""Both Canopy methods against vectorized numpy, which computes in float64 to give the same result."""

from functools import partial

import numpy as np
import pytest
from scipy.sparse import csr_array

from benchmarks import data
from fastml.cluster import Canopy, DensityCanopy


def compute_distance_matrix(X):
    """Return the Euclidean distances between all rows of `X`, without a temporary of that size."""
    X = X - X.mean(axis=0)
    squared_norms = np.einsum("ij,ij->i", X, X)
    distances = X @ X.T
    distances *= -2
    distances += squared_norms
    distances += squared_norms[:, None]
    np.sqrt(np.maximum(distances, 0, out=distances), out=distances)
    np.fill_diagonal(distances, 0)
    return distances


def run_density_canopy_with_numpy(X):
    """Return the labels of DensityCanopy(radius="mean") on `X`."""
    n_rows = len(X)
    all_distances = compute_distance_matrix(X)
    radius = all_distances.sum() / (n_rows * (n_rows - 1))
    centers = [np.count_nonzero(radius > all_distances, axis=1).argmax()]
    canopies = [np.flatnonzero(all_distances[centers[0]] < radius)]
    remaining = np.flatnonzero(all_distances[centers[0]] >= radius)
    distances = all_distances[np.ix_(remaining, remaining)]
    while len(remaining):
        is_neighbor = distances < radius
        densities = is_neighbor.sum(axis=1)
        if densities.max() <= 1:
            break
        distance_sums = ((is_neighbor @ distances) * is_neighbor).sum(axis=1)
        mean_distances = np.maximum(distance_sums / np.maximum(densities * (densities - 1), 1), 1e-12 * radius)
        if len(centers) == 1:
            # The distance to the nearest denser row or, if there is none, to the farthest row.
            separations = np.where(densities > densities[:, None], distances, np.inf).min(axis=1)
            scores = densities * np.where(separations < np.inf, separations, distances.max(axis=1)) / mean_distances
        else:
            scores = np.log(densities / mean_distances) + np.log(all_distances[np.ix_(centers, remaining)]).mean(axis=0)
        best = np.where(densities > 1, scores, -np.inf).argmax()
        centers.append(remaining[best])
        canopies.append(remaining[is_neighbor[best]])
        is_outside = ~is_neighbor[best]
        remaining = remaining[is_outside]
        distances = distances[np.ix_(is_outside, is_outside)]
    canopy_sums = all_distances @ np.array([np.isin(np.arange(n_rows), rows) for rows in canopies], float).T
    medoids = [rows[canopy_sums[rows, canopy].argmin()] for canopy, rows in enumerate(canopies)]
    return all_distances[medoids].argmin(axis=0)


def test_density_canopy(compare_runtimes):
    X = data.load_images("USPS", "float64")[0]
    expected = run_density_canopy_with_numpy(X)
    compare_runtimes(
        "Density Canopy, all of USPS",
        lambda: DensityCanopy(max_samples=None, radius="mean").fit(X).labels_,
        {"numpy": partial(run_density_canopy_with_numpy, X)},
        check=lambda labels, library: np.testing.assert_array_equal(labels, expected),
        target=4,
    )


def run_canopy_with_numpy(X, t1, t2):
    """Return the membership matrix and the labels of Canopy on `X`."""
    X = X - X.mean(axis=0)
    squared_norms = np.einsum("ij,ij->i", X, X)
    is_candidate = np.ones(len(X), bool)
    min_squared_distances = np.full(len(X), np.inf)
    labels = np.zeros(len(X), int)
    canopies = []
    while is_candidate[center := is_candidate.argmax()]:
        squared_distances = X @ (-2 * X[center])
        squared_distances += squared_norms
        squared_distances += squared_norms[center]
        members = np.flatnonzero(squared_distances < t1 * t1)
        squared_distances = squared_distances[members]
        is_candidate[members[squared_distances < t2 * t2]] = False
        is_nearer = squared_distances < min_squared_distances[members]
        min_squared_distances[members[is_nearer]] = squared_distances[is_nearer]
        labels[members[is_nearer]] = len(canopies)
        canopies.append(members)
    indptr = np.cumsum([0, *map(len, canopies)])
    return csr_array((np.ones(indptr[-1], bool), np.concatenate(canopies), indptr), (len(canopies), len(X))), labels


@pytest.mark.parametrize(("n_features", "t2"), [(2, 0.15), (32, 7.0), (32, None)])
def test_canopy(compare_runtimes, n_features, t2):
    X = data.make_gaussian(100_000, n_features, np.float64)
    default_model = Canopy(t2=t2).fit(X)
    t1 = default_model.t1_ if t2 is None or n_features == 2 else 1.05 * t2
    expected_canopies, expected_labels = run_canopy_with_numpy(X, t1, default_model.t2_)

    def run_canopy_with_fastml():
        model = Canopy(t1, t2 or default_model.t2_).fit(X)
        return model.canopies_, model.labels_

    def check_canopies(output, library):
        canopies, labels = output
        assert (canopies != expected_canopies).nnz == 0
        np.testing.assert_array_equal(labels, expected_labels)

    compare_runtimes(
        f"Canopy, 100,000 x {n_features}, {expected_canopies.shape[0]:,} canopies",
        run_canopy_with_fastml,
        {"numpy": partial(run_canopy_with_numpy, X, t1, default_model.t2_)},
        check=check_canopies,
        target=4,
    )
