/* The kernel table for AVX2 with FMA and AVX-VNNI. */
#if defined(__x86_64__)
#include "avx_floats.h"
BEGIN_TARGET("avx2,fma,avxvnni")

#define TABLE_SYMBOL fastml_avx_vnni
#define INSTRUCTION_SET_NAME "avx_vnni"
#define INT8_TILE_QUERIES 6
#define QUERY_QUANT_MAX 127
#define ROW_ZERO_POINT 128

/* Inline assembly, because GCC copies the intrinsic's accumulator in every iteration. */
INLINE i32v accumulate_dot4(i32v sum, i32v rows, i32v query) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(rows), "x"(query));
    return sum;
}

#include "bodies/kernel_table.h"
END_TARGET
#endif
