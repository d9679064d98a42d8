// What Python hands to the kernels. program.py packs these structs, after checking every shape, stride and bound.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define RANK 4
#define OPERANDS 7
#define WORKSPACE_FLOATS (112 * 1024)

// Python looks the members of these lists up by name, so their order is free.
// clang-format off
#define KERNELS(X)                                                                                              \
    X(map) X(map_integers) X(map_doubles) X(reduce) X(reduce_wide) X(matmul) X(normalise) X(normalise_backward) \
    X(gather) X(scatter) X(scatter_add) X(adam) X(draw) X(require) X(transpose) X(convolve) X(convolve_to_input) \
    X(convolve_to_weight) X(recur) X(recur_backward)
#define REDUCTIONS(X) X(sum) X(sum_squares) X(amax) X(amin) X(argmax) X(argmin)
#define WIDE_REDUCTIONS(X) X(prod) X(cumsum)  // `reduce_wide` has these, and those above but for sum_squares
#define DRAWS(X) X(uniform_floats) X(uniform_doubles) X(normal_blocks) X(normal_doubles) X(integers) X(permutation)
#define RECURRENCES(X) X(gru) X(lstm)
#define TYPES(X) X(float32) X(float64) X(int64) X(int32) X(uint8) X(bool)
#define LAYOUTS(X) X(scalar) X(dense) X(strided)  // the first is also that of an absent operand

// The functions of `map`, of up to three vectors a, b and c. Truth is 1 or 0.
#define FUNCTIONS(X)                                                          \
    X(copy, a)                                                                \
    X(add, a + b)                                                             \
    X(sub, a - b)                                                             \
    X(mul, a * b)                                                             \
    X(div, a / b)                                                             \
    X(add_product, a + b * c)                                                 \
    X(lerp, lerp(a, b, c))                                                    \
    X(neg, -a)                                                                \
    X(abs, absolute(a))                                                       \
    X(sign, truth(a > 0) - truth(a < 0))                                      \
    X(minimum, minimum(a, b))                                                 \
    X(maximum, maximum(a, b))                                                 \
    X(clamp, minimum(maximum(a, b), c))                                       \
    X(eq, truth(a == b))                                                      \
    X(ne, truth(a != b))                                                      \
    X(lt, truth(a < b))                                                       \
    X(le, truth(a <= b))                                                      \
    X(and, truth((a != 0) & (b != 0)))                                        \
    X(or, truth((a != 0) | (b != 0)))                                         \
    X(where, choose(a != 0, b, c))                                            \
    X(round, rounded(a))                                                      \
    X(floor, rounded_down(a))                                                 \
    X(ceil, -rounded_down(-a))                                                \
    X(trunc, truncated(a))                                                    \
    X(fmod, truncated_remainder(a, b))                                        \
    X(remainder, floored_remainder(a, b))                                     \
    X(floor_divide, floored_quotient(a, b))                                   \
    X(sin, sine(a))                                                           \
    X(cos, cosine(a))                                                         \
    X(tan, sine(a) / cosine(a))                                               \
    X(asin, angle_of(a, other_leg(a)))                                        \
    X(acos, angle_of(other_leg(a), a))                                        \
    X(atan2, angle_of(a, b))                                                  \
    X(sqrt, square_root(a))                                                   \
    X(exp, exponential(a))                                                    \
    X(log, logarithm(a))                                                      \
    X(log1p, log_one_plus(a))                                                 \
    X(relu, choose(a < 0, splat(0), a))                                       \
    X(relu_backward, choose(b <= 0, splat(0), a))                             \
    X(leaky_relu_backward, choose(b > 0, a, a * c))                           \
    X(tanh, hyperbolic_tangent(a))                                            \
    X(tanh_backward, a * (1 - b * b))                                         \
    X(sigmoid, sigmoid(a))                                                    \
    X(sigmoid_backward, a * (1 - b) * b)                                      \
    X(silu, a * sigmoid(a))                                                   \
    X(silu_backward, a * sigmoid(b) * (1 + b * (1 - sigmoid(b))))             \
    X(gelu, a * normal_cdf(a))                                                \
    X(gelu_backward, a * (normal_cdf(b) + b * normal_pdf(b)))                 \
    X(elu, choose(a > 0, a, b * exp_minus_one(a)))                            \
    X(elu_backward, choose(b > 0, a, a * c * exponential(b)))                 \
    X(softplus, choose(a * b > c, a, log_one_plus(exponential(a * b)) / b))   \
    X(softplus_backward, choose(b > c, a, a * sigmoid(b)))

// The functions of `map_integers`. REFUSE ends the run with an error.
#define INTEGER_FUNCTIONS(X)                                                  \
    X(copy, a)                                                                \
    X(add, plus(a, b))                                                        \
    X(sub, minus(a, b))                                                       \
    X(mul, times(a, b))                                                       \
    X(add_product, plus(a, times(b, c)))                                      \
    X(neg, minus(0, a))                                                       \
    X(abs, a < 0 ? minus(0, a) : a)                                           \
    X(sign, (a > 0) - (a < 0))                                                \
    X(minimum, a < b ? a : b)                                                 \
    X(maximum, a > b ? a : b)                                                 \
    X(clamp, smaller(a > b ? a : b, c))                                       \
    X(eq, a == b)                                                             \
    X(ne, a != b)                                                             \
    X(lt, a < b)                                                              \
    X(le, a <= b)                                                             \
    X(and, a & b)                                                             \
    X(or, a | b)                                                              \
    X(xor, a ^ b)                                                             \
    X(not, ~a)                                                                \
    X(shift_left, (uint64_t)b < 64 ? (uint64_t)a << b : 0)                    \
    X(shift_right, a >> ((uint64_t)b < 64 ? b : 63))                          \
    X(where, a ? b : c)                                                       \
    X(trunc_divide, b ? quotient(a, b) : REFUSE(b))                           \
    X(floor_divide, b ? quotient(a, b) - rounds_up(a, b) : REFUSE(b))         \
    X(fmod, b ? rest(a, b) : REFUSE(b))                                       \
    X(remainder, b ? rest(a, b) + rounds_up(a, b) * b : REFUSE(b))            \
    X(position, a < -b || a >= b ? REFUSE(a) : a < 0 ? a + b : a)

// The functions of `map_doubles`.
#define DOUBLE_FUNCTIONS(X)                                                   \
    X(copy, a)                                                                \
    X(add, a + b)                                                             \
    X(sub, a - b)                                                             \
    X(mul, a * b)                                                             \
    X(div, a / b)                                                             \
    X(add_product, a + b * c)                                                 \
    X(lerp, fabs(c) < 0.5 ? a + c * (b - a) : b + (c - 1) * (b - a))          \
    X(neg, -a)                                                                \
    X(abs, fabs(a))                                                           \
    X(sign, (a > 0) - (a < 0))                                                \
    X(minimum, lesser(a, b))                                                  \
    X(maximum, greater(a, b))                                                 \
    X(clamp, lesser(greater(a, b), c))                                        \
    X(eq, a == b)                                                             \
    X(ne, a != b)                                                             \
    X(lt, a < b)                                                              \
    X(le, a <= b)                                                             \
    X(where, a ? b : c)                                                       \
    X(round, nearbyint(a))                                                    \
    X(relu, a < 0 ? 0 : a)                                                    \
    X(sigmoid, 1 / (1 + exp(-a)))                                             \
    X(remainder, floored_rest(a, b))                                          \
    X(fmod, fmod(a, b))                                                       \
    X(pow, pow(a, b))                                                         \
    X(hypot, hypot(a, b))                                                     \
    X(atan2, atan2(a, b))                                                     \
    X(floor, floor(a))                                                        \
    X(ceil, ceil(a))                                                          \
    X(trunc, trunc(a))                                                        \
    X(sqrt, sqrt(a))                                                          \
    X(exp, exp(a))                                                            \
    X(expm1, expm1(a))                                                        \
    X(log, log(a))                                                            \
    X(log1p, log1p(a))                                                        \
    X(log2, log2(a))                                                          \
    X(log10, log10(a))                                                        \
    X(sin, sin(a))                                                            \
    X(cos, cos(a))                                                            \
    X(tan, tan(a))                                                            \
    X(asin, asin(a))                                                          \
    X(acos, acos(a))                                                          \
    X(sinh, sinh(a))                                                          \
    X(cosh, cosh(a))                                                          \
    X(tanh, tanh(a))                                                          \
    X(atanh, atanh(a))                                                        \
    X(erf, erf(a))

#define AS_KERNEL(name) KERNEL_##name,
#define AS_REDUCTION(name) REDUCE_##name,
#define AS_TYPE(name) TYPE_##name,
#define AS_LAYOUT(name) LAYOUT_##name,
#define AS_FUNCTION(name, formula) MAP_##name,
#define AS_INTEGER_FUNCTION(name, formula) INTEGER_##name,
#define AS_DOUBLE_FUNCTION(name, formula) DOUBLE_##name,
#define AS_DRAW(name) DRAW_##name,
#define AS_RECURRENCE(name) RECUR_##name,
enum { KERNELS(AS_KERNEL) };
enum { REDUCTIONS(AS_REDUCTION) WIDE_REDUCTIONS(AS_REDUCTION) };
enum { TYPES(AS_TYPE) };
enum { LAYOUTS(AS_LAYOUT) };
enum { FUNCTIONS(AS_FUNCTION) };
enum { INTEGER_FUNCTIONS(AS_INTEGER_FUNCTION) };
enum { DOUBLE_FUNCTIONS(AS_DOUBLE_FUNCTION) };
enum { DRAWS(AS_DRAW) };
enum { RECURRENCES(AS_RECURRENCE) };
// clang-format on

// Torch's at::CPUGeneratorImpl. draws.py checks this layout before any kernel relies on it.
#define WORDS 624
typedef struct {
    uint64_t methods, references;
    pthread_mutex_t lock;
    uint64_t device, dispatch_keys, python_object;
    uint64_t seed;
    int32_t left, seeded;
    uint32_t next, word[WORDS], padding;
    uint64_t spare_float;
    double spare_normal;
    bool has_spare_normal;
} Generator;

typedef struct {
    void *data;  // NULL where a kernel's optional operand is absent
    int16_t type;
    int16_t layout;  // dense (contiguous) and scalar (one value) are float32; all else is strided
    int32_t item_size;
    int64_t stride[RANK];  // in elements
} Operand;

// Each kernel's file says what the shape, the numbers and the operands mean to it. Operand 0 is written.
typedef struct {
    int32_t kernel;
    int32_t function;
    int64_t most_parts;  // the threads that it has work for
    int64_t shape[RANK];
    double number[3];
    Operand operand[OPERANDS];
} Instruction;

// One thread's share of an instruction. Parts write to different elements, and no result depends on their number.
typedef struct {
    int index, count;
    float *workspace;  // the thread's own WORKSPACE_FLOATS
} Part;

// Runs one part of an instruction. If it fails, it returns false, with any index that it refused.
typedef bool Interpreter(const Instruction *in, Part part, int64_t *bad_index);

Interpreter run_baseline, run_avx2, run_avx512;
