// out = function(a b + addend, other) for each matrix of a batch. Shape: batch, rows, columns, depth.
// Operands: out, a, b, addend (optional), other (optional, laid out like out).
// A function other than `copy` needs contiguous rows of whole vectors.
//
// The order in which an element's terms are summed depends on the shapes alone, so the result may be shared out freely.
#pragma once

#include "dot_product.h"
#include "sparse_product.h"
#include "tiled_product.h"

// Parts share the rows of all matrices, or else the columns of a few wide ones.
OUTLINE void matmul(const Instruction *in, Part part) {
    const Operand *x = in->operand;
    const int64_t batch = in->shape[0], rows = in->shape[1], columns = in->shape[2], depth = in->shape[3];
    Range my_rows = {0, batch * rows}, my_columns = {0, columns};
    if (batch < part.count && rows < columns) {
        my_columns = share(part, columns, 4 * UNIT);
    } else {
        my_rows = share(part, batch * rows, 1);
    }
    for (int64_t n = 0; n < batch; n++) {
        Product p = {
            matrix(x, n), matrix(x + 1, n), matrix(x + 2, n), matrix(x + 3, n), matrix(x + 4, n), rows, columns,
            depth,        in->function};
        int64_t start = my_rows.start - n * rows, stop = my_rows.stop - n * rows;
        if (start >= rows || stop <= 0 || my_columns.start == my_columns.stop) continue;
        Product mine = block_of(p, (Range){start < 0 ? 0 : start, stop}, my_columns);
        if (suits_dots(p)) {
            multiply_by_dots(&mine);
        } else if (is_sparse(p)) {
            multiply_sparse(mine, part.workspace);
        } else {
            multiply_by_tiles(mine, part.workspace);
        }
    }
}
