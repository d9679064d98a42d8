"""Lays what a policy keeps between steps side by side, as the one array that an exported file takes and returns."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.models import Policy


class _StateEntry(NamedTuple):
    axis: int  # the one that counts the envs
    shape: torch.Size  # without that axis
    dtype: torch.dtype


class PackedState(nn.Module):
    """``[batch, width]`` float32. Its first column is 0 until an episode's first step, and then 1.

    It leaves out what only exploration keeps, and the last reward, which the caller gives.
    """

    initial: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        one, two = policy.initial_state(1), policy.initial_state(2)
        self.takes_reward = policy.recollection is not None and "last_reward" in one
        left_out = [*policy.actor.exploration_state(1), *["last_reward"] * self.takes_reward]
        self.entries: dict[str, _StateEntry] = {}
        self.constants: dict[str, Tensor] = {}  # entries that all envs share
        for name in (name for name in one if name not in left_out):
            shape = one[name].shape
            axes = [axis for axis, size in enumerate(two[name].shape) if size != shape[axis]]
            if not axes:
                self.constants[name] = one[name]
            elif [shape[axis] for axis in axes] == [1]:
                self.entries[name] = _StateEntry(axes[0], shape[: axes[0]] + shape[axes[0] + 1 :], one[name].dtype)
            else:
                raise InputError(
                    f"{type(policy.actor).__name__}'s state '{name}' has shape {list(two[name].shape)} for 2 envs. "
                    "To be exported, it needs one axis that counts the envs."
                )
        self.register_buffer("initial", self.pack(one, torch.ones(1, dtype=torch.bool)))
        self.width = self.initial.shape[1]

    def begin(self, packed: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The ``first`` and the ``state`` for ``Policy.act``."""
        first = packed[:, 0] == 0
        constants = {name: tensor.clone() for name, tensor in self.constants.items()}
        return first, constants | self.unpack(torch.where(first[:, None], self.initial, packed))

    def pack(self, state: Mapping[str, Tensor], first: Tensor) -> Tensor:
        """The state after a step, which ``first`` gives the number of rows for."""
        return torch.cat([torch.ones_like(first).float()[:, None], *map(Tensor.float, self.as_rows(state))], dim=1)

    def unpack(self, packed: Tensor) -> dict[str, Tensor]:
        """New tensors, which the policy may change."""
        state, column = {}, 1
        for name, (axis, shape, dtype) in self.entries.items():
            values = packed[:, column : (column := column + math.prod(shape))]
            state[name] = values.reshape(packed.shape[0], *shape).movedim(0, axis).to(dtype).contiguous().clone()
        return state

    def as_rows(self, state: Mapping[str, Tensor]) -> list[Tensor]:
        """Each entry that the file carries, as ``[batch, numbers]``."""
        return [state[name].movedim(entry.axis, 0).unsqueeze(-1).flatten(1) for name, entry in self.entries.items()]
