"""Envs and hooks that change what is global in torch."""

import random
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch

import rltrain

HERE = __name__
SAVED = torch.Generator().manual_seed(3).get_state()
DEEDS = {
    "nothing": lambda: None,
    "seed": lambda: (torch.manual_seed(0), np.random.seed(0), random.seed(0)),
    "rewind": lambda: torch.set_rng_state(SAVED),
    "draw": lambda: torch.rand(1),
    "float64": lambda: torch.set_default_dtype(torch.float64),
    "no_grad": lambda: torch.set_grad_enabled(False),
    "autocast": lambda: torch.set_autocast_enabled("cpu", True),
    "meta": lambda: torch.set_default_device("meta"),
}


class Meddler(gym.Env):
    """Does its deed at every chance. Episodes have one step."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, deed="nothing"):
        self.deed = DEEDS[deed]
        self.deed()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.deed()
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.deed()
        return np.zeros(1, np.float32), float(action[0]), True, False, {}


def vector(deed="nothing"):
    return gym.vector.SyncVectorEnv([lambda: Meddler(deed)] * 2)


class Drawing(Meddler):
    """Its rewards are torch's draws. It sets the dtype once, and counts on it."""

    def __init__(self, seed=None):
        super().__init__("float64")
        self.deed = DEEDS["nothing"]
        if seed is not None:
            torch.manual_seed(seed)

    def step(self, action):
        return np.zeros(1, np.float32), torch.rand(()).item(), True, False, {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Differentiable(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    frame_fields: ClassVar = {"slope": rltrain.FrameField()}

    def __init__(self):
        self.weight = torch.full((1,), 0.25, requires_grad=True)

    def reset(self, *, seed=None, options=None):
        return self.weight * 1, {}

    def step(self, action):
        (slope,) = torch.autograd.grad(self.weight.square().sum(), self.weight, create_graph=True)
        return self.weight * 2, (self.weight * 3).sum(), False, False, {"slope": slope[0]}


class DifferentiableVector(gym.vector.VectorEnv):
    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (1,))
    metadata, num_envs = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}, 2
    weight = torch.full((2, 1), 0.25, requires_grad=True)

    def reset(self, *, seed=None, options=None):
        return self.weight * 1, {}

    def step(self, actions):
        ended = torch.ones(2, dtype=torch.bool)
        return self.weight * 1, self.weight[:, 0] * 3, ended, ~ended, {"final_obs": self.weight * 2}


class MeddlingHook(rltrain.Hook):
    def __init__(self, deed="nothing"):
        self.deed = DEEDS[deed]
        self.deed()

    def on_start(self, trainer):
        self.deed()

    def on_batch(self, trainer, batch):
        self.deed()

    on_iteration_end = on_end = on_start


class DrawingHook(rltrain.Hook):
    def on_iteration_end(self, trainer):
        trainer.log("drawn", torch.rand(()))
