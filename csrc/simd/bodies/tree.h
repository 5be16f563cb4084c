/* Norms from one query to the points of a leaf, or to the children of a node, with one point or child per lane. */

INLINE uint64_t compute_leaf_norms_impl(Norm norm, const double *query, const double *points, ptrdiff_t stride,
                                        ptrdiff_t n_dims, int n_points, double threshold, double *norms) {
    enum { N_VECTORS = 2 };
    uint64_t point_mask = 0;
    for (int start = 0; start < n_points; start += N_VECTORS * LANES64) {
        f64v sums[N_VECTORS] = {0};
        for (ptrdiff_t j = 0; j < n_dims; j++) {
            UNROLLED for (int v = 0; v < N_VECTORS; v++)
                sums[v] = accumulate_norm64(norm, sums[v], ((const f64v *)(points + j * stride + start))[v] - query[j]);
        }
        UNROLLED for (int v = 0; v < N_VECTORS; v++) {
            ((f64v *)(norms + start))[v] = sums[v];
            point_mask |= test_threshold64(norm, sums[v], threshold, (f64v){0}) << (start + v * LANES64);
        }
    }
    point_mask &= UINT64_MAX >> (MASK_BITS - n_points);
    if (norm == NORM_L2 && point_mask) {
        for (int start = 0; start < n_points; start += LANES64)
            *(f64v *)(norms + start) = sqrt64(*(f64v *)(norms + start));
    }
    return point_mask;
}

/* Return the mask of the `points` whose norm from `query` is at most `threshold`.
 *
 * If the mask is nonzero, `norms` receives the norms of all `n_points` points, with infinity where a sum overflowed.
 * Dimension j of the points starts at points[j * stride], from where up to MAX_PANEL_ROWS values may be read. */
static uint64_t compute_leaf_norms(Norm norm, const double *query, const double *points, ptrdiff_t stride,
                                   ptrdiff_t n_dims, int n_points, double threshold, double *norms) {
    return DISPATCH_NORM(norm, compute_leaf_norms_impl, query, points, stride, n_dims, n_points, threshold, norms);
}

INLINE void compute_node_bounds_impl(Norm norm, const double *query, const double *block, ptrdiff_t n_dims,
                                     double shrink_factor, double *bounds) {
    enum { N_VECTORS = TREE_FANOUT / LANES64 };
    const f64v *radii = (const f64v *)block;
    const f64v *box_bounds = radii + N_VECTORS;
    const f64v zero = {0};
    f64v sums[N_VECTORS] = {0};
    for (ptrdiff_t j = 0; j < n_dims; j++, box_bounds += 2 * N_VECTORS) {
        UNROLLED for (int v = 0; v < N_VECTORS; v++) {
            f64v difference = max64(max64(box_bounds[v] - query[j], query[j] - box_bounds[N_VECTORS + v]), zero);
            sums[v] = accumulate_norm64(norm, sums[v], difference);
        }
    }
    UNROLLED for (int v = 0; v < N_VECTORS; v++) {
        f64v box_norm = -max64(-sums[v], splat64(-DBL_MAX));  /* min(sum, DBL_MAX) */
        if (norm == NORM_L2)
            box_norm = sqrt64(box_norm);
        ((f64v *)bounds)[v] = abs64(max64(box_norm * shrink_factor - radii[v], zero));
    }
}

/* Write a lower bound on the norm from `query` to each of a node's TREE_FANOUT children to `bounds`.
 *
 * `block` holds rows of TREE_FANOUT values: the children's radii, then the lower and upper bound of each dimension.
 * A child's bound is shrink_factor * (the norm from `query` to its box) - its radius. It is finite and at least 0. */
static void compute_node_bounds(Norm norm, const double *query, const double *block, ptrdiff_t n_dims,
                                double shrink_factor, double *bounds) {
    DISPATCH_NORM(norm, compute_node_bounds_impl, query, block, n_dims, shrink_factor, bounds);
}
