"""Sparse input is equivalent to its `toarray()`, and is not modified."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from fastml.cluster import KMeans
from fastml.metrics import pairwise_distances
from fastml.neighbors import NearestNeighbors
from fastml.tree import DecisionTreeClassifier

OPERATIONS = {
    "tree": lambda X: DecisionTreeClassifier().fit(X, [0, 1, 1]).tree_.threshold[0],
    "k-means": lambda X: KMeans(1).fit(X).cluster_centers_,
    "distances": pairwise_distances,
    "neighbors": lambda X: NearestNeighbors(n_neighbors=2).fit(X).kneighbors(X)[0],
}


@pytest.mark.parametrize("run_operation", OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_duplicate_entries_are_summed_in_input_dtype(run_operation, dtype):
    X = csr_array((np.full(3, 200, dtype), [0, 0, 0], [0, 2, 3, 3]), shape=(3, 30_000))
    assert_allclose(run_operation(X), run_operation(X.toarray()), rtol=1e-6)
    assert X.nnz == 3


@pytest.mark.parametrize("run_operation", OPERATIONS.values(), ids=OPERATIONS)
def test_input_with_mixed_index_dtypes_is_not_modified(run_operation):
    X = csr_array(np.eye(3, 30))
    indptr = X.indptr.astype(np.int32)
    X.indices = X.indices.astype(np.int64)
    X.indptr = indptr
    run_operation(X)
    assert X.indptr is indptr
