"""The sampler of off-policy losses with a memory."""

import torch
from torch import Tensor

from rltrain.core.devices import require_memory
from rltrain.core.errors import InputError
from rltrain.core.transfers import Mirror
from rltrain.core.tree import map_leaves
from rltrain.losses import Batch
from rltrain.models.memory import ENV_REWARD, Last, Sequences, memories_in, with_past
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.replay_sampler import ReplaySampler
from rltrain.replay.ring import INDEX, Columns, columns_of
from rltrain.replay.sampler import SamplerContext


class SequenceSampler(ReplaySampler):
    """Draws stretches of one env's frames: ``burn_in`` steps, the ``length`` that are learned from, and what their
    n-step sums reach. A stretch runs on over the end of an episode, so the loss gets no padding and needs no mask.
    """

    def __init__(self, buffer: ReplayBuffer, batch_size: int, length: int, burn_in: int, **rate: float) -> None:
        super().__init__(buffer, batch_size, 0, **rate)
        self._length, self._burn_in, self._steps = length, burn_in, burn_in + length + buffer.n_step - 1
        self._count = max(1, batch_size // length)
        self.batch_size = self._count * length
        self._learned = slice(burn_in * self._count, (burn_in + length) * self._count)

    def describe(self) -> str:
        return f"{self._count:,} x {self._length:,} steps, each after {self._burn_in:,} of burn-in"

    def setup(self, context: SamplerContext) -> None:
        if getattr(self.buffer.sample, "__func__", None) is not ReplayBuffer.sample:
            name = type(self.buffer).__name__
            raise InputError(f"A memory draws sequences, which {name}.sample does not give. Override draw instead.")
        # Each step of an unrolled memory is held several times over: its state, its gates and their gradients.
        widest = max(memory.cell.state_size for memory in memories_in(context.loss))
        step_bytes = self.buffer.zero_sample(1).bytes() + 4 * 4 * widest
        fix = "Lower trainer.batch_size, memory.burn_in or memory.size."
        require_memory(self._rows_to_draw() * step_bytes, f"A batch of {self.describe()},", fix)
        super().setup(context)
        self._whole, self.sample = columns_of(self.sample), self.sample[self._learned]
        starts = torch.ones(self._steps, self._count, dtype=torch.bool)
        self._host_starts, self._starts = starts.numpy(), Mirror(starts, context.device)

    def refill_many(self, updates: int) -> int:
        if self._resident:
            self._draw(self._drawn)
            self._resident.choose(self._drawn[INDEX])
        else:
            self.buffer._fill(self._whole, self._draw)
        index = self._drawn[INDEX].reshape(self._steps, self._count)
        self._host_starts[1:] = index[1:] != index[:-1] + self.buffer.ring.num_envs  # from the newest to the oldest
        self._moved.upload()
        self._starts.upload()
        return 1

    def read(self) -> Batch:
        frames, transforms = self._frames(), self.context.transforms
        batch = self._batch_of(map_leaves(lambda tensor: tensor[self._learned], frames))
        action, reward, ended = frames["action"], frames["reward"], frames["terminated"] | frames["truncated"]
        places = torch.arange(self._learned.start, self._learned.stop, device=action.device)
        if self.buffer.n_step > 1:
            reward, ended = reward[:, 0], ended & (frames["steps"] == 1)
            places = places + (batch.steps - 1) * self._count
        reward = transforms.reward(frames.get(ENV_REWARD, reward))
        last = Last(*map(self._a_step_later, (action, reward, ended)))
        last = last._replace(first=last.first | self._starts.tensors.flatten())
        past = Sequences(transforms.observation(frames["obs"]), last, self._count, self._learned, {})
        successors = past.successors(places, action.index_select(0, places), reward.index_select(0, places))
        batch.obs = with_past(map_leaves(lambda tensor: tensor[self._learned], past.obs), past)
        batch.next_obs = with_past(batch.next_obs, successors)
        return batch

    def _rows_to_draw(self) -> int:
        return self._steps * self._count

    def _draw(self, sample: Columns) -> None:
        self.buffer._draw_sequences(sample, self._length, self._burn_in)

    def _a_step_later(self, rows: Tensor) -> Tensor:
        return rows.roll(self._count, 0)
