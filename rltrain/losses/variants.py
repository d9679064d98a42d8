"""Turns a loss's class into its maker, so that a variant of a shipped loss needs no maker of its own."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from rltrain.core.settings import call_chain, parameters_of
from rltrain.losses.loss import Loss, loss_maker

L = TypeVar("L", bound=Loss)

_SHARED_ARGUMENTS = """\
``specs`` is ``envs.specs``. ``network`` makes a module from its numbers of inputs and outputs, as ``MLP`` does.
``encoders`` gives entries of the observation their own modules by key, and ``image_encoder`` makes the module for
every other uint8 image. The remaining keywords are the settings of the class."""


def maker_of(loss_class: type[L]) -> Callable[..., L]:
    """The function that makes a subclass of a shipped loss from ``(specs, network, **settings)``.

    It is to ``MyLoss(SACLoss)`` what ``make_sac_loss`` is to ``SACLoss``: it checks the settings and calls the class
    method ``build``. A config needs none, since ``loss._target_`` may name the class itself.
    """
    return _variant_maker(loss_class)


def as_maker(target: Any) -> Any:
    """What a config calls for its ``loss._target_``. A class that takes its networks, first ``actor``, is built."""
    if not (isinstance(target, type) and issubclass(target, Loss) and hasattr(target, "build")):
        return target
    parameters = (list(inspect.signature(each).parameters.values())[1:] for each in call_chain(target))
    named = [each.name for own in parameters for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
    return maker_of(target) if named[:1] == ["actor"] else target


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
    return loss_maker(make)


@cache
def _variant_maker(loss_class: Any) -> Any:
    maker = named_maker(loss_class, loss_class.__name__)
    vars(maker)["loss_class"] = loss_class  # what a saved config names in its place
    return maker
