/* Selection of the smallest scores without a heap. No score may be NaN.
 * Included once for float and once for double. */

/* Return `a` in the lanes where a < b and `b` in the others, so that a NaN in `a` is ignored. */
INLINE realv TYPED(min)(realv a, realv b) {
    return (realv)(((a < b) & (bitsv)a) | (~(a < b) & (bitsv)b));
}

/* Return the minimum lane of `values`, which must be non-negative. Such floats have the same order as their bit
 * patterns, and compilers vectorize an integer minimum. */
INLINE real TYPED(reduce_min)(realv values) {
    bits_t min_bits = ((bitsv)values)[0];
    for (int lane = 0; lane < LANES; lane++)
        min_bits = ((bitsv)values)[lane] < min_bits ? ((bitsv)values)[lane] : min_bits;
    real minimum;
    memcpy(&minimum, &min_bits, sizeof minimum);
    return minimum;
}

/* Pad `scores` in place with NaN to a whole number of vectors, and return that number. */
INLINE ptrdiff_t TYPED(pad_scores)(real *scores, ptrdiff_t n_scores) {
    const ptrdiff_t n_vectors = CEIL_DIV(n_scores, LANES);
    for (ptrdiff_t i = n_scores; i < n_vectors * LANES; i++)
        scores[i] = NAN;
    return n_vectors;
}

/* Return an upper bound on the k-th smallest of `scores`, which may be infinity.
 *
 * The scores are partitioned into buckets, one per lane. The k-th smallest bucket minimum is an upper bound and, with
 * 2 * k buckets, rarely has many more than k scores at or below it. */
static real TYPED(bound_kth_smallest)(real *scores, ptrdiff_t n_scores, ptrdiff_t k) {
    enum { MAX_BUCKETS = 128 };
    const ptrdiff_t n_vectors = TYPED(pad_scores)(scores, n_scores);
    const ptrdiff_t n_bucket_vectors = CEIL_DIV(2 * k, LANES);
    if (n_bucket_vectors * LANES > MAX_BUCKETS || n_bucket_vectors > n_vectors)
        return INFINITY;
    realv minima[MAX_BUCKETS / LANES];
    realv lane_bounds = TYPED(splat)(INFINITY);
    for (ptrdiff_t b = 0; b < n_bucket_vectors; b++)
        minima[b] = lane_bounds;
    ptrdiff_t start = 0;
    /* Four vectors per update shorten the dependency chain through `minima`. This loop excludes the padded vector. */
    for (; start + 4 * n_bucket_vectors < n_vectors; start += 4 * n_bucket_vectors) {
        for (ptrdiff_t b = 0; b < n_bucket_vectors; b++) {
            const realv *v = (const realv *)scores + start + 4 * b;
            minima[b] = TYPED(min)(TYPED(min)(TYPED(min)(v[0], v[1]), TYPED(min)(v[2], v[3])), minima[b]);
        }
    }
    for (; start < n_vectors; start += n_bucket_vectors) {
        for (ptrdiff_t b = 0; b < n_bucket_vectors && start + b < n_vectors; b++)
            minima[b] = TYPED(min)(((const realv *)scores)[start + b], minima[b]);
    }
    for (ptrdiff_t b = 0; b < n_bucket_vectors; b++) {
        bitsv ranks = {0};  /* Counts the minima at or below each lane's. A true comparison is -1. */
        for (ptrdiff_t i = 0; i < n_bucket_vectors * LANES; i++)
            ranks -= TYPED(splat)(((real *)minima)[i]) <= minima[b];
        const bitsv is_bound = ranks >= (int32_t)k;
        const realv new_bounds = (realv)((is_bound & (bitsv)minima[b]) | (~is_bound & (bitsv)lane_bounds));
        lane_bounds = TYPED(min)(new_bounds, lane_bounds);
    }
    real bound = INFINITY;
    for (int lane = 0; lane < LANES; lane++)
        bound = lane_bounds[lane] < bound ? lane_bounds[lane] : bound;
    return bound;
}

/* Write the indices of the `scores` at or below `threshold` to `indices`, in order, and return their number. */
static ptrdiff_t TYPED(select_indices_le)(real *scores, ptrdiff_t n_scores, real threshold, int32_t *indices) {
    enum { BLOCK_VECTORS = MASK_BITS / LANES };
    const ptrdiff_t n_vectors = TYPED(pad_scores)(scores, n_scores);
    ptrdiff_t n_selected = 0;
    for (ptrdiff_t start = 0; start < n_vectors; start += BLOCK_VECTORS) {
        uint64_t selected_mask = 0;
        if (start + BLOCK_VECTORS < n_vectors) {  /* Most blocks have no selected score, and are skipped here. */
            const realv *block = (const realv *)scores + start;
            bitsv any_selected = {0};
            PRAGMA(GCC unroll 32) for (int v = 0; v < BLOCK_VECTORS; v++)
                any_selected |= block[v] <= threshold;
            if (!TYPED(cmp_le_mask)(TYPED(splat)(1), (realv)(any_selected & (bitsv)TYPED(splat)(1))))
                continue;
        }
        for (ptrdiff_t v = 0; v < BLOCK_VECTORS && start + v < n_vectors; v++) {
            uint64_t lane_mask = TYPED(cmp_le_mask)(((const realv *)scores)[start + v], TYPED(splat)(threshold));
            selected_mask |= lane_mask << v * LANES;
        }
        for (; selected_mask; selected_mask &= selected_mask - 1)
            indices[n_selected++] = start * LANES + __builtin_ctzll(selected_mask);
    }
    return n_selected;
}
