"""Runs a TensorEnv: it holds the state, and does the resets and the time limit."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.core.seeding import derive_seed, generator_state, is_generator, separate_randomness, set_generator_state
from rltrain.core.settings import Count, check_value
from rltrain.core.transfers import to_numpy
from rltrain.core.tree import leaf_at
from rltrain.envs.access import Access, Place
from rltrain.envs.actions import TensorActions
from rltrain.envs.observations import field_name
from rltrain.envs.simulator import Simulator, Transitions
from rltrain.envs.tensor_env import State, TensorEnv
from rltrain.envs.twins import TWINS
from rltrain.transforms.arrays import arrange, parts_of

_TRIAL_SEED = 1_618_033
_LONGEST_SEARCHED = 100


def twin_of(env_id: str) -> type[TensorEnv]:
    if env_id not in TWINS:
        raise InputError(
            f"env.backend=tensor has no twin of '{env_id}'. {suggest(env_id, TWINS)} "
            "For a TensorEnv of your own, set env.id=file.py:Class."
        )
    return TWINS[env_id]


class TensorSimulator(Simulator):
    """Every step makes a start for every env and keeps those that it needs, so that no shape depends on a value.

    Steps draw from torch's global generator, as the policy does that is recorded with them.
    """

    restorable = recordable = True

    def __init__(
        self, env: TensorEnv, num_envs: int, max_episode_steps: int | None = None, device: torch.device | None = None
    ) -> None:
        self.env, self.num_envs, self._name, self._limit = env, num_envs, type(env).__name__, max_episode_steps
        _require_interface(self._name, env)
        self._first_limit = env.max_episode_steps
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.frame_fields, self.render_fps = env.frame_fields, env.render_fps
        self.device = env.device = device or torch.device(env.device)
        for name, value in _attributes(env).items():
            if (moved := _moved(value, self.device)) is not value:
                setattr(env, name, moved)
        self._parts = [(place, part.shape or ()) for place, part in parts_of(env.observation_space)]
        self._steps = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        self._state: State = {}
        self._shown: State = {}  # the first env's state before any reset, if it can be drawn

    @torch.no_grad()
    def reset(self, seeds: Sequence[int]) -> Any:
        for name, generator in self._generators():
            if name.partition("[")[0] in vars(self.env):  # not its class's, which the evaluation's env shares
                _reseed(generator, derive_seed(seeds[0], name))
        with separate_randomness(seeds[0]):
            start = self._start()
            obs = self._observe(start)
        _hold(self._state, start)
        self._steps.zero_()
        self._show(start)
        return arrange(self.observation_space, iter(obs))

    @torch.no_grad()
    def step(self, action: Any) -> Transitions:
        state, reward, terminated = self._advance(action)
        next_obs, start = self._observe(state), self._start()
        steps, limit = self._steps.add_(1), self.env.max_episode_steps
        if self._limit and limit == self._first_limit:  # or else envs.set has changed it
            limit = self._limit
        truncated = steps >= limit if limit else torch.zeros_like(terminated)
        ended = terminated | truncated
        obs = [where_rows(ended, first, last) for first, last in zip(self._observe(start), next_obs, strict=True)]
        _hold(self._state, {key: where_rows(ended, start[key], state[key]) for key in state})
        steps.masked_fill_(ended, 0)
        self._show(state)
        next_obs, obs = (arrange(self.observation_space, iter(parts)) for parts in (next_obs, obs))
        return Transitions(next_obs, reward, terminated, truncated, obs, state)

    def try_out(self, actions: TensorActions) -> None:
        """Two steps that leave no trace, to find mistakes before a run begins. The first may fill a cache."""
        action, generators = torch.zeros(self.num_envs, actions.size, device=self.device), self._generator_states()
        self.reset([_TRIAL_SEED])
        with separate_randomness(_TRIAL_SEED):
            seed = torch.initial_seed()
            self.step(actions(action))
            before = dict(_held(_attributes(self.env)))
            own = {name: value for name, value in before.items() if isinstance(value, Tensor)}
            versions = _versions(own)
            self.step(actions(action))
            if torch.initial_seed() != seed:
                raise InputError(f"{self._name} seeds torch, so every episode would be alike. Leave that to rltrain.")
        self._set_generators(generators)
        for name in (name for name, version in _versions(own).items() if version != versions[name]):
            raise InputError(f"{self._name} changes self.{name} as it runs. Keep whatever changes in the state.")
        for name, value in _held(_attributes(self.env)):
            if isinstance(value, int | float | Tensor) and value is not before.get(name):
                log.warning(f"{self._name} changes self.{name} as it runs, which no checkpoint holds. Use the state.")
                break

    def accesses(self) -> list[Access]:
        return [_OnDevice(self.env, self.device)]

    def render(self) -> Any:
        image = self.env.render(dict(self._shown))
        return to_numpy(image) if isinstance(image, Tensor) else image

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(self._state), "steps": self._steps, "generators": self._generator_states()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if _layout(state["state"]) != _layout(self._state):
            raise InputError(
                f"The checkpoint holds states of {self._name} with {_layout(state['state'])}, and its reset() now "
                f"gives {_layout(self._state)}. Undo that change, or start a new run from this one's weights."
            )
        _hold(self._state, state["state"])
        self._steps.copy_(state["steps"])
        self._set_generators(state["generators"])

    def _show(self, state: State) -> None:
        if type(self.env).render is not TensorEnv.render:
            _hold(self._shown, {key: rows[:1] for key, rows in state.items()})

    def _start(self) -> State:
        return self._checked_state("reset", self.env.reset(self.num_envs))

    def _advance(self, action: Any) -> tuple[State, Tensor, Tensor]:
        result = self._call(self.env.step, "step", self._state, action)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise InputError(f"{self._name}.step() must return (state, reward, terminated).")
        state = self._checked_state("step", result[0])
        reward = self._checked("step", "the reward", result[1], ())
        terminated = self._checked("step", "terminated", result[2], ())
        if terminated.dtype != torch.bool:
            raise InputError(f"{self._name}.step() gives terminated as {terminated.dtype}, where torch.bool is needed.")
        # What it has passed on from the old state would change as the new one takes its place.
        held = {rows.untyped_storage().data_ptr() for rows in self._state.values()}

        def apart(rows: Tensor) -> Tensor:
            return rows.clone() if rows.untyped_storage().data_ptr() in held else rows

        return {key: apart(rows) for key, rows in state.items()}, apart(reward), apart(terminated)

    def _observe(self, state: State) -> list[Tensor]:
        obs, parts = self._call(self.env.observe, "observe", state), []
        for place, shape in self._parts:
            name = field_name(tuple(map(str, place)))
            try:
                value = None if place and isinstance(obs, Tensor) else leaf_at(obs, place)
            except (LookupError, TypeError):
                value = None
            parts.append(self._checked("observe", name, value, shape))
        return parts

    def _call(self, function: Callable[..., Any], method: str, state: State, *arguments: Any) -> Any:
        versions = _versions(state)
        result = function(dict(state), *arguments)
        for key in (key for key, version in _versions(state).items() if version != versions[key]):
            raise InputError(
                f"{self._name}.{method}() changes state['{key}'] in place. Make a new tensor, as in x = x + 1, "
                "or clone it first."
            )
        return result

    def _checked_state(self, method: str, state: Any) -> State:
        if not isinstance(state, Mapping) or not state:
            raise InputError(f"{self._name}.{method}() must give the state as a dict of tensors, not {_kind(state)}.")
        for key, rows in state.items():
            self._checked(method, f"state['{key}']", rows, None)
        if self._state and (layout := _layout(state)) != (held := _layout(self._state)):
            key = next(key for key in held | layout if held.get(key) != layout.get(key))
            raise InputError(
                f"{self._name}.{method}() gives state['{key}'] as {layout.get(key, 'nothing')}, and the first reset() "
                f"gave {held.get(key, 'nothing')}. Every state must have the same keys, shapes and types."
            )
        return dict(state)

    def _checked(self, method: str, name: str, value: Any, shape: tuple[int, ...] | None) -> Tensor:
        """``shape`` is that of a row. None allows any."""
        gives = f"{self._name}.{method}() gives {name} as {_kind(value)}"
        if not isinstance(value, Tensor) or value.shape[:1] != (self.num_envs,) or shape not in (None, value.shape[1:]):
            needed = [self.num_envs, *shape] if shape is not None else f"[{self.num_envs}, ...]"
            raise InputError(f"{gives}, where a tensor of shape {needed} is needed: a row for each env.")
        if value.device.type != self.device.type:
            raise InputError(f"{gives} on {value.device}, not on {self.device}. Make tensors with device=self.device.")
        return value

    def _generators(self) -> Iterator[tuple[str, Any]]:
        held = _held(_attributes(self.env))
        return ((name, value) for name, value in held if is_generator(value) or isinstance(value, torch.Generator))

    def _generator_states(self) -> dict[str, Any]:
        return {
            name: generator_state(one) if is_generator(one) else one.get_state() for name, one in self._generators()
        }

    def _set_generators(self, states: Mapping[str, Any]) -> None:
        for name, generator in self._generators():
            if name in states:
                set_generator_state(generator, states[name])


class _OnDevice(Access):
    """A tensor that is set goes to the env's device. The next one fills the same memory, which a replay reads."""

    def __init__(self, env: TensorEnv, device: torch.device) -> None:
        self._layers = [env]  # also a twin, which would pass for one of rltrain's wrappers
        self._device, self._own = device, dict[Place, Tensor]()  # the env's first may be its class's, and so shared

    def set(self, place: Place, value: Any) -> None:
        if (own := self._own.get(place)) is not None and own is self.get(place) and _kind(own) == _kind(value):
            own.detach().copy_(value)
            return
        super().set(place, value := _moved(value, self._device))
        if isinstance(value, Tensor):
            self._own[place] = value


def where_rows(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def _hold(held: State, state: State) -> None:
    """In the same memory each time, since a recorded step points to it."""
    for key, rows in state.items():
        if key not in held:
            held[key] = rows.new_empty(rows.shape)
        held[key].copy_(rows)


def _require_interface(name: str, env: TensorEnv) -> None:
    for space in ("observation_space", "action_space"):
        if getattr(env, space, None) is None:
            raise InputError(f"env.id={name} has no {space}. Set it to the Gymnasium space of one env.")
    for method in ("reset", "observe", "step"):
        if getattr(getattr(env, method), "__func__", None) is getattr(TensorEnv, method):
            raise InputError(f"env.id={name} has no {method}(). A TensorEnv defines reset, observe and step.")
    check_value(env.max_episode_steps, Count | None, f"{name}.max_episode_steps")


def _attributes(env: TensorEnv) -> dict[str, Any]:
    """Its class's too."""
    owners = (*reversed(type(env).__mro__), env)
    return {name: value for owner in owners for name, value in vars(owner).items() if not name.startswith("__")}


def _held(values: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Attributes by name, and what lies in those that are lists, tuples and dicts, but not in tables of data."""
    for key, value in values.items():
        name = f"{path}[{key!r}]" if path else key
        if type(value) in (list, tuple, dict) and len(value) <= _LONGEST_SEARCHED and name.count("[") < 4:
            yield from _held(value if type(value) is dict else dict(enumerate(value)), name)
        else:
            yield name, value


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _moved(value: Any, device: torch.device) -> Any:
    """The same object, if it holds nothing that lies elsewhere."""
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, nn.Module):  # a copy, since its class may share it with the evaluation's env
        is_there = all(tensor.device == device for tensor in value.state_dict().values())
        return value if is_there else copy.deepcopy(value).to(device)
    if type(value) in (list, tuple, dict):
        old = list(value.values() if type(value) is dict else value)
        new = [_moved(item, device) for item in old]
        if any(one is not other for one, other in zip(old, new, strict=True)):
            return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)
    return value


def _versions(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {key: tensor._version for key, tensor in tensors.items() if not tensor.is_inference()}


def _layout(state: Mapping[str, Tensor]) -> dict[str, str]:
    return {key: _kind(rows) for key, rows in state.items()}


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return "nothing" if value is None else f"a {type(value).__name__}"
