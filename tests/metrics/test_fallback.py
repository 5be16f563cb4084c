"""Metrics that scikit-learn computes give its results when they are divided into short calls."""

import numpy as np
import pytest
import sklearn.metrics
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from fastml.metrics import pairwise_distances, silhouette_samples, silhouette_score

X = np.random.default_rng(0).random((45, 2))


@pytest.fixture(autouse=True)
def call_sizes(monkeypatch):
    """Limit each call of scikit-learn's `pairwise_distances` to 100 pairs, and record the sizes of its results."""
    sizes = []
    compute_distances = sklearn.metrics.pairwise_distances

    def record_call(*arguments, **keywords):
        distances = compute_distances(*arguments, **keywords)
        sizes.append(distances.size)
        return distances

    monkeypatch.setattr("fastml._search.fallback_metrics._MAX_WORK_PER_CALL", 1000)
    monkeypatch.setattr(sklearn.metrics, "pairwise_distances", record_call)
    return sizes


@pytest.mark.parametrize("metric", ["canberra", "seuclidean", "mahalanobis", "haversine", "nan_euclidean"])
def test_symmetric_matrix_matches_scikit_learn(metric, call_sizes):
    actual = pairwise_distances(X, metric=metric)
    assert max(call_sizes) <= 100
    assert not actual.diagonal().any()
    assert_allclose(actual, sklearn.metrics.pairwise_distances(X, metric=metric), atol=1e-12)


@pytest.mark.parametrize(("rows", "metric"), [(X, "canberra"), (csr_array(X), "manhattan")])
def test_rectangular_matrix_and_silhouettes_match_scikit_learn(rows, metric):
    assert_allclose(pairwise_distances(rows[:13], rows, metric), sklearn.metrics.pairwise_distances(X[:13], X, metric))
    labels = np.arange(len(X)) % 3
    expected = sklearn.metrics.silhouette_samples(X, labels, metric=metric)
    assert_allclose(silhouette_samples(rows, labels, metric=metric), expected)


def test_sample_with_one_cluster_is_rejected_by_name():
    with pytest.raises(ValueError, match="got 1 of the 2 clusters with sample_size=3"):
        silhouette_score(X, np.arange(len(X)) == 0, sample_size=3, random_state=0)
