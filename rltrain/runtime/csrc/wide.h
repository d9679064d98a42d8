// The kernels for what a float32 cannot hold. They compute in int64 ("integers") or in float64 ("doubles").
#pragma once

#include "map.h"

typedef union {
    int64_t integers[CHUNK];
    double doubles[CHUNK];
} Wide;

// Integers wrap around, as in torch. Writing a result to a narrower type wraps it again.
INLINE int64_t plus(int64_t a, int64_t b) { return (uint64_t)a + (uint64_t)b; }
INLINE int64_t minus(int64_t a, int64_t b) { return (uint64_t)a - (uint64_t)b; }
INLINE int64_t times(int64_t a, int64_t b) { return (uint64_t)a * (uint64_t)b; }

// C's own division would trap on the lowest number over -1.
INLINE int64_t quotient(int64_t a, int64_t b) { return b == -1 ? minus(0, a) : a / b; }
INLINE int64_t rest(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }
INLINE bool rounds_up(int64_t a, int64_t b) { return rest(a, b) && (a < 0) != (b < 0); }

INLINE double lesser(double a, double b) { return a <= b || a != a ? a : b; }
INLINE double greater(double a, double b) { return a >= b || a != a ? a : b; }

INLINE double floored_rest(double a, double b) {
    double left = fmod(a, b);
    return left != 0 && (left < 0) != (b < 0) ? left + b : left;
}

#define REFUSE(value)                     \
    ({                                    \
        return *bad_index = value, false; \
        0;                                \
    })

INLINE bool apply_to_integers(int function, Wide *x, int64_t count, int64_t *bad_index) {
#define AS_INTEGER_LOOP(name, formula)                                                                        \
    case INTEGER_##name:                                                                                      \
        for (int64_t i = 0; i < count; i++) {                                                                 \
            __attribute__((unused)) int64_t a = x[1].integers[i], b = x[2].integers[i], c = x[3].integers[i]; \
            x[0].integers[i] = formula;                                                                       \
        }                                                                                                     \
        break;
    switch (function) { INTEGER_FUNCTIONS(AS_INTEGER_LOOP) }
    return true;
}

INLINE void apply_to_doubles(int function, Wide *x, int64_t count) {
#define AS_DOUBLE_LOOP(name, formula)                                                                     \
    case DOUBLE_##name:                                                                                   \
        for (int64_t i = 0; i < count; i++) {                                                             \
            __attribute__((unused)) double a = x[1].doubles[i], b = x[2].doubles[i], c = x[3].doubles[i]; \
            x[0].doubles[i] = formula;                                                                    \
        }                                                                                                 \
        break;
    switch (function) { DOUBLE_FUNCTIONS(AS_DOUBLE_LOOP) }
}

// As `map`, with every operand passing through a buffer of `type`.
INLINE bool map_wide(int type, const Instruction *in, Part part, int64_t *bad_index) {
    const int64_t *shape = in->shape;
    const Range mine = share(part, shape[0] * shape[1] * shape[2] * shape[3], CHUNK);
    _Alignas(64) Wide buffer[4];
    for (int64_t start = mine.start; start < mine.stop; start += CHUNK) {
        const int64_t count = smaller(CHUNK, mine.stop - start);
        for (int n = 1; n < 4 && in->operand[n].data; n++)
            transfer(in->operand + n, shape, start, count, buffer + n, type, false);
        if (type == TYPE_float64) {
            apply_to_doubles(in->function, buffer, count);
        } else if (!apply_to_integers(in->function, buffer, count, bad_index)) {
            return false;
        }
        transfer(in->operand, shape, start, count, buffer, type, true);
    }
    return true;
}

OUTLINE bool map_integers(const Instruction *in, Part part, int64_t *bad_index) {
    return map_wide(TYPE_int64, in, part, bad_index);
}

OUTLINE void map_doubles(const Instruction *in, Part part) { map_wide(TYPE_float64, in, part, NULL); }

// As `reduce`, for an x of int64 or float64. A cumulative sum has the shape of x.
#define REDUCE_LINE(name, type, add, multiply)                                                                    \
    INLINE void name(int reduction, type *out, int64_t out_step, const type *x, int64_t step, int64_t length) {   \
        if (reduction == REDUCE_sum || reduction == REDUCE_cumsum || reduction == REDUCE_prod) {                  \
            type total = reduction == REDUCE_prod;                                                                \
            for (int64_t i = 0; i < length; i++) {                                                                \
                total = reduction == REDUCE_prod ? multiply : add;                                                \
                if (reduction == REDUCE_cumsum) out[i * out_step] = total;                                        \
            }                                                                                                     \
            if (reduction != REDUCE_cumsum) *out = total;                                                         \
            return;                                                                                               \
        }                                                                                                         \
        const bool highest = reduction == REDUCE_amax || reduction == REDUCE_argmax;                              \
        int64_t best = 0;                                                                                         \
        for (int64_t i = 1; i < length && x[best * step] == x[best * step]; i++)                                  \
            if (!(highest ? x[i * step] <= x[best * step] : x[i * step] >= x[best * step])) best = i;             \
        memcpy(out, reduction == REDUCE_amax || reduction == REDUCE_amin ? (void *)(x + best * step) : &best, 8); \
    }
REDUCE_LINE(reduce_integers, int64_t, plus(total, x[i * step]), times(total, x[i * step]))
REDUCE_LINE(reduce_doubles, double, total + x[i * step], total *x[i * step])

OUTLINE void reduce_wide(const Instruction *in) {
    const int64_t *to = in->operand[0].stride, *by = in->operand[1].stride;
    for (int64_t outer = 0; outer < in->shape[0]; outer++)
        for (int64_t inner = 0; inner < in->shape[2]; inner++) {
            void *out = (int64_t *)in->operand[0].data + outer * to[0] + inner * to[2];
            const void *x = (const int64_t *)in->operand[1].data + outer * by[0] + inner * by[2];
            if (in->operand[1].type == TYPE_int64) {
                reduce_integers(in->function, out, to[1], x, by[1], in->shape[1]);
            } else {
                reduce_doubles(in->function, out, to[1], x, by[1], in->shape[1]);
            }
        }
}
