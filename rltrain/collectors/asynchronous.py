"""Collects in worker processes, with copies of the policy, while the learner trains."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from operator import itemgetter
from typing import Any

import torch

from rltrain.collectors.ahead import MAX_LAG, ActorState, AheadCollector, Collecting, Delivery
from rltrain.collectors.collector import Setup
from rltrain.core.changes import Values
from rltrain.core.devices import require_memory
from rltrain.core.frames import arrays, zero_frames
from rltrain.core.tree import map_leaves
from rltrain.distributed.shared import SharedTensors
from rltrain.distributed.workers import Workers, WorkerSettings
from rltrain.envs.journal import Answer, Request


class AsyncCollector(AheadCollector):
    """An order has a slot of shared memory for its weights and frames. The slot is the workers' from the order until
    their answers, and the learner's otherwise, so neither ever reads what is half written.
    """

    kind = "async"

    def __init__(self, setup: Setup, settings: WorkerSettings, seed: int, max_lag: int = MAX_LAG) -> None:
        super().__init__(setup, settings.count, max_lag, seed)
        self._settings = settings
        rollout_bytes = self.frames_per_batch * self.envs.zero_frames(1).bytes()
        slot_bytes = rollout_bytes + sum(parameter.nbytes for parameter in self.policy.parameters())
        fix = "Lower it, or collector.frames_per_batch."
        require_memory(rollout_bytes + (max_lag + 1) * slot_bytes, f"collector.max_lag={max_lag:,}", fix)
        self._open()

    def warm_up_with_policy(self) -> None:
        self._policy_warms_up = True
        self.workers.call("warm_up_with_policy")

    def check(self) -> None:
        self.workers.check()

    def _stop_workers(self) -> None:
        self.workers.close()

    def _start_workers(self) -> None:
        slot = {"frames": zero_frames(self.schema, 1).expand(*self.shape), "weights": self._weights}
        self._slots_to_order, self._slots_to_read = cycle(range(self.max_lag + 1)), cycle(range(self.max_lag + 1))
        with SharedTensors(slot, self.max_lag + 1) as memory:
            self._slots = _slots_in(memory)
            jobs = [_FillingSlots(self._workers_setup, share, self.seed, memory) for share in self.shares]
            self.workers = Workers(jobs, [memory], self._settings)

    def _start_episodes(self, seed: int) -> None:
        self.workers.ask_each("start_episodes", [(seed, *self._position(number)) for number in range(len(self.shares))])
        self.workers.wait(patient=True)

    def _ask_envs(self, requests: list[list[Request]]) -> list[list[Answer]]:
        self.workers.ask_each("reach", [(own,) for own in requests])
        return self.workers.wait()

    def _order(self, weights: Values, attributes: Values, rollouts: int) -> None:
        for _ in range(rollouts):
            slot = next(self._slots_to_order)
            with torch.no_grad():
                map_leaves(torch.Tensor.copy_, self._slots[slot]["weights"], weights)
            self.workers.ask("collect", slot, attributes)

    def _receive(self) -> Delivery:
        actor_states = self.workers.wait()
        return Delivery(map_leaves(torch.clone, self._slots[next(self._slots_to_read)]["frames"]), actor_states, [])


@dataclass
class _FillingSlots(Collecting):
    memory: SharedTensors

    def open(self, report_progress: Callable[[], None]) -> None:
        with self.memory:
            self._slots = _slots_in(self.memory)
        own_columns = itemgetter((slice(None), slice(self.indices.start, self.indices.stop)))
        self._columns = [map_leaves(own_columns, arrays(slot["frames"])) for slot in self._slots]
        super().open(report_progress)

    def collect(self, slot: int, attributes: Values) -> ActorState:
        return self.play(self._slots[slot]["weights"], attributes, self._columns[slot])


def _slots_in(memory: SharedTensors) -> list[Any]:
    everything = memory.map()
    return [map_leaves(itemgetter(slot), everything) for slot in range(len(everything["frames"]["reward"]))]
