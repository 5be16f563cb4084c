"""Behavior that is common to all estimators."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import cluster, distributed, neighbors, text, tree

# Trees match columns by name. All other estimators require the column order of fit.
POSITIONAL_ESTIMATORS = [
    *(getattr(neighbors, name)() for name in neighbors.__all__ if name != "ClusterIndex"),
    neighbors.KNeighborsClassifier(algorithm=neighbors.ClusterIndex(n_probe=3, enhance=True)),
    cluster.Canopy(),
    cluster.DensityCanopy(),
    cluster.KMeans(random_state=0),
    cluster.MSTClustering(3),
    *(getattr(text, name)() for name in text.__all__ if name.endswith("RCClassifier")),
]
ESTIMATORS = [*POSITIONAL_ESTIMATORS, tree.DecisionTreeClassifier()]
X, y = load_wine(return_X_y=True)
parametrize_estimators = pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)


def get_predictions(model, rows):
    return model.predict(rows) if hasattr(model, "predict") else model.kneighbors(rows)


def get_expected_failed_checks(estimator):
    """Return the checks that scikit-learn's own version of `estimator` fails too, each with the reason."""
    if not isinstance(estimator, cluster.KMeans):
        return {}
    names = [f"check_sample_weight_equivalence_on_{storage}_data" for storage in ("dense", "sparse")]
    return dict.fromkeys(names, "the random initialization differs between weighted and repeated rows")


@parametrize_with_checks(
    ESTIMATORS + [getattr(distributed, name)() for name in distributed.__all__],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@parametrize_estimators
def test_pickle_preserves_predictions_and_names_no_private_module(estimator):
    model = clone(estimator).fit(X, y)
    assert not re.search(rb"fastml[.\w]*\._", pickle.dumps(model))
    assert_array_equal(get_predictions(pickle.loads(pickle.dumps(model)), X), get_predictions(model, X))


def make_tensor(rows):
    return pytest.importorskip("torch").tensor(rows, requires_grad=True)


@parametrize_estimators
@pytest.mark.parametrize("convert", [np.ndarray.tolist, pd.DataFrame, pl.DataFrame, make_tensor])
def test_predictions_do_not_depend_on_input_container(estimator, convert):
    expected = get_predictions(clone(estimator).fit(X, y), X)
    assert_array_equal(get_predictions(clone(estimator).fit(convert(X), y), convert(X)), expected)


@pytest.mark.parametrize("estimator", POSITIONAL_ESTIMATORS, ids=repr)
def test_prediction_rejects_reordered_columns(estimator):
    table = pd.DataFrame(X).add_prefix("x")
    with pytest.raises(ValueError, match="same order"):
        get_predictions(clone(estimator).fit(table, y), table.iloc[:, ::-1])


@parametrize_estimators
def test_failed_fit_preserves_previous_state(estimator):
    model = clone(estimator)
    X_invalid = np.full((len(y), 2), np.inf)
    with pytest.raises(ValueError, match="infinity"):
        model.fit(X_invalid, y)
    with pytest.raises(NotFittedError):
        get_predictions(model, X)
    expected = get_predictions(model.fit(X, y), X)
    with pytest.raises(ValueError, match="infinity"):
        model.fit(X_invalid, y)
    assert_array_equal(get_predictions(model, X), expected)


@parametrize_estimators
def test_verbose_shows_progress_bar(estimator, capsys):
    get_predictions(clone(estimator).set_params(verbose=True).fit(X, y), X)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("estimator", [tree.DecisionTreeClassifier(), cluster.KMeans(3, random_state=0)], ids=repr)
def test_metadata_routing_passes_sample_weight_without_a_request(estimator):
    weights = (y != 2).astype(float)
    expected = clone(estimator).fit(X, y, sample_weight=weights).predict(X)
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(clone(estimator)).fit(X, y, sample_weight=weights)
    assert_array_equal(pipeline.predict(X), expected)
