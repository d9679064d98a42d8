"""Lets one update after another take its own rows, with no Python between them."""

import torch
from torch import Tensor

from rltrain.core.transfers import Mirror


class Cursor:
    """A place among rows that were made ready together. The host sets it, and each update moves it on."""

    def __init__(self, device: torch.device) -> None:
        place = torch.zeros(1, dtype=torch.int64)
        self._host, self._place = place.numpy(), Mirror(place, device)

    def set(self, row: int) -> None:
        self._host[0] = row
        self._place.upload()

    def take(self, tensor: Tensor, count: int) -> Tensor:
        """Inside a step: the next ``count`` rows."""
        return tensor.index_select(0, self._place.tensors + torch.arange(count, device=tensor.device))

    def advance(self, count: int) -> None:
        """Inside a step."""
        self._place.tensors.add_(count)
