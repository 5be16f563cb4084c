"""An active-set solver for the lasso over a small dictionary.

The atom most correlated with the residual is added to the support. The code then moves toward the least-squares
solution for the support's signs, and any atom whose coefficient reaches 0 is removed. Unlike coordinate descent, this
converges in about as many steps as the support has atoms, however correlated they are.
"""
from libc.math cimport copysign, fabs, sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from fastml._kernels.core.arithmetic cimport round_up
from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.simd cimport simd
from fastml._kernels.text.gram cimport Gram, get_packed_offset

cdef enum:
    MAX_LANES = 8                 # Rows of the Gram matrix are padded to a multiple of the widest vector.
    MAX_ITERATIONS_PER_ATOM = 20  # Only rounding errors can make the solver cycle.
    # Intervals between cancellation checks. A support of up to MAX_UNCHECKED_SUPPORT atoms is solved without one.
    MAX_UNCHECKED_SUPPORT = 256
    FACTOR_ROWS_PER_CHECK = 64
    ITERATIONS_PER_CHECK = 8
    GRAM_ENTRIES_PER_CHECK = 1 << 18

# An atom is added to the support only if its absolute correlation exceeds alpha + TOLERANCE.
cdef double TOLERANCE = 1e-10
# The pivot of an atom that depends linearly on the support. It causes a long step, which removes another atom.
cdef double MIN_PIVOT = 1e-13


cdef struct LassoState:
    Py_ssize_t n_atoms, gram_stride, support_size
    double* gram                # The full Gram matrix, with rows `gram_stride` apart.
    double* cholesky            # The factor of the support's Gram matrix: a packed lower triangle with its diagonal.
    double* code
    double* correlations        # Of each atom with the residual.
    double* direction           # The change in each coefficient of the support for a full step.
    double* correlation_deltas  # The decrease in each correlation for a full step.
    int32_t* support


cdef inline void forward_substitute(const double* cholesky, double* values, Py_ssize_t n_rows) noexcept nogil:
    """Solve L x = `values` in place, where L is the first `n_rows` rows of `cholesky`."""
    cdef Py_ssize_t i, j, lane
    cdef const double* row
    cdef double sums[8]  # Independent partial sums, which the compiler can vectorize.
    cdef double value
    for i in range(n_rows):
        row = cholesky + get_packed_offset(i + 1)
        value = values[i]
        sums = [0, 0, 0, 0, 0, 0, 0, 0]
        for j in range(0, i - 7, 8):
            for lane in range(8):
                sums[lane] += row[j + lane] * values[j + lane]
        for j in range(i // 8 * 8, i):
            value -= row[j] * values[j]
        value -= ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
        values[i] = value / row[i]


cdef void remove_from_support(LassoState* state, Py_ssize_t position) noexcept nogil:
    """Remove `support[position]`, and make the Cholesky factor triangular again by Givens rotations."""
    # These two arrays are unused between steps.
    cdef double* cosines = state.direction
    cdef double* sines = state.correlation_deltas
    cdef Py_ssize_t i, j
    cdef double* row
    cdef const double* old_row
    cdef double carry, rotated
    state.support_size -= 1
    for i in range(position, state.support_size):
        state.support[i] = state.support[i + 1]
        row = state.cholesky + get_packed_offset(i + 1)
        old_row = state.cholesky + get_packed_offset(i + 2)
        memcpy(row, old_row, position * sizeof(double))
        carry = old_row[position]
        for j in range(position, i):
            rotated = cosines[j] * carry + sines[j] * old_row[j + 1]
            carry = cosines[j] * old_row[j + 1] - sines[j] * carry
            row[j] = rotated
        row[i] = sqrt(carry * carry + old_row[i + 1] * old_row[i + 1])
        cosines[i] = carry / row[i]
        sines[i] = old_row[i + 1] / row[i]


cdef void extend_cholesky(LassoState* state, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Compute the rows in `range(start, stop)` of the Cholesky factor from the previous rows."""
    cdef Py_ssize_t i, j
    cdef double* row
    cdef double pivot
    for i in range(start, stop):
        row = state.cholesky + get_packed_offset(i + 1)
        for j in range(i):
            row[j] = state.gram[state.support[i] * state.gram_stride + state.support[j]]
        forward_substitute(state.cholesky, row, i)
        pivot = 1
        for j in range(i):
            pivot -= row[j] * row[j]
        row[i] = sqrt(max(pivot, MIN_PIVOT))


cdef bint take_step(LassoState* state, double alpha) noexcept nogil:
    """Move the code toward the solution for the support's signs, and return whether it reached that solution.

    The step ends where a coefficient would change sign, and that atom is removed from the support. The coefficient of
    a newly added atom is a signed zero.
    """
    cdef Py_ssize_t blocking_position = -1
    cdef double step_size = 1
    cdef Py_ssize_t i, j
    cdef double coefficient, component
    for i in range(state.support_size):
        state.direction[i] = state.correlations[state.support[i]] - copysign(alpha, state.code[state.support[i]])
    forward_substitute(state.cholesky, state.direction, state.support_size)
    # Substitute backward, and find the first coefficient to reach 0.
    for i in range(state.support_size - 1, -1, -1):
        component = state.direction[i] / state.cholesky[get_packed_offset(i + 1) + i]
        state.direction[i] = component
        for j in range(i):
            state.direction[j] -= state.cholesky[get_packed_offset(i + 1) + j] * component
        coefficient = state.code[state.support[i]]
        if -copysign(step_size, coefficient) * component > fabs(coefficient):
            step_size = fabs(coefficient / component)
            blocking_position = i

    simd.sparse_gemv(
        state.gram, state.gram_stride, state.support, state.direction, state.support_size, state.n_atoms,
        state.correlation_deltas,
    )
    for i in range(state.n_atoms):
        state.correlations[i] -= step_size * state.correlation_deltas[i]
    for i in range(state.support_size):
        coefficient = state.code[state.support[i]]
        state.code[state.support[i]] = copysign(coefficient + step_size * state.direction[i], coefficient)
    if blocking_position < 0:
        return True
    state.code[state.support[blocking_position]] = 0
    remove_from_support(state, blocking_position)
    return False


cdef int solve_lasso(LassoState* state, double alpha, check_cancelled) except -1 nogil:
    """Minimize |q - D'a|^2 / 2 + alpha |a|_1, starting from `state.code` and its `state.correlations`."""
    cdef Py_ssize_t i, iteration, best_atom
    cdef Py_ssize_t block_start = 0
    cdef double max_correlation
    state.support_size = 0
    for i in range(state.n_atoms):
        state.support[state.support_size] = i
        state.support_size += state.code[i] != 0
    while block_start < state.support_size:
        extend_cholesky(state, block_start, min(block_start + FACTOR_ROWS_PER_CHECK, state.support_size))
        if block_start > MAX_UNCHECKED_SUPPORT:
            with gil:
                check_cancelled()
        block_start += FACTOR_ROWS_PER_CHECK

    for iteration in range(MAX_ITERATIONS_PER_ATOM * state.n_atoms):
        best_atom = -1
        max_correlation = alpha + TOLERANCE
        for i in range(state.n_atoms):
            if fabs(state.correlations[i]) > max_correlation and state.code[i] == 0:
                best_atom = i
                max_correlation = fabs(state.correlations[i])
        if best_atom < 0 or state.support_size == state.n_atoms:
            break
        state.support[state.support_size] = best_atom
        state.code[best_atom] = copysign(0, state.correlations[best_atom])
        state.support_size += 1
        extend_cholesky(state, state.support_size - 1, state.support_size)
        while not take_step(state, alpha):
            pass
        if state.support_size > MAX_UNCHECKED_SUPPORT and iteration % ITERATIONS_PER_CHECK == 0:
            with gil:
                check_cancelled()
    return 0


cdef inline void unpack_gram(const double* packed, double* gram, Py_ssize_t n_atoms, Py_ssize_t stride) noexcept nogil:
    """Expand the strictly lower triangle `packed` to the symmetric matrix `gram`, with rows zero-padded to `stride`."""
    cdef Py_ssize_t i, j
    cdef double product
    for i in range(n_atoms):
        for j in range(i):
            product = packed[get_packed_offset(i) + j]
            gram[i * stride + j] = product
            gram[j * stride + i] = product
        for j in range(n_atoms, stride):
            gram[i * stride + j] = 0
        gram[i * stride + i] = 1


def compute_lasso_codes(Gram gram, const int64_t[::1] labels, const int32_t[:, ::1] atom_indices,
                        const double[:, ::1] correlations, double alpha, double[:, ::1] codes, double[:, ::1] gains,
                        check_cancelled):
    """Solve the lasso for each query over its `atom_indices` other than -1, updating `codes` in place.

    `correlations` holds the atoms' dot products with the residual of the initial code, and `labels` the class of every
    atom. `gains` must be zeroed. It receives the decrease in the squared residual by each class's part of the code.
    """
    cdef Py_ssize_t n_slots = atom_indices.shape[1]
    cdef Py_ssize_t capacity = round_up(n_slots, MAX_LANES)
    # The Gram matrix, four float64 vectors, three int32 vectors in the space of two more, and the factor.
    cdef Buffer memory = Buffer((capacity * capacity + 6 * capacity + get_packed_offset(capacity + 1)) * sizeof(double))
    cdef LassoState state
    state.gram = <double*>memory.data
    state.code = state.gram + capacity * capacity
    state.correlations = state.code + capacity
    state.direction = state.code + 2 * capacity
    state.correlation_deltas = state.code + 3 * capacity
    state.support = <int32_t*>(state.code + 4 * capacity)
    state.cholesky = state.code + 6 * capacity
    cdef int32_t* slots = state.support + capacity  # Each atom's column in `atom_indices`.
    cdef int32_t* dictionary = slots + capacity
    cdef Py_ssize_t work_since_check = 0
    cdef Py_ssize_t query, i, j, atom, other_atom
    cdef int64_t label
    cdef double product, same_class_sum, other_class_sum
    with nogil:
        for query in range(atom_indices.shape[0]):
            state.n_atoms = 0
            for i in range(n_slots):
                slots[state.n_atoms] = i
                dictionary[state.n_atoms] = atom_indices[query, i]
                state.code[state.n_atoms] = codes[query, i]
                state.correlations[state.n_atoms] = correlations[query, i]
                state.n_atoms += atom_indices[query, i] >= 0
            state.gram_stride = round_up(state.n_atoms, MAX_LANES)
            # The factor's memory holds the packed Gram matrix until the solver starts.
            gram.compute_submatrix(dictionary, state.n_atoms, state.cholesky)
            unpack_gram(state.cholesky, state.gram, state.n_atoms, state.gram_stride)
            solve_lasso(&state, alpha, check_cancelled)
            work_since_check += state.n_atoms * state.n_atoms
            if work_since_check > GRAM_ENTRIES_PER_CHECK:
                work_since_check = 0
                with gil:
                    check_cancelled()

            for i in range(state.n_atoms):
                codes[query, slots[i]] = state.code[i]
            for i in range(state.support_size):
                atom = state.support[i]
                label = labels[dictionary[atom]]
                same_class_sum = 0
                other_class_sum = 0
                for j in range(state.support_size):
                    other_atom = state.support[j]
                    product = state.gram[atom * state.gram_stride + other_atom] * state.code[other_atom]
                    if labels[dictionary[other_atom]] == label:
                        same_class_sum += product
                    else:
                        other_class_sum += product
                # The atom's similarity to the query is its correlation + same_class_sum + other_class_sum.
                gains[query, label] += state.code[atom] * (
                    2 * (state.correlations[atom] + other_class_sum) + same_class_sum
                )
