// gather: out[i] = x[index[i], i].  scatter: out[index[i], i] = x[i].  scatter_add: the same with +=.
// Operands: out, x, index. shape[0] is the indexed dimension, and i runs over the other three.
// Where number[0] is set, a negative index counts from the end.
#pragma once

#include "vector.h"

// Steps count bytes, but for the index's own.
typedef struct {
    char *to;
    const char *from;
    const int64_t *index;
    int64_t to_step, from_step, index_step, to_chosen, from_chosen, count, limit, wrap;
} Line;

// Copies items of `bytes`, or adds items of the type `sum`. The usual ones are constants, which need no call or branch.
INLINE bool move_line(Line line, int64_t bytes, int sum, int64_t *bad_index) {
    for (int64_t i = 0; i < line.count; i++) {
        const int64_t given = line.index[i * line.index_step], chosen = given < 0 ? given + line.wrap : given;
        if (chosen < 0 || chosen >= line.limit) return *bad_index = given, false;
        char *to = line.to + i * line.to_step + chosen * line.to_chosen;
        const char *from = line.from + i * line.from_step + chosen * line.from_chosen;
        switch (sum) {
            case TYPE_float32: *(float *)to += *(const float *)from; break;
            case TYPE_float64: *(double *)to += *(const double *)from; break;
            case TYPE_int64: *(uint64_t *)to += *(const uint64_t *)from; break;
            default: memcpy(to, from, bytes);
        }
    }
    return true;
}

// The operand that is not indexed has a stride of 0 in the indexed dimension, so one loop serves all three kernels.
OUTLINE bool move_by_index(const Instruction *in, int64_t *bad_index) {
    const Operand *out = in->operand, *x = out + 1, *index = out + 2;
    const int64_t *shape = in->shape, *to = out->stride, *from = x->stride, *by = index->stride, size = out->item_size;
    const bool add = in->kernel == KERNEL_scatter_add, whole_rows = !add && by[3] == 0 && to[3] == 1 && from[3] == 1;
    const int along = whole_rows ? 2 : 3, copy = -1;
    const int64_t bytes = whole_rows ? shape[3] * size : size;
    for (int64_t i = 0; i < shape[1]; i++)
        for (int64_t j = 0; j < (whole_rows ? 1 : shape[2]); j++) {
            const Line line = {(char *)out->data + (i * to[1] + j * to[2]) * size,
                               (const char *)x->data + (i * from[1] + j * from[2]) * size,
                               (const int64_t *)index->data + i * by[1] + j * by[2],
                               to[along] * size,
                               from[along] * size,
                               by[along],
                               to[0] * size,
                               from[0] * size,
                               shape[along],
                               shape[0],
                               in->number[0] ? shape[0] : 0};
            if (!(add          ? move_line(line, size, out->type, bad_index)
                  : bytes == 4 ? move_line(line, 4, copy, bad_index)
                  : bytes == 8 ? move_line(line, 8, copy, bad_index)
                               : move_line(line, bytes, copy, bad_index)))
                return false;
        }
    return true;
}
