"""Nearest neighbors, exact or at a target recall, with scikit-learn's interface."""

from fastml._core.public_api import set_public_module as _set_public_module
from fastml.neighbors._classifier import KNeighborsClassifier
from fastml.neighbors._classifier_cv import KNeighborsClassifierCV
from fastml.neighbors._cluster_index import ClusterIndex
from fastml.neighbors._regressor import KNeighborsRegressor
from fastml.neighbors._unsupervised import KNeighborsTransformer, NearestNeighbors

__all__ = [
    "ClusterIndex",
    "KNeighborsClassifier",
    "KNeighborsClassifierCV",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
]

_set_public_module(__name__)
