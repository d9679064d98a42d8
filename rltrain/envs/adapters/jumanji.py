"""Jumanji's envs."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import Space, spaces
from jumanji import registration, specs, wrappers

from rltrain.core.conversion import convert_arguments
from rltrain.core.settings import parameters_of
from rltrain.envs.adapters.jax import (
    JaxSimulator,
    JaxStep,
    photograph,
    refuse_batching_wrappers,
    require_known,
    require_settings,
)
from rltrain.transforms.arrays import MASK_KEY


class JumanjiSimulator(JaxSimulator):
    """Observations are read as numbers, whatever their specs say: several envs leave their declared ranges."""

    render_fps = 5  # as in Jumanji's own animations

    def __init__(self, env: Any, num_envs: int, max_episode_steps: int | None = None, device: Any = None) -> None:
        refuse_batching_wrappers(env, "_env")
        self._longer = _with_more_time(env) if getattr(env, "time_limit", None) else None
        self.action_space, self._action_dtype = _convert(env.action_spec), env.action_spec.dtype
        self._joint: tuple[int, ...] = ()  # the parts of an action that is chosen as one
        mask = getattr(env.observation_spec, MASK_KEY, None)
        if mask is not None and isinstance(self.action_space, spaces.MultiDiscrete):
            self._fit_actions(tuple(self.action_space.nvec.tolist()), mask.shape, getattr(env, "num_agents", 1))
        super().__init__(env, num_envs, max_episode_steps, device)

    @staticmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
        require_known("Jumanji", env_id, jumanji.registered_environments())
        creator = registration.load(registration._REGISTRY[env_id].entry_point)
        arguments, takes_any = parameters_of(creator)
        require_settings(env_id, kwargs, kwargs if takes_any else arguments)
        limit = {"time_limit": max_episode_steps} if max_episode_steps and "time_limit" in arguments else {}
        return jumanji.make(env_id, **limit | convert_arguments(creator, kwargs, "env.kwargs."))

    def _fit_actions(self, counts: tuple[int, ...], mask_shape: tuple[int, ...], agents: int) -> None:
        """A mask has either a row for each part of the action, or an element for each combination of the parts."""
        if mask_shape == counts and agents != len(counts):
            self._joint, self.action_space = counts, spaces.Discrete(math.prod(counts))
        elif mask_shape[:-1] == (len(counts),):  # MultiCVRP's spec has one option too many
            self.action_space = spaces.MultiDiscrete([mask_shape[-1]] * len(counts))

    def _start(self, key: jax.Array) -> tuple[Any, Any]:
        state, timestep = self._env.reset(key)
        return state, self._observe(timestep)

    def _advance(self, key: jax.Array, state: Any, action: Any) -> JaxStep:
        action = jnp.stack(jnp.unravel_index(action, self._joint)) if self._joint else action
        action = action.astype(self._action_dtype)
        next_state, timestep = self._env.step(jax.tree.map(jnp.asarray, state), action)  # a copy, which it may change
        # Most envs give a discount of 0 at their time limit too. One has terminated if it does so with more time.
        ending = timestep if self._longer is None else self._longer.step(state, action)[1]
        terminated = ending.last() & jnp.all(ending.discount == 0)
        reward = jnp.mean(timestep.reward)  # over the agents, where there are several
        return JaxStep(next_state, self._observe(timestep), reward, terminated, timestep.last(), timestep.extras or {})

    def _observe(self, timestep: Any) -> Any:
        obs = _as_dicts(timestep.observation)
        if isinstance(obs, dict) and MASK_KEY in obs:
            mask = obs[MASK_KEY].astype(bool)
            rows = mask if isinstance(self.action_space, spaces.MultiDiscrete) else mask.ravel()
            # With no legal action left, as for a trapped snake, the env expects any action and then ends the episode.
            obs[MASK_KEY] = (rows | ~rows.any(axis=-1, keepdims=True)).ravel()
        return obs

    def _draw(self, state: Any) -> np.ndarray:
        return photograph(partial(self._env.render, state))


def _with_more_time(env: Any) -> Any:
    longer = copy.copy(env)
    if isinstance(env, wrappers.Wrapper):
        longer._env = _with_more_time(env._env)
    else:
        longer.time_limit += 1
    return longer


def _as_dicts(obs: Any) -> Any:
    """Named tuples and dataclasses become dicts, to any depth."""
    if hasattr(obs, "_asdict"):
        obs = obs._asdict()
    elif dataclasses.is_dataclass(obs):
        obs = {field.name: getattr(obs, field.name) for field in dataclasses.fields(obs)}
    return {key: _as_dicts(part) for key, part in obs.items()} if isinstance(obs, Mapping) else jnp.asarray(obs)


def _convert(spec: Any) -> Space:
    if not isinstance(spec, specs.BoundedArray):
        return spaces.Box(-np.inf, np.inf, spec.shape)
    low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
    if spec.dtype.kind == "f":
        return spaces.Box(low, high, dtype=spec.dtype)
    counts, starts = high.astype(int) - low + 1, low.astype(int)
    return spaces.MultiDiscrete(counts, start=starts) if spec.shape else spaces.Discrete(int(counts), start=int(starts))
