"""The sampler of on-policy losses."""

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.frames import learned_from
from rltrain.core.seeding import make_generator
from rltrain.core.transfers import Mirror, upload
from rltrain.core.tree import map_leaves
from rltrain.losses import Batch
from rltrain.models import in_mode
from rltrain.replay.passes import Passes
from rltrain.replay.sampler import Sampler, SamplerContext
from rltrain.runtime import Runtime

_LEAST_ROWS = 1024  # of a pass. More fit if a minibatch does


class EpochSampler(Sampler):
    """Each epoch uses every frame of the latest rollout once, a smaller last minibatch included."""

    def __init__(self, batch_size: int, seed: int, epochs: int = 10, runtime: Runtime | None = None) -> None:
        super().__init__()
        self._runtime = runtime
        self.batch_size, self.epochs, self._generator = batch_size, epochs, make_generator(seed, "minibatches")
        self._frames = 0
        self._data: dict[str, Any] = {}  # what the loss has prepared, with a row for each frame
        self._unused = np.zeros(0, np.int64)  # the rows that are left in this epoch
        self._minibatches: dict[int, tuple[np.ndarray, Mirror]] = {}  # their rows, by their size

    def setup(self, context: SamplerContext) -> None:
        super().setup(context)
        rows = max(_LEAST_ROWS, self.batch_size)
        self._passes = Passes(self._runtime, context.loss, rows) if self._runtime else None

    def add(self, rollout: TensorDict) -> None:
        self._rollout = rollout

    def plan(self, frames: int, progress: float) -> list[int]:
        rollout = vars(self).pop("_rollout")
        if not frames:
            return []
        if self._data and rollout.numel() != self._frames:
            raise InputError(f"An on-policy loss takes rollouts of one size, not {self._frames} and {rollout.numel()}.")
        # In the mode that the policy acted in, which gives the probabilities that its actions were drawn with.
        with in_mode(self.context.loss, training=False), in_mode(self.context.transforms, training=False):
            self._prepare(rollout)
        return [math.ceil(self._frames / self.batch_size)] * self.epochs

    def refill(self) -> None:
        order = self._unused if len(self._unused) else self._generator.permutation(self._frames)
        rows, self._unused = order[: self.batch_size], order[self.batch_size :]
        if len(rows) not in self._minibatches:
            new = torch.zeros(len(rows), dtype=torch.int64)
            self._minibatches[len(rows)] = new.numpy(), Mirror(new, self.context.device)
        chosen, self._rows = self._minibatches[len(rows)]
        chosen[:], self.layout = rows, len(rows)
        self._rows.upload()

    def read(self) -> Batch:
        return Batch(**map_leaves(lambda tensor: tensor.index_select(0, self._rows.tensors), self._data))

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]

    @torch.no_grad()
    def _prepare(self, rollout: TensorDict) -> None:
        context, self._frames = self.context, rollout.numel()
        frames = {name: rollout[name] for name in learned_from(context.schema)}
        batch = context.batch(map_leaves(lambda tensor: upload(tensor, context.device), frames))
        batch.done, batch.join = batch.terminated | batch.truncated, context.ranks.joined
        batch.over_rows = self._passes
        flat = map_leaves(lambda tensor: tensor.flatten(0, 1), context.loss.prepare(batch))
        self._data = self._data or map_leaves(torch.empty_like, flat)
        map_leaves(Tensor.copy_, self._data, flat)
        self._unused = self._unused[:0]
        for tag, value in batch.metrics.items():
            context.log(tag, value)
