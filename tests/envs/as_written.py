"""Envs, wrappers and hooks with the habits of real ones."""

import atexit
import ctypes
import fcntl
import os
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tests.envs.samples import Counter, OwnCounters

WRITTEN = "tests.envs.as_written"


class Days(Counter):
    """Takes the next of four days at each reset, pays the day as its episode ends, and draws it."""

    def __init__(self, length=1, render_mode=None):
        super().__init__(length)
        self.resets = 0

    def reset(self, *, seed=None, options=None):
        self.day, self.resets = self.resets % 4, self.resets + 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, over, _, info = super().step(action)
        return obs.copy(), float(self.day * over), over, False, info

    def render(self):
        frame = np.full((8, 8, 3), 50 * self.day, np.uint8)
        frame[0, 0] = 255
        return frame


def days(kind, mode="NextStep", **settings):
    """One env ends five times while the other ends once."""
    makers = [lambda: Days(1), lambda: Days(5)]
    return {"sync": SyncVectorEnv, "async": AsyncVectorEnv}[kind](makers, autoreset_mode=mode, **settings)


class OwnDays(OwnCounters):
    def __init__(self, mode):
        super().__init__(mode)
        self.day = np.full(2, -1)

    def reset(self, *, seed=None, options=None):
        self.day += options["reset_mask"] if options else 1
        return super().reset(seed=seed, options=options)

    def step(self, actions):
        obs, _, *outcomes = super().step(actions)
        reward = self.day % 4 * self.over
        if self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP:
            self.day += self.over
        return obs, reward, *outcomes


class Lottery(Counter):
    """Its seed decides its length and its pay. At its end, no action is legal."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length, self.pay = self.np_random.integers(1, 9), self.np_random.random()
        return result

    def info(self):
        return {"action_mask": np.full(2, self.count[0] != self.length)}


def lotteries():
    return SyncVectorEnv([Lottery] * 2)


class Licensed(Counter):
    """Only one can be open on the machine, from when it is made or from its first reset."""

    def __init__(self, late=False, render_mode=None):
        super().__init__(length=5)
        self.licence = Path("licence").open("w")  # noqa: SIM115
        if not late:
            fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def reset(self, *, seed=None, options=None):
        fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return super().reset(seed=seed)

    def state_dict(self):
        assert not self.licence.closed
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count[:] = state["count"]

    def render(self):
        return np.eye(8, dtype=np.uint8)

    def close(self):
        self.licence.close()


class Optionless(Counter):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class OptionlessWrapper(gym.Wrapper):
    def reset(self, seed=None):
        return self.env.reset(seed=seed)


class OptionlessVector(OwnCounters):
    def reset(self, seed=None):
        return super().reset(seed=seed)


def normalised():
    return gym.wrappers.vector.NormalizeObservation(days("sync"))


class Talkative(Counter):
    def __init__(self):
        super().__init__(length=2)
        if Path("talk").exists():
            print("from Python")
            ctypes.CDLL(None).printf(b"from C, buffered")
            subprocess.run(["echo", "from a child"], check=True)
            atexit.register(print, "from Python at exit")
            atexit.register(os.write, 1, b"from C at exit")


class Road(Counter):
    """As highway-env does, it draws nothing for SDL's dummy driver. It observes whether it would draw."""

    def __init__(self, render_mode=None, appears_at=0):
        super().__init__(length=4)
        self.appears_at = appears_at

    def step(self, action):
        _, *rest = super().step(action)
        return np.float32([os.environ.get("SDL_VIDEODRIVER") != "dummy"]), *rest

    def render(self):
        draws = os.environ.get("SDL_VIDEODRIVER") != "dummy" and self.count[0] >= self.appears_at
        return np.eye(8, dtype=np.uint8) * np.uint8(255 * draws)


class Chart(Counter):
    """As gym-anytrading does, it draws for people alone."""

    def __init__(self, fault, render_mode=None):
        super().__init__(length=2)
        assert fault != "mode" or render_mode in (None, "human")
        self.fault = fault

    def render(self):
        assert self.fault != "window", "no window"
