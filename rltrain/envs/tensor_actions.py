"""Turns the policy's actions into a simulator's, for all envs at once and on their device."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rltrain.envs.observations import choice_ranges
from rltrain.envs.spaces import Spaces
from rltrain.envs.vector import arrange
from rltrain.transforms.arrays import parts_of


class TensorActions:
    """What ``ActionDecoder`` does, in torch. With a ``precision`` of float64 it gives the same bits."""

    def __init__(self, read: Spaces, device: torch.device, precision: torch.dtype = torch.float32) -> None:
        self.size, self._space = read.specs.action.size, read.action
        self._parts: list[_Part] = []
        columns = {True: 0, False: read.specs.action.continuous}  # the next one, of numbers and of choices
        for _, space in parts_of(read.action):
            is_box = isinstance(space, spaces.Box)
            self._parts.append(part := _Part(space, columns[is_box], device, precision))
            columns[is_box] = part.columns.stop

    def __call__(self, actions: Tensor) -> Any:
        return arrange(self._space, (part.decode(actions) for part in self._parts))


class _Part:
    def __init__(self, space: Any, first: int, device: torch.device, precision: torch.dtype) -> None:
        self.columns, self._shape = slice(first, first + math.prod(space.shape)), (-1, *space.shape)
        self._dtype, self._scale, self._starts = torch.from_numpy(np.zeros(0, space.dtype)).dtype, None, None
        if isinstance(space, spaces.Box):
            low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
            scale = torch.from_numpy(np.stack([(high - low) / 2, (high + low) / 2, low, high]))
            self._scale = scale.to(precision).to(device)
        elif not isinstance(space, spaces.MultiBinary) and any(starts := choice_ranges(space)[1]):
            self._starts = torch.tensor(starts).to(device)

    def decode(self, actions: Tensor) -> Tensor:
        values = actions[:, self.columns]
        if self._scale is not None:
            radius, centre, low, high = self._scale
            values = torch.minimum(torch.maximum(values.to(radius.dtype) * radius + centre, low), high)
            values = values if self._dtype.is_floating_point else values.round()
        elif self._starts is not None:
            values = values.long() + self._starts
        return values.to(self._dtype).reshape(self._shape)
