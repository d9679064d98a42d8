// A product that skips the zeros of a. After a ReLU, and in its gradient, half of the elements or more are zero.
//
// Each row of a picks the rows that it needs from a piece of b in the L1 cache. The terms that are left are summed as a
// tile sums them, so the choice between the two changes the speed and never the result.
#pragma once

#include <unistd.h>

#include "product.h"

#define UNIT (LANES < 8 ? 8 : 16)  // a strip is a few of these wide, and its sums stay in registers
#define NARROWEST (4 * UNIT)
#define USUAL_UNITS 6
#define WIDEST ((LANES == 16 ? 8 : USUAL_UNITS) * UNIT)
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
    if (p.rows < 32 || p.columns < 64 || p.depth < TERMS || p.out.across != 1) return false;
    const bool by_rows = p.a.across == 1;
    if (!by_rows && p.a.down != 1) return false;
    const Matrix a = by_rows ? p.a : transposed(p.a);
    const int64_t rows = by_rows ? p.rows : p.depth, columns = by_rows ? p.depth : p.rows, runs = 16;
    int found = 0;
    for (int n = 0; n < runs; n++) {
        const float *run = element(a, rows * (n * 7 % runs) / runs, (columns - LINE) * n / (runs - 1));
        for (int j = 0; j < LINE; j += LANES) found += __builtin_popcountll(nonzero_lanes(load(run + j)));
    }
    return found < SPARSE_SHARE * runs * LINE;
}

INLINE uint64_t nonzero_bits(const float *x) {
    uint64_t found = 0;
    for (int k = 0; k < TERMS; k += LANES) found |= nonzero_lanes(load(x + k)) << k;
    return found;
}

// Notes which elements are not zero in some columns of a, and returns those columns as contiguous rows.
OUTLINE Matrix scan(Matrix a, int64_t rows, int64_t terms, float *copy, uint64_t *nonzero) {
    if (a.across != 1 || terms < TERMS) {
        pack(TERMS, a, rows, terms, copy);
        a = (Matrix){copy, TERMS, 1};
    }
    for (int64_t i = 0; i < rows; i++) nonzero[i] = nonzero_bits(element(a, i, 0));
    return a;
}

// For whole vectors. Times 0, a float gives a zero or a NaN.
INLINE bool all_finite(const float *x, int64_t count) {
    vec sum[8] = {0};  // so many that none waits for the last addition to it
    int64_t i = 0;
    for (; i + 8 * LANES <= count; i += 8 * LANES)
        for (int j = 0; j < 8; j++) sum[j] += load(x + i + j * LANES) * 0;
    for (; i < count; i += LANES) sum[0] += load(x + i) * 0;
    for (int j = 1; j < 8; j++) sum[0] += sum[j];
    return !nonzero_lanes(sum[0]);
}

// Where the next piece lies in b, as runs of neighbouring floats. They are too short for the processor to foresee.
typedef struct {
    const float *first;
    int64_t step, count, length;
} Runs;

INLINE Runs runs_of(Matrix b, int64_t terms, int64_t columns) {
    return b.across == 1 ? (Runs){b.data, b.down, terms, columns} : (Runs){b.data, b.across, columns, terms};
}

INLINE void prefetch_runs(Runs *runs, int64_t most) {
    for (; most > 0 && runs->count > 0; most--, runs->count--, runs->first += runs->step)
        for (int64_t k = 0; k < runs->length; k += LINE) __builtin_prefetch(runs->first + k, 0, 2);
}

// Adds one piece to the sums of each row, which it begins if the piece is the `first`, and finishes if it is the
// `last`. The width is a constant wherever this is inlined.
INLINE void add_piece(int width, const Product *p, const uint64_t *nonzero, float *sums, bool first, bool last,
                      Runs next) {
    const Matrix a = p->a;
    const float *piece = p->b.data;
    for (int64_t i = 0; i < p->rows; i++) {
        const float *row = element(a, i, 0);
        vec sum[WIDEST / LANES];
        for (int j = 0; j < width / LANES; j++) sum[j] = first ? splat(0) : load(sums + i * width + j * LANES);
        for (int k = 0; k < TERMS; k += LINE) __builtin_prefetch(row + 2 * a.down + k);
        for (int j = 0; j < width; j += LINE)
            __builtin_prefetch((last ? element(p->out, i, 0) : sums + (i + 2) * width) + j);
        prefetch_runs(&next, 3);
        uint64_t left = nonzero[i];
        left += !left;  // with a way around the loop, GCC would keep two copies of the sums
        do {
            const int64_t k = __builtin_ctzll(left);
            for (int j = 0; j < width / LANES; j++) sum[j] += row[k] * load(piece + k * width + j * LANES);
        } while (left &= left - 1);
        if (last) {
            finish(1, width / LANES, sum, 0, p, i, 0);
        } else {
            for (int j = 0; j < width / LANES; j++) store(sums + i * width + j * LANES, sum[j]);
        }
    }
}

// Here b is a piece whose rows are whole units long, and the rows of a are contiguous.
OUTLINE void multiply_nonzero(const Product *restrict p, const uint64_t *nonzero, float *sums, bool first, bool last,
                              Runs next) {
    switch (p->b.down / UNIT) {
        case 4: add_piece(4 * UNIT, p, nonzero, sums, first, last, next); break;
        case 5: add_piece(5 * UNIT, p, nonzero, sums, first, last, next); break;
#if WIDEST > 6 * UNIT
        case 7: add_piece(7 * UNIT, p, nonzero, sums, first, last, next); break;
        case 8: add_piece(8 * UNIT, p, nonzero, sums, first, last, next); break;
#endif
        default: add_piece(6 * UNIT, p, nonzero, sums, first, last, next);
    }
    if (last && !is_immediate(p->function)) activate(p, 0, p->rows);
}

// The next strip of columns. Strips are few and even, since more sums keep the multipliers busier.
INLINE Range strip_of(int most_units, int64_t start, int64_t stop) {
    const int64_t units = (stop - start + UNIT - 1) / UNIT, strips = (units + most_units - 1) / most_units;
    return (Range){start, smaller(start + (units + strips - 1) / strips * UNIT, stop)};
}

// The same on every processor, for a kernel whose order of terms depends on its strips.
INLINE Range strip_from(int64_t start, int64_t stop) { return strip_of(USUAL_UNITS, start, stop); }

// It takes eight sums to keep two multipliers busy, but so wide a piece needs a large L1 cache.
INLINE int most_units(void) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
    static _Atomic int units;  // asking may take microseconds
    if (!units) units = sysconf(_SC_LEVEL1_DCACHE_SIZE) >= 48 * 1024 ? WIDEST / UNIT : USUAL_UNITS;
    return units;
#else
    return USUAL_UNITS;
#endif
}

INLINE int64_t whole_units(int64_t columns) { return (columns + UNIT - 1) / UNIT * UNIT; }

OUTLINE Matrix pack_piece(Matrix b, int64_t terms, int64_t columns, int64_t width, float *piece) {
    if (b.across == 1 && b.down == width && columns == width) return b;
    pack(width, b, terms, columns, piece);
    return (Matrix){piece, width, 1};
}

// For at most BAND rows and DEPTH terms.
INLINE void multiply_band(Product p, Sparse *s) {
    Matrix a[DEPTH / TERMS];
    for (int64_t n = 0, k = 0; k < p.depth; n++, k += TERMS)
        a[n] = scan(corner(p.a, 0, k), p.rows, smaller(TERMS, p.depth - k), s->a[n][0], s->nonzero[n]);
    for (int64_t j = 0; j < p.columns;) {
        Product strip = block_of(p, (Range){0, p.rows}, strip_of(most_units(), j, p.columns));
        const int64_t width = strip.columns < NARROWEST ? NARROWEST : whole_units(strip.columns);
        for (int64_t n = 0, k = 0; k < p.depth; n++, k += TERMS) {
            const int64_t terms = smaller(TERMS, p.depth - k);
            strip.a = a[n], strip.b = pack_piece(corner(p.b, k, j), terms, strip.columns, width, s->piece);
            if (!all_finite(strip.b.data, terms * width))  // no term may be skipped, since 0 times that is NaN
                for (int64_t i = 0; i < p.rows; i++) s->nonzero[n][i] = UINT64_MAX >> (TERMS - terms);
            const bool last = k + terms == p.depth;
            const int64_t below = last ? 0 : k + terms, beside = last ? j + strip.columns : j;
            const Runs next = runs_of(corner(p.b, below, beside), smaller(TERMS, p.depth - below),
                                      smaller(width, p.columns - beside));
            multiply_nonzero(&strip, s->nonzero[n], s->sums, k == 0, last, next);
        }
        j += strip.columns;
    }
}

OUTLINE void multiply_sparse(Product p, float *workspace) {
    for (int64_t i = 0; i < p.rows; i += BAND)
        for (int64_t k = 0; k < p.depth; k += DEPTH)
            multiply_band(terms_of(block_of(p, (Range){i, i + BAND}, (Range){0, p.columns}), k, DEPTH),
                          (Sparse *)workspace);
}
