"""The one block of memory that a program's temporaries share."""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Sequence

import torch

from rltrain.runtime.instructions import MAPS, Instruction, Operation
from rltrain.runtime.views import Buffer

_ALIGNMENT = 64  # a cache line, and what torch gives its own tensors
_WORTH_RELEASING = 4 << 20  # bytes


class Arena:
    def __init__(self, operations: Sequence[Operation]) -> None:
        places = place_temporaries(operations)
        size = max((place.stop for place in places.values()), default=0)
        self._memory = mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE)  # it may not be empty
        whole = torch.frombuffer(self._memory, dtype=torch.uint8).untyped_storage()
        self.storages = {buffer: whole[place.start : place.stop] for buffer, place in places.items()}

    def release(self) -> None:
        """Give a large arena's pages back to the system until the next replay, and those that malloc keeps free."""
        if len(self._memory) >= _WORTH_RELEASING:
            self._memory.madvise(mmap.MADV_DONTNEED)
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
                trim(ctypes.c_size_t(0))


def place_temporaries(operations: Sequence[Operation]) -> dict[Buffer, range]:
    """Each takes the place of an input that it outlives, or else the lowest free one, so that they stay in cache."""
    sizes: defaultdict[Buffer, int] = defaultdict(int)
    last: dict[Buffer, int] = {}
    used = [[view for view in operation.views if view.buffer.temporary] for operation in operations]
    for position, views in enumerate(used):
        for view in views:
            sizes[view.buffer] = max(sizes[view.buffer], -(-view.span.stop // _ALIGNMENT) * _ALIGNMENT)
            last[view.buffer] = position

    places: dict[Buffer, range] = {}
    edges = {0, sys.maxsize}  # where the free stretches start and stop, so taking and freeing a place are the same

    def flip(buffer: Buffer) -> None:
        edges.symmetric_difference_update({places[buffer].start} ^ {places[buffer].stop})

    for position, operation in enumerate(operations):
        buffers = dict.fromkeys(view.buffer for view in used[position])
        ending = [buffer for buffer in buffers if last[buffer] == position]
        for new in (buffer for buffer in buffers if buffer not in places):
            size = sizes[new]
            spent = [old for old in ending if old in places and sizes[old] >= size]
            spent = [old for old in spent if _may_overwrite(operation, new, old)]
            if gone := min(spent, key=lambda old: places[old].start, default=None):
                ending.remove(gone)
                flip(gone)
                start = places[gone].start
            else:
                bounds = sorted(edges)
                start = next(low for low, high in zip(bounds[::2], bounds[1::2], strict=True) if high - low >= size)
            places[new] = range(start, start + size)
            flip(new)
        for buffer in ending:
            flip(buffer)
    return places


def _may_overwrite(operation: Operation, new: Buffer, old: Buffer) -> bool:
    """Whether it reads each element of `old` only to write the one at the same place in `new`."""
    if not (isinstance(operation, Instruction) and operation.kernel in MAPS):
        return False
    out, *inputs = operation.views
    layouts = {(x.dtype, x.strides, x.offset) for x in (out, *inputs) if x.buffer in (new, old)}
    return out.buffer == new and len(layouts) == 1
