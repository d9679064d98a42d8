"""A batched env in plain torch."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import gymnasium as gym
import torch
from torch import Tensor

from rltrain.core.frames import FrameField

State: TypeAlias = dict[str, Tensor]


class TensorEnv:
    """A batch of envs as three pure functions over a dict of tensors, each with a row for each env.

    Set ``observation_space`` and ``action_space`` to those of one env, and define ``reset``, ``observe`` and ``step``.
    rltrain owns the state, so it does the resets and the time limit of ``max_episode_steps``, and saves it in
    checkpoints. It sets ``device``, and moves the env's tensors and modules there. ``env.log_info`` and
    ``frame_fields`` name entries of the state.
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None
    device = torch.device("cpu")
    frame_fields: Mapping[str, FrameField] = {}
    render_fps: float = 30

    def reset(self, count: int) -> State:
        """The states at which ``count`` episodes start. Draw them with torch's functions, such as ``torch.rand``."""
        raise NotImplementedError

    def observe(self, state: State) -> Any:
        """The observations: a tensor, or tensors in the dicts and tuples of the space."""
        raise NotImplementedError

    def step(self, state: State, action: Any) -> tuple[State, Tensor, Tensor]:
        """The next state, the reward, and whether the episode has terminated. ``action`` is in the space's units."""
        raise NotImplementedError

    def render(self, state: State) -> Any:
        """Optional, for video: a uint8 image of shape ``[height, width, 3]``. ``state`` has one row."""
        return None
