"""Checks settings against the signature that takes them, so that each is declared once: type, range and default."""

import builtins
import contextlib
import functools
import inspect
import numbers
import os
import sys
import textwrap
import types
import typing
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

from rltrain.core.errors import InputError, suggest
from rltrain.core.signatures import ReadableSignature
from rltrain.core.synonyms import SYNONYMS, keys_for, translate, translate_keyword

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    """A condition on a setting, for use in ``Annotated``."""

    holds: Callable[[Any], bool]
    wording: str

    def __repr__(self) -> str:
        return repr(self.wording)


Count = Annotated[int, Rule(lambda value: value >= 1, "at least 1")]
Whole = Annotated[int, Rule(lambda value: value >= 0, "at least 0")]
Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda value: value >= 0, "at least 0")]
Fraction = Annotated[float, Rule(lambda value: 0 <= value <= 1, "from 0 to 1")]
PositiveFraction = Annotated[float, Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")]


def check_settings(
    target: Callable[..., Any], settings: Mapping[str, Any], prefix: str = "", supplied: Collection[str] = ()
) -> dict[str, Any]:
    """The settings as ``target`` wants them (``1e6`` becomes an int), or an InputError that names the wrong one.

    ``supplied`` are the parameters that the caller fills in itself.
    """
    parameters, takes_any = parameters_of(target)
    parameters = {name: parameter for name, parameter in parameters.items() if name not in supplied}
    for name in settings:
        if name not in parameters and not takes_any:
            hint = suggest_key(f"{prefix}{name}", [prefix + known for known in parameters])
            if not prefix and name in SYNONYMS:  # a call from Python
                hint = translate_keyword(name, parameters)
            raise InputError(f"{prefix}{name} is not a setting of {_name_of(target)}. {hint}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in settings:
            raise InputError(f"{_name_of(target)} needs a value for {prefix}{name}.")
    return {
        name: check_argument(value, parameters[name], prefix + name) if name in parameters else value
        for name, value in settings.items()
    }


def check_argument(value: Any, parameter: inspect.Parameter, name: str) -> Any:
    if parameter.annotation is parameter.empty and type(parameter.default) in (bool, int, float):
        # Only a hint, so nothing is refused. But 1e6 suits a default of 10, and "false" must not count as true.
        for kind in (bool,) if isinstance(parameter.default, bool) else (type(parameter.default), float):
            with contextlib.suppress(_UnfitError):
                return _convert(value, kind)
    return check_value(value, parameter.annotation, name)


def suggest_key(key: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest of the ``known`` dotted keys, or rltrain's key for another library's name."""
    if key.startswith(("recorder.", "eval")):  # a key of env would change training too
        known = {f"recorder.{one}" if one.startswith("env.") else one for one in known} - {key}
    if key.startswith("recorder.kwargs"):
        return f"Did you mean '{key.replace('recorder.', 'recorder.env.', 1)}'?"
    section, name = key[: key.rfind(".") + 1], key.rpartition(".")[2]
    # Compared without the section that they share, which would make any two look alike.
    beside = [rest for one in known if one.startswith(section) and "." not in (rest := one.removeprefix(section))]
    if elsewhere := sorted((one for one in known if one.rpartition(".")[2] == name), key=lambda one: (len(one), one)):
        return f"Did you mean '{elsewhere[0]}'?"
    if beside and section.count(".") > 1:  # a part's own arguments, such as a hook's: the key is meant for that part
        name = next((own for one in keys_for(name) if (own := one.rpartition(".")[2]) in beside), name)
    elif foreign := [part for part in key.split(".") if part in SYNONYMS and key not in keys_for(part)]:
        return translate(foreign[-1])
    if beside:
        return suggest(name, beside).replace("mean '", f"mean '{section}")
    return hint if (hint := suggest(key, known)).startswith("Did") else "Remove it, or see --cfg job for the keys."


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Give callers from Python the checks that a config gets, and a ``readable`` signature."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        positional = list(_signature(function).parameters.values())[: len(args)]
        values = list(args)
        for place, parameter in enumerate(positional):
            if isinstance(values[place], str | int | float):  # the others are parts, not settings
                values[place] = check_value(values[place], parameter.annotation, parameter.name)
        return function(*values, **check_settings(function, kwargs, supplied=[one.name for one in positional]))

    return typing.cast("Callable[P, R]", _show_signature(call, function))


def readable(kind: type[R]) -> type[R]:
    """For ``help()``: show a class's settings with plain types, and those that ``**settings`` stands for by name.

    A class method passes its ``**settings`` on to the same method of the bases, and then to the class.
    """
    for name, member in list(vars(kind).items()):
        if name == "__init__":
            setattr(kind, name, _show_signature(_wrapper_of(member), kind))
        elif isinstance(member, classmethod) and "settings" in _signature(member.__func__).parameters:
            methods = [getattr(base, name) for base in kind.__mro__ if name in vars(base)]
            setattr(kind, name, classmethod(_show_signature(_wrapper_of(member.__func__), *methods, kind)))
    return kind


def _wrapper_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _show_signature(wrapper: F, *takers: Callable[..., Any]) -> F:
    """The wrapped function's parameters, and the keywords of all that take its settings, in the order of the calls."""
    declared = inspect.signature(_declared(vars(wrapper)["__wrapped__"]))
    shown = dict(declared.parameters)
    for taker in takers:
        settings, takes_any = parameters_of(taker)
        shown |= {name: each for name, each in settings.items() if each.kind is each.KEYWORD_ONLY and name not in shown}
    parameters = [each for each in shown.values() if takes_any or each.kind is not each.VAR_KEYWORD]
    parameters.sort(key=lambda each: each.kind)
    vars(wrapper)["__signature__"] = ReadableSignature(parameters, return_annotation=declared.return_annotation)
    return wrapper


def _declared(function: Callable[..., Any]) -> Callable[..., Any]:
    """Without the wrappers that show another signature, which was made before all names in it may have existed."""
    if inspect.ismethod(function):
        return types.MethodType(_declared(function.__func__), function.__self__)
    while inspect.isfunction(function) and isinstance(vars(function).get("__signature__"), ReadableSignature):
        function = vars(function)["__wrapped__"]
    return function


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters of ``target`` by name, and whether it takes any other keyword too.

    A parameter named ``**settings`` is followed to the keyword-only parameters that it stands for: from a maker to
    the class that it returns, and from a class to its base.
    """
    parameters: dict[str, inspect.Parameter] = {}
    rest = None
    for depth, function in enumerate(call_chain(target)):
        rest = None
        for place, (name, parameter) in enumerate(_signature(function).parameters.items()):
            is_instance = isinstance(target, type) and place == 0
            if parameter.kind is parameter.VAR_KEYWORD:
                rest = name
            elif parameter.kind is parameter.KEYWORD_ONLY or (
                depth == 0 and parameter.kind is parameter.POSITIONAL_OR_KEYWORD and not is_instance
            ):
                parameters.setdefault(name, parameter)
        if rest != "settings":
            break
    return parameters, rest is not None


def call_chain(target: Callable[..., Any]) -> list[Callable[..., Any]]:
    if isinstance(target, type):
        # object and nn.Module take no settings, whatever their signatures say.
        bases = [base for base in target.__mro__ if base.__module__ not in ("builtins", "torch.nn.modules.module")]
        return [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    made = _signature(target).return_annotation
    return [
        target,
        *(call_chain(made) if isinstance(made, type) and made not in (Any, inspect.Signature.empty) else []),
    ]


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    function = _declared(function)
    # A name that exists only for type checkers stands for any value, and the other annotations still count.
    names = ChainMap(getattr(inspect.unwrap(function), "__globals__", {}), vars(builtins), defaultdict(lambda: Any))
    with contextlib.suppress(AttributeError, SyntaxError, TypeError, ValueError):
        return inspect.signature(function, eval_str=True, locals=names)
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return inspect.signature(lambda *args, **kwargs: None)


def _name_of(target: Callable[..., Any]) -> str:
    return getattr(target, "__qualname__", repr(target)).removesuffix(".__init__")


class _UnfitError(Exception):
    """A value does not fit a type. The message says what would."""


def check_value(value: Any, annotation: Any, name: str) -> Any:
    try:
        return _convert(value, annotation)
    except _UnfitError as wanted:
        shown = "null" if value is None else textwrap.shorten(repr(value), 80, placeholder=" ...")
        choices = _choices(annotation)
        hint = suggest(value, choices) if choices and isinstance(value, str) else ""
        raise InputError(
            f"{name} must be {wanted}, not {shown}. {hint if hint.startswith('Did') else ''}".rstrip()
        ) from None


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is Literal:
        return [str(choice) for choice in typing.get_args(annotation)]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _convert(value: Any, annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        value = _convert(value, arguments[0])
        for rule in arguments[1:]:
            if isinstance(rule, Rule) and not rule.holds(value):
                raise _UnfitError(rule.wording)
    elif origin in (typing.Union, types.UnionType):
        return _convert_to_any(value, arguments)
    elif origin is Literal:
        _require(value in arguments, " or ".join(map(str, arguments)))
        return arguments[arguments.index(value)]
    elif origin in (int, float):
        return _convert_number(value, origin)
    elif origin is bool:
        value = {"true": True, "false": False}.get(value.lower(), value) if isinstance(value, str) else value
        _require(isinstance(value, bool), "true or false")
    elif origin is str:
        _require(isinstance(value, str | int | float) and not isinstance(value, bool), "text")
        return str(value)
    elif origin is Path:
        _require(isinstance(value, str | os.PathLike), "a path")
    elif origin is types.NoneType:
        _require(value is None or (isinstance(value, str) and value.lower() in ("none", "null")), "null")
        return None
    elif origin in (list, Sequence) and arguments:
        _require(isinstance(value, Sequence) and not isinstance(value, str), "a list, such as [a,b]")
        return [_convert_item(item, arguments[0], "a list") for item in value]
    elif origin is tuple and arguments:
        items = _convert(value, list[Any])
        kinds = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        _require(len(items) == len(kinds), f"a list of {len(kinds)} values")
        items = [_convert_item(item, kind, "a list") for item, kind in zip(items, kinds, strict=True)]
        return tuple(items) if isinstance(value, tuple) else items  # a config holds lists
    elif origin in (dict, Mapping) and arguments:
        _require(isinstance(value, Mapping), "a mapping, such as {key:value}")
        return {key: _convert_item(item, arguments[1], "a mapping") for key, item in value.items()}
    return value


def _require(condition: bool, wanted: str) -> None:
    if not condition:
        raise _UnfitError(wanted)


def _convert_to_any(value: Any, options: Sequence[Any]) -> Any:
    if type(value) in options:
        return _convert(value, type(value))
    wanted = []
    for option in options:
        try:
            return _convert(value, option)
        except _UnfitError as unfit:
            wanted.append(str(unfit))
    raise _UnfitError(" or ".join(wanted))


def _convert_item(item: Any, annotation: Any, container: str) -> Any:
    try:
        return _convert(item, annotation)
    except _UnfitError as wanted:
        raise _UnfitError(f"{container} in which each value is {wanted}") from None


def _convert_number(value: Any, kind: type) -> Any:
    if isinstance(value, str):  # quoted in a YAML file
        with contextlib.suppress(ValueError):
            value = int(value) if value.replace("_", "").isdecimal() else float(value)
    wanted = "a whole number" if kind is int else "a finite number"
    _require(not callable(value), f"{wanted} (loss.schedules changes a setting over the run)")
    _require(isinstance(value, numbers.Real) and not isinstance(value, bool), wanted)
    value = value if isinstance(value, numbers.Integral) else float(value)  # numpy would compare in float32
    _require(abs(value) <= sys.float_info.max and (kind is float or value == int(value)), wanted)
    _require(kind is float or abs(value) < 2**64, "below 2**64")
    return kind(value)
