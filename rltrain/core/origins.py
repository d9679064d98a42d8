"""Remembers the call that made a part, so that a run put together in Python can be written down as a config."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Origin(NamedTuple):
    target: Callable[..., Any]
    arguments: dict[str, Any]  # by name, and only those that were given
    layers: str  # of a torch module, as it was made


# Beside the parts, not on them: they are copied, sent to workers and watched by the runtime.
_origins: dict[int, Origin] = {}


def origin_of(part: object) -> Origin | None:
    """None for a part that was made in some other way, such as a copy."""
    return _origins.get(id(part))


def remembered(maker: Callable[P, R]) -> Callable[P, R]:
    """For a function that makes a part."""

    @functools.wraps(maker)
    def make(*args: P.args, **kwargs: P.kwargs) -> R:
        part = maker(*args, **kwargs)
        _remember(part, make, inspect.signature(maker), args, kwargs)
        return part

    return make


class Remembered:
    """For a base class whose subclasses are parts."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (initialise := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(initialise)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            if type(self).__init__ is __init__:  # and not a subclass's call of super()
                _remember(self, type(self), inspect.signature(functools.partial(initialise, self)), args, kwargs)

        cls.__init__ = __init__  # type: ignore[method-assign]


def _remember(
    part: object, target: Callable[..., Any], signature: inspect.Signature, args: tuple[Any, ...], kwargs: Any
) -> None:
    named = [name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) <= len(named):  # or else a config could not say them
        layers = repr(part) if hasattr(part, "named_modules") else ""
        _origins[id(part)] = Origin(target, dict(zip(named, args, strict=False)) | kwargs, layers)
        weakref.finalize(part, _origins.pop, id(part), None)
