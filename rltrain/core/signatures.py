"""Signatures that print as a reader would write them. Their annotations stay the real ones."""

import inspect
import re
import types
import typing
from typing import Annotated, Any, Literal


def type_text(annotation: Any) -> str:
    """``int | None`` for ``Optional[Annotated[int, ...]]``, and every class without its module."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return type_text(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(map(type_text, arguments)))
    if origin is not None and arguments:
        return f"{type_text(origin)}[{', '.join(map(repr if origin is Literal else type_text, arguments))}]"
    if isinstance(annotation, list):  # the arguments of a Callable
        return f"[{', '.join(map(type_text, annotation))}]"
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    if annotation is ... or annotation is types.NoneType:
        return "..." if annotation is ... else "None"
    return getattr(annotation, "__name__", str(annotation))


class _Text(str):
    """Prints without quotes."""

    __repr__ = str.__str__


def _shown(annotation: Any) -> Any:
    return annotation if annotation is inspect.Parameter.empty else _Text(type_text(annotation))


class _Parameter(inspect.Parameter):
    def plain(self) -> inspect.Parameter:
        default = self.default
        if default is not self.empty and re.match("<(?:class|.* at 0x)", repr(default)):
            default = _Text(getattr(default, "__name__", "...").replace("<lambda>", "..."))
        return inspect.Parameter(self.name, self.kind, default=default, annotation=_shown(self.annotation))

    def __str__(self) -> str:  # IPython prints them one by one
        return str(self.plain())


class ReadableSignature(inspect.Signature):
    def __init__(self, parameters: Any = (), **options: Any) -> None:
        own = [_Parameter(one.name, one.kind, default=one.default, annotation=one.annotation) for one in parameters]
        super().__init__(own, **options)

    def _plain(self) -> Any:
        parameters = [typing.cast("_Parameter", one).plain() for one in self.parameters.values()]
        return inspect.Signature(parameters, return_annotation=_shown(self.return_annotation))

    def __str__(self) -> str:
        return str(self._plain())

    def format(self, **options: Any) -> str:  # what help() calls from Python 3.13 on
        return self._plain().format(**options)
