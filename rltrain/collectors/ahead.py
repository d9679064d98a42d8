"""Base class of the asynchronous collectors, whose workers act with copies of the policy."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import repeat
from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDict

from rltrain.collectors.answers import answer_from_worker, join_answers
from rltrain.collectors.collector import Collector, Setup
from rltrain.collectors.simulator_player import rollout_player
from rltrain.core.changes import Changes, Values
from rltrain.core.console import log
from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import derive_seed, seed_globals, seed_isolated
from rltrain.core.tree import map_leaves
from rltrain.distributed.workers import share_out
from rltrain.envs.journal import Answer, Request, add_change, unnamed_in
from rltrain.envs.reach import CLOSED
from rltrain.runtime import Runtime

ActorState = dict[str, Any] | None  # a worker's, or None before its first rollout

MAX_LAG = 1


class Delivery(NamedTuple):
    frames: Any  # in tensors of their own
    actor_states: list[ActorState]
    restarted_envs: list[int]


class AheadCollector(Collector):
    """An order asks the workers for a rollout, ``max_lag`` iterations ahead and with the policy of that moment. Each
    worker fills the columns of its own envs.
    """

    kind: ClassVar[str]

    def __init__(self, setup: Setup, workers: int, max_lag: int, seed: int) -> None:
        super().__init__(*setup)
        self.shares, self.max_lag, self.seed = share_out(self.envs.num_envs, workers), max_lag, seed
        # A runtime of their own, since the learner's goes on to hold recordings, which cannot be sent.
        self._workers_setup = setup._replace(runtime=Runtime(self.runtime.on_host().requested))
        self._policy_warms_up = False
        self._changes = Changes({"policy": self.policy}, private=True)
        self._weights, self._changed = self._changes.scan()[1], set[tuple[str, str]]()
        self._weight_shapes = _shapes(self._weights)

    @abstractmethod
    def _start_workers(self) -> None:
        """Each has opened its envs by the end."""

    @abstractmethod
    def _start_episodes(self, seed: int) -> None:
        """Reset each worker's envs, and give it what ``_position`` gives."""

    @abstractmethod
    def _ask_envs(self, requests: list[list[Request]]) -> list[list[Answer]]:
        """By worker. No order is open."""

    @abstractmethod
    def _stop_workers(self) -> None: ...

    @abstractmethod
    def _order(self, weights: Values, attributes: Values, rollouts: int) -> None:
        """With the policy's tensors, and those of its attributes that have ever changed."""

    @abstractmethod
    def _receive(self) -> Delivery:
        """That of the oldest open order."""

    def close(self) -> None:
        self._closed = True
        self._stop_workers()

    def reopen(self) -> None:
        self.close()
        self._open()

    def _open(self) -> None:
        self._frames = self._version = self._lag = 0
        self._versions: deque[int] = deque()  # of the policy in each open order, oldest first
        self._actor_states: list[ActorState] = [None] * len(self.shares)  # at the end of the last rollout
        self._early: deque[Delivery] = deque()  # of the oldest orders, taken to make way for a request to the envs
        self._env_changes: list[list[Request]] = [[] for _ in range(self.envs.num_envs)]  # for a new worker to repeat
        self._start_workers()
        self._closed = False
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._start_episodes(self.seed)
            if self._policy_warms_up:
                self.warm_up_with_policy()
            on_failure.pop_all()

    def _position(self, worker: int) -> tuple[int, ActorState, list[list[Request]]]:
        share = self.shares[worker]
        return self._frames, self._actor_states[worker], self._env_changes[share.start : share.stop]

    def reach_envs(self, requests: list[Request]) -> list[Answer]:
        """The request comes after the rollouts that are ordered already, so its effect does not depend on timing."""
        if self._closed:
            raise InputError(CLOSED)
        self._await_orders()
        answers = join_answers(self._ask_envs([requests[share.start : share.stop] for share in self.shares]))
        for changes, request, answer in zip(self._env_changes, requests, answers, strict=True):
            if answer.is_change:
                add_change(changes, request)
        return answers

    def _await_orders(self) -> None:
        while len(self._early) < len(self._versions):
            self._early.append(self._receive())

    def require_fresh_policy(self) -> None:
        if self.max_lag:
            log.info(
                f"An on-policy loss needs frames from its latest weights, so collector={self.kind} runs with max_lag=0."
            )
        self.max_lag = 0

    def collect(self) -> TensorDict:
        attributes, weights = self._changes.scan()
        self._changed.update(self._changes.among(attributes))
        if _shapes(weights) != self._weight_shapes:
            raise RunError("The policy's tensors have changed in name or shape. Use collector=parallel to allow that.")
        missing = self.max_lag + 1 - len(self._versions)
        self._order(weights, {key: attributes[key] for key in self._changed if key in attributes}, missing)
        self._versions += [self._version] * missing
        frames, self._actor_states, self.restarted_envs = self._early.popleft() if self._early else self._receive()
        self._frames += self.shape[0] * self.envs.frames_per_step
        self._lag = self._version - self._versions.popleft()
        return TensorDict(frames, batch_size=self.shape)

    def publish_policy(self) -> None:
        # The weights leave with the next order, so what hooks change until then goes with them.
        self._version += 1

    def metrics(self) -> dict[str, float]:
        return {"collector/policy_lag": self._lag}

    def state_dict(self) -> dict[str, Any]:
        changes = {"env_changes": list(map(list, self._env_changes))} if any(self._env_changes) else {}
        return {"frames": self._frames, "version": self._version, "exploration": self._actor_states, **changes}

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        self._await_orders()
        self._early.clear()
        self._versions.clear()
        for own, saved in zip(self._env_changes, state.get("env_changes") or repeat(()), strict=False):
            saved = [Request(*change) for change in saved]
            own[:] = saved + ([] if self._frames else unnamed_in(own, saved))
        self._frames, self._version = state["frames"], state["version"]
        fits = len(state["exploration"]) == len(self.shares)
        self._actor_states = state["exploration"] if fits else [None] * len(self.shares)
        # A new seed, so that a fresh episode is no repeat of the run's first.
        self._start_episodes(derive_seed(self.seed, "resume", self._frames))
        return dict.fromkeys(range(self.envs.num_envs), f"collector={self.kind} steps its envs ahead of the checkpoint")


@dataclass
class Collecting:
    """A worker's side."""

    setup: Setup
    indices: range
    seed: int

    @standard_switches()  # a new process has imported the user's files again
    def open(self, report_progress: Callable[[], None]) -> None:
        self._report_progress, self._changes = report_progress, Changes({"policy": self.setup.policy})
        self._tensors = self._changes.scan()[1]
        seed_globals(derive_seed(self.seed, "worker", self.indices.start))
        self._player = rollout_player(self.setup, self.setup.envs.open(self.indices))

    def start_episodes(self, seed: int, frames: int, actor_state: ActorState, changes: list[list[Request]]) -> None:
        seed_globals(own_seed := derive_seed(seed, "actions", self.indices.start))
        seed_isolated(own_seed)
        seeds = self.setup.envs.seeds(seed)[self.indices.start : self.indices.stop]
        if any(changes):  # they were made to envs that had been reset
            self._player.reset(seeds)
        self._player.batch.restore_changes(changes)
        self._player.reset(seeds)
        self._player.frames = frames
        if actor_state is not None:
            self._player.load_state(actor_state)

    def reach(self, requests: list[Request]) -> list[Answer]:
        return answer_from_worker(self._player.batch, self.indices, requests)

    def warm_up_with_policy(self) -> None:
        self._player.random_frames = 0

    @standard_switches()
    def play(self, weights: Values, attributes: Values, columns: Any) -> ActorState:
        with torch.no_grad():
            map_leaves(torch.Tensor.copy_, self._tensors, weights)
        self._changes.apply(attributes)
        self._player.play(columns, self._report_progress)
        return dict(arrays(self._player.state))

    def close(self) -> None:
        if hasattr(self, "_player"):
            self._player.batch.close()


def _shapes(tensors: Values) -> Values:
    return {key: tensor.shape for key, tensor in tensors.items()}
