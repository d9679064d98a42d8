"""Turns a loss's class into its maker, so that a variant of a shipped loss needs no maker of its own."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from rltrain.core.settings import call_chain, parameters_of
from rltrain.losses.loss import Loss, loss_maker

L = TypeVar("L", bound=Loss)

_SHARED_ARGUMENTS = """\
``specs`` is ``envs.specs``. ``network`` makes a module from its numbers of inputs and outputs, as ``MLP`` does.
``encoders`` gives entries of the observation their own modules by key, and ``image_encoder`` makes the module for
every other uint8 image. The remaining keywords are the settings of the class."""

_makers: dict[Any, Callable[..., Any]] = {}


def maker_of(kind: Callable[..., L]) -> Callable[..., L]:
    """The function that makes a subclass of a shipped loss from ``(specs, network, **settings)``.

    It is to ``MyLoss(SACLoss)`` what ``make_sac_loss`` is to ``SACLoss``: it checks the settings and calls the class
    method ``build``. A config needs none, since ``loss._target_`` may name the class itself. A class whose first
    parameter is not ``actor`` makes its own networks, and is returned as it is.
    """
    if not (isinstance(kind, type) and hasattr(kind, "build")):
        return kind
    parameters = (list(inspect.signature(each).parameters.values())[1:] for each in call_chain(kind))
    named = [each.name for own in parameters for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
    return kind if named[:1] != ["actor"] else _makers.get(kind) or named_maker(kind, kind.__qualname__)


def named_maker(loss_class: type[L], name: str) -> Callable[..., L]:
    """Its signature joins those of ``build`` along the bases, and leads on to the class's own settings."""
    kind: Any = loss_class

    def make(*args: Any, **settings: Any) -> Any:
        return kind.build(*args, **settings)

    builds = [vars(base)["build"].__get__(None, kind) for base in kind.__mro__ if "build" in vars(base)]
    parameters: dict[str, inspect.Parameter] = {}
    for build in builds:
        own = parameters_of(build)[0]
        declared = [own[name] for name in inspect.signature(build).parameters if name in own]
        parameters |= {each.name: each for each in declared if each.name not in parameters}
    listed = [*parameters.values(), inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD)]
    vars(make)["__signature__"] = inspect.Signature(sorted(listed, key=lambda each: each.kind), return_annotation=kind)
    make.__name__ = make.__qualname__ = name
    make.__module__, make.__annotations__ = kind.__module__, {"return": kind}
    notes = [inspect.cleandoc(build.__doc__) for build in reversed(builds) if build.__doc__]
    make.__doc__ = "\n\n".join([f"Make a ``{kind.__name__}`` with its networks.", _SHARED_ARGUMENTS, *notes])
    return _makers.setdefault(kind, loss_maker(make))
