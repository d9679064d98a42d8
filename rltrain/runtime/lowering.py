"""Turns recorded ATen calls into instructions by rules, and then makes the list cheaper to run.

A rule takes a builder, the view (or views) to write, and the operation's own arguments. The same rule serves the
in-place, `out=` and `_foreach_` forms, so it must not read an input after it has written `out`. A call whose arguments
do not fit the rule's signature, or that fails a `need`, is left to torch.
"""

import inspect
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from rltrain.runtime import (
    rules_convolution,
    rules_elementwise,
    rules_layers,
    rules_memory,
    rules_random,
    rules_reductions,
)
from rltrain.runtime.instructions import WIDEST_VECTOR, Builder, Instruction, NoKernelError, literal, need
from rltrain.runtime.trace import Call, schema_of
from rltrain.runtime.views import Buffer, View

RULES = rules_elementwise.RULES | rules_layers.RULES | rules_memory.RULES | rules_reductions.RULES
RULES |= rules_convolution.RULES
RULES |= rules_random.RULES  # by their exact names, since a draw in place takes other arguments

_CONSTANT = ("arange", "linspace", "eye")  # made once, by torch
_ACTIVATING = ("matmul", "convolve", "convolve_to_input")  # kernels that can apply a function to their result

Operation = Instruction | Call

ALIGNMENT = 64  # a cache line, and what torch gives its own tensors


def lower(calls: Sequence[Call], untouched: Collection[str] = ()) -> list[Instruction | Call]:
    """Replace each call by instructions, where there are kernels for it and its name is not in `untouched`."""
    builder = Builder()
    operations: list[Instruction | Call] = []
    for call in rules_convolution.prepare(calls):
        builder.instructions, builder.where = [], call.where
        try:
            need(call.name not in untouched)
            _lower_call(builder, call)
        except NoKernelError:
            operations.append(call)
        else:
            operations += builder.instructions
    return operations


def _lower_call(builder: Builder, call: Call) -> None:
    need(call.op.namespace == "aten")
    name = call.name if call.name in RULES else call.name.removesuffix("_")
    kwargs = {key: value for key, value in call.kwargs.items() if key not in schema_of(call.op).out_arguments}
    if name in _CONSTANT:
        need(not call.inputs and call.results[0])
        builder.copy(literal(call.op(*call.args, **kwargs)), call.writes[0])
    elif name.startswith("_foreach_"):
        need(not any(isinstance(arg, View) and arg.shape for arg in call.args))  # a list of numbers, as a tensor
        for index, out in enumerate(call.writes):
            args = [arg[index] if isinstance(arg, list) else arg for arg in call.args]
            _apply(name.removeprefix("_foreach_"), builder, out, *args, **kwargs)
    else:
        _apply(name, builder, call.results[0] if len(call.results) == 1 else call.results, *call.args, **kwargs)


def _apply(name: str, /, *args: Any, **kwargs: Any) -> None:
    need(name in RULES and _fits(name, len(args), *kwargs))
    RULES[name](*args, **kwargs)


@cache
def _fits(rule: str, positional: int, *keywords: str) -> bool:
    try:
        inspect.signature(RULES[rule]).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def remove_dead(operations: Sequence[Operation]) -> list[Operation]:
    """Drop what writes only to temporaries that nothing goes on to use."""
    needed: set[Buffer] = set()
    kept = []
    for operation in reversed(operations):
        if operation.has_effect or any(x.buffer in needed or not x.buffer.temporary for x in operation.writes):
            needed.update(view.buffer for view in operation.views)
            kept.append(operation)
    return kept[::-1]


def fuse_activations(operations: Sequence[Operation]) -> list[Operation]:
    """Let a matrix product apply the element-wise function that follows it, while its rows are still in cache."""
    users: defaultdict[Buffer, list[int]] = defaultdict(list)
    for position, operation in enumerate(operations):
        for buffer in {view.buffer for view in operation.views}:
            users[buffer].append(position)

    result: list[Operation | None] = list(operations)
    for position, product in enumerate(operations):
        if not (isinstance(product, Instruction) and product.kernel in _ACTIVATING):
            continue
        buffer = product.writes[0].buffer
        later = [user for user in users[buffer] if user > position]
        if not (later and buffer.temporary and (fused := _fuse(product, result[later[0]]))):
            continue
        # The product moves down to the function's place, and its own result is never stored.
        inputs = {view.buffer for view in product.views}
        between = (operation for operation in result[position + 1 : later[0]] if operation)
        inputs_survive = not any(view.buffer in inputs for operation in between for view in operation.writes)
        if inputs_survive and (len(later) == 1 or fused.writes == product.writes):
            result[position], result[later[0]] = None, fused
    return [operation for operation in result if operation]


def _fuse(product: Instruction, activation: Operation | None) -> Instruction | None:
    if not (isinstance(activation, Instruction) and activation.kernel == "map" and len(activation.operands) <= 3):
        return None
    matrix, (out, x, *others) = product.writes[0], activation.views
    if matrix.shape[-1] % WIDEST_VECTOR or x.buffer != matrix.buffer or x.span != matrix.span:
        return None
    if not all(view.dtype == torch.float32 and view.contiguous for view in (matrix, out, x, *others)):
        return None
    if any(out.overlaps(view) for view in (*product.views[1:], *others)) or any(map(matrix.overlaps, others)):
        return None

    def as_matrix(view: View) -> View:
        return view.strided(matrix.shape, matrix.strides)

    operands = [as_matrix(out), *product.operands[1:-1], as_matrix(others[0]) if others else None]
    return replace(product, operands=operands, function=activation.function)


def place_temporaries(operations: Sequence[Operation]) -> dict[Buffer, range]:
    """Give each temporary its bytes in one arena. Each takes the lowest free place, so few cache lines are touched."""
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
        start, size = 0, -(-sizes[buffer] // ALIGNMENT) * ALIGNMENT
        for other in alive:
            if start + size <= places[other].start:
                break
            start = max(start, places[other].stop)
        places[buffer] = range(start, start + size)
        alive.append(buffer)
    return places
