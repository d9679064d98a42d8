"""Rules for the operations of recurrences.py. lowering.py says what a rule is."""

import torch

from rltrain.runtime.instructions import Builder, Instruction, Rule, need
from rltrain.runtime.views import View, contiguous_strides


def _recur(
    b: Builder, outs: list[View], name: str, given: View, first: View, start: View, weight: View, bias: View
) -> None:
    (sums, size), (states, gates) = weight.shape, outs
    need(given.shape == (*first.shape, sums) and start.shape == states.shape[1:] and bias.shape == (sums,))
    need(weight.dtype == torch.float32)
    # Once for all steps, where each step's product would do it again.
    turned = b.temporary((1, size, sums))
    b.emit(Instruction("transpose", turned.shape, [turned, weight.permute((1, 0)).unsqueeze(0)]))
    _emit(b, "recur", name, first, weight, [states, gates, given, start, turned, bias])


def _recur_backward(
    b: Builder, outs: list[View], name: str, grad: View, first: View, before: View, gates: View, weight: View
) -> None:
    need(grad.shape == before.shape and grad.shape[:2] == gates.shape[:2] == first.shape)
    _emit(b, "recur_backward", name, first, weight, [*outs, grad, before, gates, weight])


def _emit(b: Builder, kernel: str, name: str, first: View, weight: View, floats: list[View]) -> None:
    need(first.dtype == torch.bool and all(x.dtype == torch.float32 and x.size for x in floats))
    operands = [_as_matrices(b, x) for x in floats]
    b.emit(Instruction(kernel, (*first.shape, *weight.shape), [*operands, first], name))


def _as_matrices(b: Builder, x: View) -> View:
    """Contiguous, and in three dimensions."""
    shape = (1, 1, *x.shape)[-3:]
    return (x if x.contiguous else b.map("copy", x)).strided(shape, contiguous_strides(shape))


RULES: dict[str, Rule] = {"recur": _recur, "recur_backward": _recur_backward}
