"""The sampler of on-policy losses with a memory."""

import math
from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.devices import require_memory
from rltrain.core.transfers import upload
from rltrain.core.tree import leaves, map_leaves
from rltrain.losses import Batch
from rltrain.models.memory import (
    ENV_REWARD,
    Last,
    Memory,
    Past,
    Recollection,
    Sequences,
    memories_in,
    with_past,
)
from rltrain.replay.epochs import EpochSampler
from rltrain.replay.passes import Passes
from rltrain.replay.places import KeepingPlaces, Unrolled
from rltrain.runtime import Runtime


class ChunkSampler(EpochSampler):
    """Cuts each env's column of a rollout into chunks of at most ``length`` steps, and makes minibatches of those.

    Every memory of the loss first reads the whole rollout, which gives the state that each chunk starts from. It
    goes on from where the last rollout left it, and the actor's from the very state that it acted with.
    """

    _runtime: Runtime
    _passes: Passes

    def __init__(
        self, batch_size: int, seed: int, length: int, epochs: int = 10, runtime: Runtime | None = None
    ) -> None:
        super().__init__(batch_size, seed, epochs, runtime or Runtime("eager"))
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
        chunks = math.ceil(steps / self._longest)
        self._length = math.ceil(steps / chunks)  # so that the last overlaps little, if at all
        self._starts = [min(start, steps - self._length) for start in range(0, steps, self._length)]
        rows = torch.arange(steps * envs, device=context.device).view(steps, envs)
        self._rows_of_chunks = torch.cat([rows[start : start + self._length] for start in self._starts], dim=1)
        self._all, self._actors = (Recollection(memories_in(each)) for each in (context.loss, context.loss.actor))
        setting = f"memory.size, with rollouts of {steps * envs:,} frames,"
        require_memory(2 * 4 * steps * envs * sum(self._all.sizes), setting, "Lower it, or collector.frames_per_batch.")
        self._states = torch.zeros((steps + 1) * envs, sum(self._all.sizes), device=context.device)  # before each row
        self._unrolls = {
            each: _Unroll(each, self._length, envs, self._runtime, context.device) for each in self._all.memories
        }
        super()._make_room(rollout)

    def _skip(self, rollout: TensorDict) -> None:
        self._read_rollout(self._batch_of(rollout), rollout)

    def _prepared(self, rollout: TensorDict, batch: Batch) -> dict[str, Any]:
        kept, unrolled = self._read_rollout(batch, rollout)
        given = unrolled.place(batch.obs, batch.next_obs, rollout.shape)
        batch.obs, batch.next_obs, batch.over_rows = *given.values(), None  # a recorded pass would lose their places
        with KeepingPlaces():
            prepared = self.context.loss.prepare(batch)
        self._observed = {name: role for name in prepared for role in given if _same(prepared[name], given[role])}
        if "next_obs" not in self._observed.values():
            kept = {name: kept[name] for name in ("obs", "last")}
        self._kept = self._kept or map_leaves(torch.empty_like, kept)
        map_leaves(Tensor.copy_, self._kept, kept)
        return {name: field for name, field in prepared.items() if name not in self._observed}

    def _read_rollout(self, batch: Batch, rollout: TensorDict) -> tuple[dict[str, Any], Unrolled]:
        """Runs the memories over it. Returns its flat rows, and what the memories made of them."""
        (steps, envs), device = rollout.shape, self.context.device
        scale, reward = self.context.transforms.reward, upload(rollout.get(ENV_REWARD, rollout["reward"]), device)
        now = {"action": batch.action, "reward": reward, "first": batch.done}
        carried = self._carried or {name: torch.ones_like(rows[0]) for name, rows in now.items()}
        last = Last(**{name: torch.cat([carried[name][None], rows[:-1]]).flatten(0, 1) for name, rows in now.items()})
        last = last._replace(reward=scale(last.reward))
        fields = {"obs": batch.obs, "next_obs": batch.next_obs, "action": batch.action, "reward": scale(reward)}
        flat = map_leaves(lambda tensor: tensor.flatten(0, 1), fields)

        states, passes = self._states.view(steps + 1, envs, -1), self._passes
        states[0] = carried.get("memory", 0)
        encoded = {each: passes(each, {"obs": flat["obs"]}) for each in dict.fromkeys(x.encoder for x in self._unrolls)}
        inputs = {memory: memory.inputs(encoded[memory.encoder], last) for memory in self._unrolls}
        for memory, own in self._all.split(states).items():
            self._unrolls[memory](inputs[memory].view(steps, envs, -1), last.first.view(steps, envs), own, self._starts)

        self._carried = {name: rows[-1].clone() for name, rows in (now | {"memory": states}).items()}
        final = self._all.split(self._carried["memory"])
        for memory, acted_with in self._actors.split(upload(rollout["memory"][-1], device)).items():
            final[memory].copy_(acted_with)
        following = Last(flat["action"], flat["reward"], torch.zeros_like(last.first))
        return flat | {"last": last._asdict()}, Unrolled(inputs, self._all.split(self._states[envs:]), following)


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


def _same(first: Any, second: Any) -> bool:
    return [id(leaf) for _, leaf in leaves(first)] == [id(leaf) for _, leaf in leaves(second)]
