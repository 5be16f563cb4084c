"""Export of a tree as indented text."""

from collections.abc import Sequence
from typing import Any

from fastml._core.parameters import check_integer
from fastml.tree._export.conditions import TreeExporter


def export_text(
    decision_tree: Any,
    *,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    max_depth: int | None = 10,
    spacing: int = 3,
    decimals: int | None = None,
    show_weights: bool = False,
) -> str:
    """Export the rules of a fitted tree as indented text, with one line for each branch.

    Parameters
    ----------
    decision_tree : DecisionTreeClassifier
        The fitted model to export.
    feature_names : sequence of str, default=None
        The name of each feature. None uses `feature_names_in_`, or "feature_0", "feature_1", ... without it.
    class_names : sequence of str, default=None
        The name of each class, in the order of `classes_`. None uses `classes_`.
    max_depth : int or None, default=10
        The depth at which each subtree is summarized in one line. None exports all nodes.
    spacing : int, default=3
        The number of spaces in one level of indentation.
    decimals : int, default=None
        The number of decimal places of thresholds. None prints the exact thresholds that `predict` applies.
    show_weights : bool, default=False
        Whether to show the total weight of each class in each leaf.

    Returns
    -------
    str
        The rules.

    Examples
    --------
    >>> from fastml.tree import DecisionTreeClassifier, export_text
    >>> model = DecisionTreeClassifier().fit([[1.9], [3.0]], ["small", "large"])
    >>> print(export_text(model, feature_names=["length"]), end="")
    |--- length <= 2.45
    |   |--- class: small
    |--- length > 2.45
    |   |--- class: large
    """
    exporter = TreeExporter(decision_tree, feature_names, class_names, max_depth)
    spacing = check_integer("spacing", spacing, 1)
    decimals = None if decimals is None else check_integer("decimals", decimals, 0)
    tree = exporter.tree
    lines = []

    def add_line(depth: int, text: str) -> None:
        lines.append(f"|{' ' * spacing}" * depth + f"|{'-' * spacing} {text}\n")

    for node in exporter.list_visible_nodes():
        depth = int(tree.depths[node])
        if node:
            parent = int(tree.parents[node])
            condition = exporter.get_condition(parent)
            if node != parent + 1:  # In preorder, the left child directly follows its parent.
                condition = condition.negate()
            add_line(depth - 1, condition.format_text(show_missing=exporter.has_missing(parent), decimals=decimals))
        if not tree.is_split[node]:
            weights = f"weights: {tree.class_counts[node].tolist()} " if show_weights else ""
            add_line(depth, f"{weights}class: {exporter.get_predicted_class(node)}")
        elif depth == exporter.max_depth:
            add_line(depth, f"more splits, mostly class: {exporter.get_predicted_class(node)}")
    return "".join(lines)
