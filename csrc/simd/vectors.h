/* Vector types of VECTOR_BYTES, and the macros that compile one file for one instruction set. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "simd.h"

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif

#define INLINE static inline __attribute__((always_inline))
/* A tile's accumulators stay in registers only if its loops are unrolled. */
#define UNROLLED PRAGMA(GCC unroll 8)

/* These types may be loaded from unaligned memory of any type: the build disables strict aliasing. */
typedef float f32v __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef double f64v __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef int32_t i32v __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
typedef int64_t i64v __attribute__((vector_size(VECTOR_BYTES), aligned(1)));

enum { LANES32 = VECTOR_BYTES / 4, LANES64 = VECTOR_BYTES / 8 };
