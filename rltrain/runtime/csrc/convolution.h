// A convolution and its two gradients, as products with the matrix of patches, which has a row for each position of
// the window in each image and a column for each term of the window. It exists only as small pieces, in the L1 cache.
//
// Shape: images, positions, channels of the result, terms. Number: the length of a run, which is terms side by side.
// Operand 4 lists where each position begins in an image, and then how far from there each term lies.
// An image is float32 or uint8. Weights and results are contiguous matrices.
//
// Terms are summed TERMS at a time, in order, whether or not zeros are skipped. So parts may choose differently.
#pragma once

#include "sparse_product.h"
#include "tiled_product.h"

typedef struct {
    float piece[TERMS * WIDEST], patches[FEW_ROWS * (WIDEST > TERMS ? WIDEST : TERMS)];
    float copy[BAND * TERMS], gradient[TERMS * BAND];
    uint64_t nonzero[BAND];
    int64_t start[BAND], row[BAND + 1];  // of the patches at hand: where each begins, and its first row in the matrix
} __attribute__((may_alias)) Scratch;

_Static_assert(sizeof(Scratch) <= sizeof(float[WORKSPACE_FLOATS]), "it lies in the workspace");

INLINE uint64_t difference(const char *a, const char *b) {
    uint64_t x, y;
    memcpy(&x, a, 8), memcpy(&y, b, 8);
    return x ^ y;
}

// For runs of `size` bytes.
INLINE bool same_runs(const Instruction *in, const char *a, const char *b, int64_t size) {
    const int64_t *offset = (const int64_t *)in->operand[4].data + in->shape[1], run = in->number[0];
    for (int64_t k = 0; k < in->shape[3]; k += run) {
        const int64_t at = offset[k] * in->operand[1].item_size, last = at + size - 8;
        uint64_t differ = size < 8 ? memcmp(a + at, b + at, size) != 0 : difference(a + last, b + last);
        for (int64_t i = at; i < last; i += 8) differ |= difference(a + i, b + i);
        if (differ) return false;
    }
    return true;
}

// Whether the patches that begin at two places in operand 1 hold the same bits.
INLINE bool same_patches(const Instruction *in, int64_t one, int64_t other) {
    const int64_t item = in->operand[1].item_size, size = in->number[0] * item;
    const char *a = (char *)in->operand[1].data + one * item, *b = (char *)in->operand[1].data + other * item;
    if (size == 8) return same_runs(in, a, b, 8);  // the same call, but compiled into one comparison a run
    return same_runs(in, a, b, size);
}

// Finds at most `most` patches, from the first of these rows on, and returns how many. With `merge`, one that equals
// the patch before it does not count: in the flat background of a game, most do.
OUTLINE int64_t find_patches(const Instruction *in, int64_t image_step, Range rows, int64_t most, bool merge,
                             Scratch *restrict s) {
    const int64_t *offset = in->operand[4].data, positions = in->shape[1];
    int64_t count = 0, row = rows.start;
    rows.stop = smaller(rows.stop, row + 16 * most);  // a longer sum of gradients would lose digits
    for (int64_t image = row / positions, position = row % positions; row < rows.stop && count < most; row++) {
        const int64_t start = image * image_step + offset[position];
        if (!(merge && count && same_patches(in, s->start[count - 1], start)))
            s->start[count] = start, s->row[count++] = row;
        if (++position == positions) position = 0, image++;
    }
    s->row[count] = row;
    return count;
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

// p.out = function(the patches at hand times p.b + p.addend).
INLINE void multiply_patches(const Instruction *in, Product p, Scratch *s) {
    for (int64_t j = 0; j < p.columns; j = strip_from(j, p.columns).stop)
        for (int64_t k = 0; k < p.depth; k += TERMS) {
            Product strip = terms_of(block_of(p, (Range){0, p.rows}, strip_from(j, p.columns)), k, TERMS);
            strip.b = pack_piece(strip.b, strip.depth, strip.columns, whole_units(strip.columns), s->piece);
            const bool may_skip = may_skip_zeros(strip.b, strip.depth);
            for (int64_t i = 0; i < p.rows; i += FEW_ROWS) {
                Product few = block_of(strip, (Range){i, i + FEW_ROWS}, (Range){0, strip.columns});
                few.a = read_patches(in, s->start + i, few.rows, (Range){k, k + few.depth}, TERMS, s->patches);
                if (may_skip) scan(few.a, few.rows, TERMS, NULL, s->nonzero);
                multiply_piece(few, may_skip ? s->nonzero : NULL);
            }
        }
}

// out = function(patches weights + bias, other). Parts share the rows.
// Operands: out, images, weights (terms by channels), bias (optional), offsets, other (optional, laid out like out).
OUTLINE void convolve(const Instruction *in, Part part) {
    Scratch *s = (Scratch *)part.workspace;
    const int64_t channels = in->shape[2], terms = in->shape[3];
    const Matrix out = {in->operand[0].data, channels, 1}, weights = {in->operand[2].data, channels, 1};
    const Matrix bias = {in->operand[3].data, 0, 1}, other = {in->operand[5].data, channels, 1};
    const Product p = {out, {0}, weights, bias, other, in->shape[0] * in->shape[1], channels, terms, in->function};
    const int64_t image_step = in->operand[1].stride[0], most = BAND - BAND % FEW_ROWS;
    for (Range left = share(part, p.rows, TILE_ROWS); left.start < left.stop;) {
        const int64_t top = left.start, count = find_patches(in, image_step, left, most, !other.data, s);
        multiply_patches(in, block_of(p, (Range){top, top + count}, (Range){0, channels}), s);
        for (int64_t n = count - 1; n >= 0; n--)  // each result moves down to all the rows that it stands for
            for (int64_t row = s->row[n + 1] - 1; row >= s->row[n] && row > top + n; row--)
                memcpy(element(out, row, 0), element(out, top + n, 0), channels * sizeof(float));
        left.start = s->row[count];
    }
}

// Adds the gradient times the weights to the patches of operand 0, for at most BAND rows.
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
            const int64_t rows = find_patches(in, size, (Range){top, stop}, BAND, false, s);
            add_to_patches(in, corner(gradient, top, 0), rows, s);
        }
        if (in->function != MAP_copy) apply_to_rows(in->function, corner(out, n, 0), corner(other, n, 0), images, size);
    }
}

// For each patch at hand, the sum of its rows of the gradient. Returns these as columns.
INLINE Matrix merge_rows(Matrix gradient, int64_t count, int64_t channels, Scratch *s) {
    for (int64_t n = 0; n < count; n++)
        for (int64_t j = 0; j < channels; j += LANES) {
            const int64_t lanes = smaller(LANES, channels - j);
            vec sum = splat(0);
            for (int64_t i = s->row[n]; i < s->row[n + 1]; i++) sum += load_first(element(gradient, i, j), lanes);
            store(s->gradient + n * channels + j, sum);  // what overhangs is overwritten, or never read
        }
    return (Matrix){s->gradient, 1, channels};
}

// out = (the gradient, transposed) patches. Parts share the columns.
// Operands: out (channels by terms), images, gradient of the result, nothing, offsets.
OUTLINE void convolve_to_weight(const Instruction *in, Part part) {
    Scratch *s = (Scratch *)part.workspace;
    const int64_t channels = in->shape[2], terms = in->shape[3];
    const Matrix out = {in->operand[0].data, terms, 1}, gradient = {in->operand[2].data, channels, 1};
    const Range mine = share(part, terms, UNIT);
    for (int64_t top = 0; top < channels && mine.start < mine.stop; top += BAND)
        for (Range left = {0, in->shape[0] * in->shape[1]}; left.start < left.stop;) {
            const int64_t rows = smaller(BAND, channels - top);
            const int64_t depth = find_patches(in, in->operand[1].stride[0], left, TERMS, true, s);
            const Matrix a =
                scan(merge_rows(corner(gradient, 0, top), depth, rows, s), rows, depth, s->copy, s->nonzero);
            for (int64_t j = mine.start, columns; j < mine.stop; j += columns) {
                columns = strip_from(j, mine.stop).stop - j;
                const Matrix sums = corner(out, top, j), addend = left.start ? sums : (Matrix){0};
                const Matrix piece =
                    read_patches(in, s->start, depth, (Range){j, j + columns}, whole_units(columns), s->piece);
                multiply_piece((Product){sums, a, piece, addend, {0}, rows, columns, depth, MAP_copy},
                               may_skip_zeros(piece, depth) ? s->nonzero : NULL);
            }
            left.start = s->row[depth];
        }
}
