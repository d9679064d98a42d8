"""A user's network that remembers, or mixes rows, is pointed to the memory. Others are left alone."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import rltrain
from rltrain import InputError
from rltrain.models.shapes import make_network, output_width


class Hidden(nn.Module):
    """It starts anew when the batch's size changes."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.cell, self.head, self.hidden = nn.GRUCell(inputs, 5), nn.Linear(5, outputs), None

    def forward(self, inputs):
        self.hidden = self.cell(inputs, self.hidden if self.goes_on(inputs) else None)
        return self.head(self.hidden)

    def goes_on(self, inputs):
        return self.hidden is not None and len(self.hidden) == len(inputs)


class HiddenInTraining(Hidden):
    def goes_on(self, inputs):
        return self.training and super().goes_on(inputs)


class HiddenBehindZeros(Hidden):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        nn.init.zeros_(self.head.weight)


class HiddenOfOneSize(Hidden):
    def goes_on(self, inputs):
        return True


class OverTheBatch(nn.LSTM):
    def forward(self, inputs):
        return super().forward(inputs)[0]


class OverOneObservation(nn.GRU):
    def __init__(self, inputs, outputs):
        super().__init__(1, outputs, batch_first=True)

    def forward(self, inputs):
        return super().forward(inputs[..., None])[1][0]


class Noisy(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.generator, self.calls = np.random.default_rng(0), 0

    def forward(self, inputs):
        self.calls += 1
        noise = torch.randn_like(inputs) + np.random.normal() + random.random() + self.generator.normal()
        return super().forward(inputs + noise / self.calls)


class Caching(nn.Linear):
    def forward(self, inputs):
        if not hasattr(self, "ramp"):
            self.ramp = torch.arange(inputs.shape[1])
        return super().forward(inputs.add_(self.ramp))


class RunningMean(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("mean", torch.zeros(inputs))

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.mean(0), 0.1)
        return super().forward(inputs - self.mean)


def layered(inputs, outputs):
    return nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.Dropout(), spectral_norm(nn.Linear(6, outputs)))


@pytest.mark.parametrize(
    ("network", "fault"),
    [
        (Hidden, "keeps state"),
        (HiddenInTraining, "keeps state"),
        (HiddenBehindZeros, "keeps state"),
        (OverTheBatch, "mixes the rows"),
    ],
)
def test_a_network_that_remembers_gets_one_warning_for_the_actor_and_all_critics(network, fault, caplog):
    rltrain.make_sac_loss(rltrain.make_env("Pendulum-v1").specs, network)
    (message,) = caplog.messages
    assert message.startswith(f"The network {network.__name__} {fault}")
    assert "learn wrongly" in message
    assert "memory=gru, or memory._target_" in message


def test_noise_from_a_generator_outside_the_network_gets_no_warning(caplog):
    network, generator = nn.Linear(4, 2), np.random.default_rng(0)
    network.register_forward_hook(lambda _, __, output: output + generator.normal())
    output_width(network, (4,))
    assert not caplog.messages


def test_an_encoder_that_remembers_gets_it_too(caplog):
    assert output_width(nn.Sequential(nn.Flatten(), Hidden(12, 7)), (3, 2, 2)) == 7
    assert "keeps state" in caplog.text


@pytest.mark.parametrize(
    ("network", "cause"), [(HiddenOfOneSize, "fails on a trial.*\nIt keeps state"), (nn.GRU, "returns a tuple.*\nIt ")]
)
def test_if_its_trial_fails_the_error_points_to_the_memory(network, cause):
    with pytest.raises(InputError, match=f"{cause}.*docs/memory.md"):
        make_network(network, 4, 2)


@pytest.mark.parametrize("network", [OverOneObservation, Noisy, Caching, RunningMean, layered])
def test_other_networks_get_no_warning_and_only_their_shapes_are_tried_on_themselves(network, caplog):
    def tried_by_hand(network, inputs, outputs):
        made = network(inputs, outputs).eval()
        made(torch.zeros(3, inputs)), made(torch.zeros(1, inputs))
        return made.train()

    results = []
    for make in (make_network, tried_by_hand):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        made = make(network, 4, 2)
        draws = torch.rand(1).item(), np.random.random(), random.random()
        results.append((draws, made(torch.eye(4)).tolist(), {k: v.tolist() for k, v in made.state_dict().items()}))
    assert results[0] == results[1]
    assert not caplog.messages
