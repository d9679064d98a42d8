"""What a user might keep in a module beside a script."""

import gymnasium as gym
import numpy as np
from torch import nn

import rltrain


class Slope(gym.Env):
    """Push a point to ``goal``."""

    def __init__(self, goal=0.5, shape=(1,), reward=None):
        self.goal, self.reward = goal, reward or closeness
        self.observation_space, self.action_space = gym.spaces.Box(-9, 9, (1,) + shape[1:]), gym.spaces.Box(-1, 1, (1,))  # noqa: RUF005

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.np_random.uniform(-1, 1, 1), 0
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.place, self.steps = self.place + 0.1 * action, self.steps + 1
        return self.place.astype(np.float32), self.reward(self.place[0] - self.goal), False, self.steps == 20, {}


def closeness(distance):
    return -abs(distance)


def always_one(distance):
    return 1.0


class Narrow(nn.Sequential):
    def __init__(self, in_features, out_features, width=8):
        super().__init__(nn.Linear(in_features, width), nn.Tanh(), nn.Linear(width, out_features))


class Count(rltrain.Hook):
    def __init__(self, step=1):
        self.step, self.total = step, 0

    def on_iteration_end(self, trainer):
        self.total += self.step
        trainer.log("train/count", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Halve(rltrain.Transform):
    def __init__(self, divisor):
        super().__init__()
        self.divisor = divisor

    def observation(self, obs):
        return obs / self.divisor


def log_frames(trainer, scale=1):
    trainer.log("train/seen", scale * trainer.frames)


def log_updates(t):
    t.log("train/made", t.updates)


def reset_actor(trainer):
    if trainer.frames == 96:
        trainer.reset_networks(trainer.loss.actor)
