/* The kernel table for NEON with the int8 dot product extension. */
#if defined(__aarch64__)
#include "neon_floats.h"
#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define TABLE_SYMBOL fastml_arm_dotprod
#define INSTRUCTION_SET_NAME "arm_dotprod"
#define INT8_TILE_QUERIES 5
#define QUERY_QUANT_MAX 127
#define ROW_ZERO_POINT 0

/* Inline assembly, because older Clang declares the intrinsic only if the whole build targets it. */
INLINE i32v accumulate_dot4(i32v sum, i32v rows, i32v query) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(query));
    return sum;
}

#include "bodies/kernel_table.h"
END_TARGET
#endif
