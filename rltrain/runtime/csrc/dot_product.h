// A product in which each element is the dot product of a contiguous row of a and a contiguous column of b, as in a
// linear layer. Nothing is packed and no lane is idle, so it suits a result with few rows or few columns.
#pragma once

#include "product.h"

#define DOT_ROWS (TILE_VECTORS == 4 ? 4 : 3)  // by four columns
#define DOT_DEPTH 1024                        // so that those columns stay in the L1 cache

// Adding up the lanes of a sum costs about as much as 64 terms, and packing b as much as three rows of a.
INLINE bool suits_dots(Product p) {
    const int64_t side = smaller(p.rows, p.columns);
    return p.a.across == 1 && p.b.down == 1 && (side <= 2 || (side <= 16 && side * 16 <= p.depth));
}

// The sum of the lanes of each of four vectors.
INLINE quad sum_lanes_of_four(const vec *v) {
    typedef int32_t four __attribute__((vector_size(16), unused));
    quad q[4];
    for (int j = 0; j < 4; j++) q[j] = sum_quads(v[j]);
    const quad first = PICK(four, q[0], q[1], 0, 1, 4, 5) + PICK(four, q[0], q[1], 2, 3, 6, 7);
    const quad second = PICK(four, q[2], q[3], 0, 1, 4, 5) + PICK(four, q[2], q[3], 2, 3, 6, 7);
    return PICK(four, first, second, 0, 2, 4, 6) + PICK(four, first, second, 1, 3, 5, 7);
}

// `rows` is a constant wherever this is inlined.
INLINE int dot_products(int rows, Product p, int64_t top, int64_t left) {
    const int64_t columns = smaller(4, p.columns - left), rest = p.depth % LANES, whole = p.depth - rest;
    const float *a = element(p.a, top, 0), *b[4];
    for (int j = 0; j < 4; j++) b[j] = element(p.b, 0, left + smaller(j, columns - 1));
    vec sum[DOT_ROWS][4];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < 4; j++)
            sum[i][j] = rest ? load_first(a + i * p.a.down + whole, rest) * load_first(b[j] + whole, rest) : splat(0);
    for (int64_t k = 0; k < whole; k += LANES) {
        vec column[4];
        for (int j = 0; j < 4; j++) column[j] = load(b[j] + k);
        for (int i = 0; i < rows; i++) {
            const vec row = in_register(load(a + i * p.a.down + k));
            for (int j = 0; j < 4; j++) sum[i][j] += row * column[j];
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++) {
        const quad total = sum_lanes_of_four(sum[i]);
        for (int j = 0; j < 4 && j < columns; j++)
            *element(p.out, top + i, left + j) = total[j] + (p.addend.data ? *element(p.addend, top + i, left + j) : 0);
    }
    return rows;
}

// The longer side is read once, and the shorter one stays in cache.
OUTLINE void multiply_by_dots(const Product *given) {
    Product p = *given;
    if (p.columns < p.rows)
        p = (Product){transposed(p.out), transposed(p.b), transposed(p.a), transposed(p.addend), {0},
                      p.columns,         p.rows,          p.depth};
    for (int64_t k = 0; k < p.depth; k += DOT_DEPTH) {
        const Product some = terms_of(p, k, DOT_DEPTH);
        for (int64_t j = 0; j < p.columns; j += 4)
            for (int64_t i = 0; i < p.rows;)
                i += p.rows - i >= DOT_ROWS ? dot_products(DOT_ROWS, some, i, j)
                     : p.rows - i >= 2      ? dot_products(2, some, i, j)
                                            : dot_products(1, some, i, j);
    }
    if (given->function != MAP_copy) activate(given, 0, given->rows);
}
