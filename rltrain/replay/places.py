"""The past of a rollout's observations in ``Loss.prepare``, which may reshape them and pick rows."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rltrain.core.specs import Obs
from rltrain.models.memory import Last, Memory, OneStep, Placed, with_past

_RESHAPING = ("flatten", "unflatten", "reshape", "view", "clone", "contiguous", "detach")
_PICKING = ("__getitem__", "index_select", "split", "chunk", "tensor_split", "unbind", "transpose")


@dataclass
class Unrolled:
    """By memory, its inputs and its state after each frame of a rollout, as flat rows."""

    inputs: dict[Memory, Tensor]
    states: dict[Memory, Tensor]
    following: Last  # for the successor of each frame

    def place(self, obs: Obs, next_obs: Obs, shape: torch.Size) -> dict[str, Obs]:
        """The rollout's ``[time, env]`` observations and successors, with their past."""
        frames = torch.arange(shape.numel(), device=self.following.first.device).view(shape)
        return {
            "obs": with_past(obs, Placed(self._recall, frames)),
            "next_obs": with_past(next_obs, Placed(self._recall_successors, frames)),
        }

    def _recall(self, memory: Memory, obs: Obs, frames: Tensor) -> Tensor:
        return memory.features(self.inputs[memory][frames], self.states[memory][frames])

    def _recall_successors(self, memory: Memory, obs: Obs, frames: Tensor) -> Tensor:
        step = OneStep(lambda memory: self.states[memory][frames], self.following.map(lambda rows: rows[frames]))
        return step.recall(memory, obs)


class KeepingPlaces(TorchFunctionMode):
    """Whatever reshapes such observations or picks their rows does the same to their places."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name not in (*_RESHAPING, *_PICKING) or not args:
            return result
        if not isinstance(past := getattr(args[0], "past", None), Placed):
            return result
        field = args[0].shape[past.frames.ndim :]

        def placed(rows: Tensor, frames: Tensor) -> Tensor:
            leading = rows.shape[: rows.ndim - len(field)]
            is_whole = leading + field == rows.shape
            return with_past(rows, replace(past, frames=frames.reshape(leading))) if is_whole else rows

        with suppress(IndexError, RuntimeError):  # it reaches into the observations, which are then other ones
            if name in _RESHAPING:
                return placed(result, past.frames)
            picked = function(past.frames.view(*past.frames.shape, *[1] * len(field)), *args[1:], **(kwargs or {}))
            return placed(result, picked) if isinstance(result, Tensor) else tuple(map(placed, result, picked))
        return result
