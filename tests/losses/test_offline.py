"""The offline losses against their papers' formulas, worked out in numpy with gradients by finite differences."""

import numpy as np
import pytest
import torch

import rltrain
from rltrain.core.errors import InputError
from rltrain.core.specs import ActionSpec, Field, Specs
from rltrain.losses import Batch
from tests.losses import linear
from tests.losses.linear import DISCOUNT, LINEAR, NEXT_OBS, OBS, REWARD, WEIGHT, column, tensor

# Actions have two elements, which tells a sum over them from a mean.
TWO = Specs(Field("numbers", (1,)), ActionSpec(2))
ACTION, NEXT_ACTION = np.array([[0.2, 1], [-0.7, 0.1], [0.9, -0.4]]), np.array([[-1, 0.5], [0.3, 0.3], [0.6, 0.8]])
# A line is a slope and an intercept. A plane has a slope for the observation and for each input after it.
ACTOR, TARGET_ACTOR, VALUE = (
    np.array([(0.5, 0.1), (-0.8, 0.3)]),
    np.array([(1.5, 0.2), (0.4, -1)]),
    np.array([(1.0, 0)]),
)
CRITICS, TARGETS = np.array([(1, 2, -1, 0.5), (-1, 1, 3, 0)]), np.array([(3, 1, 0.5, 0), (4, 0.5, -1, -1)])
LOG_STD = np.array([-0.5, 0.3])


def lines(weights, obs=OBS):
    return obs[:, None] * weights[:, 0] + weights[:, 1]


def q_values(planes, obs, action):
    return planes @ np.column_stack([obs, action, np.ones(len(obs))]).T


def log_density(action, mean, log_std):
    return np.log(np.exp(-0.5 * ((action - mean) / np.exp(log_std)) ** 2) / np.sqrt(2 * np.pi) / np.exp(log_std)).sum(1)


def set_planes(critics, planes):
    (layer,) = critics.networks.layers
    layer.load_state_dict({"weight": tensor(planes)[:, :-1, None], "bias": tensor(planes)[:, -1:, None]})


def replayed(action=ACTION, **more):
    return Batch(
        **{key: value for key, value in vars(linear.replayed()).items() if key != "metrics"}
        | {"action": tensor(action)}
        | more
    )


def assert_follows(value, layer, formula, weights):
    """The value is the formula's at these weights of the layer, and so is its gradient."""
    steps = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
    slopes = [(formula(weights + step) - formula(weights - step)) / 2e-6 for step in steps]
    gradients = torch.autograd.grad(value, list(layer.parameters()), retain_graph=True)
    found = torch.cat([gradient.reshape(len(weights), -1) for gradient in gradients], dim=1)

    assert value.item() == pytest.approx(formula(weights), rel=1e-5)
    np.testing.assert_allclose(found.flatten(), slopes, rtol=1e-4, atol=1e-5)


def like_td3(maker, **settings):
    loss = maker(TWO, LINEAR, **settings)
    linear.set_lines(loss.actor, *ACTOR)
    linear.set_lines(loss.target_actor, *TARGET_ACTOR)
    set_planes(loss.critic, CRITICS)
    set_planes(loss.target_critic, TARGETS)
    return loss


def test_bc_maximises_the_likelihood_of_every_part_among_the_legal_options():
    fields = {"x": Field("numbers", (1,)), "action_mask": Field("numbers", (5,))}
    specs = Specs(fields, ActionSpec(2, (3, 2), ("action_mask",)))
    loss, weights = (
        rltrain.make_bc_loss(specs, LINEAR, actor_keys=["x"], entropy_coef=0.3),
        np.cos(np.arange(14.0)).reshape(7, 2),
    )
    linear.set_lines(loss.actor, *weights)
    loss.actor.log_std.data = tensor(LOG_STD)
    legal, options = np.array([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1], [0, 1, 1, 1, 1]]), np.array([[2, 0], [1, 1], [1, 1]])

    def formula(weights):
        mean, *logits = np.split(lines(weights), [2, 5], axis=1)
        total = log_density(ACTION, np.tanh(mean), LOG_STD) + 0.3 * np.sum(LOG_STD + np.log(2 * np.pi * np.e) / 2)
        for scores, allowed, chosen in zip(logits, np.split(legal, [3], axis=1), options.T, strict=True):
            log_p = scores - np.log((np.exp(scores) * allowed).sum(1, keepdims=True))
            total += log_p[range(3), chosen] - 0.3 * (allowed * np.exp(log_p) * log_p).sum(1)
        return -np.mean(WEIGHT * total)

    obs = {"x": column(OBS), "action_mask": tensor(legal)}
    batch = Batch(obs=obs, action=tensor(np.hstack([ACTION, options])), weight=tensor(WEIGHT))
    assert_follows(loss.actor_loss(batch), loss.actor.network, formula, weights)


def test_an_action_that_is_always_at_its_bound_leaves_the_likelihood_finite():
    loss = rltrain.make_bc_loss(linear.ONE_BY_ONE, LINEAR)
    linear.set_lines(loss.actor, (0, 20))
    loss.actor.log_std.data.fill_(-200)

    assert loss.actor_loss(replayed(np.ones((3, 1)))).item() == pytest.approx(
        np.mean(WEIGHT) * (np.log(2 * np.pi) / 2 - 5)
    )


def test_td3_bc_adds_cloning_to_the_first_critics_value_over_a_constant_mean_size():
    loss, size = like_td3(rltrain.make_td3_bc_loss), np.abs(q_values(CRITICS, OBS, np.tanh(lines(ACTOR)))[0]).mean()

    def formula(weights):
        action = np.tanh(lines(weights))
        return np.mean(WEIGHT * (((action - ACTION) ** 2).mean(1) - 2.5 / size * q_values(CRITICS, OBS, action)[0]))

    assert_follows(loss.actor_loss(replayed()), loss.actor.network, formula, ACTOR)


def test_rebracs_actor_climbs_the_lower_critic_and_pays_for_the_summed_distance():
    loss = like_td3(rltrain.make_rebrac_loss, actor_bc_coef=0.3)
    size = np.abs(q_values(CRITICS, OBS, np.tanh(lines(ACTOR))).min(0)).mean()

    def formula(weights):
        action = np.tanh(lines(weights))
        return np.mean(WEIGHT * (0.3 * ((action - ACTION) ** 2).sum(1) - q_values(CRITICS, OBS, action).min(0) / size))

    assert_follows(loss.actor_loss(replayed()), loss.actor.network, formula, ACTOR)


def test_rebracs_target_pays_for_the_smoothed_actions_distance_where_there_is_a_next_one(monkeypatch):
    loss, draws = like_td3(rltrain.make_rebrac_loss, critic_bc_coef=0.7), np.array([[1, -4], [0, 0], [0.5, -2]])
    monkeypatch.setattr("torch.randn_like", lambda _: tensor(draws))
    action = np.clip(np.tanh(lines(TARGET_ACTOR, NEXT_OBS)) + np.clip(0.2 * draws, -0.5, 0.5), -1, 1)
    penalty = 0.7 * ((action - NEXT_ACTION) ** 2).sum(1) * [1, 1, 0]
    target = REWARD + DISCOUNT * (q_values(TARGETS, NEXT_OBS, action).min(0) - penalty)
    batch = replayed(next_action=tensor(NEXT_ACTION), has_next_action=torch.tensor([True, True, False]))

    def formula(planes):
        return np.mean(WEIGHT * (q_values(planes, OBS, ACTION) - target) ** 2)

    assert_follows(loss.critic_loss(batch), loss.critic, formula, CRITICS)


@pytest.fixture
def iql():
    loss = rltrain.make_iql_loss(TWO, LINEAR, expectile=0.8, beta=2.0, max_weight=20.0)
    linear.set_lines(loss.actor, *ACTOR)
    linear.set_lines(loss.value, *VALUE)
    set_planes(loss.critic, CRITICS)
    set_planes(loss.target_critic, TARGETS)
    loss.actor.log_std.data = tensor(LOG_STD)
    return loss


def test_iqls_critics_bootstrap_from_the_value_and_give_their_errors_as_priorities(iql):
    batch, target = replayed(), REWARD + DISCOUNT * lines(VALUE, NEXT_OBS)[:, 0]

    def formula(planes):
        return np.mean(WEIGHT * (q_values(planes, OBS, ACTION) - target) ** 2)

    assert_follows(iql.critic_loss(batch), iql.critic, formula, CRITICS)
    np.testing.assert_allclose(batch.priority, np.abs(q_values(CRITICS, OBS, ACTION) - target).mean(0), rtol=1e-5)


def test_iqls_value_is_an_expectile_and_its_actor_clones_by_the_capped_advantage(iql):
    batch, q_value = replayed(), q_values(TARGETS, OBS, ACTION).min(0)
    advantage = q_value - lines(VALUE)[:, 0]
    assert advantage.min() < 0 < np.log(20) / 2 < advantage.max()

    def expectile_loss(weights):
        error = q_value - lines(weights)[:, 0]
        return np.mean(WEIGHT * np.where(error > 0, 0.8, 0.2) * error**2)

    def cloning_loss(weights):
        log_prob = log_density(ACTION, np.tanh(lines(weights)), LOG_STD)
        return -np.mean(WEIGHT * np.minimum(np.exp(2 * advantage), 20) * log_prob)

    assert_follows(iql.value_loss(batch), iql.value, expectile_loss, VALUE)
    assert_follows(iql.actor_loss(batch), iql.actor.network, cloning_loss, ACTOR)


def test_iqls_critics_read_choices_one_hot():
    loss = rltrain.make_iql_loss(Specs(TWO.obs, ActionSpec(1, (3, 2))), LINEAR, num_critics=1)
    set_planes(loss.critic, [(0, 2, 10, 70, 30, 100, 500, 0)])

    assert loss.estimate_q_value(column([0, 0]), tensor([[0.5, 1, 0], [-1, 2, 1]])).tolist() == [171, 528]


def test_iql_explores_within_the_bounds_and_leaves_choices_whole():
    actor = rltrain.make_iql_loss(Specs(TWO.obs, ActionSpec(1, (4,))), LINEAR).actor
    actions = actor.explore(torch.zeros(500, 1), torch.ones(500).bool(), {})

    assert (actions.amin(0).tolist(), actions.amax(0).tolist()) == ([-1, 0], [1, 3])


def test_cql_adds_the_gap_over_the_legal_actions_to_half_of_double_dqns_error():
    fields = {"x": Field("numbers", (1,)), "action_mask": Field("numbers", (3,))}
    loss = rltrain.make_cql_loss(Specs(fields, ActionSpec(0, (3,), ("action_mask",))), LINEAR, alpha=0.6, dueling=False)
    weights, old = np.cos(np.arange(15.0)).reshape(3, 5), np.sin(np.arange(15.0)).reshape(3, 5)
    for actor, each in ((loss.actor, weights), (loss.target_actor, old)):
        actor.network[0].load_state_dict({"weight": tensor(each[:, :-1]), "bias": tensor(each[:, -1])})
    legal, taken, anything = np.array([[1, 0, 1], [1, 1, 1], [0, 1, 1]]), [2, 0, 1], np.ones((3, 3))
    best = q_values(weights, NEXT_OBS, anything).argmax(0)
    target = REWARD + DISCOUNT * q_values(old, NEXT_OBS, anything)[best, range(3)]

    def formula(weights):
        values = q_values(weights, OBS, legal)
        value, soft_maximum = values[taken, range(3)], np.log((np.exp(values) * legal.T).sum(0))
        return np.mean(WEIGHT * (0.5 * (value - target) ** 2 + 0.6 * (soft_maximum - value)))

    obs, next_obs = ({"x": column(x), "action_mask": tensor(bits)} for x, bits in ((OBS, legal), (NEXT_OBS, anything)))
    batch = replayed(np.array(taken)[:, None], obs=obs, next_obs=next_obs)
    assert_follows(loss.critic_loss(batch), loss.actor.network, formula, weights)


@pytest.mark.parametrize("maker", [rltrain.make_td3_bc_loss, rltrain.make_rebrac_loss, rltrain.make_cql_loss])
def test_unfit_actions_are_refused_with_an_offline_loss_that_takes_them(maker):
    with pytest.raises(InputError, match="Use loss=iql or loss=bc"):
        maker(Specs(TWO.obs, ActionSpec(1, (2,))))
