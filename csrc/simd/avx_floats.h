/* Float operations shared by the 256-bit x86 instruction sets, which have 16 registers. */
#include <immintrin.h>

#define VECTOR_BYTES 32
#include "vectors.h"

#define PANEL_VECTORS 2
#define FLOAT_TILE_QUERIES 5

#define fma32 _mm256_fmadd_ps
#define fma64 _mm256_fmadd_pd
#define max32 _mm256_max_ps
#define max64 _mm256_max_pd
#define sqrt32 _mm256_sqrt_ps
#define sqrt64 _mm256_sqrt_pd
#define cmp_le_mask32(a, b) _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LE_OQ))
#define cmp_le_mask64(a, b) _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_LE_OQ))
