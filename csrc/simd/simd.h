/* The table of vector primitives. Each instruction set compiles its own table from the sources in bodies/,
 * where every entry is documented. */
#ifndef FASTML_SIMD_H
#define FASTML_SIMD_H

#include <stddef.h>
#include <stdint.h>

/* The norm of the difference of two rows. NORM_L0 counts the dimensions that differ.
 * The "sum" of a pair of rows is that norm, squared for NORM_L2. */
typedef enum { NORM_L2, NORM_L1, NORM_MAX, NORM_L0 } Norm;

typedef enum {
    DTYPE_U8, DTYPE_U16, DTYPE_U32, DTYPE_U64, DTYPE_I8, DTYPE_I16, DTYPE_I32, DTYPE_I64, DTYPE_F32, DTYPE_F64
} Dtype;

enum {
    EXACT_LANES = 8,        /* Partial sums in an exact distance. Part of its definition. */
    EXACT_PANEL_ROWS = 8,   /* An exact panel holds dimension 0 of this many points, then dimension 1, and so on. */
    MAX_TILE_QUERIES = 32,
    MAX_PANEL_ROWS = 64,    /* A row mask has one bit per row. */
    OVERREAD_BYTES = 4096,  /* A tile kernel may read this far past its last panel. */
    MAX_GROUP_QUERIES = 32,
    INTERLEAVED_ROWS = 8,   /* Rows that share each load from a PackedCenters. */
    SOLVE_BLOCK = 3,        /* 3 x 3 accumulators and their 6 operands fit in 16 registers. */
    TREE_FANOUT = 8,        /* Children per tree node. */
};

/* An encoded row is a sequence of 4-byte words (8-byte for float64): a header with these fields, then the values.
 * A panel holds word 0 of all its rows, then word 1, and so on. */
enum { HEADER_ERROR, HEADER_SQUARED_NORM, HEADER_SCALE, HEADER_ZERO_POINT_OFFSET };

/* The number of leading header fields that each encoding stores. */
enum { FLOAT_HEADER_WORDS = 1, DOT_HEADER_WORDS = 2, INT8_HEADER_WORDS = 4 };

/* Rows are encoded as (row - center) * scale, which keeps them in the range of float32. */
typedef struct {
    const double *center;
    double scale;         /* A power of two, so that scaling is exact. */
    double error_factor;  /* Multiplies every HEADER_ERROR. */
    ptrdiff_t n_dims;      /* Dimensions per row. */
    Norm norm;
} AffineTransform;

typedef union {
    float f32[MAX_TILE_QUERIES][MAX_PANEL_ROWS];
    double f64[MAX_TILE_QUERIES][MAX_PANEL_ROWS];
} __attribute__((aligned(64))) TileAccumulators;

/* The inputs of a tile kernel (a few encoded queries and consecutive panels), and the results for its last panel. */
typedef struct {
    const void *queries;
    const void *panels;
    ptrdiff_t row_words;        /* Words per encoded row. */
    ptrdiff_t query_stride;  /* The stride between queries, in words. */
    ptrdiff_t n_panels;
    int n_queries;          /* If above 1, a whole tile of queries is read. */
    Norm norm;
    /* A pair passes if its norm <= the query's threshold + the row's error. No pair passes a NaN threshold. */
    double thresholds[MAX_TILE_QUERIES];
    /* One bit per query that passed with some row. `row_masks` and `sums` are valid only for these queries. */
    uint64_t query_mask;
    uint64_t row_masks[MAX_TILE_QUERIES];
    TileAccumulators sums;
} TileContext;

/* The matrix in which `compute_distances` stores (take_root ? sqrt(sum) : sum) / divisor for each pair. */
typedef struct {
    void *values;
    ptrdiff_t stride;  /* Between queries, in values. */
    ptrdiff_t n_rows;  /* Rows in the panels, excluding padding. */
    double divisor;
    int take_root;
} TileOutput;

/* The block sizes and functions of one encoding.
 *
 * `filter_candidates` and `compute_distances` start at `panel_index` and return the index of the first panel in which
 * a pair passed, or n_panels. The int8 `compute_distances` accepts any number of queries, stores the unscaled sums of
 * whole panels, and passes no pair. The `scratch` of `encode` has capacity for n_dims + MAX_PANEL_ROWS floats. */
typedef struct {
    int tile_queries;         /* Queries per tile. */
    int panel_rows;
    int header_words;
    int dims_per_word;    /* Dimensions per word. */
    int row_multiple;    /* The values of a row are zero-padded to a multiple of this many words. */
    int query_multiple;  /* The same, for a query. */
    void (*encode)(const AffineTransform *transform, const double *row, int is_query, float *scratch, void *encoded);
    ptrdiff_t (*filter_candidates)(TileContext *context, ptrdiff_t panel_index);
    ptrdiff_t (*compute_distances)(TileContext *context, ptrdiff_t panel_index, const TileOutput *output);
} TileKernel;

/* A center that may be the nearest to some rows of a panel. `find_nearest_candidates` updates the last two fields. */
typedef struct {
    int32_t id;
    float error;
    float margin;    /* Reduced to a lower bound, over all rows, on (norm to this center - norm to the nearest). */
    uint64_t row_mask;  /* Set to the mask of the rows whose nearest center this may be. */
} CenterCandidate;

/* Centers in blocks, each of which holds one vector of centers per dimension.
 * A center is a candidate for a row if its sum <= the row's minimum sum * factor + addend. */
typedef struct {
    const void *values;
    ptrdiff_t n_blocks;  /* The number of blocks. */
    ptrdiff_t n_dims;   /* Dimensions per center. */
    double factor, addend;
} PackedCenters;

typedef uint64_t (*NearestCenterKernel)(const PackedCenters *centers, const char *const *rows, ptrdiff_t column_stride,
                                        void *sums, uint32_t *candidate_masks, int32_t *labels);

/* Queries of up to EXACT_LANES dimensions, one per lane, with the minimum (sum, key) found so far for each. */
typedef struct {
    double columns[EXACT_LANES][MAX_GROUP_QUERIES];
    double sums[MAX_GROUP_QUERIES];  /* -1 in unused lanes. */
    int64_t components[MAX_GROUP_QUERIES];
    int64_t keys[MAX_GROUP_QUERIES];
    int n_queries;  /* The number of queries. */
    int n_dims;  /* Dimensions per query. */
} __attribute__((aligned(64))) QueryGroup;

typedef struct {
    const char *name;
    int lanes64;                /* Doubles per vector: at most 8. */
    TileKernel int8;            /* Its functions are NULL without int8 arithmetic. */
    TileKernel float32;
    TileKernel float64;         /* Has no `filter_candidates`. */
    TileKernel dots32, dots64;  /* Have no `filter_candidates`, and support only NORM_L2. */

    /* bodies/exact.h */
    void (*convert_to_float64)(const char *values, ptrdiff_t stride, Dtype dtype, ptrdiff_t n_values, double *out);
    void (*divide_values)(const double *values, double divisor, ptrdiff_t n_values, double *out);
    double (*compute_exact_sum)(Norm norm, const double *a, const double *b, ptrdiff_t n_dims);
    double (*compute_exact_sums)(Norm norm, const double *query, const double *panels, ptrdiff_t n_dims, ptrdiff_t n_points,
                         double *sums);
    double (*compute_squared_l2_float32)(const float *a, const double *b, ptrdiff_t n_dims);
    double (*compute_squared_l2_uint8)(const uint8_t *a, const uint8_t *b, ptrdiff_t n_dims);
    void (*accumulate_weighted_row)(const double *row, double weight, double last_term, ptrdiff_t n_dims, double *sums,
                       double *compensations);

    /* bodies/select.h */
    float (*bound_kth_smallest32)(float *scores, ptrdiff_t n_scores, ptrdiff_t k);
    double (*bound_kth_smallest64)(double *scores, ptrdiff_t n_scores, ptrdiff_t k);
    ptrdiff_t (*select_indices_le32)(float *scores, ptrdiff_t n_scores, float threshold, int32_t *indices);
    ptrdiff_t (*select_indices_le64)(double *scores, ptrdiff_t n_scores, double threshold, int32_t *indices);

    /* bodies/sparse_dense.h */
    void (*sparse_gemv)(const double *matrix, ptrdiff_t stride, const int32_t *row_indices, const double *weights,
                        ptrdiff_t n_nonzeros, ptrdiff_t n_columns, double *out);
    void (*sparse_ger)(double *matrix, ptrdiff_t stride, const int32_t *row_indices, const double *weights,
                       ptrdiff_t n_nonzeros, ptrdiff_t n_columns, const double *update);

    /* bodies/cholesky.h */
    void (*solve_cholesky_batch)(double *matrix, double *vector, ptrdiff_t n_rows, double min_pivot);

    /* bodies/argmin.h */
    uint64_t (*find_nearest_candidates)(float *sums, CenterCandidate *candidates, ptrdiff_t n_candidates,
                                        const float *row_errors, float relative_error, int32_t *labels);
    uint64_t (*mask_within_radius)(const float *sums, const float *row_errors, float radius);

    /* bodies/assign_unpacked.h */
    NearestCenterKernel find_nearest_centers32, find_nearest_centers64;

    /* bodies/tree.h */
    uint64_t (*compute_leaf_norms)(Norm norm, const double *query, const double *points, ptrdiff_t stride, ptrdiff_t n_dims,
                           int n_points, double threshold, double *norms);
    void (*compute_node_bounds)(Norm norm, const double *query, const double *block, ptrdiff_t n_dims, double shrink_factor,
                        double *bounds);

    /* bodies/boruvka.h */
    uint32_t (*test_box_bounds)(Norm norm, const QueryGroup *group, const double *box, int64_t box_component,
                                uint32_t vector_mask);
    void (*update_nearest_external)(Norm norm, QueryGroup *group, uint32_t vector_mask, const double *points,
                                    ptrdiff_t stride, const int32_t *components, const int64_t *keys,
                                    ptrdiff_t n_points);
} KernelTable;

/* Return the table at `index` among those that this processor supports, fastest first, or NULL past the last. */
const KernelTable *fastml_simd_table(int index);

#endif
