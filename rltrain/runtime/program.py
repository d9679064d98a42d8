"""A recording made runnable: packed instructions for C, torch calls between them, and the memory that both use."""

import ctypes
import math
import struct
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from rltrain.runtime import _native, cpu
from rltrain.runtime.arena import Arena
from rltrain.runtime.cpu import Pacer
from rltrain.runtime.fusion import fuse
from rltrain.runtime.instructions import FUNCTIONS, Instruction, Operation
from rltrain.runtime.lowering import lower, remove_dead
from rltrain.runtime.trace import Call, Stream, Trace, flatten, map_arguments
from rltrain.runtime.views import Buffer, View

# The structs and enums of csrc/instruction.h.
_HEADER = struct.Struct(f"iiq{_native.RANK}q3d")
_OPERAND = struct.Struct(f"Phhi{_native.RANK}q")
_CODES = {
    name: code for names in (_native.KERNELS, _native.TYPES, _native.LAYOUTS) for code, name in enumerate(names.split())
}

Stage = Callable[[int, int], object]  # takes the threads that it may use, and the passes, which only C can repeat

_PARTS_WORTH_A_CORE = 32  # a smaller step, such as acting, would keep helpers awake to save microseconds
_WORK_BETWEEN_SIGNALS = 50_000_000  # a few milliseconds: Python handles a signal only between two calls of C
_WORK_OF_AN_INSTRUCTION = 2_000


class Program:
    """Replays a trace. It holds every storage that its instructions point into."""

    def __init__(self, trace: Trace, instruction_set: str | None = None, untouched: Collection[str] = ()) -> None:
        self.trace = trace
        self.operations = fuse(remove_dead(lower(trace.calls, untouched)))
        self._instruction_set = _native.instruction_sets().index(instruction_set or cpu.instruction_set())
        self.arena = Arena(self.operations)
        self._storages = self.arena.storages | _constants_and_generators(self.operations)
        self._storages |= {buffer: tensor.untyped_storage() for buffer, tensor in trace.tensors.items()}
        self._stages: list[Stage] = []
        for kind, group in groupby(self.operations, type):
            run: list[Any] = list(group)
            self._stages += [self._in_c(run)] if kind is Instruction else map(self._in_torch, run)
        parts = [x.most_parts for x in self.operations if isinstance(x, Instruction) and x.most_parts > 1]
        self._most_threads = max(parts, default=1)
        self._pacer = Pacer() if sum(parts) >= _PARTS_WORTH_A_CORE else None
        work = self.work + _WORK_OF_AN_INSTRUCTION * len(self.operations)
        self._most_passes = 1 if self.left_to_torch else 1 + _WORK_BETWEEN_SIGNALS // (work + 1)

    def run(self) -> None:
        if self._pacer:
            self._pacer.run(self.run_on)
        else:
            for stage in self._stages:  # as `run_on(1)`, whose call would show in the time of a small step
                stage(1, 1)

    def repeat(self, count: int) -> None:
        for done in range(0, count, self._most_passes):
            passes = min(count - done, self._most_passes)
            if self._pacer:
                self._pacer.run(partial(self.run_on, passes=passes), passes)
            else:
                self.run_on(1, passes)

    def run_on(self, threads: int, passes: int = 1) -> None:
        threads = min(threads, self._most_threads)
        for stage in self._stages:
            stage(threads, passes)

    @property
    def left_to_torch(self) -> list[str]:
        return [call.name for call in self.operations if isinstance(call, Call)]

    @property
    def work(self) -> int:
        """A rough count of the multiplications in one run."""
        return sum(math.prod(x.shape) if isinstance(x, Instruction) else _torch_work(x) for x in self.operations)

    def _in_c(self, instructions: Sequence[Instruction]) -> Stage:
        def fail(position: int, index: int) -> NoReturn:
            error = instructions[position].error
            assert error is not None
            raise error(index)

        return partial(_native.run, self._instruction_set, b"".join(map(self._pack, instructions)), fail)

    def _pack(self, instruction: Instruction) -> bytes:
        codes = _CODES[instruction.kernel], FUNCTIONS[instruction.kernel].index(instruction.function)
        shape, numbers = _pad(instruction.shape, _native.RANK), _pad(instruction.numbers, 3)
        header = _HEADER.pack(*codes, instruction.most_parts, *shape, *numbers)
        operands = _pad(instruction.operands, _native.OPERANDS)
        return header + b"".join(self._pack_operand(view) if view else bytes(_OPERAND.size) for view in operands)

    def _pack_operand(self, view: View) -> bytes:
        storage, span, item_size = self._storages[view.buffer], view.span, view.dtype.itemsize
        if span.start < 0 or span.stop > storage.nbytes() or min(view.strides, default=0) < 0:
            raise AssertionError(f"{view} reaches outside its {storage.nbytes()} bytes")
        layout = "strided"
        if view.dtype == torch.float32:
            layout = "dense" if view.contiguous else "scalar" if len(span) == item_size else "strided"
        type_code = _CODES.get(str(view.dtype).removeprefix("torch."), -1)  # moving bytes needs only the size
        address = storage.data_ptr() + span.start
        return _OPERAND.pack(address, type_code, _CODES[layout], item_size, *_pad(view.strides, _native.RANK))

    def _in_torch(self, call: Call) -> Stage:
        def real(value: Any) -> Any:
            if isinstance(value, Stream):
                return value.generator
            return value.on(self._storages[value.buffer]) if isinstance(value, View) else value

        args, kwargs, results = map_arguments([call.args, call.kwargs, call.results], real)
        inputs = {view.buffer for view in call.inputs}
        places = [(i, results[i]) for i, view in enumerate(call.results) if view and view.buffer not in inputs]
        return lambda threads, passes: _replay_call(call, args, kwargs, places)


def _replay_call(call: Call, args: list[Any], kwargs: dict[str, Any], places: list[tuple[int, Tensor]]) -> None:
    with torch.set_grad_enabled(call.grad_enabled):  # a few operations keep extra results for a backward pass
        results = flatten(call.op(*args, **kwargs))
    for index, place in places:
        if results[index].shape != place.shape:
            raise RuntimeError(
                f"{call.name} returned another shape than was recorded ({call.where}). Set runtime=eager."
            )
        place.copy_(results[index])


def _constants_and_generators(operations: Sequence[Operation]) -> dict[Buffer, torch.UntypedStorage]:
    storages = {}
    for buffer in {view.buffer for operation in operations for view in operation.views}:
        if buffer.content is not None:
            storages[buffer] = torch.from_numpy(np.frombuffer(buffer.content, np.uint8).copy()).untyped_storage()
    for state in (x.views[1] for x in operations if isinstance(x, Instruction) and x.stream):
        memory = (ctypes.c_uint8 * state.size).from_address(state.buffer.address or 0)
        storages[state.buffer] = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return storages


def _torch_work(call: Call) -> int:
    return 100_000 + 100 * sum(view.size for view in call.writes)


def _pad(values: Sequence[Any], length: int) -> tuple[Any, ...]:
    return (*values, *[0] * (length - len(values)))
