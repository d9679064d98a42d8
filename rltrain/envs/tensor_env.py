"""A batched env in plain torch."""

from typing import TypeAlias

import gymnasium as gym
import torch
from torch import Tensor

State: TypeAlias = dict[str, Tensor]


class TensorEnv:
    """A batch of envs as three pure functions over a dict of tensors, each with a row for each env.

    rltrain owns the state, so it does the resets and the time limit, and saves it in checkpoints.
    """

    observation_space: gym.Space  # of one env
    action_space: gym.Space
    max_episode_steps: int | None = None
    device = torch.device("cpu")

    def reset(self, count: int) -> State:
        """The states at which ``count`` episodes start."""
        raise NotImplementedError

    def observe(self, state: State) -> Tensor:
        """The observations, in the dicts and tuples of the space."""
        raise NotImplementedError

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        """The next state, the reward, and whether the episode has terminated. ``action`` is in the space's units."""
        raise NotImplementedError
