/* Float operations shared by the Arm instruction sets, which have 32 registers. */
#include <arm_neon.h>

#define VECTOR_BYTES 16
#include "vectors.h"

#define PANEL_VECTORS 4
#define FLOAT_TILE_QUERIES 5

INLINE f32v fma32(f32v a, f32v b, f32v c) {
    return vfmaq_f32(c, a, b);
}

INLINE f64v fma64(f64v a, f64v b, f64v c) {
    return vfmaq_f64(c, a, b);
}

INLINE f32v max32(f32v a, f32v b) {
    return vmaxq_f32(a, b);
}

INLINE f64v max64(f64v a, f64v b) {
    return vmaxq_f64(a, b);
}

INLINE f32v sqrt32(f32v a) {
    return vsqrtq_f32(a);
}

INLINE f64v sqrt64(f64v a) {
    return vsqrtq_f64(a);
}

INLINE int cmp_le_mask32(f32v a, f32v b) {
    return vaddvq_u32(vcleq_f32(a, b) & (uint32x4_t){1, 2, 4, 8});
}

INLINE int cmp_le_mask64(f64v a, f64v b) {
    return vaddvq_u64(vcleq_f64(a, b) & (uint64x2_t){1, 2});
}
