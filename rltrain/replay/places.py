"""The past of a rollout's observations in ``Loss.prepare``, which may reshape them and pick rows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rltrain.core.specs import Obs
from rltrain.core.tree import map_leaves
from rltrain.models.memory import Last, Memory, OneStep, Past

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
            "obs": _with_places(obs, _InRollout(self._recall, frames)),
            "next_obs": _with_places(next_obs, _InRollout(self._recall_successors, frames)),
        }

    def _recall(self, memory: Memory, obs: Obs, frames: Tensor) -> Tensor:
        return memory.features(self.inputs[memory][frames], self.states[memory][frames])

    def _recall_successors(self, memory: Memory, obs: Obs, frames: Tensor) -> Tensor:
        step = OneStep(lambda memory: self.states[memory][frames], self.following.map(lambda rows: rows[frames]))
        return step.recall(memory, obs)


@dataclass
class _InRollout(Past):
    """Which frames of the rollout some observations belong to."""

    look_up: Callable[[Memory, Obs, Tensor], Tensor]
    frames: Tensor

    def recall(self, memory: Memory, obs: Obs) -> Tensor:
        return self.look_up(memory, obs, self.frames.flatten())


class _Placed(Tensor):
    """Whatever reshapes it or picks its rows does the same to its places. Any other result is a plain tensor."""

    past: _InRollout

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Tensor.__torch_function__(function, (Tensor,), args, kwargs)
        name = getattr(function, "__name__", "")
        if name not in (*_RESHAPING, *_PICKING) or not isinstance(source := args[0], _Placed):
            return result
        frames = source.past.frames
        field = source.shape[frames.ndim :]

        def placed(rows: Tensor, frames: Tensor) -> Tensor:
            leading = rows.shape[: rows.ndim - len(field)]
            is_whole = leading + field == rows.shape
            return _with_places(rows, replace(source.past, frames=frames.reshape(leading))) if is_whole else rows

        with suppress(IndexError, RuntimeError):  # it reaches into the observations, which are then other ones
            if name in _RESHAPING:
                return placed(result, frames)
            picked = function(frames.view(*frames.shape, *[1] * len(field)), *args[1:], **(kwargs or {}))
            return placed(result, picked) if isinstance(result, Tensor) else tuple(map(placed, result, picked))
        return result


def _with_places(obs: Obs, places: _InRollout) -> Obs:
    def placed(tensor: Tensor) -> Tensor:
        result = tensor.as_subclass(_Placed)
        result.past = places
        return result

    return map_leaves(placed, obs)
