"""Compares a replay's results with those of the function itself, from the same state."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain.runtime.outward import rehearsing
from rltrain.runtime.recording import Recording
from rltrain.runtime.trace import flatten

# A tensor may differ by these shares of how far the step moves it, and of its size.
_SHARE_OF_CHANGE, _SHARE_OF_SIZE = 0.02, 1e-5
_FLUSHED = 1e-30  # the kernels take denormal numbers for 0
_NUDGE, _NUDGES, _MARGIN = 1e-5, 8, 4
_SATURATING = {"tanh", "sigmoid", "_softmax", "exp", "erf", "sin", "cos", "recur"}
_SATURATING |= {"randn", "randn_like", "normal"}  # which no input moves either


def replay_agrees(recording: Recording, expected: list[Tensor], replay: Callable[[], object]) -> bool:
    """``expected`` is what the recording, which has been undone, left in its ``written``. This has no effect either.

    Rounding can move a result far, as at a tie or where Adam divides a gradient of nearly 0 by its own size. So what
    differs is let pass if a nudge of the inputs, or of the results of saturating functions, moves it about as much.
    """

    def distances(run: Callable[[], object], others: dict[int, Tensor]) -> dict[int, float]:
        with _taken_back(recording, run) as written:
            return {n: _distance(other, written[n]) for n, other in others.items()}

    errors = distances(replay, dict(enumerate(expected)))
    errors = {n: x for n, x in errors.items() if x > 0 and not x <= _tolerance(recording.written[n], expected[n])}
    if not errors:
        return True
    with _taken_back(recording, replay) as written:
        found = {n: written[n].clone() for n in errors}
    generator = torch.Generator().manual_seed(0)
    rounded_otherwise = partial(_OtherRounding(generator).run, recording.function)
    for attempt in range(_NUDGES):
        if errors:
            run, unmoved = (replay, found) if attempt % 2 else (rounded_otherwise, expected)
            originals = _nudge(recording, generator)
            try:
                moved = distances(run, {n: unmoved[n] for n in errors})
            finally:
                for tensor, original in reversed(originals):
                    tensor.copy_(original)
            errors = {n: error for n, error in errors.items() if error > _MARGIN * moved[n]}
    return not errors


@contextmanager
def _taken_back(recording: Recording, run: Callable[[], object]) -> Iterator[list[Tensor]]:
    """What a run leaves in the tensors that the step writes, until the block ends."""
    try:
        with rehearsing():
            run()
        yield recording.written
    finally:
        recording.undo()


class _OtherRounding(TorchDispatchMode):
    """Where tanh is nearly 1, no nudge of its input moves it, and yet its last bit decides its whole gradient."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for x in flatten(result) if op.overloadpacket.__name__.removesuffix("_") in _SATURATING else ():
            if x.is_floating_point():
                bits = torch.randint(3, x.shape, generator=self._generator, device="cpu").to(x)
                x.mul_(1 - bits * torch.finfo(x.dtype).eps)  # towards 0, so that it stays in its range
        return result

    def run(self, function: Callable[[], None]) -> None:
        with self:
            function()


def _distance(first: Tensor, second: Tensor) -> float:
    """Infinite where only one of the two is finite."""
    first, second = _widened(first), _widened(second)
    if math.isfinite(distance := float((first - second).norm())):
        return distance
    alike = (first == second) | (first.isnan() & second.isnan())
    return float(torch.where(alike, 0, first - second).abs().nan_to_num(math.inf, math.inf).double().norm())


def _tolerance(before: Tensor, after: Tensor) -> float:
    if not (after.is_floating_point() or after.is_complex()):
        return 0.0
    before, after = (_widened(tensor).nan_to_num(0, 0, 0) for tensor in (before, after))
    change, size = _distance(before, after), _distance(torch.zeros_like(after), after)
    return _SHARE_OF_CHANGE * min(change, size or change) + _SHARE_OF_SIZE * size + _FLUSHED


def _widened(tensor: Tensor) -> Tensor:
    """In a type that has all operations."""
    return (
        tensor if tensor.dtype == torch.float32 else tensor.to(torch.cdouble if tensor.is_complex() else torch.double)
    )


def _nudge(recording: Recording, generator: torch.Generator) -> list[tuple[Tensor, Tensor]]:
    """Move the step's inputs as rounding might, but for whole numbers, which may be indices. Returns what they were."""
    originals = []
    for tensor in recording.trace.tensors.values():
        if tensor.is_floating_point():
            memory = tensor.new_empty(0).set_(tensor.untyped_storage())
            originals.append((memory, memory.clone()))
            noise = torch.randn(memory.shape, generator=generator, device="cpu").to(memory.device)
            size = max(_NUDGE, torch.finfo(memory.dtype).eps)
            memory.mul_(noise.mul_(size).add_(1).masked_fill_(memory == memory.round(), 1))
    return originals
