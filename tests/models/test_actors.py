from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from rltrain.core.errors import InputError
from rltrain.core.specs import ActionSpec, Field, Specs
from rltrain.losses import make_ddpg_loss, make_ppo_loss, make_sac_loss
from rltrain.models import MLP, RandomActor, StochasticActor

SPECS = Specs(Field("numbers", (3,)), ActionSpec(1))
ENVS = 4000


def small(inputs, outputs):
    return MLP(inputs, outputs, (8,), "tanh")


@torch.no_grad()
def noise_over_time(actor, steps, resets=(0,), frames=0):
    """As ``[time, env]``, with every env seeing one observation throughout. Only odd envs reset after the start."""
    obs, state = torch.full((ENVS, 3), 0.5), actor.exploration_state(ENVS)
    state.get("frames", torch.zeros(())).fill_(frames)
    firsts = [(torch.arange(ENVS) % 2 == 1) | (time == 0) if time in resets else obs[:, 0] < 0 for time in range(steps)]
    return np.stack([(actor.explore(obs, first, state) - actor(obs))[:, 0].numpy() for first in firsts])


def is_normal(samples, std):
    return stats.kstest(samples, stats.norm(0, std).cdf).pvalue > 1e-4


@pytest.mark.parametrize("noise", ["gaussian", "ou", "gsde"])
@pytest.mark.parametrize(("frames", "std"), [(0, 0.04), (500, 0.025), (1000, 0.01), (9000, 0.01)])
def test_added_noise_is_centred_on_the_action_and_anneals_over_frames(noise, frames, std):
    loss = make_ddpg_loss(SPECS, small, noise=noise, noise_std=0.04, final_noise_std=0.01, noise_anneal_frames=1000)
    torch.nn.init.zeros_(loss.actor.network[-1].weight)
    torch.nn.init.constant_(loss.actor.network[-1].bias, -1)

    assert is_normal(noise_over_time(loss.actor, 1, frames=frames)[0], std)


def test_noisy_actions_stay_within_the_bounds():
    actor = make_ddpg_loss(SPECS, small, noise_std=10).actor
    actions = actor.explore(torch.zeros(100, 3), torch.ones(100).bool(), actor.exploration_state(100))

    assert (actions.min(), actions.max()) == (-1, 1)


def test_ornstein_uhlenbeck_noise_decays_by_theta_and_starts_again_with_each_episode():
    actor = make_ddpg_loss(SPECS, small, noise="ou", noise_std=0.01, ou_theta=0.3).actor
    before, after = noise_over_time(actor, 6, resets=(0, 5))[4:]

    assert is_normal((after - 0.7 * before)[0::2], 0.01)
    assert is_normal(after[1::2], 0.01)


@pytest.mark.parametrize("maker", [make_ppo_loss, make_ddpg_loss, make_sac_loss])
def test_gsde_keeps_each_matrix_for_its_interval_or_until_the_episode_ends(maker):
    noise = noise_over_time(maker(SPECS, small, noise="gsde", gsde_interval=3).actor, 8, resets=(0, 4))
    changed = noise[1:] != noise[:-1]

    assert (np.flatnonzero(changed[:, 0::2].any(1)) + 1).tolist() == [3, 6]
    assert (np.flatnonzero(changed[:, 1::2].any(1)) + 1).tolist() == [3, 4, 7]
    assert len(np.unique(noise[0])) > 0.99 * ENVS


def test_gsde_draws_its_first_matrix_in_mid_episode_too():
    assert noise_over_time(make_sac_loss(SPECS, small, noise="gsde").actor, 1, resets=()).std() > 0.01


@pytest.mark.parametrize(("maker", "unsquash"), [(make_ppo_loss, torch.clone), (make_sac_loss, torch.atanh)])
@torch.no_grad()
def test_gsde_explores_with_the_distribution_that_it_learns_with(maker, unsquash):
    actor, obs = maker(SPECS, small, noise="gsde").actor, torch.full((ENVS, 3), 0.5)
    state, first = actor.exploration_state(ENVS), torch.zeros(ENVS).bool()
    actor.explore(obs, first, state)
    actor.noise.log_std.uniform_(-2, 0)  # as an update would, while the matrices are still in use
    hidden = actor.encoder.network[0]
    features = np.tanh(hidden.weight.numpy() @ [0.5, 0.5, 0.5] + hidden.bias.numpy())
    std = np.linalg.norm(features * np.exp(actor.noise.log_std[:, 0].numpy()))
    normal = getattr(actor.distribution(obs), "normal", actor.distribution(obs))

    assert normal.log_std[0].exp().item() == pytest.approx(std, rel=1e-3)
    assert is_normal((unsquash(actor.explore(obs, first, state)) - normal.mean)[:, 0], std)


def test_gsde_is_refused_for_discrete_actions():
    with pytest.raises(InputError, match="gsde needs continuous"):
        make_ppo_loss(replace(SPECS, action=ActionSpec(0, (2,))), noise="gsde")


@pytest.mark.parametrize("make_actor", [lambda specs: RandomActor(specs.action), lambda s: StochasticActor(s, small)])
def test_each_choice_is_drawn_from_its_own_part_of_its_own_rows_mask(make_actor):
    specs = Specs({"inner": {"action_mask": Field("bits", (5,))}}, ActionSpec(1, (2, 3), ("inner", "action_mask")))
    masks = torch.tensor([[0.0, 1, 1, 0, 1], [1, 1, 0, 1, 0]]).repeat(100, 1)
    actions = make_actor(specs).explore({"inner": {"action_mask": masks}}, torch.ones(200).bool(), {})

    assert actions[0::2, 1:].unique(dim=0).tolist() == [[1, 0], [1, 2]]
    assert actions[1::2, 1:].unique(dim=0).tolist() == [[0, 1], [1, 1]]
