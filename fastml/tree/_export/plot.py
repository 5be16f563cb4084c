"""Plotting of a tree with matplotlib."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastml._core.optional_dependencies import require_package
from fastml._core.typing import Float64Array
from fastml.tree._export.conditions import TreeExporter
from fastml.tree._export.node_style import NodeStyle, convert_colors

_MAX_LINE_LENGTH = 26
_MAX_PLOTTED_NODES = 2000
# The layout is computed at this font size, and the text is then scaled down to fit the axes.
_MAX_FONT_SIZE = 12
# The horizontal and vertical space for a box's border and the margin around it.
_BOX_PADDING_POINTS = (16, 34)
_POINTS_PER_INCH = 72


def plot_tree(
    decision_tree: Any,
    *,
    max_depth: int | None = None,
    feature_names: Sequence[str] | None = None,
    class_names: Any = None,
    label: str = "all",
    filled: bool = False,
    impurity: bool = True,
    node_ids: bool = False,
    proportion: bool = False,
    rounded: bool = False,
    precision: int = 3,
    ax: Any = None,
    fontsize: float | None = None,
    fill_colors: Sequence[Any] | None = None,
) -> list[Any]:
    """Plot a fitted tree. Rows that satisfy a node's condition go to its left child. Requires matplotlib.

    Parameters
    ----------
    decision_tree : DecisionTreeClassifier
        The fitted model to plot.
    max_depth : int, default=None
        The maximum depth of the nodes to draw. None draws all nodes. More than 2,000 nodes raise ValueError.
    feature_names : sequence of str, default=None
        The name of each feature. None uses `feature_names_in_`, or "feature_0", "feature_1", ... without it.
    class_names : sequence of str, default=None
        The name of each class, in the order of `classes_`. None or a boolean uses `classes_`.
    label : {"all", "root", "none"}, default="all"
        The nodes in which each statistic is preceded by its name.
    filled : bool, default=False
        Whether to color each node by its predicted class.
    impurity : bool, default=True
        Whether to show the impurity of each node.
    node_ids : bool, default=False
        Whether to show the index of each node.
    proportion : bool, default=False
        Whether to show sample counts and class weights as proportions.
    rounded : bool, default=False
        Whether to round the corners of the boxes.
    precision : int, default=3
        The number of decimal places of impurities and class weights. Thresholds are never rounded.
    ax : matplotlib Axes, default=None
        The axes to clear and draw on. None uses the current axes.
    fontsize : float, default=None
        The font size in points. None uses the largest size, up to 12, at which no boxes overlap.
    fill_colors : sequence of matplotlib colors, default=None
        The color of each class if `filled` is set, in the order of `classes_`. None uses evenly spaced hues.

    Returns
    -------
    list of matplotlib Text
        The box of each plotted node.
    """
    with require_package("matplotlib", "plot_tree"):
        import matplotlib.pyplot as plt

    exporter = TreeExporter(decision_tree, feature_names, class_names, max_depth)
    style = NodeStyle(label, filled, impurity, node_ids, proportion, precision, convert_colors(fill_colors, exporter))
    tree = exporter.tree
    nodes = exporter.list_visible_nodes()
    if len(nodes) > _MAX_PLOTTED_NODES:
        raise ValueError(
            f"max_depth must limit the plot to at most {_MAX_PLOTTED_NODES:,} nodes; "
            f"got max_depth={max_depth}, which includes {len(nodes):,}."
        )
    ax = plt.gca() if ax is None else ax
    ax.clear()
    ax.set_axis_off()
    boxes = [
        _add_box(ax, style.format_lines(exporter, node), style.get_color(exporter, node), rounded) for node in nodes
    ]

    # Sizes and y positions are in pixels. Each level of the tree is as tall as its tallest box.
    padding = np.array(_BOX_PADDING_POINTS) * ax.figure.dpi / _POINTS_PER_INCH
    box_sizes = np.array([box.get_window_extent().size for box in boxes]) + padding
    depths = tree.depths[nodes]
    level_heights = np.zeros(depths.max() + 1)
    np.maximum.at(level_heights, depths, box_sizes[:, 1])
    y_positions = np.cumsum(level_heights) - level_heights / 2
    x_positions = _compute_x_positions(exporter)
    ax.set(xlim=(x_positions[nodes].min() - 0.5, x_positions[nodes].max() + 0.5), ylim=(level_heights.sum(), 0))
    for node, box in zip(nodes, boxes, strict=True):
        box.set_position((x_positions[node], y_positions[tree.depths[node]]))
        if node == 0:
            continue
        edge = [tree.parents[node], node]
        ax.plot(x_positions[edge], y_positions[tree.depths[edge]], color="gray", linewidth=0.8, zorder=0)
        if tree.parents[node] == 0:
            midpoint = x_positions[edge].mean(), y_positions[:2].mean()
            ax.text(*midpoint, "yes" if node == 1 else "no", ha="center", va="center", backgroundcolor="white")

    required_size = box_sizes[:, 0].max() * (np.ptp(x_positions[nodes]) + 1), level_heights.sum()
    for text in ax.texts:
        text.set_fontsize(fontsize or _MAX_FONT_SIZE * min(1, *(ax.get_window_extent().size / required_size)))
    return boxes


def _add_box(ax: Any, lines: list[str], color: str, rounded: bool) -> Any:
    """Add a text box with `lines` and the fill `color` at the origin of `ax`, and return it."""
    text = "\n".join(
        textwrap.fill(line, _MAX_LINE_LENGTH, break_long_words=False, break_on_hyphens=False) for line in lines
    )
    bbox = {"boxstyle": "round" if rounded else "square", "facecolor": color, "linewidth": 0.6}
    return ax.text(
        0, 0, text, ha="center", va="center", bbox=bbox, fontsize=_MAX_FONT_SIZE, parse_math=False, usetex=False
    )


def _compute_x_positions(exporter: TreeExporter) -> Float64Array:
    """Return the x position of each node, by the Reingold-Tilford layout, with boxes at least one unit apart.

    From the leaves up, sibling subtrees are placed as close together as their contours allow. A contour holds the
    minimum and maximum x of each level of a subtree, relative to the subtree's root.
    """
    tree = exporter.tree
    nodes = exporter.list_visible_nodes()
    x_positions = np.zeros(tree.node_count)
    contours: dict[int, Float64Array] = {}
    for node in reversed(nodes):
        left = int(tree.children_left[node])
        right = int(tree.children_right[node])
        descendant_contour = np.empty((0, 2))
        if left in contours:
            left_contour = contours.pop(left)
            right_contour = contours.pop(right)
            n_common_levels = min(len(left_contour), len(right_contour))
            overlap = (left_contour[:n_common_levels, 1] - right_contour[:n_common_levels, 0]).max()
            shift = (overlap + 1) / 2
            x_positions[left] = -shift
            x_positions[right] = shift
            left_contour = left_contour - shift
            right_contour = right_contour + shift
            common_levels = np.column_stack([left_contour[:n_common_levels, 0], right_contour[:n_common_levels, 1]])
            descendant_contour = np.vstack(
                [common_levels, left_contour[n_common_levels:], right_contour[n_common_levels:]]
            )
        contours[node] = np.vstack([[0, 0], descendant_contour])
    # Convert positions relative to the parent into absolute positions.
    for node in nodes[1:]:
        x_positions[node] += x_positions[tree.parents[node]]
    return x_positions
