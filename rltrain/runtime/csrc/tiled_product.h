// A product by tiles. A block of b is packed into panels that stay in the L2 cache; a few rows of a, in L1, sweep
// across.
#pragma once

#include "product.h"

#define TILE_ROWS 6
#define PANEL (TILE_VECTORS * LANES)  // the columns of a tile
#define BLOCK_FLOATS (32 * 1024)

_Static_assert(BLOCK_FLOATS + TILE_ROWS * DEPTH <= WORKSPACE_FLOATS, "the workspace holds a block and a few rows");

OUTLINE void pack_panel(Matrix b, int64_t depth, int64_t columns, float *to) { pack(PANEL, b, depth, columns, to); }

// The sums of one tile stay in registers: `rows` and `vectors` are constants wherever this is inlined.
INLINE void multiply_tile(int rows, int vectors, Matrix out, Matrix a, Matrix b, Matrix addend, int64_t columns,
                          int64_t depth) {
    vec sum[TILE_ROWS][TILE_VECTORS];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++) sum[i][j] = splat(0);
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++, a.data += a.across, b.data += b.down)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < vectors; j++) sum[i][j] += a.data[i * a.down] * load(b.data + j * LANES);

    if (columns == vectors * LANES && out.across == 1 && (!addend.data || addend.across == 1)) {
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < vectors; j++) {
                vec extra = addend.data ? load(addend.data + i * addend.down + j * LANES) : splat(0);
                store(out.data + i * out.down + j * LANES, sum[i][j] + extra);
            }
        return;
    }
    float spilled[TILE_ROWS][PANEL];
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++) store(spilled[i] + j * LANES, sum[i][j]);
#pragma GCC unroll 1
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 1
        for (int j = 0; j < columns; j++)
            *element(out, i, j) = spilled[i][j] + (addend.data ? *element(addend, i, j) : 0);
}

typedef struct {
    Matrix first;  // the first panel
    int64_t step;  // from one panel to the next
    int64_t depth, columns;
} Block;

INLINE void sweep(int rows, Matrix out, Matrix a, Block b, Matrix addend) {
    for (int64_t j = 0; j < b.columns; j += PANEL, b.first.data += b.step) {
        int64_t columns = smaller(PANEL, b.columns - j);
        if (columns > TILE_VECTORS / 2 * LANES) {
            multiply_tile(rows, TILE_VECTORS, corner(out, 0, j), a, b.first, corner(addend, 0, j), columns, b.depth);
        } else if (columns > LANES) {
            multiply_tile(rows, 2, corner(out, 0, j), a, b.first, corner(addend, 0, j), columns, b.depth);
        } else {
            multiply_tile(rows, 1, corner(out, 0, j), a, b.first, corner(addend, 0, j), columns, b.depth);
        }
    }
}

// Multiplies as many of the rows as one tile holds, and returns how many. It avoids leaving one or two over.
OUTLINE int multiply_rows(int64_t rows, Matrix out, Matrix a, Block b, Matrix addend) {
    if (rows == TILE_ROWS || rows >= TILE_ROWS + 3) return sweep(TILE_ROWS, out, a, b, addend), TILE_ROWS;
    if (rows >= 4) return sweep(4, out, a, b, addend), 4;
    if (rows >= 3) return sweep(3, out, a, b, addend), 3;
    return sweep(1, out, a, b, addend), 1;
}

// Packing does not pay for a block that is small, or that few rows sweep across.
INLINE Block pack_block(Matrix b, int64_t rows, int64_t depth, int64_t columns, float *workspace) {
    bool usable = b.across == 1 && columns % PANEL == 0, small = depth * b.down <= 4096;
    if (usable && (small || rows <= 4 * TILE_ROWS)) return (Block){b, PANEL, depth, columns};
    for (int64_t j = 0; j < columns; j += PANEL)
        pack_panel(corner(b, 0, j), depth, smaller(PANEL, columns - j), workspace + j * depth);
    return (Block){{workspace, PANEL, 1}, PANEL * depth, depth, columns};
}

// Rows of a large transposed matrix would evict each other from the L1 cache, so they are gathered first.
INLINE Matrix pack_rows(Matrix a, int64_t rows, Block b, float *workspace) {
    if (a.down != 1 || a.across * b.depth <= 4096 || rows < TILE_ROWS || b.columns <= PANEL) return a;
    for (int64_t k = 0; k < b.depth; k++) memcpy(workspace + k * TILE_ROWS, element(a, 0, k), sizeof(float[TILE_ROWS]));
    return (Matrix){workspace, 1, TILE_ROWS};
}

INLINE void multiply_by_tiles(Product p, float *workspace) {
    const int64_t width = BLOCK_FLOATS / smaller(DEPTH, p.depth) / PANEL * PANEL;
    for (int64_t k = 0; k < p.depth; k += DEPTH, p.addend = p.out)
        for (int64_t j = 0; j < p.columns; j += width) {
            int64_t depth = smaller(DEPTH, p.depth - k), columns = smaller(width, p.columns - j);
            Block block = pack_block(corner(p.b, k, j), p.rows, depth, columns, workspace);
            for (int64_t i = 0, done; i < p.rows; i += done) {
                Matrix slab = pack_rows(corner(p.a, i, k), p.rows - i, block, workspace + BLOCK_FLOATS);
                done = multiply_rows(p.rows - i, corner(p.out, i, j), slab, block, corner(p.addend, i, j));
                if (p.function != MAP_copy && k + DEPTH >= p.depth)
                    activate(p.function, corner(p.out, i, j), corner(p.other, i, j), done, columns);
            }
        }
}
