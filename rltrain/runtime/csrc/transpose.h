// Matrices in memory, and copies of them that turn contiguous columns into contiguous rows.
#pragma once

#include "vector.h"

typedef struct {
    float *data;
    int64_t down, across;  // strides
} Matrix;

INLINE Matrix matrix(const Operand *x, int64_t batch) {
    return (Matrix){x->data ? (float *)x->data + batch * x->stride[0] : NULL, x->stride[1], x->stride[2]};
}

INLINE float *element(Matrix m, int64_t row, int64_t column) { return m.data + row * m.down + column * m.across; }

INLINE Matrix corner(Matrix m, int64_t row, int64_t column) {
    return (Matrix){m.data ? element(m, row, column) : NULL, m.down, m.across};
}

INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.across, m.down}; }

// Chooses among the lanes of two vectors, where those of b follow those of a. `integers` is a type with as many lanes.
#ifdef __clang__
#define PICK(integers, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(integers, a, b, ...) __builtin_shuffle(a, b, (integers){__VA_ARGS__})
#endif

#define FOUR_LANES(f, size, n) f(size, n), f(size, (n + 1)), f(size, (n + 2)), f(size, (n + 3))
#if LANES == 4
#define EACH_LANE(f, size) FOUR_LANES(f, size, 0)
#elif LANES == 8
#define EACH_LANE(f, size) FOUR_LANES(f, size, 0), FOUR_LANES(f, size, 4)
#else
#define EACH_LANE(f, size) \
    FOUR_LANES(f, size, 0), FOUR_LANES(f, size, 4), FOUR_LANES(f, size, 8), FOUR_LANES(f, size, 12)
#endif

// In each 2 by 2 group of blocks of this size, the two blocks off the diagonal change places.
#define UPPER(size, lane) (lane & size ? LANES + lane - size : lane)
#define LOWER(size, lane) (lane & size ? LANES + lane : lane + size)
#define SWAP_BLOCKS(size)                                                 \
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) {            \
        if (i & size) continue;                                           \
        const vec upper = row[i], lower = row[i + size];                  \
        row[i] = PICK(mask, upper, lower, EACH_LANE(UPPER, size));        \
        row[i + size] = PICK(mask, upper, lower, EACH_LANE(LOWER, size)); \
    }

// For at most LANES rows and columns.
INLINE void transpose_square(Matrix m, int64_t rows, int64_t columns, float *to, int64_t step) {
    vec row[LANES];
#pragma GCC unroll 16
    for (int j = 0; j < LANES; j++) {
        const float *column = m.data + smaller(j, columns - 1) * m.across;
        row[j] = rows == LANES ? load(column) : load_first(column, rows);
    }
    SWAP_BLOCKS(1)
    SWAP_BLOCKS(2)
#if LANES > 4
    SWAP_BLOCKS(4)
#endif
#if LANES > 8
    SWAP_BLOCKS(8)
#endif
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        if (i < rows) columns == LANES ? store(to + i * step, row[i]) : store_first(to + i * step, row[i], columns);
}

// Copies a matrix into contiguous rows that are `step` floats apart.
OUTLINE void copy_matrix(Matrix m, int64_t rows, int64_t columns, float *to, int64_t step) {
    if (m.down != 1 || rows < 4 || columns < 4) {
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = 0; j < columns; j++) to[i * step + j] = *element(m, i, j);
        return;
    }
    for (int64_t j = 0; j < columns; j += LANES)
        for (int64_t i = 0; i < rows; i += LANES) {
            if (i + LANES <= rows && j + LANES <= columns) {  // the same call, but compiled without its tests
                transpose_square(corner(m, i, j), LANES, LANES, to + i * step + j, step);
            } else {
                transpose_square(corner(m, i, j), smaller(LANES, rows - i), smaller(LANES, columns - j),
                                 to + i * step + j, step);
            }
        }
}

// Copies each matrix of a batch. Shape: batch, rows, columns. Operands: out, whose rows are contiguous, and the
// matrices.
OUTLINE void transpose(const Instruction *in, Part part) {
    const Range mine = share(part, in->shape[0], 1);
    for (int64_t n = mine.start; n < mine.stop; n++) {
        const Matrix out = matrix(in->operand, n);
        copy_matrix(matrix(in->operand + 1, n), in->shape[1], in->shape[2], out.data, out.down);
    }
}
