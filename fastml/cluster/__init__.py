"""Clustering, with scikit-learn's interface."""

from fastml._core.public_api import set_public_module as _set_public_module
from fastml.cluster._canopy import Canopy
from fastml.cluster._density_canopy import DensityCanopy
from fastml.cluster._kmeans.estimator import KMeans
from fastml.cluster._spanning.estimator import MSTClustering
from fastml.cluster._spanning.plot import plot_spanning_tree
from fastml.cluster._spanning.segmentation import segment_image
from fastml.cluster._spanning.tree import minimum_spanning_tree

__all__ = [
    "Canopy",
    "DensityCanopy",
    "KMeans",
    "MSTClustering",
    "minimum_spanning_tree",
    "plot_spanning_tree",
    "segment_image",
]

_set_public_module(__name__)
