// out = function(a, b, c), element by element over `shape`. Operands: out, then up to three inputs.
// Runs of floats are used where they lie. Other operands pass through a float buffer, a chunk at a time.
#pragma once

#include "maths.h"

#define CHUNK 512

typedef struct {
    const float *next;
    int64_t step;  // LANES, or 0 to repeat one float
} Stream;

INLINE vec next_vector(Stream *x) {
    x->next += x->step;
    return load(x->next - x->step);
}

INLINE Stream in_vectors(Stream x, float *spare) {
    if (x.step) return x;
    store(spare, splat(*x.next));
    return (Stream){spare, 0};
}

INLINE vec last_vector(Stream x, int64_t start, int64_t count) {
    return x.step ? load_first(x.next + start, count) : splat(*x.next);
}

// A C function for each formula, so that a small instruction sets up no constants but its own.
#define AS_MAP(name, formula)                                                                                          \
    static void map_##name(float *out, int64_t count, const Stream *in) {                                              \
        const int64_t rest = count & (LANES - 1), whole = count - rest;                                                \
        __attribute__((unused)) vec a, b, c;                                                                           \
        if (whole) {                                                                                                   \
            float spare[3][LANES];                                                                                     \
            Stream x = in_vectors(in[0], spare[0]), y = in_vectors(in[1], spare[1]), z = in_vectors(in[2], spare[2]);  \
            for (int64_t i = 0; i < whole; i += LANES) {                                                               \
                a = next_vector(&x), b = next_vector(&y), c = next_vector(&z);                                         \
                store(out + i, formula);                                                                               \
            }                                                                                                          \
        }                                                                                                              \
        if (!rest) return;                                                                                             \
        a = last_vector(in[0], whole, rest), b = last_vector(in[1], whole, rest), c = last_vector(in[2], whole, rest); \
        store_first(out + whole, formula, rest);                                                                       \
    }
FUNCTIONS(AS_MAP)

INLINE void apply(int function, float *out, int64_t count, Stream first, Stream second, Stream third) {
#define AS_ENTRY(name, formula) map_##name,
    static void (*const maps[])(float *, int64_t, const Stream *) = {FUNCTIONS(AS_ENTRY)};
    maps[function](out, count, (Stream[]){first, second, third});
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

// Where the element numbered `start` lies, and its index.
INLINE int64_t locate(const Operand *x, const int64_t *shape, int64_t start, int64_t *index) {
    int64_t at = 0;
    for (int d = RANK - 1; start; start /= shape[d--]) at += (index[d] = start % shape[d]) * x->stride[d];
    return at;
}

// Moves `count` elements, from the one numbered `start` on, between an operand and a buffer.
INLINE void transfer(const Operand *operand, const int64_t *shape, int64_t start, int64_t count, void *buffer, int type,
                     bool write) {
    const Operand *x = &(Operand){.data = operand->data, .type = operand->type};  // which no write can change
    int64_t index[RANK] = {0}, step = operand->stride[RANK - 1], at = locate(operand, shape, start, index);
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
    transfer(x, shape, start, count, buffer, TYPE_float32, false);
}

OUTLINE void write_chunk(const Operand *x, const int64_t *shape, int64_t start, int64_t count, float *buffer) {
    transfer(x, shape, start, count, buffer, TYPE_float32, true);
}

INLINE bool is_dense(const Operand *x) { return x->layout == LAYOUT_dense; }
INLINE bool is_strided(const Operand *x) { return x->layout == LAYOUT_strided; }

// For a dense or scalar operand. An absent one counts as a scalar.
INLINE Stream stream_of(const Operand *x, int64_t start) {
    static const float absent = 0;
    return is_dense(x) ? (Stream){(const float *)x->data + start, LANES}
                       : (Stream){x->data ? (const float *)x->data : &absent, 0};
}

INLINE Stream open_stream(const Operand *x, const int64_t *shape, int64_t start, int64_t count, float *buffer) {
    if (!is_strided(x)) return stream_of(x, start);
    const int64_t step = x->stride[RANK - 1];
    if (x->type == TYPE_float32 && step <= 1 && start % shape[RANK - 1] + count <= shape[RANK - 1])
        return (Stream){(const float *)x->data + locate(x, shape, start, (int64_t[RANK]){0}), step * LANES};
    read_chunk(x, shape, start, count, buffer);
    return (Stream){buffer, LANES};
}

OUTLINE void map_in_chunks(const Instruction *in, Range mine) {
    const Operand *x = in->operand;
    const int64_t *shape = in->shape, row = shape[RANK - 1];
    const bool by_rows = row % LINE == 0 && row >= 4 * LINE;  // then a broadcast row needs no copy
    _Alignas(64) float buffer[4][CHUNK];
    for (int64_t start = mine.start, count; start < mine.stop; start += count) {
        count = smaller(by_rows ? smaller(CHUNK, row - start % row) : CHUNK, mine.stop - start);
        apply(in->function, is_dense(x) ? (float *)x->data + start : buffer[0], count,
              open_stream(x + 1, shape, start, count, buffer[1]), open_stream(x + 2, shape, start, count, buffer[2]),
              open_stream(x + 3, shape, start, count, buffer[3]));
        if (!is_dense(x)) write_chunk(x, shape, start, count, buffer[0]);
    }
}

INLINE void map(const Instruction *in, Part part) {
    const Operand *x = in->operand;
    const Range mine = share(part, in->shape[0] * in->shape[1] * in->shape[2] * in->shape[3], CHUNK);
    if (!is_dense(x) || is_strided(x + 1) || is_strided(x + 2) || is_strided(x + 3)) {
        map_in_chunks(in, mine);
    } else {
        apply(in->function, (float *)x->data + mine.start, mine.stop - mine.start, stream_of(x + 1, mine.start),
              stream_of(x + 2, mine.start), stream_of(x + 3, mine.start));
    }
}
