"""Rules that fill, copy, join and index. lowering.py says what a rule is."""

from functools import partial
from typing import Any

import numpy as np
import torch

from rltrain.runtime.instructions import Builder, Error, Rule, Value, constant, literal, need
from rltrain.runtime.views import Shape, View

_MOST_WINDOWS = 10_000  # of an unfold, since each takes an instruction


def _leave_empty(b: Builder, out: View, *_: Any, **options: Any) -> None:
    pass


def _fill_with(value: float) -> Rule:
    return lambda b, out, *_, **options: b.copy(value, out)


def _copy_last(b: Builder, out: View, *args: Any, **options: Any) -> None:
    b.copy(args[-1], out)


def _cat(b: Builder, out: View, parts: list[View], dim: int = 0) -> None:
    start = 0
    for part in parts:
        if part.size:
            b.copy(part, out.narrow(dim, start, part.shape[dim]))
            start += part.shape[dim]


def _stack(b: Builder, out: View, parts: list[View], dim: int = 0) -> None:
    for index, part in enumerate(parts):
        b.copy(part, out.select(dim, index))


def _roll(b: Builder, out: View, x: View, shifts: list[int], dims: Any = ()) -> None:
    need(x.size)
    if not dims:
        need(x.contiguous and out.contiguous)
        x, out, dims = x.strided((x.size,), (1,)), out.strided((x.size,), (1,)), [0]
    for number, (shift, dim) in enumerate(zip(shifts, dims, strict=True), 1):
        size, rolled = x.shape[dim], out if number == len(dims) else b.temporary(x.shape, x.dtype)
        _cat(b, rolled, [x.narrow(dim, size - shift % size, shift % size), x.narrow(dim, 0, size - shift % size)], dim)
        x = rolled


def _flip(b: Builder, out: View, x: View, dims: list[int]) -> None:
    need(x.shape and dims)
    for number, dim in enumerate(dims, 1):
        flipped = out if number == len(dims) else b.temporary(x.shape, x.dtype)
        _index_select(b, flipped, x, dim, literal(torch.arange(x.shape[dim], device="cpu").flip(0)))
        x = flipped


def _repeat(b: Builder, out: View, x: View, repeats: list[int]) -> None:
    x = x.expand((1,) * (len(repeats) - len(x.shape)) + x.shape)
    shape = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]  # each dimension as two
    out_strides = [step for size, stride in zip(x.shape, out.strides, strict=True) for step in (size * stride, stride)]
    b.copy(x.strided(shape, [step for stride in x.strides for step in (0, stride)]), out.strided(shape, out_strides))


def _pad(b: Builder, out: View, x: View, widths: list[int], value: float = 0) -> None:
    need(min(widths, default=0) >= 0)
    b.copy(value, out)
    for back, before in enumerate(widths[::2], 1):
        out = out.narrow(-back, before, x.shape[-back])
    b.copy(x, out)


def _select_backward(b: Builder, out: View, grad: View, shape: list[int], dim: int, index: int) -> None:
    b.copy(0, out)
    b.copy(grad, out.select(dim, index % shape[dim]))


def _slice_backward(b: Builder, out: View, grad: View, shape: list[int], dim: int, *bounds: int) -> None:
    start, _, step = slice(*bounds).indices(shape[dim])
    b.copy(0, out)
    b.copy(grad, out.narrow(dim, start, grad.shape[dim], step))


def _unfold_backward(b: Builder, out: View, grad: View, shape: list[int], dim: int, size: int, step: int) -> None:
    need(shape and out.dtype == torch.float32 and grad.shape[dim % len(shape)] <= _MOST_WINDOWS)
    dim, last = dim % len(shape), len(shape) - 1
    b.copy(0, out)
    for window in range(grad.shape[dim]):
        place = out.narrow(dim, window * step, size).permute([*range(dim), *range(dim + 1, last + 1), dim])
        b.map("add", place, grad.select(dim, window), out=place)


def _out_of_bounds(kind: type[Exception], b: Builder, x: View, dim: int) -> Error:
    need(x.shape)
    rest = f"is out of bounds for dimension {dim % len(x.shape)} with size {x.shape[dim]} ({b.where})"
    return lambda index: kind(f"index {index} {rest}")


def _along(index: View, dim: int, shape: Shape) -> View:
    """A list of indices, repeated across every dimension but one."""
    need(shape and index.shape == (shape[dim],))
    return index.strided(shape, [index.strides[0] if other == dim % len(shape) else 0 for other in range(len(shape))])


def _gather(b: Builder, out: View, x: View, dim: int, index: View, sparse_grad: bool = False) -> None:
    b.gather(x, dim, b.cast(index, torch.int64), out, _out_of_bounds(RuntimeError, b, x, dim))


def _index_select(b: Builder, out: View, x: View, dim: int, index: View) -> None:
    index = _along(b.cast(index, torch.int64), dim, out.shape)
    b.gather(x, dim, index, out, _out_of_bounds(IndexError, b, x, dim))


def _embedding(b: Builder, out: View, table: View, index: View, *_: Any) -> None:
    need(out.contiguous and index.contiguous and len(table.shape) == 2)
    rows = out.strided((index.size, table.shape[1]), (table.shape[1], 1))
    _index_select(b, rows, table, 0, index.strided((index.size,), (1,)))


def _chosen(b: Builder, x: View, indices: list[View | None]) -> tuple[View, int, View, Error]:
    """x[indices] as a gather: the tensor to gather from, the dimension, the index, and the error for a bad one."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    need(given and x.size and all(index.dtype in (torch.int64, torch.int32) for index in given.values()))
    first, b = min(given), b.typed(torch.int64)
    error = _out_of_bounds(IndexError, b, x, first)
    if len(given) == 1:
        index, limit, step = b.cast(given[first], torch.int64), x.shape[first], x.strides[first]
    else:  # the indices become one, which counts elements of the memory
        need(0 not in np.broadcast_shapes(*(index.shape for index in given.values())))
        index, limit, step = constant(0, torch.int64), 1, 1
        for dim, each in given.items():
            position = b.map("position", each, x.shape[dim], error=_out_of_bounds(IndexError, b, x, dim))
            index = b.map("add_product", index, position, x.strides[dim])
            limit += (x.shape[dim] - 1) * x.strides[dim]
    # The index's dimensions take the place of the indexed ones if those are adjacent, and else come first.
    at, rank = first if max(given) - first < len(given) else 0, len(index.shape)
    need(rank)
    sizes, strides = ([each[dim] for dim in range(len(x.shape)) if dim not in given] for each in (x.shape, x.strides))
    shape = (*sizes[:at], *index.shape, *sizes[at:])
    source = x.strided((*shape[:at], limit, *shape[at + 1 :]), (*strides[:at], step, *[0] * (rank - 1), *strides[at:]))
    return source, at, index.strided(shape, (*[0] * at, *index.strides, *[0] * (len(sizes) - at))), error


def _index(b: Builder, out: View, x: View, indices: list[View | None]) -> None:
    source, dim, index, error = _chosen(b, x, indices)
    b.gather(source, dim, index, out, error, wrap=True)


def _index_put(
    b: Builder, out: View, x: View, indices: list[View | None], values: View, accumulate: bool = False
) -> None:
    need(values.dtype == out.dtype)
    need(not any(view.overlaps(out) for view in (values, *indices) if view))
    b.copy(x, out)
    *skipped, mask = indices
    if mask and mask.dtype == torch.bool:  # one value, or one row, for all the places that it marks
        behind = len(x.shape) - len(skipped) - len(mask.shape)
        need(not any(skipped) and not accumulate and (len(values.shape) <= behind or values.size == 1))
        values = values.strided((), ()) if values.size == 1 else values
        mask = mask.strided((*mask.shape, *[1] * behind), (*mask.strides, *[0] * behind))
        b.typed(out.dtype).map("where", mask, values, out, out=out)
    else:
        target, dim, index, error = _chosen(b, out, indices)
        need(len(values.shape) <= len(index.shape))
        b.scatter(values.expand(index.shape), dim, index, target, error, accumulate, wrap=True)


def _index_copy(b: Builder, out: View, x: View, dim: int, index: View, source: View) -> None:
    need(len(source.shape) == len(x.shape))
    b.copy(x, out)
    b.scatter(source, dim, _along(index, dim, source.shape), out, _out_of_bounds(IndexError, b, x, dim))


def _scatter(b: Builder, out: View, x: View, dim: int, index: View, source: Value, *, add: bool = False) -> None:
    if isinstance(source, View):
        need(len(source.shape) == len(index.shape))
        source = source.strided(index.shape, source.strides)
    else:
        source = constant(source, out.dtype).expand(index.shape)
    b.copy(x, out)
    b.scatter(source, dim, index, out, _out_of_bounds(RuntimeError, b, x, dim), add)


def _index_add(b: Builder, out: View, x: View, dim: int, index: View, source: View) -> None:
    _scatter(b, out, x, dim, _along(index, dim, source.shape), source, add=True)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _leave_empty),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _fill_with(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _fill_with(1)),
    **dict.fromkeys(("full", "full_like", "new_full", "fill", "scalar_tensor", "clone", "_to_copy"), _copy_last),
    "copy": lambda b, out, old, x, non_blocking=False: b.copy(x, out),
    "cat": _cat,
    "stack": _stack,
    "roll": _roll,
    "flip": _flip,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "unfold_backward": _unfold_backward,
    "gather": _gather,
    "index_select": _index_select,
    "embedding": _embedding,
    "index": _index,
    "index_put": _index_put,
    "index_copy": _index_copy,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, add=True),
    "index_add": _index_add,
}
