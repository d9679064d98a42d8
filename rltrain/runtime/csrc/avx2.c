// The kernels for x86 processors with AVX2: 16 registers of 8 floats.
#ifdef __x86_64__
#include <immintrin.h>  // before the target changes, which is meant for the kernels alone
#include <math.h>
#include <string.h>

#include "instruction.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,bmi"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,bmi")
#endif

#define RUN run_avx2
#define LANES 8
#define TILE_VECTORS 2
#define SPARSE_SHARE 0.65
#include "interpreter.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
