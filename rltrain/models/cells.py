"""Recurrent cells: from an input and a state to the next state."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rltrain.core.errors import InputError
from rltrain.models.modes import in_mode
from rltrain.runtime.recurrences import GRURecurrence, LSTMRecurrence, Recurrence


class Cell(nn.Module):
    """Its state is ``[batch, state_size]``, and 0 at an episode's start. The first ``size`` numbers are its output."""

    size: int
    state_size: int

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "forward" in vars(cls) and "unroll" not in vars(cls):  # a parent's quick unroll knows nothing of this step
            cls.unroll = Cell.unroll  # type: ignore[method-assign]

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        raise NotImplementedError

    def unroll(self, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """The state after each of ``[time, batch]`` steps. It is set to 0 before each step that is a ``first``."""
        states = []
        for step, resets in zip(inputs.unbind(), first.unsqueeze(-1).unbind(), strict=True):
            states.append(state := self(step, state.masked_fill(resets, 0)))
        return torch.stack(states)


class _Gated(Cell):
    """The weights are named and laid out as in torch's cells."""

    _recurrence: type[Recurrence]

    def __init__(self, inputs: int, size: int, gates: int) -> None:
        super().__init__()
        self.size = self.state_size = size
        self.weight_ih, self.weight_hh = (nn.Parameter(torch.empty(gates * size, each)) for each in (inputs, size))
        self.bias_ih, self.bias_hh = (nn.Parameter(torch.empty(gates * size)) for _ in range(2))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight_ih, std=self.weight_ih.shape[1] ** -0.5)
        for gate in self.weight_hh.split(self.size):
            nn.init.orthogonal_(gate)
        nn.init.zeros_(self.bias_ih)
        nn.init.zeros_(self.bias_hh)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        held = linear(state[:, : self.size], self.weight_hh, self.bias_hh)
        return self._recurrence.step(linear(inputs, self.weight_ih, self.bias_ih), held, state)[0]

    def unroll(self, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        given = linear(inputs, self.weight_ih, self.bias_ih)
        return self._recurrence.unroll(given, first, state, self.weight_hh, self.bias_hh)


class GRU(_Gated):
    """A gated recurrent unit (Cho et al., 2014), as ``torch.nn.GRUCell`` computes it."""

    _recurrence = GRURecurrence

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=3)


class LSTM(_Gated):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), as ``torch.nn.LSTMCell`` computes it."""

    _recurrence = LSTMRecurrence

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=4)
        self.state_size = 2 * size


class OwnCell(Cell):
    """A user's module that is called as torch's cells are. A state of several tensors is kept side by side."""

    def __init__(self, module: nn.Module, inputs: int, size: int) -> None:
        super().__init__()
        self.module, name = module, type(module).__name__
        _, *others = inspect.signature(module.forward).parameters.values()
        if not others:
            raise InputError(f"The cell {name} must take (inputs, state) in its forward method, as nn.GRUCell does.")
        # One that can be called without a state shows by its result what its state is like.
        start: Any = torch.zeros(3, size) if others[0].default is others[0].empty else None
        with torch.no_grad(), in_mode(module, training=False):
            state = module(torch.zeros(3, inputs), start)
        parts = state if isinstance(state, tuple | list) and start is None else [state]
        shapes = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        if any(shape[:-1] != [3] for shape in shapes) or (start is not None and shapes != [[3, size]]):
            raise InputError(
                f"The cell {name} returns {', '.join(map(str, shapes))} for 3 rows. It must return its next state: "
                f"one tensor of shape [3, {size}], or if its state defaults to None, any [3, width] tensors."
            )
        self.sizes, self.is_one_tensor = [part.shape[1] for part in parts], isinstance(state, Tensor)
        self.size, self.state_size = self.sizes[0], sum(self.sizes)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        if self.is_one_tensor:
            return self.module(inputs, state)
        return torch.cat(self.module(inputs, state.split(self.sizes, dim=1)), dim=1)


CELLS: dict[str, type[Cell]] = {"gru": GRU, "lstm": LSTM}


def make_cell(kind: Callable[[int, int], nn.Module], inputs: int, size: int) -> Cell:
    if not isinstance(made := kind(inputs, size), nn.Module):
        raise InputError(f"A cell must be a torch.nn.Module, and this one is a {type(made).__name__}.")
    return made if isinstance(made, Cell) else OwnCell(made, inputs, size)
