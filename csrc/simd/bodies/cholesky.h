/* A batched solver for symmetric positive definite systems, with one system per lane. */

/* Solve A x = b, where `vector` holds b and is overwritten with x.
 *
 * `matrix` holds the lower triangle of A by rows, including the diagonal. It is overwritten with the Cholesky factor,
 * whose diagonal is stored as reciprocals. `n_rows` is a multiple of SOLVE_BLOCK. `min_pivot` is a lower bound on the
 * exact pivots, to which the computed ones are clamped. */
static void solve_cholesky_batch(double *matrix, double *vector, ptrdiff_t n_rows, double min_pivot) {
    f64v *x = (f64v *)vector;
#define ROW(i) ((f64v *)matrix + (i) * ((i) + 1) / 2)
    /* Factor A = L L^T, one block at a time. */
    for (ptrdiff_t i = 0; i < n_rows; i += SOLVE_BLOCK) {
        for (ptrdiff_t j = 0; j <= i; j += SOLVE_BLOCK) {
            f64v sums[SOLVE_BLOCK][SOLVE_BLOCK] = {0};
            for (ptrdiff_t k = 0; k < j; k++) {
                UNROLLED for (int a = 0; a < SOLVE_BLOCK; a++) {
                    UNROLLED for (int b = 0; b < SOLVE_BLOCK; b++)
                        sums[a][b] = fma64(ROW(i + a)[k], ROW(j + b)[k], sums[a][b]);
                }
            }
            UNROLLED for (int b = 0; b < SOLVE_BLOCK; b++) {
                UNROLLED for (int a = 0; a < SOLVE_BLOCK; a++) {
                    if (j + b > i + a)
                        continue;
                    f64v *row = ROW(i + a) + j;
                    f64v *pivot_row = ROW(j + b) + j;
                    f64v value = row[b] - sums[a][b];
                    UNROLLED for (int c = 0; c < b; c++)
                        value -= row[c] * pivot_row[c];
                    if (j + b < i + a)
                        row[b] = value * pivot_row[b];
                    else
                        row[b] = 1 / (f64v)sqrt64(max64(value, splat64(min_pivot)));
                }
            }
        }
    }
    /* Forward substitution. */
    for (ptrdiff_t i = 0; i < n_rows; i++) {
        f64v value = x[i];
        for (ptrdiff_t k = 0; k < i; k++)
            value -= ROW(i)[k] * x[k];
        x[i] = value * ROW(i)[i];
    }
    /* Back substitution. */
    for (ptrdiff_t i = n_rows - 1; i >= 0; i--) {
        x[i] *= ROW(i)[i];
        const f64v value = x[i];
        for (ptrdiff_t k = 0; k < i; k++)
            x[k] -= ROW(i)[k] * value;
    }
#undef ROW
}
