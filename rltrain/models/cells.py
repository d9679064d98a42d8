"""Recurrent cells: from an input and a state to the next state."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from rltrain.core.errors import InputError
from rltrain.core.settings import Count, Rule, readable
from rltrain.models.modes import in_mode
from rltrain.runtime.recurrences import GRURecurrence, LSTMRecurrence, Recurrence

_AT_MOST_256 = Rule(lambda value: value <= 256, "at most 256")


class Cell(nn.Module):
    """Its state is ``[batch, state_size]``, and 0 at an episode's start. The first ``size`` numbers are its output."""

    size: int
    state_size: int
    burn_in = 24  # the steps that it takes to fill, where `memory.burn_in` does not say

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


@readable
class DelayLine(Cell):
    """A linear memory that holds the last ``size`` steps exactly, and nothing older.

    It learns to sum each step's inputs up in at most ``channels`` numbers, and its output is all that it holds.
    """

    def __init__(self, inputs: int, size: int, channels: Annotated[Count, _AT_MOST_256] = 8) -> None:
        super().__init__()
        self.steps, self.burn_in = size, size - 1
        self.weight = nn.Parameter(torch.empty(min(channels, inputs), inputs))
        self.size = self.state_size = len(self.weight) * size  # for each channel, from the oldest step to the newest
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw a new orthogonal map."""
        nn.init.orthogonal_(self.weight)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        return torch.cat([self._kept(state), linear(inputs, self.weight).unsqueeze(-1)], dim=-1).flatten(1)

    def unroll(self, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
        """Each state is a window on one long line, without the steps of earlier episodes."""
        line = torch.cat([self._kept(state), linear(inputs, self.weight).permute(1, 2, 0)], dim=-1)
        episodes = pad(first.T.cumsum(1).float(), (self.steps - 1, 0)).unsqueeze(1)
        values, episodes = (each.unfold(-1, self.steps, 1).permute(2, 0, 1, 3) for each in (line, episodes))
        return (values.contiguous() * (episodes.contiguous() == episodes[..., -1:]).to(values.dtype)).flatten(2)

    def _kept(self, state: Tensor) -> Tensor:
        return state.unflatten(1, (len(self.weight), self.steps))[..., 1:]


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


CELLS: dict[str, type[Cell]] = {"gru": GRU, "lstm": LSTM, "linear": DelayLine}


def make_cell(kind: Callable[[int, int], nn.Module], inputs: int, size: int) -> Cell:
    if not isinstance(made := kind(inputs, size), nn.Module):
        raise InputError(f"A cell must be a torch.nn.Module, and this one is a {type(made).__name__}.")
    return made if isinstance(made, Cell) else OwnCell(made, inputs, size)
