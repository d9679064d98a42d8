"""The one block of memory that a program's temporaries share."""

import ctypes
import mmap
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
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, operation in enumerate(operations):
        for view in operation.views:
            if view.buffer.temporary:
                sizes[view.buffer] = max(sizes[view.buffer], view.span.stop)
                first.setdefault(view.buffer, position)
                last[view.buffer] = position

    places: dict[Buffer, range] = {}
    alive: list[Buffer] = []
    for buffer, born in first.items():
        alive = sorted((other for other in alive if last[other] >= born), key=lambda other: places[other].start)
        start, size = 0, -(-sizes[buffer] // _ALIGNMENT) * _ALIGNMENT
        ending = [other for other in alive if last[other] == born and len(places[other]) >= size]
        if gone := next((other for other in ending if _may_overwrite(operations[born], buffer, other)), None):
            alive.remove(gone)
            start = places[gone].start
        else:
            for other in alive:
                if start + size <= places[other].start:
                    break
                start = max(start, places[other].stop)
        places[buffer] = range(start, start + size)
        alive.append(buffer)
    return places


def _may_overwrite(operation: Operation, new: Buffer, old: Buffer) -> bool:
    """Whether it reads each element of `old` only to write the one at the same place in `new`."""
    if not (isinstance(operation, Instruction) and operation.kernel in MAPS):
        return False
    out, *inputs = operation.views
    layouts = {(x.dtype, x.strides, x.offset) for x in (out, *inputs) if x.buffer in (new, old)}
    return out.buffer == new and len(layouts) == 1
