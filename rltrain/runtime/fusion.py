"""Joins an instruction with the one that uses its result, so that the result in between is never stored."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from rltrain.runtime.instructions import MAPS, WIDEST_VECTOR, Instruction, Operation
from rltrain.runtime.views import Buffer, View

_ACTIVATING = ("matmul", "convolve", "convolve_to_input")  # kernels that can apply a function to their result


def fuse(operations: Sequence[Operation]) -> list[Operation]:
    """The first of a pair moves down to the place of the second."""
    users: defaultdict[Buffer, list[int]] = defaultdict(list)
    for position, operation in enumerate(operations):
        for buffer in {view.buffer for view in operation.views}:
            users[buffer].append(position)

    result: list[Operation | None] = list(operations)
    for position, first in enumerate(result):
        if not isinstance(first, Instruction) or first.has_effect or not (made := first.views[0]).buffer.temporary:
            continue
        later = [user for user in users[made.buffer] if user > position]
        if not (later and isinstance(second := result[later[0]], Instruction)):
            continue
        fused = _activated(first, second) or _written_in_place(first, second) or _scaled_in_adam(first, second)
        if not fused or (len(later) > 1 and fused.writes != first.writes):
            continue
        inputs = {view.buffer for view in first.views}
        between = (operation for operation in result[position + 1 : later[0]] if operation)
        if not any(view.buffer in inputs for operation in between for view in operation.writes):
            result[position], result[later[0]] = None, fused
    return [operation for operation in result if operation]


def _activated(product: Instruction, activation: Instruction) -> Instruction | None:
    """A matrix product applies the element-wise function that follows it, while its rows are still in cache."""
    if not (product.kernel in _ACTIVATING and product.function == "copy"):
        return None
    if activation.kernel != "map" or len(activation.operands) > 3:
        return None
    matrix, (out, x, *others) = product.writes[0], activation.views
    if matrix.shape[-1] % WIDEST_VECTOR or not _same_run(matrix, x):
        return None
    if not all(view.dtype == torch.float32 and view.contiguous for view in (matrix, out, *others)):
        return None
    if any(out.overlaps(view) for view in (*product.views[1:], *others)) or any(map(matrix.overlaps, others)):
        return None

    def as_matrix(view: View) -> View:
        return view.strided(matrix.shape, matrix.strides)

    operands = [as_matrix(out), *product.operands[1:-1], as_matrix(others[0]) if others else None]
    return replace(product, operands=operands, function=activation.function)


def _written_in_place(function: Instruction, copy: Instruction) -> Instruction | None:
    """An element-wise function writes where its result would be copied to, as in `x.copy_(a + b)` or a `stack`."""
    is_copy = copy.function == "copy" and copy.kernel in (*MAPS, "gather") and not copy.error
    if not (function.kernel in MAPS and is_copy):
        return None
    (made, *inputs), (out, x, *_) = function.views, copy.views
    if out.dtype != made.dtype or not _same_run(made, x):
        return None
    out = out.strided(made.shape, made.strides) if out.contiguous else out
    if out.shape != made.shape or any(out.overlaps(view) and out != view for view in inputs):
        return None
    return replace(function, operands=[out, *inputs])


def _scaled_in_adam(scaling: Instruction, adam: Instruction) -> Instruction | None:
    """Adam multiplies its gradient by a number, which is how a gradient's norm is clipped."""
    if (scaling.kernel, scaling.function, adam.kernel) != ("map", "mul", "adam") or adam.operands[-1]:
        return None
    (made, x, factor), (*written, gradient, step, rate) = scaling.views, adam.views
    if not (_same_run(made, gradient) and x.contiguous and x.dtype == factor.dtype == torch.float32):
        return None
    if len(factor.span) > factor.dtype.itemsize or any(map(made.overlaps, (*written, step, rate))):
        return None
    if any(view.overlaps(x) or view.overlaps(factor) for view in written):
        return None
    return replace(adam, operands=[*written, x, step, rate, factor])


def _same_run(a: View, b: View) -> bool:
    """Whether both are the same stretch of memory, in the same order."""
    return a.buffer == b.buffer and a.dtype == b.dtype and a.span == b.span and a.contiguous and b.contiguous
