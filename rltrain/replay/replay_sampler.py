"""The sampler of off-policy losses."""

import math
from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDict

from rltrain.core.devices import require_memory
from rltrain.core.frames import tensors
from rltrain.core.transfers import Mirror
from rltrain.losses import Batch
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.resident import ResidentFrames, should_reside
from rltrain.replay.sampler import Sampler, SamplerContext


class ReplaySampler(Sampler):
    """Stores each rollout, and draws ``updates_per_frame`` batches for each frame. ``sample`` is the latest, raw."""

    def __init__(self, buffer: ReplayBuffer, batch_size: int, updates_per_frame: float) -> None:
        super().__init__()
        self.buffer, self.batch_size, self.updates_per_frame = buffer, batch_size, updates_per_frame
        self._owed = 0.0

    def setup(self, context: SamplerContext) -> None:
        super().setup(context)
        buffer, self._rows, device = self.buffer, self.batch_size, context.device
        buffer.ring.extend(context.schema)
        require_memory(self._rows * buffer.zero_sample(1).bytes(), f"trainer.batch_size={self._rows:,}", "Lower it.")
        self.sample = buffer.zero_sample(self._rows)
        self._resident = ResidentFrames(buffer, self.sample, device) if should_reside(buffer, device) else None
        self._moved = Mirror(
            tensors(self.sample.exclude("index", *(self._resident.names if self._resident else ()))), device
        )

    def add(self, rollout: TensorDict) -> None:
        self.buffer.add(rollout)

    def plan(self, frames: int, progress: float) -> list[int]:
        self._owed += frames * self.updates_per_frame
        updates = math.floor(self._owed + 1e-9)  # ten frames at 0.1 make an update, though their sum rounds below 1
        self._owed -= updates
        return [updates]

    def refill(self) -> None:
        if self._resident:
            self._resident.draw()
        else:
            self.buffer.sample(self._rows, out=self.sample)
        self._moved.upload()

    def read(self) -> Batch:
        batch = self.context.batch(self._moved.tensors | (self._resident.read() if self._resident else {}))
        if self.buffer.n_step > 1:
            self._sum_steps(batch)
        return batch

    def end_episodes(self, envs: Collection[int]) -> None:
        self.buffer.end_episodes(envs)

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self._owed, "buffer": self.buffer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._owed = state["owed"]
        self.buffer.load_state_dict(state["buffer"])
        if self._resident:
            self._resident.copied = 0

    def close(self) -> None:
        self.buffer.close()

    def _sum_steps(self, batch: Batch) -> None:
        """Only now, so that each reward has passed through the transforms, and gamma is the current one."""
        gamma, taken = self.context.loss.gamma, {step: batch.steps > step for step in range(1, self.buffer.n_step)}
        for rows in taken.values():
            batch.discount = torch.where(rows, gamma * batch.discount, batch.discount)
        for name in self.buffer.ring.summed:
            values = getattr(batch, name)
            total = values[:, 0]
            for step, rows in taken.items():
                rows = rows.reshape(-1, *[1] * (total.ndim - 1))
                total = torch.where(rows, total + gamma**step * values[:, step], total)
            setattr(batch, name, total)
