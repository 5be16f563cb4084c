"""Prediction of the leaf of each row of a table."""

import warnings
from functools import cached_property, partial

import numpy as np

from fastml._core.serialization import FLOAT_DTYPES
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, IndexArray, Matrix
from fastml._kernels.sparse.rows import CsrView
from fastml._kernels.tree.predictor import TreePredictor
from fastml._search import check_int32_shape
from fastml.tree._data.encoder import FeatureEncoder
from fastml.tree._data.ranks import make_pairs
from fastml.tree._data.schema import EMPTY, NUMBER, Schema
from fastml.tree._data.sources import Source, make_source
from fastml.tree._tree import Tree, replace_thresholds

_NODE_VISITS_PER_TASK = 1 << 17
# The fixed cost of a row, in node visits.
_ROW_OVERHEAD_VISITS = 8
# Bounds the float64 copy that a task makes of rows of another dtype.
_MAX_CONVERTED_VALUES_PER_TASK = 1 << 20
# A sparse task allocates one dense row, so it needs enough rows to amortize that.
_MIN_SPARSE_ROWS_PER_TASK = 1024
_FEATURES_PER_SPARSE_ROW = 64
_MAX_NAMES_IN_ERROR = 5


class TablePredictor:
    """Applies `tree` to tables that have the `schema` and the `feature_names` or `column_labels` of its training data.

    `threshold_residuals` completes the thresholds that float64 cannot represent, by node.
    """

    def __init__(
        self,
        tree: Tree,
        schema: Schema,
        threshold_residuals: dict[int, float],
        feature_names: list[str] | None,
        column_labels: list[str] | None,
    ) -> None:
        self.tree = tree
        self.schema = schema
        self.threshold_residuals = threshold_residuals
        self.feature_names = feature_names
        self.column_labels = column_labels
        self.is_numeric = set(schema.feature_types) <= {NUMBER, EMPTY} and not threshold_residuals
        self.rows_per_task = _NODE_VISITS_PER_TASK // (_ROW_OVERHEAD_VISITS + tree.max_depth) + 1

    @cached_property
    def encoder_and_predictor(self) -> tuple[FeatureEncoder, TreePredictor]:
        """The encoder of the features that the tree uses, and the predictor for its output."""
        used_features = np.unique(self.tree.feature[self.tree.is_split])
        encoded_columns = np.searchsorted(used_features, self.tree.feature)
        nodes = np.array(list(self.threshold_residuals), np.intp)
        pairs = make_pairs(self.tree.threshold[nodes], np.array(list(self.threshold_residuals.values())))
        features = self.tree.feature[nodes]
        ranks = np.empty(len(nodes))
        cut_points = {}
        for feature in np.unique(features).tolist():
            cut_points[feature], ranks[features == feature] = np.unique(pairs[features == feature], return_inverse=True)
        predictor = TreePredictor(replace_thresholds(self.tree, nodes, ranks), encoded_columns)
        return FeatureEncoder(self.schema, used_features, cut_points), predictor

    def apply(self, X: ArrayLike, executor: Executor) -> IndexArray:
        """Validate `X`, and return the index of each row's leaf."""
        source = make_source(X, allow_text=not self.is_numeric, required_names=self.feature_names or ())
        columns = self.match_columns(source)
        leaves = np.empty(source.shape[0], np.int64)
        matrix = source.to_numeric_matrix(columns) if self.is_numeric else None
        if matrix is not None:
            source.check_no_infinity(matrix, columns, executor)
            self._apply_to_matrix(self.tree._predictor, matrix, leaves, executor)
            return leaves

        encoder, predictor = self.encoder_and_predictor
        columns = columns or list(range(source.shape[1]))
        used_columns = [columns[feature] for feature in encoder.used_features]
        start = 0
        for batch in encoder.iter_encoded_batches(source, columns):
            source.check_no_infinity(batch, used_columns, executor)
            self._apply_to_matrix(predictor, batch, leaves[start : start + len(batch)], executor)
            start += len(batch)
        return leaves

    def match_columns(self, source: Source) -> list[int] | None:
        """Return the column of `source` for each feature if both have names, or None to match them by position."""
        if self.feature_names is not None and source.column_names is not None:
            column_by_name = {name: column for column, name in enumerate(source.column_names)}
            missing_names = [name for name in self.feature_names if name not in column_by_name]
            if missing_names:
                message = f"X must have every column seen in fit; missing: {missing_names[:_MAX_NAMES_IN_ERROR]}."
                unseen_names = [name for name in source.column_names if name not in self.feature_names]
                if unseen_names:
                    message += f" Not seen in fit: {unseen_names[:_MAX_NAMES_IN_ERROR]}."
                raise ValueError(message)
            return [column_by_name[name] for name in self.feature_names]
        if source.shape[1] != self.tree.n_features:
            # scikit-learn's estimator checks match this message.
            raise ValueError(
                f"X has {source.shape[1]} features, but DecisionTreeClassifier is expecting {self.tree.n_features} "
                "features as input."
            )
        fitted_labels = self.feature_names or self.column_labels
        labels = source.column_names or source.column_labels
        if fitted_labels and labels and fitted_labels != labels:
            column_by_label = {label: column for column, label in enumerate(labels)}
            missing_labels = [label for label in fitted_labels if label not in column_by_label]
            if not missing_labels and len(column_by_label) == len(labels):
                return [column_by_label[label] for label in fitted_labels]
            # A data frame that was created from an array has the default labels, which are only positions.
            if list(map(str, range(len(labels)))) not in (fitted_labels, labels):
                raise ValueError(
                    f"X must have every column seen in fit; missing: {missing_labels[:_MAX_NAMES_IN_ERROR]}."
                )
        if self.feature_names is not None or source.column_names is not None:
            if source.column_names is None:
                reason = "the model was fitted with column names but X has none"
            else:
                reason = "X has column names but the model was fitted without them"
            warnings.warn(f"Columns are matched by position, because {reason}.", stacklevel=4)
        return None

    def _apply_to_matrix(self, predictor: TreePredictor, X: Matrix, leaves: IndexArray, executor: Executor) -> None:
        """Write the leaf of each row of the numeric matrix `X` to `leaves`, in parallel."""
        if not isinstance(X, np.ndarray):
            check_int32_shape(X)
            chunk_size = max(_MIN_SPARSE_ROWS_PER_TASK, X.shape[1] // _FEATURES_PER_SPARSE_ROW)
            return executor.parallel_for(partial(predictor.apply_sparse, CsrView(X), leaves), len(leaves), chunk_size)
        is_float = X.dtype in FLOAT_DTYPES

        def apply_to_rows(start: int, stop: int) -> None:
            rows = X[start:stop]
            predictor.apply_dense(rows if is_float else rows.astype(np.float64), leaves[start:stop])

        chunk_size = self.rows_per_task
        if not is_float:
            chunk_size = min(chunk_size, _MAX_CONVERTED_VALUES_PER_TASK // X.shape[1] + 1)
        executor.parallel_for(apply_to_rows, len(X), chunk_size)
