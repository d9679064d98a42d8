// The kernels for x86 processors with AVX-512: 32 registers of 16 floats.
#ifdef __x86_64__
#include <immintrin.h>  // before the target changes, which is meant for the kernels alone
#include <math.h>
#include <string.h>

#include "instruction.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,bmi"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,bmi,prefer-vector-width=512")
#endif

#define RUN run_avx512
#define LANES 16
#define TILE_VECTORS 4
#define SPARSE_SHARE 0.6  // on a Zen 4, skipping zeros pays up to 0.7
#include "interpreter.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
