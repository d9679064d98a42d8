"""Frames per second of each collector, beside a bare loop over the same envs.

The contenders take turns, so that a change in the machine's speed falls on all of them alike.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import rltrain
from benchmarks.probes import report
from rltrain.models import MLP
from rltrain.runtime import Runtime

STEPS = 128  # of each env in a rollout
SMALL_NETWORK = partial(MLP, hidden_sizes=(64, 64), activation="tanh")
Speeds = dict[str, list[float]]  # of each contender, in each turn


def bare_loop(env_id: str, actions: list, stack: ExitStack) -> Callable[[], object]:
    """No policy, and nothing stored. It takes a collector's actions, since the cost of a step depends on them."""
    envs = [stack.enter_context(gym.make(env_id, disable_env_checker=True)) for _ in actions[0]]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def run() -> None:
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

    return run


def frames_per_second(run: Callable[[], object], frames: int, rollouts: int) -> float:
    start = time.perf_counter()
    for _ in range(rollouts):
        run()
    return frames * rollouts / (time.perf_counter() - start)


def take_turns(contenders: dict[str, Callable[[], object]], frames: int, rollouts: int, turns: int) -> Speeds:
    speeds: Speeds = {name: [] for name in contenders}
    for _ in range(turns):
        for name, run in contenders.items():
            speeds[name].append(frames_per_second(run, frames, rollouts))
    return speeds


def report_speeds(title: str, speeds: Speeds, yardsticks: dict[str, str]) -> None:
    """``yardsticks`` are the contenders that the others are compared with, by their names in the header."""
    table = [[title, "Frames/s", "Range", *(f"Times {name}" for name in yardsticks)]]
    for name, own in speeds.items():
        ratios = [f"{np.median(np.divide(own, speeds[other])):.2f}" for other in yardsticks.values()]
        table.append([name, f"{statistics.median(own):,.0f}", f"{min(own):,.0f} to {max(own):,.0f}", *ratios])
    report(table=table)


def compare(env_id: str, num_envs: int, workers: int, rollouts: int, turns: int) -> None:
    """``rollouts`` is the length of one turn."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    envs = rltrain.make_env(env_id, num_envs=num_envs, transforms=[rltrain.VecNorm()])
    actor = rltrain.make_ppo_loss(envs.specs, MLP).actor
    frames = STEPS * num_envs
    with ExitStack() as stack:

        def collect(**settings: object) -> Callable[[], object]:
            collector = rltrain.make_collector(envs, actor, frames_per_batch=frames, **settings)
            return stack.enter_context(closing(collector)).collect

        collectors = {
            "sync": collect(kind="sync"),
            "parallel": collect(kind="parallel", num_workers=workers),
            # With a lag it would collect during the others' turns.
            "async": collect(kind="async", num_workers=workers, max_lag=0),
        }
        first = {name: run() for name, run in collectors.items()}  # records each policy's step
        actions = [envs.spaces.decode_actions(row) for row in first["sync"]["action"].numpy()]
        contenders = {"bare loop": bare_loop(env_id, actions, stack), **collectors}
        speeds = take_turns(contenders, frames, rollouts, turns)
    report_speeds(f"{num_envs} x {env_id}, {workers} workers", speeds, {"the bare loop": "bare loop", "`sync`": "sync"})


def overhead(env_id: str, num_envs: int, steps: int, turns: int) -> None:
    """What a frame costs beyond the env's own step: the policy, the checks and storing it."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    frames, envs = steps * num_envs, rltrain.make_env(env_id, num_envs=num_envs)
    actor = rltrain.make_ppo_loss(envs.specs, SMALL_NETWORK).actor
    with ExitStack() as stack:
        collector = rltrain.make_collector(envs, actor, frames_per_batch=frames, runtime=Runtime("native", "cpu"))
        collect = stack.enter_context(closing(collector)).collect
        actions = [envs.spaces.decode_actions(row) for row in collect()["action"].numpy()]
        speeds = take_turns({"bare": bare_loop(env_id, actions, stack), "collecting": collect}, frames, 1, turns)
    low, median, high = np.quantile(np.divide(speeds["bare"], speeds["collecting"]) - 1, [0.25, 0.5, 0.75])
    times = [f"{1e6 / statistics.median(each):.1f}" for each in speeds.values()]
    header = ["Envs", "Bare step, µs", "Collected frame, µs", "Collecting adds", "Quartiles"]
    report(table=[header, [f"{num_envs} x {env_id}", *times, f"**{median:.0%}**", f"{low:.0%} to {high:.0%}"]])


def twin(env_id: str, num_envs: int, turns: int) -> None:
    """A twin beside Gymnasium's env, with one rollout a turn."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    frames = STEPS * num_envs
    with ExitStack() as stack:

        def collect(backend: str, runtime: str, *transforms: rltrain.Transform) -> Callable[[], object]:
            envs = rltrain.make_env(env_id, num_envs=num_envs, backend=backend, transforms=transforms)
            actor = rltrain.make_ppo_loss(envs.specs, SMALL_NETWORK).actor
            collector = rltrain.make_collector(envs, actor, frames_per_batch=frames, runtime=Runtime(runtime, "cpu"))
            return stack.enter_context(closing(collector)).collect

        collectors = {
            "Gymnasium's env": collect("gymnasium", "native"),
            "twin": collect("tensor", "native"),
            "twin, `transforms=vecnorm`": collect("tensor", "native", rltrain.VecNorm()),
            "twin, `runtime=eager`": collect("tensor", "eager"),
        }
        first = {name: run() for name, run in collectors.items()}  # records each policy's step
        spaces = rltrain.make_env(env_id).spaces
        actions = [spaces.decode_actions(row) for row in first["Gymnasium's env"]["action"].numpy()]
        speeds = take_turns({"bare loop": bare_loop(env_id, actions, stack), **collectors}, frames, 1, turns)
    report_speeds(f"{num_envs} x {env_id}", speeds, {"the bare loop": "bare loop"})
