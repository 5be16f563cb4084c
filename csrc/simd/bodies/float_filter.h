/* The float32 filter, for any norm. */

INLINE ptrdiff_t filter_float32_impl(Norm norm, int n_queries, TileContext *context, ptrdiff_t panel_index) {
    for (; panel_index < context->n_panels; panel_index++) {
        const f32v *panel = (const f32v *)context->panels + panel_index * context->row_words * PANEL_VECTORS;
        f32v sums[FLOAT_TILE_QUERIES][PANEL_VECTORS];
        compute_tile_sums32(norm, 0, n_queries, context, panel, FLOAT_HEADER_WORDS, context->row_words, sums);
        uint64_t query_mask = 0;
        UNROLLED for (int q = 0; q < n_queries; q++) {
            uint64_t row_mask = 0;
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                ((f32v *)context->sums.f32[q])[v] = sums[q][v];
                row_mask |= test_threshold32(norm, sums[q][v], context->thresholds[q], panel[v]) << v * LANES32;
            }
            query_mask |= store_row_mask(context, q, row_mask);
        }
        context->query_mask = query_mask;
        if (query_mask)
            break;
    }
    return panel_index;
}

/* Return the index of the first panel, from `panel_index` on, in which a pair passes its threshold, or n_panels. */
static ptrdiff_t filter_float32(TileContext *context, ptrdiff_t panel_index) {
    if (context->n_queries == 1)
        return DISPATCH_NORM(context->norm, filter_float32_impl, 1, context, panel_index);
    return DISPATCH_NORM(context->norm, filter_float32_impl, FLOAT_TILE_QUERIES, context, panel_index);
}
