"""The contract of a simulator that steps many envs at once. Each kind of simulator has a thin adapter to it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor

from rltrain.core.frames import FrameField
from rltrain.envs.access import Access


class Transitions(NamedTuple):
    """One step of every env. Observations are tensors, in the dicts and tuples of their space, with a row for each env.

    They may be the simulator's own memory, which is valid until its next call.
    """

    next_obs: Any  # the true successor: where an episode has ended, its final observation
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    obs: Any  # what to act on next: the same, or the start of a new episode
    info: Mapping[str, Any]  # of this step, not of a reset after it. A mask ``_key`` says which envs gave ``key``


class Simulator(ABC):
    """Takes and gives tensors on its ``device``, and starts a new episode in the step that ends one."""

    observation_space: gym.Space  # of one env
    action_space: gym.Space
    num_envs: int
    device = torch.device("cpu")
    frame_fields: Mapping[str, FrameField] = {}  # each step's info fills them in
    render_fps: float = 30
    actor_keys: Sequence[str] = ()  # the entries of the observation that each reads by default, if not all
    critic_keys: Sequence[str] = ()

    has_own_size = False  # it came with its ``num_envs``, whatever was asked for
    one_instance = False  # a process can hold only one, so evaluation cannot make another
    gives_final_observations = True  # or else ``next_obs`` is unknown where an episode has ended
    restorable = False  # ``load_state_dict`` continues its episodes exactly
    recordable = False  # ``step`` is plain torch that changes tensors in place, so the runtime can replay it
    reset_makes_new_envs = False  # as in ``EnvBatch``
    next_seeds: list[int | None] | None = None  # the batch's, for a simulator that can seed one env apart

    @abstractmethod
    def reset(self, seeds: Sequence[int]) -> Any:
        """Start an episode in each env, and return the observations. One that takes a single seed uses the first."""

    @abstractmethod
    def step(self, action: Any) -> Transitions:
        """``action`` is in the env's own units, in the dicts and tuples of its space, and valid until the next step."""

    def accesses(self) -> list[Access]:
        """What ``envs.call``, ``get`` and ``set`` reach: one for each env, one for all, or none."""
        return []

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
