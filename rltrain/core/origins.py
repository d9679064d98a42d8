"""Remembers the call that made a part, so that a run put together in Python can be written down as a config."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

from rltrain.core.tree import copy_containers

P = ParamSpec("P")
R = TypeVar("R")

_SLOT = "_rltrain_origin"


class Origin(NamedTuple):
    target: Callable[..., Any]
    arguments: dict[str, Any]  # by name, as they were then, and only those that were given
    settings: dict[str, Any]  # the part's own, as it was made
    layers: list[Any]


class _Holder:
    """Keeps an origin out of the runtime's sight, and out of the part's copies, which that call did not make."""

    def __init__(self, origin: Origin) -> None:
        self.read = lambda: origin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def origin_of(part: object) -> Origin | None:
    """None for a part that was made in some other way, such as a copy."""
    with suppress(AttributeError):
        origin: Origin = object.__getattribute__(part, _SLOT).read()
        return origin
    return None


def arguments_now(part: object) -> dict[str, Any] | None:
    """Those that make the part as it is, with what was set on it since. None if no arguments are known to."""
    if (origin := origin_of(part)) is None:
        return None
    changed = {name: getattr(part, name, None) for name, then in origin.settings.items()}
    changed = {name: value for name, value in changed.items() if repr(value) != repr(origin.settings[name])}
    defaults = {name: each.default for name, each in inspect.signature(origin.target).parameters.items()}
    given = _settings_among(defaults | origin.arguments)
    is_an_argument = all(name in given and given[name] == origin.settings[name] for name in changed)
    return origin.arguments | changed if is_an_argument else None


def has_its_layers(part: object) -> bool:
    """Whether a torch module still has the very layers that it was made with, and no new hooks on them."""
    return (origin := origin_of(part)) is not None and origin.layers == _layers_of(part)


def unbound(function: Any) -> tuple[Any, dict[str, Any]]:
    """A ``partial`` as the function and its keywords, which a config holds side by side."""
    return (
        (function.func, function.keywords)
        if type(function) is functools.partial and not function.args
        else (function, {})
    )


def remembered(maker: Callable[P, R]) -> Callable[P, R]:
    """For a function that makes a part."""

    @functools.wraps(maker)
    def make(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = _by_name(maker, args, kwargs)
        _remember(part := maker(*args, **kwargs), make, arguments)
        return part

    return make


class Remembered:
    """For a base class whose subclasses are parts."""

    __slots__ = (_SLOT,)  # so that it is not among the vars(), which a subclass may save as its state

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (initialise := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(initialise)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            is_outermost = type(self).__init__ is __init__  # and not a subclass's call of super()
            arguments = _by_name(functools.partial(initialise, self), args, kwargs) if is_outermost else None
            initialise(self, *args, **kwargs)
            _remember(self, type(self), arguments)

        cls.__init__ = __init__  # type: ignore[method-assign]


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """None for arguments that have no names, which a config could not give."""
    parameters = inspect.signature(function).parameters.items() if args else ()
    names = [name for name, each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return copy_containers(dict(zip(names, args, strict=False)) | kwargs) if len(args) <= len(names) else None


def _remember(part: object, target: Callable[..., Any], arguments: dict[str, Any] | None) -> None:
    if arguments is not None and hasattr(part, "__dict__"):
        origin = Origin(target, arguments, _settings_among(vars(part)), _layers_of(part))
        object.__setattr__(part, _SLOT, _Holder(origin))


def _settings_among(values: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | str | None)}
    return {name: value for name, value in plain.items() if name[0] != "_" and name != "training"}


def _layers_of(part: Any) -> list[Any]:
    modules = part.modules() if hasattr(type(part), "named_modules") else ()
    return [(each is part or each, len(each._forward_hooks), len(each._forward_pre_hooks)) for each in modules]
