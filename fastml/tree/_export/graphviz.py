"""Export of a tree in Graphviz's DOT language."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastml.tree._export.conditions import TreeExporter
from fastml.tree._export.labels import format_label
from fastml.tree._export.node_style import NodeStyle, convert_colors

# Graphviz interprets backslash escapes and HTML entities inside quoted labels.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def export_graphviz(
    decision_tree: Any,
    out_file: Any = None,
    *,
    max_depth: int | None = None,
    feature_names: Sequence[str] | None = None,
    class_names: Any = None,
    label: str = "all",
    filled: bool = False,
    leaves_parallel: bool = False,
    impurity: bool = True,
    node_ids: bool = False,
    proportion: bool = False,
    rotate: bool = False,
    rounded: bool = False,
    special_characters: bool = False,
    precision: int = 3,
    fontname: str = "helvetica",
    fill_colors: Sequence[Any] | None = None,
) -> str | None:
    """Export a fitted tree in Graphviz's DOT format. Rows that satisfy a node's condition go to its left child.

    Parameters
    ----------
    decision_tree : DecisionTreeClassifier
        The fitted model to export.
    out_file : path-like or file object, default=None
        The file to write to. If None, the text is returned.
    max_depth : int, default=None
        The maximum depth of the nodes to draw. None draws all nodes.
    feature_names : sequence of str, default=None
        The name of each feature. None uses `feature_names_in_`, or "feature_0", "feature_1", ... without it.
    class_names : sequence of str, default=None
        The name of each class, in the order of `classes_`. None or a boolean uses `classes_`.
    label : {"all", "root", "none"}, default="all"
        The nodes in which each statistic is preceded by its name.
    filled : bool, default=False
        Whether to color each node by its predicted class.
    leaves_parallel : bool, default=False
        Whether to draw all leaves in one row.
    impurity : bool, default=True
        Whether to show the impurity of each node.
    node_ids : bool, default=False
        Whether to show the index of each node.
    proportion : bool, default=False
        Whether to show sample counts and class weights as proportions.
    rotate : bool, default=False
        Whether to draw the tree from left to right instead of from top to bottom.
    rounded : bool, default=False
        Whether to round the corners of the boxes.
    special_characters : bool, default=False
        Whether to write the operator <= as ≤. Names and values are plain text in either case.
    precision : int, default=3
        The number of decimal places of impurities and class weights. Thresholds are never rounded.
    fontname : str, default="helvetica"
        The name of the font for all text.
    fill_colors : sequence of matplotlib colors, default=None
        The color of each class if `filled` is set, in the order of `classes_`. None uses evenly spaced hues.
        Requires matplotlib.

    Returns
    -------
    str or None
        The DOT source if `out_file` is None.

    Examples
    --------
    >>> from fastml.tree import DecisionTreeClassifier, export_graphviz
    >>> export_graphviz(DecisionTreeClassifier().fit([[1], [3]], [0, 1])).splitlines()[0]
    'digraph Tree {'
    """
    exporter = TreeExporter(decision_tree, feature_names, class_names, max_depth)
    style = NodeStyle(label, filled, impurity, node_ids, proportion, precision, convert_colors(fill_colors, exporter))
    tree = exporter.tree
    nodes = exporter.list_visible_nodes()
    font = _quote_string(format_label(fontname))
    box_style = "filled, rounded" if rounded else "filled"
    lines = [
        "digraph Tree {",
        f"rankdir={'LR' if rotate else 'TB'}; ordering=out;",
        f'node [shape=box, style="{box_style}", fontname={font}];',
        f"edge [fontname={font}];",
    ]
    for node in nodes:
        label_lines = style.format_lines(exporter, node)
        if special_characters and tree.is_split[node] and exporter.get_condition(node).operator == "<=":
            # Replace the last occurrence only: the feature name may contain "<=" too.
            label_lines[0] = "≤".join(label_lines[0].rsplit("<=", 1))
        node_label = _quote_string("\n".join(label_lines))
        lines.append(f'{node} [label={node_label}, fillcolor="{style.get_color(exporter, node)}"];')
        if node:
            lines.append(_format_edge(tree.parents[node], node))
    if leaves_parallel:
        leaves = "; ".join(str(node) for node in nodes if not tree.is_split[node])
        lines.append(f"{{rank=same; {leaves}}};")
    dot_source = "\n".join([*lines, "}\n"])
    if out_file is None:
        return dot_source
    if isinstance(out_file, str | os.PathLike):
        Path(out_file).write_text(dot_source, "utf-8")
    else:
        out_file.write(dot_source)
    return None


def _format_edge(parent: int, child: int) -> str:
    """Return the DOT statement for the edge from `parent` to `child`. Only the edges of the root have labels."""
    if parent != 0:
        return f"{parent} -> {child};"
    edge_label = "yes" if child == 1 else "no"
    return f'{parent} -> {child} [label=" {edge_label}"];'


def _quote_string(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'
