/* Tile kernels that store the distance of every pair. A pair passes if it is within its error bound or overflows, and
 * the caller must then recompute it. Included once for float and once for double.
 *
 * Where a subtraction costs as much as a multiply-add, dot products are twice as fast as differences. However,
 * |q|^2 + |r|^2 - 2 q.r suffers from cancellation, so their rows have larger errors and more pairs pass. */

/* Convert the sums in `context`, or its dot products if `use_dot_product`, to distances in `output`.
 * Returns whether any pair of the panel at `panel_index` passed. */
INLINE int TYPED(store_distances)(Norm norm, int use_dot_product, TileContext *context, ptrdiff_t panel_index,
                                  const TileOutput *output) {
    const realv *panel = (const realv *)context->panels + panel_index * context->row_words * PANEL_VECTORS;
    const real divisor = output->divisor;
    const real reciprocal = 1 / output->divisor;
    const ptrdiff_t n_rows = output->n_rows - panel_index * PANEL_ROWS;
    uint64_t query_mask = 0;
    for (int q = 0; q < context->n_queries; q++) {
        const real *header = (const real *)context->queries + q * context->query_stride;
        real *out = (real *)output->values + q * output->stride + panel_index * PANEL_ROWS;
        realv *sums = (realv *)context->sums.SUMS_FIELD[q];
        /* A partial panel is converted in place and then copied, so that no store goes past the output row. */
        realv *destination = n_rows < PANEL_ROWS ? sums : (realv *)out;
        uint64_t row_mask = 0;
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            realv sum = sums[v];
            if (use_dot_product)
                sum = panel[HEADER_SQUARED_NORM * PANEL_VECTORS + v] + header[HEADER_SQUARED_NORM] - (sum + sum);
            uint64_t overflow_mask = TYPED(cmp_le_mask)(TYPED(splat)(REAL_MAX), sum);
            row_mask |= (TYPED(test_threshold)(norm, sum, header[HEADER_ERROR], panel[v]) | overflow_mask) << v * LANES;
            if (output->take_root)
                destination[v] = TYPED(sqrt)(sum) * reciprocal;
            else
                destination[v] = sum / divisor;
        }
        if (n_rows < PANEL_ROWS) {
            memcpy(out, sums, n_rows * sizeof(real));
            row_mask &= ((uint64_t)1 << n_rows) - 1;
        }
        query_mask |= store_row_mask(context, q, row_mask);
    }
    context->query_mask = query_mask;
    return query_mask != 0;
}

/* Store the distances to each panel from `panel_index` on. Returns at the first in which a pair passes, with its index,
 * or with n_panels. Blocked summation keeps the relative error below (block_words + words / block_words) roundings. */
INLINE ptrdiff_t TYPED(compute_distances_impl)(Norm norm, int use_dot_product, TileContext *context,
                                               ptrdiff_t panel_index, const TileOutput *output) {
    const ptrdiff_t header_words = use_dot_product ? DOT_HEADER_WORDS : FLOAT_HEADER_WORDS;
    const ptrdiff_t block_words = use_dot_product ? DOT_BLOCK_WORDS : DIFFERENCE_BLOCK_WORDS;
    for (; panel_index < context->n_panels; panel_index++) {
        const realv *panel = (const realv *)context->panels + panel_index * context->row_words * PANEL_VECTORS;
        for (ptrdiff_t start = header_words; start < context->row_words; start += block_words) {
            realv sums[FLOAT_TILE_QUERIES][PANEL_VECTORS];
            ptrdiff_t stop = start + block_words < context->row_words ? start + block_words : context->row_words;
            TYPED(compute_tile_sums)(norm, use_dot_product, FLOAT_TILE_QUERIES, context, panel, start, stop, sums);
            UNROLLED for (int q = 0; q < FLOAT_TILE_QUERIES; q++) {
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    realv *total = (realv *)context->sums.SUMS_FIELD[q] + v;
                    if (start == header_words)
                        *total = sums[q][v];
                    else if (norm == NORM_MAX)
                        *total = TYPED(max)(*total, sums[q][v]);
                    else
                        *total += sums[q][v];
                }
            }
        }
        if (TYPED(store_distances)(norm, use_dot_product, context, panel_index, output))
            break;
    }
    return panel_index;
}

/* Compute distances from differences, for any norm. */
static ptrdiff_t TYPED(compute_distances_float)(TileContext *context, ptrdiff_t panel_index, const TileOutput *output) {
    return DISPATCH_NORM(context->norm, TYPED(compute_distances_impl), 0, context, panel_index, output);
}

/* Compute NORM_L2 distances from dot products. */
INLINE ptrdiff_t TYPED(compute_distances_dot)(TileContext *context, ptrdiff_t panel_index, const TileOutput *output) {
    return TYPED(compute_distances_impl)(NORM_L2, 1, context, panel_index, output);
}

/* Write the transformed `row` to `values`, and return its maximum magnitude.
 * If that exceeds MAX_ENCODABLE_MAGNITUDE, write zeros instead. */
INLINE float TYPED(transform_row)(const AffineTransform *transform, const double *row, real *restrict values) {
    const double *center = transform->center;
    const double scale = transform->scale;
    int32_t max_bits = 0;
    const ptrdiff_t n_dims = transform->n_dims;
    for (ptrdiff_t j = 0; j < n_dims; j++) {
        values[j] = (row[j] - center[j]) * scale;
        max_bits = max_abs_bits(max_bits, values[j]);
    }
    if (bits_to_float(max_bits) > MAX_ENCODABLE_MAGNITUDE)
        memset(values, 0, transform->n_dims * sizeof *values);
    return bits_to_float(max_bits);
}

/* Write the squared norm of `values` and their error bound to `header`. The error is infinite if `is_out_of_range`.
 *
 * With u the unit roundoff, the error of a dot product is at most n_roundings * u |q| |r|, plus the product of the
 * parts that the kernel omits, whose squared norms are `omitted_squared_norm`. So the error of the squared distance is
 * at most (c_q + c_r)^2, where c^2 = (n_roundings / 2 + 3) u |row|^2 + omitted_squared_norm / 2. In addition, `values`
 * differ from the true row by a norm e, to which `residual_squared_norm` contributes. With F = error_factor and errors
 * of c sqrt(F / 2) + e F, the squared distance of a pair that does not pass has a relative error of at most 2 / F. */
INLINE void TYPED(write_dot_header)(const AffineTransform *transform, const real *values, int is_out_of_range,
                                    double n_roundings, double omitted_squared_norm, double residual_squared_norm,
                                    real *header) {
    const double float64_roundoff = DBL_EPSILON / 2;
    const double unit_roundoff = sizeof(real) == sizeof(float) ? FLT_EPSILON / 2 : float64_roundoff;
    double partial_sums[2 * LANES] = {0};
    double squared_norm = 0;
    ptrdiff_t j = 0;
    for (; j + 2 * LANES <= transform->n_dims; j += 2 * LANES) {
        for (int lane = 0; lane < 2 * LANES; lane++)
            partial_sums[lane] += (double)values[j + lane] * values[j + lane];
    }
    for (int lane = 0; j + lane < transform->n_dims; lane++)
        partial_sums[lane] += (double)values[j + lane] * values[j + lane];
    for (int lane = 0; lane < 2 * LANES; lane++)
        squared_norm += partial_sums[lane];
    /* The second term is the rounding error of `squared_norm` itself. */
    const double relative_error = (n_roundings / 2 + 3) * unit_roundoff + (j / 2 + 64) * float64_roundoff;
    const double squared_cancellation_error = relative_error * squared_norm + omitted_squared_norm / 2;
    const double encoding_error = sqrt(residual_squared_norm) + 2 * unit_roundoff * sqrt(squared_norm) + MIN_ERROR32;
    header[HEADER_ERROR] = is_out_of_range ? INFINITY
                                           : sqrt(squared_cancellation_error * transform->error_factor / 2) +
                                                 encoding_error * transform->error_factor;
    header[HEADER_SQUARED_NORM] = squared_norm;
}

/* Write the header and the transformed values of `row` to `encoded`, for `compute_distances_dot`. */
INLINE void TYPED(encode_dot)(const AffineTransform *transform, const double *row, int is_query, float *scratch,
                              void *encoded) {
    real *values = (real *)encoded + DOT_HEADER_WORDS;
    const int is_out_of_range = TYPED(transform_row)(transform, row, values) > MAX_ENCODABLE_MAGNITUDE;
    const double n_roundings = DOT_BLOCK_WORDS + transform->n_dims / DOT_BLOCK_WORDS + 1;
    TYPED(write_dot_header)(transform, values, is_out_of_range, n_roundings, 0, 0, encoded);
}

/* This is the last template that kernel_table.h includes for each precision. */
#undef real
#undef realv
#undef bits_t
#undef bitsv
#undef REAL_MAX
#undef SUMS_FIELD
#undef TYPED
