"""The DecisionTreeClassifier estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, csr_matrix
from sklearn.base import clone
from sklearn.utils import Bunch, Tags, check_random_state
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted

from fastml._core.classifier import ClassifierMixin
from fastml._core.estimator import Estimator
from fastml._core.serialization import check_saved_array
from fastml._core.threads import Executor
from fastml._core.typing import Array, ArrayLike
from fastml._core.validation import check_sample_weight
from fastml.tree import _pruning
from fastml.tree._data.schema import Schema
from fastml.tree._data.sources import Source, make_source
from fastml.tree._data.storage import Storage
from fastml.tree._data.table import TrainingTable
from fastml.tree._data.targets import (
    compute_row_weights,
    find_label_column,
    get_nonzero_weight_mask,
    read_label_column,
    read_labels,
)
from fastml.tree._growth.plan import GrowthPlan
from fastml.tree._growth.training_data import GrowerOutput, GrowthParameters, TrainingData
from fastml.tree._parameters import (
    check_parameters,
    make_categorical_mask,
    make_growth_parameters,
    resolve_max_features,
)
from fastml.tree._predictor import TablePredictor
from fastml.tree._tree import Tree, build_tree, check_tree_arrays, get_decision_paths, replace_thresholds


class DecisionTreeClassifier(ClassifierMixin, Estimator):
    """An exact decision tree for tabular data, which needs no encoding or imputation.

    Text, categorical and boolean columns are split by subsets of their categories, and numbers, dates, times and
    ordered categories by a threshold. Missing values go to the child that gives the lower impurity. The tree is the
    same for every algorithm, thread count and memory limit.

    Parameters
    ----------
    criterion : {"gini", "entropy", "log_loss"}, default="gini"
        The impurity that splits minimize. "entropy" and "log_loss" are equivalent.
    splitter : {"best"}, default="best"
        The strategy for selecting a split. scikit-learn's "random" is not supported.
    max_depth : int, default=None
        The maximum number of splits between the root and a leaf. With None, nodes are split until they are pure or
        another stopping rule applies.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float is a fraction of the training rows.
    min_samples_leaf : int or float, default=1
        The minimum number of rows in a leaf. A float is a fraction of the training rows.
    min_weight_fraction_leaf : float, default=0.0
        The minimum fraction of the total sample weight in a leaf. It must be at most 0.5.
    max_features : int, float, "sqrt" or "log2", default=None
        The number of nonconstant features that each node samples for its split. A float is a fraction of the
        features, and "sqrt" and "log2" are functions of their number. None selects all features.
    random_state : int or RandomState, default=None
        Seeds the feature sampling, the tie-breaking between features, and the folds of `pruning="cv"`. None uses a
        fixed seed.
    max_leaf_nodes : int, default=None
        The maximum number of leaves. The grown tree is pruned by keeping its splits in best-first order of impurity
        decrease. None sets no limit.
    min_impurity_decrease : float, default=0.0
        The minimum impurity decrease of a split, weighted by its node's fraction of the total sample weight.
    class_weight : dict or "balanced", default=None
        A weight for each class label, which multiplies the sample weights. "balanced" weights each class inversely
        to its frequency in `y`.
    ccp_alpha : float, default=0.0
        The cost per leaf in minimal cost-complexity pruning. 0 disables that pruning.
    monotonic_cst : None, default=None
        Monotonicity constraints are not supported, so it must be None.
    pruning : {None, "mdl", "cv"}, default=None
        Automatic pruning. "mdl" selects the subtree of minimum description length, and "cv" selects a cost per split
        by five-fold cross-validation.
    categorical_features : list of int, str or bool, default=None
        The indices, names or mask of the features to split by subsets although they hold numbers, ordered
        categories, or many numbers or dates as text. If `X` is an array, its text columns must be listed too.
    algorithm : {"auto", "sprint", "flags", "sliq"}, default="auto"
        The growth algorithm. "sprint" partitions the sorted attribute lists at each split. "flags" and "sliq" scan
        read-only lists once per level. "auto" uses "flags" while a node is too large for memory, and then "sprint".
    memory_limit : int or str, default=None
        The maximum working memory of `fit`, in bytes or as a size such as "256MB". Data that does not fit is stored
        in a temporary file. None sets no limit.
    temp_dir : str or path-like, default=None
        The directory of that temporary file. None uses the system's temporary directory.
    n_jobs : int, default=None
        The number of threads. None uses every available core.
    verbose : bool, default=False
        Whether to show a progress bar during `fit`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    tree_ : Tree
        The tree structure, as read-only arrays with scikit-learn's names.
    categories_ : list of length n_features_in_
        The sorted categories of each feature that is split by subsets, and None for every other feature.
    is_categorical_ : ndarray of shape (n_features_in_,) or None
        The mask of the features that are split by subsets, or None if there are none.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each feature's fraction of the total impurity decrease.
    n_classes_ : int
        The number of classes.
    n_outputs_ : int
        The number of outputs, which is always 1.
    max_features_ : int
        The value of `max_features`, as a number of features.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names seen in `fit`. Defined only if all of them are strings.

    Examples
    --------
    >>> from fastml.tree import DecisionTreeClassifier
    >>> X = [["red", 1], ["blue", 2], ["green", 3], ["red", 4]]
    >>> model = DecisionTreeClassifier(categorical_features=[0]).fit(X, ["stop", "go", "go", "stop"])
    >>> model.predict([["blue", 9]]).tolist()
    ['go']
    """

    _transient_attributes = ("tree_", "_predictor", "_node_classes")
    # check_input is not metadata.
    __metadata_request__fit = {"check_input": UNUSED}  # noqa: RUF012
    __metadata_request__predict = {"check_input": UNUSED}  # noqa: RUF012
    __metadata_request__predict_proba = {"check_input": UNUSED}  # noqa: RUF012

    def __init__(
        self,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: Any = None,
        random_state: Any = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        class_weight: Any = None,
        ccp_alpha: float = 0.0,
        monotonic_cst: None = None,
        pruning: str | None = None,
        categorical_features: Any = None,
        algorithm: str = "auto",
        memory_limit: int | str | None = None,
        temp_dir: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.criterion = criterion
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.random_state = random_state
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.class_weight = class_weight
        self.ccp_alpha = ccp_alpha
        self.monotonic_cst = monotonic_cst
        self.pruning = pruning
        self.categorical_features = categorical_features
        self.algorithm = algorithm
        self.memory_limit = memory_limit
        self.temp_dir = temp_dir
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, check_input: bool = True) -> Self:
        """Grow the tree, and prune it.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The training rows. They may contain missing values, but not infinity.
        y : array-like of shape (n_samples,), or str
            The class labels, or the name of the column of `X` that holds them.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative row weights. Rows of weight 0 are excluded.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_parameters(self)
        source = make_source(
            X, allow_text=self.categorical_features is not None, required_names=[y] if isinstance(y, str) else ()
        )
        executor = self._make_executor()
        has_weights = sample_weight is not None or self.class_weight is not None
        plan = GrowthPlan(
            self.algorithm,
            self.memory_limit,
            self.temp_dir,
            source.shape,
            executor,
            has_weights=has_weights,
            may_exclude_rows=has_weights or self.pruning == "cv",
        )
        with self._rollback_on_error(), plan.open_storage() as storage:
            columns, as_category = self._select_features(source, y)
            if isinstance(y, str):
                self.classes_, labels = read_label_column(source, find_label_column(source, y), storage)
            else:
                self.classes_, labels = read_labels(self, y, source.shape[0], storage)
            if sample_weight is not None:
                sample_weight = check_sample_weight(sample_weight, len(labels))
            table = TrainingTable(source, columns, as_category, storage, plan.max_categories, sample_weight)
            table.check_no_infinity(executor)
            self._set_schema(table.schema)
            weights, weight_scale = compute_row_weights(sample_weight, self.class_weight, self.classes_, labels)
            total_weight = table.n_rows if weights is None else weights.sum()
            data = TrainingData(table, labels, weights, self._make_growth_parameters(table.n_rows, total_weight))
            tree = self._fit_tree(data, weight_scale, plan, storage, executor)
            self._set_fitted_attributes(tree, table.convert_rank_thresholds(tree.feature, tree.threshold))
        return self

    def predict(self, X: ArrayLike, check_input: bool = True) -> NDArray[Any]:
        """Return the class with the largest weight in each row's leaf. A tie goes to the first class.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The rows to classify. If `X` and the training data both have string column names, columns are matched by
            name and extra columns are ignored.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted labels.
        """
        leaves = self.apply(X)
        return self._node_classes.take(leaves)

    def predict_proba(self, X: ArrayLike, check_input: bool = True) -> NDArray[np.float64]:
        """Return each class's fraction of the training weight in each row's leaf.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The rows to classify, as in :meth:`predict`.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The class probabilities, in the order of `classes_`.
        """
        leaves = self.apply(X)
        return self.tree_.value[:, 0].take(leaves, axis=0)

    def predict_log_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the natural logarithm of :meth:`predict_proba`.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The rows to classify, as in :meth:`predict`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The log-probabilities, in the order of `classes_`.
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of :meth:`predict`.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The rows to classify, as in :meth:`predict`.
        y : array-like of shape (n_samples,), or str
            The true labels, or the name of the column of `X` that holds them.
        sample_weight : array-like of shape (n_samples,), default=None
            The weight of each row in the accuracy.

        Returns
        -------
        float
            The weighted fraction of the rows that are classified correctly.
        """
        if isinstance(y, str):
            source = make_source(X, allow_text=True, required_names=[y])
            classes, labels = read_label_column(source, find_label_column(source, y), Storage())
            y = classes[labels]
        return super().score(X, y, sample_weight)

    def apply(self, X: ArrayLike, check_input: bool = True) -> NDArray[np.int64]:
        """Return the index of each row's leaf.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The input rows, as in :meth:`predict`.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        ndarray of shape (n_samples,)
            Node indices into the arrays of `tree_`.
        """
        # check_is_fitted would dominate the time of a single-row call.
        if not hasattr(self, "tree_"):
            check_is_fitted(self, "tree_")
        return self._predictor.apply(X, self._make_executor())

    def decision_path(self, X: ArrayLike, check_input: bool = True) -> csr_array | csr_matrix:
        """Return the nodes that each row visits.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The input rows, as in :meth:`predict`.
        check_input : bool, default=True
            Accepted for compatibility with scikit-learn. The input is always validated.

        Returns
        -------
        CSR matrix of shape (n_samples, n_nodes)
            An indicator matrix with a 1 for each node on a row's path.
        """
        leaves = self.apply(X)
        return get_decision_paths(self.tree_, leaves)

    def cost_complexity_pruning_path(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Bunch:
        """Grow a separate tree, and return its minimal cost-complexity pruning path.

        Parameters
        ----------
        X : array-like, sparse matrix, data frame or pyarrow.dataset.Dataset of shape (n_samples, n_features)
            The training rows, as in :meth:`fit`.
        y : array-like of shape (n_samples,), or str
            The class labels, or the name of the column of `X` that holds them.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative row weights.

        Returns
        -------
        Bunch
            `ccp_alphas` holds the values of `ccp_alpha` at which the tree shrinks, and `impurities` the total
            weighted impurity of its leaves at each.
        """
        model = clone(self).set_params(ccp_alpha=0.0, pruning=None).fit(X, y, sample_weight)
        alphas, impurities = _pruning.compute_pruning_path(model.tree_)
        return Bunch(ccp_alphas=alphas, impurities=impurities)

    def get_depth(self) -> int:
        """Return the maximum number of splits between the root and a leaf."""
        check_is_fitted(self, "tree_")
        return self.tree_.max_depth

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        check_is_fitted(self, "tree_")
        return self.tree_.n_leaves

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """Each feature's fraction of the total impurity decrease."""
        check_is_fitted(self, "tree_")
        return self.tree_.compute_feature_importances()

    @property
    def is_categorical_(self) -> NDArray[np.bool_] | None:
        """The mask of the features that are split by subsets, or None if there are none."""
        check_is_fitted(self, "tree_")
        mask = np.array([categories is not None for categories in self.categories_])
        return mask if mask.any() else None

    @property
    def _schema(self) -> Schema:
        return Schema(self._feature_types, self._feature_subtypes, self.categories_, self._ordered_categories)

    def _set_schema(self, schema: Schema) -> None:
        self._feature_types, self._feature_subtypes, self.categories_, self._ordered_categories = schema

    def _select_features(self, source: Source, y: ArrayLike) -> tuple[list[int], Array]:
        """Set the fitted feature count and names. Return the feature columns and the mask of `categorical_features`."""
        columns = list(range(source.shape[1]))
        if isinstance(y, str):
            del columns[find_label_column(source, y)]
        feature_names = source.column_names and [source.column_names[column] for column in columns]
        self._column_labels = source.column_labels
        self.n_features_in_ = len(columns)
        self.max_features_ = resolve_max_features(self.max_features, len(columns))
        self.__dict__.pop("feature_names_in_", None)
        if feature_names:
            self.feature_names_in_ = np.array(feature_names, object)
        return columns, make_categorical_mask(
            self.categorical_features, feature_names or source.column_labels, len(columns)
        )

    def _make_growth_parameters(self, n_rows: int, total_weight: float) -> GrowthParameters:
        return make_growth_parameters(self, n_rows, self.n_features_in_, len(self.classes_), total_weight)

    def _draw_seed(self) -> int:
        return 0 if self.random_state is None else int(check_random_state(self.random_state).randint(2**31))

    def _fit_tree(
        self, data: TrainingData, weight_scale: float, plan: GrowthPlan, storage: Storage, executor: Executor
    ) -> Tree:
        """Grow a tree on the rows of `data` that have a positive weight, and apply every pruning rule."""
        seed = self._draw_seed()
        row_mask = get_nonzero_weight_mask(data.weights, storage)

        def grow_tree(training_mask: Array | None) -> Tree:
            return self._build_pruned_tree(plan.grow_tree(data, training_mask, seed), weight_scale)

        n_rows = data.table.n_rows if row_mask is None else int(np.count_nonzero(row_mask))
        # Cross-validation trains on each row in all folds but one, in addition to the full tree.
        trees_per_row = _pruning.N_FOLDS if self.pruning == "cv" else 1
        with self._show_progress(executor, n_rows * trees_per_row, "row"):
            tree = grow_tree(row_mask)
            if self.pruning == "cv":
                return _pruning.prune_by_cross_validation(tree, data, row_mask, grow_tree, storage, seed)
            return tree

    def _build_pruned_tree(self, output: GrowerOutput, weight_scale: float) -> Tree:
        """Convert a grower's `output` to a `Tree`, and apply the pruning rules that need no validation rows."""
        tree = build_tree(output, self._feature_types, self.criterion != "gini", weight_scale)
        if self.max_leaf_nodes is not None:
            tree = _pruning.prune_to_max_leaves(tree, self.max_leaf_nodes)
        if self.ccp_alpha:
            tree = _pruning.prune_cost_complexity(tree, self.ccp_alpha)
        if self.pruning == "mdl":
            tree = _pruning.prune_mdl(tree)
        return tree

    def _set_fitted_attributes(self, tree: Tree, exact_thresholds: dict[int, complex]) -> None:
        """Store `tree`, with the pairs in `exact_thresholds` replacing the thresholds of the nodes that split ranks."""
        tree = replace_thresholds(tree, list(exact_thresholds), [pair.real for pair in exact_thresholds.values()])
        self._threshold_residuals = {node: pair.imag for node, pair in exact_thresholds.items()}
        self._tree_arrays = tree.arrays
        self._uses_entropy = tree.entropy
        self.n_classes_ = len(self.classes_)
        self.n_outputs_ = 1
        self._rebuild_transient_state()

    def _validate_state(self) -> None:
        check_saved_array("classes_", self.classes_, (self.n_classes_,))
        if hasattr(self, "feature_names_in_"):
            check_saved_array("feature_names_in_", self.feature_names_in_, (self.n_features_in_,))
        self._schema.check_consistency(self.n_features_in_)
        if self._column_labels is not None and len(self._column_labels) != self.n_features_in_:
            raise ValueError(f"_column_labels must have length {self.n_features_in_}; got {len(self._column_labels)}.")
        check_tree_arrays(self._tree_arrays, self.n_features_in_, self.n_classes_)
        exact_nodes = list(self._threshold_residuals)
        check_saved_array(
            "the features of _threshold_residuals",
            self._tree_arrays["feature"][exact_nodes],
            (None,),
            index_bound=self.n_features_in_,
        )

    def _rebuild_transient_state(self) -> None:
        self.tree_ = Tree(self._tree_arrays, self.n_features_in_, self._uses_entropy)
        feature_names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        self._predictor = TablePredictor(
            self.tree_, self._schema, self._threshold_residuals, feature_names, self._column_labels
        )
        self._node_classes = self.classes_.take(self.tree_.class_counts.argmax(axis=1))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags
