"""Exploration noise. What it remembers between steps is in ``state``, which the collector keeps."""

import math
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError

State = dict[str, Tensor]
Number = TypeVar("Number", float, Tensor)  # a tensor in a recorded step, and a float, which is quicker, outside one

_LEAST_VARIANCE = 1e-6  # keeps log-probabilities finite where all features are 0


class Noise(nn.Module):
    """Its ``settings`` are keys of a loss, which takes their defaults from here and passes each new value on."""

    settings: ClassVar[tuple[str, ...]] = ()
    live_settings: ClassVar[bool] = True  # the runtime follows a changed float without recording again

    def initial_state(self, num_envs: int) -> State:
        return {}


class Gaussian(Noise):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.actions = actions

    def forward(self, features: Tensor, first: Tensor, state: State) -> Tensor:
        return torch.randn(len(first), self.actions, device=first.device)


class OrnsteinUhlenbeck(Noise):
    """A random walk that starts each episode at 0, and falls back by the fraction ``ou_theta`` at each step."""

    settings = ("ou_theta",)
    ou_theta = 0.15

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.actions = actions

    def initial_state(self, num_envs: int) -> State:
        return {"walk": torch.zeros(num_envs, self.actions)}

    def forward(self, features: Tensor, first: Tensor, state: State) -> Tensor:
        walk = state["walk"]
        return walk.copy_(torch.where(first[:, None], 0.0, (1 - self.ou_theta) * walk) + torch.randn_like(walk))


class StateDependent(Noise):
    """gSDE (Raffin et al., 2021): the features times a random matrix, so that like states get like noise.

    Each env draws its matrix anew when an episode starts, and after ``gsde_interval`` steps.
    """

    settings = ("gsde_interval",)
    gsde_interval = 8

    def __init__(self, features: int, actions: int) -> None:
        super().__init__()
        self.shape = features, actions

    def initial_state(self, num_envs: int) -> State:
        return {"matrix": torch.zeros(num_envs, *self.shape), "age": torch.full((num_envs,), math.inf)}

    def matrices(self, first: Tensor, state: State) -> Tensor:
        """Standard normal, as ``[env, feature, action]``."""
        matrix, age = state["matrix"], state["age"]
        due = first | (age >= self.gsde_interval)
        age.copy_(torch.where(due, 1.0, age + 1))
        return matrix.copy_(torch.where(due[:, None, None], torch.randn_like(matrix), matrix))

    def forward(self, features: Tensor, first: Tensor, state: State) -> Tensor:
        """With variance 1, whatever the size of the features."""
        direction = features / (features.square().sum(-1, keepdim=True) + _LEAST_VARIANCE).sqrt()
        return (direction[:, :, None] * self.matrices(first, state)).sum(1)


class LearnedStateDependent(StateDependent):
    """gSDE for a stochastic policy, which learns the scale of each element of the matrix."""

    def __init__(self, features: int, actions: int, init_log_std: float) -> None:
        super().__init__(features, actions)
        self.log_std = nn.Parameter(torch.full(self.shape, init_log_std))

    def forward(self, features: Tensor, first: Tensor, state: State) -> Tensor:
        # Scaled at each step, not when drawn, so that a matrix from before an update follows the policy after it.
        return (features[:, :, None] * self.log_std.exp() * self.matrices(first, state)).sum(1)

    def action_log_std(self, features: Tensor) -> Tensor:
        """The log of the noise's standard deviation over all matrices, as ``[batch, action]``."""
        return 0.5 * (features.square() @ (2 * self.log_std).exp() + _LEAST_VARIANCE).log()


class Annealed(Noise):
    """A source times ``noise_std``, which goes linearly to ``final_noise_std``, if there is one."""

    settings = ("noise_std", "final_noise_std", "noise_anneal_frames")
    noise_std, noise_anneal_frames = 0.1, 100_000
    final_noise_std: float | None = None

    def __init__(self, source: Noise) -> None:
        super().__init__()
        self.source = source

    def initial_state(self, num_envs: int) -> State:
        return {"frames": torch.zeros(()), **self.source.initial_state(num_envs)}

    def forward(self, features: Tensor, first: Tensor, state: State) -> Tensor:
        noise = self.source(features, first, state)
        if self.final_noise_std is None:
            return self.noise_std * noise
        return _ramp(self.noise_std, self.final_noise_std, state["frames"] / self.noise_anneal_frames) * noise


class EpsilonGreedy(Noise):
    """The chance of a random action goes linearly from ``epsilon`` to ``final_epsilon``."""

    settings = ("epsilon", "final_epsilon", "epsilon_anneal_frames")
    epsilon, final_epsilon, epsilon_anneal_frames = 1.0, 0.05, 100_000

    def initial_state(self, num_envs: int) -> State:
        return {"frames": torch.zeros(())}

    def chance(self, frames: Number) -> Number:
        return _ramp(self.epsilon, self.final_epsilon, frames / self.epsilon_anneal_frames)

    def forward(self, values: Tensor, state: State) -> Tensor:
        """Some rows of the values give way to random scores, whose best legal action is uniform among the legal."""
        chance = self.chance(state["frames"])
        return torch.where(torch.rand(len(values), 1, device=values.device) < chance, torch.rand_like(values), values)


class NoisyLayers(Noise):
    """Factorised normal noise of a learned scale on the weights of a network's linear layers (Fortunato et al., 2018).

    The network holds the means, and so is free of noise when it is called by itself.
    """

    def __init__(self, network: nn.Module, init_std: float) -> None:
        super().__init__()
        layers = (
            network if isinstance(network, nn.Sequential) and type(network).forward is nn.Sequential.forward else ()
        )
        linear = {str(place): layer for place, layer in enumerate(layers) if isinstance(layer, nn.Linear)}
        if not linear:
            raise InputError(
                f"loss.noise=noisy_layers needs an nn.Sequential with nn.Linear layers, and {type(network).__name__} "
                "is none. Use such a network, or loss.noise=epsilon."
            )
        self.scales = nn.ModuleDict()
        for place, layer in linear.items():
            self.scales[place] = nn.Linear(layer.in_features, layer.out_features)
            for parameter in self.scales[place].parameters():
                nn.init.constant_(parameter, init_std / math.sqrt(layer.in_features))

    def forward(self, network: nn.Sequential, inputs: Tensor) -> Tensor:
        for place, layer in enumerate(network):
            outputs = layer(inputs)
            if str(place) in self.scales:
                outputs = outputs + self.scales[str(place)](inputs * _factor(inputs)) * _factor(outputs)
            inputs = outputs
        return inputs


def _ramp(start: float, end: float, progress: Number) -> Number:
    return start + (progress.clamp(max=1.0) if isinstance(progress, Tensor) else min(1.0, progress)) * (end - start)


def _factor(like: Tensor) -> Tensor:
    """A weight's noise is the product of its input's factor and its output's."""
    normal = torch.randn_like(like)
    return normal.sign() * normal.abs().sqrt()
