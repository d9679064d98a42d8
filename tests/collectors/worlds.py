"""Envs and actors whose every frame can be worked out by hand, and ways to watch worker processes."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from threadpoolctl import threadpool_info

import rltrain
from rltrain.core.seeding import derive_seed
from rltrain.models import Actor
from rltrain.runtime import Runtime
from tests.support import QUICK_START

KINDS = ["sync", "parallel", "async"]
WITH_WORKERS = ["parallel", "async"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def world(name, num_envs=2, transforms=(), **kwargs):
    return rltrain.make_env(f"{__file__}:{name}", num_envs=num_envs, kwargs=kwargs, transforms=transforms)


def collecting(kind, envs, actor=None, steps=8, runtime="native", **settings):
    workers = {} if kind == "sync" else {"num_workers": 2, "start_method": QUICK_START}
    settings = {"frames_per_batch": steps * envs.num_envs, **workers, **settings}
    return closing(rltrain.make_collector(envs, actor or Constant(), kind=kind, runtime=Runtime(runtime), **settings))


def workers_of(collector):
    return getattr(collector, "batch", collector).workers.pids


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Constant(Actor):
    """Acts ``weight + offset``, with ``noise``."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.weight, self.offset, self.noise = torch.nn.Parameter(torch.zeros(1)), 0.0, noise

    def explore(self, obs, first, state):
        return self.weight + self.offset + self.noise * torch.randn(len(first), 1)


class Counter(gym.Env):
    """Observes its step count and earns 1 a step. In a run of seed 0, env i ends at step ``lengths[i]``."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, lengths=(3, 5)):
        self.lengths, self.index = lengths, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.index = next((index for index in range(16) if derive_seed(0, "env", index) == seed), self.index)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), 1.0, self.count == self.lengths[self.index % len(self.lengths)], False, {}

    def observe(self):
        return np.array([self.count], np.float32)


class InPlace(Counter):
    array = None

    def observe(self):
        self.array = np.zeros(1, np.float32) if self.array is None else self.array
        self.array[0] = self.count
        return self.array


class Nested(Counter):
    observation_space = spaces.Dict(
        count=Counter.observation_space,
        more=spaces.Tuple([spaces.Discrete(7), spaces.Box(0, 255, (9, 9, 3), np.uint8)]),
    )

    def observe(self):
        return {"count": super().observe(), "more": (self.count, np.full((9, 9, 3), self.count, np.uint8))}


class Noisy(Counter):
    def observe(self):
        return self.np_random.normal(1000, 10, 1).astype(np.float32)


class GlobalNoise(Counter):
    def observe(self):
        return np.random.rand(1).astype(np.float32)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Threads(Counter):
    def observe(self):
        return np.array([max([torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())])])


class Logged(Counter):
    """Appends a character to a file for each step and for its closing."""

    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        self.note("s")
        return super().step(action)

    def close(self):
        if hasattr(self, "count"):
            self.note("c")

    def note(self, character):
        with Path(f"env{self.index}.log").open("a") as file:
            file.write(character)


class Faulty(Counter):
    """Env 1 does as ``fault`` says at its second step."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        if (self.index, self.count) == (1, 1):
            getattr(self, self.fault)()
        return super().step(action)

    def overheat(self):
        raise ValueError("the reactor is too hot")

    def overheat_when_told(self):
        """In its second episode."""
        if hasattr(self, "warm"):
            eventually(Path("overheat").exists)
            self.overheat()
        self.warm = True

    def exit(self):
        os._exit(7)

    def abandon_a_fork(self):
        if os.fork() == 0:
            self.block()
        self.exit()

    def kill(self):
        os.kill(os.getpid(), 9)

    def block(self):
        time.sleep(600)

    def block_with_the_gil_and_a_child(self):
        Path("child.tmp").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        Path("child.tmp").rename("child.pid")
        ctypes.PyDLL(None).sleep(600)

    def spoil(self):
        self.count = np.nan
