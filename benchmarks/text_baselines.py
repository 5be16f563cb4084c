"""The text classifiers in vectorized numpy and scipy. Rows are L2-normalized TF-IDF vectors."""

import numpy as np
from sklearn.linear_model import Lasso

N_NEIGHBORS = 10
RIDGE_ALPHA = 0.2
# A term is stored densely if it occurs in more than one of this many rows.
DENSE_TERM_DIVISOR = 16
QUERY_BATCH_SIZE = 16


class HybridMatrix:
    """Sparse rows whose dot products use BLAS for the frequent terms and scipy for the rest: twice scipy's speed."""

    def __init__(self, X):
        self.is_frequent = np.bincount(X.indices, minlength=X.shape[1]) > X.shape[0] / DENSE_TERM_DIVISOR
        self.dense_part = X[:, self.is_frequent].toarray()
        self.sparse_part = X[:, ~self.is_frequent]

    def split_queries(self, Q):
        """Return the frequent terms of `Q` as an array, and the other terms as a transposed CSR matrix."""
        return Q[:, self.is_frequent].toarray(), Q[:, ~self.is_frequent].T.tocsr()

    def compute_dot_products(self, query_parts, rows=slice(None)):
        """Return the (n_queries, n_rows) dot products of `query_parts`, from `split_queries`, with `rows`."""
        dense_queries, sparse_queries = query_parts
        products = self.dense_part[rows] @ dense_queries.T
        products += (self.sparse_part[rows] @ sparse_queries).toarray()
        return products.T


def select_atoms(matrix, query_parts, rows):
    """Return the indices into `rows` of each query's most similar rows of `matrix`, and their similarities."""
    similarities = np.ascontiguousarray(matrix.compute_dot_products(query_parts, rows))
    indices = np.argpartition(-similarities, min(N_NEIGHBORS, len(rows)) - 1, axis=1)[:, :N_NEIGHBORS]
    return indices, np.take_along_axis(similarities, indices, axis=1)


def solve_ridge(grams, similarities):
    """Return the ridge coefficients of each query. Atoms with zero similarity are zeroed in `grams`, in place."""
    grams *= (similarities > 0)[:, :, None] & (similarities > 0)[:, None]
    return np.linalg.solve(grams + RIDGE_ALPHA * np.eye(similarities.shape[1]), similarities[..., None])[..., 0]


def predict_cnd_lrc(X, y, Q):
    """Return the class whose own nearest rows reconstruct each query best, by one ridge regression per class."""
    classes, y = np.unique(y, return_inverse=True)
    matrix = HybridMatrix(X)
    query_parts = matrix.split_queries(Q)
    gains = []
    for class_index in range(len(classes)):
        rows = np.flatnonzero(y == class_index)
        indices, similarities = select_atoms(matrix, query_parts, rows)
        gram = matrix.compute_dot_products(matrix.split_queries(X[rows]), rows)
        coefficients = solve_ridge(gram[indices[:, :, None], indices[:, None]], similarities)
        gains.append((coefficients * (similarities + RIDGE_ALPHA * coefficients)).sum(axis=1))
    return classes[np.argmax(gains, axis=0)]


def predict_ccnd_lrc(X, y, Q):
    """Return the class with the smallest residual in one ridge regression over the nearest rows of all classes."""
    classes, y = np.unique(y, return_inverse=True)
    matrix = HybridMatrix(X)
    query_parts = matrix.split_queries(Q)
    atoms = []
    similarities = []
    for class_index in range(len(classes)):
        rows = np.flatnonzero(y == class_index)
        indices, class_similarities = select_atoms(matrix, query_parts, rows)
        atoms.append(rows[indices])
        similarities.append(class_similarities)
    atoms = np.hstack(atoms)
    similarities = np.hstack(similarities)
    gram = matrix.compute_dot_products(matrix.split_queries(X)).T
    atom_classes = y[atoms[0]]
    class_offsets = np.searchsorted(atom_classes, range(len(classes)))
    predictions = []
    for start in range(0, len(atoms), QUERY_BATCH_SIZE):
        batch_atoms = atoms[start : start + QUERY_BATCH_SIZE]
        batch_similarities = similarities[start : start + QUERY_BATCH_SIZE]
        grams = gram.take(batch_atoms[:, :, None] * len(gram) + batch_atoms[:, None])
        coefficients = solve_ridge(grams, batch_similarities)
        grams *= atom_classes[:, None] == atom_classes
        gains = coefficients * (2 * batch_similarities - (grams @ coefficients[..., None])[..., 0])
        predictions.append(np.add.reduceat(gains, class_offsets, axis=1).argmax(axis=1))
    return classes[np.concatenate(predictions)]


def predict_src(X, y, Q, n_neighbors=None, alpha=0.05):
    """Return the class with the smallest residual in scikit-learn's lasso of each query.

    With `n_neighbors`, the dictionary is restricted to that many nearest rows, and to the terms that they contain.
    """
    classes, y = np.unique(y, return_inverse=True)
    full_dictionary = X.T.tocsc()
    similarity_matrix = (Q @ X.T).toarray()
    predictions = []
    for query, similarities in zip(Q.toarray(), similarity_matrix, strict=True):
        rows = np.arange(len(y))
        dictionary = full_dictionary
        if n_neighbors:
            rows = np.argpartition(-similarities, n_neighbors)[:n_neighbors]
            rows = np.sort(rows[similarities[rows] > 0]) if similarities.any() else rows
            atoms = X[rows]
            terms = np.unique(atoms.indices)
            dictionary = atoms[:, terms].T
            query = query[terms]
        coefficients = Lasso(alpha / len(query), fit_intercept=False).fit(dictionary, query, check_input=False).coef_
        support = np.flatnonzero(coefficients)
        class_indicator = y[rows[support], None] == np.arange(len(classes))
        reconstructions = dictionary[:, support] @ (coefficients[support, None] * class_indicator)
        predictions.append(((query[:, None] - reconstructions) ** 2).sum(axis=0).argmin())
    return classes[predictions]
