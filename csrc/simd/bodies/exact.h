/* float64 arithmetic whose results are bit-identical on every instruction set. */

/* Contiguous input has its own loop, which the compiler vectorizes. */
#define CONVERT_FROM(type)                                 \
    if (stride == sizeof(type)) {                          \
        for (ptrdiff_t j = 0; j < n_values; j++)           \
            out[j] = ((const type *)values)[j];            \
    } else {                                               \
        for (ptrdiff_t j = 0; j < n_values; j++)           \
            out[j] = *(const type *)(values + j * stride); \
    }                                                      \
    return

/* Convert `n_values` values of `dtype`, which are `stride` bytes apart, to contiguous doubles in `out`. */
static void convert_to_float64(const char *values, ptrdiff_t stride, Dtype dtype, ptrdiff_t n_values,
                               double *restrict out) {
    switch (dtype) {
    case DTYPE_U8: CONVERT_FROM(uint8_t);
    case DTYPE_U16: CONVERT_FROM(uint16_t);
    case DTYPE_U32: CONVERT_FROM(uint32_t);
    case DTYPE_U64: CONVERT_FROM(uint64_t);
    case DTYPE_I8: CONVERT_FROM(int8_t);
    case DTYPE_I16: CONVERT_FROM(int16_t);
    case DTYPE_I32: CONVERT_FROM(int32_t);
    case DTYPE_I64: CONVERT_FROM(int64_t);
    case DTYPE_F32: CONVERT_FROM(float);
    case DTYPE_F64: CONVERT_FROM(double);
    }
}

/* Write `values / divisor` to `out`, which may be `values`. */
static void divide_values(const double *values, double divisor, ptrdiff_t n_values, double *out) {
    for (ptrdiff_t j = 0; j < n_values; j++)
        out[j] = values[j] / divisor;
}

/* Add `term` to `total`, and the rounding error of that addition to `compensation` (Knuth's two-sum). */
INLINE void two_sum(double term, double *restrict total, double *restrict compensation) {
    const double sum = *total + term;
    const double rounded_term = sum - *total;
    *compensation += (*total - (sum - rounded_term)) + (term - rounded_term);
    *total = sum;
}

/* Add `weight * row` to sums[0:n_dims] and `last_term` to sums[n_dims], by compensated summation. */
static void accumulate_weighted_row(const double *row, double weight, double last_term, ptrdiff_t n_dims,
                                    double *restrict sums, double *restrict compensations) {
    for (ptrdiff_t j = 0; j < n_dims; j++)
        two_sum(row[j] * weight, sums + j, compensations + j);
    two_sum(last_term, sums + n_dims, compensations + n_dims);
}

/* Return `sum` updated with one dimension's `difference`, without a fused multiply-add. */
INLINE double accumulate_difference(Norm norm, double sum, double difference) {
    switch (norm) {
    case NORM_L2:
        return sum + difference * difference;
    case NORM_L1:
        return sum + fabs(difference);
    case NORM_MAX:
        return fabs(difference) > sum ? fabs(difference) : sum;
    default:
        return sum + (difference != 0);
    }
}

/* Apply `accumulate_difference` to each lane. */
INLINE f64v accumulate_differences(Norm norm, f64v sums, f64v differences) {
    return norm == NORM_L2 ? sums + differences * differences : accumulate_norm64(norm, sums, differences);
}

/* Return row[j], where `row` holds floats if `is_float32` and doubles otherwise. */
INLINE double load_scalar(int is_float32, const void *row, ptrdiff_t j) {
    return is_float32 ? ((const float *)row)[j] : ((const double *)row)[j];
}

/* Return row[j:j + LANES64], where `row` is as for `load_scalar`. */
INLINE f64v load_vector(int is_float32, const void *row, ptrdiff_t j) {
    if (!is_float32)
        return *(const f64v *)((const double *)row + j);
    /* Converted lane by lane, because GCC converts a whole vector in two halves. */
    f64v values;
    UNROLLED for (int lane = 0; lane < LANES64; lane++)
        values[lane] = ((const float *)row)[j + lane];
    return values;
}

INLINE double compute_exact_sum_impl(Norm norm, int is_float32, const void *a, const double *b, ptrdiff_t n_dims) {
    double total = 0;
    if (n_dims <= EXACT_LANES) {
        for (ptrdiff_t j = 0; j < n_dims; j++)
            total = accumulate_difference(norm, total, load_scalar(is_float32, a, j) - b[j]);
        return total;
    }
    enum { N_VECTORS = EXACT_LANES / LANES64 };
    f64v partial_sums[N_VECTORS] = {0};
    ptrdiff_t j = 0;
    for (; j + EXACT_LANES <= n_dims; j += EXACT_LANES) {
        UNROLLED for (int v = 0; v < N_VECTORS; v++) {
            f64v differences = load_vector(is_float32, a, j + v * LANES64) - ((const f64v *)(b + j))[v];
            partial_sums[v] = accumulate_differences(norm, partial_sums[v], differences);
        }
    }
    UNROLLED for (int lane = 0; lane < EXACT_LANES; lane++) {
        double sum = partial_sums[lane / LANES64][lane % LANES64];
        if (j + lane < n_dims)
            sum = accumulate_difference(norm, sum, load_scalar(is_float32, a, j + lane) - b[j + lane]);
        total = norm == NORM_MAX ? accumulate_difference(norm, total, sum) : total + sum;
    }
    return total;
}

/* Return the norm of `a - b`, squared for NORM_L2, in the order of operations that defines an exact distance:
 * dimension j is added to partial sum j mod EXACT_LANES, the partial sums are added in order, and nothing is fused. */
static double compute_exact_sum(Norm norm, const double *a, const double *b, ptrdiff_t n_dims) {
    return DISPATCH_NORM(norm, compute_exact_sum_impl, 0, a, b, n_dims);
}

/* Return `compute_exact_sum` with NORM_L2, for a float32 row `a`. */
static double compute_squared_l2_float32(const float *a, const double *b, ptrdiff_t n_dims) {
    return compute_exact_sum_impl(NORM_L2, 1, a, b, n_dims);
}

/* Each lane holds one point, and each of the EXACT_LANES partial sums has its own vector. */
INLINE double compute_exact_sums_impl(Norm norm, const double *query, const double *panels, ptrdiff_t n_dims,
                                      ptrdiff_t n_points, double *sums) {
    f64v min_sums = splat64(INFINITY);
    for (size_t start = 0; start < (size_t)n_points; start += LANES64) {
        const double *column = panels + start / EXACT_PANEL_ROWS * EXACT_PANEL_ROWS * n_dims + start % EXACT_PANEL_ROWS;
        f64v partial_sums[EXACT_LANES] = {0};
        ptrdiff_t j = 0;
        for (; j + EXACT_LANES <= n_dims; j += EXACT_LANES, column += EXACT_LANES * EXACT_PANEL_ROWS) {
            UNROLLED for (int lane = 0; lane < EXACT_LANES; lane++) {
                f64v differences = query[j + lane] - *(const f64v *)(column + lane * EXACT_PANEL_ROWS);
                partial_sums[lane] = accumulate_differences(norm, partial_sums[lane], differences);
            }
        }
        f64v total = {0};
        UNROLLED for (int lane = 0; lane < EXACT_LANES; lane++) {
            f64v sum = partial_sums[lane];
            if (j + lane < n_dims) {
                f64v differences = query[j + lane] - *(const f64v *)(column + lane * EXACT_PANEL_ROWS);
                sum = accumulate_differences(norm, sum, differences);
            }
            total = norm == NORM_MAX ? (f64v)max64(total, sum) : total + sum;
        }
        *(f64v *)(sums + start) = total;
        min_sums = min64(total, min_sums);
    }
    return reduce_min64(min_sums);
}

/* Write `compute_exact_sum` of `query` and each point of the exact `panels` to `sums`, and return the minimum.
 * `n_points` is rounded up to whole vectors. */
static double compute_exact_sums(Norm norm, const double *query, const double *panels, ptrdiff_t n_dims,
                                 ptrdiff_t n_points, double *sums) {
    return DISPATCH_NORM(norm, compute_exact_sums_impl, query, panels, n_dims, n_points, sums);
}

/* Return `compute_exact_sum` with NORM_L2, for uint8 rows with `n_dims` <= 2^16.
 * Integers this small are summed exactly in any order. */
static double compute_squared_l2_uint8(const uint8_t *a, const uint8_t *b, ptrdiff_t n_dims) {
    uint32_t total = 0;
    for (ptrdiff_t j = 0; j < n_dims; j++) {
        const int16_t difference = a[j] - b[j];
        total += difference * difference;
    }
    return total;
}
