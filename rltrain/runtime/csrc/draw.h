// Random draws, made as torch's CPU generator makes them. Operands: out (contiguous, of shape[0] elements), and the
// generator itself. The numbers are the bounds, the mean and standard deviation, or the range and the lowest integer.
#pragma once

#include "maths.h"

INLINE uint32_t twisted(uint32_t word, uint32_t following, uint32_t far) {
    return far ^ ((word & 0x80000000) | (following & 0x7fffffff)) >> 1 ^ (-(following & 1) & 0x9908b0df);
}

// The Mersenne Twister renews all of its words at once.
OUTLINE void twist(Generator *g) {
    const int far = 397, near = WORDS - far;
    uint32_t *w = g->word;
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
INLINE const uint32_t *take_words(Generator *g, int64_t *count) {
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
        const uint32_t *words = take_words(g, &taken);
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

// Turns blocks of 16 uniform numbers into normal ones. The first 8 give the radii, and the others the angles.
OUTLINE void make_normal(float *blocks, int64_t count, float mean, float deviation) {
    for (int64_t start = 0; start < count; start += 2 * LINE) {
        const int64_t size = smaller(2 * LINE, count - start);
        float halves[2][LINE] = {0};  // of two blocks, which fill the widest vector
        for (int i = 0; i < size; i += 8) memcpy(halves[i / 8 % 2] + i / 16 * 8, blocks + start + i, sizeof(float[8]));
        for (int i = 0; i < size / 2; i += LANES) {
            vec radius = square_root(-2 * logarithm(1 - load(halves[0] + i)));
            vec angle = (float)(2 * M_PI) * load(halves[1] + i);
            store(halves[0] + i, radius * cosine(angle) * deviation + mean);
            store(halves[1] + i, radius * sine(angle) * deviation + mean);
        }
        for (int i = 0; i < size; i += 8) memcpy(blocks + start + i, halves[i / 8 % 2] + i / 16 * 8, sizeof(float[8]));
    }
}

// Torch's way for 16 or more contiguous floats. If some are left over after whole blocks, the last 16 are drawn again.
INLINE void draw_normal_blocks(Generator *g, float *out, int64_t count, float mean, float deviation) {
    draw_floats(g, out, count);
    make_normal(out, count - count % 16, mean, deviation);
    if (count % 16 == 0) return;
    draw_floats(g, out + count - 16, 16);
    make_normal(out + count - 16, 16, mean, deviation);
}

OUTLINE void draw(const Instruction *in) {
    Generator *g = in->operand[1].data;
    float *floats = in->operand[0].data;
    double *doubles = in->operand[0].data;
    int64_t *integers = in->operand[0].data;
    const int64_t count = in->shape[0];
    const double a = in->number[0], b = in->number[1];
    pthread_mutex_lock(&g->lock);  // as torch does, since other threads may draw too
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
    pthread_mutex_unlock(&g->lock);
}
