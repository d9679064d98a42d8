"""Recurrences over time, each as one torch operation, so that a long sequence is as quick to record as one step.

The native runtime replays them by csrc/recurrence.h. The loops here serve the other runtimes, and a recording.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from rltrain.core.errors import InputError

aten = torch.ops.aten

Tensors = tuple[Tensor, ...]


class Recurrence:
    """How a state follows from ``given``, which is a function of the input, and ``held``, which a weight and a
    bias make of the first numbers of the state before. The four "gates" are what the backward pass needs of a step.
    """

    name: ClassVar[str]

    @staticmethod
    def step(given: Tensor, held: Tensor, state: Tensor) -> tuple[Tensor, Tensors]:
        """The next state, and the gates."""
        raise NotImplementedError

    @staticmethod
    def step_backward(grad: Tensor, gates: Tensors, state: Tensor) -> tuple[Tensor, Tensors]:
        """The gradient of the state, but for its way through ``held``, and those of the sums that made the gates.

        The latter begin with the gradient of ``held``.
        """
        raise NotImplementedError

    @staticmethod
    def given_part(grad_sums: Tensor) -> Tensor:
        """The gradient of ``given``."""
        return grad_sums

    @classmethod
    def unroll(cls, given: Tensor, first: Tensor, start: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """The state after each of ``[time, batch]`` steps. It is set to 0 before each step that is a ``first``."""
        return _Differentiable.apply(cls, given, first, start, weight, bias)


class GRURecurrence(Recurrence):
    name = "gru"

    @staticmethod
    def step(given: Tensor, held: Tensor, state: Tensor) -> tuple[Tensor, Tensors]:
        (given, given_new), (held, held_new) = (each.split(2 * state.shape[1], dim=1) for each in (given, held))
        reset, update = (given + held).sigmoid().chunk(2, dim=1)
        new = (given_new + reset * held_new).tanh()
        return new + update * (state - new), (reset, update, held_new, new)

    @staticmethod
    def step_backward(grad: Tensor, gates: Tensors, state: Tensor) -> tuple[Tensor, Tensors]:
        reset, update, held_new, new = gates
        grad_new = aten.tanh_backward(grad * (1 - update), new)
        grad_reset = aten.sigmoid_backward(grad_new * held_new, reset)
        grad_update = aten.sigmoid_backward(grad * (state - new), update)
        return grad * update, (grad_reset, grad_update, grad_new * reset, grad_new)

    @staticmethod
    def given_part(grad_sums: Tensor) -> Tensor:
        reset, update, _, new = grad_sums.chunk(4, dim=-1)
        return torch.cat([reset, update, new], dim=-1)


class LSTMRecurrence(Recurrence):
    name = "lstm"

    @staticmethod
    def step(given: Tensor, held: Tensor, state: Tensor) -> tuple[Tensor, Tensors]:
        write, keep, new, read = (given + held).chunk(4, dim=1)
        write, keep, new, read = write.sigmoid(), keep.sigmoid(), new.tanh(), read.sigmoid()
        cell = keep * state.chunk(2, dim=1)[1] + write * new
        return torch.cat([read * cell.tanh(), cell], dim=1), (write, keep, new, read)

    @staticmethod
    def step_backward(grad: Tensor, gates: Tensors, state: Tensor) -> tuple[Tensor, Tensors]:
        (write, keep, new, read), (grad_hidden, grad_cell), cell = gates, grad.chunk(2, dim=1), state.chunk(2, dim=1)[1]
        squashed = (keep * cell + write * new).tanh()
        grad_cell = grad_cell + aten.tanh_backward(grad_hidden * read, squashed)
        return torch.cat([torch.zeros_like(cell), grad_cell * keep], dim=1), (
            aten.sigmoid_backward(grad_cell * new, write),
            aten.sigmoid_backward(grad_cell * cell, keep),
            aten.tanh_backward(grad_cell * write, new),
            aten.sigmoid_backward(grad_hidden * squashed, read),
        )


_BY_NAME = {kind.name: kind for kind in (GRURecurrence, LSTMRecurrence)}


def _room_for_forward(name: str, given: Tensor, first: Tensor, start: Tensor, weight: Tensor, *_: Any) -> Tensors:
    return given.new_empty(*first.shape, start.shape[1]), given.new_empty(*first.shape, 4 * weight.shape[1])


def _forward(name: str, given: Tensor, first: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
    states, gates = _room_for_forward(name, given, first, state, weight)
    for time, resets in enumerate(first.unsqueeze(-1)):
        state = state.masked_fill(resets, 0)
        held = torch.nn.functional.linear(state[:, : weight.shape[1]], weight, bias)
        state, parts = _BY_NAME[name].step(given[time], held, state)
        states[time] = state
        torch.cat(parts, dim=1, out=gates[time])
    return states, gates


def _room_for_backward(name: str, grad: Tensor, first: Tensor, before: Tensor, gates: Tensor, *_: Any) -> Tensors:
    return gates.new_empty(gates.shape), grad.new_zeros(grad.shape[1:])


def _backward(name: str, grad: Tensor, first: Tensor, before: Tensor, gates: Tensor, weight: Tensor) -> Tensors:
    """The gradients of the sums and of the start, from that of the states, and the states ``before`` each step."""
    (grad_sums, carried), (sums, size) = _room_for_backward(name, grad, first, before, gates), weight.shape
    for time in reversed(range(len(grad))):
        carried, parts = _BY_NAME[name].step_backward(grad[time] + carried, gates[time].split(size, 1), before[time])
        carried[:, :size].addmm_(torch.cat(parts, dim=1, out=grad_sums[time])[:, :sums], weight)
        carried.masked_fill_(first[time, :, None], 0)
    return grad_sums, carried.contiguous()


_library = torch.library.Library("rltrain", "FRAGMENT")


def _operation(name: str, arguments: str, function: Any, room_for_results: Any) -> Any:
    _library.define(f"{name}(str name, {arguments}) -> (Tensor, Tensor)")
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, room_for_results, "Meta")
    return getattr(torch.ops.rltrain, name).default


_recur = _operation(
    "recur", "Tensor given, Tensor first, Tensor start, Tensor weight, Tensor bias", _forward, _room_for_forward
)
_recur_backward = _operation(
    "recur_backward",
    "Tensor grad, Tensor first, Tensor before, Tensor gates, Tensor weight",
    _backward,
    _room_for_backward,
)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kind: type[Recurrence], given: Tensor, first: Tensor, start: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        states, gates = _recur(kind.name, given, first, start, weight, bias)
        ctx.kind = kind
        ctx.save_for_backward(first, start, weight, states, gates)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "rltrain's cells have no second derivative, which create_graph=True asks for. Use one of torch's, "
                "as with memory._target_=torch.nn.GRUCell."
            )
        first, start, weight, states, gates = ctx.saved_tensors
        before = torch.cat([start[None], states[:-1]]).masked_fill_(first[..., None], 0)
        grad_sums, grad_start = _recur_backward(ctx.kind.name, grad, first, before, gates, weight)
        grad_held, hidden = grad_sums.flatten(0, 1)[:, : len(weight)], before.flatten(0, 1)[:, : weight.shape[1]]
        return None, ctx.kind.given_part(grad_sums), None, grad_start, grad_held.T @ hidden, grad_held.sum(0)
