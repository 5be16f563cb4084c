"""Pruning of a fully grown tree."""

import heapq
from collections.abc import Callable

import numpy as np

from fastml._core.typing import Array, Float64Array
from fastml._kernels.tree.predictor import TreePredictor
from fastml._kernels.tree.traversal import accumulate_to_root, select_min_cost_subtree, traverse_preorder
from fastml.tree._data.storage import Storage, iter_row_slices
from fastml.tree._growth.training_data import TrainingData
from fastml.tree._tree import Tree, compute_gains, compute_weighted_impurities, prune_tree

N_FOLDS = 5
# The costs per split that cross-validation compares, in training errors: 0, then 0.5 to 2048 in steps of sqrt(2).
_CANDIDATE_SPLIT_COSTS = np.append(0, 0.5 * 2 ** (np.arange(25) / 2)) + 1e-9
# Padding makes an alpha from `compute_pruning_path` select that path's subtree, regardless of rounding.
_RELATIVE_ALPHA_PADDING = 1e-9
_ABSOLUTE_ALPHA_PADDING = 1e-16
_VALIDATION_VALUES_PER_BATCH = 1 << 21
_MIN_VALIDATION_BATCH_ROWS = 1024


def prune_to_max_leaves(tree: Tree, max_leaves: int) -> Tree:
    """Return the subtree of at most `max_leaves` leaves that results from expanding the highest gain first."""
    split_mask = np.zeros(tree.node_count, bool)
    gains = compute_gains(tree)
    frontier = [(0.0, 0)]
    n_leaves = 1
    while frontier and n_leaves < max_leaves:
        _, node = heapq.heappop(frontier)
        if tree.is_split[node]:
            split_mask[node] = True
            n_leaves += 1
            for child in int(tree.children_left[node]), int(tree.children_right[node]):
                heapq.heappush(frontier, (-gains[child], child))
    return prune_tree(tree, split_mask)


def prune_cost_complexity(tree: Tree, alpha: float) -> Tree:
    """Return the subtree that minimizes the total weighted impurity of its leaves plus `alpha` per leaf."""
    split_cost = alpha * (1 + _RELATIVE_ALPHA_PADDING) + _ABSOLUTE_ALPHA_PADDING
    return prune_tree(tree, _select_splits(tree, compute_weighted_impurities(tree), split_cost))


def compute_pruning_path(tree: Tree) -> tuple[Float64Array, Float64Array]:
    """Return the alphas at which weakest-link pruning shrinks `tree`, and the total leaf impurity after each.

    A link is a group of splits that are pruned together, stored as (-alpha, total gain, number of splits). Bottom up,
    each node keeps a heap of the links below it, and merges into its own link those with a higher alpha.
    """
    gains = compute_gains(tree).tolist()
    heaps: dict[int, list[tuple[float, float, int]]] = {}
    for node in np.flatnonzero(tree.is_split)[::-1].tolist():
        left_heap = heaps.pop(int(tree.children_left[node]), [])
        right_heap = heaps.pop(int(tree.children_right[node]), [])
        smaller_heap, heap = sorted((left_heap, right_heap), key=len)
        for link in smaller_heap:
            heapq.heappush(heap, link)
        gain = gains[node]
        n_splits = 1
        while heap and -heap[0][0] >= gain / n_splits:
            _, link_gain, link_n_splits = heapq.heappop(heap)
            gain += link_gain
            n_splits += link_n_splits
        heapq.heappush(heap, (-gain / n_splits, gain, n_splits))
        heaps[node] = heap
    leaf_impurity = compute_weighted_impurities(tree)[~tree.is_split].sum()
    steps = np.array([(0, leaf_impurity, 0), *sorted(heaps.get(0, []), reverse=True)])
    return np.abs(steps[:, 0]), np.cumsum(steps[:, 1])


def prune_mdl(tree: Tree) -> Tree:
    """Return the subtree of minimum description length.

    A leaf costs 1 plus its training errors, and a split costs 1 plus its test. A threshold test costs 1, and a
    categorical test the logarithm of the number of splits on its feature, or 1 if that is more.
    """
    # Leaves have the feature -2, so two extra elements keep their index in bounds.
    splits_per_feature = np.bincount(tree.feature[tree.is_split], minlength=tree.n_features + 2)
    categorical_test_costs = np.log(np.maximum(splits_per_feature[tree.feature], np.e))
    test_costs = np.where(np.isnan(tree.threshold), categorical_test_costs, 1)
    return prune_tree(tree, _select_splits(tree, 1 + _count_training_errors(tree), 1 + test_costs))


def prune_by_cross_validation(
    tree: Tree,
    data: TrainingData,
    row_mask: Array | None,
    grow_tree: Callable[[Array], Tree],
    storage: Storage,
    seed: int,
) -> Tree:
    """Prune `tree` with the cost per split that gives the fewest validation errors. Ties go to the highest cost.

    `grow_tree` grows a tree on a mask of the rows of `data`. `row_mask` holds the rows of `tree`, or is None for all.
    """
    n_rows = data.table.n_rows
    rng = np.random.default_rng(seed)
    folds = storage.allocate((n_rows,), np.uint8)
    training_mask = storage.allocate((n_rows,), bool)
    for rows in iter_row_slices(n_rows):
        folds[rows] = rng.permutation(np.arange(rows.start, rows.stop) % N_FOLDS)

    errors_by_cost = np.zeros(len(_CANDIDATE_SPLIT_COSTS))
    for fold in range(N_FOLDS):
        for rows in iter_row_slices(n_rows):
            training_mask[rows] = (folds[rows] != fold) & (True if row_mask is None else row_mask[rows])
        if not training_mask.any():
            continue
        fold_tree = grow_tree(training_mask)
        training_errors = _count_training_errors(fold_tree)
        validation_counts = _count_validation_classes(fold_tree, data, folds, fold)
        predictions = fold_tree.class_counts.argmax(axis=1)
        correct_counts = validation_counts[np.arange(fold_tree.node_count), predictions]
        validation_errors = validation_counts.sum(axis=1) - correct_counts
        for index, split_cost in enumerate(_CANDIDATE_SPLIT_COSTS):
            split_mask = _select_splits(fold_tree, training_errors, split_cost)
            errors_by_cost[index] += validation_errors[_find_leaves(fold_tree, split_mask)].sum()
    best_split_cost = _CANDIDATE_SPLIT_COSTS[::-1][errors_by_cost[::-1].argmin()]
    return prune_tree(tree, _select_splits(tree, _count_training_errors(tree), best_split_cost))


def _select_splits(tree: Tree, leaf_costs: Float64Array, split_costs: Float64Array | float) -> Array:
    """Return the split mask of the subtree that minimizes the sum of its `leaf_costs` and `split_costs`."""
    split_costs = np.broadcast_to(split_costs, tree.node_count)
    return select_min_cost_subtree(tree.children_left, tree.children_right, leaf_costs, split_costs)


def _find_leaves(tree: Tree, split_mask: Array) -> Array:
    """Return the leaves of the subtree in which only the nodes in `split_mask` keep their children."""
    nodes, _ = traverse_preorder(tree.children_left, tree.children_right, split_mask.view(np.uint8))
    return nodes[~split_mask[nodes]]


def _count_training_errors(tree: Tree) -> Float64Array:
    """Return the weight that each node would misclassify as a leaf, with the row weights scaled to a mean of 1."""
    weights = tree.weighted_n_node_samples
    return (weights - tree.class_counts.max(axis=1)) * (tree.n_node_samples[0] / weights[0])


def _count_validation_classes(tree: Tree, data: TrainingData, folds: Array, fold: int) -> Float64Array:
    """Return the weighted class counts, in each node of `tree`, of the rows whose element of `folds` is `fold`."""
    used_features, columns = np.unique(np.maximum(tree.feature, 0), return_inverse=True)
    predictor = TreePredictor(tree, columns)
    class_counts = np.zeros(tree.class_counts.shape)
    batch_size = max(_MIN_VALIDATION_BATCH_ROWS, _VALIDATION_VALUES_PER_BATCH // len(used_features))
    for start in range(0, len(folds), batch_size):
        rows = start + np.flatnonzero(folds[start : start + batch_size] == fold)
        if len(rows):
            leaves = np.empty(len(rows), np.int64)
            X = np.array([data.table.get_feature(feature, rows) for feature in used_features.tolist()], np.float64).T
            predictor.apply_dense(X, leaves)
            np.add.at(class_counts, (leaves, data.labels[rows]), 1 if data.weights is None else data.weights[rows])
    accumulate_to_root(tree.children_left, tree.children_right, class_counts)
    return class_counts
