"""Lets one update after another take its own rows, with no Python between them."""

import torch
from torch import Tensor

from rltrain.core.transfers import Mirror


class Cursor:
    """A place among rows that were made ready together. The host sets it, and each update moves it on."""

    def __init__(self, device: torch.device) -> None:
        state = torch.zeros(2, dtype=torch.int64)  # the row, and how far an update moves it
        self._host, self._state = state.numpy(), Mirror(state, device)

    def set(self, row: int, batches: int, batch_size: int) -> None:
        """It stays on a single batch, which a sampler that skips a ``refill`` uses again."""
        self._host[0], self._host[1] = row, batch_size if batches > 1 else 0
        self._state.upload()

    def take(self, tensor: Tensor, count: int) -> Tensor:
        """Inside a step: the next ``count`` rows."""
        return tensor.index_select(0, self._state.tensors[0] + torch.arange(count, device=tensor.device))

    def advance(self) -> None:
        """Inside a step."""
        row, stride = self._state.tensors
        row.add_(stride)
