# Declarations of csrc/simd/simd.h, which documents the types and the entries of the kernel table.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t


cdef extern from "simd/simd.h" nogil:
    ctypedef enum Norm:
        NORM_L2, NORM_L1, NORM_MAX, NORM_L0

    ctypedef enum Dtype:
        DTYPE_U8, DTYPE_F32, DTYPE_F64

    enum:
        MAX_TILE_QUERIES, MAX_PANEL_ROWS, OVERREAD_BYTES, TREE_FANOUT, SOLVE_BLOCK
        EXACT_LANES, EXACT_PANEL_ROWS, MAX_GROUP_QUERIES, INTERLEAVED_ROWS
        HEADER_ERROR, HEADER_SQUARED_NORM

    ctypedef struct AffineTransform:
        const double* center
        double scale, error_factor
        Py_ssize_t n_dims
        Norm norm

    ctypedef struct TileAccumulators:
        float f32[MAX_TILE_QUERIES][MAX_PANEL_ROWS]
        double f64[MAX_TILE_QUERIES][MAX_PANEL_ROWS]

    ctypedef struct TileContext:
        const void* queries
        const void* panels
        Py_ssize_t row_words, query_stride, n_panels
        int n_queries
        Norm norm
        double thresholds[MAX_TILE_QUERIES]
        uint64_t query_mask
        uint64_t row_masks[MAX_TILE_QUERIES]
        TileAccumulators sums

    ctypedef struct TileOutput:
        void* values
        Py_ssize_t stride, n_rows
        double divisor
        bint take_root

    ctypedef struct TileKernel:
        int tile_queries, panel_rows, header_words, dims_per_word, row_multiple, query_multiple
        void (*encode)(const AffineTransform*, const double*, bint, float*, void*) noexcept nogil
        Py_ssize_t (*filter_candidates)(TileContext*, Py_ssize_t) noexcept nogil
        Py_ssize_t (*compute_distances)(TileContext*, Py_ssize_t, const TileOutput*) noexcept nogil

    ctypedef struct CenterCandidate:
        int32_t id
        float error, margin
        uint64_t row_mask

    ctypedef struct PackedCenters:
        const void* values
        Py_ssize_t n_blocks, n_dims
        double factor, addend

    ctypedef uint64_t (*NearestCenterKernel)(
        const PackedCenters*, const char**, Py_ssize_t, void*, uint32_t*, int32_t*
    ) noexcept

    ctypedef struct QueryGroup:
        double columns[EXACT_LANES][MAX_GROUP_QUERIES]
        double sums[MAX_GROUP_QUERIES]
        int64_t components[MAX_GROUP_QUERIES]
        int64_t keys[MAX_GROUP_QUERIES]
        int n_queries, n_dims

    ctypedef struct KernelTable:
        const char* name
        int lanes64
        TileKernel int8, float32, float64, dots32, dots64
        void (*convert_to_float64)(const char*, Py_ssize_t, Dtype, Py_ssize_t, double*) noexcept nogil
        void (*divide_values)(const double*, double, Py_ssize_t, double*) noexcept nogil
        double (*compute_exact_sum)(Norm, const double*, const double*, Py_ssize_t) noexcept nogil
        double (*compute_exact_sums)(Norm, const double*, const double*, Py_ssize_t, Py_ssize_t, double*) noexcept nogil
        double (*compute_squared_l2_float32)(const float*, const double*, Py_ssize_t) noexcept nogil
        double (*compute_squared_l2_uint8)(const uint8_t*, const uint8_t*, Py_ssize_t) noexcept nogil
        float (*bound_kth_smallest32)(float*, Py_ssize_t, Py_ssize_t) noexcept nogil
        double (*bound_kth_smallest64)(double*, Py_ssize_t, Py_ssize_t) noexcept nogil
        Py_ssize_t (*select_indices_le32)(float*, Py_ssize_t, float, int32_t*) noexcept nogil
        Py_ssize_t (*select_indices_le64)(double*, Py_ssize_t, double, int32_t*) noexcept nogil
        void (*sparse_gemv)(
            const double*, Py_ssize_t, const int32_t*, const double*, Py_ssize_t, Py_ssize_t, double*
        ) noexcept nogil
        void (*sparse_ger)(
            double*, Py_ssize_t, const int32_t*, const double*, Py_ssize_t, Py_ssize_t, const double*
        ) noexcept nogil
        void (*solve_cholesky_batch)(double*, double*, Py_ssize_t, double) noexcept nogil
        void (*accumulate_weighted_row)(const double*, double, double, Py_ssize_t, double*, double*) noexcept nogil
        uint64_t (*find_nearest_candidates)(
            float*, CenterCandidate*, Py_ssize_t, const float*, float, int32_t*
        ) noexcept nogil
        NearestCenterKernel find_nearest_centers32, find_nearest_centers64
        uint64_t (*mask_within_radius)(const float*, const float*, float) noexcept nogil
        uint64_t (*compute_leaf_norms)(
            Norm, const double*, const double*, Py_ssize_t, Py_ssize_t, int, double, double*
        ) noexcept nogil
        void (*compute_node_bounds)(Norm, const double*, const double*, Py_ssize_t, double, double*) noexcept nogil
        uint32_t (*test_box_bounds)(Norm, const QueryGroup*, const double*, int64_t, uint32_t) noexcept nogil
        void (*update_nearest_external)(
            Norm, QueryGroup*, uint32_t, const double*, Py_ssize_t, const int32_t*, const int64_t*, Py_ssize_t
        ) noexcept nogil

    const KernelTable* fastml_simd_table(int index)


cdef extern from * nogil:
    int find_lowest_bit "__builtin_ctzll"(uint64_t mask)
    int count_bits "__builtin_popcountll"(uint64_t mask)
    void prefetch "__builtin_prefetch"(const void* address)


# The table of the active instruction set.
cdef const KernelTable* simd


cdef inline int pop_lowest_bit(uint64_t* mask) noexcept nogil:
    """Clear the lowest set bit of the nonzero `mask`, and return its index."""
    cdef int bit = find_lowest_bit(mask[0])
    mask[0] &= mask[0] - 1
    return bit


cdef inline Py_ssize_t select_smallest(float* scores, Py_ssize_t n_scores, Py_ssize_t k,
                                       int32_t* indices) noexcept nogil:
    """Write the indices of a superset of the `k` smallest `scores` to `indices`, and return their number."""
    cdef float threshold = simd.bound_kth_smallest32(scores, n_scores, k)
    return simd.select_indices_le32(scores, n_scores, threshold, indices)
