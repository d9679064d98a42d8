// Layer norm over shape[0] contiguous rows of shape[1] floats. The weight and the bias, of one row each, are optional.
// normalise: out, each row's mean and scale (all three written), x, weight, bias. number[0] is epsilon.
// normalise_backward: the gradient of x, that of out, x, each row's mean and scale, weight.
#pragma once

#include "vector.h"

OUTLINE void normalise(const Instruction *in, Part part) {
    const Operand *operand = in->operand;
    const int64_t width = in->shape[1];
    float *means = operand[1].data, *scales = operand[2].data;
    const float *weight = operand[4].data, *bias = operand[5].data;
    const Range rows = share(part, in->shape[0], 1);
    for (int64_t i = rows.start; i < rows.stop; i++) {
        float *out = (float *)operand[0].data + i * width;
        const float *x = (const float *)operand[3].data + i * width;
        vec sum = {0}, squares = {0};
        ALONG_ROW(width, sum += load_or(x, j, count, 0));
        const float mean = means[i] = sum_lanes(sum) / width;
        ALONG_ROW(width, vec centred = load_or(x, j, count, mean) - mean; squares += centred * centred);
        const float scale = scales[i] = 1 / sqrtf(sum_lanes(squares) / width + (float)in->number[0]);
        ALONG_ROW(width, vec normal = (load_or(x, j, count, 0) - mean) * scale;
                  store_some(out + j, count, normal * load_or(weight, j, count, 1) + load_or(bias, j, count, 0)));
    }
}

OUTLINE void normalise_backward(const Instruction *in, Part part) {
    const Operand *operand = in->operand;
    const int64_t width = in->shape[1];
    const float *means = operand[3].data, *scales = operand[4].data, *weight = operand[5].data;
    const Range rows = share(part, in->shape[0], 1);
    for (int64_t i = rows.start; i < rows.stop; i++) {
        float *out = (float *)operand[0].data + i * width;
        const float *grad = (const float *)operand[1].data + i * width, *x = (const float *)operand[2].data + i * width;
        const float mean = means[i], scale = scales[i];
#define NORMAL ((load_or(x, j, count, mean) - mean) * scale)
#define INNER (load_or(grad, j, count, 0) * load_or(weight, j, count, 1))
        vec sum = {0}, products = {0};
        ALONG_ROW(width, sum += INNER; products += INNER * NORMAL);
        const float shift = sum_lanes(sum) / width, slope = sum_lanes(products) / width;
        ALONG_ROW(width, store_some(out + j, count, (INNER - shift - NORMAL * slope) * scale));
#undef NORMAL
#undef INNER
    }
}
