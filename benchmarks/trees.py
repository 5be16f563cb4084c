"""Functions that fit each library's exact tree on a float32 matrix and return its predict function."""

import os

import numpy as np
import sklearn.tree
import xgboost
import ydf

import fastml.tree


def fit_fastml(X, y, max_depth, weights):
    return fastml.tree.DecisionTreeClassifier(max_depth=max_depth).fit(X, y, weights).predict


def fit_scikit_learn(X, y, max_depth, weights):
    return sklearn.tree.DecisionTreeClassifier(max_depth=max_depth).fit(X, y, weights).predict


def fit_ydf(X, y, max_depth, weights):
    """Fit a CART tree. ydf counts the root in `max_depth`, and by default holds out rows for pruning."""
    parameters = {
        "max_depth": -1 if max_depth is None else max_depth + 1,
        "min_examples": 1,
        "validation_ratio": 0.0,
        "num_threads": os.cpu_count(),
    }
    learner = ydf.CartLearner(label="y", weights=None if weights is None else "w", **parameters)
    model = learner.train({"x": X, "y": y} | ({} if weights is None else {"w": weights}), verbose=0)
    return lambda rows: model.predict_class({"x": rows}).astype(int)


def fit_xgboost(X, y, max_depth, weights):
    """Fit one squared-error tree, which for two classes is the Gini tree. The exact method needs a finite depth."""
    parameters = {
        "tree_method": "exact",
        "max_depth": max_depth or 100,
        "eta": 1,
        "lambda": 0,
        "min_child_weight": 0,
        "base_score": 0,
    }
    model = xgboost.train(parameters, xgboost.DMatrix(X, y, weight=weights), 1)
    return lambda rows: (model.inplace_predict(rows) > 0.5).astype(int)


def compute_gini_scores(labels, n_classes):
    """Return the Gini score of each split position in the sorted `labels`. Higher is better."""
    left = np.cumsum(labels[:-1, None] == np.arange(n_classes), axis=0, dtype=np.float64)
    right = np.bincount(labels, minlength=n_classes) - left
    left_sizes = np.arange(1, len(labels))
    return np.einsum("ij,ij->i", left, left) / left_sizes + np.einsum("ij,ij->i", right, right) / left_sizes[::-1]


def fit_numpy(X, y, max_depth):
    """Grow a tree by presorting and partitioning, as in SPRINT, and return only its number of leaves."""
    stack = [(X.T.argsort(axis=1), 0)]
    n_leaves = 0
    n_classes = y.max() + 1
    goes_left = np.empty(len(y), bool)
    while stack:
        orders, depth = stack.pop()
        best_score = 0
        best_left_rows = None
        if depth != max_depth and np.ptp(y[orders[0]]):
            for values, order in zip(X.T, orders, strict=True):
                scores = compute_gini_scores(y[order], n_classes) * (np.diff(values[order]) > 0)
                position = scores.argmax()
                if scores[position] > best_score:
                    best_score = scores[position]
                    best_left_rows = order[: position + 1]
        if best_left_rows is None:
            n_leaves += 1
            continue
        goes_left[orders[0]] = False
        goes_left[best_left_rows] = True
        left_mask = goes_left[orders]
        stack += [(orders[mask].reshape(len(orders), -1), depth + 1) for mask in (left_mask, ~left_mask)]
    return n_leaves
