/* The kernel table for AVX2 with FMA. */
#if defined(__x86_64__)
#include "avx_floats.h"
BEGIN_TARGET("avx2,fma")

#define TABLE_SYMBOL fastml_avx2
#define INSTRUCTION_SET_NAME "avx2"
#define INT8_TILE_QUERIES 5
/* maddubs saturates at 32767, and 2 * 255 * 64 = 32640. */
#define QUERY_QUANT_MAX 64
#define ROW_ZERO_POINT 128

INLINE i32v accumulate_dot4(i32v sum, i32v rows, i32v query) {
    __m256i pair_sums = _mm256_maddubs_epi16((__m256i)rows, (__m256i)query);
    /* Inline assembly, because GCC copies the accumulator of a C addition in every iteration. */
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pair_sums, _mm256_set1_epi16(1))));
    return sum;
}

#include "bodies/kernel_table.h"
END_TARGET
#endif
