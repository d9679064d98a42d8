"""Brax's and MuJoCo Playground's envs, which have one interface. Each library is imported only for its own envs."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError
from rltrain.core.settings import parameters_of
from rltrain.core.tree import by_dotted_key
from rltrain.envs.adapters.jax import JaxSimulator, JaxStep, refuse_batching_wrappers, require_known, require_settings

_EPISODE_LENGTH = 1000  # the default of both libraries' wrappers


class BraxSimulator(JaxSimulator):
    """Without its library's wrappers an env has no time limit, so its ``done`` is a termination.

    ``info["time_out"]`` is not read: Brax's inverted pendulum sets it when the pole falls.
    """

    _repeat = 1  # steps for which an action is repeated

    def __init__(self, env: Any, num_envs: int, max_episode_steps: int | None = None, device: Any = None) -> None:
        refuse_batching_wrappers(env, "env")
        self.action_space = spaces.Box(-1, 1, (env.action_size,))  # what both libraries' own policies give
        if hasattr(env, "dt"):
            self.render_fps = 1 / float(env.dt * self._repeat)
        super().__init__(env, num_envs, math.ceil((max_episode_steps or _EPISODE_LENGTH) / self._repeat), device)

    @staticmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
        from brax import envs

        require_known("Brax", env_id, envs._envs)
        if "episode_length" in kwargs:
            raise InputError("env.kwargs.episode_length belongs to Brax's wrappers. Set env.max_episode_steps.")
        creator = envs._envs[env_id]
        require_settings(env_id, kwargs, [*parameters_of(creator)[0], "n_frames", "debug"])
        return creator(**convert_arguments(creator, kwargs, "env.kwargs."))

    def _start(self, key: jax.Array) -> tuple[Any, Any]:
        state = self._env.reset(key)
        return state, state.obs

    def _advance(self, key: jax.Array, state: Any, action: Any) -> JaxStep:
        reward, done = 0, False
        for _ in range(self._repeat):
            state = self._env.step(state, action)
            reward, done = reward + jnp.where(done, 0, state.reward), done | (state.done != 0)
        metrics = {name.replace("/", "_"): value for name, value in state.metrics.items()}  # no override can hold a /
        return JaxStep(state, state.obs, reward, done, False, state.info | metrics)

    def _draw(self, state: Any) -> Any:
        return self._env.render(state.pipeline_state) if hasattr(self._env, "render") else None


class PlaygroundSimulator(BraxSimulator):
    """The env's config holds the time limit and the action repeat, which it leaves to wrappers."""

    def __init__(self, env: Any, num_envs: int, max_episode_steps: int | None = None, device: Any = None) -> None:
        config = env.unwrapped._config
        if config.get("impl", "jax") != "jax":  # Warp shares part of its state between the envs of a batch
            raise InputError(f"rltrain cannot step a Playground env with impl={config['impl']}. Set impl to jax.")
        self._repeat = config.get("action_repeat", 1)
        super().__init__(env, num_envs, max_episode_steps or config.get("episode_length"), device)
        if {"state", "privileged_state"} == set(getattr(self.observation_space, "spaces", ())):
            self.actor_keys, self.critic_keys = ("state",), ("privileged_state",)

    @staticmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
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

    def _draw(self, state: Any) -> Any:
        return self._env.render(state)
