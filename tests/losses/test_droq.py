"""DroQ, and the critics' own model settings, of which it is made."""

import pytest
import torch
from scipy import stats
from torch import nn

import rltrain
from rltrain.core.errors import InputError
from rltrain.models.mlp import Dropout
from tests.losses.linear import ONE_BY_ONE
from tests.support import shipped_loss, tiny, train


def test_only_the_critics_have_dropout_and_then_layer_norm_before_each_activation():
    loss = shipped_loss("droq", ONE_BY_ONE)
    hidden = ["StackedLinear", "Dropout", "StackedLayerNorm", "ReLU"]

    assert [type(layer).__name__ for layer in loss.critic.networks.layers] == [*hidden, *hidden, "StackedLinear"]
    assert [type(layer) for layer in loss.actor.network] == [nn.Linear, nn.ReLU] * 2 + [nn.Linear]
    assert (loss.title, shipped_loss("redq", ONE_BY_ONE).title) == ("DroQ", "REDQ")


def test_critics_and_targets_go_on_dropping_units_after_an_evaluation_and_the_policy_never_does():
    class Repeats(rltrain.Hook):
        def on_iteration_end(self, trainer):
            obs, action = torch.ones(100, 3), torch.ones(100, 1)
            calls = [(loss.critic, obs, action), (loss.target_critic, obs, action), (trainer.policy, obs)]
            seen.append([torch.equal(module(*inputs), module(*inputs)) for module, *inputs in calls])

    seen, envs = [], rltrain.make_env("Pendulum-v1", max_episode_steps=5)
    loss, replay = shipped_loss("droq", envs.specs), rltrain.make_replay_buffer(envs, size=10)
    parts = {"replay_buffer": replay, "recorder": rltrain.Recorder(interval=1, episodes=1), "hooks": [Repeats()]}
    rltrain.make_trainer(rltrain.make_collector(envs, loss.actor), loss, total_frames=2, batch_size=2, **parts).train()

    assert seen == [[False, False, True]] * 2


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5])
def test_dropout_drops_each_unit_by_itself_at_its_rate_and_keeps_the_mean(rate):
    dropout, calls = Dropout(rate), 4000
    outputs = torch.stack([dropout(torch.ones(2, 3, 4)).flatten() for _ in range(calls)])
    dropped = outputs == 0

    assert outputs.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert min(stats.binomtest(count, calls, rate).pvalue for count in dropped.sum(0).tolist()) > 1e-5
    assert stats.binomtest(int((dropped[:, ::2] & dropped[:, 1::2]).sum()), 12 * calls, rate**2).pvalue > 1e-4
    assert dropout.eval()(outputs) is outputs


def test_dropout_reaches_the_last_units_of_a_large_layer():
    assert (Dropout(0.01)(torch.ones(100, 10_000))[-1] == 0).sum().item() == pytest.approx(100, abs=45)


@pytest.mark.parametrize("rate", [0, 1e-12, 1e-20])
def test_a_vanishing_rate_drops_nothing(rate):
    assert Dropout(rate)(torch.ones(100)).tolist() == [1] * 100


def test_the_critics_may_be_larger_than_the_actor():
    loss = rltrain.make_tqc_loss(ONE_BY_ONE, critic_model={"hidden_sizes": [7]})

    assert [tuple(layer.weight.shape) for layer in loss.critic.networks.layers[::2]] == [(5, 2, 7), (5, 7, 25)]
    assert loss.actor.network[0].out_features == 256


def plain(inputs, outputs):
    return nn.Linear(inputs, outputs)


@pytest.mark.parametrize(
    ("loss", "override", "message"),
    [
        ("droq", "loss.critic_model.dropout=1", r"loss\.critic_model\.dropout must be at least 0 and below 1"),
        ("droq", "trainer.updates_per_frame=0", r"trainer\.updates_per_frame must be above 0"),
        ("sac", "+loss.critic_model.layernorm=true", r"Did you mean 'loss\.critic_model\.layer_norm'"),
        ("sac", "+loss.critic_model.hidden_sizes=[1e9]", r"loss\.critic_model\.hidden_sizes must have at most"),
        ("droq", f"model._target_={__file__}:plain", r"loss\.critic_model\.dropout is not a setting of plain"),
        ("ppo", "+model.dropout=0.1", r"model\.dropout would make the policy act unlike"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused_by_name(loss, override, message):
    with pytest.raises(InputError, match=message):
        train("env.id=Pendulum-v1", *tiny(loss), override)
