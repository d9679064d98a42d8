"""The latest steps of an agent's episodes, from which it answers questions if it has a memory."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.core.devices import device_of
from rltrain.core.errors import InputError
from rltrain.core.specs import Obs
from rltrain.core.tree import leaves, map_leaves
from rltrain.models import Policy
from rltrain.models.memory import Memory, OneStep, Recollection

_MOST_STEPS, _MOST_BYTES = 10_000, 2**26


class History:
    """Acting runs only the actor's memory. A critic's reads the steps that it has missed when it is asked.

    A step is a tree of what ``Policy.act`` was given: ``obs``, ``first``, and the memory's entries of the ``state``.
    """

    def __init__(self, policy: Policy, recollection: Recollection, example: Obs, count: int) -> None:
        self._policy, self._recollection = policy, recollection
        self._entries = list(state := recollection.initial_state(count))
        size = sum(tensor.nbytes for _, tensor in leaves({"obs": example, "state": state}))
        self._steps: deque[Any] = deque(maxlen=min(_MOST_STEPS, 1 + _MOST_BYTES // size))
        self._taken, self._starts = 0, np.zeros(count, np.int64)  # all steps, and those before each row's episode
        # How many steps a critic's memory has read, and its states before and after the last of them.
        self._progress: dict[Memory, tuple[int, Tensor, Tensor]] = {}

    def reset(self, rows: Sequence[int]) -> None:
        self._starts[rows] = self._taken
        if self._starts.min() == self._taken:
            self._steps.clear()

    def add(self, obs: Obs, first: Tensor, state: Mapping[str, Tensor]) -> None:
        """Call it before the policy acts on these."""
        self._steps.append({"obs": map_leaves(Tensor.clone, obs), **map_leaves(Tensor.clone, self._step(first, state))})
        self._taken += 1

    def past(self, first: Tensor, state: Mapping[str, Tensor], repeated: Sequence[bool]) -> OneStep:
        """That of the coming step, or in the ``repeated`` rows, that of the step just taken."""

        def choose(coming: Tensor, taken: Tensor) -> Tensor:
            rows = torch.tensor(repeated).to(coming.device)
            return torch.where(rows.view(-1, *[1] * (coming.ndim - 1)), taken, coming)

        step = self._step(first, state)
        own = self._past_of(map_leaves(choose, step, self._steps[-1]) if any(repeated) else step)

        def before(memory: Memory) -> Tensor:
            return own.before(memory) if memory in self._recollection.memories else choose(*self._catch_up(memory))

        return OneStep(before, own.last)

    def _step(self, first: Tensor, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"first": first.to(state["memory"].device), "state": {name: state[name] for name in self._entries}}

    def _past_of(self, step: Any) -> OneStep:
        return self._recollection.step(step["state"], step["first"], self._policy.transforms.reward)

    def _catch_up(self, memory: Memory) -> tuple[Tensor, Tensor]:
        """Its state for the coming step, and the one that it had for the step just taken."""
        empty = torch.zeros(len(self._starts), memory.cell.state_size, device=device_of(self._policy))
        read, earlier, state = self._progress.get(memory, (0, empty, empty))
        unread, kept = self._taken - max(read, int(self._starts.min())), len(self._steps)
        if unread > kept:
            raise InputError(
                f"A value needs the critics' memory to read the episode's last {unread:,} steps, and the agent keeps "
                f"only {kept:,}. In such a long episode, ask for a value at least once in that many steps."
            )
        for step in islice(self._steps, kept - unread, None):
            past = OneStep({memory: state}.__getitem__, self._past_of(step).last)
            past.recall(memory, self._policy.prepare(step["obs"]))
            earlier, state = state, past.after[memory]
        self._progress[memory] = self._taken, earlier, state
        return state, earlier
