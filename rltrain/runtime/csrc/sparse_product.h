// A product that skips the zeros of a. After a ReLU, and in its gradient, half of the elements or more are zero.
//
// Each row of a picks the rows that it needs from a piece of b in the L1 cache. The terms that are left are summed as a
// tile sums them, so the choice between the two changes the speed and never the result.
#pragma once

#include "product.h"

#define UNIT (LANES < 8 ? 8 : 16)  // a strip is 4, 5 or 6 of these wide, and its sums stay in registers
#define WIDEST (6 * UNIT)
#define TERMS 64  // the rows of a piece of b, one for each bit of a word
#define BAND 256  // the rows of a that are worked on together

typedef struct {
    float piece[TERMS * WIDEST];
    float sums[BAND * WIDEST];
    float a[DEPTH / TERMS][BAND][TERMS];  // where it needs to be transposed
    uint64_t nonzero[DEPTH / TERMS][BAND];
} __attribute__((may_alias)) Sparse;

_Static_assert(sizeof(Sparse) <= sizeof(float[WORKSPACE_FLOATS]), "it lies in the workspace");

// Whether the product is large, and less than SPARSE_SHARE of a sample scattered over `a` is not zero.
INLINE bool is_sparse(Product p) {
    if (p.rows < 32 || p.columns < 2 * 64 || p.depth < 2 * TERMS || p.out.across != 1) return false;
    const int samples = 128;
    int found = 0;
    for (int n = 0; n < samples; n++)
        found += *element(p.a, p.rows * (n * 37 % samples) / samples, p.depth * n / samples) != 0;
    return found < SPARSE_SHARE * samples;
}

INLINE uint64_t nonzero_bits(const float *x) {
    uint64_t found = 0;
    for (int k = 0; k < TERMS; k += LANES) found |= nonzero_lanes(load(x + k)) << k;
    return found;
}

// Notes which elements are not zero in some columns of a, and returns those columns as contiguous rows.
OUTLINE Matrix scan(Matrix a, int64_t rows, int64_t terms, float *copy, uint64_t *nonzero) {
    if (a.across != 1 || terms < TERMS) {
        for (int64_t i = 0; i < rows; i += LINE)
            pack(TERMS, corner(a, i, 0), smaller(LINE, rows - i), terms, copy + i * TERMS);
        a = (Matrix){copy, TERMS, 1};
    }
    for (int64_t i = 0; i < rows; i++) nonzero[i] = nonzero_bits(element(a, i, 0));
    return a;
}

// For whole vectors.
INLINE bool all_finite(const float *x, int64_t count) {
    mask odd = {0};
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; i += LANES) odd |= (mask)(load(x + i) * 0);  // a zero or a NaN
    return !nonzero_lanes((vec)odd);
}

// Returns the terms that may not be skipped: all, if the piece holds an infinity or a NaN, since 0 times that is NaN.
INLINE uint64_t pack_piece(int width, Matrix b, int64_t terms, int64_t columns, float *piece) {
    pack(width, b, terms, columns, piece);
    return all_finite(piece, terms * width) ? 0 : UINT64_MAX >> (TERMS - terms);
}

// Adds the chosen rows of a piece, each times its element of `row`, to sums in registers.
INLINE void add_row(int width, vec *sum, const float *row, uint64_t chosen, const float *piece) {
    chosen += !chosen;  // with a way around the loop, GCC would keep two copies of the sums
    do {
        const int64_t k = __builtin_ctzll(chosen);
        for (int j = 0; j < width / LANES; j++) sum[j] += row[k] * load(piece + k * width + j * LANES);
    } while (chosen &= chosen - 1);
}

// Adds the terms of one piece to the sums.
INLINE void add_terms(int width, Sparse *s, bool first, Matrix a, int64_t rows, const uint64_t *nonzero,
                      uint64_t needed) {
    for (int64_t i = 0; i < rows; i++) {
        const float *row = element(a, i, 0);
        float *sums = s->sums + i * width;
        for (int k = 0; k < TERMS; k += LINE) __builtin_prefetch(row + 2 * a.down + k);
        for (int j = 0; j < width; j += LINE) __builtin_prefetch(sums + 2 * width + j);
        vec sum[WIDEST / LANES];
        for (int j = 0; j < width / LANES; j++) sum[j] = first ? splat(0) : load(sums + j * LANES);
        add_row(width, sum, row, nonzero[i] | needed, s->piece);
        for (int j = 0; j < width / LANES; j++) store(sums + j * LANES, sum[j]);
    }
}

INLINE void store_strip(int width, Product p, const Sparse *s) {
    const int64_t whole = !p.addend.data || p.addend.across == 1 ? p.columns - p.columns % LANES : 0;
    for (int64_t i = 0; i < p.rows; i++) {
        float *out = element(p.out, i, 0);
        const float *sums = s->sums + i * width;
        for (int64_t j = 0; j < whole; j += LANES)
            store(out + j, load(sums + j) + (p.addend.data ? load(element(p.addend, i, j)) : splat(0)));
        for (int64_t j = whole; j < p.columns; j++) out[j] = sums[j] + (p.addend.data ? *element(p.addend, i, j) : 0);
    }
}

// The width is a constant wherever this is inlined.
INLINE void multiply_strip(int width, Product p, const Matrix *a, Sparse *s) {
    for (int64_t n = 0, k = 0; k < p.depth; n++, k += TERMS) {
        uint64_t needed = pack_piece(width, corner(p.b, k, 0), smaller(TERMS, p.depth - k), p.columns, s->piece);
        add_terms(width, s, n == 0, a[n], p.rows, s->nonzero[n], needed);
    }
    store_strip(width, p, s);
}

// For at most BAND rows and DEPTH terms. Strips are few and even, since more sums keep the multipliers busier.
INLINE void multiply_band(Product p, Sparse *s) {
    Matrix a[DEPTH / TERMS];
    for (int64_t n = 0, k = 0; k < p.depth; n++, k += TERMS)
        a[n] = scan(corner(p.a, 0, k), p.rows, smaller(TERMS, p.depth - k), s->a[n][0], s->nonzero[n]);
    const int strips = (p.columns + WIDEST - 1) / WIDEST;
    for (int n = 0; n < strips; n++) {
        Product strip = block_of(p, (Range){0, p.rows}, share((Part){n, strips}, p.columns, UNIT));
        if (strip.columns > 5 * UNIT) {
            multiply_strip(6 * UNIT, strip, a, s);
        } else if (strip.columns > 4 * UNIT) {
            multiply_strip(5 * UNIT, strip, a, s);
        } else {
            multiply_strip(4 * UNIT, strip, a, s);
        }
    }
}

OUTLINE void multiply_sparse(Product p, float *workspace) {
    for (int64_t i = 0; i < p.rows; i += BAND) {
        Product band = block_of(p, (Range){i, i + BAND}, (Range){0, p.columns});
        for (int64_t k = 0; k < p.depth; k += DEPTH, band.addend = band.out) {
            band.a = corner(p.a, i, k), band.b = corner(p.b, k, 0), band.depth = smaller(DEPTH, p.depth - k);
            multiply_band(band, (Sparse *)workspace);
        }
        if (p.function != MAP_copy) activate(p.function, band.out, band.other, band.rows, band.columns);
    }
}
