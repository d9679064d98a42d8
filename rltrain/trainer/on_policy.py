"""Learning in epochs over a fresh rollout."""

from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.frames import tensors
from rltrain.core.seeding import make_generator
from rltrain.core.transfers import Mirror, upload
from rltrain.core.tree import map_leaves
from rltrain.losses import Batch
from rltrain.trainer.learner import Learner
from rltrain.trainer.updates import Updates, transformed_batch


class Epochs(Updates):
    """Each epoch uses every frame of the rollout once, a smaller last minibatch included."""

    def __init__(self, learner: Learner, batch_size: int, epochs: int, seed: int) -> None:
        super().__init__(learner, batch_size)
        self.epochs, self._generator = epochs, make_generator(seed, "minibatches")
        self._data: dict[str, Any] = {}
        self._minibatches: dict[int, Minibatch] = {}

    def learn(self, rollout: TensorDict, random_frames: int, progress: float) -> None:
        if random_frames:  # not the policy's own actions, so they serve only the transforms' statistics
            return
        self._prepare(rollout)
        for _ in range(self.epochs):
            order = self._generator.permutation(rollout.numel())
            for start in range(0, len(order), self.batch_size):
                rows = order[start : start + self.batch_size]
                if len(rows) not in self._minibatches:
                    self._minibatches[len(rows)] = Minibatch(self._data, len(rows), self.learner.device)
                minibatch = self._minibatches[len(rows)]
                minibatch.choose(rows)
                self.learner.update(minibatch)
            means = self.learner.ranks.gather(self.learner.report())
            if self.learner.loss.has_drifted(partial(_mean_of, means)):
                break

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]

    @torch.no_grad()
    def _prepare(self, rollout: TensorDict) -> None:
        batch = transformed_batch(tensors(rollout), self.learner)
        batch.done = upload(rollout["terminated"] | rollout["truncated"], self.learner.device)
        batch.join = self.learner.ranks.joined
        flat = map_leaves(lambda tensor: tensor.flatten(0, 1), self.learner.loss.prepare(batch))
        if not self._data:
            self._data.update(map_leaves(torch.empty_like, flat))
        map_leaves(Tensor.copy_, self._data, flat)
        for tag, value in batch.metrics.items():
            self.learner.metrics.add(tag, value)


def _mean_of(reports: list[dict[str, float]], tag: str) -> float:
    return fmean(report[tag] for report in reports)


class Minibatch:
    def __init__(self, data: dict[str, Any], size: int, device: torch.device) -> None:
        rows = torch.zeros(size, dtype=torch.int64)
        self._data, self._chosen, self._rows = data, rows.numpy(), Mirror(rows, device)

    def choose(self, rows: np.ndarray) -> None:
        self._chosen[:] = rows
        self._rows.upload()

    def read(self) -> Batch:
        rows = self._rows.tensors
        return Batch(**map_leaves(lambda tensor: tensor.index_select(0, rows), self._data))

    def write_back(self, batch: Batch) -> None:
        pass
