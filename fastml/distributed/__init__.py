"""Estimators that run the local kernels on the shards of Dask arrays and data frames. Requires Dask."""

from fastml._core.optional_dependencies import require_package as _require_package
from fastml._core.public_api import set_public_module as _set_public_module

with _require_package("dask", "fastml.distributed", install='"dask[array,distributed]"'):
    from fastml.distributed._kmeans import KMeans
    from fastml.distributed._neighbors import KNeighborsClassifier, NearestNeighbors
    from fastml.distributed._tree import DecisionTreeClassifier

__all__ = ["DecisionTreeClassifier", "KMeans", "KNeighborsClassifier", "NearestNeighbors"]

_set_public_module(__name__)
