import pytest


@pytest.fixture(autouse=True)
def _build_index_on_first_query(monkeypatch):
    """Disable lazy construction. A test has too few queries to trigger the build of a filter or a tree."""
    monkeypatch.setattr("fastml._search.lazy.estimate_build_ns", lambda _: 0)
