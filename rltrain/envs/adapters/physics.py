"""Brax's and MuJoCo Playground's envs, which have one interface. Each library is imported only for its own envs."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError
from rltrain.core.settings import parameters_of
from rltrain.core.tree import by_dotted_key
from rltrain.envs.adapters.jax import JaxSimulator, JaxStep, refuse_batching_wrappers, require_known, require_settings

_EPISODE_LENGTH = 1000  # the default of both libraries' wrappers


class PhysicsSimulator(JaxSimulator):
    """Without its library's wrappers an env has no time limit, so its ``done`` is a termination.

    ``info["time_out"]`` is not read: Brax's inverted pendulum sets it when the pole falls.
    """

    def __init__(self, env: Any, num_envs: int, episode_length: int, action_repeat: int, **placement: Any) -> None:
        refuse_batching_wrappers(env, "env")
        self._env, self._repeat = env, action_repeat
        self.action_space = spaces.Box(-1, 1, (env.action_size,))  # the envs scale it to their actuators
        super().__init__(num_envs, math.ceil(episode_length / action_repeat), **placement)

    def _start(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._env.reset(key)
        return state, state.obs

    def _advance(self, key: jax.Array, state: Any, action: Any) -> JaxStep:
        state = self._env.step(state, action)
        reward, done = state.reward, state.done != 0
        for _ in range(self._repeat - 1):
            state = self._env.step(state, action)
            reward, done = reward + jnp.where(done, 0, state.reward), done | (state.done != 0)
        return JaxStep(state, state.obs, reward, done, False, {**state.info, **state.metrics})


class BraxSimulator(PhysicsSimulator):
    def __init__(self, env: Any, num_envs: int, max_episode_steps: int | None = None, **placement: Any) -> None:
        super().__init__(env, num_envs, max_episode_steps or _EPISODE_LENGTH, 1, **placement)

    @staticmethod
    def make(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None = None) -> Any:
        from brax import envs

        require_known("Brax", env_id, envs._envs)
        if "episode_length" in kwargs:
            raise InputError("env.kwargs.episode_length belongs to Brax's wrappers. Set env.max_episode_steps.")
        creator = envs._envs[env_id]
        require_settings(env_id, kwargs, [*parameters_of(creator)[0], *parameters_of(envs.PipelineEnv)[0]])
        return creator(**convert_arguments(creator, kwargs, "env.kwargs."))

    def _draw(self, state: Any) -> Any:
        return self._env.render(state.pipeline_state) if hasattr(self._env, "render") else None


class PlaygroundSimulator(PhysicsSimulator):
    def __init__(self, env: Any, num_envs: int, max_episode_steps: int | None = None, **placement: Any) -> None:
        config = env.unwrapped._config
        if config.get("impl", "jax") != "jax":  # Warp's state is shared between the envs of a batch
            raise InputError(f"rltrain steps Playground's envs with impl=jax, not {config.impl}. Change its config.")
        length = max_episode_steps or config.get("episode_length", _EPISODE_LENGTH)
        super().__init__(env, num_envs, length, config.get("action_repeat", 1), **placement)

    @staticmethod
    def make(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None = None) -> Any:
        """``kwargs`` are laid over the env's config, to any depth."""
        from mujoco_playground import registry

        require_known("MuJoCo Playground", env_id, registry.ALL_ENVS)
        config, changes = registry.get_default_config(env_id), by_dotted_key(kwargs)
        require_settings(env_id, changes, by_dotted_key(config.to_dict()))
        defaults = {"impl": "jax", "episode_length": max_episode_steps}
        try:
            config.update_from_flattened_dict({k: v for k, v in defaults.items() if v and k in config} | changes)
        except TypeError as error:
            raise InputError(f"env.kwargs does not fit the config of {env_id}: {error}") from None
        return registry.load(env_id, config)

    def _draw(self, state: Any) -> np.ndarray:
        return self._env.render(state)
