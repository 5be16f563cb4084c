"""Lazy index construction: the index is built once the cost of unindexed queries exceeds that of the build."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastml._search import index_factory
from fastml.neighbors import NearestNeighbors
from tests import data_generators, reference
from tests.subprocess_utils import run_script


@pytest.fixture
def _build_index_on_first_query():
    """Override the fixture in conftest.py, so that construction stays lazy."""


@pytest.fixture
def build_calls(monkeypatch):
    """A list that receives one item for each call of `select_index`."""
    calls = []
    select_index = index_factory.select_index

    def record_and_select_index(*arguments):
        calls.append(1)
        return select_index(*arguments)

    monkeypatch.setattr(index_factory, "select_index", record_and_select_index)
    return calls


@pytest.mark.parametrize("generator", data_generators.DATA_GENERATORS)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_index_is_built_once_and_does_not_change_results(build_calls, generator, batch_size):
    X, Q = data_generators.make_rows_and_queries(np.random.default_rng(0), generator, 600, 200, 20)
    model = NearestNeighbors().fit(X)
    expected = reference.compute_distances(Q, X).argsort(axis=1, kind="stable")[:, :5]
    assert_array_equal(model.kneighbors(Q[:batch_size])[1], expected[:batch_size])
    assert not build_calls
    with ThreadPoolExecutor(4) as pool:
        batch_indices = pool.map(lambda rows: model.kneighbors(rows)[1], np.split(Q, len(Q) // batch_size))
    assert_array_equal(np.concatenate(list(batch_indices)), expected)
    assert len(build_calls) == 1


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_failed_build_is_retried(build_calls, monkeypatch, error):
    def raise_error(*_):
        raise error

    X = np.random.default_rng(0).random((600, 20))
    model = NearestNeighbors(n_neighbors=1).fit(X)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(index_factory, "select_index", raise_error)
        assert_array_equal(model.kneighbors(X)[1].ravel(), np.arange(600))
    assert_array_equal(model.kneighbors(X)[1].ravel(), np.arange(600))
    assert len(build_calls) == 1


def test_child_forked_during_build_builds_separate_index():
    assert run_script("""
        from fastml._search import index_factory
        from fastml.neighbors import NearestNeighbors
        X = rng.random((600, 20))
        select_index = index_factory.select_index
        model = NearestNeighbors().fit(X)

        def fork_and_build(*arguments):
            index_factory.select_index = select_index
            if not os.fork():
                model.kneighbors(X)
                os._exit(int(not model._index.index.filter_stages))
            return select_index(*arguments)

        index_factory.select_index = fork_and_build
        model.kneighbors(X)
        print(os.wait()[1])
    """) == ["0"]
