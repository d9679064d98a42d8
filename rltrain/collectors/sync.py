"""Collects in step with the learner, acting with its own policy."""

from typing import Any

from tensordict import TensorDict

from rltrain.collectors.collector import Collector, Setup
from rltrain.collectors.player import RolloutPlayer
from rltrain.core.frames import arrays, zero_frames
from rltrain.core.seeding import derive_seed
from rltrain.envs import EnvBatch


class SyncCollector(Collector):
    def __init__(self, setup: Setup, batch: EnvBatch, seed: int) -> None:
        super().__init__(*setup)
        self.batch, self.seed, self._closed = batch, seed, False
        self._rollout = zero_frames(self.schema, *self.shape)
        self._rollout_arrays, self._player = arrays(self._rollout), RolloutPlayer(setup, batch)
        batch.reset(self.envs.seeds(seed))

    def collect(self) -> TensorDict:
        self._player.play(self._rollout_arrays)
        return self._rollout.clone()

    def warm_up_with_policy(self) -> None:
        self._player.random_frames = 0

    def check(self) -> None:
        self.batch.check()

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
        player.first[list(fresh)] = True
        return fresh

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.batch.close()
