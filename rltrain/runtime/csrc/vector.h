// Vectors of LANES floats, in the notation that GCC and Clang share.
#pragma once

#include <math.h>
#include <string.h>

#include "instruction.h"

#define LINE 16  // the floats in a cache line, and in the widest vector
#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));  // what comparing gives: all ones where true
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef double doubles __attribute__((vector_size(8 * LANES)));
typedef float quad __attribute__((vector_size(16)));

#define WIDENED(x) __builtin_convertvector(x, doubles)

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

typedef struct {
    int64_t start, stop;
} Range;

// A part's share of `total` items, cut only between groups of `group`.
INLINE Range share(Part part, int64_t total, int64_t group) {
    if (part.count == 1) return (Range){0, total};
    int64_t groups = (total + group - 1) / group;
    return (Range){groups * part.index / part.count * group,
                   smaller(groups * (part.index + 1) / part.count * group, total)};
}

// No kernel looks at an address, so no result depends on alignment.
INLINE vec load(const float *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

// At most LANES floats. The other lanes are 0.
#if LANES == 16
INLINE vec load_first(const float *from, int64_t count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
INLINE void store_first(float *to, vec v, int64_t count) { _mm512_mask_storeu_ps(to, (1 << count) - 1, v); }
#else
INLINE vec load_first(const float *from, int64_t count) {
#if LANES == 8
    return _mm256_maskload_ps(from, (__m256i)((mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count));
#else
    vec v = {0};
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
#endif
}

INLINE void store_first(float *to, vec v, int64_t count) {
#if LANES == 8  // a masked store is slow on AMD's processors
    if (count == LANES) return store(to, v);
    quad rest = _mm256_castps256_ps128(v);
    if (count & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1), to += 4;
    if (count & 2) memcpy(to, &rest, sizeof(float[2])), rest = _mm_movehl_ps(rest, rest), to += 2;
    if (count & 1) *to = rest[0];
#else
    for (int i = 0; i < count; i++) to[i] = v[i];
#endif
}
#endif

// `count` is a constant wherever this is inlined. GCC finds the instruction for eight bytes only if it is told.
INLINE void widen_bytes(int count, const uint8_t *restrict from, float *restrict to) {
    int done = 0;
#if LANES >= 8
    for (; done + 8 <= count; done += 8)
        _mm256_storeu_ps(to + done, _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)(from + done)))));
#endif
    for (; done < count; done++) to[done] = from[done];
}

// A bit for each lane that is not zero.
INLINE uint64_t nonzero_lanes(vec x) {
#if LANES == 16
    return _mm512_cmp_ps_mask(x, (vec){0}, _CMP_NEQ_UQ);
#elif LANES == 8
    return _mm256_movemask_ps((vec)(x != 0));
#else
    const mask found = (x != 0) & (mask){1, 2, 4, 8};
    return (found[0] | found[1]) | (found[2] | found[3]);
#endif
}

INLINE vec splat(float x) { return x - (vec){0}; }  // subtracting keeps the sign of a zero, so it compiles to nothing

// Runs the statements for each vector of a row: `count` floats from `j` on, fewer than LANES only at its end.
#define ALONG_ROW(width, ...)                    \
    {                                            \
        int64_t j = 0;                           \
        for (; j + LANES <= width; j += LANES) { \
            const int64_t count = LANES;         \
            __VA_ARGS__;                         \
        }                                        \
        if (j < width) {                         \
            const int64_t count = width - j;     \
            __VA_ARGS__;                         \
        }                                        \
    }

// The lanes past `count`, and all of an absent row, read as `otherwise`.
INLINE vec load_or(const float *row, int64_t j, int64_t count, float otherwise) {
    vec v = splat(otherwise);
    if (row) memcpy(&v, row + j, count * sizeof(float));
    return v;
}

INLINE void store_some(float *to, int64_t count, vec v) { memcpy(to, &v, count * sizeof(float)); }

INLINE vec choose(mask where, vec yes, vec no) { return (vec)((where & (mask)yes) | (~where & (mask)no)); }

INLINE vec truth(mask where) { return (vec)(where & (mask)splat(1)); }

INLINE vec absolute(vec x) { return (vec)((bits)x & 0x7fffffff); }

INLINE vec with_sign(vec size, vec sign) { return (vec)((bits)absolute(size) | ((bits)sign & 0x80000000)); }

// As in torch, a NaN on either side wins.
INLINE vec minimum(vec a, vec b) { return choose((a <= b) | (a != a), a, b); }
INLINE vec maximum(vec a, vec b) { return choose((a >= b) | (a != a), a, b); }

INLINE vec square_root(vec x) {
    for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
}

// Keeps GCC from loading a vector anew for each of its uses.
INLINE vec in_register(vec v) {
#if LANES >= 8
    __asm__("" : "+v"(v));
#endif
    return v;
}

// The sum of a vector's groups of four lanes.
INLINE quad sum_quads(vec v) {
#if LANES == 16
    const __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif LANES == 8
    return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
#else
    return v;
#endif
}

INLINE float sum_lanes(vec v) {
    const quad q = sum_quads(v);
    return (q[0] + q[2]) + (q[1] + q[3]);
}

INLINE bool any(mask where) { return sum_lanes(truth(where)) != 0; }
