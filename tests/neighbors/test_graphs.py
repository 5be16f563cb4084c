import numpy as np
import pytest
import sklearn.neighbors
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, Isomap, trustworthiness
from sklearn.pipeline import make_pipeline

import fastml.neighbors
from fastml.neighbors import KNeighborsTransformer, NearestNeighbors
from tests import reference

X = make_blobs(120, 3, center_box=(-2, 2), random_state=0)[0]


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_graphs_match_scikit_learn(mode):
    def iter_graphs(library):
        model = library.NearestNeighbors().fit(X)
        yield from (model.kneighbors_graph(queries, mode=mode) for queries in (None, X[:9] + 0.1))
        yield from (model.radius_neighbors_graph(queries, mode=mode) for queries in (None, X[:9] + 0.1))
        yield library.KNeighborsTransformer(mode=mode).fit_transform(X)

    for actual, expected in zip(iter_graphs(fastml.neighbors), iter_graphs(sklearn.neighbors), strict=True):
        assert (type(actual), actual.nnz) == (type(expected), expected.nnz)
        assert_allclose(actual.toarray(), expected.toarray())


def test_radius_graph_applies_one_radius_per_query():
    radii = np.linspace(0, 3, len(X))
    graph = NearestNeighbors().fit(X).radius_neighbors_graph(X, radii)
    assert_array_equal(graph.toarray(), reference.compute_distances(X, X) <= radii[:, None])


def test_dbscan_on_transformer_graph_matches_dbscan_on_rows():
    pipeline = make_pipeline(KNeighborsTransformer(n_neighbors=40), DBSCAN(0.8, metric="precomputed"))
    assert_array_equal(pipeline.fit_predict(X), DBSCAN(0.8).fit_predict(X))


def test_isomap_on_transformer_graph_matches_isomap_on_rows():
    pipeline = make_pipeline(KNeighborsTransformer(n_neighbors=10), Isomap(n_neighbors=10, metric="precomputed"))
    assert_allclose(pipeline.fit_transform(X), Isomap(n_neighbors=10).fit_transform(X), atol=1e-9)


def test_tsne_on_transformer_graph_preserves_neighborhoods():
    tsne = TSNE(perplexity=10, metric="precomputed", init="random", max_iter=400, random_state=0)
    assert trustworthiness(X, make_pipeline(KNeighborsTransformer(n_neighbors=32), tsne).fit_transform(X)) > 0.9
