/* Nearest-center assignment of unpacked rows, with one center per lane. Included once for float and once for double. */

/* Find the candidate nearest `centers` of INTERLEAVED_ROWS `rows`, and return the mask of the rows that have several.
 *
 * Sets one bit per candidate in candidate_masks[row * n_blocks + block]. For each unambiguous row, `labels` receives
 * the only candidate. `sums` is scratch memory for INTERLEAVED_ROWS * n_blocks vectors. */
static uint64_t TYPED(find_nearest_centers)(const PackedCenters *centers, const char *const *rows,
                                            ptrdiff_t column_stride, void *sums, uint32_t *candidate_masks,
                                            int32_t *labels) {
    const ptrdiff_t n_blocks = centers->n_blocks;
    const ptrdiff_t n_dims = centers->n_dims;
    const realv *center_values = centers->values;
    for (ptrdiff_t block = 0; block < n_blocks; block++) {
        realv block_sums[INTERLEAVED_ROWS] = {0};
        for (ptrdiff_t j = 0; j < n_dims; j++, center_values++) {
            UNROLLED for (int r = 0; r < INTERLEAVED_ROWS; r++) {
                const realv difference = *center_values - *(const real *)(rows[r] + j * column_stride);
                block_sums[r] = TYPED(accumulate_norm)(NORM_L2, block_sums[r], difference);
            }
        }
        UNROLLED for (int r = 0; r < INTERLEAVED_ROWS; r++)
            ((realv *)sums)[r * n_blocks + block] = block_sums[r];
    }

    real thresholds[INTERLEAVED_ROWS];
    UNROLLED for (int r = 0; r < INTERLEAVED_ROWS; r++) {
        const realv *row_sums = (const realv *)sums + r * n_blocks;
        realv min_sums = row_sums[0];
        for (ptrdiff_t block = 1; block < n_blocks; block++)
            min_sums = TYPED(min)(row_sums[block], min_sums);
        thresholds[r] = TYPED(reduce_min)(min_sums) * (real)centers->factor + (real)centers->addend;
    }

    uint64_t ambiguous_mask = 0;
    for (int r = 0; r < INTERLEAVED_ROWS; r++) {
        uint32_t seen_lanes = 0;
        uint32_t extra_candidates = 0;
        uint32_t label = 0;
        for (ptrdiff_t block = 0; block < n_blocks; block++) {
            const uint32_t lane_mask =
                TYPED(cmp_le_mask)(((const realv *)sums)[r * n_blocks + block], TYPED(splat)(thresholds[r]));
            const uint32_t has_candidate = -(lane_mask != 0);  /* All ones or all zeros. */
            extra_candidates |= (lane_mask & (lane_mask - 1)) | (seen_lanes & has_candidate);
            label |= has_candidate & (block * LANES + __builtin_ctz(lane_mask | 1 << LANES));
            candidate_masks[r * n_blocks + block] = lane_mask;
            seen_lanes |= lane_mask;
        }
        labels[r] = label;
        ambiguous_mask |= (uint64_t)(extra_candidates != 0) << r;
    }
    return ambiguous_mask;
}
