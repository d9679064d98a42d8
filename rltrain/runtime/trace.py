"""What a recording holds: the ATen calls of one step, with views in place of tensors, and what their schemas tell."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from rltrain.runtime.views import Buffer, View

_SEQUENCES = (list, tuple)
_NESTS = (*_SEQUENCES, dict)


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
        return instances_in([self.args, self.kwargs], View)

    @property
    def views(self) -> list[View]:
        return self.inputs + [view for view in self.results if view]

    @property
    def has_effect(self) -> bool:
        """Whether it may matter even if nothing reads what it writes."""
        return schema_of(self.op).is_random or not self.writes or self.op.namespace != "aten"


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


def instances_in(value: Any, kind: type) -> list[Any]:
    """The instances of `kind` in nested arguments."""
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _SEQUENCES) else [value]:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _NESTS) and item:
            found += instances_in(item, kind)
    return found


def flatten(result: Any) -> list[Any]:
    """What an operation returned, as one list."""
    if not isinstance(result, _SEQUENCES):
        return [result]
    return [leaf for item in result for leaf in (flatten(item) if isinstance(item, _SEQUENCES) else [item])]


def map_arguments(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: map_arguments(item, function) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return [map_arguments(item, function) if isinstance(item, _NESTS) else function(item) for item in value]
    return function(value)


@dataclass(frozen=True, slots=True)
class Schema:
    """What torch declares about an operation."""

    name: str
    tags: set[str]
    arguments: list[str]
    out_arguments: list[str]
    changed_arguments: list[str]
    is_random: bool
    is_composite: bool  # torch defines it only in terms of other operations


@cache
def schema_of(op: Any) -> Schema:
    arguments, tags = op._schema.arguments, {tag.name for tag in op.tags}
    names = [argument.name for argument in arguments]
    undeclared = ("running_mean", "running_var") if "batch_norm" in op.name() and "backward" not in op.name() else ()
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return Schema(
        op.overloadpacket.__name__,
        tags,
        names,
        out_arguments=[argument.name for argument in arguments if argument.is_out],
        changed_arguments=[argument.name for argument in arguments if argument.is_write or argument.name in undeclared],
        is_random="nondeterministic_seeded" in tags or "generator" in names,
        is_composite=op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
    )
