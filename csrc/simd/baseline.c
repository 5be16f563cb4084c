/* The portable kernel table. It has no int8 kernels, which would be no faster than float32 without a dot product
 * instruction. */
#define TABLE_SYMBOL fastml_baseline
#define INSTRUCTION_SET_NAME "baseline"

#if defined(__aarch64__)
#include "neon_floats.h"
#else
#define VECTOR_BYTES 16
#include "vectors.h"

#define PANEL_VECTORS 2
#define FLOAT_TILE_QUERIES 4

#define fma32(a, b, c) ((a) * (b) + (c))
#define fma64 fma32

INLINE f32v max32(f32v a, f32v b) {
    return (f32v)(((a > b) & (i32v)a) | (~(a > b) & (i32v)b));
}

INLINE f64v max64(f64v a, f64v b) {
    return (f64v)(((a > b) & (i64v)a) | (~(a > b) & (i64v)b));
}

INLINE f32v sqrt32(f32v a) {
    return (f32v){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])};
}

INLINE f64v sqrt64(f64v a) {
    return (f64v){sqrt(a[0]), sqrt(a[1])};
}

INLINE int cmp_le_mask64(f64v a, f64v b) {
    return (a[0] <= b[0]) | (a[1] <= b[1]) << 1;
}

INLINE int cmp_le_mask32(f32v a, f32v b) {
    i32v bits = (a <= b) & (i32v){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}
#endif

#include "bodies/kernel_table.h"
