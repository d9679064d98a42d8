import copy
import dataclasses
import math

import pytest
import torch
from torch import nn

import rltrain
from rltrain.core.errors import InputError, RunError
from rltrain.losses import Batch, Loss, Objective, frozen_copy
from rltrain.replay import Sampler
from rltrain.runtime import Runtime
from rltrain.trainer.learner import Learner
from rltrain.trainer.optimizers import check_optimizer
from rltrain.transforms import Transforms

RUNTIMES = ["eager", "native"]


class Regression(Loss):
    def __init__(self, interval=1, **settings):
        super().__init__(**settings)
        self.net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
        self.target, self.interval = frozen_copy(self.net), interval

    def objectives(self):
        return [Objective("fit", self.error, self.net, self.interval)]

    def targets(self):
        return [(self.target, self.net)]

    def error(self, batch):
        return (self.net(batch.obs) - 10).square().mean()


class Fixed(Sampler):
    def __init__(self):
        super().__init__()
        self.obs = torch.randn(7, 3)

    def read(self):
        return Batch(obs=self.obs)


def learner_of(loss, runtime="eager", optimizer=None, sampler=None):
    sampler = sampler or Fixed()
    learner = Learner(loss, Transforms(), sampler, {}, Runtime(runtime), optimizer=check_optimizer(optimizer))
    learner.set_learning_rates(0.0)
    return learner


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach().clone()


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
def test_steps_match_torch_adam_with_clipping(runtime, max_grad_norm):
    loss = Regression(lr=0.05, adam_eps=1e-3, max_grad_norm=max_grad_norm)
    reference, learner = copy.deepcopy(loss), learner_of(loss, runtime)
    optimiser = torch.optim.Adam(reference.net.parameters(), lr=0.05, eps=1e-3)
    for _ in range(20):
        learner.update()
        optimiser.zero_grad()
        reference.error(learner.sampler).backward()
        nn.utils.clip_grad_norm_(reference.net.parameters(), max_grad_norm or math.inf)
        optimiser.step()
    torch.testing.assert_close(flat(loss.net), flat(reference.net), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "rates"), [("constant", [2, 2, 2]), ("linear", [2, 1.5, 1]), ("cosine", [2, 1.7071, 1])]
)
def test_schedules(schedule, rates):
    learner = learner_of(Regression(lr=4.0, lr_schedule=schedule, lr_scales={"fit": 0.5}))
    for progress, rate in zip([0, 0.25, 0.5], rates, strict=True):
        learner.set_learning_rates(progress)
        assert learner.optimiser("fit").lr.item() == pytest.approx(rate, abs=1e-4)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_soft_target_moves_a_fraction_of_the_way(runtime):
    loss = Regression(lr=0.1, tau=0.25)
    before = flat(loss.target)
    learner_of(loss, runtime).update()
    torch.testing.assert_close(flat(loss.target), 0.75 * before + 0.25 * flat(loss.net))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_hard_target_is_copied_at_its_interval_only(runtime):
    loss = Regression(lr=0.1, tau=1, target_interval=3)
    learner, expected = learner_of(loss, runtime), flat(loss.target)
    for update in range(1, 8):
        learner.update()
        expected = flat(loss.net) if update % 3 == 0 else expected
        assert torch.equal(flat(loss.target), expected)


@pytest.mark.parametrize("way", ["attribute", "method", "subclass"])
def test_an_interval_of_a_built_in_loss_may_change_between_iterations(way):
    envs, interval = rltrain.make_env("Pendulum-v1"), [1]
    loss = rltrain.make_ddpg_loss(envs.specs)
    if way == "method":
        critic, actor = loss.objectives()
        loss.objectives = lambda: [critic, dataclasses.replace(actor, interval=interval[0])]
    elif way == "subclass":
        loss.__class__ = type("Paced", (type(loss),), {"actor_interval": property(lambda _: interval[0])})
    obs, action = torch.randn(4, 3), torch.zeros(4, 1)
    sampler = Fixed()
    sampler.read = lambda: Batch(obs=obs, action=action, next_obs=obs, reward=obs[:, 0], discount=torch.ones(4))
    learner = learner_of(loss, sampler=sampler)
    learner.learn(2, 0.0)
    interval[0] = 3
    if way == "attribute":
        loss.actor_interval = 3
    learner.learn(4, 0.0)
    assert learner.optimiser("actor").steps == 4  # updates 1, 2, 3 and 6


def test_an_objective_steps_at_its_interval_only():
    learner = learner_of(Regression(interval=3))
    for _ in range(8):
        learner.update()
    assert learner.optimiser("fit").steps == 2


def test_reports_are_sums_since_the_last_one():
    loss = Regression(lr=0.1)
    learner, values = learner_of(loss), []
    learner.update()
    learner.report()
    for _ in range(3):
        values.append(loss.error(learner.sampler).item())
        learner.update()
    assert learner.report()["loss/fit"] == pytest.approx([sum(values), 3])


def test_a_loss_that_is_not_finite_is_an_error():
    learner = learner_of(Regression())
    learner.sampler.obs[0, 0] = math.nan
    learner.update()
    with pytest.raises(RunError, match="fit became nan"):
        learner.report()


def test_an_iteration_without_a_report_still_notices_that_its_loss_is_not_finite():
    learner = learner_of(Regression())
    learner.learn(1, 0.0)
    learner.sampler.obs[0, 0] = math.nan
    with pytest.raises(RunError, match="fit became nan"):
        learner.learn(1, 0.0)


def test_a_saved_state_holds_what_is_not_reported_yet():
    first, second = (learner_of(Regression()) for _ in range(2))
    first.learn(3, 0.0)
    second.learn(1, 0.0)
    second.load_state_dict(first.state_dict())
    assert (sums := second.report()) == first.report()
    assert sums["loss/fit"][1] == 3


def test_a_rate_for_an_unknown_objective_is_refused():
    with pytest.raises(InputError, match="Did you mean 'fit'"):
        learner_of(Regression(lr_scales={"fitt": 2}))
