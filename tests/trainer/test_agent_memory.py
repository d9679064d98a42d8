"""What an agent with a memory answers, and what it needs to be told."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import rltrain
from rltrain import InputError
from rltrain.trainer import history
from rltrain.transforms import FrameStack
from tests.devices.test_placement import on_device
from tests.export.recurrent import HERE, ByHand, Named, Plain, trained
from tests.support import tiny, train
from tests.trainer.test_agent import SMALL, agent_of

close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def remembering(env=Plain, maker=rltrain.make_ppo_loss, transforms=(), memory=(), **settings):
    def make(specs):
        return maker(rltrain.with_memory(specs, size=4, sequence_length=4, **dict(memory)), SMALL, **settings)

    return agent_of(env, make, transforms=list(transforms))


@pytest.mark.slow
def test_questions_before_and_after_acting_get_the_saved_networks_answers_and_change_nothing():
    run, episodes = trained("ppo")
    policy, critic = rltrain.load_policy(run), ByHand("ppo", "critic")
    for episode in episodes:
        policy.reset()
        values, chances = critic.outputs(episode)[:, 0] * critic.reward_scale, ByHand("ppo").scores(episode).softmax(1)
        for step, value, chance in zip(episode, values, chances, strict=True):
            policy.value(episodes[0][0].obs, step.mask, reward=5.0)
            close(policy.probabilities(step.obs, step.mask, reward=step.reward), chance)
            close(policy.value(step.obs, step.mask, reward=step.reward), value)
            assert policy(step.obs, step.mask, reward=step.reward) == step.action
            close(policy.probabilities(step.obs, step.mask), chance)
            close(policy.value(step.obs, step.mask, reward=step.reward), value)


@pytest.mark.slow
def test_critics_that_are_asked_late_catch_up_with_each_row_of_a_batch():
    run, episodes = trained("sac")
    policy, critic, other = rltrain.load_policy(run), ByHand("sac", "critic"), [10.5, 13.0]
    steps = [(step, place == 0) for episode in episodes for place, step in enumerate(episode)]
    values = np.concatenate([critic.q_values(each, [step.action for step in each]) for each in episodes])
    q_values = np.concatenate([critic.q_values(each, np.float32([other] * len(each))) for each in episodes])
    shift = len(episodes[0])  # the second row is an episode ahead
    for now in range(len(steps) - shift):
        rows, first = zip(steps[now], steps[now + shift], strict=True)
        observations = [row.obs for row in rows]
        close(policy.batch(observations, first=first), [row.action for row in rows])
        if now % 4 == 3:
            close(policy.value(observations), values[[now, now + shift]])
            close(policy.q_value(observations, [other] * 2), q_values[[now, now + shift]])
    with pytest.raises(InputError, match="episodes of 2 envs"):
        policy.batch(observations[:1])


@pytest.mark.slow
def test_the_q_values_of_dqn_come_from_the_actors_memory():
    run, (episode, *_) = trained("dqn")
    policy = rltrain.load_policy(run)
    for step, expected in zip(episode, ByHand("dqn").outputs(episode), strict=True):
        close([policy.q_value(step.obs, action, step.mask) for action in (1, 2, 3, 4)], expected)
        policy(step.obs, step.mask)


def test_a_reward_that_is_needed_and_missing_or_wrong_is_refused_and_changes_nothing():
    agent = remembering(transforms=[FrameStack(2)], memory={"last_reward": True})
    calm, (one, two) = copy.deepcopy(agent), np.eye(3)[:2]
    close(agent(one, reward=7), calm(one))
    for ask in (agent, agent.value):
        with pytest.raises(InputError, match=r"last_reward=true.*reward=reward"):
            ask(two)
        for wrong in (np.nan, 1e300, [1, 2], "much", {}):
            with pytest.raises(InputError, match="reward must be one finite number"):
                ask(two, reward=wrong)
    with pytest.raises(InputError, match="cannot act"):
        agent.value([np.nan] * 3, reward=1)
    # With another reward, even the same observation is a new step.
    expected = agent.value(one, reward=3)
    assert expected != agent.value(one, reward=7) == agent.value(one)
    np.testing.assert_array_equal(agent(one, reward=3), calm(one, reward=torch.tensor(3.0)))
    close(agent.value(one), expected)

    agent.batch([one, two])
    agent.batch([one, two], first=[True, True])
    with pytest.raises(InputError, match="last_reward=true"):
        agent.batch([one, two], first=[True, False])
    with pytest.raises(InputError, match="for each of the 2 observations"):
        agent.batch([one, two], reward=1.0)


def test_a_policy_that_reads_no_reward_ignores_it():
    for agent in (remembering(), agent_of(Plain, rltrain.make_ppo_loss)):
        calm = copy.deepcopy(agent)
        for obs in np.eye(3):
            np.testing.assert_array_equal(agent(obs, reward=5.0), calm(obs))


@pytest.mark.parametrize(("limit", "value"), [("_MOST_STEPS", 3), ("_MOST_BYTES", 2 * 4 * (3 + 4 + 2))])
def test_only_the_latest_steps_are_kept_for_the_critics(limit, value, monkeypatch):
    unlimited = remembering()
    monkeypatch.setattr(history, limit, value)
    asking, silent, shared = copy.deepcopy(unlimited), copy.deepcopy(unlimited), remembering(memory={"shared": True})
    for now, obs in enumerate(np.random.default_rng(0).random((9, 3))):
        for agent in (unlimited, asking, silent, shared):
            agent(obs)
        if now % 3 == 2:
            last = asking.value(obs)
    assert last == unlimited.value(obs)
    assert np.isfinite(shared.value(obs))
    with pytest.raises(InputError, match="last 9 steps, and the agent keeps only 3"):
        silent.value(obs)
    for agent in (silent, unlimited):
        agent.reset()
    assert silent.value(obs) == unlimited.value(obs) != last


def test_a_value_needs_the_privileged_entries_of_the_whole_episode():
    agent = remembering(Named, actor_keys=["state"])
    whole, calm = {"state": [1.0, 2.0], "reward": [3.0]}, copy.deepcopy(agent)
    agent({"state": [0.0, 1.0]})
    calm({"state": [0.0, 1.0], "reward": [5.0]})
    close(agent.probabilities(whole), calm.probabilities(whole))
    assert np.isfinite(calm.value(whole))
    with pytest.raises(InputError, match=r"without observation\.reward, .* in every observation of the episode"):
        agent.value(whole)
    agent.reset()
    assert np.isfinite(agent.value(whole))


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_a_copy_starts_new_episodes(copied):
    for agent in (rltrain.load_policy(trained("sac")[0]), remembering(maker=rltrain.make_sac_loss)):
        answers = [(agent(obs), agent.value(obs)) for obs in np.eye(3)]
        twin = copied(agent)
        np.testing.assert_equal([(twin(obs), twin.value(obs)) for obs in np.eye(3)], answers)


def played(agent):
    agent.reset()
    return [(agent.value(obs, reward=2), *agent(obs, reward=2), agent.q_value(obs, [11, 12])) for obs in np.eye(3)]


class Play(rltrain.Hook):
    def on_end(self, trainer):
        Play.answers = played(trainer.agent)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_live_agent_answers_on_the_trainers_device():
    memory = "memory=gru", "memory.size=4", "memory.sequence_length=2", "memory.burn_in=1", "memory.last_reward=true"
    run = *tiny("td3", 64), f"env.id={HERE}:Plain", "transforms=vecnorm", "runtime=eager", *memory
    with on_device():
        folder = train(*run, f"+trainer.hooks.play._target_={__name__}:Play").folder
    close(Play.answers, played(rltrain.load_policy(folder)))
