"""The contract of a collector, and a way to cut its rollouts at the ends of episodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.frames import FrameField, Schema, with_fields
from rltrain.core.tree import map_leaves
from rltrain.envs import EnvFactory
from rltrain.envs.journal import Answer, Request
from rltrain.models import Policy
from rltrain.models.policy import copied_fields
from rltrain.runtime import Runtime


class Setup(NamedTuple):
    """The arguments of ``Collector``, which its subclasses pass on, also to their workers."""

    envs: EnvFactory
    policy: Policy
    runtime: Runtime
    frames_per_batch: int
    init_random_frames: int


class Collector(ABC):
    """Gives rollouts of ``frames_per_batch`` frames. The first ``init_random_frames`` have uniform random actions."""

    def __init__(
        self, envs: EnvFactory, policy: Policy, runtime: Runtime, frames_per_batch: int, init_random_frames: int
    ) -> None:
        self.envs, self.policy, self.runtime = envs, policy, runtime
        self.schema = frames_of_policy(envs, policy)
        self.shape = frames_per_batch // envs.num_envs, envs.num_envs  # of a rollout
        self.frames_per_batch, self.init_random_frames = frames_per_batch, init_random_frames
        self.restarted_envs: list[int] = []  # those whose last rollout does not continue the one before
        self.while_waiting: Callable[[], None] = lambda: None  # may raise, to give up a rollout that is long in coming
        envs.connect(self.reach_envs)

    @abstractmethod
    def collect(self) -> TensorDict:
        """The next ``[time, env]`` frames, which are the caller's to keep. Column i is always env i."""

    @abstractmethod
    def warm_up_with_policy(self) -> None:
        """Called before the first rollout if the policy is trained already: it plays the warm-up frames itself."""

    def require_fresh_policy(self) -> None:  # noqa: B027 - it is always fresh where the learner's own policy acts
        """Called before the first rollout by a learner that cannot use frames from any but its latest weights."""

    def publish_policy(self) -> None:  # noqa: B027 - nothing to do where the learner's own policy acts
        """Called after each iteration's updates, for a collector that acts with copies of the policy."""

    def check(self) -> None:  # noqa: B027 - without workers, a fault is raised where it happens
        """Raise a worker's fault now, not at the next ``collect``. Cheap enough to call between any two updates."""

    def reach_envs(self, requests: list[Request]) -> list[Answer]:
        """Serves ``envs.call``, ``get`` and ``set``. With an ``EnvBatch``, return its ``reach(requests)``."""
        raise InputError(f"envs.call, get and set need a reach_envs() method in {type(self).__name__}.")

    def metrics(self) -> dict[str, float]:
        """Metrics of the last rollout."""
        return {}

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All but the policy: counts, the actor's state and the envs in mid-episode."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        """Called after the policy is restored. Returns the envs that start a fresh episode instead, with the reason."""

    @abstractmethod
    def close(self) -> None:
        """Release the envs and the workers."""

    def reopen(self) -> None:
        """Open new envs and workers, as a new collector has them. ``load_state_dict`` then continues the run."""
        raise InputError(f"{type(self).__name__} cannot train again once it is closed. Give it a reopen() method.")


def frames_of_policy(envs: EnvFactory, policy: Policy) -> Schema:
    fields = {**policy.frame_fields, **dict.fromkeys(copied_fields(policy), FrameField())}
    return with_fields(envs.schema, fields, type(policy.actor).__name__)


def split_trajectories(rollout: TensorDict) -> TensorDict:
    """A ``[time, env]`` rollout as ``[trajectory, time]``, padded with zeros to the longest and ordered by env.

    A trajectory is the part of one episode that lies in the rollout. Two fields are added: ``mask``, which is true
    for real frames, and ``env``, the column that they came from.
    """
    if rollout.ndim != 2 or not rollout.numel():
        raise InputError(f"split_trajectories takes [time, env] frames, not the shape {list(rollout.shape)}.")
    steps, num_envs = rollout.shape
    ends = (rollout["terminated"] | rollout["truncated"]).T.clone()
    ends[:, -1] = True
    stops = ends.flatten().nonzero()[:, 0] + 1
    lengths = stops.diff(prepend=stops.new_zeros(1))
    mask = torch.arange(int(lengths.max()), device=ends.device) < lengths[:, None]

    def pad(field: Tensor) -> Tensor:
        padded = field.new_zeros(*mask.shape, *field.shape[2:])
        padded[mask] = field.transpose(0, 1).flatten(0, 1)
        return padded

    env = torch.arange(num_envs, device=ends.device).expand(steps, num_envs)
    return TensorDict({**map_leaves(pad, rollout), "env": pad(env), "mask": mask}, batch_size=mask.shape)
