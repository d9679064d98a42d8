// Random draws, made as torch's CPU generator makes them. Operands: out (contiguous, of shape[0] elements), and the
// generator's state. The numbers are the bounds, the mean and standard deviation, or the range and the lowest integer.
#pragma once

#include "maths.h"

INLINE uint64_t twisted(uint64_t word, uint64_t following, uint64_t far) {
    return far ^ ((word & 0x80000000) | (following & 0x7fffffff)) >> 1 ^ (-(following & 1) & 0x9908b0df);
}

// The Mersenne Twister renews all of its words at once.
OUTLINE void twist(Generator *g) {
    const int far = 397, near = WORDS - far;
    uint64_t *w = g->word;
    for (int i = 0; i < near; i++) w[i] = twisted(w[i], w[i + 1], w[i + far]);
    for (int i = near; i < WORDS - 1; i++) w[i] = twisted(w[i], w[i + 1], w[i - near]);
    w[WORDS - 1] = twisted(w[WORDS - 1], w[0], w[far - 1]);
    g->left = WORDS, g->next = 0;
}

INLINE uint32_t tempered(uint32_t y) {
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680;
    y ^= y << 15 & 0xefc60000;
    return y ^ y >> 18;
}

// Takes as many of the `count` words as the generator has ready, which is at least one, and updates the count.
INLINE const uint64_t *take_words(Generator *g, int64_t *count) {
    if (--g->left <= 0 || g->next >= WORDS) twist(g);
    *count = smaller(*count, smaller(g->left, WORDS - g->next));
    g->left -= *count - 1, g->next += *count;
    return g->word + g->next - *count;
}

INLINE uint32_t draw_32(Generator *g) { return tempered(*take_words(g, &(int64_t){1})); }

INLINE uint64_t draw_64(Generator *g) {
    uint64_t high = draw_32(g);
    return high << 32 | draw_32(g);
}

OUTLINE void draw_floats(Generator *g, float *out, int64_t count) {
    for (int64_t taken; (taken = count); out += taken, count -= taken) {
        const uint64_t *words = take_words(g, &taken);
        for (int64_t i = 0; i < taken; i++) out[i] = (int32_t)(tempered(words[i]) & 0xffffff) * 0x1p-24f;
    }
}

INLINE double draw_double(Generator *g) { return (int64_t)(draw_64(g) & 0x1fffffffffffff) * 0x1p-53; }

// Box and Muller's method gives two at a time, and the generator keeps the second.
INLINE double draw_normal(Generator *g) {
    if (g->has_spare_normal) return g->has_spare_normal = false, g->spare_normal;
    double angle = 2 * M_PI * draw_double(g), radius = sqrt(-2 * log1p(-draw_double(g)));
    g->has_spare_normal = true, g->spare_normal = radius * sin(angle);
    return radius * cos(angle);
}

// Torch's way for 16 or more contiguous floats: each 16 uniform numbers become normal ones, and the last 16 are drawn
// again if some are left over.
INLINE void draw_normal_blocks(Generator *g, float *out, int64_t count, float mean, float deviation) {
    draw_floats(g, out, count);
    for (int64_t start = 0; start < count; start += 16) {
        float first[LINE] = {0}, second[LINE] = {0}, *block = out + smaller(start, count - 16);
        if (start + 16 > count) draw_floats(g, block, 16);
        memcpy(first, block, sizeof(float[8]));
        memcpy(second, block + 8, sizeof(float[8]));
        for (int i = 0; i < 8; i += LANES) {
            vec radius = square_root(-2 * logarithm(1 - load(first + i))), angle = (float)(2 * M_PI) * load(second + i);
            store(first + i, radius * cosine(angle) * deviation + mean);
            store(second + i, radius * sine(angle) * deviation + mean);
        }
        memcpy(block, first, sizeof(float[8]));
        memcpy(block + 8, second, sizeof(float[8]));
    }
}

OUTLINE void draw(const Instruction *in) {
    Generator *restrict g = in->operand[1].data;
    float *floats = in->operand[0].data;
    double *doubles = in->operand[0].data;
    int64_t *integers = in->operand[0].data;
    const int64_t count = in->shape[0];
    const double a = in->number[0], b = in->number[1];
    switch (in->function) {
        case DRAW_uniform_floats:
            draw_floats(g, floats, count);
            for (int64_t i = 0; i < count; i++) {
                float value = fmaf(floats[i], (float)b - (float)a, a);
                floats[i] = value == (float)b ? (float)a : value;
            }
            break;
        case DRAW_uniform_doubles:
            for (int64_t i = 0; i < count; i++) {
                double value = fma(draw_double(g), b - a, a);
                doubles[i] = value == b ? a : value;
            }
            break;
        case DRAW_normal_blocks: draw_normal_blocks(g, floats, count, a, b); break;
        case DRAW_normal_doubles:
            for (int64_t i = 0; i < count; i++) doubles[i] = draw_normal(g) * b + a;
            break;
        case DRAW_integers:
            for (int64_t i = 0; i < count; i++)
                integers[i] = (int64_t)b + (int64_t)(a < 0x1p28 ? draw_32(g) % (uint32_t)a : draw_64(g) % (uint64_t)a);
            break;
        case DRAW_permutation:
            for (int64_t i = 0; i < count; i++) integers[i] = i;
            for (int64_t i = 0; i < count - 1; i++) {
                int64_t other = i + draw_32(g) % (count - i), moved = integers[i];
                integers[i] = integers[other], integers[other] = moved;
            }
    }
}
