/* The inner loop of the float tile kernels. Sums of differences have no cancellation error.
 * Included once for float and once for double. */

INLINE realv TYPED(splat)(real value) {
    return value - (realv){0};
}

INLINE realv TYPED(abs)(realv values) {
    return (realv)((bitsv)values & ~(bitsv)TYPED(splat)(-0.0f));
}

/* Return `sum` updated with one dimension's `difference`. NORM_L2 uses a fused multiply-add where there is one. */
INLINE realv TYPED(accumulate_norm)(Norm norm, realv sum, realv difference) {
    switch (norm) {
    case NORM_L2:
        return TYPED(fma)(difference, difference, sum);
    case NORM_L1:
        return sum + TYPED(abs)(difference);
    case NORM_MAX:
        return TYPED(max)(sum, TYPED(abs)(difference));
    default:
        return sum + (realv)((difference != 0) & (bitsv)TYPED(splat)(1));
    }
}

/* Return the mask of the lanes of `sum` whose norm is at most `threshold + error`. */
INLINE uint64_t TYPED(test_threshold)(Norm norm, realv sum, real threshold, realv error) {
    realv max_norm = error + threshold;
    return TYPED(cmp_le_mask)(sum, norm == NORM_L2 ? max_norm * max_norm : max_norm);
}

/* Compute the `sums` over words [start, stop) of `n_queries` queries against the rows of `panel`.
 * With `use_dot_product`, compute dot products instead. */
INLINE void TYPED(compute_tile_sums)(Norm norm, int use_dot_product, int n_queries, const TileContext *context,
                                     const realv *panel, ptrdiff_t start, ptrdiff_t stop, realv sums[][PANEL_VECTORS]) {
    const real *queries = context->queries;
    UNROLLED for (int q = 0; q < n_queries; q++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            sums[q][v] = (realv){0};
    }
    for (ptrdiff_t word = start; word < stop; word++) {
        UNROLLED for (int q = 0; q < n_queries; q++) {
            realv query = TYPED(splat)(queries[q * context->query_stride + word]);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                realv rows = panel[word * PANEL_VECTORS + v];
                if (use_dot_product)
                    sums[q][v] = TYPED(fma)(rows, query, sums[q][v]);
                else
                    sums[q][v] = TYPED(accumulate_norm)(norm, sums[q][v], rows - query);
            }
        }
    }
}
