"""Plays whole rollouts in a simulator, with as much of each step recorded as can be."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from rltrain.collectors.collector import Setup
from rltrain.collectors.player import RolloutPlayer
from rltrain.core.devices import device_of
from rltrain.core.seeding import separate_randomness
from rltrain.core.tree import leaf_at, leaves, map_leaves
from rltrain.envs import EnvBatch
from rltrain.envs.simulator_batch import SimulatorBatch
from rltrain.models import RandomActor, in_mode
from rltrain.runtime import Runtime


def rollout_player(setup: Setup, batch: EnvBatch) -> RolloutPlayer:
    return SimulatorPlayer(setup, batch) if isinstance(batch, SimulatorBatch) else RolloutPlayer(setup, batch)


class SimulatorPlayer(RolloutPlayer):
    """A recordable simulator is recorded together with the policy, and one call repeats that for a whole rollout.

    Any other is stepped between two recorded steps. The rollout stays on the simulator's device.
    """

    batch: SimulatorBatch

    def __init__(self, setup: Setup, batch: SimulatorBatch) -> None:
        super().__init__(setup, batch)
        device, self._policy = self.first.device, setup.policy
        self._random_actor = RandomActor(setup.envs.spaces.specs.action)
        runtime = self._runtime_on(setup.runtime, device)
        self._kept = map_leaves(lambda now: now.new_zeros(self._shape[0], *now.shape), self._frames)
        self._time, self._clock = (torch.zeros(size, dtype=torch.int64, device=device) for size in (1, ()))
        if batch.simulator.recordable and device_of(self._policy) == device and self._can_record(runtime):
            repeated = partial(runtime.repeated, watch=[self._policy, batch.simulator])
            self._warm_up = repeated(partial(self._step_in_torch, True), name="the random action and the env's step")
            self._play = repeated(partial(self._step_in_torch, False), name="the policy's action and the env's step")
        else:
            self._before = runtime.repeated(self._before_simulating, name="the decoding of actions")
            self._after = runtime.repeated(self._after_simulating, name="the writing of frames")
            self._warm_up, self._play = partial(self._step_in_python, True), partial(self._step_in_python, False)

    def rollout(self, lend: bool = False) -> TensorDict:
        self._fill(lambda: None)
        return self._as_frames(self._kept if lend else map_leaves(torch.clone, self._kept))

    def play(self, rollout: Any, after_step: Callable[[], None] = lambda: None) -> None:
        self._fill(after_step)
        for path, kept in leaves(self._kept):
            leaf_at(rollout, path)[...] = kept.numpy(force=True)

    def _fill(self, after_step: Callable[[], None]) -> None:
        steps, self._after_step = len(self._kept["reward"]), after_step
        random_steps = min(steps, max(0, math.ceil((self.random_frames - self.frames) / self._frames_per_step)))
        self._time.zero_()
        self._clock.fill_(self.frames)
        try:
            self._warm_up(random_steps)
            self._play(steps - random_steps)
        except Exception:  # a fault that came before it may be its cause
            if done := int(self._time):
                self.batch.check_steps(map_leaves(lambda kept: kept[:done], self._kept))
            self.batch.faults.check_actions(self._frames["action"][None])
            raise
        self.frames += steps * self._frames_per_step
        self.batch.check_steps(self._kept)
        after_step()

    def _can_record(self, runtime: Runtime) -> bool:
        """Tried on the simulator alone, so that the policy is still replayed if it cannot. A reset must follow."""
        with separate_randomness(0):
            self.batch.reset([0])
            self.batch.simulate()  # which shows what its info holds
            step = runtime.repeated(self.batch.simulate_in_torch, name="the env's step", watch=[self.batch.simulator])
            step(1)
        return runtime.replays(step) or runtime.requested == "eager"

    @torch.no_grad()
    def _step_in_torch(self, warming_up: bool) -> None:
        frames = self._frames
        if self._annealing_clock is not None:
            self._annealing_clock.copy_(self._clock)
            self._clock.add_(self._frames_per_step)
        if self._acts_in_warm_up or not warming_up:
            with in_mode(self._policy, training=False):
                frames["action"].copy_(self._policy.act(frames["obs"], self.first, self.state, explore=True))
            for key in self._policy.frame_fields:
                frames[key].copy_(self.state[key])
        if warming_up:
            frames["action"].copy_(self._random_actor.explore(frames["obs"], self.first, {}))
        self._keep("obs")
        self.batch.simulate_in_torch()
        self._after_simulating()

    def _step_in_python(self, warming_up: bool, count: int) -> None:
        first = int(self._time) if self._annealing_clock is not None else 0
        for time in range(first, first + count):
            self._choose_actions(self.frames + time * self._frames_per_step, warming_up)
            self._before(1)
            self.batch.simulate()
            self._after(1)
            self._after_step()

    def _before_simulating(self) -> None:
        self._keep("obs")
        self.batch.decode()

    def _after_simulating(self) -> None:
        self.batch.account()
        self._keep(*(key for key in self._frames if key != "obs"))
        self.first.copy_(self.batch.ended)
        self._feed_back()
        self._time.add_(1)

    def _keep(self, *keys: str) -> None:
        for key in keys:
            map_leaves(lambda kept, now: kept.index_copy_(0, self._time, now[None]), self._kept[key], self._frames[key])
