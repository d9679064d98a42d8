"""gymnax's envs."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from gymnax.environments.environment import Environment

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError
from rltrain.core.settings import parameters_of
from rltrain.envs.adapters.jax import JaxSimulator, JaxStep, photograph, require_known, require_settings

# These show the time to the agent, and their horizon is part of the task: nothing follows it to bootstrap from.
_FINITE_HORIZON = {"DiscountingChain", "BernoulliBandit", "GaussianBandit", "MetaMaze", "PointRobot"}


class GymnaxSimulator(JaxSimulator):
    """Takes an env, or the env and its parameters as ``gymnax.make`` returns them."""

    def __init__(self, env: Any, num_envs: int, max_episode_steps: int | None = None, device: Any = None) -> None:
        env, self._params = env if isinstance(env, tuple) else (env, env.default_params)
        if getattr(type(env), "step", None) is not Environment.step:
            raise InputError(
                f"{type(env).__name__} has a step() of its own, which would hide final observations. "
                "Subclass gymnax's Environment, and override step_env and reset_env."
            )
        if max_episode_steps and self._has_limit:
            limit = np.asarray(max_episode_steps, np.result_type(self._params.max_steps_in_episode))  # some are floats
            self._params = self._params.replace(max_steps_in_episode=limit.item())
        super().__init__(env, num_envs, max_episode_steps, device)
        self.action_space = _convert(self._env.action_space(self._params))
        self.observation_space = _with_choices(self.observation_space, self._env.observation_space(self._params))

    @staticmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
        """Each of ``kwargs`` goes to the env's constructor or to its parameters."""
        require_known("gymnax", env_id, gymnax.registered_envs)
        env, params = gymnax.make(env_id)
        arguments = parameters_of(type(env))[0]
        require_settings(env_id, kwargs, [*arguments, *(field.name for field in dataclasses.fields(params))])
        if own := {key: value for key, value in kwargs.items() if key in arguments}:
            env, params = gymnax.make(env_id, **convert_arguments(type(env), own, "env.kwargs."))
        changes = convert_arguments(type(params), {key: kwargs[key] for key in kwargs.keys() - own}, "env.kwargs.")
        return env, params.replace(**{k: jnp.asarray(v) if isinstance(v, list) else v for k, v in changes.items()})

    @property
    def _has_limit(self) -> bool:
        return hasattr(self._params, "max_steps_in_episode")

    def _start(self, key: jax.Array) -> tuple[Any, Any]:
        obs, state = self._env.reset_env(key, self._params)
        return state, obs

    def _advance(self, key: jax.Array, state: Any, action: Any) -> JaxStep:
        obs, next_state, reward, done, info = self._env.step_env(key, state, action, self._params)
        terminated = done
        if self._has_limit and not _FINITE_HORIZON & {kind.__name__ for kind in type(self._env).__mro__}:
            # It has terminated if it would also have ended with more time. The compiler merges the two steps.
            longer = self._params.replace(max_steps_in_episode=self._params.max_steps_in_episode + 1)
            terminated = self._env.step_env(key, state, action, longer)[3]
        return JaxStep(next_state, obs, reward, terminated, done, info)

    def _draw(self, state: Any) -> np.ndarray | None:
        return photograph(partial(self._env.render, state, self._params)) if hasattr(self._env, "render") else None


def _convert(space: Any) -> Space:
    """gymnax's own conversion fails on a Dict or a Tuple."""
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "spaces"):
        low, high = (np.broadcast_to(np.asarray(bound, space.dtype), space.shape) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    if isinstance(space.spaces, Mapping):
        return spaces.Dict({key: _convert(part) for key, part in space.spaces.items()})
    return spaces.Tuple(map(_convert, space.spaces))


def _with_choices(observed: Any, declared: Any) -> Space:
    """The shapes that the env really gives, which are not always those declared, and its Discrete parts."""
    if isinstance(observed, spaces.Dict):
        return spaces.Dict({key: _with_choices(part, declared.spaces[key]) for key, part in observed.items()})
    if isinstance(observed, spaces.Tuple):
        return spaces.Tuple(map(_with_choices, observed, declared.spaces))
    return _convert(declared) if hasattr(declared, "n") and observed.shape == () else observed
