"""Recurrent cells: from an input and a state to the next state."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.models.modes import in_mode


class Cell(nn.Module):
    """Its state is ``[batch, state_size]``, and 0 at an episode's start. The first ``size`` numbers are its output."""

    size: int
    state_size: int

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        raise NotImplementedError

    def unroll(self, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """The state after each of ``[time, batch]`` steps. It is set to 0 before each step that is a ``first``."""
        states = []
        for step, kept in zip(inputs.unbind(), (~first).to(state.dtype).unsqueeze(-1).unbind(), strict=True):
            states.append(state := self(step, state * kept))
        return torch.stack(states)


class _Gated(Cell):
    """The weights are named and laid out as in torch's cells."""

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


class GRU(_Gated):
    """A gated recurrent unit (Cho et al., 2014), as ``torch.nn.GRUCell`` computes it."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=3)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        given, given_new = torch.addmm(self.bias_ih, inputs, self.weight_ih.T).split(2 * self.size, dim=1)
        held, held_new = torch.addmm(self.bias_hh, state, self.weight_hh.T).split(2 * self.size, dim=1)
        reset, update = (given + held).sigmoid().chunk(2, dim=1)
        new = (given_new + reset * held_new).tanh()
        return new + update * (state - new)


class LSTM(_Gated):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997), as ``torch.nn.LSTMCell`` computes it."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size, gates=4)
        self.state_size = 2 * size

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        hidden, cell = state.chunk(2, dim=1)
        gates = torch.addmm(self.bias_ih + self.bias_hh, inputs, self.weight_ih.T).addmm(hidden, self.weight_hh.T)
        write, keep, new, read = gates.chunk(4, dim=1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        return torch.cat([read.sigmoid() * cell.tanh(), cell], dim=1)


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
