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
    vec v = {0};
    for (int i = 0; i < count; i++) v[i] = from[i];
    return v;
}

INLINE void store_first(float *to, vec v, int64_t count) {
    for (int i = 0; i < count; i++) to[i] = v[i];
}
#endif

INLINE vec splat(float x) { return x - (vec){0}; }  // subtracting keeps the sign of a zero, so it compiles to nothing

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

INLINE float sum_lanes(vec v) {
    quad parts[LANES / 4];
    memcpy(parts, &v, sizeof v);
    for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

INLINE bool any(mask where) { return sum_lanes(truth(where)) != 0; }
