/* The kernel table for AVX-512, with AMX for the tile kernels that compute dot products. */
#if defined(__x86_64__) && defined(__linux__)
#include "avx512.h"

#define TABLE_SYMBOL fastml_amx
#define INSTRUCTION_SET_NAME "amx"
#define AMX_TILE_QUERIES 32

#include "bodies/kernel_table.h"
END_TARGET
#endif
