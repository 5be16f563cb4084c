"""Distances from sparse rows to dense centers, as |r|^2 + |c|^2 - 2 r.c, and weighted sums of rows by cluster."""
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from fastml._kernels.core.arithmetic cimport round_up
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport NORM_L2, simd
from fastml._kernels.sparse.rows cimport CsrView, SparseRow

import numpy as np

cdef enum:
    TRANSPOSE_BLOCK_FEATURES = 64  # The centers are transposed in blocks, so that the output rows stay in the cache.

# A squared distance above this fraction of |r|^2 + |c|^2 has nine correct digits. Smaller ones are recomputed.
cdef double CANCELLATION_THRESHOLD = 1e-6


cdef class SparseCenterDistances:
    """Computes the Euclidean distances from sparse rows to all `centers`."""

    cdef const double[:, ::1] centers
    cdef double[:, ::1] transposed_centers  # -2 * centers.T, with its rows padded to whole vectors.
    cdef double[::1] origin
    cdef int64_t[::1] nonzero_counts
    cdef readonly double[::1] squared_norms  # |c|^2 of each center.

    def __init__(self, const double[:, ::1] centers):
        cdef Py_ssize_t n_centers = centers.shape[0]
        cdef Py_ssize_t n_features = centers.shape[1]
        cdef Py_ssize_t block_start = 0
        cdef Py_ssize_t center, feature
        self.centers = centers
        self.origin = np.zeros(n_features)
        self.squared_norms = np.empty(n_centers)
        self.nonzero_counts = np.zeros(n_centers, np.int64)
        self.transposed_centers = np.zeros((n_features, round_up(n_centers, simd.lanes64)))
        with nogil:
            for center in range(n_centers):
                self.squared_norms[center] = simd.compute_exact_sum(
                    NORM_L2, &centers[center, 0], &self.origin[0], n_features
                )
            while block_start < n_features:
                for center in range(n_centers):
                    for feature in range(block_start, min(block_start + TRANSPOSE_BLOCK_FEATURES, n_features)):
                        self.transposed_centers[feature, center] = -2 * centers[center, feature]
                        self.nonzero_counts[center] += centers[center, feature] != 0
                block_start += TRANSPOSE_BLOCK_FEATURES

    cdef double sum_squared_differences(self, SparseRow row, Py_ssize_t center, Buffer scratch) except -1 nogil:
        """Return the squared distance from `row` to `center`, computed from the differences to avoid cancellation."""
        cdef Py_ssize_t n_features = self.centers.shape[1]
        cdef Py_ssize_t n_common_nonzeros = 0
        cdef Py_ssize_t k
        cdef double total = 0
        for k in range(row.n_values):
            total += (row.values[k] - self.centers[center, row.columns[k]]) ** 2
            n_common_nonzeros += self.centers[center, row.columns[k]] != 0
        if n_common_nonzeros == self.nonzero_counts[center]:
            return total
        # The center is nonzero in columns that the row does not store.
        cdef double* differences = <double*>scratch.reserve(n_features * sizeof(double))
        memcpy(differences, &self.centers[center, 0], n_features * sizeof(double))
        for k in range(row.n_values):
            differences[row.columns[k]] -= row.values[k]
        return simd.compute_exact_sum(NORM_L2, differences, &self.origin[0], n_features)

    def compute_distances(self, CsrView rows, const double[::1] squared_norms, double[:, ::1] out, Py_ssize_t start,
                          Py_ssize_t stop):
        """Write the distances from `rows[start:stop]` to `out[:stop - start]`. `squared_norms` has each |r|^2."""
        cdef Py_ssize_t n_centers = self.centers.shape[0]
        cdef Py_ssize_t stride = self.transposed_centers.shape[1]
        cdef Buffer memory = Buffer(stride * sizeof(double))
        cdef Buffer scratch = Buffer(0)
        cdef double* squared_distances = <double*>memory.data
        cdef const double* center_squared_norms = &self.squared_norms[0]
        cdef double* distances
        cdef double squared_norm
        cdef Py_ssize_t i, center
        cdef SparseRow row
        with nogil:
            for i in range(start, stop):
                row = rows.get_row(i)
                squared_norm = squared_norms[i]
                distances = &out[i - start, 0]
                simd.sparse_gemv(
                    &self.transposed_centers[0, 0], stride, row.columns, row.values, row.n_values, n_centers,
                    squared_distances,
                )
                for center in range(n_centers):
                    squared_distances[center] += squared_norm + center_squared_norms[center]
                    distances[center] = sqrt(squared_distances[center])
                for center in range(n_centers):
                    if squared_distances[center] < CANCELLATION_THRESHOLD * (
                        squared_norm + center_squared_norms[center]
                    ):
                        distances[center] = sqrt(self.sum_squared_differences(row, center, scratch))


def add_weighted_rows(CsrView rows, const int32_t[::1] labels, const double[::1] weights, double[:, ::1] sums):
    """Add `weights[i] * rows[i]` to `sums[labels[i]]` for each row."""
    cdef Py_ssize_t i, k
    cdef double* cluster_sum
    cdef SparseRow row
    with nogil:
        for i in range(rows.n_rows):
            row = rows.get_row(i)
            cluster_sum = &sums[labels[i], 0]
            for k in range(row.n_values):
                cluster_sum[row.columns[k]] += weights[i] * row.values[k]
