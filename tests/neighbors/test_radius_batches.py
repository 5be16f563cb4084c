import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastml._search.index
from fastml._core.threads import Executor
from fastml._search import build_index
from fastml.neighbors import ClusterIndex, NearestNeighbors

rng = np.random.default_rng(0)
X = rng.integers(0, 6, (300, 4)).astype(np.float64)
Q = rng.uniform(0, 5, (120, 4))


@pytest.fixture(autouse=True)
def limit_batch_memory(monkeypatch):
    monkeypatch.setattr(fastml._search.index, "WORKING_MEMORY_BYTES", 1 << 15)


def assert_batches_equal(batches, expected):
    """Assert that several `batches` cover the queries in order, and that each equals its part of `expected`."""
    batches = list(batches)
    assert len(batches) > 1
    start = 0
    for rows, actual in batches:
        assert rows.start == start
        offsets = expected.offsets[rows.start : rows.stop + 1]
        assert_array_equal(actual.offsets, offsets - offsets[0], strict=True)
        assert_array_equal(actual.indices, expected.indices[offsets[0] : offsets[-1]], strict=True)
        assert_array_equal(actual.distances, expected.distances[offsets[0] : offsets[-1]], strict=True)
        start = rows.stop
    assert start == len(expected.offsets) - 1


@pytest.mark.parametrize("return_distance", [False, True])
@pytest.mark.parametrize("sort_results", [False, True])
@pytest.mark.parametrize("query_is_train", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "metric"), [("brute", "euclidean"), ("kd_tree", "manhattan"), ("auto", "braycurtis")]
)
def test_index_radius_batches_match_search_radius(algorithm, metric, query_is_train, sort_results, return_distance):
    index = build_index(X, metric, Executor(), algorithm=algorithm)
    queries = X if query_is_train else Q
    radii = np.linspace(0, 0.4 if metric == "braycurtis" else 4, len(queries))
    options = {
        "self_offset": 0 if query_is_train else -1,
        "sort_results": sort_results,
        "return_distance": return_distance,
    }
    expected = index.search_radius(queries, radii, Executor(), **options)
    assert len(expected.indices) > 0
    assert_batches_equal(index.search_radius_batches(queries, radii, Executor(), **options), expected)


@pytest.mark.parametrize("queries", [None, Q])
@pytest.mark.parametrize("radius", [None, 0, 3])
@pytest.mark.parametrize("algorithm", ["auto", ClusterIndex(n_probe=1)])
def test_estimator_radius_batches_match_unbatched_search(algorithm, radius, queries):
    model = NearestNeighbors(radius=2, algorithm=algorithm).fit(X)
    options = {"sort_results": True, "return_distance": True}
    expected = model._search_radius(queries, radius, **options)
    assert_batches_equal(model._search_radius_batches(queries, radius, **options), expected)
