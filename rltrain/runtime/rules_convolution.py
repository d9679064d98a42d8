"""Rules for convolutions in one or two dimensions, and a pass that prepares the calls around them.

lowering.py says what a rule is. The kernels are in csrc/convolution.h, and work with the channels last.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from rltrain.runtime.instructions import Builder, Instruction, Rule, literal, need
from rltrain.runtime.trace import Call, map_arguments, schema_of
from rltrain.runtime.views import Buffer, Shape, View, coalesce, contiguous_strides

aten = torch.ops.aten

_IMAGES_AT = {aten.convolution.default: 0, aten.convolution_backward.default: 1}  # among the arguments
_ANY_LAYOUT = ("convolution", "convolution_backward", "max_pool2d_with_indices", "max_pool2d_with_indices_backward")
_SHORTEST_RUN = 8  # of neighbouring terms. With fewer, it pays to copy the images with their channels last


class _Window(NamedTuple):
    """How a kernel moves over images. Each field has a number for each side."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @classmethod
    def of(cls, weight: View, *settings: Sequence[int]) -> "_Window":
        size = weight.shape[2:]
        return cls(size, *([*setting] * (len(size) // len(setting)) for setting in settings))

    def padded(self, shape: Shape) -> Shape:
        return (*shape[:2], *(side + 2 * pad for side, pad in zip(shape[2:], self.padding, strict=True)))

    def inside(self, padded: View) -> View:
        for dim, pad in enumerate(self.padding, 2):
            padded = padded.narrow(dim, pad, padded.shape[dim] - 2 * pad)
        return padded


class _Patches:
    """What the window covers of padded images, at each position. Its terms are in the order of the images' memory."""

    def __init__(self, images: View, window: _Window, result: Shape) -> None:
        sizes, steps = (images.shape[1], *window.size), images.strides[2:]
        strides = (images.strides[1], *(step * gap for step, gap in zip(steps, window.dilation, strict=True)))
        order = sorted(range(len(sizes)), key=lambda dim: -strides[dim])
        self.images, self.order = images, [dim + 1 for dim in order]  # as dimensions of the weight
        self.shape = (result[0], math.prod(result[2:]), result[1], math.prod(sizes))
        self._terms = [(sizes[dim], strides[dim]) for dim in order if sizes[dim] > 1]
        self._positions = [(n, step * jump) for n, step, jump in zip(result[2:], steps, window.stride, strict=True)]
        self.run = 1
        for size, stride in reversed(self._terms):
            if stride != self.run:
                break
            self.run *= size

    def emit(self, b: Builder, kernel: str, out: View, first: View, second: View, bias: View | None = None) -> None:
        offsets = literal(torch.tensor(_offsets(self._positions) + _offsets(self._terms), device="cpu"))
        b.emit(Instruction(kernel, self.shape, [out, first, second, bias, offsets, None], numbers=[self.run]))


def _offsets(dims: Sequence[tuple[int, int]]) -> list[int]:
    """Of each element, in dimensions of these sizes and strides."""
    offsets = [0]
    for size, stride in dims:
        offsets = [start + index * stride for start in offsets for index in range(size)]
    return offsets


def _channels_last(x: View) -> View:
    return x.permute([0, *range(2, len(x.shape)), 1])


def _with_channels_last(x: View) -> View:
    """A contiguous tensor's memory, laid out anew."""
    batch, *sides, channel = contiguous_strides(_channels_last(x).shape)
    return x.strided(x.shape, (batch, channel, *sides))


def _copy(b: Builder, x: View, out: View) -> View:
    """As `Builder.copy`, but several times as fast for floats whose innermost dimension changes."""
    order = sorted(range(len(out.shape)), key=lambda dim: -out.strides[dim])
    to, source = coalesce([out.permute(order), x.permute(order)], 3) or (out, out)
    if x.dtype == torch.float32 and source != to and to.strides[2] == 1 and 1 in source.strides[:2]:
        order = [0, 1, 2] if source.strides[1] == 1 else [1, 0, 2]
        b.emit(Instruction("transpose", to.permute(order).shape, [to.permute(order), source.permute(order)]))
    else:
        b.copy(x, out)
    return out


def _dense(b: Builder, x: View) -> View:
    return x if x.contiguous else _copy(b, x, b.temporary(x.shape))


def _scaled(b: Builder, x: View, scale: float) -> View:
    return x if scale == 1 else b.map("mul", x, scale)


@contextmanager
def _writing(b: Builder, out: View) -> Iterator[View]:
    """A contiguous place for the values of `out`."""
    place = out if out.contiguous else b.temporary(out.shape)
    yield place.strided(place.shape, contiguous_strides(place.shape))
    _copy(b, place, out)


def _patches_of(b: Builder, x: View, window: _Window, result: Shape) -> _Patches:
    patches = _Patches(x, window, result)
    if not any(window.padding) and (patches.run >= _SHORTEST_RUN or _channels_last(x).contiguous):
        return patches
    images = _with_channels_last(b.temporary(window.padded(x.shape)))
    if any(window.padding):
        b.copy(0, images)
    _copy(b, x, window.inside(images))
    return _Patches(images, window, result)


def _has_kernel(x: View, weight: View, transposed: bool, groups: int) -> bool:
    plain = groups == 1 and not transposed and len(x.shape) == len(weight.shape) <= 4
    return plain and weight.dtype == torch.float32 and x.size > 0 and weight.size > 0


def _convolution(b: Builder, out: View, x: View, weight: View, bias: Any, *settings: Any, scale: float = 1) -> None:
    stride, padding, dilation, transposed, _, groups = settings
    need(_has_kernel(x, weight, transposed, groups) and not any(out.overlaps(y) for y in (x, weight, bias) if y))
    patches = _patches_of(b, x, _Window.of(weight, stride, padding, dilation), out.shape)
    weights, bias = _scaled(b, _dense(b, weight.permute([*patches.order, 0])), scale), bias and _dense(b, bias)
    with _writing(b, _channels_last(out)) as result:
        patches.emit(b, "convolve", result, patches.images, weights, bias)


def _convolution_backward(
    b: Builder, outs: list[Any], grad: View, x: View, weight: View, *settings: Any, scale: float = 1
) -> None:
    _, stride, padding, dilation, transposed, _, groups, _ = settings
    need(_has_kernel(x, weight, transposed, groups))
    x_grad, weight_grad, bias_grad = outs
    window, rows = _Window.of(weight, stride, padding, dilation), _dense(b, _channels_last(grad))
    if bias_grad:
        b.reduce("sum", rows, range(len(rows.shape) - 1), bias_grad)
    if weight_grad:
        patches = _patches_of(b, x, window, grad.shape)
        place = weight_grad.permute([0, *patches.order])
        patches.emit(b, "convolve_to_weight", sums := b.temporary(place.shape), patches.images, rows)
        _copy(b, _scaled(b, sums, scale), place)
    if x_grad:
        direct = _channels_last(x_grad).contiguous and not any(window.padding)
        padded = _with_channels_last(x_grad if direct else b.temporary(window.padded(x.shape)))
        patches = _Patches(padded, window, grad.shape)
        weights = _dense(b, weight.permute([0, *patches.order]))
        patches.emit(b, "convolve_to_input", _channels_last(padded), rows, weights)
        if not direct:
            _copy(b, window.inside(padded), x_grad)


RULES: dict[str, Rule] = {"convolution": _convolution, "convolution_backward": _convolution_backward}


def prepare(calls: Sequence[Call]) -> Sequence[Call]:
    """Calls with the same effect, whose convolutions need fewer copies."""
    if not any(map(_is_covered, calls)):
        return calls
    return _put_channels_last(list(_read_bytes(calls)))


def _is_covered(call: Call) -> bool:
    if (at := _IMAGES_AT.get(call.op)) is None:
        return False
    return _has_kernel(call.args[at], call.args[at + 1], call.args[at + 6], call.args[at + 8])


class _Scaled(NamedTuple):
    """Floats that are some bytes times a number."""

    floats: View
    source: View
    scale: float


def _read_bytes(calls: Sequence[Call]) -> Iterator[Call]:
    """Let a convolution of `images / 255` read the uint8 images themselves, and scale its weights instead."""
    known: dict[Buffer, _Scaled] = {}

    def as_bytes(x: View) -> _Scaled | None:
        if x.dtype == torch.uint8:
            return _Scaled(x, x, 1)
        if not (found := known.get(x.buffer)) or x == found.floats:
            return found
        floats, source, scale = found
        if x.dtype != floats.dtype or (floats.shape, floats.strides) != (source.shape, source.strides):
            return None
        return _Scaled(x, source.strided(x.shape, x.strides, x.offset - floats.offset), scale)

    for call in calls:
        if _is_covered(call) and (found := as_bytes(call.args[at := _IMAGES_AT[call.op]])):
            args = [*call.args[:at], found.source, *call.args[at + 1 :]]
            yield replace(call, args=args, kwargs={"scale": found.scale})
        else:
            yield call
        written = {view.buffer for view in call.writes}
        known = {buffer: each for buffer, each in known.items() if not written & {buffer, each.source.buffer}}
        if (factor := _factor(call)) and (found := as_bytes(call.args[0])):
            known[call.writes[0].buffer] = _Scaled(call.writes[0], found.source, found.scale * factor)


def _factor(call: Call) -> float | None:
    """The number by which the call multiplies a tensor, if that is all it does to make new float32 values."""
    if call.op not in (aten._to_copy.default, aten.mul.Tensor, aten.div.Tensor):
        return None
    x, number, *_ = *call.args, 1
    if not (isinstance(x, View) and call.writes[0].dtype == torch.float32 and isinstance(number, int | float)):
        return None
    if not 1e-6 < abs(number) < 1e6:  # it might take the weights out of the range of floats
        return None
    return 1 / number if call.name == "div" else number


def _put_channels_last(calls: Sequence[Call]) -> list[Call]:
    """A temporary may have any layout if it is only ever used whole, by calls whose results do not depend on that."""
    shapes = {view.shape for call in calls if _is_covered(call) for view in _feature_maps(call)}
    seen: dict[Buffer, View] = {}
    fixed: set[Buffer] = set()
    groups: list[set[Buffer]] = []  # each is fastest in a single layout
    for call in calls:
        element_wise = torch.Tag.pointwise in call.op.tags and not schema_of(call.op).is_random
        for view in call.views:
            if not (element_wise or call.name in _ANY_LAYOUT) or seen.setdefault(view.buffer, view) != view:
                fixed.add(view.buffer)
        if element_wise:
            groups.append({view.buffer for view in call.views if view.shape in shapes})
    free = {x.buffer for x in seen.values() if x.buffer.temporary and x.contiguous and x.shape in shapes} - fixed
    while mixed := [group for group in groups if group & free and group - free]:
        free.difference_update(*mixed)

    def moved(value: Any) -> Any:
        return _with_channels_last(value) if isinstance(value, View) and value.buffer in free else value

    fields = ("args", "kwargs", "results", "writes")
    return [replace(call, **{name: map_arguments(getattr(call, name), moved) for name in fields}) for call in calls]


def _feature_maps(call: Call) -> list[View]:
    return call.args[:2] if _IMAGES_AT[call.op] else [call.args[0], *call.writes]
