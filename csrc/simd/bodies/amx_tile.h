/* The int8 and float32 dot product kernels for AMX, whose tile registers hold 16 rows of 16 words. One instruction
 * multiplies 16 queries by 16 rows of a panel. Registers 0-3 accumulate 32 x 32 dot products, 4-5 hold the queries,
 * and 6-7 hold the rows. This is inline assembly because GCC's intrinsics do not declare the memory they access. */

enum {
    AMX_TILE_ROWS = 16,
    BF16_BLOCK_DIMS = 2 * AMX_TILE_ROWS,  /* bfloat16 values per row of a tile register. */
    PANEL_STRIDE_BYTES = PANEL_VECTORS * VECTOR_BYTES,
};

#define LOAD_OR_STORE_TILE(instruction, address, stride) \
    __asm__ volatile(instruction ::"r"(address), "r"((ptrdiff_t)(stride)) : "memory")
#define MULTIPLY_TILES(instruction)                                                                  \
    __asm__ volatile(instruction " %%tmm6, %%tmm4, %%tmm0\n" instruction " %%tmm7, %%tmm4, %%tmm1\n" \
                     instruction " %%tmm6, %%tmm5, %%tmm2\n" instruction " %%tmm7, %%tmm5, %%tmm3" :)

/* Set the register shapes so that one multiplication covers `depth` words. The current configuration is compared on
 * every call, because other code on this thread may have changed it. */
INLINE void configure_tiles(int depth) {
    const int64_t palette = 1;
    /* Bytes per row, 16 bits per register: 64 for the accumulators and the rows, and 4 * depth for the queries. */
    const int64_t accumulator_bytes = 0x0040004000400040;
    const int64_t input_bytes = 0x0040004000000000 + 4 * depth * 0x10001;
    /* Rows, 8 bits per register: 16 in registers 0-5, and `depth` in registers 6-7. */
    const int64_t row_counts = 0x101010101010 + ((int64_t)depth * 0x101 << 48);
    const i64v required = {palette, 0, accumulator_bytes, input_bytes, 0, 0, row_counts, 0};
    i64v current;
    __asm__ volatile("sttilecfg %0" : "=m"(current));
    if (_mm512_cmpneq_epi64_mask((__m512i)current, (__m512i)required))
        __asm__ volatile("ldtilecfg %0" ::"m"(required));
}

INLINE void clear_accumulators(void) {
    __asm__ volatile("tilezero %%tmm0\ntilezero %%tmm1\ntilezero %%tmm2\ntilezero %%tmm3" :);
}

/* Load 32 queries, starting at `word`. */
INLINE void load_queries(const TileContext *context, ptrdiff_t word) {
    const float *first = (const float *)context->queries + word;
    LOAD_OR_STORE_TILE("tileloadd (%0,%1), %%tmm4", first, 4 * context->query_stride);
    LOAD_OR_STORE_TILE("tileloadd (%0,%1), %%tmm5", first + AMX_TILE_ROWS * context->query_stride,
                       4 * context->query_stride);
}

/* Load vectors `v` and `v + 1` of `panel`, starting at `word`. The T1 hint keeps the queries in the L1 cache. */
INLINE void load_rows(const f32v *panel, ptrdiff_t word, int v) {
    LOAD_OR_STORE_TILE("tileloaddt1 (%0,%1), %%tmm6", panel + word * PANEL_VECTORS + v, PANEL_STRIDE_BYTES);
    LOAD_OR_STORE_TILE("tileloaddt1 (%0,%1), %%tmm7", panel + word * PANEL_VECTORS + v + 1, PANEL_STRIDE_BYTES);
}

/* Store the accumulators to vectors `v` and `v + 1` of each query's `sums` in `context`. */
INLINE void store_accumulators(TileContext *context, int v) {
    float *first_half = context->sums.f32[0] + v * AMX_TILE_ROWS;
    float *second_half = context->sums.f32[AMX_TILE_ROWS] + v * AMX_TILE_ROWS;
    LOAD_OR_STORE_TILE("tilestored %%tmm0, (%0,%1)", first_half, sizeof context->sums.f32[0]);
    LOAD_OR_STORE_TILE("tilestored %%tmm1, (%0,%1)", first_half + AMX_TILE_ROWS, sizeof context->sums.f32[0]);
    LOAD_OR_STORE_TILE("tilestored %%tmm2, (%0,%1)", second_half, sizeof context->sums.f32[0]);
    LOAD_OR_STORE_TILE("tilestored %%tmm3, (%0,%1)", second_half + AMX_TILE_ROWS, sizeof context->sums.f32[0]);
}

/* Return whether the query with `header` may pass `test_int8_threshold`, at half the cost of that test.
 * `max_norm` includes the largest row error of each lane, so there are false positives but no false negatives. */
INLINE int may_pass_threshold(const f32v *panel, const float *header, const i32v *dots, f32v max_norm) {
    f32v min_sum;
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        f32v dot = __builtin_convertvector(dots[v] + splat_word(header + HEADER_ZERO_POINT_OFFSET), f32v);
        f32v sum = fma32(dot * panel[HEADER_SCALE * PANEL_VECTORS + v], splat32(header[HEADER_SCALE]),
                         panel[HEADER_SQUARED_NORM * PANEL_VECTORS + v]);
        if (v)
            sum = _mm512_min_ps(min_sum, sum);
        min_sum = sum;
    }
    return cmp_le_mask32(min_sum, fma32(max_norm, max_norm, splat32(-header[HEADER_SQUARED_NORM]))) != 0;
}

/* Compute `filter_int8` with AMX, unless the queries fit in one vector tile. */
static ptrdiff_t filter_int8_amx(TileContext *context, ptrdiff_t panel_index) {
    if (context->n_queries <= INT8_TILE_QUERIES)
        return filter_int8(context, panel_index);
    const ptrdiff_t row_words = context->row_words;
    const ptrdiff_t query_stride = context->query_stride;
    const float *queries = context->queries;
    float thresholds[AMX_TILE_QUERIES];
    for (int q = 0; q < AMX_TILE_QUERIES; q++)
        thresholds[q] = context->thresholds[q];
    configure_tiles(row_words - INT8_HEADER_WORDS < AMX_TILE_ROWS ? row_words - INT8_HEADER_WORDS : AMX_TILE_ROWS);
    for (; panel_index < context->n_panels; panel_index++) {
        const f32v *panel = (const f32v *)context->panels + panel_index * row_words * PANEL_VECTORS;
        for (int v = 0; v < PANEL_VECTORS; v += 2) {
            clear_accumulators();
            /* The last iteration may read past the panel. The corresponding words of the queries are zero. */
            for (ptrdiff_t word = INT8_HEADER_WORDS; word < row_words; word += AMX_TILE_ROWS) {
                load_rows(panel, word, v);
                load_queries(context, word);
                MULTIPLY_TILES("tdpbsud");
            }
            store_accumulators(context, v);
        }
        f32v row_headers[INT8_HEADER_WORDS * PANEL_VECTORS];  /* A copy, so that it stays in registers. */
        f32v max_error = {0};
        memcpy(row_headers, panel, sizeof row_headers);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            max_error = max32(row_headers[v], max_error);  /* This operand order ignores NaN errors. */
        uint64_t candidate_mask = 0;
        uint64_t query_mask = 0;
        for (int q = context->n_queries - 1; q >= 0; q--) {
            const int may_pass = may_pass_threshold(row_headers, queries + q * query_stride,
                                                    (i32v *)context->sums.f32[q], max_error + thresholds[q]);
            candidate_mask = 2 * candidate_mask + may_pass;
        }
        for (; candidate_mask; candidate_mask &= candidate_mask - 1) {
            const int q = __builtin_ctzll(candidate_mask);
            const float *header = queries + q * query_stride;
            i32v dots[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                dots[v] = ((i32v *)context->sums.f32[q])[v] + splat_word(header + HEADER_ZERO_POINT_OFFSET);
            query_mask |= test_int8_threshold(context, q, row_headers, header, dots, thresholds[q]);
        }
        context->query_mask = query_mask;
        if (query_mask)
            break;
    }
    return panel_index;
}

/* Round `values` to their upper 16 bits. */
INLINE f32v round_to_bf16(f32v values) {
    return (f32v)(((i32v)values + 0x8000) & -0x10000);
}

/* Write the transformed `row` to `encoded`, with each float32 split into a high and a low bfloat16.
 * Each block of 32 dimensions becomes 16 words of high parts, then 16 words of low parts. */
static void encode_split_bf16(const AffineTransform *transform, const double *row, int is_query, float *scratch,
                              void *encoded) {
    const ptrdiff_t n_dims = transform->n_dims;
    const int is_out_of_range = transform_row32(transform, row, scratch) > MAX_ENCODABLE_MAGNITUDE;
    memset(scratch + n_dims, 0, 2 * VECTOR_BYTES);
    f32v *words = (f32v *)((float *)encoded + DOT_HEADER_WORDS);
    f32v low_sums = {0};
    f32v residual_sums = {0};
    for (ptrdiff_t j = 0; j < n_dims; j += BF16_BLOCK_DIMS, words += 2) {
        f32v *values = (f32v *)(scratch + j);
        f32v high[2], low[2];
        UNROLLED for (int v = 0; v < 2; v++) {
            high[v] = round_to_bf16(values[v]);
            low[v] = round_to_bf16(values[v] - high[v]);
            low_sums = accumulate_norm32(NORM_L2, low_sums, low[v]);
            residual_sums = accumulate_norm32(NORM_L2, residual_sums, values[v] - high[v] - low[v]);
            values[v] = high[v] + low[v];
        }
        words[0] = (f32v)((i32v)high[0] | (i32v)_mm512_srli_epi32((__m512i)high[1], 16));
        words[1] = (f32v)((i32v)low[0] | (i32v)_mm512_srli_epi32((__m512i)low[1], 16));
    }
    /* An instruction rounds AMX_TILE_ROWS + 1 times, and once more when it adds to the accumulator. Each block takes
     * three instructions, because the product of the low parts is omitted. */
    const double n_roundings = AMX_TILE_ROWS + 1 + 3 * (n_dims / BF16_BLOCK_DIMS + 1);
    const float omitted_squared_norm = _mm512_reduce_add_ps(low_sums);
    const float residual_squared_norm = _mm512_reduce_add_ps(residual_sums);
    write_dot_header32(transform, scratch, is_out_of_range, n_roundings, omitted_squared_norm, residual_squared_norm,
                       encoded);
}

/* Compute `compute_distances_dot32` with AMX, for rows encoded by `encode_split_bf16`. */
static ptrdiff_t compute_distances_bf16(TileContext *context, ptrdiff_t panel_index, const TileOutput *output) {
    configure_tiles(AMX_TILE_ROWS);
    for (; panel_index < context->n_panels; panel_index++) {
        const f32v *panel = (const f32v *)context->panels + panel_index * context->row_words * PANEL_VECTORS;
        const float *out = (const float *)output->values + panel_index * PANEL_VECTORS * LANES32;
        int n_prefetched = 0;
        for (int v = 0; v < PANEL_VECTORS; v += 2) {
            clear_accumulators();
            for (ptrdiff_t high_word = DOT_HEADER_WORDS; high_word < context->row_words; high_word += BF16_BLOCK_DIMS) {
                /* Prefetch the output of one query, so that the stores do not stall. */
                if (n_prefetched < context->n_queries * PANEL_VECTORS) {
                    UNROLLED for (int line = 0; line < PANEL_VECTORS; line++, n_prefetched++)
                        __builtin_prefetch(out + n_prefetched / PANEL_VECTORS * output->stride + line * LANES32, 1, 2);
                }
                load_rows(panel, high_word, v);
                load_queries(context, high_word + AMX_TILE_ROWS);
                MULTIPLY_TILES("tdpbf16ps");
                load_queries(context, high_word);
                MULTIPLY_TILES("tdpbf16ps");
                load_rows(panel, high_word + AMX_TILE_ROWS, v);
                MULTIPLY_TILES("tdpbf16ps");
            }
            store_accumulators(context, v);
        }
        if (store_distances32(NORM_L2, 1, context, panel_index, output))
            break;
    }
    return panel_index;
}
