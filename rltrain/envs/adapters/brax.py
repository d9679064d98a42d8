"""Brax's envs. Those of MuJoCo Playground have the same interface."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError, import_extra
from rltrain.core.settings import parameters_of
from rltrain.envs.adapters.jax import JaxSimulator, JaxStep, refuse_batching_wrappers, require_known, require_settings
from rltrain.envs.rendering import choose_gl
from rltrain.envs.simulator import Wanted

EPISODE_LENGTH = 1000  # the default of both libraries' wrappers


class BraxSimulator(JaxSimulator):
    """Without its library's wrappers an env has no time limit, so its ``done`` is a termination.

    ``info["time_out"]`` is not read: Brax's inverted pendulum sets it when the pole falls.
    """

    def __init__(self, env: Any, wanted: Wanted, episode_length: int = EPISODE_LENGTH, action_repeat: int = 1) -> None:
        refuse_batching_wrappers(env, "env")
        self._repeat, length = action_repeat, wanted.max_episode_steps or episode_length
        self.action_space = spaces.Box(-1, 1, (env.action_size,))  # what both libraries' own policies give
        if hasattr(env, "dt"):
            self.render_fps = 1 / float(env.dt * action_repeat)
        super().__init__(env, wanted._replace(max_episode_steps=math.ceil(length / action_repeat)))

    @staticmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
        choose_gl()  # MuJoCo settles on a way to render as it is imported
        envs = import_extra("brax.envs", "brax")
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
        return JaxStep(state, state.obs, reward, done, False, {**state.info, **state.metrics})

    def _draw(self, state: Any) -> Any:
        return self._env.render(state.pipeline_state) if hasattr(self._env, "render") else None


make, adapt = BraxSimulator.make, BraxSimulator
