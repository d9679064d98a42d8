"""Networks with layers that heed the mode, as users write them."""

import warnings

import gymnasium as gym
import torch
from torch import nn
from torch.nn.utils import parametrizations

from rltrain.models import MLP

HERE = __name__


def batch_norm(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs))


def dropout(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Dropout(0.5), nn.ReLU(), nn.Linear(8, outputs))


def eye(channels, height, width):
    return nn.Sequential(nn.Conv2d(channels, 2, 4, stride=4), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten())


NORMS = {
    "old_spectral": nn.utils.spectral_norm,
    "old_weight": nn.utils.weight_norm,
    "spectral": parametrizations.spectral_norm,
    "weight": parametrizations.weight_norm,
}


def normed(inputs, outputs, norm):
    network = MLP(inputs, outputs, [8])
    with warnings.catch_warnings(action="ignore"):  # that the old form is deprecated
        NORMS[norm](network[0])
    return network


class Blink(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (8, 8, 1), "uint8"), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.np_random.integers(256, size=(8, 8, 1), dtype="uint8"), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


class Witness(nn.Linear):
    """Notes the mode of each call, and that of a child with statistics."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.norm, self.calls = nn.BatchNorm1d(outputs), []

    def forward(self, inputs):
        self.calls.append((torch.is_grad_enabled(), self.training, self.norm.training))
        return self.norm(super().forward(inputs))
