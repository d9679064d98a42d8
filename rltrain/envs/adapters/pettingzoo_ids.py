"""Finds what makes a PettingZoo env, from an id of its registry or from the name of a module."""

import importlib.util
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from gymnasium.envs.registration import load_env_creator

from rltrain.core.errors import InputError, suggest
from rltrain.core.imports import import_source

Maker = Callable[..., Any]


def find_maker(name: str) -> Maker | None:
    if importlib.util.find_spec("pettingzoo") is None:
        return None
    if (maker := _registered(name.rpartition(":")[2])) is None:
        with suppress(InputError):
            return _defined(name)
    return maker


def require_maker(name: str) -> Maker:
    if "/" in name and not name.endswith(".py"):
        maker, hint = _registered(name), suggest(name, _registry())
    else:
        maker, hint = _registered(name) or _defined(name), f"Give it a parallel_env() or env(), or write {name}:Class."
    if maker is None:
        raise InputError(f"env.id={name} names no PettingZoo env. {hint}")
    return maker


def _registry() -> dict[str, Any]:
    """An env's parallel form is preferred, since it takes fewer steps. Before version 1.28 there may be no registry."""
    library = importlib.import_module("pettingzoo")
    return {**getattr(library, "aec_registry", {}), **getattr(library, "parallel_registry", {})}


def _registered(env_id: str) -> Maker | None:
    if env_id.startswith("mpe/") and importlib.util.find_spec("mpe2"):
        importlib.import_module("mpe2")  # which registers them
    if (spec := _registry().get(re.sub(r"_v(?=\d+$)", "-v", env_id))) is None:
        return None
    try:
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except ModuleNotFoundError as error:
        raise InputError(f"env.id={env_id} needs a package that is not installed: {error}") from error
    return partial(creator, **{"max_cycles": spec.max_cycles} if spec.max_cycles else {}, **spec.kwargs)


def _defined(module: str) -> Maker | None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning)  # PettingZoo would rather have its registry used
        defined = vars(import_source(module))
    return next((defined[name] for name in ("parallel_env", "env") if callable(defined.get(name))), None)
