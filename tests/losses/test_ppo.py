from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from rltrain.core.specs import ActionSpec, Field
from rltrain.losses import Batch, make_ppo_loss
from rltrain.losses.functional import explained_variance, generalised_advantages
from tests.losses.linear import LINEAR, ONE_BY_ONE, column, set_lines, tensor

OBS = np.array([0.5, -1.0, 2.0, 1.0, 0.0])
# Each side of the clip range with each sign of advantage, and one ratio inside it.
RATIO, ADVANTAGE = np.array([1.5, 1.5, 0.5, 0.5, 1.1]), np.array([2.0, -1.0, 3.0, -4.0, 1.0])
SURROGATE = (1.2 * 2 - 1.5 * 1 + 0.5 * 3 - 0.8 * 4 + 1.1 * 1) / 5


def minibatch(action, log_prob):
    return Batch(
        obs=column(OBS),
        action=column(action),
        old_log_prob=tensor(log_prob - np.log(RATIO)),
        advantage=tensor(ADVANTAGE),
        value_target=tensor([1, 1, 1, 1, 1]),
    )


def rollout(obs, next_obs, reward, discount, done):
    """Of one env."""
    return Batch(
        obs=column(obs)[:, None],
        next_obs=column(next_obs)[:, None],
        action=torch.zeros(len(obs), 1, 1),
        reward=column(reward),
        discount=column(discount),
        done=column(done).bool(),
    )


def prepared(batch, **settings):
    """By a critic whose value is the observation."""
    loss = make_ppo_loss(ONE_BY_ONE, LINEAR, **settings)
    set_lines(loss.critic, (1, 0))
    with torch.no_grad():
        return {name: field.flatten().tolist() for name, field in loss.prepare(batch).items()}


def test_the_total_is_the_clipped_surrogate_with_entropy_and_value_terms():
    loss = make_ppo_loss(ONE_BY_ONE, LINEAR, init_log_std=-0.5, entropy_coef=0.1, value_coef=0.25)
    set_lines(loss.actor, (0.5, 0.1))
    set_lines(loss.critic, (2, -1))
    policy, action = stats.norm(0.5 * OBS + 0.1, np.exp(-0.5)), np.array([0.3, -1.2, 1.5, 0.0, 0.4])
    batch = minibatch(action, policy.logpdf(action))
    expected = -SURROGATE - 0.1 * policy.entropy().mean() + 0.25 * np.mean((2 * OBS - 1 - 1) ** 2)

    assert loss.total_loss(batch).item() == pytest.approx(expected, rel=1e-5)
    assert batch.metrics["policy/kl"].item() == pytest.approx(np.mean(RATIO - 1 - np.log(RATIO)), rel=1e-5)
    assert batch.metrics["policy/clip_fraction"].item() == pytest.approx(0.8)


def test_discrete_actions_use_the_softmax_and_its_entropy():
    loss = make_ppo_loss(replace(ONE_BY_ONE, action=ActionSpec(0, (3,))), LINEAR, entropy_coef=0.1)
    set_lines(loss.actor, (1, 0), (-1, 0.5), (0, 0))
    probs, action = special.softmax(np.stack([OBS, 0.5 - OBS, 0 * OBS], axis=1), axis=1), [0, 2, 1, 1, 0]
    batch = minibatch(action, np.log(probs[range(5), action]))

    expected = -SURROGATE - 0.1 * stats.entropy(probs, axis=1).mean()
    assert loss.actor_loss(batch).item() == pytest.approx(expected, rel=1e-4)


def test_value_clipping_takes_the_larger_of_the_two_errors():
    loss = make_ppo_loss(ONE_BY_ONE, LINEAR, value_clip=0.5)
    set_lines(loss.critic, (1, 0))
    batch = Batch(obs=column([2, -2, 0.25]), old_value=tensor([0, 0, 0]), value_target=tensor([3, 3, 3]))

    # Held back at 0.5 on its way to the target; moving away, and so unclipped; within the range.
    assert loss.critic_loss(batch).item() == pytest.approx((2.5**2 + 5**2 + 2.75**2) / 3)


def test_advantages_are_normalised_and_value_targets_are_not():
    batch = rollout(obs=[1, 2, 3], next_obs=[2, 3, 4], reward=[1, 0, 5], discount=[0.5, 0.5, 0], done=[0, 0, 1])
    advantage = np.array([1 + 0.25 * (-0.5 + 0.25 * 2), -0.5 + 0.25 * 2, 2])  # the TD errors are 1, -0.5 and 2
    raw = prepared(batch, gamma=0.5, gae_lambda=0.5, normalize_advantage=False)
    normalised = prepared(batch, gamma=0.5, gae_lambda=0.5)

    assert raw["advantage"] == pytest.approx(advantage)
    assert normalised["advantage"] == pytest.approx(stats.zscore(advantage), abs=1e-6)
    assert raw["value_target"] == normalised["value_target"] == pytest.approx([2, 2, 5])


def test_the_advantage_at_a_truncation_ignores_the_next_episode():
    batch = rollout(obs=[1, 1, 100], next_obs=[1, 1, 100], reward=[0, 0, 7], discount=[1, 1, 1], done=[0, 1, 0])

    assert prepared(batch, gamma=1, normalize_advantage=False)["advantage"] == [0, 0, 7]


def test_the_critic_sees_a_successor_only_if_it_is_not_the_next_observation():
    fields = {"near": Field("numbers", (2, 2)), "far": Field("numbers", ())}
    loss = make_ppo_loss(replace(ONE_BY_ONE, obs=fields), gae_lambda=0, normalize_advantage=False)
    steps = {name: torch.randn(7, 3, *field.shape) for name, field in fields.items()}
    obs, next_obs = ({name: each[part].clone() for name, each in steps.items()} for part in (slice(6), slice(1, 7)))
    next_obs["near"][1, 2, 1, 0] = next_obs["far"][3, 0] = obs["far"][1, 1] = 5  # as a hook might, in mid-episode
    zeros, seen = torch.zeros(6, 3), []
    batch = Batch(obs=obs, next_obs=next_obs, action=zeros[..., None], reward=zeros, discount=1, done=zeros.bool())
    with torch.no_grad():
        expected = loss.critic({name: each.flatten(0, 1) for name, each in next_obs.items()})
        loss.critic.register_forward_hook(lambda critic, inputs, values: seen.append(len(values)))
        torch.testing.assert_close(loss.prepare(batch)["value_target"].flatten(), expected)
    assert seen == [6 * 3, 3 + 3]  # the last step's, and those that were changed


def test_a_rollout_longer_than_one_pass_keeps_its_order():
    steps = np.arange(2500.0)

    assert prepared(rollout(steps, steps, steps, 0 * steps, 0 * steps))["old_value"] == steps.tolist()


@given(st.integers(1, 70), st.floats(0, 1), st.floats(0, 1), st.integers(0, 1000))
def test_gae_agrees_with_a_backward_loop(length, decay, share_of_ends, seed):
    generator = np.random.default_rng(seed)
    errors, done = generator.normal(size=(length + 1, 3)), generator.random((length, 3)) < share_of_ends**3
    expected = np.zeros_like(errors)
    for time in reversed(range(length)):
        expected[time] = errors[time] + decay * ~done[time] * expected[time + 1]

    found = generalised_advantages(torch.tensor(errors[:length]), torch.tensor(done), decay)
    np.testing.assert_allclose(found, expected[:length], atol=1e-9)


@pytest.mark.parametrize(("target_kl", "kl", "leaves"), [(0.01, 0.011, True), (0.01, 0.009, False), (None, 9, False)])
def test_a_rollout_is_left_once_the_kl_passes_its_target(target_kl, kl, leaves):
    assert make_ppo_loss(ONE_BY_ONE, LINEAR, target_kl=target_kl).has_drifted({"policy/kl": kl}.get) is leaves


@pytest.mark.parametrize("mean", [0, 20])
@pytest.mark.parametrize("noise", ["gaussian", "gsde"])
@pytest.mark.parametrize("shared_trunk", [False, True])
def test_the_ratio_is_one_before_the_first_update(mean, noise, shared_trunk):
    loss = make_ppo_loss(ONE_BY_ONE, noise=noise, shared_trunk=shared_trunk)
    torch.nn.init.constant_(loss.actor.network[-1].bias, mean)
    batch, state = rollout(OBS, OBS, OBS, 0 * OBS, 0 * OBS), loss.actor.exploration_state(1)
    with torch.no_grad():
        batch.action = torch.stack([loss.actor.explore(obs, torch.tensor([False]), state) for obs in batch.obs])
        batch = Batch(**{name: field.flatten(0, 1) for name, field in loss.prepare(batch).items()})
    loss.total_loss(batch).backward()

    ratio = (loss.actor.distribution(batch.obs).log_prob(batch.action) - batch.old_log_prob).exp()
    assert ratio.tolist() == pytest.approx([1] * 5)
    assert batch.old_log_prob.min() > -10  # as for draws from this very distribution
    assert all(parameter.grad.isfinite().all() for parameter in loss.parameters())


@pytest.mark.parametrize(("prediction", "expected"), [([1, 2, 3], 1), ([5, 5, 5], 0), ([0.5, 1, 1.5], 0.75)])
def test_explained_variance(prediction, expected):
    assert explained_variance(tensor(prediction), tensor([1, 2, 3])).item() == pytest.approx(expected)
