"""The contract of a simulator that steps many envs at once. Each kind of simulator has a thin adapter to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor


class Transitions(NamedTuple):
    """One step of every env. Observations are tensors, in the dicts and tuples of their space, with a row for each env.

    They may be the simulator's own memory, which is valid until its next call.
    """

    next_obs: Any  # the true successor: where an episode has ended, its final observation
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    obs: Any  # what to act on next: the same, or the start of a new episode
    info: Mapping[str, Any]  # of this step, and not of a reset that followed it


class Simulator(ABC):
    """Takes and gives tensors on its ``device``, and starts a new episode in the step that ends one."""

    observation_space: gym.Space  # of one env
    action_space: gym.Space
    num_envs: int
    device = torch.device("cpu")

    one_instance = False  # a process can hold only one, so evaluation cannot make another
    gives_final_observations = True  # or else ``next_obs`` is unknown where an episode has ended
    restorable = False  # ``load_state_dict`` continues its episodes exactly
    recordable = False  # ``step`` is plain torch that changes tensors in place, so the runtime can replay it

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Any:
        """Start an episode in each env, and return the observations. One that takes a single seed uses the first."""

    @abstractmethod
    def step(self, action: Any) -> Transitions:
        """``action`` is in the env's own units, in the dicts and tuples of its space."""

    def render(self) -> Any:
        """An RGB image of the first env, or None."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Tensors, arrays and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027 - nothing to load unless it is restorable
        """Called only if it is ``restorable``."""

    def close(self) -> None:  # noqa: B027 - most hold nothing open
        """Release the simulator."""
