"""Batches that come partly from replay and partly from a dataset."""

from typing import Any

import torch
from torch import Tensor

from rltrain.core.tree import map_leaves
from rltrain.losses import Batch
from rltrain.replay.replay_sampler import ReplaySampler
from rltrain.replay.sampler import Sampler, SamplerContext


class MixSampler(Sampler):
    """Lays the rows of ``fixed`` beside those of ``inner``, which alone gets new frames and plans the updates.

    Their raw frames are joined, so that the transforms and a memory run once over both.
    """

    inner: Sampler

    def __init__(self, inner: Sampler, fixed: Sampler) -> None:
        super().__init__(inner)
        self.fixed, (replay, data) = fixed, (inner.layers[-1], fixed.layers[-1])
        assert isinstance(replay, ReplaySampler)
        assert isinstance(data, ReplaySampler)
        self._replay, self._data = replay, data

    def setup(self, context: SamplerContext) -> None:
        super().setup(context)
        self.fixed.setup(self.context)

    def plan(self, frames: int, progress: float) -> list[int]:
        self.fixed.plan(0, progress)
        return [*self.inner.plan(frames, progress)]

    def refill(self) -> None:
        self.refill_many(1)

    def refill_many(self, updates: int) -> int:
        return self.fixed.refill_many(self.inner.refill_many(min(updates, self._data.most_at_once)))

    def read(self) -> Batch:
        def side_by_side(*parts: Tensor) -> Tensor:
            return torch.cat([part.unflatten(0, (self._replay.steps, -1)) for part in parts], dim=1).flatten(0, 1)

        return self._replay.batch_of(map_leaves(side_by_side, self._replay.frames(), self._data.frames()))

    def write_back(self, batch: Batch) -> None:
        parts, length = [Batch(), Batch()], self._replay.length
        if hasattr(batch, "priority"):
            errors, count = batch.priority.reshape(length, -1), self._replay.batch_size // length
            parts = [Batch(priority=errors[:, :count]), Batch(priority=errors[:, count:])]
        self.inner.write_back(parts[0])
        self.fixed.write_back(parts[1])

    def settle(self) -> None:
        self.inner.settle()
        self.fixed.settle()

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict() | {"dataset": self.fixed.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)
        self.fixed.load_state_dict(state["dataset"])

    def close(self) -> None:
        self.inner.close()
        self.fixed.close()
