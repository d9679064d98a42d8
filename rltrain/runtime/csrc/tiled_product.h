// A product by tiles. A block of b is packed into panels that stay in the L2 cache; a few rows of a, in L1, sweep
// across.
#pragma once

#include "product.h"

#define TILE_ROWS 6
#define PANEL (TILE_VECTORS * LANES)  // the columns of a tile
#define BLOCK_FLOATS (32 * 1024)
#define FEW_ROWS (4 * TILE_ROWS)

_Static_assert(BLOCK_FLOATS + TILE_ROWS * DEPTH <= WORKSPACE_FLOATS, "the workspace holds a block and a few rows");

OUTLINE void pack_panel(Matrix b, int64_t depth, int64_t columns, float *to) { pack(PANEL, b, depth, columns, to); }

// The sums of one tile stay in registers: `rows` and `vectors` are constants wherever this is inlined.
INLINE void multiply_tile(int rows, int vectors, const Product *p, int64_t top, int64_t left, Matrix a, Matrix b) {
    vec sum[TILE_ROWS][TILE_VECTORS];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++) sum[i][j] = splat(0);
#pragma GCC unroll 2
    for (int64_t k = p->depth; k > 0; k--, a.data += a.across, b.data += b.down)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < vectors; j++) sum[i][j] += a.data[i * a.down] * load(b.data + j * LANES);
    finish(rows, vectors, sum[0], TILE_VECTORS, p, top, left);
}

// Rows of a large transposed matrix would evict each other from the L1 cache, so they are gathered first.
INLINE Matrix pack_rows(int rows, const Product *p, int64_t top, float *spare) {
    const Matrix a = {element(p->a, top, 0), p->a.down, p->a.across};
    if (a.down != 1 || a.across * p->depth <= 4096 || rows < TILE_ROWS || p->columns <= PANEL) return a;
    for (int64_t k = 0; k < p->depth; k++) memcpy(spare + k * TILE_ROWS, element(a, 0, k), sizeof(float[TILE_ROWS]));
    return (Matrix){spare, 1, TILE_ROWS};
}

INLINE int sweep(int rows, const Product *p, int64_t top, int64_t step, float *spare) {
    const Matrix a = pack_rows(rows, p, top, spare);
    Matrix panel = p->b;
    for (int64_t j = 0; j < p->columns; j += PANEL, panel.data += step) {
        const int64_t vectors = (smaller(PANEL, p->columns - j) + LANES - 1) / LANES;  // b may hold no more
        if (vectors == TILE_VECTORS) {
            multiply_tile(rows, TILE_VECTORS, p, top, j, a, panel);
        } else if (TILE_VECTORS > 3 && vectors == 3) {
            multiply_tile(rows, 3, p, top, j, a, panel);
        } else if (TILE_VECTORS > 2 && vectors == 2) {
            multiply_tile(rows, 2, p, top, j, a, panel);
        } else {
            multiply_tile(rows, 1, p, top, j, a, panel);
        }
    }
    return rows;
}

// Here b is the first panel, and `step` leads to the next. It avoids leaving one or two rows over.
OUTLINE void multiply_block(const Product *restrict p, int64_t step, float *spare) {
    for (int64_t i = 0, activated = 0; i < p->rows;) {
        const int64_t left = p->rows - i;
        i += left == TILE_ROWS || left >= TILE_ROWS + 3 ? sweep(TILE_ROWS, p, i, step, spare)
             : left >= 4                                ? sweep(4, p, i, step, spare)
             : left >= 3                                ? sweep(3, p, i, step, spare)
                                                        : sweep(1, p, i, step, spare);
        if (is_immediate(p->function) || (i < p->rows && (i - activated) * p->columns < 1024)) continue;
        activate(p, activated, i);
        activated = i;
    }
}

// Packing does not pay for a block that is small, or that few rows sweep across. Returns the step between panels.
INLINE int64_t pack_block(Product *p, float *workspace) {
    bool usable = p->b.across == 1 && p->columns % PANEL == 0, small = p->depth * p->b.down <= 4096;
    if (usable && (small || p->rows <= FEW_ROWS)) return PANEL;
    for (int64_t j = 0; j < p->columns; j += PANEL)
        pack_panel(corner(p->b, 0, j), p->depth, smaller(PANEL, p->columns - j), workspace + j * p->depth);
    p->b = (Matrix){workspace, PANEL, 1};
    return PANEL * p->depth;
}

INLINE void multiply_by_tiles(Product p, float *workspace) {
    const int64_t width = BLOCK_FLOATS / smaller(DEPTH, p.depth) / PANEL * PANEL;
    for (int64_t k = 0; k < p.depth; k += DEPTH)
        for (int64_t j = 0; j < p.columns; j += width) {
            Product block = terms_of(block_of(p, (Range){0, p.rows}, (Range){j, j + width}), k, DEPTH);
            multiply_block(&block, pack_block(&block, workspace), workspace + BLOCK_FLOATS);
        }
}
