"""Collects in step with the learner, acting with its own policy."""

from typing import Any

from tensordict import TensorDict

from rltrain.collectors.collector import Collector
from rltrain.collectors.player import RolloutPlayer
from rltrain.core.frames import arrays, zero_frames
from rltrain.core.seeding import derive_seed
from rltrain.envs import EnvBatch, EnvFactory
from rltrain.models import Policy
from rltrain.runtime import Runtime


class SyncCollector(Collector):
    def __init__(
        self,
        envs: EnvFactory,
        policy: Policy,
        runtime: Runtime,
        frames_per_batch: int,
        init_random_frames: int,
        batch: EnvBatch,
        seed: int,
    ) -> None:
        super().__init__(envs, policy, runtime, frames_per_batch, init_random_frames)
        self.batch, self.seed = batch, seed
        self._closed = False
        self._rollout = zero_frames(self.schema, frames_per_batch // envs.num_envs, envs.num_envs)
        self._rollout_arrays = arrays(self._rollout)
        self._player = RolloutPlayer(envs, batch, policy, runtime, init_random_frames)
        batch.reset(envs.seeds(seed))

    def collect(self) -> TensorDict:
        self._player.play(self._rollout_arrays)
        return self._rollout.clone()

    def warm_up_with_policy(self) -> None:
        self._player.random_frames = 0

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
