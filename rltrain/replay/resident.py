"""A copy of replay on the learner's device, so that each frame crosses to it once."""

import logging
from typing import Any

import torch
from tensordict import TensorDict

from rltrain.core.devices import free_memory
from rltrain.core.frames import tensors
from rltrain.core.transfers import Mirror, upload_into
from rltrain.core.tree import map_leaves
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.ring import INDEX, columns_of

log = logging.getLogger("rltrain")

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is for the updates
_ROWS_AT_ONCE = 16_384  # of a restored buffer, so that no block of pinned memory is huge


class ResidentFrames:
    """The host's buffer still chooses the rows and is what a checkpoint saves, so neither depends on the device."""

    def __init__(self, buffer: ReplayBuffer, sample: TensorDict, device: torch.device) -> None:
        self._buffer, self.names, self.copied = buffer, _resident_fields(buffer), 0
        self._others = columns_of(sample.exclude(*self.names))
        ends = torch.zeros(2, len(sample), dtype=torch.int64)  # the rows of the first and of the last steps
        self._host_ends, self._ends = ends.numpy(), Mirror(ends, device)
        self._host_rows = tensors(buffer.storage.select(*self.names))
        self._rows = map_leaves(lambda column: torch.zeros_like(column, device=device), self._host_rows)

    def draw(self) -> None:
        """Choose a sample, and fill in those of its fields that are not on the device."""
        self._copy_new_frames()
        self._buffer.draw(self._others)
        self._host_ends[:] = self._buffer.ring.gather(self._others[INDEX], self._others)
        self._ends.upload()

    def read(self) -> dict[str, Any]:
        ends = dict(zip(("first", "last"), self._ends.tensors, strict=True))
        return map_leaves(
            lambda rows, field: rows.index_select(0, ends[field.step]), self._rows, self._buffer.ring.schema
        )

    def _copy_new_frames(self) -> None:
        ring = self._buffer.ring
        self.copied = max(self.copied, ring.oldest)
        while self.copied < ring.added:
            start = self.copied % ring.size
            part = slice(start, start + min(ring.added - self.copied, ring.size - start, _ROWS_AT_ONCE))
            map_leaves(lambda there, here, part=part: upload_into(there[part], here[part]), self._rows, self._host_rows)
            self.copied += part.stop - part.start


def should_reside(buffer: ReplayBuffer, device: torch.device) -> bool:
    """Says why, if there is a device and replay stays on the host."""
    if device.type == "cpu":
        return False
    needed = buffer.storage.select(*_resident_fields(buffer)).bytes()
    if not buffer.ring.is_plain or buffer.prefetch:
        reason = "as it does with images, memmap or prefetch"
    elif needed > _SHARE_OF_FREE_MEMORY * free_memory(device):
        reason = f"since its {needed / 1e9:,.1f} GB are more than half of the device's own free memory"
    else:
        return True
    log.info(f"Replay stays on the host, {reason}. Each sample is copied to {device}.")
    return False


def _resident_fields(buffer: ReplayBuffer) -> list[str]:
    """Sums are gathered on the host, and ``truncated`` may change after it is stored."""
    return [name for name in buffer.ring.schema if name not in (*buffer.ring.summed, "truncated")]
