"""Tensors described without holding them: which memory, and how it is laid out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


class Buffer(NamedTuple):
    """A block of memory. With neither an address nor content it is a temporary, which a program places itself."""

    number: int
    address: int | None = None  # of the caller's storage, which outlives the step
    content: bytes | None = None  # of a constant

    @property
    def temporary(self) -> bool:
        return self.address is None and self.content is None


@dataclass(slots=True)
class View:
    """A tensor's place in a buffer. Strides and the offset count elements, as in torch."""

    buffer: Buffer
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """The bytes of the buffer from the first element to the last."""
        if 0 in self.shape:
            return range(0)
        start, item_size = self.offset, self.dtype.itemsize
        return range(start * item_size, (start + _reach(self.shape, self.strides)) * item_size)

    @property
    def contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides)

    def overlaps(self, other: "View") -> bool:
        if self.buffer != other.buffer:
            return False
        mine, theirs = self.span, other.span
        return max(mine.start, theirs.start) < min(mine.stop, theirs.stop)

    def interleaves(self, other: "View") -> bool:
        """Whether the two lie in different columns of the same rows, and so share no element."""
        row = max((stride for size, stride in zip(self.shape, self.strides, strict=True) if size > 1), default=0)
        if not row or self.dtype != other.dtype:
            return False
        mine, theirs = (
            1 + sum((size - 1) * (stride % row) for size, stride in zip(x.shape, x.strides, strict=True))
            for x in (self, other)
        )
        return mine <= (other.offset - self.offset) % row <= row - theirs

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def expand(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        new = len(shape) - len(self.shape)
        if new < 0 or any(size not in (1, wanted) for size, wanted in zip(self.shape, shape[new:], strict=True)):
            raise ValueError(f"cannot broadcast {self.shape} to {shape}")
        kept = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.strided(shape, (*[0] * new, *kept))

    def permute(self, order: Sequence[int]) -> "View":
        return self.strided([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, start * self.strides[dim])

    def select(self, dim: int, index: int) -> "View":
        dim %= len(self.shape)
        return self.narrow(dim, index, 1).permute([other for other in range(len(self.shape)) if other != dim])

    def unsqueeze(self, dim: int) -> "View":
        return self.strided((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """A real tensor with this layout."""
        with torch.inference_mode(False):  # so that it can be written in any mode
            return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


# A program asks these about the same few layouts thousands of times.
@lru_cache(1024)
def _reach(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(1024)
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, contiguous_strides(shape), strict=True))


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def coalesce(views: Sequence[View], rank: int) -> list[View] | None:
    """Views of one shape, recast in `rank` dimensions that pair up the same elements. None if they need more."""
    sizes: list[int] = []
    strides: list[list[int]] = []  # for each dimension, of each view
    for dim, size in enumerate(views[0].shape):
        if size == 1:
            continue
        inner = [view.strides[dim] for view in views]
        if sizes and strides[-1] == [stride * size for stride in inner]:
            sizes[-1] *= size
            strides[-1] = inner
        else:
            sizes.append(size)
            strides.append(inner)
    if (spare := rank - len(sizes)) < 0:
        return None
    return [
        view.strided([1] * spare + sizes, [0] * spare + [dim[i] for dim in strides]) for i, view in enumerate(views)
    ]
