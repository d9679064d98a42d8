"""Collects in step with the learner, acting with its own policy, on envs in this process or in workers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict

from rltrain.collectors.answers import answer_from_worker, join_answers
from rltrain.collectors.collector import Collector, Setup
from rltrain.collectors.simulator_player import rollout_player
from rltrain.core.errors import InputError
from rltrain.core.seeding import derive_seed, global_random_state, seed_globals, set_global_random_state
from rltrain.distributed.shared import SharedTensors
from rltrain.distributed.workers import Workers, WorkerSettings, share_out
from rltrain.envs import EnvBatch, EnvFactory
from rltrain.envs.journal import Answer, Request
from rltrain.envs.reach import CLOSED
from rltrain.envs.simulator_batch import SimulatorBatch
from rltrain.runtime import Runtime


class SyncCollector(Collector):
    def __init__(self, setup: Setup, open_batch: Callable[[], EnvBatch], seed: int) -> None:
        super().__init__(*setup)
        self.seed, self._setup, self._open_batch, self._closed = seed, setup, open_batch, True
        self.reopen()

    def reopen(self) -> None:
        self.close()
        self.batch, self._closed = self._open_batch(), False
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._player = rollout_player(self._setup, self.batch)
            self.batch.reset(self.envs.seeds(self.seed))
            on_failure.pop_all()

    def collect(self) -> TensorDict:
        return self._player.rollout()

    def lend(self) -> TensorDict:
        """As ``collect``, but the next call overwrites these frames. New tensors cost as much as a fast env's step."""
        return self._player.rollout(lend=True)

    def warm_up_with_policy(self) -> None:
        self._player.random_frames, self._setup = 0, self._setup._replace(init_random_frames=0)

    def check(self) -> None:
        self.batch.check()

    def reach_envs(self, requests: list[Request]) -> list[Answer]:
        if self._closed:
            raise InputError(CLOSED)
        return self.batch.reach(requests)

    def state_dict(self) -> dict[str, Any]:
        player = self._player
        return {
            "frames": player.frames,
            "first": player.first,
            "exploration": player.state,
            "envs": self.batch.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        player = self._player
        player.frames = state["frames"]
        player.first.copy_(state["first"])
        player.load_state(state["exploration"])
        # New seeds, so that a fresh episode is no repeat of the run's first.
        seeds = self.envs.seeds(derive_seed(self.seed, "resume", player.frames))
        fresh = self.batch.load_state_dict(state["envs"], seeds)
        player.first.index_fill_(0, torch.tensor(list(fresh), dtype=torch.int64).to(player.first.device), True)
        return fresh

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.batch.close()


class ParallelBatch(EnvBatch):
    """Each worker steps its rows of ``frames``, which all share. Only a short call and its answer are sent."""

    def __init__(self, envs: EnvFactory, settings: WorkerSettings, seed: int, eager: bool = False) -> None:
        self._shares = share_out(envs.num_envs, settings.count)
        with SharedTensors(envs.zero_frames(1)[0], envs.num_envs) as memory:
            self.frames = TensorDict(memory.map(), batch_size=[envs.num_envs])
            jobs = [_Stepping(envs, own, memory, derive_seed(seed, "worker", own.start), eager) for own in self._shares]
            self.workers = Workers(jobs, [memory], settings)

    def reset(self, seeds: Sequence[int]) -> None:
        self.workers.ask_each("reset", [(seeds[share.start : share.stop],) for share in self._shares])
        self.workers.wait()

    def step(self) -> None:
        self.workers.call("step")

    def reach(self, requests: Sequence[Request]) -> list[Answer]:
        self.workers.ask_each("reach", [(requests[share.start : share.stop],) for share in self._shares])
        return join_answers(self.workers.wait())

    def state_dict(self) -> list[Any]:
        return [state for states in self.workers.call("state_dict") for state in states]

    def load_state_dict(self, states: list[Any], seeds: Sequence[int]) -> dict[int, str]:
        rows = [slice(share.start, share.stop) for share in self._shares]
        self.workers.ask_each("load_state_dict", [(states[own], seeds[own]) for own in rows])
        return {row: reason for fresh in self.workers.wait(patient=True) for row, reason in fresh.items()}

    def check(self) -> None:
        self.workers.check()

    def close(self) -> None:
        self.workers.close()


@dataclass
class _Stepping:
    envs: EnvFactory
    indices: range
    memory: SharedTensors
    seed: int  # of the global generators, which an env may draw from
    eager: bool

    def open(self, report_progress: Callable[[], None]) -> None:
        seed_globals(self.seed)
        with self.memory:
            frames = TensorDict(self.memory.map(), batch_size=[self.envs.num_envs])
        self._batch = self.envs.open(self.indices, frames[self.indices.start : self.indices.stop])
        if isinstance(self._batch, SimulatorBatch) and not self.eager:
            self._batch.run_on(Runtime("auto"))

    def reset(self, seeds: Sequence[int]) -> None:
        self._batch.reset(seeds)

    def step(self) -> None:
        self._batch.step()

    def reach(self, requests: Sequence[Request]) -> list[Answer]:
        return answer_from_worker(self._batch, self.indices, requests)

    def state_dict(self) -> list[Any]:
        """The worker's first env carries the state of its global generators."""
        return [
            {"env": state, "generators": None if row else global_random_state()}
            for row, state in enumerate(self._batch.state_dict())
        ]

    def load_state_dict(self, states: list[Any], seeds: Sequence[int]) -> dict[int, str]:
        fresh = self._batch.load_state_dict([state["env"] for state in states], seeds)
        if generators := states[0]["generators"]:  # none, if the envs were shared out differently then
            set_global_random_state(generators)
        return {self.indices[row]: reason for row, reason in fresh.items()}

    def close(self) -> None:
        if hasattr(self, "_batch"):
            self._batch.close()
