"""Reaches the state of a CPU generator of torch's in place, since ``get_state`` and ``set_state`` take microseconds."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# In at::CPUGeneratorImpl the state begins with the seed, and ends with a spare normal number and a flag for that.
_LATEST_START, _SPARE_NORMAL_AT, _STATE_BYTES = 256, 2528, 2537


def swapper(one: torch.Generator, other: torch.Generator) -> Callable[[], None]:
    """Both generators must outlive it."""

    def swap_states() -> None:
        state = one.get_state()
        one.set_state(other.get_state())
        other.set_state(state)

    def swap_memory() -> None:
        state = first.tobytes()
        first[:] = second
        second[:] = state

    if (offsets := find_offsets()) is None:
        return swap_states
    first, second = (_memory(generator, offsets[0], _STATE_BYTES) for generator in (one, other))
    return swap_memory


@cache
def find_offsets() -> tuple[int, int] | None:
    """Where a generator holds its seed and its spare normal number. None if this build of torch has another layout.

    Nothing is written until both are found.
    """
    trial, copy = torch.Generator().manual_seed(seed := 0x0123456789ABCDEF), torch.Generator()
    if seed not in (words := _memory(trial, 0, _LATEST_START).cast("Q").tolist()):
        return None
    start = 8 * words.index(seed)
    state = _memory(trial, start, _STATE_BYTES)

    def normal() -> float:  # it makes two numbers, and keeps the second for the next call
        return torch.randn((), generator=trial, dtype=torch.float64, device="cpu").item()

    normal()
    if ctypes.c_double.from_buffer(state, _SPARE_NORMAL_AT).value != normal():
        return None
    normal()
    _memory(copy, start, _STATE_BYTES)[:] = state
    return (start, start + _SPARE_NORMAL_AT) if torch.equal(copy.get_state(), trial.get_state()) else None


def _memory(generator: Any, start: int, size: int) -> memoryview:
    return memoryview((ctypes.c_uint8 * size).from_address(generator._cdata + start)).cast("B")
