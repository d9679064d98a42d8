"""Makes one env from its name, its class or its factory, or borrows the instance that was given."""

import copy
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym
import torch
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError, RLTrainError, brief_fault, import_extra, suggest
from rltrain.core.imports import import_source, legacy_gym
from rltrain.core.settings import parameters_of
from rltrain.envs import backends
from rltrain.envs.adapters import pettingzoo, pettingzoo_ids
from rltrain.envs.adapters.jax_startup import modest_jax
from rltrain.envs.conventions import as_vector
from rltrain.envs.lineup import Casting
from rltrain.envs.pool import EnvPool
from rltrain.envs.rendering import RENDER_FIX, keep_gl_contexts_apart
from rltrain.envs.repairs import accept_reset_options, layers
from rltrain.envs.resident import make_or_share
from rltrain.envs.simulator import Simulator
from rltrain.envs.sources import EnvSource
from rltrain.envs.tasks import Task
from rltrain.envs.tensor_simulator import twin_of

Made: TypeAlias = gym.Env | VectorEnv | Simulator


@dataclass(frozen=True)
class EnvLoader:
    backend: backends.Backend = "auto"
    max_episode_steps: int | None = None
    num_envs: int = 1  # of a simulator, and for the maker of a vector env
    render: bool = False
    frame_size: tuple[int, int] | None = None  # height and width, for simulators that can draw at any size
    render_mode: str = "rgb_array"
    device: torch.device | None = None  # of a simulator that can run anywhere
    action_mask: bool = False
    whole_info: bool = False
    casting: Casting = field(default_factory=Casting)

    @modest_jax()
    def load(self, task: Task, training: bool) -> Made:
        if self.render:  # what the env draws is checked, whatever its metadata says
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
        given = task.source if isinstance(task.source, str) else task.source.maker or task.source.instance
        settings = given, repr(task.kwargs), self.max_episode_steps, Path.cwd()
        try:
            made: Made = make_or_share(settings, self.num_envs, partial(self._load, task, training))
            return made
        except Exception as error:
            if not self.render or isinstance(error, RLTrainError):
                raise
            replace(self, render=False).load(task, training).close()  # a fault that is none of rendering shows here
            raise InputError(f"{task.id} cannot be made to render: {brief_fault(error)}. {RENDER_FIX}") from error

    def _load(self, task: Task, training: bool) -> Made:
        kwargs = copy.deepcopy(dict(task.kwargs))  # an env may change what it is given
        if not isinstance(task.source, str):
            return self._load_object(task.source, kwargs, training)
        if self.backend == "envpool":
            return EnvPool(task.id, kwargs, self.max_episode_steps, self.num_envs, self.action_mask, self.whole_info)
        if self.trains_on_twin(task):
            twin, original = twin_of(task.id), replace(self, backend="gymnasium")
            return self._call(task.id, twin, kwargs) if training else original._load_by_name(task.id, kwargs)
        if self.backend in backends.ADAPTERS and ":" not in task.id:
            return self._adapt(task.id, backends.adapter_of(self.backend).make(task.id, kwargs, self.max_episode_steps))
        if self._names_module(task.id):
            import_extra("pettingzoo", "pettingzoo")
            return self._call(task.id, pettingzoo_ids.require_maker(task.id), kwargs)
        return self._load_by_name(task.source, kwargs)

    def _names_module(self, name: str) -> bool:
        """As PettingZoo's envs are named. No Gymnasium id looks like ``mpe2.simple_spread_v4``."""
        is_dotted = (
            self.backend == "auto" and bool(re.fullmatch(r"\w+(\.\w+)+_v\d+", name)) and name not in gym.registry
        )
        return is_dotted or (self.backend == "pettingzoo" and ":" not in name)

    def trains_on_twin(self, task: Task) -> bool:
        """Everything else then plays Gymnasium's own env."""
        return self.backend == "tensor" and isinstance(task.source, str) and ":" not in task.source

    def _load_object(self, source: EnvSource, kwargs: dict[str, Any], training: bool) -> Made:
        if source.maker is not None:
            if backends.is_scenario(source.maker):
                return self._call(source.name, source.maker, kwargs)
            kwargs = self._maker_arguments(source.name, source.maker, kwargs)
        made = source.make(kwargs, training)
        is_borrowed = made is source.instance
        env = self._adapt(source.name, made)
        if isinstance(env, Simulator):  # it holds the episodes itself, so an instance can serve many
            return env
        if self.render:
            self._set_render_mode(env, is_borrowed)
        return self._limit(source.name, source.lend(env) if is_borrowed else env)

    def _set_render_mode(self, env: gym.Env | VectorEnv, is_borrowed: bool) -> None:
        """A lambda or an instance takes no such argument. One of the user's own ways to draw an image is kept."""
        for inner in (layer for layer in layers(env) if layer.unwrapped is layer):
            if not inner.render_mode or ("human" in (inner.render_mode, self.render_mode) and not is_borrowed):
                with suppress(AttributeError):
                    inner.render_mode = self.render_mode

    def _load_by_name(self, name: str, kwargs: dict[str, Any]) -> Made:
        """``name`` is a registered id, or ``module:X`` or ``file.py:X`` where X is an id, a class or a function."""
        source, _, env_id = name.rpartition(":")
        defined = vars(import_source(source)) if source else {}
        if callable(creator := defined.get(env_id)):
            return self._call(name, creator, kwargs)
        try:
            library, spec = self._find(name, env_id, own=[key for key, value in defined.items() if callable(value)])
        except InputError:
            if self.backend not in ("auto", "pettingzoo") or (maker := pettingzoo_ids.find_maker(name)) is None:
                raise
            return self._call(name, maker, kwargs)
        try:
            entry_point = spec.entry_point or spec.vector_entry_point
            creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
            if spec.entry_point is None:
                return self._call(name, partial(creator, **spec.kwargs), kwargs)
            kwargs = self._arguments(name, creator, self._frame_size(spec) | kwargs, given=spec.kwargs)
            # The batch checks what the env returns, on every step and with clearer errors.
            settings = {"max_episode_steps": self.max_episode_steps, "disable_env_checker": True}
            return self._adapt(name, library.make(spec.id, **settings | kwargs))
        except (gym.error.DependencyNotInstalled, library.error.DependencyNotInstalled) as error:
            raise backends.explain_missing(name, error) from error

    def _call(self, name: str, creator: Callable[..., Any], kwargs: dict[str, Any]) -> Made:
        if backends.is_scenario(creator):
            own = {key: kwargs.pop(key) for key in parameters_of(creator)[0] if key in kwargs}
            return self._adapt(name, (creator(**self._arguments(name, creator, own)), kwargs))
        try:
            made = creator(**self._maker_arguments(name, creator, dict(kwargs)))
        except TypeError as error:  # a function may pass its keywords on, as PettingZoo's do
            for key in (key for key in kwargs if f"unexpected keyword argument '{key}'" in str(error)):
                raise InputError(f"env.kwargs.{key} is not an argument of {name}.") from error
            raise
        return self._limit(name, self._adapt(name, made))

    def _maker_arguments(self, name: str, creator: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if "num_envs" in parameters_of(creator)[0]:
            kwargs.setdefault("num_envs", self.num_envs)
        return self._arguments(name, creator, kwargs)

    def _limit(self, name: str, env: Made) -> Made:
        if self.max_episode_steps is None or isinstance(env, Simulator):
            return env
        if isinstance(env, VectorEnv):
            raise InputError(f"env.max_episode_steps cannot limit the vector env {name}. Set the limit inside it.")
        return gym.wrappers.TimeLimit(env, self.max_episode_steps)

    def _find(self, name: str, env_id: str, own: list[str]) -> tuple[Any, Any]:
        """The library that knows the id, and its entry there."""
        library = legacy_gym() if self.backend == "gym" else gym
        if self.backend == "dm_control":
            env_id = f"dm_control/{env_id.removeprefix('dm_control/').removesuffix('-v0')}-v0"
        if self.backend == "auto" and env_id not in gym.registry and "gym" in sys.modules and ":" in name:
            legacy = sys.modules["gym"]  # the user's module may have registered it there
            library = legacy if env_id in legacy.envs.registry else gym
        if library is gym:
            backends.register_family(env_id)
        if env_id not in library.envs.registry:
            hint = suggest(env_id, [*library.envs.registry, *own])
            hint = hint if hint.startswith("Did") else "Name a registered id, module:Id or file.py:Class."
            raise InputError(f"env.id={name}: there is no env '{env_id}'. {hint}")
        return library, library.envs.registry[env_id]

    def _arguments(
        self, name: str, creator: Callable[..., Any], kwargs: dict[str, Any], given: Mapping[str, Any] = {}
    ) -> dict[str, Any]:
        parameters, takes_any = parameters_of(creator)
        for key in kwargs:
            if key not in parameters and not takes_any:
                hint = suggest(key, parameters) if parameters else "It takes none."
                raise InputError(f"env.kwargs.{key} is not an argument of {name}. {hint}")
        if self.render and (takes_any or "render_mode" in parameters):
            kwargs.setdefault("render_mode", self.render_mode)
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in kwargs and key not in given:
                raise InputError(f"env.id={name} needs a value for its argument {key}. Add +env.kwargs.{key}=...")
        backends.hush_simulators()  # by now the creator's module is imported, and no model is compiled yet
        return convert_arguments(creator, kwargs, "env.kwargs.", defaults=given)

    def _frame_size(self, spec: Any) -> dict[str, Any]:
        """Drawing a small frame is many times quicker than drawing a large one and shrinking it."""
        size = dict(zip(("height", "width"), self.frame_size, strict=True)) if self.frame_size else {}
        if self.render and spec.namespace == "dm_control":
            return {"render_kwargs": {"camera_id": 0, **size}}  # the camera that follows the body
        return size if self.render and str(spec.entry_point).startswith("gymnasium.envs.mujoco") else {}

    def _adapt(self, name: str, made: Any) -> Made:
        backends.hush_simulators()  # again, for a function that imports it only when called
        backend = "pettingzoo" if backends.is_pettingzoo(made) else backends.backend_of(made)
        if self.backend in (*backends.ADAPTERS, "pettingzoo") and backend != self.backend:
            raise InputError(f"env.backend={self.backend} cannot run a {type(made).__name__}. Remove env.backend.")
        if backend == "pettingzoo":
            return pettingzoo.adapt(made, self.casting, self.max_episode_steps)
        if backend:
            placement: dict[str, Any] = {"device": self.device} if self.device else {}
            placement |= {"casting": self.casting} if backends.ADAPTERS[backend].has_agents else {}
            simulator: Simulator = backends.adapter_of(backend)(
                made, self.num_envs, self.max_episode_steps, **placement
            )
            return simulator
        keep_gl_contexts_apart()
        accept_reset_options(made)
        env: gym.Env | VectorEnv = as_vector(backends.as_gymnasium(made, self.render_mode if self.render else None))
        _require_interface(name, env)
        return env


def _require_interface(name: str, env: Any) -> None:
    if not isinstance(env, gym.Env | VectorEnv):
        raise InputError(f"env.id={name} made a {type(env).__name__}. It must make a gymnasium.Env or VectorEnv.")
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    for space in (f"{prefix}observation_space", f"{prefix}action_space"):
        if getattr(env, space, None) is None:
            raise InputError(f"env.id={name} has no {space}. Set it to a Gymnasium space in __init__.")
    parameters, takes_any = parameters_of(env.reset)
    if "seed" not in parameters and not takes_any:
        raise InputError(f"env.id={name} cannot be seeded. Define reset(self, *, seed=None, options=None).")
