// A recurrence over time, and its backward pass. recurrences.py has the same in torch, and explains the words.
// Shape: steps, batch, and the rows and columns of the weight. `function` is one of RECURRENCES.
// recur: the states and the gates (both written), given, start, the transposed weight, bias, first.
// recur_backward: the gradients of the sums and of the start (both written), that of the states, the states before
// each step, the gates, the weight, first.
// Each operand but `first` is contiguous, and is a matrix for each step, or else one. Parts share the rows of the
// batch.
#pragma once

#include "tiled_product.h"

#define ROWS_AT_ONCE 96  // which go through all steps together, so that their states stay in cache

// One vector of the nth stretch of `size` floats, inside ALONG_ROW.
#define GET(row, n) load_or(row, (n) * size + j, count, 0)
#define PUT(row, n, value) store_some(row + (n) * size + j, count, value)

INLINE vec through_sigmoid(vec grad, vec result) { return grad * (1 - result) * result; }
INLINE vec through_tanh(vec grad, vec result) { return grad * (1 - result * result); }

// Each of these moves `state` on in place. `gates` begins as `held`.
INLINE void gru(int64_t size, int64_t j, int64_t count, float *state, float *gates, const float *given) {
    const vec reset = sigmoid(GET(given, 0) + GET(gates, 0)), update = sigmoid(GET(given, 1) + GET(gates, 1));
    const vec fresh = hyperbolic_tangent(GET(given, 2) + reset * GET(gates, 2));
    PUT(state, 0, fresh + update * (GET(state, 0) - fresh));
    PUT(gates, 0, reset), PUT(gates, 1, update), PUT(gates, 3, fresh);
}

INLINE void lstm(int64_t size, int64_t j, int64_t count, float *state, float *gates, const float *given) {
    const vec write = sigmoid(GET(given, 0) + GET(gates, 0)), keep = sigmoid(GET(given, 1) + GET(gates, 1));
    const vec fresh = hyperbolic_tangent(GET(given, 2) + GET(gates, 2)), read = sigmoid(GET(given, 3) + GET(gates, 3));
    const vec cell = keep * GET(state, 1) + write * fresh;
    PUT(state, 0, read * hyperbolic_tangent(cell)), PUT(state, 1, cell);
    PUT(gates, 0, write), PUT(gates, 1, keep), PUT(gates, 2, fresh), PUT(gates, 3, read);
}

// One row of the backward pass. `carried`, the gradient from the later steps, moves a step back in place.
typedef struct {
    float *grad_sums, *carried;
    const float *grad, *before, *gates;
} Backward;

INLINE void gru_backward(int64_t size, int64_t j, int64_t count, Backward x) {
    const vec reset = GET(x.gates, 0), update = GET(x.gates, 1), fresh = GET(x.gates, 3);
    const vec grad = GET(x.grad, 0) + GET(x.carried, 0), grad_fresh = through_tanh(grad * (1 - update), fresh);
    PUT(x.grad_sums, 0, through_sigmoid(grad_fresh * GET(x.gates, 2), reset));
    PUT(x.grad_sums, 1, through_sigmoid(grad * (GET(x.before, 0) - fresh), update));
    PUT(x.grad_sums, 2, grad_fresh * reset), PUT(x.grad_sums, 3, grad_fresh);
    PUT(x.carried, 0, grad * update);
}

INLINE void lstm_backward(int64_t size, int64_t j, int64_t count, Backward x) {
    const vec write = GET(x.gates, 0), keep = GET(x.gates, 1), fresh = GET(x.gates, 2), read = GET(x.gates, 3);
    const vec cell = GET(x.before, 1), squashed = hyperbolic_tangent(keep * cell + write * fresh);
    const vec grad_hidden = GET(x.grad, 0) + GET(x.carried, 0);
    const vec grad_cell = GET(x.grad, 1) + GET(x.carried, 1) + through_tanh(grad_hidden * read, squashed);
    PUT(x.grad_sums, 0, through_sigmoid(grad_cell * fresh, write));
    PUT(x.grad_sums, 1, through_sigmoid(grad_cell * cell, keep));
    PUT(x.grad_sums, 2, through_tanh(grad_cell * write, fresh));
    PUT(x.grad_sums, 3, through_sigmoid(grad_hidden * squashed, read));
    PUT(x.carried, 0, splat(0)), PUT(x.carried, 1, grad_cell * keep);
}

#undef GET
#undef PUT

#define FORWARD_CASE(name) \
    case RECUR_##name: ALONG_ROW(size, name(size, j, count, state, gates, given)) break;
#define BACKWARD_CASE(name) \
    case RECUR_##name: ALONG_ROW(size, name##_backward(size, j, count, x)) break;

INLINE void step_row(int recurrence, int64_t size, float *state, float *gates, const float *given) {
    switch (recurrence) { RECURRENCES(FORWARD_CASE) }
}

INLINE void step_row_backward(int recurrence, int64_t size, Backward x) {
    switch (recurrence) { RECURRENCES(BACKWARD_CASE) }
}

INLINE float *row_at(const Operand *x, int64_t step, int64_t row) { return element(matrix(x, step), row, 0); }

INLINE bool is_first(const Instruction *in, int64_t step, int64_t row) {
    const Operand *first = in->operand + 6;
    return ((const uint8_t *)first->data)[step * first->stride[0] + row * first->stride[1]];
}

OUTLINE void multiply_rows(Product p, Range rows, float *workspace) {
    multiply_by_tiles(block_of(p, rows, (Range){0, p.columns}), workspace);
}

INLINE void recur_rows(const Instruction *in, Range rows, float *workspace) {
    const Operand *states = in->operand, *gates = states + 1, *given = states + 2, *start = states + 3;
    const Matrix weight = matrix(in->operand + 4, 0), bias = {in->operand[5].data, 0, 1};
    const int64_t batch = in->shape[1], sums = in->shape[2], size = in->shape[3];
    const size_t state_bytes = states->stride[1] * sizeof(float);
    for (int64_t t = 0; t < in->shape[0]; t++) {
        for (int64_t i = rows.start; i < rows.stop; i++) {
            if (is_first(in, t, i)) {
                memset(row_at(states, t, i), 0, state_bytes);
            } else {
                memcpy(row_at(states, t, i), t ? row_at(states, t - 1, i) : row_at(start, 0, i), state_bytes);
            }
        }
        const Product held = {matrix(gates, t), matrix(states, t), weight, bias, {0}, batch, sums, size, MAP_copy};
        multiply_rows(held, rows, workspace);
        for (int64_t i = rows.start; i < rows.stop; i++)
            step_row(in->function, size, row_at(states, t, i), row_at(gates, t, i), row_at(given, t, i));
    }
}

INLINE void recur_rows_backward(const Instruction *in, Range rows, float *workspace) {
    const Operand *grad_sums = in->operand, *grad = grad_sums + 2, *before = grad_sums + 3, *gates = grad_sums + 4;
    const Matrix carried = matrix(in->operand + 1, 0), weight = matrix(in->operand + 5, 0);
    const int64_t batch = in->shape[1], sums = in->shape[2], size = in->shape[3];
    const size_t state_bytes = carried.down * sizeof(float);
    memset(element(carried, rows.start, 0), 0, (rows.stop - rows.start) * state_bytes);
    for (int64_t t = in->shape[0] - 1; t >= 0; t--) {
        for (int64_t i = rows.start; i < rows.stop; i++) {
            const Backward row = {row_at(grad_sums, t, i), element(carried, i, 0), row_at(grad, t, i),
                                  row_at(before, t, i), row_at(gates, t, i)};
            step_row_backward(in->function, size, row);
        }
        const Product through_held = {carried, matrix(grad_sums, t), weight, carried, {0}, batch, size, sums, MAP_copy};
        multiply_rows(through_held, rows, workspace);
        for (int64_t i = rows.start; i < rows.stop; i++)
            if (is_first(in, t, i)) memset(element(carried, i, 0), 0, state_bytes);
    }
}

OUTLINE void recur(const Instruction *in, Part part) {
    const Range mine = share(part, in->shape[1], 1);
    for (int64_t top = mine.start; top < mine.stop; top += ROWS_AT_ONCE) {
        const Range rows = {top, smaller(top + ROWS_AT_ONCE, mine.stop)};
        if (in->kernel == KERNEL_recur) {
            recur_rows(in, rows, part.workspace);
        } else {
            recur_rows_backward(in, rows, part.workspace);
        }
    }
}
