/* Operations shared by the 512-bit x86 instruction sets, which have 32 registers. */
#include <immintrin.h>

#define VECTOR_BYTES 64
#include "vectors.h"

#define PANEL_VECTORS 4
#define FLOAT_TILE_QUERIES 6
#define INT8_TILE_QUERIES 6
#define QUERY_QUANT_MAX 127
#define ROW_ZERO_POINT 128

#define fma32 _mm512_fmadd_ps
#define fma64 _mm512_fmadd_pd
#define max32 _mm512_max_ps
#define max64 _mm512_max_pd
#define sqrt32 _mm512_sqrt_ps
#define sqrt64 _mm512_sqrt_pd
#define cmp_le_mask32(a, b) _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ)
#define cmp_le_mask64(a, b) _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ)

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")

/* Inline assembly, because GCC copies the intrinsic's accumulator in every iteration. */
INLINE i32v accumulate_dot4(i32v sum, i32v rows, i32v query) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(rows), "v"(query));
    return sum;
}
