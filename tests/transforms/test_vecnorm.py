import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from rltrain.core.specs import ActionSpec, Field, Specs
from rltrain.envs import make_env
from rltrain.transforms import RewardClip, RewardScale, Transforms, VecNorm
from rltrain.transforms.normalisation import Moments


def set_up(*members, obs=None):
    transforms = Transforms(members)
    transforms.setup(Specs(obs or Field("numbers", (1,)), ActionSpec(1)))
    return transforms


def show(transforms, obs=None, reward=None, done=None):
    """One env's frames."""
    count = len(reward if obs is None else obs)
    frames = {
        "obs": torch.tensor(obs or [0] * count).float().reshape(count, 1, 1),
        "reward": torch.tensor(reward or [0] * count).float().reshape(count, 1),
        "truncated": torch.tensor(done or [0] * count).bool().reshape(count, 1),
        "terminated": torch.zeros(count, 1, dtype=torch.bool),
    }
    transforms.update(TensorDict(frames, [count, 1]), torch.device("cpu"))


@settings(max_examples=30)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.sampled_from([1.0, 0.9]))
def test_moments_of_pieces_equal_numpys_of_the_whole(sizes, decay):
    samples = np.random.default_rng(0).normal(1e6, 0.1, (sum(sizes), 2))
    moments = Moments(0, np.zeros(2), np.ones(2))
    for piece in np.split(samples, np.cumsum(sizes)[:-1]):
        moments = moments.add(piece, decay)
    weights = decay ** np.arange(len(samples))[::-1]
    mean = np.average(samples, axis=0, weights=weights)
    np.testing.assert_allclose(moments.mean, mean, rtol=1e-12)
    np.testing.assert_allclose(moments.variance, np.average((samples - mean) ** 2, 0, weights), rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize(("clip", "expected"), [(None, [-2, 0, 16]), (1.5, [-1.5, 0, 1.5])])
def test_observations_are_standardised_and_clipped(clip, expected):
    transforms = set_up(VecNorm(clip=clip))
    show(transforms, obs=[15, 25])
    assert transforms.observation(torch.tensor([[10.0], [20], [100]])).flatten().tolist() == pytest.approx(expected)


def test_rewards_are_divided_by_the_spread_of_returns_that_restart_with_each_episode():
    transforms = set_up(VecNorm(gamma=0.5))
    show(transforms, reward=[4, 4, 4], done=[0, 1, 0])
    show(transforms, reward=[4])
    assert transforms.reward(torch.tensor(3.0)) == pytest.approx(3 / np.std([4, 6, 4, 6]))


def test_each_half_can_be_switched_off():
    transforms = set_up(VecNorm(observations=False, rewards=False))
    show(transforms, obs=[15, 25], reward=[30, 1])
    assert (transforms.observation(torch.tensor([50.0])), transforms.reward(torch.tensor(50.0))) == (50, 50)


def test_choices_bits_and_images_pass_unchanged():
    fields = {"c": Field("choices", (), (30,), (0,)), "b": Field("bits", (1,)), "i": Field("image", (8, 8))}
    transforms = set_up(VecNorm(), obs=fields)
    obs = {"c": torch.tensor([20]), "b": torch.ones(1, 1), "i": torch.full((1, 8, 8), 200, dtype=torch.uint8)}
    assert all(value is obs[key] for key, value in transforms.observation(obs).items())


def test_transforms_apply_in_order_and_learn_from_what_the_earlier_ones_give():
    rewards = torch.tensor([-30.0, 5, 30])
    assert set_up(RewardScale(0.1), RewardClip()).reward(rewards).tolist() == [-1, 0.5, 1]
    assert set_up(RewardClip(-10, 20), RewardScale(0.5)).reward(rewards).tolist() == [-5, 2.5, 10]
    transforms = set_up(RewardScale(10), VecNorm(gamma=0))
    show(transforms, reward=[1, 5])
    assert transforms.reward(torch.tensor(2.0)) == pytest.approx(1)


def test_ended_episodes_start_their_return_anew_even_if_the_envs_have_become_more():
    vecnorm = VecNorm(observations=False, gamma=1.0)
    vecnorm.update(None, torch.full((1, 2), 10.0), torch.zeros(1, 2, dtype=torch.bool))
    vecnorm.end_episodes([1, 2])
    vecnorm.update(None, torch.ones(1, 2), torch.zeros(1, 2, dtype=torch.bool))
    assert vecnorm.return_statistics.moments.mean == pytest.approx((10 + 10 + 11 + 1) / 4)


@pytest.mark.parametrize("num_envs", [2, 20])
def test_returns_are_exact_for_few_envs_and_for_many(num_envs):
    random, norm = np.random.default_rng(0), VecNorm(observations=False, gamma=0.9)
    reward, done = random.normal(size=(2, 30, num_envs)), random.random((2, 30, num_envs)) < 0.1
    running, returns = np.zeros(num_envs), []
    for rewards, ends in zip(reward, done, strict=True):
        norm.update({}, torch.tensor(rewards), torch.tensor(ends))
        for now, end in zip(rewards, ends, strict=True):
            returns.append(running + now)
            running = np.where(end, 0, 0.9 * returns[-1])
    assert norm.get_extra_state()["returns"].tolist() == running.tolist()
    assert norm.return_statistics.moments.variance == pytest.approx(np.var(returns))


def test_a_second_setup_forgets_the_returns_of_the_first_envs():
    norm = VecNorm(gamma=1.0)
    for _ in range(2):
        envs = make_env("Pendulum-v1", transforms=[norm])
        norm.update(envs.specs.zero_obs(2), torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.bool))
        assert (norm.return_statistics.moments.count, norm.return_statistics.moments.mean) == (2, 1.5)
