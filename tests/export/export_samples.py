"""Envs, networks and a transform that make an export hard."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import rltrain
from tests.toy_envs import Wander

HERE = "tests.export.export_samples"


class Sampled(gym.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info()

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), False, False, self.info()

    def info(self):
        return {}


class Zoo(Sampled):
    """Every kind of space, under keys that are no identifiers, or that ONNX or the outputs use themselves."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            {
                "linear": spaces.Box(990, 1010, (2, 2), np.float64),
                "action.arm": spaces.Box(-1, 1, (), np.float16),
                "the count": spaces.Box(0, 9, (2,), np.uint16),
                "lights": spaces.Box(0, 1, (2,), bool),
                "parts": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict({7: spaces.MultiBinary([2, 2])})]),
                "dials": spaces.MultiDiscrete([[2, 3]], np.int32, start=[[5, -5]]),
            }
        )
        self.action_space = spaces.Dict(
            [
                ("gear", spaces.Discrete(3, start=-1)),
                ("arm", spaces.Box(np.float32([[10, -3], [0, 1000]]), np.float32([[12, 0.1], [0, 1000.01]]))),
                ("rest", spaces.Tuple([spaces.MultiBinary([1, 2]), spaces.Box(-1e9, 1e9, (), np.float64)])),
                ("dials", spaces.MultiDiscrete([[2], [4]], np.int16, start=[[1], [-9]])),
                ("steps", spaces.Box(-3, 40, (2,), np.int32)),
                ("half", spaces.Box(0.1, 0.7, (1,), np.float16)),
            ]
        )


class Masked(Sampled):
    """Two of its five actions are legal, as its info says."""

    def __init__(self):
        self.observation_space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(4)])
        self.action_space = spaces.Discrete(5, start=10)

    def info(self):
        return {"action_mask": self.np_random.permutation([1, 1, 0, 0, 0]).astype(np.int8)}


class Precise(Wander):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.longdouble)
        self.action_space = spaces.Box(-1, 1, (2,), np.longdouble)


def weak_pendulum():
    env = gym.make("Pendulum-v1")
    env.action_space = spaces.Box(-1, 1, (1,))
    return env


class Lively(nn.Linear):
    """Untrained, it takes every option and goes beyond the bounds, where PPO's own network stays near zero."""

    def forward(self, inputs):
        return 3 * super().forward(inputs)


class Tied(nn.Linear):
    """All its outputs are the same sum, taken in different orders, so rounding picks the action."""

    def forward(self, inputs):
        terms = inputs @ self.weight[:1].T.expand(-1, 32) * torch.linspace(1, 90, 32)
        return torch.stack([terms.roll(7 * shift, -1).sum(-1) for shift in range(self.out_features)], -1)


class Counting(nn.Linear):
    """A trace keeps the count that it happened to see."""

    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * 0.01 + (self.calls % 2) * 0.001


class Centred(nn.Linear):
    """Right for one row at a time only."""

    def forward(self, inputs):
        return super().forward(inputs - inputs.mean(0))


class Branching(nn.Linear):
    def forward(self, inputs):
        if inputs.sum() > 0:
            inputs = -inputs
        return super().forward(inputs)


class Special(nn.Linear):
    """ONNX has no such operation."""

    def forward(self, inputs):
        return super().forward(torch.special.i0e(inputs))


class SymLog(rltrain.Transform):
    def observation(self, obs):
        return obs.sign() * obs.abs().log1p()
