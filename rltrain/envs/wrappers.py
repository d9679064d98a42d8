"""Gymnasium wrappers that a config or a caller lists."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import gymnasium as gym
from gymnasium.wrappers import vector

from rltrain.core.console import log
from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError, suggest
from rltrain.core.imports import locate
from rltrain.core.settings import Rule, check_settings, parameters_of
from rltrain.envs.repairs import accept_reset_options, layers

WrapperEntry = str | Mapping[str, Any] | Annotated[Callable[..., Any], Rule(callable, "a class or a function")]

# Their statistics would differ from env to env, start afresh in evaluation and be missing from a saved policy.
_NORMALISERS = (
    gym.wrappers.NormalizeObservation,
    gym.wrappers.NormalizeReward,
    vector.NormalizeObservation,
    vector.NormalizeReward,
)


def wrapper_name(entry: WrapperEntry) -> str:
    target = _without_partial(_target_of(entry))
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def configured(entry: Any) -> dict[str, Any]:
    """The settings beside an entry's ``_target_``. A bare name has none."""
    return {key: entry[key] for key in entry if key != "_target_"} if isinstance(entry, Mapping) else {}


def apply_wrappers(env: gym.Env, entries: Sequence[WrapperEntry]) -> gym.Env:
    """Innermost first. A bare name is one of ``gymnasium.wrappers``."""
    for entry in entries:
        name = wrapper_name(entry)
        wrapper = _locate_wrapper(_target_of(entry), name)
        try:
            env = wrapper(env, **_arguments(wrapper, configured(entry), name))
        except (AssertionError, TypeError, ValueError, gym.error.Error) as error:
            if not _without_partial(wrapper).__module__.startswith("gymnasium."):
                raise  # the user's own code keeps its traceback
            raise InputError(f"env.wrappers: {name} refuses this env or these arguments. {error}") from None
        if not isinstance(env, gym.Env):
            raise InputError(f"env.wrappers: {name} made a {type(env).__name__}. It must make a gymnasium.Env.")
        accept_reset_options(env)
    return env


def warn_of_normalisers(name: str, env: Any) -> None:
    """Those that the env's own maker, or a function among the wrappers, has put around it."""
    for kind in dict.fromkeys(type(layer).__name__ for layer in layers(env) if isinstance(layer, _NORMALISERS)):
        log.warning(
            f"{name} is wrapped in {kind}, whose statistics no policy can save: they start afresh "
            "in every evaluation, and so distort its scores. Remove it and use transforms=vecnorm."
        )


def _target_of(entry: WrapperEntry) -> Any:
    target = entry.get("_target_") if isinstance(entry, Mapping) else entry
    if not (isinstance(target, str) or callable(target)):
        raise InputError(f"env.wrappers holds {entry}. Write a name, or {{_target_: Name, argument: value}}.")
    return target


def _without_partial(target: Any) -> Any:
    return target.func if isinstance(target, partial) else target


def _locate_wrapper(target: Any, name: str) -> Any:
    if isinstance(target, str) and name.isidentifier():
        known = [entry for entry in gym.wrappers.__all__ if entry[0].isupper()]
        if name not in known:
            raise InputError(f"env.wrappers: Gymnasium has no wrapper '{name}'. {suggest(name, known)}")
        target = name = f"gymnasium.wrappers.{name}"
    wrapper = locate(target) if isinstance(target, str) else target
    if _without_partial(wrapper) in _NORMALISERS:
        raise InputError(f"env.wrappers: {name} keeps statistics that no policy can save. Use transforms=vecnorm.")
    if not callable(wrapper):
        raise InputError(f"env.wrappers: {name} is neither a class nor a function.")
    return wrapper


def _arguments(wrapper: Any, settings: dict[str, Any], name: str) -> dict[str, Any]:
    prefix, supplied = f"env.wrappers.{name}.", list(parameters_of(wrapper)[0])[:1]
    return convert_arguments(wrapper, check_settings(wrapper, settings, prefix, supplied), prefix)
