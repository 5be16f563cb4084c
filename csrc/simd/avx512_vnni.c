/* The kernel table for AVX-512 with VNNI. */
#if defined(__x86_64__)
#include "avx512.h"

#define TABLE_SYMBOL fastml_avx512_vnni
#define INSTRUCTION_SET_NAME "avx512_vnni"

#include "bodies/kernel_table.h"
END_TARGET
#endif
