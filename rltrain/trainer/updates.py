"""The contract of a way to learn from rollouts."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from tensordict import TensorDict

from rltrain.core.transfers import upload
from rltrain.core.tree import map_leaves
from rltrain.losses import Batch
from rltrain.trainer.learner import Learner


class Updates(ABC):
    def __init__(self, learner: Learner, batch_size: int) -> None:
        self.learner, self.batch_size = learner, batch_size

    @abstractmethod
    def learn(self, rollout: TensorDict, random_frames: int, progress: float) -> None:
        """The first ``random_frames`` of the rollout are warm-up. ``progress`` goes from 0 to 1 over the run."""

    def end_episodes(self, envs: Collection[int]) -> None:  # noqa: B027 - most keep no frames
        """The next rollout does not continue the episodes of ``envs``."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All but the learner. Tensors may be views of live memory, so it must be saved before the next ``learn``."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None:  # noqa: B027 - most hold nothing but memory
        pass


def transformed_batch(frames: dict[str, Any], learner: Learner) -> Batch:
    """Raw frames as a loss sees them: on its device, and through the transforms as they are now."""
    frames, transforms = map_leaves(lambda tensor: upload(tensor, learner.device), frames), learner.transforms
    return Batch(
        obs=transforms.observation(frames["obs"]),
        action=frames["action"],
        reward=transforms.reward(frames["reward"]),
        next_obs=transforms.observation(frames["next_obs"]),
        discount=learner.loss.gamma * (1 - frames["terminated"].float()),
    )
