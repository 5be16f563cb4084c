/* The int8 tile kernels, for NORM_L2. An encoded row represents scale * codes, with one scale per row.
 * With at most 2^16 dimensions, no int32 sum can overflow: 255 * 127 * 2^16 < 2^31. */

enum { CODES_PER_WORD = 4, ROW_QUANT_MAX = 127 };

/* The smallest range that is quantized. It keeps scale * scale far from underflow. */
#define MIN_QUANT_RANGE 0x1p-40f
/* Adding and then subtracting this rounds a float to the nearest integer. */
#define ROUNDING_BIAS 0x1.8p23f
/* The float32 arithmetic of the kernel changes a squared distance by less than 8 roundings of |q|^2 + |r|^2, and so the
 * distance by less than 2^-10.5 (|q| + |r|). The remainder of 2^-10 covers the rounding errors of `encode_int8`. */
#define INT8_CANCELLATION_ERROR 0x1p-10

/* Write the header and the quantized values of the transformed `row` to `encoded`.
 * If `is_query`, the header's scale includes the factor -2 of |q|^2 + |r|^2 - 2 q.r. */
static void encode_int8(const AffineTransform *transform, const double *row, int is_query, float *restrict scratch,
                        void *encoded) {
    const ptrdiff_t n_dims = transform->n_dims;
    const float max_magnitude = transform_row32(transform, row, scratch);
    *(f32v *)(scratch + n_dims) = (f32v){0};

    const float range =
        max_magnitude > MAX_ENCODABLE_MAGNITUDE || max_magnitude < MIN_QUANT_RANGE ? MIN_QUANT_RANGE : max_magnitude;
    const float max_code = is_query ? QUERY_QUANT_MAX : ROW_QUANT_MAX;
    const float scale = range / max_code;
    const float inverse_scale = max_code / range;
    f32v residual_sums = {0};
    i32v code_sums = {0};
    i32v squared_code_sums = {0};
    for (ptrdiff_t j = 0; j < n_dims; j += LANES32) {
        f32v *values = (f32v *)(scratch + j);
        f32v rounded = (*values * inverse_scale + ROUNDING_BIAS) - ROUNDING_BIAS;
        residual_sums = accumulate_norm32(NORM_L2, residual_sums, *values - rounded * scale);
        i32v code = __builtin_convertvector(rounded, i32v);
        code_sums += code;
        squared_code_sums += code * code;
        *values = rounded;
    }
    uint8_t *restrict codes = (uint8_t *)encoded + CODES_PER_WORD * INT8_HEADER_WORDS;
    const int zero_point = is_query ? 0 : ROW_ZERO_POINT;
    for (ptrdiff_t j = 0; j < CEIL_DIV(n_dims, CODES_PER_WORD) * CODES_PER_WORD; j++)
        codes[j] = (int32_t)scratch[j] + zero_point;

    float residual_squared_norm = 0;
    int32_t code_sum = 0;
    int32_t squared_code_sum = 0;
    for (int lane = 0; lane < LANES32; lane++) {
        residual_squared_norm += residual_sums[lane];
        code_sum += code_sums[lane];
        squared_code_sum += squared_code_sums[lane];
    }
    const double squared_norm = (double)scale * scale * squared_code_sum;
    const double error = sqrtf(residual_squared_norm) + INT8_CANCELLATION_ERROR * sqrtf(squared_norm) + MIN_ERROR32;
    float *header = encoded;
    header[HEADER_ERROR] = max_magnitude > MAX_ENCODABLE_MAGNITUDE ? INFINITY : error * transform->error_factor;
    header[HEADER_SCALE] = is_query ? -2 * scale : scale;
    header[HEADER_SQUARED_NORM] = squared_norm;
    const int32_t zero_point_offset = -ROW_ZERO_POINT * code_sum;
    memcpy(header + HEADER_ZERO_POINT_OFFSET, &zero_point_offset, sizeof zero_point_offset);
}

/* Return the bit pattern of `word` in every lane. */
INLINE i32v splat_word(const float *word) {
    int32_t bits;
    memcpy(&bits, word, sizeof bits);
    return bits + (i32v){0};
}

/* Return the squared distances from the query with `header` to vector `v` of `panel`, given their integer `dots`. */
INLINE f32v dequantize_distance(const f32v *panel, int v, const float *header, i32v dots) {
    f32v scaled_dots = __builtin_convertvector(dots, f32v) * panel[HEADER_SCALE * PANEL_VECTORS + v];
    return fma32(scaled_dots, splat32(header[HEADER_SCALE]),
                 panel[HEADER_SQUARED_NORM * PANEL_VECTORS + v] + header[HEADER_SQUARED_NORM]);
}

/* Convert the `dots` of query `q` with `panel` to sums, test them against `threshold`, and store both results in
 * `context`. Returns the query's bit of `query_mask`. */
INLINE uint64_t test_int8_threshold(TileContext *context, int q, const f32v *panel, const float *header,
                                    const i32v *dots, float threshold) {
    uint64_t row_mask = 0;
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        f32v sum = dequantize_distance(panel, v, header, dots[v]);
        ((f32v *)context->sums.f32[q])[v] = sum;
        row_mask |= test_threshold32(NORM_L2, sum, threshold, panel[v]) << v * LANES32;
    }
    return store_row_mask(context, q, row_mask);
}

/* Compute the integer `dots` of `n_queries` queries with the rows of `panel`, corrected for ROW_ZERO_POINT. */
INLINE void compute_int8_dots(int n_queries, const float *queries, ptrdiff_t query_stride, const f32v *panel,
                              ptrdiff_t row_words, i32v dots[][PANEL_VECTORS]) {
    UNROLLED for (int q = 0; q < n_queries; q++) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            dots[q][v] = splat_word(queries + q * query_stride + HEADER_ZERO_POINT_OFFSET);
    }
    ptrdiff_t word = INT8_HEADER_WORDS;
    do {
        UNROLLED for (int q = 0; q < n_queries; q++) {
            i32v query = splat_word(queries + q * query_stride + word);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                dots[q][v] = accumulate_dot4(dots[q][v], (i32v)panel[word * PANEL_VECTORS + v], query);
        }
    } while (++word < row_words);
}

/* Call an inline `function` with `n_queries` as a compile-time constant, so that a partial tile costs proportionally
 * less than a full one. */
#define DISPATCH_N_QUERIES(n_queries, function, ...)                             \
    ((n_queries) >= INT8_TILE_QUERIES ? function(INT8_TILE_QUERIES, __VA_ARGS__) \
     : (n_queries) == 1               ? function(1, __VA_ARGS__)                 \
     : (n_queries) == 2               ? function(2, __VA_ARGS__)                 \
     : (n_queries) == 3               ? function(3, __VA_ARGS__)                 \
     : (n_queries) == 4               ? function(4, __VA_ARGS__)                 \
                                      : function(INT8_TILE_QUERIES < 5 ? 1 : 5, __VA_ARGS__))
_Static_assert(INT8_TILE_QUERIES >= 4 && INT8_TILE_QUERIES <= 6, "DISPATCH_N_QUERIES requires 4 to 6 queries per tile");

INLINE ptrdiff_t filter_int8_impl(int n_queries, TileContext *context, ptrdiff_t panel_index) {
    const ptrdiff_t row_words = context->row_words;
    const ptrdiff_t query_stride = context->query_stride;
    const ptrdiff_t n_panels = context->n_panels;
    const float *queries = context->queries;
    float thresholds[INT8_TILE_QUERIES];
    UNROLLED for (int q = 0; q < n_queries; q++)
        thresholds[q] = context->thresholds[q];
    for (; panel_index < n_panels; panel_index++) {
        const f32v *panel = (const f32v *)context->panels + panel_index * row_words * PANEL_VECTORS;
        i32v dots[INT8_TILE_QUERIES][PANEL_VECTORS];
        compute_int8_dots(n_queries, queries, query_stride, panel, row_words, dots);
        uint64_t query_mask = 0;
        UNROLLED for (int q = 0; q < n_queries; q++)
            query_mask |= test_int8_threshold(context, q, panel, queries + q * query_stride, dots[q], thresholds[q]);
        context->query_mask = query_mask;
        if (query_mask)
            break;
    }
    return panel_index;
}

/* Return the index of the first panel, from `panel_index` on, in which a pair passes its threshold, or n_panels. */
static ptrdiff_t filter_int8(TileContext *context, ptrdiff_t panel_index) {
    return DISPATCH_N_QUERIES(context->n_queries, filter_int8_impl, context, panel_index);
}

INLINE void compute_distances_int8_impl(int n_queries, const TileContext *context, int first_query,
                                        ptrdiff_t panel_index, const TileOutput *output) {
    const ptrdiff_t row_words = context->row_words;
    const ptrdiff_t query_stride = context->query_stride;
    const ptrdiff_t output_stride = output->stride;
    const float *queries = (const float *)context->queries + first_query * query_stride;
    for (; panel_index < context->n_panels; panel_index++) {
        const f32v *panel = (const f32v *)context->panels + panel_index * row_words * PANEL_VECTORS;
        float *out = (float *)output->values + first_query * output_stride + panel_index * PANEL_VECTORS * LANES32;
        i32v dots[INT8_TILE_QUERIES][PANEL_VECTORS];
        compute_int8_dots(n_queries, queries, query_stride, panel, row_words, dots);
        UNROLLED for (int q = 0; q < n_queries; q++) {
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                ((f32v *)(out + q * output_stride))[v] =
                    dequantize_distance(panel, v, queries + q * query_stride, dots[q][v]);
        }
    }
}

/* Store the approximate squared distances from all queries to the panels from `panel_index` on. Returns n_panels. */
static ptrdiff_t compute_distances_int8(TileContext *context, ptrdiff_t panel_index, const TileOutput *output) {
    for (int start = 0; start < context->n_queries; start += INT8_TILE_QUERIES) {
        DISPATCH_N_QUERIES(context->n_queries - start, compute_distances_int8_impl, context, start, panel_index,
                           output);
    }
    return context->n_panels;
}
