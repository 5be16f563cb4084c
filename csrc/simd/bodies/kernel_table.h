/* Compiles every primitive for the instruction set whose file includes this one. That file defines:
 *
 *   TABLE_SYMBOL                       the symbol of the KernelTable
 *   INSTRUCTION_SET_NAME               its name in FASTML_SIMD
 *   PANEL_VECTORS, FLOAT_TILE_QUERIES  the shape of a tile, chosen to fit the registers
 *   fma, max, sqrt, cmp_le_mask        float operations, with suffixes 32 and 64; cmp_le_mask returns one bit per lane
 *
 * and, if it has int8 arithmetic:
 *
 *   accumulate_dot4                    adds to each 32-bit lane the dot product of its 4 row bytes and 4 query bytes
 *   INT8_TILE_QUERIES                  queries per int8 tile
 *   QUERY_QUANT_MAX                    the largest query byte that accumulate_dot4 accepts
 *   ROW_ZERO_POINT                     128 if accumulate_dot4 reads row bytes as unsigned, otherwise 0
 *
 * and, if it has AMX:
 *
 *   AMX_TILE_QUERIES                   queries per AMX tile
 *
 * A function named *_impl is inlined with its leading arguments as constants, which gives each case its own loop.
 */

#define CEIL_DIV(dividend, divisor) (((dividend) + (divisor) - 1) / (divisor))

/* Call an inline `function` with `norm` as a compile-time constant. */
#define DISPATCH_NORM(norm, function, ...)                  \
    ((norm) == NORM_L2    ? function(NORM_L2, __VA_ARGS__)  \
     : (norm) == NORM_L1  ? function(NORM_L1, __VA_ARGS__)  \
     : (norm) == NORM_MAX ? function(NORM_MAX, __VA_ARGS__) \
                          : function(NORM_L0, __VA_ARGS__))

#define LANES TYPED(LANES)
#define PANEL_ROWS (PANEL_VECTORS * LANES)

enum {
    MASK_BITS = 64,  /* Bits in a uint64_t mask. */
    /* Words per partial sum in distance_tile.h, for dot products and for differences. */
    DOT_BLOCK_WORDS = 128,
    DIFFERENCE_BLOCK_WORDS = 1024,
};

/* Store the mask of the rows that passed for query `q`, and return that query's bit of `query_mask`. */
INLINE uint64_t store_row_mask(TileContext *context, int q, uint64_t row_mask) {
    context->row_masks[q] = row_mask;
    return (uint64_t)(row_mask != 0) << q;
}

#include "encode.h"

/* These bodies are templates. TYPED(name) appends the precision, and `bits_t` is the integer as wide as `real`. */
#define real float
#define realv f32v
#define bits_t int32_t
#define bitsv i32v
#define REAL_MAX FLT_MAX
#define SUMS_FIELD f32
#define TYPED(name) name##32
#include "float_tile.h"
#include "select.h"
#include "assign_unpacked.h"
#include "distance_tile.h"

#define real double
#define realv f64v
#define bits_t int64_t
#define bitsv i64v
#define REAL_MAX DBL_MAX
#define SUMS_FIELD f64
#define TYPED(name) name##64
#include "float_tile.h"
#include "select.h"
#include "assign_unpacked.h"
#include "distance_tile.h"

#include "cholesky.h"
#include "argmin.h"
#include "exact.h"
#include "float_filter.h"
#include "boruvka.h"
#include "sparse_dense.h"
#include "tree.h"
#ifdef INT8_TILE_QUERIES
#include "int8_tile.h"
#endif
#ifdef AMX_TILE_QUERIES
#include "amx_tile.h"
#endif

enum { PANEL_ROWS32 = PANEL_VECTORS * LANES32, PANEL_ROWS64 = PANEL_VECTORS * LANES64 };

/* Each TileKernel lists its block sizes, then its functions, in the order of its fields. */
const KernelTable TABLE_SYMBOL = {
    .name = INSTRUCTION_SET_NAME,
    .lanes64 = LANES64,
#if defined(AMX_TILE_QUERIES)
    .int8 = {AMX_TILE_QUERIES, PANEL_ROWS32, INT8_HEADER_WORDS, CODES_PER_WORD, 1, AMX_TILE_ROWS,
             encode_int8, filter_int8_amx, compute_distances_int8},
    .dots32 = {AMX_TILE_QUERIES, PANEL_ROWS32, DOT_HEADER_WORDS, 1, BF16_BLOCK_DIMS, BF16_BLOCK_DIMS,
               encode_split_bf16, NULL, compute_distances_bf16},
#else
#if defined(INT8_TILE_QUERIES)
    .int8 = {INT8_TILE_QUERIES, PANEL_ROWS32, INT8_HEADER_WORDS, CODES_PER_WORD, 1, 1,
             encode_int8, filter_int8, compute_distances_int8},
#endif
    .dots32 = {FLOAT_TILE_QUERIES, PANEL_ROWS32, DOT_HEADER_WORDS, 1, 1, 1,
               encode_dot32, NULL, compute_distances_dot32},
#endif
    .dots64 = {FLOAT_TILE_QUERIES, PANEL_ROWS64, DOT_HEADER_WORDS, 1, 1, 1,
               encode_dot64, NULL, compute_distances_dot64},
    .float32 = {FLOAT_TILE_QUERIES, PANEL_ROWS32, FLOAT_HEADER_WORDS, 1, 1, 1,
                encode_float32, filter_float32, compute_distances_float32},
    .float64 = {FLOAT_TILE_QUERIES, PANEL_ROWS64, FLOAT_HEADER_WORDS, 1, 1, 1,
                encode_float64, NULL, compute_distances_float64},
    .convert_to_float64 = convert_to_float64,
    .divide_values = divide_values,
    .compute_exact_sum = compute_exact_sum,
    .compute_exact_sums = compute_exact_sums,
    .compute_squared_l2_float32 = compute_squared_l2_float32,
    .compute_squared_l2_uint8 = compute_squared_l2_uint8,
    .accumulate_weighted_row = accumulate_weighted_row,
    .bound_kth_smallest32 = bound_kth_smallest32,
    .bound_kth_smallest64 = bound_kth_smallest64,
    .select_indices_le32 = select_indices_le32,
    .select_indices_le64 = select_indices_le64,
    .sparse_gemv = sparse_gemv,
    .sparse_ger = sparse_ger,
    .solve_cholesky_batch = solve_cholesky_batch,
    .find_nearest_candidates = find_nearest_candidates,
    .mask_within_radius = mask_within_radius,
    .find_nearest_centers32 = find_nearest_centers32,
    .find_nearest_centers64 = find_nearest_centers64,
    .compute_leaf_norms = compute_leaf_norms,
    .compute_node_bounds = compute_node_bounds,
    .test_box_bounds = test_box_bounds,
    .update_nearest_external = update_nearest_external,
};
