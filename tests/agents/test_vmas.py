"""VMAS's scenarios, against results that are worked out by hand and against VMAS itself."""

from contextlib import closing
from pathlib import Path

import pytest
import torch
import vmas

import rltrain
from rltrain import InputError
from tests.agents.scenarios import Countdown, CountdownInLists, CountdownWithGenerator
from tests.support import assert_same_run, train

SCENARIOS = Path(__file__).with_name("scenarios.py")


def play(batch, steps):
    frames = []
    for _ in range(steps):
        batch.step()
        frames.append(batch.frames.clone())
    return torch.stack(frames)


def opened(*arguments, seed=0, **settings):
    envs = rltrain.make_env(*arguments, **settings)
    batch = envs.open()
    batch.reset([seed] * envs.num_envs)
    return batch


@pytest.mark.parametrize(("scenario", "count"), [(Countdown, 3), (Countdown, 33), (CountdownInLists, 33)])
def test_each_env_ends_and_starts_again_alone(scenario, count):
    logged = {"earned": "sum", "scout.earned": "sum"}
    frames = play(opened(scenario, num_envs=count, max_episode_steps=3, log_info=logged), 6)
    times, drawn = frames["next_obs", "groups", "scout"][:, :, 0].unbind(-1)
    assert times.T.tolist() == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3], [1, 2, 3, 1, 2, 3]] * (count // 3)
    assert torch.equal(drawn[1:] != drawn[:-1], times[1:] == 1)
    assert torch.equal(frames["next_obs", "groups", "carrier", "clock"][:, :, 1, 0], times)
    assert frames["terminated"][:3, :3].T.tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert frames["truncated"][:3, :3].T.tolist() == [[0, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert torch.equal(frames["obs", "new"].all(-1), frames["terminated"] | frames["truncated"])
    last = frames[5, 2]
    assert (last["episode_return"], last["agent_return"].tolist()) == (9, [12, 12, 3])
    assert last["episode_info"].tolist() == [9, 3]


@pytest.mark.parametrize("kwargs", [{}, {"continuous_actions": False}], ids=["continuous", "discrete"])
def test_steps_are_those_of_vmas_whatever_else_draws_meanwhile(kwargs):
    batch = opened("simple_speaker_listener", backend="vmas", num_envs=2, kwargs=kwargs, seed=5)
    batch.frames["action"].fill_(1)
    own = vmas.make_env("simple_speaker_listener", 2, **kwargs)
    own.reset(seed=5)
    actions = [torch.ones(2, own.get_agent_action_size(agent)) for agent in own.agents]
    seen, rewards, _, _ = own.step(actions)
    batch.step()
    assert torch.equal(batch.frames["next_obs", "groups", "listener"][:, 0], seen[1])
    assert torch.equal(batch.frames["agent_reward"], torch.stack(rewards, 1))


def test_an_evaluation_leaves_the_draws_of_training_alone():
    alone, disturbed = play(opened(Countdown), 4), opened(Countdown)
    play(opened(Countdown, seed=1), 3)
    assert (play(disturbed, 4) == alone).all()
    assert (play(opened(Countdown, seed=1), 4) != alone).any()


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        (lambda: f"{SCENARIOS}:Countdown", {"num_envs": 2, "kwargs": {"pay": 1}}),
        (Countdown, {"num_envs": 2}),
        (lambda: vmas.make_env(Countdown(), 2), {}),
        (lambda: lambda num_envs: vmas.make_env(Countdown(), num_envs, dict_spaces=True), {"num_envs": 2}),
    ],
    ids=["file", "scenario", "made env", "factory"],
)
def test_a_scenario_or_env_of_the_users_is_recognised(given, settings):
    envs = rltrain.make_env(given(), **settings)
    for batch in envs.open(), envs.open_for_evaluation(2):
        with closing(batch):
            batch.reset([0, 1])
            assert play(batch, 2)["episode_length"].tolist() == [[0, 0], [2, 0]]


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [("balanse", {}, "Did you mean.*balance"), ("balance", {"agents": 4}, "'agents': 4.* not used")],
)
def test_mistakes_are_named(name, kwargs, message):
    with pytest.raises(InputError, match=message):
        rltrain.make_env(name, backend="vmas", kwargs=kwargs)


@pytest.mark.parametrize(("scenario", "fresh"), [(CountdownInLists, []), (CountdownWithGenerator, [0, 1])])
def test_episodes_are_continued_only_if_all_the_state_can_be_seen(scenario, fresh):
    first, second = (opened(scenario, num_envs=2, seed=seed) for seed in range(2))
    play(first, 1)
    assert list(second.load_state_dict(first.state_dict(), [7, 7])) == fresh
    assert (play(first, 3) == play(second, 3)).all() == (not fresh)


@pytest.mark.slow
def test_a_resumed_run_equals_an_undisturbed_one():
    settings = ["loss=mappo", "env.backend=vmas", "env.id=simple_reference", "env.num_envs=4"]  # goals are entities
    settings += ["env.max_episode_steps=5", "collector.frames_per_batch=32", "trainer.batch_size=32"]
    settings += ["trainer.epochs=1", "trainer.log_interval=32", "model.hidden_sizes=[8]"]
    whole, half = (train(*settings, f"trainer.total_frames={frames}") for frames in (64, 32))
    assert_same_run(whole.folder, rltrain.resume(half, ["trainer.total_frames=64"]).folder)
