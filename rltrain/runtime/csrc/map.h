// out = function(a, b, c), element by element over `shape`. Operands: out, then up to three inputs.
// Dense operands are used where they lie. The others pass through a float buffer, a chunk at a time.
#pragma once

#include "maths.h"

#define CHUNK 512

typedef struct {
    const float *next;
    int64_t step;  // LANES, or 0 to repeat one vector
} Stream;

// Rounds the count up to whole vectors.
INLINE void apply(int function, float *out, int64_t count, Stream first, Stream second, Stream third) {
#define AS_LOOP(name, formula)                                                                             \
    case MAP_##name:                                                                                       \
        for (int64_t i = 0; i < count; i += LANES) {                                                       \
            __attribute__((unused)) vec a = load(first.next), b = load(second.next), c = load(third.next); \
            store(out + i, formula);                                                                       \
            first.next += first.step, second.next += second.step, third.next += third.step;                \
        }                                                                                                  \
        break;
    switch (function) { FUNCTIONS(AS_LOOP) }
}

// A buffer's `type` is float32, float64 or int64, and is a constant wherever these functions are inlined.
#define WITH_BUFFER(action)                                   \
    switch (type) {                                           \
        case TYPE_float32: action(((float *)buffer)); break;  \
        case TYPE_float64: action(((double *)buffer)); break; \
        default: action(((int64_t *)buffer));                 \
    }
#define EACH(stored, statement)                              \
    for (int64_t i = 0; i < count; i++) {                    \
        stored *element = (stored *)x->data + at + i * step; \
        statement;                                           \
    }                                                        \
    break

INLINE void read_row(const Operand *x, int64_t at, int64_t step, void *buffer, int type, int64_t count) {
#define READ(to)                                           \
    switch (x->type) {                                     \
        case TYPE_float32: EACH(float, to[i] = *element);  \
        case TYPE_float64: EACH(double, to[i] = *element); \
        case TYPE_int64: EACH(int64_t, to[i] = *element);  \
        case TYPE_int32: EACH(int32_t, to[i] = *element);  \
        default: EACH(uint8_t, to[i] = *element);          \
    }
    WITH_BUFFER(READ)
}

// A float that an integer cannot hold becomes the lowest one, as it does in torch on x86.
INLINE void write_row(const Operand *x, int64_t at, int64_t step, const void *buffer, int type, int64_t count) {
#define WHOLE(value, lowest) (type == TYPE_int64 || fabs((double)value) < -(double)lowest ? (int64_t)value : lowest)
#define WRITE(from)                                                           \
    switch (x->type) {                                                        \
        case TYPE_float32: EACH(float, *element = from[i]);                   \
        case TYPE_float64: EACH(double, *element = from[i]);                  \
        case TYPE_int64: EACH(int64_t, *element = WHOLE(from[i], INT64_MIN)); \
        case TYPE_int32: EACH(int32_t, *element = WHOLE(from[i], INT32_MIN)); \
        case TYPE_uint8: EACH(uint8_t, *element = WHOLE(from[i], INT64_MIN)); \
        default: EACH(uint8_t, *element = from[i] != 0);                      \
    }
    WITH_BUFFER(WRITE)
}

INLINE void transfer_row(const Operand *x, int64_t at, int64_t step, void *buffer, int type, int64_t count,
                         bool write) {
    write ? write_row(x, at, step, buffer, type, count) : read_row(x, at, step, buffer, type, count);
}

// Moves `count` elements, from the one numbered `start` on, between an operand and a buffer.
INLINE void transfer(const Operand *operand, const int64_t *shape, int64_t start, int64_t count, void *buffer, int type,
                     bool write) {
    const Operand *x = &(Operand){.data = operand->data, .type = operand->type};  // which no write can change
    int64_t index[RANK] = {0}, step = operand->stride[RANK - 1], at = 0;
    for (int d = RANK - 1; start; start /= shape[d--]) at += (index[d] = start % shape[d]) * operand->stride[d];
    for (int64_t first = index[RANK - 1];; first = 0) {
        int64_t row = smaller(count, shape[RANK - 1] - first);
        if (step == 1) {  // the same call, but compiled into vector code
            transfer_row(x, at, 1, buffer, type, row, write);
        } else if (step == 0 && !write) {
            transfer_row(x, at, 0, buffer, type, row, write);
        } else {
            transfer_row(x, at, step, buffer, type, row, write);
        }
        if (!(count -= row)) return;
        buffer = (char *)buffer + row * (type == TYPE_float32 ? 4 : 8), at -= first * step;
        for (int d = RANK - 2; at += operand->stride[d], ++index[d] == shape[d]; d--)
            at -= shape[d] * operand->stride[d], index[d] = 0;
    }
}

OUTLINE void read_chunk(const Operand *x, const int64_t *shape, int64_t start, int64_t count, float *buffer) {
    store(buffer + (count - 1) / LANES * LANES, splat(0));
    transfer(x, shape, start, count, buffer, TYPE_float32, false);
}

OUTLINE void write_chunk(const Operand *x, const int64_t *shape, int64_t start, int64_t count, float *buffer) {
    transfer(x, shape, start, count, buffer, TYPE_float32, true);
}

INLINE Stream open_stream(const Operand *x, const int64_t *shape, int64_t start, int64_t count, float *buffer) {
    if (!x->data || x->layout == LAYOUT_scalar) {
        store(buffer, splat(x->data ? *(const float *)x->data : 0));
        return (Stream){buffer, 0};
    }
    if (x->layout != LAYOUT_dense) {
        read_chunk(x, shape, start, count, buffer);
    } else if (count < LANES) {
        store(buffer, load_first((const float *)x->data + start, count));
    } else {
        return (Stream){(const float *)x->data + start, LANES};
    }
    return (Stream){buffer, LANES};
}

OUTLINE void map(const Instruction *in, Part part) {
    const Operand *out = in->operand;
    const int64_t *shape = in->shape, total = shape[0] * shape[1] * shape[2] * shape[3];
    _Alignas(64) float buffer[4][CHUNK];
    const Range mine = share(part, total, CHUNK);
    for (int64_t start = mine.start, count; start < mine.stop; start += count) {
        count = smaller(CHUNK, mine.stop - start);
        if (count > LANES) count -= count % LANES;  // a last part-vector gets a chunk of its own
        bool direct = out->layout == LAYOUT_dense && count >= LANES;
        apply(in->function, direct ? (float *)out->data + start : buffer[0], count,
              open_stream(in->operand + 1, shape, start, count, buffer[1]),
              open_stream(in->operand + 2, shape, start, count, buffer[2]),
              open_stream(in->operand + 3, shape, start, count, buffer[3]));
        if (direct) continue;
        if (out->layout == LAYOUT_dense || (out->layout == LAYOUT_scalar && total == 1)) {
            store_first((float *)out->data + start, load(buffer[0]), count);
        } else {
            write_chunk(out, shape, start, count, buffer[0]);
        }
    }
}
