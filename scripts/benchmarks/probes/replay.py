"""rltrain's replay: its cost for each update, also as the buffer grows, and the memory of Atari frames."""

import itertools
import resource
import statistics
import time
from collections.abc import Callable
from contextlib import closing

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.probes import report
from rltrain import make_env, make_replay_buffer
from rltrain.envs import EnvFactory
from rltrain.replay import PrioritizedBuffer, ReplayBuffer


def noise(envs: EnvFactory, steps: int) -> TensorDict:
    rollout = envs.zero_frames(steps, envs.num_envs)
    for name in ("obs", "action", "reward", "next_obs"):
        rollout[name].normal_()
    rollout["truncated"].bernoulli_(1 / 200)
    return rollout


def one_update(envs: EnvFactory, buffer: ReplayBuffer, batch_size: int) -> Callable[[], TensorDict]:
    """Fills the buffer, and returns what training asks of it for each frame."""
    rollout, frame = noise(envs, 10_000), noise(envs, 1)
    while len(buffer) < buffer.size:
        buffer.add(rollout)
    sample, errors = buffer.zero_sample(batch_size), np.random.default_rng(0).normal(size=batch_size)
    index = sample["index"].numpy()

    def update() -> TensorDict:
        buffer.add(frame)
        buffer.sample(batch_size, out=sample)
        if isinstance(buffer, PrioritizedBuffer):
            buffer.update_priorities(index, errors)
        return sample

    return update


def microseconds(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls * 1e6


def rate(seed: int, env_id: str, kind: str, storage: str, size: int, batch_size: int, calls: int) -> None:
    envs = make_env(env_id)
    with closing(make_replay_buffer(envs, kind=kind, size=size, storage=storage, seed=seed)) as buffer:
        update = one_update(envs, buffer, batch_size)
        microseconds(update, 100)
        before = buffer.added
        each = microseconds(update, calls)
        report(rate=1e6 / each, work={"frames": buffer.added - before, "rows": len(buffer), "batch": len(update())})


def growth(env_id: str, sizes: list[int], batch_size: int, calls: int) -> None:
    envs = make_env(env_id)
    table = [["Kind", "Storage", "`n_step`", *(f"{size:,} rows, µs" for size in sizes), "Ratio"]]
    for kind, storage, n_step in itertools.product(("uniform", "prioritized"), ("memory", "memmap"), (1, 3)):
        buffers = [make_replay_buffer(envs, kind=kind, size=size, storage=storage, n_step=n_step) for size in sizes]
        updates = [one_update(envs, buffer, batch_size) for buffer in buffers]
        # In turns, so that a slow moment of the machine falls on both sizes.
        rounds = [[microseconds(update, calls) for update in updates] for _ in range(7)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        table.append([kind, storage, n_step, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}"])
        for buffer in buffers:
            buffer.close()
    report(table=table)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def atari_memory(frames: int) -> None:
    """Noise stands in for the game, as a worst case: no picture is ever like another."""

    class Noise(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)

    gym.register("AtariSizedNoise-v0", Noise)
    envs, random, length = make_env("AtariSizedNoise-v0"), np.random.default_rng(0), 200
    episode = envs.zero_frames(length, 1)
    episode["terminated"][-1] = True

    def play() -> TensorDict:
        pictures = torch.from_numpy(random.integers(256, size=(length + 4, 84, 84), dtype=np.uint8))
        stacks = pictures.unfold(0, 4, 1).permute(0, 3, 1, 2)[:, None]
        return episode.update_({"obs": stacks[:-1], "next_obs": stacks[1:]})

    play()
    before = peak_bytes()
    buffer = make_replay_buffer(envs, kind="prioritized", size=frames)
    while buffer.added < 1.2 * frames:
        buffer.add(play())
    gigabytes = (peak_bytes() - before) / 1e9
    content = f"{len(buffer):,} prioritized frames of 4x84x84 noise, in episodes of {length}"
    report(table=[["Buffer", "Rise in peak memory"], [content, f"{gigabytes:.2f} GB"]])
