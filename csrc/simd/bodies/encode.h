/* The encodings that the float tile kernels read. HEADER_ERROR bounds the norm of (encoded row - transformed row). */

/* Squares of values up to this magnitude cannot overflow float32 in 2^20 dimensions. A row that exceeds it is encoded
 * as zeros with an infinite error, so it passes every filter. */
#define MAX_ENCODABLE_MAGNITUDE 0x1p50f
/* Added to every error, to cover underflow. */
#define MIN_ERROR32 0x1p-50
#define MIN_ERROR64 0x1p-500

/* Return the maximum of `max_bits` and the bit pattern of |value|. Non-negative floats have the same order as their
 * bit patterns, and compilers vectorize an integer maximum. */
INLINE int32_t max_abs_bits(int32_t max_bits, float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= INT32_MAX;
    return bits > max_bits ? bits : max_bits;
}

INLINE float bits_to_float(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Write the error bound and the transformed values of `row` to `encoded`, as float32. */
static void encode_float32(const AffineTransform *transform, const double *row, int is_query, float *scratch,
                           void *encoded) {
    float *restrict words = encoded;
    const ptrdiff_t n_dims = transform->n_dims;
    const double *center = transform->center;
    const double scale = transform->scale;
    int32_t max_value_bits = 0;
    int32_t max_error_bits = 0;
    for (ptrdiff_t j = 0; j < n_dims; j++) {
        double value = (row[j] - center[j]) * scale;
        words[FLOAT_HEADER_WORDS + j] = value;
        float rounded = words[FLOAT_HEADER_WORDS + j];
        max_value_bits = max_abs_bits(max_value_bits, rounded);
        max_error_bits = max_abs_bits(max_error_bits, value - rounded);
    }
    /* The second term is the rounding error of the float64 subtraction. */
    double error = bits_to_float(max_error_bits) + DBL_EPSILON * bits_to_float(max_value_bits);
    if (transform->norm == NORM_L2)
        error *= sqrt(n_dims);
    if (transform->norm == NORM_L1)
        error *= n_dims;
    if (transform->norm == NORM_L0) {  /* Its transform is the identity. */
        int32_t n_inexact = 0;
        for (ptrdiff_t j = 0; j < n_dims; j++)
            n_inexact += row[j] != words[FLOAT_HEADER_WORDS + j];
        error = n_inexact;
    }
    words[HEADER_ERROR] = (error + MIN_ERROR32) * transform->error_factor;
    if (bits_to_float(max_value_bits) > MAX_ENCODABLE_MAGNITUDE) {
        memset(words + FLOAT_HEADER_WORDS, 0, n_dims * sizeof *words);
        words[HEADER_ERROR] = INFINITY;
    }
}

/* Write the minimum error and the values of `row` to `encoded`, without centering or scaling. */
static void encode_float64(const AffineTransform *transform, const double *row, int is_query, float *scratch,
                           void *encoded) {
    double *words = encoded;
    words[HEADER_ERROR] = MIN_ERROR64 * transform->error_factor;
    memcpy(words + FLOAT_HEADER_WORDS, row, transform->n_dims * sizeof *row);
}
