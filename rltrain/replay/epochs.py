"""The sampler of on-policy losses."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.frames import learned_from
from rltrain.core.seeding import make_generator
from rltrain.core.transfers import Mirror, upload
from rltrain.core.tree import leaves, map_leaves
from rltrain.losses import Batch
from rltrain.models import in_mode
from rltrain.replay.cursor import Cursor
from rltrain.replay.passes import Passes
from rltrain.replay.sampler import Sampler
from rltrain.runtime import Runtime

_ROWS_OF_A_PASS, _BYTES_OF_A_PASS = 1024, 2**20  # of observations, since what networks make of them is far larger


class EpochSampler(Sampler):
    """Each epoch uses every frame of the latest rollout once, a smaller last minibatch included."""

    layout: int = 0  # the chunks of a minibatch
    _length = 1  # the frames of a chunk, which are shuffled as one

    def __init__(self, batch_size: int, seed: int, epochs: int = 10, runtime: Runtime | None = None) -> None:
        super().__init__()
        self._runtime = runtime
        self.batch_size, self.epochs, self._generator = batch_size, epochs, make_generator(seed, "minibatches")
        self._frames = self._chunks = self._used = 0  # of a rollout, and the chunks that this epoch has had
        self._data: dict[str, Any] = {}  # what the loss has prepared, with a row for each frame

    def add(self, rollout: TensorDict) -> None:
        self._rollout = rollout

    def plan(self, frames: int, progress: float) -> list[int]:
        rollout = vars(self).pop("_rollout")
        if not self._frames:
            self._make_room(rollout)
        elif rollout.numel() != self._frames:
            raise InputError(f"An on-policy loss takes rollouts of one size, not {self._frames} and {rollout.numel()}.")
        # In the mode that the policy acted in, which gives the probabilities that its actions were drawn with.
        with torch.no_grad(), in_mode(self.context.loss, False), in_mode(self.context.transforms, False):
            if not frames:
                self._skip(rollout)
                return []
            self._prepare(rollout)
        return [math.ceil(self._chunks / self._chunks_at_once)] * self.epochs

    def refill(self) -> None:
        self.refill_many(1)

    def refill_many(self, updates: int) -> int:
        if self._used == self._chunks:
            self._host_order[:], self._used = self._generator.permutation(self._chunks), 0
            self._order.upload()
        left = self._chunks - self._used
        self.layout = min(self._chunks_at_once, left)
        updates = min(updates, left // self.layout)
        self._cursor.set(self._used, updates, self.layout)
        self._used += updates * self.layout
        return updates

    def read(self) -> Batch:
        rows = self._cursor.take(self._order.tensors, self.layout)
        return Batch(**map_leaves(lambda tensor: tensor.index_select(0, rows), self._data))

    def write_back(self, batch: Batch) -> None:
        self._cursor.advance()

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.bit_generator.state = state["generator"]

    @property
    def _chunks_at_once(self) -> int:
        return max(1, self.batch_size // self._length)

    def _make_room(self, rollout: TensorDict) -> None:
        (steps, envs), device = rollout.shape, self.context.device
        self._frames, self._chunks = steps * envs, math.ceil(steps / self._length) * envs
        order = torch.zeros(self._chunks, dtype=torch.int64)
        self._host_order, self._order, self._cursor = order.numpy(), Mirror(order, device), Cursor(device)
        rows = self._rows_of_a_pass(rollout)
        self._passes = Passes(self._runtime, self.context.loss, rows) if self._runtime else None

    def _rows_of_a_pass(self, rollout: TensorDict) -> int:
        """Few enough to stay in a CPU's cache. A GPU takes more if a minibatch has more."""
        row_bytes = sum(tensor.nbytes for _, tensor in leaves(rollout["obs"])) // self._frames
        most = min(_ROWS_OF_A_PASS, _BYTES_OF_A_PASS // row_bytes + 1)
        if self.context.device.type != "cpu":
            most = max(most, self.batch_size)
        parts = max(2, math.ceil(self._frames / most))  # a single one would not be recorded
        return math.ceil(self._frames / parts)

    def _skip(self, rollout: TensorDict) -> None:
        """For a rollout of the random warm-up, which is not learned from."""

    def _batch_of(self, rollout: TensorDict) -> Batch:
        context = self.context
        frames = {name: rollout[name] for name in learned_from(context.schema)}
        batch = context.batch(map_leaves(lambda tensor: upload(tensor, context.device), frames))
        batch.done, batch.join = batch.terminated | batch.truncated, context.ranks.joined
        batch.over_rows = self._passes
        return batch

    def _prepared(self, rollout: TensorDict, batch: Batch) -> dict[str, Any]:
        return self.context.loss.prepare(batch)

    def _prepare(self, rollout: TensorDict) -> None:
        batch = self._batch_of(rollout)
        flat = map_leaves(lambda tensor: tensor.flatten(0, 1), self._prepared(rollout, batch))
        self._data = self._data or map_leaves(torch.empty_like, flat)
        map_leaves(Tensor.copy_, self._data, flat)
        self._used = self._chunks
        for tag, value in batch.metrics.items():
            self.context.log(tag, value)
