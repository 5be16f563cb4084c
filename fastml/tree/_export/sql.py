"""Export of a tree as one SQL expression."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fastml._core.parameters import check_choice
from fastml.tree._export.conditions import TreeExporter
from fastml.tree._export.sql_literals import DUCKDB, POSTGRESQL, SQLITE, format_identifier, format_literal
from fastml.tree._export.sql_predicates import PredicateFormatter, has_time_zone
from fastml.tree._export.sql_temporal import format_offset_guard
from fastml.tree._export.temporal import format_timestamp

# DuckDB allocates a vector for every operand of an expression.
MAX_LEAVES = 10_000
# Parsing a UTC offset in SQLite takes about 600 characters per split, which DuckDB needs milliseconds to discard.
_MAX_OFFSET_PARSING_SPLITS = 500
_INDENT = "  "


def export_sql(decision_tree: Any, *, feature_names: Sequence[str] | None = None, dialect: str | None = None) -> str:
    """Export a fitted tree as a SQL expression for SQLite, DuckDB and PostgreSQL.

    The expression returns exactly the model's predictions, also for NULL, NaN and unseen categories, and in any session
    time zone. It has one WHEN clause for each split, and nests CASE at most log2(n_leaves) levels deep.

    Parameters
    ----------
    decision_tree : DecisionTreeClassifier
        The fitted model to export. It must have at most 10,000 leaves.
    feature_names : sequence of str, default=None
        The SQL column name of each feature. None uses `feature_names_in_`, or "feature_0", "feature_1", ... without it.
    dialect : {"sqlite", "duckdb", "postgresql"}, default=None
        The engine that will evaluate the expression. None writes one expression for all three. A dialect is required
        for bytes, for text that contains NUL, and for durations in SQLite, which must be numbers of seconds. SQLite
        also requires it for UTC offsets other than zero, if over 500 splits are on timestamps with a time zone.

    Returns
    -------
    str
        The SQL expression.

    Examples
    --------
    >>> from fastml.tree import DecisionTreeClassifier, export_sql
    >>> model = DecisionTreeClassifier().fit([[1.9], [3.0]], ["small", "large"])
    >>> print(export_sql(model, feature_names=["length"]))
    CASE
      WHEN "length" <= 2.45e0 THEN 'small'
      ELSE 'large'
    END
    """
    check_choice("dialect", dialect, (None, SQLITE, DUCKDB, POSTGRESQL))
    exporter = TreeExporter(decision_tree, feature_names)
    if exporter.tree.n_leaves > MAX_LEAVES:
        raise ValueError(
            f"decision_tree must have at most {MAX_LEAVES:,} leaves for SQL export; got {exporter.tree.n_leaves:,}. "
            "Fit with pruning or max_leaf_nodes."
        )
    _check_distinct_names(exporter, dialect)
    return _CaseWriter(exporter, dialect).format_subtree(0, exporter.tree.node_count, indent="")


class _CaseWriter:
    """Writes subtrees as CASE expressions. In preorder, a subtree is a range of nodes."""

    def __init__(self, exporter: TreeExporter, dialect: str | None) -> None:
        self.exporter = exporter
        self.tree = exporter.tree
        self.dialect = dialect
        split_features = self.tree.feature[self.tree.is_split].tolist()
        self.zoned_split_features = [feature for feature in split_features if has_time_zone(exporter, feature)]
        self.parse_offsets = dialect is not None or len(self.zoned_split_features) <= _MAX_OFFSET_PARSING_SPLITS
        self.class_literals = [format_literal(label, dialect, "a class label") for label in _list_labels(exporter)]

    def format_subtree(self, start: int, stop: int, indent: str) -> str:
        """Return the expression for the subtree of the nodes in `range(start, stop)`."""
        if not self.tree.is_split[start]:
            return self.class_literals[self.tree.class_counts[start].argmax()]
        clause_indent = indent + _INDENT
        clauses = "".join(f"{clause_indent}{clause}\n" for clause in self._iter_clauses(start, stop, clause_indent))
        return f"CASE\n{clauses}{indent}END"

    def _iter_clauses(self, start: int, stop: int, indent: str) -> Iterator[str]:
        """Yield a WHEN clause for each split on the path that always takes the larger child, and then ELSE.

        Only the smaller child is nested, so the depth of the expression and of the recursion is logarithmic.
        """
        if start == 0 and not self.parse_offsets:
            for feature in sorted(set(self.zoned_split_features)):
                column = format_identifier(self.exporter.feature_names[feature], self.dialect)
                yield f"WHEN {format_offset_guard(column)} THEN NULL"
        while self.tree.is_split[start]:
            right_child = int(self.tree.children_right[start])
            # The predicate is that of the child without the missing values, for which it is NULL or false.
            matching_nodes = range(start + 1, right_child)
            other_nodes = range(right_child, stop)
            condition = self.exporter.get_condition(start)
            if condition.includes_missing or condition.operator == "is missing":
                condition = condition.negate()
                matching_nodes, other_nodes = other_nodes, matching_nodes
            formatter = PredicateFormatter(self.exporter, start, self.dialect, self.parse_offsets)
            predicate = formatter.format_condition(condition)
            if len(matching_nodes) > len(other_nodes):
                predicate = f"({predicate}) IS NOT TRUE"
                matching_nodes, other_nodes = other_nodes, matching_nodes
            yield f"WHEN {predicate} THEN {self.format_subtree(matching_nodes.start, matching_nodes.stop, indent)}"
            start = other_nodes.start
            stop = other_nodes.stop
        yield f"ELSE {self.format_subtree(start, stop, indent)}"


def _list_labels(exporter: TreeExporter) -> list[Any]:
    """Return the class labels as Python objects. Bytes are decoded, since a string is valid in every engine."""
    classes = exporter.model.classes_
    labels = classes.tolist()
    if classes.dtype.kind == "M" and isinstance(labels[0], int):  # `tolist` converts nanoseconds to integers.
        return [format_timestamp(label, omit_midnight=False) for label in labels]
    return [label.decode() if isinstance(label, bytes) else label for label in labels]


def _check_distinct_names(exporter: TreeExporter, dialect: str | None) -> None:
    """Raise ValueError if the name of a split feature could refer to the column of another feature."""
    # SQLite and DuckDB ignore the case of ASCII letters, even in quoted names.
    keys = [
        name if dialect == POSTGRESQL else name.encode(errors="surrogatepass").lower()
        for name in exporter.feature_names
    ]
    key_counts = Counter(keys)
    for feature in sorted(set(exporter.tree.feature[exporter.tree.is_split].tolist())):
        if key_counts[keys[feature]] > 1:
            names = [name for name, key in zip(exporter.feature_names, keys, strict=True) if key == keys[feature]]
            raise ValueError(
                f"feature_names must be distinct, in more than case unless dialect is 'postgresql'; got {names}."
            )
