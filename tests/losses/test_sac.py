"""SAC, and REDQ where it differs."""

from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from scipy import stats

from rltrain.core.errors import InputError
from rltrain.envs import Spaces
from rltrain.losses import make_redq_loss, make_sac_loss
from tests.losses.linear import (
    ACTION,
    DISCOUNT,
    LINEAR,
    NEXT_OBS,
    OBS,
    ONE_BY_ONE,
    REWARD,
    WEIGHT,
    next_normal_draws,
    q_values,
    replayed,
    set_lines,
    set_planes,
)
from tests.support import final_weights, train

# Neither of a pair is the lower one in every row.
CRITICS, TARGETS = [(1, 2, 0.5), (-1, 1, 0)], [(3, 1, 0), (-2, 0.5, 1)]
TEMPERATURE = 0.6


def fixed(maker, critics=CRITICS, targets=TARGETS, **settings):
    loss = maker(ONE_BY_ONE, LINEAR, num_critics=len(critics), **{"alpha": 0.3, **settings})
    set_lines(loss.actor, (0.5, 0.1), (0.2, -1))
    set_planes(loss.critic, *critics)
    set_planes(loss.target_critic, *targets)
    torch.nn.init.constant_(loss.log_alpha_factor, np.log(2))
    return loss


def next_sample(obs, shift=0.0):
    mean, std = 0.5 * obs + 0.1 + shift, np.exp(0.2 * obs - 1)
    unsquashed = mean + std * next_normal_draws(len(obs))
    action = np.tanh(unsquashed)
    return action, stats.norm(mean, std).logpdf(unsquashed) - np.log(1 - action**2)


@pytest.mark.parametrize("maker", [make_sac_loss, make_redq_loss])
def test_both_critics_regress_on_the_lower_target_with_its_entropy_bonus(maker):
    loss, batch = fixed(maker), replayed()
    action, log_prob = next_sample(NEXT_OBS)
    target = REWARD + DISCOUNT * (q_values(TARGETS, NEXT_OBS, action).min(0) - TEMPERATURE * log_prob)
    errors = q_values(CRITICS, OBS, ACTION) - target

    assert loss.critic_loss(batch).item() == pytest.approx(np.mean(WEIGHT * errors**2), rel=1e-5)
    assert batch.priority.tolist() == pytest.approx(abs(errors).mean(0), rel=1e-5)


def test_without_backup_entropy_the_target_has_no_bonus():
    loss = fixed(make_redq_loss, backup_entropy=False)
    target = REWARD + DISCOUNT * q_values(TARGETS, NEXT_OBS, next_sample(NEXT_OBS)[0]).min(0)
    errors = q_values(CRITICS, OBS, ACTION) - target

    assert loss.critic_loss(replayed()).item() == pytest.approx(np.mean(WEIGHT * errors**2), rel=1e-5)


@pytest.mark.parametrize(
    ("maker", "critics", "combine"),
    [(make_sac_loss, CRITICS, np.min), (make_redq_loss, [*CRITICS, *TARGETS], np.mean)],
    ids=["SAC takes the lowest critic", "REDQ takes the mean of all"],
)
def test_the_actor_climbs_value_and_entropy_through_its_samples(maker, critics, combine):
    def expected(shift):
        action, log_prob = next_sample(OBS, shift)
        return np.mean(TEMPERATURE * log_prob - combine(q_values(critics, OBS, action), axis=0))

    loss = fixed(maker, critics, targets=np.zeros((len(critics), 3)))
    wanted, wanted_slope = expected(0), (expected(1e-6) - expected(-1e-6)) / 2e-6
    value = loss.actor_loss(replayed())
    value.backward()

    assert value.item() == pytest.approx(wanted, rel=1e-5)
    assert loss.actor.network[0].bias.grad[0].item() == pytest.approx(wanted_slope, rel=1e-4)
    assert loss.log_alpha_factor.grad is None


@pytest.mark.parametrize("target_entropy", [-3, 3])
def test_the_temperature_falls_by_the_entropy_above_its_target(target_entropy):
    loss, batch = fixed(make_sac_loss, target_entropy=target_entropy), replayed()
    entropy = -next_sample(OBS)[1].mean()
    loss.actor_loss(batch)
    loss.alpha_loss(batch).backward()

    assert loss.log_alpha_factor.grad.item() == pytest.approx(entropy - target_entropy, rel=1e-5)
    assert all(parameter.grad is None for parameter in loss.actor.parameters())


def test_a_fixed_temperature_has_no_objective():
    loss = make_sac_loss(ONE_BY_ONE, LINEAR, alpha=0.2, learn_alpha=False)

    assert [objective.name for objective in loss.objectives()] == ["critic", "actor"]
    assert loss.temperature().item() == pytest.approx(0.2)


@pytest.mark.parametrize(("shape", "target"), [((2,), -2), ((2, 3), -6)])
def test_the_automatic_entropy_target_counts_every_element_of_the_action(shape, target):
    assert make_sac_loss(Spaces(Box(-1, 1, (3,)), Box(-1, 1, shape)).specs, LINEAR).target_entropy == target


def test_redq_draws_one_pair_of_target_critics_for_each_update():
    constants = [(0, 0, value) for value in (1, 2, 3, 4)]
    loss, batch = fixed(make_redq_loss, constants, constants), replayed()
    lowest = Counter(tuple(loss.target_value(batch, batch.action).tolist()) for _ in range(1200))

    # Of the six pairs of different critics, three hold the first, two more the second, and one the last two.
    assert lowest == pytest.approx({(1, 1, 1): 600, (2, 2, 2): 400, (3, 3, 3): 200}, abs=70)


def test_redq_draws_no_subset_of_all_its_critics_which_torch_cannot_compile():
    loss, batch, before = fixed(make_redq_loss), replayed(), torch.get_rng_state()

    assert loss.target_value(batch, batch.action).tolist() == pytest.approx(q_values(TARGETS, NEXT_OBS, ACTION).min(0))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_redq_steps_its_critics_twenty_times_a_frame_and_its_actor_and_temperature_once():
    short = ["collector.init_random_frames=8", "trainer.total_frames=11", "model.hidden_sizes=[4]"]
    saved = final_weights(train("loss=redq", "env.id=Pendulum-v1", "runtime=eager", *short).folder)

    assert sorted(steps.item() for name, steps in saved.items() if name.endswith("steps")) == [3, 3, 60]


def test_redq_refuses_a_subset_larger_than_its_ensemble():
    with pytest.raises(InputError, match="subset_size=3 must be at most"):
        make_redq_loss(ONE_BY_ONE, LINEAR, num_critics=2, subset_size=3)
