/* Products of a sparse vector, given as `row_indices` and `weights`, with dense float64 data. `n_columns` is rounded up
 * to whole vectors. No operation is fused, so results are bit-identical on every instruction set. */

/* A block of columns this wide stays in registers. */
enum { COLUMN_BLOCK_VECTORS = 8 };

INLINE void sparse_gemv_impl(int n_vectors, const double *matrix, ptrdiff_t stride, const int32_t *row_indices,
                             const double *weights, ptrdiff_t n_nonzeros, double *out) {
    f64v sums[COLUMN_BLOCK_VECTORS] = {0};
    for (ptrdiff_t k = 0; k < n_nonzeros; k++) {
        UNROLLED for (int v = 0; v < n_vectors; v++)
            sums[v] += ((const f64v *)(matrix + row_indices[k] * stride))[v] * weights[k];
    }
    UNROLLED for (int v = 0; v < n_vectors; v++)
        ((f64v *)out)[v] = sums[v];
}

INLINE void sparse_ger_impl(int n_vectors, double *matrix, ptrdiff_t stride, const int32_t *row_indices,
                            const double *weights, ptrdiff_t n_nonzeros, const double *update) {
    f64v update_vectors[COLUMN_BLOCK_VECTORS];
    UNROLLED for (int v = 0; v < n_vectors; v++)
        update_vectors[v] = ((const f64v *)update)[v];
    for (ptrdiff_t k = 0; k < n_nonzeros; k++) {
        f64v *row = (f64v *)(matrix + row_indices[k] * stride);
        const double weight = weights[k];
        UNROLLED for (int v = 0; v < n_vectors; v++)
            row[v] += update_vectors[v] * weight;
    }
}

/* Call an inline `function` on each block of columns, with the number of vectors as a compile-time constant. */
#define FOR_EACH_COLUMN_BLOCK(function, dense_vector)                                                        \
    for (ptrdiff_t j = 0; j < n_columns; j += COLUMN_BLOCK_VECTORS * LANES64) {                              \
        const ptrdiff_t n_remaining = CEIL_DIV(n_columns - j, LANES64);                                      \
        UNROLLED for (int n_vectors = 1; n_vectors <= COLUMN_BLOCK_VECTORS; n_vectors++) {                   \
            if (n_vectors == (n_remaining < COLUMN_BLOCK_VECTORS ? n_remaining : COLUMN_BLOCK_VECTORS))      \
                function(n_vectors, matrix + j, stride, row_indices, weights, n_nonzeros, dense_vector + j); \
        }                                                                                                    \
    }

/* Set `out` to the sum over k of weights[k] * matrix[row_indices[k]]. */
static void sparse_gemv(const double *matrix, ptrdiff_t stride, const int32_t *row_indices, const double *weights,
                        ptrdiff_t n_nonzeros, ptrdiff_t n_columns, double *out) {
    FOR_EACH_COLUMN_BLOCK(sparse_gemv_impl, out)
}

/* Add weights[k] * update to matrix[row_indices[k]], for each k. */
static void sparse_ger(double *matrix, ptrdiff_t stride, const int32_t *row_indices, const double *weights,
                       ptrdiff_t n_nonzeros, ptrdiff_t n_columns, const double *update) {
    FOR_EACH_COLUMN_BLOCK(sparse_ger_impl, update)
}
