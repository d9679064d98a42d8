"""An env that only passes on what it is handed, so that wrappers can run on data from elsewhere."""

from typing import Any

import gymnasium as gym

from rltrain.core.errors import InputError


class Relay(gym.Env):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.on_reset: Any = None  # (obs, info)
        self.on_step: Any = None  # (obs, reward, terminated, truncated, info)

    def reset(self, **options: Any) -> Any:
        return self.on_reset

    def step(self, action: Any) -> Any:
        return self.on_step


class NoEnv(Relay):
    """Has the spaces of a dataset, for a run without an env."""

    def reset(self, **options: Any) -> Any:
        raise InputError("This needs an env to play, and the run has only a dataset. Set env.id.")
