"""Ridge regression over normalized rows.

Small dictionaries are solved by Cholesky factorization, one query per SIMD lane. The linear model over all rows is
solved by Gauss-Seidel sweeps.
"""
from libc.stdint cimport int32_t, int64_t

from fastml._kernels.core.arithmetic cimport round_up
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport SOLVE_BLOCK, prefetch, simd
from fastml._kernels.sparse.rows cimport CsrView, SparseRow
from fastml._kernels.text.gram cimport Gram, get_packed_offset

cdef enum:
    MAX_LANES = 8          # float64 lanes of the widest vector.
    PREFETCH_DISTANCE = 2  # In rows.
    CACHE_LINE_VALUES = 8


def compute_ridge_codes(Gram gram, const int32_t[:, ::1] atom_indices, const double[:, ::1] similarities, double alpha,
                        double[:, ::1] codes, double[:, ::1] gains):
    """Solve (D D' + alpha I) a = s for each query, and write a to `codes`.

    A query's dictionary D is its `atom_indices` other than -1, of which there are at most `gram.max_size`, and s is its
    `similarities`. The columns of `atom_indices` form equal groups, one per column of `gains`. A group's gain is the
    decrease in the squared residual by its part of the code: 2 a.s - |D'a|^2. `codes` and `gains` must be zeroed.
    """
    cdef Py_ssize_t n_lanes = simd.lanes64
    cdef Py_ssize_t n_queries = atom_indices.shape[0]
    cdef Py_ssize_t n_slots = atom_indices.shape[1]
    cdef Py_ssize_t group_size = n_slots // gains.shape[1]
    cdef Py_ssize_t capacity = gram.max_size + SOLVE_BLOCK
    cdef Py_ssize_t matrix_size = get_packed_offset(capacity + 1)
    cdef Py_ssize_t gram_stride = get_packed_offset(capacity)
    cdef Buffer memory = Buffer(n_lanes * (2 * matrix_size + 2 * capacity) * sizeof(double))
    # The lanes' systems, interleaved. The solver overwrites the right-hand sides in `vector` with the codes.
    cdef double* matrix = <double*>memory.data
    cdef double* vector = matrix + n_lanes * matrix_size
    # For each lane, the packed Gram matrix of its dictionary, and each atom's column (slot) in `atom_indices`.
    cdef double* lane_grams = vector + n_lanes * capacity
    cdef int32_t* lane_slots = <int32_t*>(lane_grams + n_lanes * matrix_size)
    cdef int32_t* dictionary = lane_slots + n_lanes * capacity
    cdef Py_ssize_t dictionary_sizes[MAX_LANES]
    cdef Py_ssize_t batch_start = 0
    cdef Py_ssize_t lane, query, i, j, system_size, n_atoms, group_start
    cdef int32_t* slots
    cdef const double* gram_row
    cdef double* matrix_row
    cdef double cross_term, coefficient, similarity
    with nogil:
        while batch_start < n_queries:
            # Gather each lane's dictionary and its Gram matrix.
            system_size = 0
            for lane in range(n_lanes):
                query = batch_start + lane
                slots = lane_slots + lane * capacity
                n_atoms = 0
                if query < n_queries:
                    for i in range(n_slots):
                        slots[n_atoms] = i
                        dictionary[n_atoms] = atom_indices[query, i]
                        n_atoms += dictionary[n_atoms] >= 0
                gram.compute_submatrix(dictionary, n_atoms, lane_grams + lane * gram_stride)
                dictionary_sizes[lane] = n_atoms
                system_size = max(system_size, round_up(n_atoms, SOLVE_BLOCK))

            # Interleave and solve the systems. Smaller dictionaries are padded with atoms orthogonal to all others.
            for i in range(system_size):
                for lane in range(n_lanes):
                    matrix_row = matrix + get_packed_offset(i + 1) * n_lanes + lane
                    gram_row = lane_grams + lane * gram_stride + get_packed_offset(i)
                    if i < dictionary_sizes[lane]:
                        for j in range(i):
                            matrix_row[j * n_lanes] = gram_row[j]
                        vector[i * n_lanes + lane] = similarities[batch_start + lane, lane_slots[lane * capacity + i]]
                    else:
                        for j in range(i):
                            matrix_row[j * n_lanes] = 0
                        vector[i * n_lanes + lane] = 0
                    matrix_row[i * n_lanes] = 1 + alpha
            simd.solve_cholesky_batch(matrix, vector, system_size, alpha)

            # Store the codes, and accumulate each group's gain.
            for lane in range(min(n_lanes, n_queries - batch_start)):
                query = batch_start + lane
                slots = lane_slots + lane * capacity
                group_start = 0
                for i in range(dictionary_sizes[lane]):
                    if slots[i] // group_size != slots[group_start] // group_size:
                        group_start = i
                    gram_row = lane_grams + lane * gram_stride + get_packed_offset(i)
                    cross_term = 0
                    for j in range(group_start, i):
                        cross_term += gram_row[j] * vector[j * n_lanes + lane]
                    coefficient = vector[i * n_lanes + lane]
                    codes[query, slots[i]] = coefficient
                    similarity = similarities[query, slots[i]]
                    gains[query, slots[i] // group_size] += coefficient * (2 * (similarity - cross_term) - coefficient)
            batch_start += n_lanes


def run_gauss_seidel_sweep(CsrView rows, const int64_t[::1] labels, const double[::1] penalties, Py_ssize_t class_start,
                           double[:, ::1] dual_coef, double[:, ::1] coef, Py_ssize_t start, Py_ssize_t stop):
    """Apply a Gauss-Seidel step for (X X' + diag(penalties)) A = one_hot(labels) to each of `rows[start:stop]`.

    X is `rows`, which are normalized. `dual_coef` is A and `coef` is X'A, both updated in place. Their columns are the
    classes from `class_start` on, and their number must be a multiple of the number of float64 lanes.
    """
    cdef Py_ssize_t n_classes = coef.shape[1]
    cdef Buffer memory = Buffer(n_classes * sizeof(double))
    cdef double* update = <double*>memory.data
    cdef double inverse_diagonal
    cdef Py_ssize_t i, column
    cdef SparseRow row, upcoming_row
    with nogil:
        for i in range(start, stop):
            upcoming_row = rows.get_row(min(i + PREFETCH_DISTANCE, stop - 1))
            prefetch(upcoming_row.columns)
            prefetch(upcoming_row.values)
            prefetch(upcoming_row.values + CACHE_LINE_VALUES)
            row = rows.get_row(i)
            inverse_diagonal = 1 / (1 + penalties[i])
            simd.sparse_gemv(&coef[0, 0], n_classes, row.columns, row.values, row.n_values, n_classes, update)
            if 0 <= labels[i] - class_start < n_classes:
                update[labels[i] - class_start] -= 1
            for column in range(n_classes):
                update[column] = -(update[column] + penalties[i] * dual_coef[i, column]) * inverse_diagonal
                dual_coef[i, column] += update[column]
            simd.sparse_ger(&coef[0, 0], n_classes, row.columns, row.values, row.n_values, n_classes, update)
