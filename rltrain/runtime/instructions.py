"""Builds instructions for the C kernels, refusing any shape, stride or type that a kernel does not handle."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_float
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from rltrain.runtime import _native
from rltrain.runtime.trace import Call, Stream
from rltrain.runtime.views import Buffer, Shape, View, coalesce, contiguous_strides

Value = View | float
Rule = Callable[..., object]
Error = Callable[[int], Exception]  # from the index that a kernel refused

WIDEST_VECTOR = 16
MAPS = ("map", "map_integers", "map_doubles")
READABLE = {getattr(torch, name) for name in _native.TYPES.split()}
WRITABLE = {torch.float32, torch.bool, torch.int64}  # from arithmetic in float32
INTEGERS = {torch.int64, torch.int32, torch.uint8}

# By kernel, the names that an instruction's `function` may have, in the order of csrc/instruction.h.
FUNCTIONS = {
    **dict.fromkeys(_native.KERNELS.split(), _native.FUNCTIONS.split()),
    "map_integers": _native.INTEGER_FUNCTIONS.split(),
    "map_doubles": _native.DOUBLE_FUNCTIONS.split(),
    **dict.fromkeys(("reduce", "reduce_wide"), (_native.REDUCTIONS + _native.WIDE_REDUCTIONS).split()),
    "draw": _native.DRAWS.split(),
    **dict.fromkeys(("recur", "recur_backward"), _native.RECURRENCES.split()),
}

_WRITTEN = {"adam": 3, "normalise": 3, "recur": 2, "recur_backward": 2, "require": 0}  # operands; the others write one

# By kernel, the product of a shape that takes a few microseconds: less is not worth handing to another thread.
_LEAST_PART = {"matmul": 200_000, "transpose": 16_384, "reduce": 16_384, "adam": 4096}
_LEAST_PART |= dict.fromkeys((*MAPS, "normalise", "normalise_backward"), 8192)
_LEAST_PART |= dict.fromkeys(("convolve", "convolve_to_input", "convolve_to_weight"), _LEAST_PART["matmul"])
_LEAST_PART |= dict.fromkeys(("recur", "recur_backward"), _LEAST_PART["matmul"])
_LEAST_SIDE = 8  # a product with a shorter side is bound by memory, and takes as long

_DRAWN_TYPES = dict.fromkeys(("uniform_floats", "normal_blocks"), torch.float32)
_DRAWN_TYPES |= dict.fromkeys(("uniform_doubles", "normal_doubles"), torch.float64)


class NoKernelError(Exception):
    """The kernels do not cover this call, so torch replays it."""


def need(condition: object) -> None:
    if not condition:
        raise NoKernelError


@dataclass(slots=True)
class Instruction:
    """One call of a kernel. The kernel's file in csrc/ says what its shape, operands and numbers mean."""

    kernel: str
    shape: Shape
    operands: Sequence[View | None]
    function: str = "copy"
    numbers: Sequence[float] = ()
    error: Error | None = None
    stream: Stream | None = None  # that it draws from

    @property
    def views(self) -> list[View]:
        return [view for view in self.operands if view]

    @property
    def writes(self) -> list[View]:
        return self.views[: _WRITTEN.get(self.kernel, 1)]

    @property
    def has_effect(self) -> bool:
        return self.error is not None or self.stream is not None

    @property
    def most_parts(self) -> int:
        """The number of threads that it has enough work for."""
        if self.kernel not in _LEAST_PART or self.error:
            return 1
        shape = self.shape
        if self.kernel == "matmul":
            shape = (shape[0], *(max(side, _LEAST_SIDE) for side in shape[1:]))
        return max(1, min(math.prod(shape) // _LEAST_PART[self.kernel], self.writes[0].size))


Operation = Instruction | Call


class Builder:
    """Collects instructions. Where `out` is optional, a method makes a temporary for its result."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.where = ""  # the line of the user's that is being built, for errors
        self.dtype = torch.float32
        self._numbers = count(-2, -1)  # apart from those of the recording and the constants

    def typed(self, dtype: torch.dtype) -> "Builder":
        """A builder of the same instructions, whose `map` and `reduce` compute in this type."""
        need(dtype in READABLE)
        other = copy.copy(self)
        other.dtype = torch.float32 if dtype == torch.bool else dtype
        return other

    def temporary(self, shape: Shape, dtype: torch.dtype | None = None) -> View:
        return View(Buffer(next(self._numbers)), dtype or self.dtype, shape, contiguous_strides(shape))

    def map(self, function: str, *values: Value, out: View | None = None, error: Error | None = None) -> View:
        """One of the element-wise functions of csrc/instruction.h, with broadcasting."""
        kernel = "map_integers" if self.dtype in INTEGERS else "map" if self.dtype == torch.float32 else "map_doubles"
        inputs = [value if isinstance(value, View) else self._number(value) for value in values]
        out = out or self.temporary(np.broadcast_shapes(*(x.shape for x in inputs)))
        need(function in FUNCTIONS[kernel] and all(x.dtype in READABLE for x in (out, *inputs)))
        need(kernel != "map" or function == "copy" or out.dtype in WRITABLE)
        need(kernel != "map_integers" or not any(x.dtype.is_floating_point for x in inputs))
        outermost_first = _outermost_first(out)
        operands = _fit([x.expand(out.shape).permute(outermost_first) for x in (out, *inputs)], _native.RANK)
        need(all(x == operands[0] or self._apart(out, x) for x in operands[1:]))
        self.emit(Instruction(kernel, operands[0].shape, operands, function, error=error))
        return out

    def copy(self, value: Value, out: View) -> None:
        """Copy or fill, converting the type."""
        if not isinstance(value, View):
            value = constant(value, out.dtype)
        if value == out:
            return
        # A gather moves bytes of any type, but it fills slowly, and has one dimension less.
        suits_a_map = value.size == 1 or not coalesce([out, value.expand(out.shape)], _native.RANK - 1)
        if value.dtype == out.dtype != torch.float32 and not (suits_a_map and out.dtype in READABLE):
            source = value.expand(out.shape).unsqueeze(0)
            self._move("gather", out.unsqueeze(0), source, constant(0, torch.int64), None)
        else:
            exact = value.dtype in (torch.float32, torch.bool, torch.uint8) or out.dtype == torch.float32
            self.typed(torch.float32 if exact else value.dtype).map("copy", value, out=out)

    def cast(self, x: View, dtype: torch.dtype) -> View:
        if x.dtype == dtype:
            return x
        self.copy(x, converted := self.temporary(x.shape, dtype))
        return converted

    def reduce(self, reduction: str, x: View, dims: Iterable[int], out: View | None = None) -> View:
        """Reduce over some dimensions. `out` may have them, with a size of 1, or lack them; a new result has them."""
        dims = sorted(dims)
        kept = [dim for dim in range(len(x.shape)) if dim not in dims]
        dtype = torch.int64 if "arg" in reduction else self.dtype
        out = out or self.temporary(tuple(1 if dim in dims else size for dim, size in enumerate(x.shape)), dtype)
        need(x.dtype == self.dtype and out.dtype == dtype and x.dtype in (torch.float32, torch.float64, torch.int64))
        kernel = "reduce" if x.dtype == torch.float32 else "reduce_wide"
        if kernel == "reduce_wide" and reduction == "sum_squares":
            return self.reduce("sum", self.map("mul", x, x), dims, out)
        need(kernel == "reduce_wide" or reduction in _native.REDUCTIONS.split())
        target = out.permute(kept) if len(out.shape) == len(x.shape) else out
        need(target.shape == x.permute(kept).shape and not out.overlaps(x))
        if not (lines := coalesce([x.permute(dims)], 1)):  # the reduced elements are not evenly spaced
            dense = self.map("copy", x.permute(kept + dims))
            self.reduce(reduction, dense, range(len(kept), len(x.shape)), target)
            return out
        (length,), (step,) = lines[0].shape, lines[0].strides
        target, starts = _fit([target, x.permute(kept)], 2)
        shape = (starts.shape[0], length, starts.shape[1])
        source = starts.strided(shape, (starts.strides[0], step, starts.strides[1]))
        self.emit(Instruction(kernel, shape, [target.unsqueeze(1), source], reduction))
        return out

    def cumsum(self, x: View, dim: int) -> View:
        need(x.dtype == self.dtype and x.dtype in (torch.float64, torch.int64) and x.shape)
        out, length = self.temporary(x.shape), x.shape[dim]
        operands = [
            start.strided((start.shape[0], length, start.shape[1]), (start.strides[0], step, start.strides[1]))
            for start, step in zip(
                _fit([out.select(dim, 0), x.select(dim, 0)], 2), (out.strides[dim], x.strides[dim]), strict=True
            )
        ]
        self.emit(Instruction("reduce_wide", operands[0].shape, operands, "cumsum"))
        return out

    def draw(self, distribution: str, out: View, stream: Stream | None, *numbers: float) -> View:
        """Fill `out`, in the order of its memory, from one of the DRAWS of csrc/instruction.h."""
        need(all(isinstance(number, int | float) for number in numbers))
        stream = stream or Stream.of(torch.default_generator)
        state = View(Buffer(-1, address=stream.identity), torch.uint8, (_native.GENERATOR_BYTES,), (1,))
        dtype = _DRAWN_TYPES.get(distribution, torch.int64)
        place = out.permute(_outermost_first(out))
        need(all(stride or size == 1 for size, stride in zip(out.shape, out.strides, strict=True)))
        drawn = place if place.contiguous and place.dtype == dtype else self.temporary(place.shape, dtype)
        operands = [drawn.strided((out.size,), (1,)), state]
        self.emit(Instruction("draw", (out.size,), operands, distribution, numbers, stream=stream))
        self.copy(drawn, place)
        return out

    def matmul(self, a: View, b: View, out: View, addend: View | None = None) -> None:
        """out = a @ b + addend, for matrices or batches of them."""
        operands = [out, a, b, *([addend.expand(out.shape)] if addend else [])]
        need(all(x.dtype == torch.float32 for x in operands))
        need(not out.overlaps(a) and not out.overlaps(b) and all(x == out or not x.overlaps(out) for x in operands[3:]))
        out, a, b, *addends = [x if len(x.shape) == 3 else x.unsqueeze(0) for x in operands]
        (batch, rows, columns), depth = out.shape, a.shape[2]
        need(a.shape == (batch, rows, depth) and b.shape == (batch, depth, columns))
        if depth == 0:
            self.map("copy", addends[0] if addends else 0, out=out)
            return
        # Vectors run along the columns. If there are few, the transposed product fills them better.
        if columns < rows and (columns <= 2 or (a.strides[1] == 1 and columns % WIDEST_VECTOR)):
            out, a, b, *addends = [x.permute((0, 2, 1)) for x in (out, b, a, *addends)]
        addend = addends[0] if addends else None
        self.emit(Instruction("matmul", (*out.shape, depth), [out, a, b, addend, None]))

    def normalise(self, outs: Sequence[View], x: View, width: int, affine: Sequence[View | None], eps: float) -> None:
        """Layer norm over rows of `width`. `outs` are the result and the rows' means and scales."""
        sizes = x.size, x.size // width, x.size // width, x.size, width, width
        self._by_rows("normalise", outs, [x, *affine], sizes, [eps])

    def normalise_backward(self, out: View, inputs: Sequence[View | None], width: int) -> None:
        """The gradient of x, from that of the result, x, the rows' means and scales, and the weight."""
        sizes = out.size, out.size, out.size, out.size // width, out.size // width, width
        self._by_rows("normalise_backward", [out], inputs, sizes)

    def gather(self, x: View, dim: int, index: View, out: View, error: Error, wrap: bool = False) -> None:
        """As torch.gather. With `wrap`, negative indices count from the end."""
        self._move("gather", out.unsqueeze(0), _indexed(x, dim, out.shape), index, error, wrap)

    def scatter(
        self, x: View, dim: int, index: View, out: View, error: Error, add: bool = False, wrap: bool = False
    ) -> None:
        """As out.scatter_ or out.scatter_add_, with x of the same shape as the index."""
        need(not add or out.dtype in (torch.float32, torch.float64, torch.int64))
        self._move("scatter_add" if add else "scatter", _indexed(out, dim, x.shape), x.unsqueeze(0), index, error, wrap)

    def adam(self, tensors: Sequence[View], step: View, rate: Value, numbers: Sequence[float]) -> None:
        """Update a parameter and its two moving averages from a gradient, given in that order."""
        scalars = [step, rate if isinstance(rate, View) else constant(rate)]
        need(all(x.dtype == torch.float32 for x in (*tensors, *scalars)) and all(x.size == 1 for x in scalars))
        need(all(x.shape == tensors[0].shape for x in tensors))
        outermost_first = _outermost_first(tensors[0])
        operands = [*_fit([x.permute(outermost_first) for x in tensors], 1), *scalars]
        need(all(x.contiguous for x in operands))
        need(not any(x.overlaps(y) for i, x in enumerate(operands[:3]) for y in operands[i + 1 :]))
        self.emit(Instruction("adam", (tensors[0].size,), [*operands, None], numbers=numbers))

    def require(self, condition: View, error: Error) -> None:
        need(condition.dtype == torch.bool and condition.size == 1)
        self.emit(Instruction("require", (), [condition], error=error))

    def _apart(self, out: View, x: View) -> bool:
        return not out.overlaps(x) or out.interleaves(x)

    def _number(self, value: float) -> View:
        if self.dtype not in INTEGERS:
            return constant(value, self.dtype)
        need(isinstance(value, int) and torch.iinfo(self.dtype).min <= value <= torch.iinfo(self.dtype).max)
        return constant(value, torch.int64)

    def _by_rows(
        self,
        kernel: str,
        outs: Sequence[View],
        inputs: Sequence[View | None],
        sizes: Shape,
        numbers: Sequence[float] = (),
    ) -> None:
        """The last of `sizes`, which the operands must have, is the width of a row."""
        need(all(x.dtype == torch.float32 for x in (*outs, *inputs) if x) and all(out.contiguous for out in outs))
        operands = [*outs, *(self.map("copy", x) if x and not x.contiguous else x for x in inputs)]
        need(all(x.size == size for x, size in zip(operands, sizes, strict=True) if x))
        need(not any(out.overlaps(x) for i, out in enumerate(outs) for x in operands[i + 1 :] if x))
        flat = [x and x.strided((x.size,), (1,)) for x in operands]
        self.emit(Instruction(kernel, (sizes[0] // sizes[-1], sizes[-1]), flat, numbers=numbers))

    def _move(self, kernel: str, out: View, x: View, index: View, error: Error | None, wrap: bool = False) -> None:
        """`out` and `x` lead with the indexed dimension, which has a size of 1 in the one that is not indexed."""
        need(x.dtype == out.dtype and index.dtype == torch.int64 and self._apart(out, x) and not out.overlaps(index))
        shape, limit = out.shape[1:], (x if kernel == "gather" else out).shape[0]
        need(x.shape[1:] == shape and limit > 0)
        leading = [out, x, index.expand(shape).unsqueeze(0)]
        rest = _fit([view.select(0, 0) for view in leading], _native.RANK - 1)
        operands = [
            view.strided((first.shape[0], *view.shape), (first.strides[0], *view.strides))
            for first, view in zip(leading, rest, strict=True)
        ]
        self.emit(Instruction(kernel, (limit, *rest[0].shape), operands, numbers=[wrap], error=error))

    def emit(self, instruction: Instruction) -> None:
        if instruction.views[0].size:
            self.instructions.append(instruction)


def constant(value: float, dtype: torch.dtype = torch.float32) -> View:
    need(isinstance(value, int | float))
    if dtype == torch.float32:
        return View(Buffer(-1, content=bytes(c_float(value))), dtype, (), ())
    return literal(torch.full((), value, dtype=dtype, device="cpu"))


def literal(values: torch.Tensor) -> View:
    content = values.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return View(Buffer(-1, content=content), values.dtype, tuple(values.shape), contiguous_strides(values.shape))


def _outermost_first(x: View) -> list[int]:
    return sorted(range(len(x.shape)), key=lambda dim: -x.strides[dim])


def _fit(views: Sequence[View], rank: int) -> list[View]:
    if fitted := coalesce(views, rank):
        return fitted
    raise NoKernelError


def _indexed(x: View, dim: int, shape: Shape) -> View:
    """The elements of x that indices of this shape can choose along `dim`, with the choice as a leading dimension."""
    need(len(shape) == len(x.shape) > 0)
    dim %= len(shape)
    strides = [0 if other == dim else stride for other, stride in enumerate(x.strides)]
    return x.strided((x.shape[dim], *shape), (x.strides[dim], *strides))
