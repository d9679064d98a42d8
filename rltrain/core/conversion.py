"""Turns a config's plain values into the arguments that a signature asks for: tuples, arrays, functions and the like.

It happens as the target is called, so that a saved config stays plain YAML.
"""

import builtins
import dataclasses
import inspect
import types
import typing
from collections import ChainMap, abc, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray

from rltrain.core.errors import InputError, suggest
from rltrain.core.imports import locate
from rltrain.core.settings import call_chain, check_argument, check_settings, check_value, parameters_of

# What a name means that the target's module imports only for type checkers.
_USUAL_NAMES = vars(typing) | {"np": np, "npt": np.typing, "NDArray": NDArray, "torch": torch, "Path": Path}
_SEQUENCES: tuple[Any, ...] = (list, abc.Sequence, abc.Iterable, abc.Collection)


def convert_arguments(
    target: Callable[..., Any], settings: Mapping[str, Any], prefix: str, defaults: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Each value as its annotation asks, or else as its default does: that in the signature, or in ``defaults``.

    Code is often annotated loosely, so a value that does not fit is passed on as it is, unless it is text.
    """
    parameters, arguments = parameters_of(target)[0], {}
    for key, value in settings.items():
        if key in parameters and type(value) in (str, int, float, list):
            try:
                value = check_argument(value, parameters[key], prefix + key)
            except InputError:
                if isinstance(value, str):
                    raise
        if key in parameters and isinstance(value, dict):
            value = _fields_of(parameters[key].default) | value
        kind, annotated = next(_kinds(target, key), (_kind_of(defaults.get(key)), False))
        try:
            arguments[key] = _convert(value, kind)
        except InputError as error:
            if annotated or ".py:" in str(value):
                raise InputError(f"{prefix}{key}: {error}") from None
            arguments[key] = value  # a default is only a hint
    return arguments


def _kinds(target: Callable[..., Any], key: str) -> Iterator[tuple[Any, bool]]:
    """What is declared of the parameter, also where ``**kwargs`` passes it on, and whether by an annotation."""
    for function in call_chain(target):
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # written in C
            return
        if parameter := parameters.get(key):
            annotation = _evaluated(parameter.annotation, function)
            default = None if parameter.default is parameter.empty else parameter.default
            if isinstance(default, type) and annotation in default.__mro__:  # a loose way to write type[Base]
                yield Callable, False
            elif annotation not in (parameter.empty, Any, type(default)):
                yield annotation, True
            elif (kind := _kind_of(default)) is not Any:  # it also tells what a bare tuple or array holds
                yield kind, False
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return


def _fields_of(default: Any) -> dict[str, Any]:
    """The values of a dataclass or a named tuple, which a mapping keeps where it names none."""
    if dataclasses.is_dataclass(type(default)):
        return {field.name: getattr(default, field.name) for field in dataclasses.fields(default) if field.init}
    return default._asdict() if hasattr(type(default), "_asdict") else {}


def _field_kinds(record: type) -> dict[str, Any]:
    """Of a named tuple or a TypedDict, which wrap an annotation that is written as text."""
    written = inspect.get_annotations(record)
    return {name: _evaluated(getattr(kind, "__forward_arg__", kind), record) for name, kind in written.items()}


def _evaluated(annotation: Any, owner: Callable[..., Any]) -> Any:
    own = getattr(inspect.unwrap(owner), "__globals__", getattr(inspect.getmodule(owner), "__dict__", {}))
    names: Mapping[str, Any] = ChainMap(own, vars(builtins), _USUAL_NAMES, defaultdict(lambda: Any))
    try:
        return eval(annotation, {}, names) if isinstance(annotation, str) else annotation
    except (AttributeError, SyntaxError, TypeError, ValueError):
        return Any


def _kind_of(default: Any) -> Any:
    """The annotation that a default stands for. A number in a container says nothing of the others there."""
    kind = type(default)
    if kind in (tuple, list, set, frozenset, dict):
        items = [_kind_of(item) for item in (default.values() if kind is dict else default)]
        item = items[0] if len(set(items)) == 1 else Any
        return types.GenericAlias(kind, (Any, item) if kind is dict else (item, ...) if kind is tuple else item)
    if kind is np.ndarray:
        return types.GenericAlias(kind, (Any, types.GenericAlias(np.dtype, default.dtype.type)))
    if kind is torch.Tensor and default.is_floating_point():
        return types.GenericAlias(kind, default.dtype)
    if isinstance(default, tuple | torch.Tensor | Path | Enum):
        return kind
    return Callable if callable(default) else kind if dataclasses.is_dataclass(default) else Any


def _convert(value: Any, annotation: Any) -> Any:
    if type(value) not in (str, int, float, list, dict):  # an object from Python, or one that is converted already
        return value
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if hasattr(kind, "__value__"):  # an alias from a type statement
        return _convert(value, kind.__value__[arguments] if arguments else kind.__value__)
    if isinstance(kind, typing.NewType):
        return _convert(value, kind.__supertype__)
    if kind in (Annotated, typing.Required, typing.NotRequired):
        return _convert(value, arguments[0])
    if kind in (typing.Union, types.UnionType):
        return _convert_to_any(value, arguments)
    if kind in (bool, int):  # an int suits a float as it is
        with suppress(InputError):
            return check_value(value, kind, "")
    if not isinstance(kind, type):
        return value
    if isinstance(value, list):
        return _convert_list(value, kind, arguments)
    return _convert_mapping(value, kind, arguments) if isinstance(value, dict) else _convert_word(value, kind)


def _convert_to_any(value: Any, options: tuple[Any, ...]) -> Any:
    """An option that takes the value as it is comes first, so text stays text for ``str | Callable``."""
    for option in options:
        kind = typing.get_origin(option) or option
        if kind is typing.Literal and value in typing.get_args(option):
            return value
        if kind in (str, int, float, dict, Mapping, *_SEQUENCES) and isinstance(value, kind):
            return _convert(value, option)
    return next((made for option in options if (made := _convert(value, option)) is not value), value)


def _convert_list(items: list[Any], kind: Any, arguments: tuple[Any, ...]) -> Any:
    if kind in (np.ndarray, torch.Tensor):
        try:
            return _array(items, arguments) if kind is np.ndarray else torch.tensor(items, dtype=(*arguments, None)[0])
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{items} makes no array. Give numbers, in rows of equal length.") from None
    if hasattr(kind, "_fields"):  # a named tuple
        return _named_tuple(kind, items)
    if kind not in (tuple, set, frozenset, deque, *_SEQUENCES):
        return items
    one_each = kind is tuple and len(arguments) == len(items) and ... not in arguments
    kinds = arguments if one_each else (arguments[0] if arguments else Any,) * len(items)
    converted = list(map(_convert, items, kinds))
    if kind in (set, frozenset):  # which can hold no list
        return kind(tuple(item) if isinstance(item, list) else item for item in converted)
    return kind(converted) if kind in (tuple, deque) else converted


def _named_tuple(kind: Any, given: list[Any] | dict[str, Any]) -> Any:
    try:
        plain = kind(*given) if isinstance(given, list) else kind(**given)
    except TypeError:
        raise InputError(f"{kind.__name__} takes [{','.join(kind._fields)}], not {given}.") from None
    return kind(**_convert_fields(plain._asdict(), kind))


def _convert_fields(entries: dict[str, Any], record: type) -> dict[str, Any]:
    kinds = _field_kinds(record)
    return {name: _convert(item, kinds.get(name, Any)) for name, item in entries.items()}


def _array(items: list[Any], arguments: tuple[Any, ...]) -> np.ndarray:
    """Of the declared type of number, unless that would drop fractions."""
    array = np.array(items)
    for dtype in typing.get_args(arguments[1]) if arguments[1:] else ():
        if dtype in np.sctypeDict.values():
            cast = array.astype(dtype)
            return cast if cast.dtype.kind == "f" or np.array_equal(cast, array) else array
    return array


def _convert_mapping(entries: dict[Any, Any], kind: type, arguments: tuple[Any, ...]) -> Any:
    if dataclasses.is_dataclass(kind):
        return kind(**convert_arguments(kind, check_settings(kind, entries), ""))
    if hasattr(kind, "_fields"):
        return _named_tuple(kind, entries)
    if typing.is_typeddict(kind):
        return _convert_fields(entries, kind)
    if kind in (dict, Mapping) and arguments[1:]:
        return {_convert(key, arguments[0]): _convert(item, arguments[1]) for key, item in entries.items()}
    return entries


def _convert_word(value: str | float, kind: type) -> Any:
    if issubclass(kind, Enum):
        for member in kind:
            if value in (member.name, member.value):
                return member
        if isinstance(value, str):
            raise InputError(f"{kind.__name__} has no '{value}'. {suggest(value, kind.__members__)}")
    if isinstance(value, str) and (kind is Callable or (kind is type and not value.isidentifier())):  # as "float32"
        if not callable(found := locate(value)):
            raise InputError(f"{value} is neither a class nor a function.")
        return found
    return Path(value) if isinstance(value, str) and issubclass(kind, Path) else value
