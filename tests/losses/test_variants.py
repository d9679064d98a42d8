"""Subclasses of the shipped losses, which need no maker."""

import inspect

import pytest
import torch
from torch import nn

import rltrain
from rltrain.core.settings import Count
from rltrain.losses import Objective, PPOLoss, SACLoss, TD3Loss, maker_of
from rltrain.models import QCritics, SquashedActor
from tests.losses.linear import LINEAR, ONE_BY_ONE
from tests.support import tiny, train


class Predicting(PPOLoss):
    """Has one more network and objective."""

    def __init__(self, actor, critic, *, goal: float = 1.0, **settings):
        super().__init__(actor, critic, **settings)
        self.goal = goal

    @classmethod
    def build(cls, specs, network=None, *, width: Count = 2, **settings):
        loss = super().build(specs, network, **settings)
        loss.guess = nn.Parameter(torch.zeros(width))
        return loss

    def objectives(self):
        return [
            *super().objectives(),
            Objective("guess", lambda _: (self.guess - self.goal).square().sum(), self.guess),
        ]


class Shifted(QCritics):
    def forward(self, obs, action, members=None):
        return super().forward(obs, action, members) + 100


class ShiftedTD3(TD3Loss):
    critic_class = Shifted


class FromSpecs(SACLoss):
    def __init__(self, specs, network, **settings):
        super().__init__(SquashedActor(specs, network), QCritics(specs, network, 2), **settings)


def test_a_variant_takes_its_own_settings_and_those_of_its_base_and_checks_them():
    make = maker_of(Predicting)
    loss = make(ONE_BY_ONE, LINEAR, goal=3, width=4, clip=0.1, shared_trunk=False)
    assert (type(loss), loss.goal, loss.guess.shape, loss.clip) == (Predicting, 3, (4,), 0.1)
    assert {"goal", "width", "clip", "encoders", "gamma"} <= inspect.signature(make).parameters.keys()
    for settings, message in [({"gaol": 1}, "Did you mean 'goal'"), ({"width": 0}, "width must be at least 1")]:
        with pytest.raises(rltrain.InputError, match=message):
            make(ONE_BY_ONE, **settings)
    with pytest.raises(rltrain.InputError, match="cannot change once the networks are built"):
        loss.width = 5


def test_another_critic_class_serves_the_target_too():
    loss, zeros = maker_of(ShiftedTD3)(ONE_BY_ONE, LINEAR, num_critics=3), torch.zeros(1, 1)
    assert loss.target_critic(zeros, zeros).flatten().tolist() == pytest.approx([100] * 3, abs=1)


def test_only_a_class_that_takes_its_networks_is_built():
    assert maker_of(SACLoss) is rltrain.make_sac_loss
    assert maker_of(FromSpecs) is FromSpecs


@pytest.mark.slow
def test_a_config_names_a_variant_by_its_class_and_the_run_loads():
    run = train(*tiny("td3", 80), "env.id=Pendulum-v1", f"loss._target_={__name__}:ShiftedTD3")
    assert rltrain.load_policy(run.folder).value([1.0, 0.0, 0.0]) == pytest.approx(100, abs=2)
