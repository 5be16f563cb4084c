"""Reference implementations of docs/text.md, in float64 and one query at a time.

Each `score_*` function returns scores of shape (n_queries, n_classes).
"""

import numpy as np
from scipy.special import xlogy
from sklearn.linear_model import Lasso


def normalize_rows(X):
    norms = np.linalg.norm(X, axis=1, keepdims=True)
    return X / np.where(norms > 0, norms, 1)


def find_top_k(values, k):
    """Return the indices of the `k` largest `values`, or of all if `k` is None. Ties go to lower indices."""
    return np.argsort(-values, kind="stable")[:k]


def select_dictionary(X, rows, query, k):
    """Return the at most `k` indices among `rows` with the largest positive similarity to `query`."""
    similarities = (X[rows] * query).sum(axis=1)
    nearest = find_top_k(similarities, k)
    return rows[nearest[similarities[nearest] > 0]]


def select_class_dictionaries(X, y, query, n_neighbors, n_candidates):
    """Return the dictionary of each of the `n_candidates` classes with the highest mean similarity to `query`."""
    mean_similarities = np.bincount(y, np.maximum(X @ query, 0)) / np.bincount(y)
    candidates = find_top_k(mean_similarities, n_candidates)
    return [select_dictionary(X, np.flatnonzero(y == label), query, n_neighbors) for label in candidates]


def solve_ridge(dictionary, query, alpha):
    return np.linalg.solve(dictionary @ dictionary.T + alpha * np.eye(len(dictionary)), dictionary @ query)


def compute_residual_scores(X, y, query, rows, code):
    """Return the negated norm of the residual of `query` after each class's part of `code`, which is over `rows`."""
    reconstructions = [code[y[rows] == label] @ X[rows[y[rows] == label]] for label in range(y.max() + 1)]
    return [-np.linalg.norm(query - reconstruction) if query.any() else -1 for reconstruction in reconstructions]


def score_cnd_lrc(X, y, queries, n_neighbors=10, alpha=0.2, n_candidates=None):
    X = normalize_rows(X)
    scores = []
    for query in normalize_rows(queries):
        dictionaries = select_class_dictionaries(X, y, query, n_neighbors, n_candidates)
        code = np.concatenate([solve_ridge(X[rows], query, alpha) for rows in dictionaries])
        scores.append(compute_residual_scores(X, y, query, np.concatenate(dictionaries), code))
    return np.array(scores)


def score_ccnd_lrc(X, y, queries, n_neighbors=10, alpha=0.2, n_candidates=None):
    X = normalize_rows(X)
    scores = []
    for query in normalize_rows(queries):
        rows = np.concatenate(select_class_dictionaries(X, y, query, n_neighbors, n_candidates))
        scores.append(compute_residual_scores(X, y, query, rows, solve_ridge(X[rows], query, alpha)))
    return np.array(scores)


def score_crc(X, y, queries, alpha=0.2):
    X = normalize_rows(X)
    rows = np.arange(len(X))
    return np.array(
        [compute_residual_scores(X, y, query, rows, solve_ridge(X, query, alpha)) for query in normalize_rows(queries)]
    )


def score_src(X, y, queries, alpha=0.05, n_neighbors=None):
    X = normalize_rows(X)
    all_rows = np.arange(len(X))
    scores = []
    for query in normalize_rows(queries):
        rows = all_rows if n_neighbors is None else select_dictionary(X, all_rows, query, n_neighbors)
        lasso = Lasso(alpha / len(query), fit_intercept=False, tol=1e-14, max_iter=10**6)
        code = lasso.fit(X[rows].T, query).coef_ if len(rows) else np.empty(0)
        scores.append(compute_residual_scores(X, y, query, rows, code))
    return np.array(scores)


def score_guided(X, y, queries, n_neighbors=10, alpha=1.0, n_candidates=4):
    if X.min() < 0 and np.count_nonzero(X) >= X.size / 8:
        center = np.mean([X[(y == label) & X.any(axis=1)].mean(axis=0) for label in np.unique(y)], axis=0)
        X, queries = (rows - center * rows.any(axis=1, keepdims=True) for rows in (X, queries))
    X = normalize_rows(X)
    queries = normalize_rows(queries)
    class_counts = np.bincount(y)
    n_classes = len(class_counts)
    one_hot = np.eye(n_classes)[y]
    if X.min() >= 0 and n_classes > 1:
        frequencies = np.sqrt(class_counts.mean() / class_counts)[:, None] * (one_hot.T @ X) + 0.5 / n_classes
        probabilities = frequencies / frequencies.sum(axis=0)
        one_minus_entropy = 1 + xlogy(probabilities, probabilities).sum(axis=0) / np.log(n_classes)
        term_weights = np.cbrt(np.where(one_minus_entropy > 1e-12, one_minus_entropy, 0))
        X = normalize_rows(X * term_weights)
        queries = normalize_rows(queries * term_weights)

    penalties = np.sqrt(class_counts / class_counts.mean())[y]
    dual_coef = np.zeros(one_hot.shape)
    coef = np.zeros((X.shape[1], n_classes))
    for i in np.tile(np.random.RandomState(0).permutation(len(X)), 8):
        update = (one_hot[i] - X[i] @ coef - penalties[i] * dual_coef[i]) / (1 + penalties[i])
        dual_coef[i] += update
        coef += np.outer(X[i], update)

    scores = queries @ coef
    for query, query_scores in zip(queries, scores, strict=True):
        for label in find_top_k(query_scores, n_candidates):
            dictionary = X[select_dictionary(X, np.flatnonzero(y == label), query, n_neighbors)]
            query_scores[label] += np.sqrt(dictionary @ query @ solve_ridge(dictionary, query, alpha))
    return scores
