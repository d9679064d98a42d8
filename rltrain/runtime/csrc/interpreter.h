// The choice of a kernel. It is compiled once for each instruction set, by a file that defines RUN (its name), LANES
// (the floats in a vector), TILE_VECTORS (the width of a product's tile) and SPARSE_SHARE (see sparse_product.h).
#pragma once

#include "adam.h"
#include "convolution.h"
#include "draw.h"
#include "index.h"
#include "map.h"
#include "matmul.h"
#include "normalise.h"
#include "recurrence.h"
#include "reduce.h"
#include "wide.h"

bool RUN(const Instruction *in, Part part, int64_t *bad_index) {
    switch (in->kernel) {
        case KERNEL_map: map(in, part); break;
        case KERNEL_map_integers: return map_integers(in, part, bad_index);
        case KERNEL_map_doubles: map_doubles(in, part); break;
        case KERNEL_reduce: reduce(in, part); break;
        case KERNEL_reduce_wide: reduce_wide(in); break;
        case KERNEL_matmul: matmul(in, part); break;
        case KERNEL_transpose: transpose(in, part); break;
        case KERNEL_convolve: convolve(in, part); break;
        case KERNEL_convolve_to_input: convolve_to_input(in, part); break;
        case KERNEL_convolve_to_weight: convolve_to_weight(in, part); break;
        case KERNEL_normalise: normalise(in, part); break;
        case KERNEL_normalise_backward: normalise_backward(in, part); break;
        case KERNEL_recur:
        case KERNEL_recur_backward: recur(in, part); break;
        case KERNEL_adam: adam(in, part); break;
        case KERNEL_draw: draw(in); break;
        case KERNEL_gather:
        case KERNEL_scatter:
        case KERNEL_scatter_add: return move_by_index(in, bad_index);
        case KERNEL_require: return *(const uint8_t *)in->operand[0].data;  // a bool that must be true
    }
    return true;
}
