"""A fitted tree as flat arrays with scikit-learn's names, and the functions that build, prune and validate one."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, csr_matrix, issparse
from scipy.special import xlogy

from fastml._core.migrations import migrate_tree_arrays
from fastml._core.serialization import check_offsets, check_saved_array
from fastml._core.sparse import make_csr
from fastml._core.typing import Array, ArrayLike, Float64Array, IndexArray, Matrix
from fastml._core.validation import check_matrix
from fastml._kernels.tree.predictor import TreePredictor
from fastml._kernels.tree.traversal import fill_decision_paths, traverse_preorder
from fastml._kernels.tree.tree_buffer import MISSING_DIRECTION_LEFT, MISSING_DIRECTION_NONE
from fastml.tree._data.schema import DATE, MISSING_CODE, TIME
from fastml.tree._growth.training_data import GrowerOutput

# As in scikit-learn: the children of a leaf, and its feature and threshold.
TREE_LEAF = -1
TREE_UNDEFINED = -2
_ARRAY_DTYPES = {
    "children_left": np.int64,
    "children_right": np.int64,
    "feature": np.int64,
    "threshold": np.float64,
    "missing_go_to_left": np.uint8,
    "has_missing": np.uint8,
    "n_node_samples": np.int64,
    "class_counts": np.float64,
    "level_starts": np.int64,
    "levels": np.int32,
    "levels_go_to_left": np.uint8,
}
# A threshold is rounded to this many significant digits of the distance between its adjacent values.
_THRESHOLD_DIGITS = 5
# The largest power of ten that float64 represents exactly.
_MAX_THRESHOLD_DECIMALS = 22
# A microsecond, a second and a day, in microseconds.
_DATE_RESOLUTIONS = (1, 1e6, 86_400e6)


class Tree:
    """The structure of a fitted tree, as read-only arrays. The nodes are indexed in preorder.

    Parameters
    ----------
    arrays : dict of ndarray
        The stored node arrays, by attribute name.
    n_features : int
        The number of features seen in `fit`.
    entropy : bool
        Whether the impurity is the entropy rather than the Gini index.

    Attributes
    ----------
    children_left, children_right, feature, threshold, missing_go_to_left : ndarray of shape (node_count,)
        As in scikit-learn. A categorical split has a threshold of NaN. A threshold that needs more precision than
        float64, which the classifier stores, is rounded.
    impurity, n_node_samples, weighted_n_node_samples, value : ndarray
        As in scikit-learn.
    node_count, capacity, max_depth, n_leaves, n_features, n_outputs, n_classes
        As in scikit-learn.
    levels, level_starts, levels_go_to_left : ndarray
        A categorical split sends the category codes ``levels[level_starts[node]:level_starts[node + 1]]`` left if
        ``levels_go_to_left[node]`` is set, and otherwise right. All other codes go to the other child, which has at
        least as much weight.
    class_counts : ndarray of shape (node_count, n_classes)
        The total training weight of each class in each node.
    has_missing : ndarray of shape (node_count,)
        Whether the node's training rows had missing values in its split feature.
    is_split : ndarray of shape (node_count,)
        Whether the node has children.
    depths : ndarray of shape (node_count,)
        The depth of each node, which is 0 for the root.
    parents : ndarray of shape (node_count,)
        The parent of each node, which is -1 for the root.
    arrays : dict of ndarray
        The stored node arrays, from which the other attributes are derived.
    entropy : bool
        Whether `impurity` is the entropy rather than the Gini index.
    """

    n_outputs = 1
    children_left: IndexArray
    children_right: IndexArray
    feature: IndexArray
    threshold: Float64Array
    missing_go_to_left: Array
    has_missing: Array
    n_node_samples: IndexArray
    class_counts: Float64Array
    level_starts: IndexArray
    levels: Array
    levels_go_to_left: Array

    def __init__(self, arrays: dict[str, NDArray[Any]], n_features: int, entropy: bool) -> None:
        arrays = migrate_tree_arrays(arrays)
        self.arrays: dict[str, Array] = {
            name: np.ascontiguousarray(arrays[name], dtype).view() for name, dtype in _ARRAY_DTYPES.items()
        }
        for name, values in self.arrays.items():
            values.flags.writeable = False
            setattr(self, name, values)
        self.n_features = n_features
        self.entropy = entropy
        self.node_count = len(self.class_counts)
        self.n_classes = np.array(self.class_counts.shape[1:])
        self.is_split = self.children_left != TREE_LEAF

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.arrays, self.n_features, self.entropy)

    @cached_property
    def weighted_n_node_samples(self) -> NDArray[np.float64]:
        """The total training weight in each node."""
        return np.einsum("ij->i", self.class_counts)

    @cached_property
    def value(self) -> NDArray[np.float64]:
        """The class probabilities in each node, with shape (node_count, 1, n_classes)."""
        return (self.class_counts / self.weighted_n_node_samples[:, None])[:, None]

    @cached_property
    def impurity(self) -> NDArray[np.float64]:
        """The Gini index of each node, or its entropy in bits."""
        probabilities = self.value[:, 0]
        if self.entropy:
            return np.abs(xlogy(probabilities, probabilities).sum(axis=1) / np.log(2))
        return np.abs(1 - np.square(probabilities).sum(axis=1))

    @cached_property
    def depths(self) -> NDArray[np.int64]:
        """The depth of each node, which is 0 for the root."""
        return traverse_preorder(self.children_left, self.children_right, self.is_split.view(np.uint8))[1]

    @cached_property
    def parents(self) -> NDArray[np.int64]:
        """The parent of each node, which is -1 for the root."""
        parents = np.full(self.node_count, -1)
        split_nodes = np.flatnonzero(self.is_split)
        parents[self.children_left[split_nodes]] = split_nodes
        parents[self.children_right[split_nodes]] = split_nodes
        return parents

    @property
    def max_depth(self) -> int:
        """The depth of the deepest leaf."""
        return int(self.depths.max())

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return (self.node_count + 1) // 2

    @property
    def capacity(self) -> int:
        """The length of the node arrays, which equals `node_count`."""
        return self.node_count

    @cached_property
    def _predictor(self) -> TreePredictor:
        return TreePredictor(self, self.feature)

    def apply(self, X: ArrayLike) -> NDArray[np.int64]:
        """Return the index of each row's leaf, for a tree without categorical splits.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Numeric rows. The classifier's `apply` accepts any table and any tree.
        """
        X = check_matrix(X)
        if X.shape[1] != self.n_features or len(self.levels):
            raise ValueError(
                f"X must have {self.n_features} numeric columns, and tree_ must have no categorical splits; got "
                f"{X.shape[1]} columns and {np.count_nonzero(np.isnan(self.threshold))} categorical splits. "
                "Use the classifier's method instead."
            )
        leaves = np.empty(X.shape[0], np.int64)
        self._predictor.apply_dense(np.asarray(X.toarray() if issparse(X) else X, np.float64), leaves)
        return leaves

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the class probabilities of each row's leaf, for a tree without categorical splits.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Numeric rows.
        """
        return self.value[self.apply(X), 0]

    def decision_path(self, X: ArrayLike) -> csr_array | csr_matrix:
        """Return the CSR indicator matrix of the nodes that each row visits, for a tree without categorical splits.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Numeric rows.
        """
        return get_decision_paths(self, self.apply(X))

    def compute_feature_importances(self, normalize: bool = True) -> NDArray[np.float64]:
        """Return the total impurity decrease of each feature's splits.

        Parameters
        ----------
        normalize : bool, default=True
            Whether to scale the result to a sum of 1.
        """
        split_gains = compute_gains(self)[self.is_split]
        importances: Any = np.bincount(self.feature[self.is_split], split_gains, self.n_features)
        return importances / (importances.sum() if normalize and importances.any() else 1)


def build_tree(output: GrowerOutput, feature_types: list[str], uses_entropy: bool, weight_scale: float) -> Tree:
    """Convert the `output` of a grower to a `Tree`, multiplying its class counts by `weight_scale`."""
    nodes = output.nodes
    left_children = nodes["left_child"].copy()
    is_split = left_children > 0
    weights = np.einsum("ij->i", output.class_counts)
    left_is_heavier = is_split & (weights[left_children] > weights[left_children + is_split])
    has_missing = nodes["missing_direction"] != MISSING_DIRECTION_NONE
    missing_goes_left = np.where(has_missing, nodes["missing_direction"] == MISSING_DIRECTION_LEFT, left_is_heavier)
    is_date = np.isin(feature_types, (DATE, TIME))[nodes["feature"]]
    thresholds = _compute_thresholds(nodes["left_value"], nodes["right_value"], is_date)

    # A categorical split lists only the codes of its lighter child, so that unseen codes go to the heavier one.
    code_nodes, direction_indices = _expand_ranges(nodes["category_start"], nodes["category_stop"])
    directions = output.category_directions[direction_indices]
    codes = directions >> 1
    goes_right = directions & 1
    thresholds[code_nodes] = np.nan
    has_missing[code_nodes[codes == MISSING_CODE]] = True
    is_listed = goes_right == left_is_heavier[code_nodes]
    listed_nodes = code_nodes[is_listed]
    listed_codes = codes[is_listed]
    missing_goes_left[listed_nodes[listed_codes == MISSING_CODE]] ^= True
    arrays = {
        "children_left": np.where(is_split, left_children, TREE_LEAF),
        "children_right": left_children + 1,
        "feature": nodes["feature"],
        "threshold": thresholds,
        "missing_go_to_left": missing_goes_left,
        "has_missing": has_missing,
        "n_node_samples": nodes["n_rows"],
        "class_counts": output.class_counts * weight_scale,
        "level_starts": np.append(0, np.cumsum(np.bincount(listed_nodes, minlength=len(nodes)))),
        "levels": listed_codes,
        "levels_go_to_left": ~left_is_heavier,
    }
    # Pruning with every split kept puts the nodes in preorder and resets the split fields of the leaves.
    return prune_tree(Tree(arrays, len(feature_types), uses_entropy), is_split)


def prune_tree(tree: Tree, split_mask: Array) -> Tree:
    """Return the subtree of `tree`, in preorder, in which only the nodes in `split_mask` keep their children."""
    split_mask = split_mask & tree.is_split
    order, _ = traverse_preorder(tree.children_left, tree.children_right, split_mask.view(np.uint8))
    is_split = split_mask[order]
    new_indices = np.zeros(tree.node_count + 1, np.int64)
    new_indices[order] = np.arange(len(order))
    category_starts = tree.level_starts[order]
    category_stops = np.where(is_split, tree.level_starts[order + 1], category_starts)
    _, category_indices = _expand_ranges(category_starts, category_stops)
    arrays = {
        "children_left": np.where(is_split, new_indices[tree.children_left[order]], TREE_LEAF),
        "children_right": np.where(is_split, new_indices[tree.children_right[order]], TREE_LEAF),
        "feature": np.where(is_split, tree.feature[order], TREE_UNDEFINED),
        "threshold": np.where(is_split, tree.threshold[order], TREE_UNDEFINED),
        "missing_go_to_left": tree.missing_go_to_left[order] & is_split,
        "has_missing": tree.has_missing[order] & is_split,
        "n_node_samples": tree.n_node_samples[order],
        "class_counts": tree.class_counts.take(order, axis=0),
        "level_starts": np.append(0, np.cumsum(category_stops - category_starts)),
        "levels": tree.levels[category_indices],
        "levels_go_to_left": tree.levels_go_to_left[order] & (category_stops > category_starts),
    }
    return Tree(arrays, tree.n_features, tree.entropy)


def replace_thresholds(tree: Tree, nodes: Any, thresholds: Any) -> Tree:
    """Return a copy of `tree` in which `nodes` have the given `thresholds`."""
    new_thresholds = tree.threshold.copy()
    new_thresholds[nodes] = thresholds
    return Tree({**tree.arrays, "threshold": new_thresholds}, tree.n_features, tree.entropy)


def get_decision_paths(tree: Tree, leaves: IndexArray) -> Matrix:
    """Return a CSR matrix whose row i has a 1 for each node on the path from the root to `leaves[i]`."""
    indptr = np.append(0, np.cumsum(tree.depths[leaves] + 1))
    nodes = np.empty(indptr[-1], np.int64)
    fill_decision_paths(tree.parents, leaves, indptr, nodes)
    return make_csr(np.ones(len(nodes), np.int64), nodes, indptr, tree.node_count)


def compute_weighted_impurities(tree: Tree) -> Float64Array:
    """Return each node's impurity times its fraction of the total weight."""
    return tree.impurity * (tree.weighted_n_node_samples / tree.weighted_n_node_samples[0])


def compute_gains(tree: Tree) -> Float64Array:
    """Return the decrease in weighted impurity by each node's split, which is 0 for a leaf."""
    impurities = compute_weighted_impurities(tree)
    gains = impurities - impurities[tree.children_left] - impurities[tree.children_right]
    return np.maximum(gains, 0) * tree.is_split


def check_tree_arrays(arrays: dict[str, Array], n_features: int, n_classes: int) -> None:
    """Raise ValueError unless the loaded `arrays` form a valid tree. The kernels do not check their indices."""
    n_nodes = len(arrays["class_counts"])
    shapes: dict[str, tuple[int | None, ...]] = {
        "class_counts": (n_nodes, n_classes),
        "levels": (None,),
        "level_starts": (n_nodes + 1,),
    }
    for name, dtype in _ARRAY_DTYPES.items():
        check_saved_array(name, arrays[name], shapes.get(name, (n_nodes,)), dtype, finite=name != "threshold")
    check_offsets("level_starts", arrays["level_starts"], n_nodes, len(arrays["levels"]))
    check_saved_array("levels", arrays["levels"], (None,), index_bound=2**31)
    split_nodes = np.flatnonzero(arrays["children_left"] != TREE_LEAF)
    check_saved_array("feature", arrays["feature"][split_nodes], (None,), index_bound=n_features)
    children = np.array([arrays["children_left"][split_nodes], arrays["children_right"][split_nodes]])
    if not (
        n_nodes
        and np.array_equal(np.sort(children, axis=None), np.arange(1, n_nodes))
        and (children > split_nodes).all()
        and (np.delete(arrays["children_right"], split_nodes) == TREE_LEAF).all()
    ):
        raise ValueError(
            f"children_left and children_right must form a binary tree of {n_nodes} nodes, with each parent before "
            "its children."
        )
    if not np.array_equal(np.diff(arrays["level_starts"]) > 0, np.isnan(arrays["threshold"])):
        raise ValueError("threshold must be NaN in exactly the nodes for which level_starts lists categories.")


def _expand_ranges(starts: IndexArray, stops: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Concatenate `range(starts[i], stops[i])` over all i, and return each element's i and the elements."""
    nonempty = np.flatnonzero(stops > starts)
    if not len(nonempty):
        return nonempty, nonempty
    lengths = stops[nonempty] - starts[nonempty]
    offsets = stops[nonempty] - np.cumsum(lengths)
    return np.repeat(nonempty, lengths), np.arange(lengths.sum()) + np.repeat(offsets, lengths)


def _compute_thresholds(left_values: Float64Array, right_values: Float64Array, is_date: Array) -> Float64Array:
    """Return a threshold in each [left_value, right_value), near the midpoint and with a short decimal form.

    The threshold of a date is one microsecond before a whole day or second, if the interval contains one.
    """
    with np.errstate(all="ignore"):
        midpoints = left_values / 2 + right_values / 2
        decimals = np.ceil(_THRESHOLD_DIGITS - np.log10(right_values - left_values))
        scales = 10 ** np.clip(decimals, 0, _MAX_THRESHOLD_DECIMALS)
        # Each candidate that lies in the interval replaces the earlier ones.
        thresholds = left_values.copy()
        for candidates in midpoints, np.round(midpoints * scales) / scales:
            np.copyto(thresholds, candidates, where=(left_values <= candidates) & (candidates < right_values))
        if is_date.any():
            for resolution in _DATE_RESOLUTIONS:
                candidates = np.round(midpoints / resolution) * resolution - 1
                is_valid = is_date & (left_values <= candidates) & (candidates < right_values)
                np.copyto(thresholds, candidates, where=is_valid)
    # Adding 0.0 converts -0.0 to 0.0.
    return np.where(right_values == np.inf, np.inf, thresholds + 0.0)
