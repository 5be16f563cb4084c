"""Gram matrices of normalized rows (atoms), packed as strictly lower triangles by rows. The diagonal is all 1."""
cimport cython
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from fastml._kernels.core.simd cimport NORM_L2, simd
from fastml._kernels.sparse.rows cimport SparseRow


cdef inline double compute_dense_product(SparseRow a, SparseRow b) noexcept nogil:
    """Return the dot product of the normalized dense rows `a` and `b`, as 1 - |a - b|^2 / 2."""
    return 1 - simd.compute_exact_sum(NORM_L2, a.values, b.values, a.n_values) / 2


def fill_packed_gram(CsrView atoms, InvertedIndex index, double[::1] out, Py_ssize_t start, Py_ssize_t stop):
    """Write the rows in `range(start, stop)` of the packed Gram matrix of `atoms` to `out`.

    `index` is the inverted index of `atoms`, or None if they are dense.
    """
    cdef DotProductAccumulator products = DotProductAccumulator(atoms.n_rows)
    cdef Py_ssize_t i, j
    with nogil:
        if atoms.is_dense:
            for j in range(stop):
                for i in range(max(start, j + 1), stop):
                    out[get_packed_offset(i) + j] = compute_dense_product(atoms.get_row(i), atoms.get_row(j))
        else:
            for i in range(max(start, 1), stop):
                index.compute_products(atoms.get_row(i), NULL, 1, i, False, products)
                memcpy(&out[get_packed_offset(i)], products.values, i * sizeof(double))


@cython.final
cdef class Gram:
    """One thread's source of Gram matrices for subsets of up to `max_size` of the `atoms`.

    Entries are read from `precomputed`, the packed Gram matrix of all atoms. If that is None, they are computed.
    """

    def __init__(self, CsrView atoms, precomputed, Py_ssize_t max_size):
        self.atoms = atoms
        self.precomputed = precomputed
        self.max_size = max_size
        if precomputed is None and not atoms.is_dense:
            self.index = InvertedIndex()
            self.products = DotProductAccumulator(max_size)

    cdef int compute_submatrix(self, const int32_t* atom_indices, Py_ssize_t n_atoms, double* out) except -1 nogil:
        """Write the packed Gram matrix of the atoms in `atom_indices[:n_atoms]` to `out`."""
        cdef Py_ssize_t i, j, higher_index, lower_index
        cdef const int32_t* term_ids
        cdef const double* precomputed
        cdef SparseRow atom
        if n_atoms < 2:
            return 0
        if self.precomputed is not None:
            precomputed = &self.precomputed[0]
            for i in range(n_atoms):
                for j in range(i):
                    higher_index = max(atom_indices[i], atom_indices[j])
                    lower_index = min(atom_indices[i], atom_indices[j])
                    out[j] = precomputed[get_packed_offset(higher_index) + lower_index]
                out += i
        elif self.atoms.is_dense:
            for i in range(n_atoms):
                atom = self.atoms.get_row(atom_indices[i])
                for j in range(i):
                    out[get_packed_offset(i) + j] = compute_dense_product(atom, self.atoms.get_row(atom_indices[j]))
        else:
            self.index.build(self.atoms, atom_indices, n_atoms)
            term_ids = <int32_t*>self.index.value_term_ids.data
            for i in range(n_atoms):
                atom = self.atoms.get_row(atom_indices[i])
                self.index.compute_products(atom, term_ids, 1, i, False, self.products)
                memcpy(out + get_packed_offset(i), self.products.values, i * sizeof(double))
                term_ids += atom.n_values
        return 0
