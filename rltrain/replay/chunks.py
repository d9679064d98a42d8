"""The sampler of on-policy losses with a memory."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.transfers import upload
from rltrain.core.tree import leaves, map_leaves
from rltrain.losses import Batch
from rltrain.models.memory import Last, Memory, OneStep, Past, Recollection, Sequences, memories_in, with_past
from rltrain.replay.epochs import EpochSampler
from rltrain.replay.passes import Passes
from rltrain.runtime import Runtime


class ChunkSampler(EpochSampler):
    """Cuts each env's column of a rollout into chunks of at most ``length`` steps, and makes minibatches of those.

    Every memory of the loss first reads the whole rollout, which gives the state that each chunk starts from. It
    goes on from where the last rollout left it, and the actor's from the very state that it acted with.
    """

    def __init__(
        self, batch_size: int, seed: int, length: int, epochs: int = 10, runtime: Runtime | None = None
    ) -> None:
        super().__init__(batch_size, seed, epochs, runtime)
        self._longest = length
        self._carried: dict[str, Tensor] = {}  # the last row of the latest rollout, and the memories after it
        self._kept: dict[str, Any] = {}  # of this rollout, with a row for each frame
        self._observed: dict[str, str] = {}  # the prepared fields that hold obs or next_obs, and which

    def read(self) -> Batch:
        chunks = self._cursor.take(self._order.tensors, self.layout)
        rows = self._rows_of_chunks.index_select(1, chunks).flatten()
        data, kept = (map_leaves(lambda tensor: tensor.index_select(0, rows), x) for x in (self._data, self._kept))
        start = self._all.split(self._states.index_select(0, rows[: self.layout]))
        past = Sequences(kept["obs"], Last(**kept["last"]), self.layout, slice(None), start)
        pasts: dict[str, Past] = {"obs": past}
        if "next_obs" in kept:
            places = torch.arange(len(rows), device=rows.device)
            pasts["next_obs"] = past.successors(places, kept["action"], kept["reward"])
        return Batch(**data, **{name: with_past(kept[role], pasts[role]) for name, role in self._observed.items()})

    def end_episodes(self, envs: Collection[int]) -> None:
        if self._carried:
            self._carried["first"][list(envs)] = True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"carried": self._carried}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._carried = {name: x.to(self.context.device, copy=True) for name, x in state["carried"].items()}

    def _make_room(self, rollout: TensorDict) -> None:
        (steps, envs), context = rollout.shape, self.context
        self._length = math.ceil(
            steps / math.ceil(steps / self._longest)
        )  # so that the last overlaps little, if at all
        self._starts = [min(start, steps - self._length) for start in range(0, steps, self._length)]
        rows = torch.arange(steps * envs, device=context.device).view(steps, envs)
        self._rows_of_chunks = torch.cat([rows[start : start + self._length] for start in self._starts], dim=1)
        self._all, self._actors = (Recollection(memories_in(each)) for each in (context.loss, context.loss.actor))
        self._states = torch.zeros((steps + 1) * envs, sum(self._all.sizes), device=context.device)  # before each row
        runtime = self._runtime or Runtime("eager")
        self._unrolls = {
            each: _Unroll(each, self._length, envs, runtime, context.device) for each in self._all.memories
        }
        super()._make_room(rollout)

    def _skip(self, rollout: TensorDict) -> None:
        self._read_rollout(self._batch_of(rollout), rollout)

    def _prepared(self, rollout: TensorDict, batch: Batch) -> dict[str, Any]:
        kept, read = self._read_rollout(batch, rollout)
        frames = torch.arange(rollout.numel(), device=self.context.device).view(rollout.shape)
        given = {
            "obs": _with_places(batch.obs, _Places(read.recall, frames)),
            "next_obs": _with_places(batch.next_obs, _Places(read.recall_successors, frames)),
        }
        batch.obs, batch.next_obs, batch.over_rows = *given.values(), None  # a recorded pass would lose their places
        prepared = self.context.loss.prepare(batch)
        self._observed = {name: role for name in prepared for role in given if _same(prepared[name], given[role])}
        if "next_obs" not in self._observed.values():
            kept = {name: kept[name] for name in ("obs", "last")}
        self._kept = self._kept or map_leaves(torch.empty_like, kept)
        map_leaves(Tensor.copy_, self._kept, kept)
        return {name: field for name, field in prepared.items() if name not in self._observed}

    def _read_rollout(self, batch: Batch, rollout: TensorDict) -> tuple[dict[str, Any], "_Read"]:
        """Runs the memories over it. Returns its flat rows, and what the memories made of them."""
        (steps, envs), device = rollout.shape, self.context.device
        now = {"action": batch.action, "reward": upload(rollout["reward"], device), "first": batch.done}
        carried = self._carried or {name: torch.ones_like(rows[0]) for name, rows in now.items()}
        last = Last(**{name: torch.cat([carried[name][None], rows[:-1]]).flatten(0, 1) for name, rows in now.items()})
        last = last._replace(reward=self.context.transforms.reward(last.reward))
        fields = {name: getattr(batch, name) for name in ("obs", "next_obs", "action", "reward")}
        flat = map_leaves(lambda tensor: tensor.flatten(0, 1), fields)

        states, passes = self._states.view(steps + 1, envs, -1), self._passes or Passes.at_once
        states[0] = carried.get("memory", 0)
        encoded = {each: passes(each, {"obs": flat["obs"]}) for each in dict.fromkeys(x.encoder for x in self._unrolls)}
        inputs = {memory: memory.inputs(encoded[memory.encoder], last) for memory in self._unrolls}
        for memory, own in self._all.split(states).items():
            self._unrolls[memory](inputs[memory].view(steps, envs, -1), last.first.view(steps, envs), own, self._starts)

        self._carried = {name: rows[-1].clone() for name, rows in (now | {"memory": states}).items()}
        for memory, state in self._actors.split(upload(rollout["memory"][-1], device)).items():
            self._all.split(self._carried["memory"])[memory].copy_(state)
        following = Last(flat["action"], flat["reward"], torch.zeros_like(last.first))
        return flat | {"last": last._asdict()}, _Read(inputs, self._all.split(self._states[envs:]), following)


class _Unroll:
    """Runs a memory's cell over a rollout on the runtime, one chunk of all envs at a time."""

    def __init__(self, memory: Memory, length: int, envs: int, runtime: Runtime, device: torch.device) -> None:
        self._inputs = inputs = torch.zeros(length, envs, memory.input_size, device=device)
        self._first = first = torch.zeros(length, envs, dtype=torch.bool, device=device)
        self._states = states = torch.zeros(length + 1, envs, memory.cell.state_size, device=device)

        def unroll() -> None:
            states[1:] = memory.cell.unroll(inputs, first, states[0])

        self._step = runtime.step(unroll, name="the memory's pass over a rollout", watch=[memory])

    def __call__(self, inputs: Tensor, first: Tensor, states: Tensor, starts: list[int]) -> None:
        """Fills in the ``states`` that follow the first."""
        for start in starts:
            steps = slice(start, start + len(self._inputs))
            self._inputs[:], self._first[:], self._states[0] = inputs[steps], first[steps], states[start]
            self._step()
            states[1:][steps] = self._states[1:]


@dataclass
class _Read:
    """By memory, its inputs and its state after each frame of a rollout."""

    inputs: dict[Memory, Tensor]
    states: dict[Memory, Tensor]
    following: Last  # for the successor of each frame

    def recall(self, memory: Memory, obs: Any, frames: Tensor) -> Tensor:
        return memory.features(self.inputs[memory][frames], self.states[memory][frames])

    def recall_successors(self, memory: Memory, obs: Any, frames: Tensor) -> Tensor:
        step = OneStep(lambda memory: self.states[memory][frames], self.following.map(lambda rows: rows[frames]))
        return step.recall(memory, obs)


@dataclass
class _Places(Past):
    """Which frames of the rollout some observations belong to."""

    look_up: Callable[[Memory, Any, Tensor], Tensor]
    frames: Tensor

    def recall(self, memory: Memory, obs: Any) -> Tensor:
        return self.look_up(memory, obs, self.frames.flatten())


class _Placed(Tensor):
    """Observations in ``Loss.prepare``, which keep their places when it reshapes them or picks rows."""

    past: _Places

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Tensor.__torch_function__(function, (Tensor,), args, kwargs)
        name = getattr(function, "__name__", "")
        if name not in (*_RESHAPING, *_PICKING) or not isinstance(source := args[0], _Placed):
            return result
        frames = source.past.frames
        shape = source.shape[frames.ndim :]
        with suppress(IndexError, RuntimeError):  # it changes the observations themselves, so they have no place
            if name in _RESHAPING:
                return source._like(result, frames.reshape(result.shape[: result.ndim - len(shape)]), shape)
            picked = function(frames.view(*frames.shape, *[1] * len(shape)), *args[1:], **(kwargs or {}))
            if isinstance(result, Tensor):
                return source._like(result, picked, shape)
            return tuple(source._like(*pair, shape) for pair in zip(result, picked, strict=True))
        return result

    def _like(self, rows: Tensor, frames: Tensor, shape: torch.Size) -> Tensor:
        leading = rows.shape[: rows.ndim - len(shape)]
        return (
            _with_places(rows, replace(self.past, frames=frames.view(leading)))
            if leading + shape == rows.shape
            else rows
        )


_RESHAPING = ("flatten", "unflatten", "reshape", "view", "clone", "contiguous", "detach")
_PICKING = ("__getitem__", "index_select", "split", "chunk", "tensor_split", "unbind", "transpose")


def _with_places(obs: Any, places: _Places) -> Any:
    def placed(tensor: Tensor) -> Tensor:
        result = tensor.as_subclass(_Placed)
        result.past = places
        return result

    return map_leaves(placed, obs)


def _same(first: Any, second: Any) -> bool:
    return [id(leaf) for _, leaf in leaves(first)] == [id(leaf) for _, leaf in leaves(second)]
