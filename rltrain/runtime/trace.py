"""What a recording holds: the ATen calls of one step, with views in place of tensors, and what their schemas tell."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from rltrain.runtime.views import Buffer, View


@dataclass(frozen=True)
class Stream:
    """A generator that equals itself. ATen wraps it in a new Python object each time."""

    identity: int
    generator: torch.Generator = field(compare=False)

    @classmethod
    def of(cls, generator: Any) -> "Stream":
        return cls(generator._cdata, generator)


@dataclass(slots=True)
class Call:
    op: Any  # a torch.ops overload
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[View | None]
    writes: list[View]  # the results that are new, and the arguments that are changed in place
    grad_enabled: bool
    where: str = field(compare=False)  # the user's file and line

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def inputs(self) -> list[View]:
        return list(instances_in([self.args, self.kwargs], View))

    @property
    def views(self) -> list[View]:
        return self.inputs + [view for view in self.results if view]

    @property
    def has_effect(self) -> bool:
        """Whether it may matter even if nothing reads what it writes."""
        return is_random(self.op) or not self.writes or self.op.namespace != "aten"


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    tensors: dict[Buffer, Tensor] = field(default_factory=dict)  # one on each of the caller's storages

    def first_difference(self, other: "Trace") -> str | None:
        """The file and line at which two recordings part, if they do."""
        for mine, theirs in zip_longest(self.calls, other.calls):
            if mine != theirs:
                return (mine or theirs).where
        return None


def instances_in(value: Any, kind: type) -> Iterator[Any]:
    """The instances of `kind` in nested arguments."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from instances_in(item, kind)


def flatten(result: Any) -> list[Any]:
    """What an operation returned, as one list."""
    return [leaf for item in result for leaf in flatten(item)] if isinstance(result, list | tuple) else [result]


def map_arguments(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [map_arguments(item, function) for item in value]
    if isinstance(value, dict):
        return {key: map_arguments(item, function) for key, item in value.items()}
    return function(value)


@cache
def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@cache
def out_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


@cache
def changed_arguments(op: Any) -> list[str]:
    undeclared = ("running_mean", "running_var") if "batch_norm" in op.name() and "backward" not in op.name() else ()
    return [argument.name for argument in op._schema.arguments if argument.is_write or argument.name in undeclared]


@cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or "generator" in argument_names(op)


@cache
def is_composite(op: Any) -> bool:
    """Whether torch defines it only in terms of other operations."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
