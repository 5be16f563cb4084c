"""Pairwise distances and silhouette scores."""

from fastml._core.public_api import set_public_module as _set_public_module
from fastml.metrics._pairwise import pairwise_distances
from fastml.metrics._silhouette import silhouette_samples, silhouette_score

__all__ = ["pairwise_distances", "silhouette_samples", "silhouette_score"]

_set_public_module(__name__)
