"""Euclidean and cosine search over sparse rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

from fastml.neighbors import NearestNeighbors
from tests import reference
from tests.text.data_generators import make_corpus, to_noncanonical_csr, to_wide_csr

parametrize_metrics = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


def compute_expected_distances(queries, X, metric):
    """Return the reference distances, with a cosine distance of exactly 1 for rows that share no term."""
    distances = reference.compute_distances(queries, X, metric)
    if metric == "cosine":
        n_shared_terms = (queries != 0).astype(int) @ (X != 0).T
        distances[n_shared_terms == 0] = 1
    return distances


@parametrize_metrics
@pytest.mark.parametrize("k", [1, 10, 70, 400])
@pytest.mark.parametrize("corpus_parameters", [{}, {"signed": True}, {"n_terms": 3000, "terms_per_row": 3}], ids=str)
def test_knn_and_radius_search_match_reference(instruction_set, metric, k, corpus_parameters):
    X, _, queries = make_corpus(seed=k, **corpus_parameters)
    if "terms_per_row" in corpus_parameters:
        # Remove the frequent terms, so that the index has only posting lists.
        X[:, :120] = 0
        queries[:, :120] = 0
    model = NearestNeighbors(n_neighbors=k, metric=metric).fit(csr_array(X))
    expected = compute_expected_distances(queries, X, metric)
    distances, indices = model.kneighbors(csr_array(queries))
    assert_allclose(distances, np.sort(expected)[:, :k], rtol=1e-12, atol=1e-15)
    assert_allclose(distances, np.take_along_axis(expected, indices, axis=1), rtol=1e-12, atol=1e-15)
    assert_array_equal(indices, model.kneighbors(queries, len(X))[1][:, :k])
    radius = np.quantile(distances, 0.5) + 1e-9
    assert_array_equal(model.radius_neighbors_graph(queries, radius).toarray(), expected <= radius)


@parametrize_metrics
def test_kneighbors_breaks_ties_by_index_and_finds_duplicates_at_distance_zero(metric):
    X = np.eye(200)[np.arange(1000) % 200] * 0.3
    distances, indices = NearestNeighbors(n_neighbors=6, metric=metric).fit(csr_array(X)).kneighbors()
    assert indices[207].tolist() == [7, 407, 607, 807, 0, 1]
    assert not distances[:, :4].any()


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e160), (0, 1e-170)])
def test_kneighbors_matches_reference_with_large_offset_or_extreme_scale(offset, scale):
    X, _, queries = make_corpus()
    X[:, 499] = offset
    queries[:, 499] = offset
    distances, indices = NearestNeighbors().fit(csr_array(X * scale)).kneighbors(queries * scale)
    expected_distances, expected_indices = reference.select_nearest(
        reference.compute_distances(queries * scale, X * scale), 5
    )
    assert_allclose(distances, expected_distances, rtol=1e-12)
    assert_array_equal(indices, expected_indices)


@parametrize_metrics
@pytest.mark.parametrize("to_sparse", [to_noncanonical_csr, to_wide_csr])
def test_kneighbors_is_identical_for_noncanonical_and_wide_csr(metric, to_sparse):
    X, _, queries = make_corpus()
    expected = NearestNeighbors(metric=metric).fit(csr_array(X)).kneighbors(queries)
    assert_array_equal(NearestNeighbors(metric=metric).fit(to_sparse(X)).kneighbors(to_sparse(queries)), expected)
