"""A ring's frames on the learner's device, where a batched simulator's rollouts are stored without leaving it."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rltrain.core.frames import tensors
from rltrain.core.transfers import Mirror, to_host, upload, upload_into
from rltrain.core.tree import KeyPath, leaf_at, leaves, map_leaves

if TYPE_CHECKING:
    from rltrain.replay.ring import Ring

_ROWS_AT_ONCE = 16_384  # of a copy between host and device, so that no block in between is huge


class ResidentFrames:
    """A frame is stored where its rollout lies, and is copied to the other side only once it is needed there.

    The host chooses the samples and its rows are what a checkpoint saves, so neither depends on the device.
    """

    def __init__(self, ring: "Ring", most_rows: int, device: torch.device) -> None:
        self._ring, self._host_rows = ring, tensors(ring.rows)
        self._rows = map_leaves(lambda column: torch.zeros_like(column, device=device), self._host_rows)
        self.device = self._rows["reward"].device
        self.on_device, self.on_host = 0, ring.added  # how many of the ring's frames each side has had
        # The row of each transition's first step and, for a sum, how many later steps of its env have come.
        chosen = torch.zeros(1 + (ring.n_step > 1), most_rows, dtype=torch.int64)
        self._host_chosen, self._chosen = chosen.numpy(), Mirror(chosen, device)
        self._steps = torch.arange(ring.n_step, device=device)

    def add(self, source: dict[KeyPath, Tensor], count: int) -> None:
        """Store the ``count`` frames that follow the ring's last."""
        self.send()
        first = self._ring.added
        for rows, frames in self._ring.stretches(first, first + count):
            for path, column in leaves(self._rows):
                column[rows].copy_(source[path][frames])
        self.on_device = first + count

    def send(self) -> None:
        """Bring the device's rows up to date."""
        for rows in self._missing(self.on_device):
            for path, column in leaves(self._rows):
                upload_into(column[rows], leaf_at(self._host_rows, path)[rows])
        self.on_device = self._ring.added

    def fetch(self) -> None:
        """Bring the host's rows up to date."""
        for rows in self._missing(self.on_host):
            for path, column in to_host({path: column[rows] for path, column in leaves(self._rows)}).items():
                leaf_at(self._host_rows, path)[rows] = column
        self.on_host = self._ring.added

    def cut(self, rows: np.ndarray) -> None:
        self._rows["truncated"].index_fill_(0, upload(torch.from_numpy(rows), self.device), True)

    def choose(self, frames: np.ndarray) -> None:
        """Have ``read`` give the transitions that start at these."""
        ring = self._ring
        self.send()
        chosen = self._host_chosen[:, : len(frames)]
        chosen[0] = frames % ring.size
        chosen[1:] = np.minimum((ring.added - 1 - frames) // ring.num_envs, ring.n_step - 1)
        self._chosen.upload()

    def read(self, part: Callable[[Tensor], Tensor] = lambda chosen: chosen) -> dict[str, Tensor]:
        """What ``Ring.gather`` writes, inside a step, for a ``part`` of those that were chosen."""
        ring, first = self._ring, part(self._chosen.tensors[0])
        ends, followed = dict.fromkeys(("first", "last", "sum"), first), dict[str, Tensor]()
        if ring.n_step > 1:
            ends["last"], followed = self._follow(first, part(self._chosen.tensors[1]))
        fields = {name: tree for name, tree in ring.schema.items() if name not in followed}
        return map_leaves(lambda field, rows: rows.index_select(0, ends[field.step]), fields, self._rows) | followed

    def _follow(self, first: Tensor, available: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The rows of the last steps, and the fields that span several."""
        ring = self._ring
        chains = (first[:, None] + ring.num_envs * self._steps) % ring.size
        stops = self._rows["terminated"][chains] | self._rows["truncated"][chains] | (self._steps >= available[:, None])
        further = (stops.cumsum(1) == 0).sum(1)
        followed, beyond = {"steps": further + 1}, self._steps > further[:, None]
        for name in ring.summed:
            values = self._rows[name][chains]
            followed[name] = values.masked_fill(beyond.reshape(*beyond.shape, *[1] * (values.ndim - 2)), 0)
        return (first + ring.num_envs * further) % ring.size, followed

    def _missing(self, had: int) -> Iterator[slice]:
        for rows, _ in self._ring.stretches(had, self._ring.added):
            for start in range(rows.start, rows.stop, _ROWS_AT_ONCE):
                yield slice(start, min(start + _ROWS_AT_ONCE, rows.stop))
