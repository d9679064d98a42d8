"""Learning through replay."""

from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDict

from rltrain.core.devices import require_memory
from rltrain.core.errors import InputError
from rltrain.core.transfers import Mirror
from rltrain.losses import Batch
from rltrain.replay import PrioritizedBuffer, ReplayBuffer
from rltrain.replay.feed import Feed, make_feed
from rltrain.trainer.learner import Learner
from rltrain.trainer.updates import Updates, transformed_batch


class Replay(Updates):
    """Stores the rollout, then makes ``updates_per_frame`` updates for each frame after the warm-up."""

    def __init__(self, learner: Learner, batch_size: int, updates_per_frame: float, buffer: ReplayBuffer) -> None:
        super().__init__(learner, batch_size)
        self.updates_per_frame, self.buffer = updates_per_frame, buffer
        self._prioritized = buffer if isinstance(buffer, PrioritizedBuffer) else None
        self._owed = 0.0
        require_memory(batch_size * buffer.zero_sample(1).bytes(), f"trainer.batch_size={batch_size:,}", "Lower it.")
        self._feed = make_feed(buffer, batch_size, learner.device)
        self._source = Sampled(self._feed, learner, wants_errors=self._prioritized is not None)

    def learn(self, rollout: TensorDict, random_frames: int, progress: float) -> None:
        self.buffer.add(rollout)
        if self._prioritized is not None:
            self._prioritized.anneal(progress)
            self.learner.metrics.add("replay/beta", self._prioritized.beta)
        self._owed += (rollout.numel() - random_frames) * self.updates_per_frame
        while self._owed > 1 - 1e-9:  # ten frames at 0.1 make an update, though their sum rounds below 1
            self._owed -= 1
            self._feed.refill()
            self.learner.update(self._source)
            if self._prioritized is not None:
                self._pass_errors_to(self._prioritized)
        self.learner.report()

    def end_episodes(self, envs: Collection[int]) -> None:
        self.buffer.end_episodes(envs)

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self._owed, "buffer": self.buffer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._owed = state["owed"]
        self.buffer.load_state_dict(state["buffer"])
        self._feed.reload()

    def close(self) -> None:
        self.buffer.close()

    def _pass_errors_to(self, buffer: PrioritizedBuffer) -> None:
        loss = self.learner.loss
        self._source.results.download()  # the next draw depends on them
        if self._source.has_errors:
            buffer.update_priorities(self._feed.index, self._source.errors)
        elif all(self.learner.updates % objective.interval == 0 for objective in loss.objectives()):
            raise InputError(
                f"replay_buffer=prioritized needs each row's error, and {type(loss).__name__} gives none. "
                "Use td_loss, or set batch.priority in an objective, or use replay_buffer=uniform."
            )


class Sampled:
    """What an update's step reads from a sample, and the errors that it leaves in return."""

    def __init__(self, feed: Feed, learner: Learner, wants_errors: bool) -> None:
        self._feed, self._learner, self._wants_errors = feed, learner, wants_errors
        errors, has_errors = torch.zeros(len(feed.index)), torch.zeros((), dtype=torch.bool)
        self.errors, self.has_errors = errors.numpy(), has_errors.numpy()
        self.results = Mirror({"errors": errors, "has_errors": has_errors}, learner.device)
        self._errors, self._has_errors = self.results.tensors.values()

    def read(self) -> Batch:
        frames = self._feed.read()
        batch = transformed_batch(frames, self._learner)
        batch.weight = frames["weight"]
        if "steps" in frames:
            # Summed only now, so that each reward has passed through the transforms, and gamma is the current one.
            gamma, rewards = self._learner.loss.gamma, batch.reward
            batch.reward = rewards[:, 0]
            for step in range(1, rewards.shape[1]):
                taken = frames["steps"] > step
                batch.reward = torch.where(taken, batch.reward + gamma**step * rewards[:, step], batch.reward)
                batch.discount = torch.where(taken, gamma * batch.discount, batch.discount)
        return batch

    def write_back(self, batch: Batch) -> None:
        if not self._wants_errors:
            return
        self._has_errors.fill_(hasattr(batch, "priority"))  # the objective that sets it may not be due
        if hasattr(batch, "priority"):
            if batch.priority.numel() != len(self._errors):
                raise InputError(
                    f"batch.priority needs one error for each of {len(self._errors)} rows, "
                    f"and has shape {list(batch.priority.shape)}."
                )
            self._errors.copy_(batch.priority.detach().flatten())
