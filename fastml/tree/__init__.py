"""Exact decision trees for tabular data of mixed types, in memory or out of core."""

from fastml._core.public_api import set_public_module as _set_public_module
from fastml.tree._classifier import DecisionTreeClassifier
from fastml.tree._export.graphviz import export_graphviz
from fastml.tree._export.plot import plot_tree
from fastml.tree._export.sql import export_sql
from fastml.tree._export.text import export_text

__all__ = ["DecisionTreeClassifier", "export_graphviz", "export_sql", "export_text", "plot_tree"]

_set_public_module(__name__)
