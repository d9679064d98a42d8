// A convolution and its two gradients, as products with the matrix of patches, which has a row for each position of
// the window in each image and a column for each term of the window. It exists only as small pieces, in the L1 cache.
//
// Shape: images, positions, channels of the result, terms. Number: how many terms in a row lie side by side.
// Operand 4 lists where each position begins in an image, and then how far from there each term lies.
// An image is float32 or uint8. Weights and results are contiguous matrices.
#pragma once

#include "sparse_product.h"
#include "tiled_product.h"

typedef struct {
    float piece[TERMS * WIDEST], patches[FEW_ROWS * WIDEST], copy[BAND * TERMS];
    uint64_t nonzero[BAND];
    int64_t start[BAND];  // of the patches at hand
} __attribute__((may_alias)) Scratch;

_Static_assert(sizeof(Scratch) <= sizeof(float[WORKSPACE_FLOATS]), "it lies in the workspace");

INLINE void locate_patches(const Instruction *in, const Operand *images, int64_t first, int64_t count, int64_t *start) {
    const int64_t *offset = in->operand[4].data, positions = in->shape[1];
    for (int64_t i = 0, image = first / positions, position = first % positions; i < count; i++) {
        start[i] = image * images->stride[0] + offset[position];
        if (++position == positions) position = 0, image++;
    }
}

enum { READ_FLOATS, READ_BYTES, ADD_TO_FLOATS };

// Moves `count` neighbouring terms of each patch. It and `way` are constants wherever this is inlined.
INLINE int move_terms(int way, int count, void *images, int64_t at, const int64_t *start, int64_t rows, Matrix m) {
    for (int64_t i = 0; i < rows; i++) {
        float *restrict floats = (float *)images + at + start[i], *restrict row = m.data + i * m.down;
        if (way == READ_FLOATS) memcpy(row, floats, count * sizeof(float));
        if (way == READ_BYTES) widen_bytes(count, (const uint8_t *)images + at + start[i], row);
        if (way == ADD_TO_FLOATS && count == LANES) store(floats, load(floats) + load(row));
        if (way == ADD_TO_FLOATS && count != LANES)
            for (int k = 0; k < count; k++) floats[k] += row[k];
    }
    return count;
}

INLINE void move_patches(int way, const Instruction *in, void *images, const int64_t *start, int64_t rows, Range terms,
                         Matrix m) {
    const int64_t *offset = (const int64_t *)in->operand[4].data + in->shape[1], run = in->number[0];
    for (int64_t k = terms.start, end = k - k % run + run; k < terms.stop; end += k == end ? run : 0) {
        const int64_t left = smaller(end, terms.stop) - k;
        const Matrix place = corner(m, 0, k - terms.start);
        k += left >= LANES ? move_terms(way, LANES, images, offset[k], start, rows, place)
             : left >= 8   ? move_terms(way, 8, images, offset[k], start, rows, place)
             : left >= 4   ? move_terms(way, 4, images, offset[k], start, rows, place)
                           : move_terms(way, 1, images, offset[k], start, rows, place);
    }
}

// Copies some terms of the patches of operand 1 into rows of `width` floats, padded with zeros.
OUTLINE Matrix read_patches(const Instruction *in, const int64_t *start, int64_t rows, Range terms, int64_t width,
                            float *to) {
    const Matrix m = {to, width, 1};
    if (terms.stop - terms.start < width) memset(to, 0, rows * width * sizeof(float));
    if (in->operand[1].type == TYPE_uint8) {
        move_patches(READ_BYTES, in, in->operand[1].data, start, rows, terms, m);
    } else {
        move_patches(READ_FLOATS, in, in->operand[1].data, start, rows, terms, m);
    }
    return m;
}

// A narrower piece has too few sums to keep the multipliers busy. And 0 times an infinity or a NaN is NaN.
INLINE bool may_skip_zeros(Matrix piece, int64_t terms) {
    return piece.down >= NARROWEST && all_finite(piece.data, terms * piece.down);
}

// For at most TERMS terms, where b is a piece. It skips the zeros of a, if it is told of them and if that pays.
INLINE void multiply_piece(Product p, const uint64_t *nonzero) {
    int64_t found = 0;
    for (int64_t i = 0; nonzero && i < p.rows; i++) found += __builtin_popcountll(nonzero[i]);
    if (nonzero && found < SPARSE_SHARE * p.rows * p.depth) {
        multiply_nonzero(&p, nonzero, NULL, true, true, (Runs){0});
    } else {
        multiply_block(&p, PANEL, NULL);
    }
}

// out = function(patches weights + bias, other). Parts share the rows.
// Operands: out, images, weights (terms by channels), bias (optional), offsets, other (optional, laid out like out).
OUTLINE void convolve(const Instruction *in, Part part) {
    Scratch *s = (Scratch *)part.workspace;
    const int64_t channels = in->shape[2], terms = in->shape[3];
    const Matrix out = {in->operand[0].data, channels, 1}, weights = {in->operand[2].data, channels, 1};
    const Matrix bias = {in->operand[3].data, 0, 1}, other = {in->operand[5].data, channels, 1};
    const Range mine = share(part, in->shape[0] * in->shape[1], TILE_ROWS);
    for (int64_t top = mine.start, rows; top < mine.stop; top += rows) {
        rows = smaller(BAND / FEW_ROWS * FEW_ROWS, mine.stop - top);
        locate_patches(in, in->operand + 1, top, rows, s->start);
        for (int64_t j = 0, columns; j < channels; j += columns) {
            columns = strip_from(j, channels).stop - j;
            for (int64_t k = 0, depth; k < terms; k += depth) {
                depth = smaller(TERMS, terms - k);
                const Matrix piece = pack_piece(corner(weights, k, j), depth, columns, whole_units(columns), s->piece);
                const bool may_skip = may_skip_zeros(piece, depth);
                const int function = k + depth == terms ? in->function : MAP_copy;
                for (int64_t i = 0, few; i < rows; i += few) {
                    few = smaller(FEW_ROWS, rows - i);
                    const Matrix sums = corner(out, top + i, j), addend = k ? sums : corner(bias, 0, j);
                    const Matrix a = read_patches(in, s->start + i, few, (Range){k, k + depth}, TERMS, s->patches);
                    if (may_skip) scan(a, few, TERMS, NULL, s->nonzero);
                    multiply_piece(
                        (Product){sums, a, piece, addend, corner(other, top + i, j), few, columns, depth, function},
                        may_skip ? s->nonzero : NULL);
                }
            }
        }
    }
}

// Adds `gradient weights` to the patches of operand 0, for at most BAND rows.
INLINE void add_to_patches(const Instruction *in, Matrix gradient, int64_t rows, Scratch *s) {
    const int64_t channels = in->shape[2], terms = in->shape[3];
    const Matrix weights = {in->operand[2].data, terms, 1}, sums = {s->patches, WIDEST, 1};
    for (int64_t k = 0, depth; k < channels; k += depth) {
        depth = smaller(TERMS, channels - k);
        const Matrix a = scan(corner(gradient, 0, k), rows, depth, s->copy, s->nonzero);
        for (int64_t j = 0, columns; j < terms; j += columns) {
            columns = strip_from(j, terms).stop - j;
            const Matrix piece = pack_piece(corner(weights, k, j), depth, columns, whole_units(columns), s->piece);
            const bool may_skip = may_skip_zeros(piece, depth);
            for (int64_t i = 0, few; i < rows; i += few) {
                few = smaller(FEW_ROWS, rows - i);
                multiply_piece((Product){sums, corner(a, i, 0), piece, {0}, {0}, few, columns, depth, MAP_copy},
                               may_skip ? s->nonzero + i : NULL);
                move_patches(ADD_TO_FLOATS, in, in->operand[0].data, s->start + i, few, (Range){j, j + columns}, sums);
            }
        }
    }
}

// out = function(the gradient of the images, other), where out is contiguous. Parts share fixed groups of images, since
// the order of an element's terms depends on where its band begins.
// Operands: out, gradient of the result, weights (channels by terms), nothing, offsets, other (optional).
OUTLINE void convolve_to_input(const Instruction *in, Part part) {
    Scratch *s = (Scratch *)part.workspace;
    const int64_t positions = in->shape[1], size = in->operand[0].stride[0];
    const int64_t group = positions < BAND ? BAND / positions : 1;
    const Matrix out = {in->operand[0].data, size, 1}, other = {in->operand[5].data, size, 1};
    const Matrix gradient = {in->operand[1].data, in->shape[2], 1};
    const Range mine = share(part, in->shape[0], group);
    for (int64_t n = mine.start, images; n < mine.stop; n += images) {
        images = smaller(group, mine.stop - n);
        memset(element(out, n, 0), 0, images * size * sizeof(float));
        for (int64_t top = n * positions, stop = top + images * positions; top < stop; top += BAND) {
            locate_patches(in, in->operand, top, smaller(BAND, stop - top), s->start);
            add_to_patches(in, corner(gradient, top, 0), smaller(BAND, stop - top), s);
        }
        if (in->function != MAP_copy) apply_to_rows(in->function, corner(out, n, 0), corner(other, n, 0), images, size);
    }
}

// out = (the gradient, transposed) patches. Parts share the columns.
// Operands: out (channels by terms), images, gradient of the result, nothing, offsets.
OUTLINE void convolve_to_weight(const Instruction *in, Part part) {
    Scratch *s = (Scratch *)part.workspace;
    const int64_t patches = in->shape[0] * in->shape[1], channels = in->shape[2], terms = in->shape[3];
    const Matrix out = {in->operand[0].data, terms, 1}, gradient = {in->operand[2].data, 1, channels};
    const Range mine = share(part, terms, UNIT);
    for (int64_t k = 0, depth; k < patches && mine.start < mine.stop; k += depth) {
        depth = smaller(TERMS, patches - k);
        locate_patches(in, in->operand + 1, k, depth, s->start);
        for (int64_t i = 0, rows; i < channels; i += rows) {
            rows = smaller(BAND, channels - i);
            const Matrix a = scan(corner(gradient, i, k), rows, depth, s->copy, s->nonzero);
            for (int64_t j = mine.start, columns; j < mine.stop; j += columns) {
                columns = strip_from(j, mine.stop).stop - j;
                const Matrix sums = corner(out, i, j), addend = k ? sums : (Matrix){0};
                const Matrix piece =
                    read_patches(in, s->start, depth, (Range){j, j + columns}, whole_units(columns), s->piece);
                multiply_piece((Product){sums, a, piece, addend, {0}, rows, columns, depth, MAP_copy},
                               may_skip_zeros(piece, depth) ? s->nonzero : NULL);
            }
        }
    }
}
