/* Decisions about the rows of a panel from their approximate squared norms, by the bounds that scan.pyx derives. */

/* Find the `candidates` that may be nearest to each row of a panel, and return the mask of the rows that have several.
 *
 * `sums` holds one panel of squared norms per candidate, and is overwritten with the norms. For each unambiguous row,
 * `labels` receives the id of the only candidate. `relative_error` bounds the rounding error of a norm. */
static uint64_t find_nearest_candidates(float *sums, CenterCandidate *candidates, ptrdiff_t n_candidates,
                                        const float *row_errors, float relative_error, int32_t *labels) {
    f32v *norms = (f32v *)sums;
    f32v thresholds[PANEL_VECTORS];
    i32v nearest_ids[PANEL_VECTORS] = {0};
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        thresholds[v] = splat32(INFINITY);
    for (ptrdiff_t i = 0; i < n_candidates; i++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            f32v norm = sqrt32(max32(norms[i * PANEL_VECTORS + v], (f32v){0}));
            norms[i * PANEL_VECTORS + v] = norm;
            f32v upper_bound = fma32(norm, splat32(1 + relative_error), splat32(candidates[i].error));
            thresholds[v] = min32(upper_bound, thresholds[v]);
        }
    }
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        thresholds[v] += 2 * ((const f32v *)row_errors)[v];

    uint64_t seen_mask = 0;
    uint64_t ambiguous_mask = 0;
    for (ptrdiff_t i = 0; i < n_candidates; i++) {
        const i32v id = candidates[i].id + (i32v){0};
        f32v min_margin = splat32(INFINITY);
        uint64_t row_mask = 0;
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            f32v margin =
                fma32(norms[i * PANEL_VECTORS + v], splat32(1 - relative_error), -thresholds[v]) - candidates[i].error;
            row_mask |= (uint64_t)cmp_le_mask32(margin, (f32v){0}) << v * LANES32;
            nearest_ids[v] = ((margin <= 0) & id) | (~(margin <= 0) & nearest_ids[v]);
            min_margin = min32(margin, min_margin);
        }
        candidates[i].row_mask = row_mask;
        if (row_mask)
            candidates[i].margin = 0;
        else if (candidates[i].margin > 0)
            candidates[i].margin = reduce_min32(min32(min_margin, splat32(candidates[i].margin)));
        ambiguous_mask |= row_mask & seen_mask;
        seen_mask |= row_mask;
    }
    memcpy(labels, nearest_ids, sizeof nearest_ids);
    return ambiguous_mask;
}

/* Return the mask of the rows of a panel for which sqrt(sums[row]) <= radius - row_errors[row]. */
static uint64_t mask_within_radius(const float *sums, const float *row_errors, float radius) {
    uint64_t row_mask = 0;
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        f32v max_norm = radius - ((const f32v *)row_errors)[v];
        uint64_t lane_mask =
            cmp_le_mask32(((const f32v *)sums)[v], max_norm * max_norm) & cmp_le_mask32((f32v){0}, max_norm);
        row_mask |= lane_mask << v * LANES32;
    }
    return row_mask;
}
