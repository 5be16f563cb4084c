"""Models of every released format load_fixture with the same outputs, and corrupted ones are rejected."""

import gzip
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import joblib
import numpy as np
import polars as pl
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator

from fastml._core.migrations import migrate_state
from fastml.neighbors import NearestNeighbors
from fastml.tree import DecisionTreeClassifier
from tests.saved.models import fit_models, get_outputs
from tests.subprocess_utils import run_script

FIXTURES = sorted(Path(__file__).parent.glob("format_*/*.pickle.gz"))
parametrize_fixtures = pytest.mark.parametrize(
    "path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name.split('.')[0]}"
)


@pytest.fixture(scope="module")
def current_models():
    return fit_models()


def load_fixture(path):
    return pickle.loads(gzip.decompress(path.read_bytes()))


def assert_outputs_equal(model, queries, expected):
    actual = get_outputs(model, queries)
    # An index that is tuned again on another processor may find other rows.
    if getattr(getattr(model, "index_", None), "n_probe", 1) is None:
        assert np.mean(actual[0] == expected[0]) > 0.8
        return
    for actual_output, expected_output in zip(actual, expected, strict=True):
        if actual_output.dtype.kind == "f":
            assert_allclose(actual_output, expected_output, atol=1e-4 if "neural" in type(model).__module__ else 1e-7)
        else:
            assert_array_equal(actual_output, expected_output)


def test_every_estimator_has_a_fixture():
    packages = [
        import_module(f"fastml.{name}") for name in ("neighbors", "cluster", "tree", "text", "neural", "distributed")
    ]
    public = {getattr(package, name) for package in packages for name in package.__all__}
    models = [load_fixture(path)[0] for path in FIXTURES]
    saved = {type(part) for model in models for part in (model, getattr(model, "index_", None))}
    missing = {cls for cls in public - saved if isinstance(cls, type) and issubclass(cls, BaseEstimator)}
    assert missing == {packages[-1].DecisionTreeClassifier}  # which is saved as the local class


@parametrize_fixtures
def test_fixture_loads_with_recorded_outputs(path):
    assert_outputs_equal(*load_fixture(path))


@parametrize_fixtures
def test_joblib_and_skops_round_trips_keep_outputs(path, tmp_path):
    model, queries, expected = load_fixture(path)
    joblib.dump(model, tmp_path / "model")
    assert_outputs_equal(joblib.load(tmp_path / "model", mmap_mode="r"), queries, expected)
    saved = skops.io.dumps(model)
    names = skops.io.get_untrusted_types(data=saved)
    assert all(name.startswith("fastml.") and "._" not in name for name in names)
    assert_outputs_equal(skops.io.loads(saved, trusted=names), queries, expected)


@parametrize_fixtures
def test_concurrent_first_queries_give_recorded_outputs(path):
    model, queries, expected = load_fixture(path)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: assert_outputs_equal(model, queries, expected), range(12)))


def test_forked_child_gives_recorded_outputs():
    # torch's and Dask's own threads do not survive a fork.
    paths = [str(path) for path in FIXTURES if not path.name.startswith(("codes", "ndc", "sharded"))]
    script = f"""
        from pathlib import Path
        from tests.saved.test_saved import assert_outputs_equal, load_fixture
        cases = [load_fixture(Path(path)) for path in {paths}]
        for case in cases:
            assert_outputs_equal(*case)
        if not os.fork():
            for case in cases:
                assert_outputs_equal(*case)
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_script(script) == ["0"]


def generate_corrupted_values(value):
    """Yield copies of `value` in which one array or integer is invalid."""
    if isinstance(value, np.ndarray):
        yield from (value[:-1] if value.ndim else None, value[None], value[..., :1] if value.ndim else None, None)
        if value.dtype.kind in "iuf":
            yield from (value.astype(np.complex64), np.full_like(value, 99), np.zeros_like(value), np.flip(value))
            yield np.full_like(value, np.nan) if value.dtype.kind == "f" else ~np.zeros_like(value) - 9
    elif type(value) is int:
        yield from (value + 1, 0, -3)
    elif isinstance(value, dict):
        for name, part in value.items():
            yield from ({**value, name: corrupted} for corrupted in generate_corrupted_values(part))
    elif isinstance(value, tuple | list) and len(value) < 4:
        for index, part in enumerate(value):
            yield from (
                type(value)([*value[:index], corrupted, *value[index + 1 :]])
                for corrupted in generate_corrupted_values(part)
            )
    elif type(value).__name__ == "ClusterIndex":
        for state in generate_corrupted_values({name: part for name, part in vars(value).items() if name != "_index"}):
            corrupted = type(value)()
            vars(corrupted).update(state)
            yield corrupted


@parametrize_fixtures
def test_corrupted_state_raises_value_error_or_runs(path):
    model, queries, _ = load_fixture(path)
    n_rejected = 0
    state = model.__getstate__()
    fitted = {name: value for name, value in state.items() if name not in model.get_params() and name != "_state_dict"}
    for corrupted in generate_corrupted_values(fitted):
        with warnings.catch_warnings(action="ignore"):
            try:
                loaded = type(model)()
                loaded.__setstate__(state | corrupted)
                get_outputs(loaded, queries)
            except ValueError:
                n_rejected += 1
    assert n_rejected


@parametrize_fixtures
def test_truncated_array_and_unknown_format_are_rejected(path):
    model, _, _ = load_fixture(path)
    state = model.__getstate__()
    for name in {"_fit_X", "_labels", "_y", "_idf", "cluster_centers_", "edges_", "_mean"} & set(state):
        if isinstance(state[name], np.ndarray):
            with pytest.raises(ValueError, match=r"is corrupted: .* must have shape"):
                type(model)().__setstate__(state | {name: state[name][:-1]})
    with pytest.raises(ValueError, match="saved in format 999"):
        type(model)().__setstate__(state | {"_format_version": 999})


@parametrize_fixtures
def test_unaligned_buffers_load_with_recorded_outputs(path):
    model, queries, expected = load_fixture(path)
    buffers = []
    saved = pickle.dumps(model, 5, buffer_callback=buffers.append)
    shifted = [memoryview(b"\0" + buffer.raw().tobytes())[1:] for buffer in buffers]
    assert_outputs_equal(pickle.loads(saved, buffers=shifted), queries, expected)


def test_dict_parameter_with_csr_key_survives_pickling():
    model = DecisionTreeClassifier(class_weight={"csr": 2, "dev": 1}).fit([[0], [1]], ["csr", "dev"])
    assert pickle.loads(pickle.dumps(model)).class_weight == {"csr": 2, "dev": 1}


def test_state_without_a_parameter_is_rejected():
    state = DecisionTreeClassifier().fit([[0], [1]], [0, 1]).__getstate__()
    del state["n_jobs"]
    with pytest.raises(ValueError, match=r"corrupted.*n_jobs"):
        object.__new__(DecisionTreeClassifier).__setstate__(state)


@parametrize_fixtures
def test_migrated_state_has_the_attributes_of_a_new_model(path, current_models):
    migrated = load_fixture(path)[0]
    current = current_models[path.name.split(".")[0]][0]
    assert migrated.__getstate__().keys() - {"_rounds_large_integers"} == current.__getstate__().keys()


def test_subclass_is_migrated_like_its_public_base_class():
    class CustomTree(DecisionTreeClassifier):
        pass

    assert migrate_state(CustomTree, {"_kinds": ["numbers"]}, 1)["_feature_types"] == ["numbers"]


def test_format_1_model_keeps_rounding_large_integers():
    X = 1_700_000_000_000_000_001 + 100 * np.arange(20)[:, None]
    rounded = NearestNeighbors(n_neighbors=2).fit(X.astype(np.float64))
    loaded = NearestNeighbors()
    loaded.__setstate__(rounded.__getstate__() | {"_fit_X": X, "_format_version": 1})
    assert_array_equal(loaded.kneighbors(X), rounded.kneighbors(X.astype(np.float64)))
    assert loaded.fit(X).kneighbors(X)[0][0].tolist() == [0, 100]


def test_format_1_model_keeps_accepting_temporal_columns():
    table = pl.DataFrame({"t": np.array([0, 5, 9], "M8[ms]"), "x": [0.0, 0.0, 0.0]})
    fitted = NearestNeighbors(n_neighbors=1).fit(table.cast(pl.Float64))
    loaded = NearestNeighbors()
    loaded.__setstate__(fitted.__getstate__() | {"_format_version": 1})
    assert loaded.kneighbors(table)[1].ravel().tolist() == [0, 1, 2]
