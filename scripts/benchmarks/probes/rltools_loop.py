"""RLtools, which compiles its training loop from C++ for each set of settings, and calls a Python env from it."""

import os
import time
import zlib
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import rltools

from benchmarks.probes import Workload, report

STEP_LIMIT = 100_000  # of its loop and its replay. The probe stops it sooner


class UnitActions:
    """RLtools needs actions in [-1, 1] and keeps the time limit itself, so this stands in for Gymnasium's wrappers."""

    frames = 0  # of all envs: the only count that can be read from outside

    def __init__(self, env_id: str, seed: int) -> None:
        env = gym.make(env_id).unwrapped
        env.reset(seed=seed)
        self.reset, self.inner_step, self.scale = env.reset, env.step, env.action_space.high
        self.observation_space, self.spec = env.observation_space, gym.spec(env_id)
        self.action_space = gym.spaces.Box(-1, 1, self.scale.shape)

    def step(self, action: np.ndarray) -> tuple:
        UnitActions.frames += 1
        return self.inner_step(action * self.scale)


def build(seed: int, settings: dict[str, Any], **workload: Any) -> None:
    """Fills RLtools' cache, so that no measured process includes the compiler's time or memory."""
    _loop(Workload(**workload), seed, settings)
    report()


def train(seed: int, settings: dict[str, Any], **workload: Any) -> None:
    work = Workload(**workload)
    state = _loop(work, seed, settings).State(seed)
    for frames in (work.warm_up, work.frames):
        UnitActions.frames, start = 0, time.perf_counter()
        for _ in range(frames // work.frames_per_batch):
            state.step()  # collects one batch and makes its updates
    report(rate=UnitActions.frames / (time.perf_counter() - start), work={"frames": UnitActions.frames})


def _loop(work: Workload, seed: int, settings: dict[str, Any]) -> ModuleType:
    if work.algorithm == "ppo":
        steps = work.frames_per_batch // work.num_envs
        sizes = {"ON_POLICY_RUNNER_STEPS_PER_ENV": steps, "BATCH_SIZE": work.batch_size}
    else:
        sizes = {"ACTOR_BATCH_SIZE": work.batch_size, "CRITIC_BATCH_SIZE": work.batch_size}
        sizes["N_WARMUP_STEPS"] = work.random_frames
    sizes |= {"ACTOR_HIDDEN_DIM": work.width, "CRITIC_HIDDEN_DIM": work.width, "N_ENVIRONMENTS": work.num_envs}
    identity = f"{work.env_id} {sizes} {settings} {os.environ.get('RL_TOOLS_COMPILER')}"
    seeds = iter(range(1000 * seed, 1000 * (seed + 1)))
    return getattr(rltools, work.algorithm.upper())(
        lambda: UnitActions(work.env_id, next(seeds)),
        interface_name=f"benchmark_{zlib.crc32(identity.encode()):x}",  # its cache keeps one build for each name
        enable_evaluation=False,
        STEP_LIMIT=STEP_LIMIT,
        **sizes,
        **settings,
    )
