// gather: out[i] = x[index[i], i].  scatter: out[index[i], i] = x[i].  scatter_add: the same with +=.
// Operands: out, x, index. shape[0] is the indexed dimension, and i runs over the other three.
// Where number[0] is set, a negative index counts from the end.
#pragma once

#include "vector.h"

INLINE void move(char *to, const char *from, int64_t bytes) {
    if (bytes == 4) {  // known sizes need no call
        memcpy(to, from, 4);
    } else if (bytes == 8) {
        memcpy(to, from, 8);
    } else if (bytes == 1) {
        *to = *from;
    } else {
        memcpy(to, from, bytes);
    }
}

INLINE int64_t offset(const Operand *x, int64_t chosen, int64_t i, int64_t j, int64_t k) {
    return chosen * x->stride[0] + i * x->stride[1] + j * x->stride[2] + k * x->stride[3];
}

// The operand that is not indexed has a stride of 0 in the indexed dimension, so one loop serves all three kernels.
OUTLINE bool move_by_index(const Instruction *in, int64_t *bad_index) {
    const Operand out = in->operand[0], x = in->operand[1], index = in->operand[2];
    const int64_t limit = in->shape[0], wrap = in->number[0] ? limit : 0, size = out.item_size;
    const bool add = in->kernel == KERNEL_scatter_add;
    const int64_t run = !add && index.stride[3] == 0 && out.stride[3] == 1 && x.stride[3] == 1 ? in->shape[3] : 1;
    for (int64_t i = 0; i < in->shape[1]; i++)
        for (int64_t j = 0; j < in->shape[2]; j++)
            for (int64_t k = 0; k < in->shape[3]; k += run) {
                int64_t given = ((const int64_t *)index.data)[offset(&index, 0, i, j, k)];
                int64_t chosen = given < 0 ? given + wrap : given;
                if (chosen < 0 || chosen >= limit) return *bad_index = given, false;
                char *to = (char *)out.data + offset(&out, chosen, i, j, k) * size;
                const char *from = (const char *)x.data + offset(&x, chosen, i, j, k) * size;
                if (!add) {
                    move(to, from, run * size);
                } else if (out.type == TYPE_float32) {
                    *(float *)to += *(const float *)from;
                } else if (out.type == TYPE_float64) {
                    *(double *)to += *(const double *)from;
                } else {
                    *(uint64_t *)to += *(const uint64_t *)from;
                }
            }
    return true;
}
