"""The text and color of a node's box, shared by the Graphviz and matplotlib exports."""

import colorsys
from typing import Any, NamedTuple

import numpy as np

from fastml._core.optional_dependencies import require_package
from fastml._core.parameters import check_choice
from fastml._core.typing import Float64Array
from fastml.tree._export.conditions import TreeExporter
from fastml.tree._export.labels import format_label

# With more classes, the "value" line is omitted.
_MAX_DISPLAYED_CLASSES = 10
# Orange. The classes are spaced evenly around the hue circle from here.
_FIRST_CLASS_HUE = 0.08
# These two keep black text legible on a pure node.
_MAX_SATURATION = 0.6
_DARKENING_PER_SATURATION = 0.1


class NodeStyle(NamedTuple):
    """The parameters of `plot_tree` and `export_graphviz` that determine the content of a box."""

    label: str
    filled: bool
    impurity: bool
    node_ids: bool
    proportion: bool
    precision: int
    # The RGB channels of each class in [0, 255], or None for evenly spaced hues.
    class_colors: Float64Array | None

    def format_lines(self, exporter: TreeExporter, node: int) -> list[str]:
        """Return the lines of text for `node`: its split condition, if it has one, then its statistics."""
        check_choice("label", self.label, ("all", "root", "none"))
        fields = self._format_fields(exporter, node)
        show_names = self.label == "all" or (self.label == "root" and node == 0)
        lines = [f"{name} = {text}" if show_names else text for name, text in fields.items() if text]
        if not exporter.tree.is_split[node]:
            return lines
        if exporter.tree.depths[node] == exporter.max_depth:
            return [*lines, "(more splits)"]
        condition = exporter.get_condition(node).format_text(show_missing=exporter.has_missing(node), abbreviate=True)
        return [condition, *lines]

    def get_color(self, exporter: TreeExporter, node: int) -> str:
        """Return the fill color of `node` as "#rrggbb".

        The hue identifies the predicted class. The saturation increases with its margin over the second class.
        """
        probabilities = exporter.tree.value[node, 0]
        second_largest, largest = sorted([0, *probabilities])[-2:]
        margin = (largest - second_largest) * self.filled
        if self.class_colors is None:
            hue = _FIRST_CLASS_HUE + probabilities.argmax() / len(probabilities)
            saturation = _MAX_SATURATION * margin
            channels = 255 * np.array(colorsys.hsv_to_rgb(hue, saturation, 1 - _DARKENING_PER_SATURATION * saturation))
        else:
            # scikit-learn's blend with white.
            opacity = margin / (1 - second_largest)
            channels = opacity * self.class_colors[probabilities.argmax()] + (1 - opacity) * 255
        return "#" + "".join(f"{round(channel):02x}" for channel in channels)

    def _format_fields(self, exporter: TreeExporter, node: int) -> dict[str, str]:
        """Return the statistics of `node` as text, by field name, in display order."""
        tree = exporter.tree
        fields = {}
        if self.node_ids:
            fields["node"] = f"#{node}"
        if self.impurity:
            fields["entropy" if tree.entropy else "gini"] = f"{round(tree.impurity[node], self.precision):g}"
        if self.proportion:
            fields["samples"] = f"{tree.n_node_samples[node] / tree.n_node_samples[0]:.1%}"
            values = tree.value[node, 0].round(self.precision)
        else:
            fields["samples"] = f"{tree.n_node_samples[node]:,}"
            values = tree.class_counts[node].round(self.precision)
        if len(values) <= _MAX_DISPLAYED_CLASSES:
            fields["value"] = "[" + ", ".join(f"{value:.12g}" for value in values) + "]"
        fields["class"] = format_label(exporter.get_predicted_class(node))
        return fields


def convert_colors(fill_colors: Any, exporter: TreeExporter) -> Float64Array | None:
    """Return the RGB channels of `fill_colors` in [0, 255], or raise unless it is None or has one color per class."""
    if fill_colors is None:
        return None
    with require_package("matplotlib", "fill_colors"):
        from matplotlib.colors import is_color_like, to_rgb

    n_classes = len(exporter.class_names)
    is_sequence = np.iterable(fill_colors) and not isinstance(fill_colors, str)
    if not (is_sequence and len(fill_colors) == n_classes and all(map(is_color_like, fill_colors))):
        raise ValueError(
            f"fill_colors must be a list of {n_classes} matplotlib colors, one per class; got {fill_colors!r}."
        )
    return np.trunc(255 * np.array([to_rgb(color) for color in fill_colors]))
