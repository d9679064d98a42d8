"""Gives envs and hooks their own torch generators and global switches, so that they cannot change rltrain's."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from rltrain.core.generators import swapper

P = ParamSpec("P")
T = TypeVar("T")
Switches = tuple[torch.dtype, bool, bool, torch.device | None]  # default dtype, grad, autocast and default device

_STANDARD: Switches = torch.float32, True, False, None
_entered: list["Isolation"] = []


class Isolation:
    """A block, or a decorated function, runs on this one's generators and switches, and finds them as it left them.

    They are swapped with the global ones on the way in and out. rltrain's draws, and those of the user's losses and
    networks, are then all that is left on torch's global generators.
    """

    def __init__(self) -> None:
        self.switches = _STANDARD
        self._depth, self._generator = 0, torch.Generator()
        self._swap_cpu = swapper(torch.default_generator, self._generator)
        self.parked = []

    @property
    def parked(self) -> list[Tensor] | None:
        """What the generators do not hold at the moment. None shares them, as runs did that were saved without it."""
        return [self._generator.get_state(), *self._gpus] if self._is_seeded else None if self._shares else []

    @parked.setter
    def parked(self, states: list[Tensor] | None) -> None:
        self._shares, self._is_seeded, self._gpus = states is None, bool(states), list(states[1:] if states else ())
        if states:
            self._generator.set_state(states[0])

    def seed(self, seed: int) -> None:
        if not self._depth:
            self.parked = [torch.Generator().manual_seed(seed).get_state()]

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            _entered.append(self)
            self._swap()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            _entered.pop()
            self._swap()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def isolated(*args: P.args, **kwargs: P.kwargs) -> T:
            with self:
                return function(*args, **kwargs)

        return isolated

    def _swap(self) -> None:
        if (now := _read_switches()) != self.switches:
            _write_switches(self.switches)
            self.switches = now
        if self._shares:
            return
        if not self._is_seeded:
            self._is_seeded = True
            self._generator.manual_seed(torch.initial_seed())
        self._swap_cpu()
        if torch.cuda.is_initialized():
            parked, self._gpus = self._gpus, []
            for place, generator in enumerate(torch.cuda.default_generators):
                self._gpus.append(generator.get_state())
                if place < len(parked):
                    generator.set_state(parked[place])
                else:  # a GPU that has just come into use
                    generator.manual_seed(torch.initial_seed())


ENVS, HOOKS = Isolation(), Isolation()


@contextmanager
def outside_isolation() -> Iterator[None]:
    """For a block that reads or sets the generators, even if a hook or an env has called it."""
    for isolation in reversed(_entered):
        isolation._swap()
    try:
        yield
    finally:
        for isolation in _entered:
            isolation._swap()


@contextmanager
def standard_switches() -> Iterator[None]:
    """For rltrain's entry points. What is set by then, as by the import of an env's file, holds for the envs alone."""
    if (found := _read_switches()) == _STANDARD:
        yield
        return
    before, ENVS.switches = ENVS.switches, found
    _write_switches(_STANDARD)
    try:
        yield
    finally:
        _write_switches(found)
        ENVS.switches = before


def _read_switches() -> Switches:
    device = torch.get_default_device() if has_torch_function((0,)) else None  # slow, and needs a function mode
    return torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), device


def _write_switches(switches: Switches) -> None:
    dtype, grad, autocast, device = switches
    torch.set_default_dtype(dtype)
    torch.set_grad_enabled(grad)
    torch.set_autocast_enabled("cpu", autocast)
    if device != _read_switches()[-1]:
        torch.set_default_device(device)
