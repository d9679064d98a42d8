"""Base class of the asynchronous collectors, whose workers act with copies of the policy."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import TensorDict

from rltrain.collectors.collector import Collector, Setup
from rltrain.collectors.player import RolloutPlayer
from rltrain.core.changes import Changes, Values
from rltrain.core.console import log
from rltrain.core.errors import RunError
from rltrain.core.frames import arrays
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import derive_seed, seed_globals, seed_isolated
from rltrain.core.tree import map_leaves
from rltrain.distributed.workers import share_out
from rltrain.runtime import Runtime

ActorState = dict[str, Any] | None  # a worker's, or None before its first rollout

MAX_LAG = 1


class AheadCollector(Collector):
    """Each rollout is ordered ``max_lag`` iterations ahead, with the policy of that moment, and each worker fills the
    columns that are its share.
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
        """Reset each worker's envs, and give it the frame count and its actor's state."""

    @abstractmethod
    def _order(self, weights: Values, attributes: Values, rollouts: int) -> None:
        """With the policy's tensors, and those of its attributes that have ever changed."""

    @abstractmethod
    def _receive(self) -> tuple[Any, list[ActorState]]:
        """The frames of the oldest order, in tensors of their own."""

    def reopen(self) -> None:
        self.close()
        self._open()

    def _open(self) -> None:
        self._frames = self._version = self._lag = 0
        self._versions: deque[int] = deque()  # of the policy in each open order, oldest first
        self._actor_states: list[ActorState] = [None] * len(self.shares)  # at the end of the last rollout
        self._start_workers()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._start_episodes(self.seed)
            if self._policy_warms_up:
                self.warm_up_with_policy()
            on_failure.pop_all()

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
        frames, self._actor_states = self._receive()
        self._frames += self.shape[0] * self.envs.frames_per_step
        self._lag = self._version - self._versions.popleft()
        return TensorDict(frames, batch_size=self.shape)

    def publish_policy(self) -> None:
        # The weights leave with the next order, so what hooks change until then goes with them.
        self._version += 1

    def metrics(self) -> dict[str, float]:
        return {"collector/policy_lag": self._lag}

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self._frames, "version": self._version, "exploration": self._actor_states}

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        while self._versions:
            self._receive()
            self._versions.pop()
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
        self._player = RolloutPlayer(self.setup, self.setup.envs.open(self.indices))

    def start_episodes(self, seed: int, frames: int, actor_state: ActorState) -> None:
        seed_globals(own_seed := derive_seed(seed, "actions", self.indices.start))
        seed_isolated(own_seed)
        self._player.reset(self.setup.envs.seeds(seed)[self.indices.start : self.indices.stop])
        self._player.frames = frames
        if actor_state is not None:
            self._player.load_state(actor_state)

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
