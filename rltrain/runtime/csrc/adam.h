// One step of Adam on shape[0] contiguous floats. Numbers: beta1, beta2, epsilon.
// Operands: parameter, its two moving averages (all three written), gradient, step count, learning rate, and a
// factor of the gradient (optional).
#pragma once

#include "vector.h"

typedef struct {
    float gain1, beta2, gain2, epsilon, step_size, correction, factor;
} Adam;

INLINE vec adam_change(Adam adam, vec gradient, vec *mean, vec *square) {
    gradient *= adam.factor;
    *mean += adam.gain1 * (gradient - *mean);
    *square = adam.beta2 * *square + adam.gain2 * gradient * gradient;
    return adam.step_size * *mean / (square_root(*square) * adam.correction + adam.epsilon);
}

OUTLINE void adam(const Instruction *in, Part part) {
    float *parameter = in->operand[0].data, *means = in->operand[1].data, *squares = in->operand[2].data;
    const float *gradient = in->operand[3].data, *step = in->operand[4].data, *rate = in->operand[5].data;
    const float *factor = in->operand[6].data;
    const double beta1 = in->number[0], beta2 = in->number[1];
    const Adam adam = {.gain1 = 1 - beta1,
                       .beta2 = beta2,
                       .gain2 = 1 - beta2,
                       .epsilon = in->number[2],
                       .step_size = *rate / (1 - pow(beta1, *step)),
                       .correction = 1 / sqrt(1 - pow(beta2, *step)),
                       .factor = factor ? *factor : 1};
    const Range mine = share(part, in->shape[0], LINE);
    const int64_t rest = (mine.stop - mine.start) % LANES, whole = mine.stop - rest;
    for (int64_t i = mine.start; i < whole; i += LANES) {
        vec mean = load(means + i), square = load(squares + i);
        store(parameter + i, load(parameter + i) - adam_change(adam, load(gradient + i), &mean, &square));
        store(means + i, mean), store(squares + i, square);
    }
    if (!rest) return;
    vec mean = load_first(means + whole, rest), square = load_first(squares + whole, rest);
    vec change = adam_change(adam, load_first(gradient + whole, rest), &mean, &square);
    store_first(parameter + whole, load_first(parameter + whole, rest) - change, rest);
    store_first(means + whole, mean, rest), store_first(squares + whole, square, rest);
}
