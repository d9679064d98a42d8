"""Turns recorded ATen calls into instructions by rules, and drops those that nothing needs.

A rule takes a builder, the view (or views) to write, and the operation's own arguments. The same rule serves the
in-place, `out=` and `_foreach_` forms, so it must not read an input after it has written `out`. A call whose arguments
do not fit the rule's signature, or that fails a `need`, is left to torch.
"""

import inspect
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

from rltrain.runtime import (
    rules_convolution,
    rules_elementwise,
    rules_layers,
    rules_memory,
    rules_random,
    rules_recurrence,
    rules_reductions,
)
from rltrain.runtime.instructions import Builder, Instruction, NoKernelError, Operation, literal, need
from rltrain.runtime.trace import Call, schema_of
from rltrain.runtime.views import Buffer, View

RULES = rules_elementwise.RULES | rules_layers.RULES | rules_memory.RULES | rules_reductions.RULES
RULES |= rules_convolution.RULES | rules_recurrence.RULES
RULES |= rules_random.RULES  # by their exact names, since a draw in place takes other arguments

_CONSTANT = ("arange", "linspace", "eye")  # made once, by torch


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
    need(call.op.namespace in ("aten", "rltrain"))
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
