"""Synthetic term matrices and embeddings, and unusual CSR representations of a matrix."""

import numpy as np
from scipy.sparse import csr_array


def make_corpus(seed=0, n_rows=400, n_terms=500, terms_per_row=12, n_classes=6, n_queries=40, signed=False):
    """Return dense training rows, labels and queries with Zipf-distributed terms.

    One training row and the last query are all zeros. The last class has one row.
    """
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes - 1, size=n_rows + n_queries)
    y[:n_classes] = range(n_classes)
    X = np.zeros((len(y), n_terms))
    for row, label in zip(X, y, strict=True):
        ranks = rng.zipf(1.3, terms_per_row)
        class_shifts = 17 * label * rng.integers(2, size=terms_per_row)
        values = rng.standard_normal(terms_per_row) if signed else rng.uniform(0.2, 2, terms_per_row)
        row[(ranks + class_shifts) % n_terms] = values
    X[[7, -1]] = 0
    return X[:n_rows], y[:n_rows], X[n_rows:]


def make_embeddings(n_features):
    """Return 400 training rows, their labels and 30 queries from five Gaussians. One row and one query are zeros."""
    rng = np.random.default_rng(n_features)
    y = np.arange(430) % 5
    X = rng.standard_normal((430, n_features)) + rng.standard_normal((5, n_features))[y]
    X[[7, -1]] = 0
    return X[:400], y[:400], X[400:]


def to_noncanonical_csr(X):
    """Return `X` as CSR with unsorted int64 indices, and each value stored as two halves."""
    rows, columns = (np.tile(indices, 2) for indices in np.nonzero(X))
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), rows))
    matrix = csr_array((X[rows, columns][order] / 2, columns[order], 2 * csr_array(X).indptr), shape=X.shape)
    matrix.indices = matrix.indices.astype(np.int64)
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


def to_wide_csr(X):
    """Return `X` as CSR with its columns spread over 2^31 - 1 features, as by feature hashing."""
    X = csr_array(X)
    return csr_array((X.data, X.indices * 4_000_000, X.indptr), shape=(X.shape[0], 2**31 - 1))
