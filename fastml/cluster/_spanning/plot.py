"""A matplotlib plot of a fitted MSTClustering."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from fastml._core.optional_dependencies import require_package
from fastml._core.typing import Array, IndexArray
from fastml.cluster._spanning.estimator import MSTClustering

_COLORMAP = "tab10"
_N_COLORS = 10
# Marker areas are in square points. They shrink as the rows increase, to limit overlap.
_MAX_MARKER_AREA = 20
_TOTAL_MARKER_AREA = 8000


def plot_spanning_tree(model: MSTClustering, *, ax: Any = None) -> Any:
    """Plot the rows colored by cluster, the tree in gray, and the cut edges in dashed red. Requires matplotlib.

    Rows with more than two features are projected onto their first two principal components.

    Parameters
    ----------
    model : MSTClustering
        A fitted estimator whose metric is not "precomputed".
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None means the current axes.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that contain the plot.
    """
    with require_package("matplotlib", "plot_spanning_tree"):
        import matplotlib.pyplot as plt

    if not isinstance(model, MSTClustering):
        raise TypeError(f"model must be an MSTClustering; got {type(model).__name__}.")
    check_is_fitted(model, "labels_")
    if model._fit_X is None:
        raise ValueError("model must be fitted on rows, which provide the positions to plot; got metric='precomputed'.")
    positions = _project_to_plane(model._fit_X)
    if ax is None:
        ax = plt.gca()

    cut_edges = model.cut_edges_[: model.n_clusters_ - 1]
    _plot_edges(ax, positions, np.delete(model.edges_, cut_edges, axis=0), color="gray", linewidth=0.6, zorder=1)
    _plot_edges(ax, positions, model.edges_[cut_edges], color="red", linewidth=2, linestyle="--", zorder=3)
    ax.scatter(
        *positions.T,
        c=model.labels_ % _N_COLORS,
        cmap=_COLORMAP,
        vmin=-0.5,
        vmax=_N_COLORS - 0.5,
        s=min(_MAX_MARKER_AREA, 1 + _TOTAL_MARKER_AREA / len(positions)),
        zorder=2,
    )
    ax.set_aspect("equal", "datalim")
    return ax


def _project_to_plane(X: Array) -> Array:
    """Return two coordinates for each row of `X`. With one feature, the second coordinate is 0."""
    from sklearn.decomposition import PCA

    if min(X.shape) > 2:
        X = np.asarray(PCA(2, random_state=0).fit_transform(X))
    return np.column_stack([X[:, :2], np.zeros(len(X))])[:, :2]


def _plot_edges(ax: Any, positions: Array, edges: IndexArray, **line_style: Any) -> None:
    """Plot `edges` between `positions` as a single line, which a NaN vertex interrupts after each edge."""
    vertices = np.pad(positions[edges], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
    ax.plot(*vertices.reshape(-1, 2).T, **line_style)
