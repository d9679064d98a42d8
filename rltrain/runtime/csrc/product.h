// What the ways to multiply matrices have in common.
#pragma once

#include "map.h"
#include "transpose.h"

#define DEPTH 256     // the terms that are summed, in order, before the sum joins the result
#define MOST_SUMS 24  // vectors that are kept in registers

// out = function(a b + addend, other). The data of the last two may be NULL.
typedef struct {
    Matrix out, a, b, addend, other;
    int64_t rows, columns, depth;
    int function;
} Product;

// The product that gives a block of the result.
INLINE Product block_of(Product p, Range rows, Range columns) {
    int64_t i = rows.start, j = columns.start;
    p.out = corner(p.out, i, j), p.addend = corner(p.addend, i, j), p.other = corner(p.other, i, j);
    p.a = corner(p.a, i, 0), p.b = corner(p.b, 0, j);
    p.rows = smaller(rows.stop, p.rows) - i, p.columns = smaller(columns.stop, p.columns) - j;
    return p;
}

// The product that adds some of the terms to the result of those before them.
INLINE Product terms_of(Product p, int64_t first, int64_t most) {
    if (first > 0) p.addend = p.out;
    if (first + most < p.depth) p.function = MAP_copy;
    p.a = corner(p.a, 0, first), p.b = corner(p.b, first, 0), p.depth = smaller(most, p.depth - first);
    return p;
}

// Copies a matrix into rows of `width` floats, a whole number of vectors, padded with zeros.
INLINE void pack(int width, Matrix m, int64_t rows, int64_t columns, float *to) {
    if (columns < width) memset(to, 0, rows * width * sizeof(float));
    const int64_t whole = m.across == 1 ? columns - columns % LANES : 0;
    for (int64_t i = 0; whole && i < rows; i++)
        for (int j = 0; j < width && j < whole; j += LANES) store(to + i * width + j, load(m.data + i * m.down + j));
    if (whole < columns) copy_matrix(corner(m, 0, whole), rows, columns - whole, to + whole, width);
}

OUTLINE void apply_to_rows(int function, Matrix out, Matrix other, int64_t rows, int64_t columns) {
    if (columns == out.down) columns *= rows, rows = 1;
    for (int64_t i = 0; i < rows; i++) {
        Stream first = {element(out, i, 0), LANES}, second = {element(other.data ? other : out, i, 0), LANES};
        apply(function, element(out, i, 0), columns, first, second, second);
    }
}

INLINE void activate(const Product *p, int64_t top, int64_t bottom) {
    apply_to_rows(p->function, corner(p->out, top, 0), corner(p->other, top, 0), bottom - top, p->columns);
}

// These cost less than storing the sums, so `finish` applies them. Any other function is left to `activate`.
INLINE bool is_immediate(int function) {
    return function == MAP_copy || function == MAP_relu || function == MAP_relu_backward;
}

// As `finish`, for sums that overhang the result, or a result or an addend whose rows are not contiguous.
OUTLINE void finish_ragged(int rows, int64_t width, const float *sums, const Product *p, int64_t top, int64_t left) {
    const Matrix out = corner(p->out, top, left), addend = corner(p->addend, top, left);
    const int64_t columns = smaller(width, p->columns - left);
    const bool contiguous = out.across == 1 && (!addend.data || addend.across == 1);
    for (int i = 0; i < rows; i++, sums += width) {
        for (int64_t j = 0; contiguous && j < columns; j += LANES) {
            const int64_t count = smaller(LANES, columns - j);
            const vec sum = load(sums + j) + (addend.data ? load_first(element(addend, i, j), count) : splat(0));
            store_first(element(out, i, j), sum, count);
        }
        for (int64_t j = 0; !contiguous && j < columns; j++)
            *element(out, i, j) = sums[j] + (addend.data ? *element(addend, i, j) : 0);
    }
    if (p->function != MAP_copy && is_immediate(p->function))
        apply_to_rows(p->function, out, corner(p->other, top, left), rows, columns);
}

// Makes a part of the result from sums in registers. `rows` and `vectors` are constants wherever this is inlined.
INLINE void finish(int rows, int vectors, vec *sum, int step, const Product *p, int64_t top, int64_t left) {
#define EACH_SUM(statement)                                          \
    _Pragma("GCC unroll 6") for (int i = 0; i < rows; i++)           \
        _Pragma("GCC unroll 12") for (int j = 0; j < vectors; j++) { \
        vec *x = sum + i * step + j;                                 \
        statement;                                                   \
    }
#define PLACE(m) (m.data + (top + i) * m.down + left + j * LANES)
    const Matrix out = p->out, addend = p->addend, other = p->other;
    if (left + vectors * LANES > p->columns || out.across != 1 || (addend.data && addend.across != 1)) {
        float spilled[MOST_SUMS * LANES];
        EACH_SUM(store(spilled + (i * vectors + j) * LANES, *x));
        finish_ragged(rows, vectors * LANES, spilled, p, top, left);
        return;
    }
    if (addend.data) EACH_SUM(*x += load(PLACE(addend)));
    if (p->function == MAP_relu) {
        EACH_SUM(store(PLACE(out), choose(*x < 0, splat(0), *x)));
    } else if (p->function == MAP_relu_backward) {
        EACH_SUM(store(PLACE(out), choose(load(PLACE(other)) <= 0, splat(0), *x)));
    } else {
        EACH_SUM(store(PLACE(out), *x));
    }
}
