/* The search for the nearest point in another component, for a group of queries with one query per lane.
 * No operation is fused, so the sum to a box never exceeds the sum to a point in it, and sums are bit-identical on
 * every instruction set. A `vector_mask` has one bit per vector of LANES64 queries. */

#define LOWEST_SET_BIT(mask) ((mask) & -(mask))

/* Return `sum` updated with one dimension's `difference`, for NORM_L2 or NORM_L1. */
INLINE f64v accumulate_unfused(Norm norm, f64v sum, f64v difference) {
    return sum + (norm == NORM_L2 ? difference * difference : abs64(difference));
}

/* Call an inline `function` with `norm` and, in the most common cases, `n_dims` as compile-time constants. */
#define DISPATCH_NORM_AND_DIMS(norm, n_dims, function, ...)     \
    ((norm) != NORM_L2 ? function(NORM_L1, n_dims, __VA_ARGS__) \
     : (n_dims) == 2   ? function(NORM_L2, 2, __VA_ARGS__)      \
     : (n_dims) == 3   ? function(NORM_L2, 3, __VA_ARGS__)      \
     : (n_dims) == 4   ? function(NORM_L2, 4, __VA_ARGS__)      \
     : (n_dims) == 5   ? function(NORM_L2, 5, __VA_ARGS__)      \
                       : function(NORM_L2, n_dims, __VA_ARGS__))

INLINE uint32_t test_box_bounds_impl(Norm norm, int n_dims, const QueryGroup *group, const double *box,
                                     int64_t box_component, uint32_t vector_mask) {
    uint32_t passing_mask = 0;
    for (; vector_mask; vector_mask &= vector_mask - 1) {
        const int first_query = __builtin_ctz(vector_mask) * LANES64;
        if (first_query >= group->n_queries)
            break;
        f64v sum = {0};
        UNROLLED for (int j = 0; j < n_dims; j++) {
            const f64v values = *(const f64v *)(group->columns[j] + first_query);
            const f64v difference = max64(box[2 * j * TREE_FANOUT] - values, values - box[(2 * j + 1) * TREE_FANOUT]);
            sum = accumulate_unfused(norm, sum, max64(difference, (f64v){0}));
        }
        /* A true comparison is all ones, which turns the sum into a NaN that fails the test. */
        const i64v is_same_component = *(const i64v *)(group->components + first_query) == box_component;
        passing_mask |= LOWEST_SET_BIT(vector_mask) & -!!cmp_le_mask64((f64v)((i64v)sum | is_same_component),
                                                                       *(const f64v *)(group->sums + first_query));
    }
    return passing_mask;
}

/* Return the bits of `vector_mask` whose vectors have a query that a point in `box` may improve.
 *
 * `box` holds the lower and then the upper bound of each dimension, with a stride of TREE_FANOUT. `box_component` is
 * the component of all its points, or -1 if they differ. */
static uint32_t test_box_bounds(Norm norm, const QueryGroup *group, const double *box, int64_t box_component,
                                uint32_t vector_mask) {
    return DISPATCH_NORM_AND_DIMS(norm, group->n_dims, test_box_bounds_impl, group, box, box_component, vector_mask);
}

INLINE void update_nearest_external_impl(Norm norm, int n_dims, QueryGroup *group, uint32_t vector_mask,
                                         const double *points, ptrdiff_t stride, const int32_t *components,
                                         const int64_t *keys, ptrdiff_t n_points) {
    for (; vector_mask; vector_mask &= vector_mask - 1) {
        const int first_query = __builtin_ctz(vector_mask) * LANES64;
        if (first_query >= group->n_queries)
            break;
        const i64v query_components = *(const i64v *)(group->components + first_query);
        /* Sums are non-negative, so they have the same order as their bit patterns. */
        i64v best_sum = *(const i64v *)(group->sums + first_query);
        i64v best_key = *(const i64v *)(group->keys + first_query);
        for (ptrdiff_t start = 0; start < n_points; start += MASK_BITS) {
            /* Most points improve no query, so a first loop filters them without a dependency on its own results. */
            f64v sums[MASK_BITS];
            uint64_t candidate_mask = 0;
            for (ptrdiff_t i = 0; i < MASK_BITS && start + i < n_points; i++) {
                f64v sum = {0};
                UNROLLED for (int j = 0; j < n_dims; j++) {
                    const f64v difference =
                        *(const f64v *)(group->columns[j] + first_query) - points[j * stride + start + i];
                    sum = j                 ? accumulate_unfused(norm, sum, difference)
                          : norm == NORM_L2 ? difference * difference
                                            : abs64(difference);
                }
                sums[i] = sum;
                candidate_mask |= (uint64_t)!!cmp_le_mask64(sum, (f64v)best_sum) << i;
            }
            for (; candidate_mask; candidate_mask &= candidate_mask - 1) {
                const ptrdiff_t i = __builtin_ctzll(candidate_mask);
                const i64v key = keys[start + i] + (i64v){0};
                const i64v sum = (i64v)sums[i];
                /* A true comparison is -1, so a smaller key breaks a tie. */
                const i64v is_better =
                    (sum + (key < best_key) < best_sum) & (query_components != components[start + i]);
                best_sum = (is_better & sum) | (~is_better & best_sum);
                best_key = (is_better & key) | (~is_better & best_key);
            }
        }
        *(i64v *)(group->sums + first_query) = best_sum;
        *(i64v *)(group->keys + first_query) = best_key;
    }
}

/* Update each query in `vector_mask` with the minimum (sum, key) over the `points` in other `components`.
 * Dimension j of the points starts at points[j * stride]. */
static void update_nearest_external(Norm norm, QueryGroup *group, uint32_t vector_mask, const double *points,
                                    ptrdiff_t stride, const int32_t *components, const int64_t *keys,
                                    ptrdiff_t n_points) {
    DISPATCH_NORM_AND_DIMS(norm, group->n_dims, update_nearest_external_impl, group, vector_mask, points, stride,
                           components, keys, n_points);
}
