"""``rltrain collect``, checked through Minari's own loader against what the envs do."""

import json
import re
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rltrain
from rltrain import InputError, RunError
from rltrain.cli.main import run_command
from rltrain.core.frames import TERMINATED_WITHOUT_RESET
from rltrain.runs.storage import read_checkpoint, write_checkpoint
from rltrain.transforms import Preprocessing
from tests.support import ROOT, tiny, train, undisturbed

pytestmark = pytest.mark.slow

HERE = "tests.datasets.test_collect"
EAGER = "runtime=eager"
PENDULUM = (*tiny("sac", 96), "env.id=Pendulum-v1", "env.max_episode_steps=20", "transforms=vecnorm", EAGER)
STACK = ("transforms=frame_stack", "transforms.frame_stack.frames=2", "transforms.frame_stack.keys=[image]")
NO_UPDATES = ("collector.init_random_frames=90", EAGER)


class Steps(gym.Env):
    """Shows its step, the episode's mark and the last action, in arrays that it reuses. Even marks terminate."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8), state=spaces.Box(-99, 99, (3,), np.float64)
    )
    action_space = spaces.Box(10, 12, (1,))

    def __init__(self, offset=0, fails_after=None):
        self.obs, self.offset, self.left = self.observation_space.sample(), offset, fails_after or np.inf

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.mark = 0, self.offset + self.np_random.integers(20)
        return self.observe(0), {}

    def step(self, action):
        self.age, self.left = self.age + 1, self.left - 1
        ended = self.age == 3 + self.mark % 4
        reward = self.age if self.left > 0 else np.nan
        return self.observe(action[0]), reward, ended and self.mark % 2 == 0, ended and self.mark % 2 == 1, {}

    def observe(self, action):
        self.obs["state"][:], self.obs["image"][:] = (self.age, self.mark, action), noise(self.age, self.mark)
        return self.obs


def noise(age, mark):
    return np.random.default_rng([int(age), int(mark)]).integers(256, size=(32, 32, 3))


class Turns(gym.Env):
    """One legal action a step. It takes a life at step 2, and shows a tuple under a key that HDF5 cannot hold."""

    observation_space = spaces.Dict({"a/b": spaces.Tuple([spaces.Discrete(9, start=1), spaces.MultiBinary(1)])})
    action_space = spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        self.age = -1
        return self.step(None)[::4]

    def step(self, action):
        self.age += 1
        info = {"action_mask": np.arange(3) == self.age % 3, TERMINATED_WITHOUT_RESET: self.age == 2}
        return {"a/b": (self.age + 1, np.int8([1]))}, 0.0, False, self.age == 4, info


class Cart(rltrain.TensorEnv):
    observation_space, action_space, max_episode_steps = spaces.Box(-99, 99, (1,)), spaces.Box(1, 2, (1,)), 4

    def reset(self, count):
        return {"x": 4 * torch.rand(count, 1) - 3}

    def observe(self, state):
        return state["x"]

    def step(self, state, action):
        x = state["x"] + action
        return {"x": x}, x[:, 0], x[:, 0] > 5


class Negate(Preprocessing):
    def wrap(self, env, training):
        return gym.wrappers.TransformObservation(env, np.negative, env.observation_space)


def collect(run, *overrides, output="set-v0", **options):
    result = rltrain.collect(run, list(overrides), output=output, **options)
    episodes = list(dataset := minari.MinariDataset(Path(output, "data")))
    assert (dataset.total_episodes, dataset.total_steps) == (result["episodes"], result["frames"])
    for episode in episodes:
        assert (episode.terminations | episode.truncations).tolist() == [False] * (len(episode) - 1) + [True]
    return dataset, episodes


def assert_follows_steps(episode, state):
    """Returns whether it reaches the env's own end."""
    ages, marks, actions = state.T
    assert (np.diff(ages).tolist(), set(marks)) == ([1] * len(episode), {marks[0]})
    assert (episode.actions[:, 0].tolist(), episode.rewards.tolist()) == (actions[1:].tolist(), ages[1:].tolist())
    ended = ages[-1] == 3 + marks[0] % 4
    assert episode.terminations[-1] == (ended and marks[0] % 2 == 0)
    return ended


def stacked(*overrides):
    return undisturbed(*tiny("sac", 96), f"env.id={HERE}:Steps", *STACK, *NO_UPDATES, *overrides)


def test_the_command_writes_episodes_that_the_recovered_env_repeats(monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("root").absolute()))
    run = undisturbed(*PENDULUM)
    assert run_command(["collect", str(run), "env.kwargs.g=3", "--episodes", "3", "--output", "root/lab/swing-v1"]) == 0
    assert "Wrote 3 episodes (60 frames)" in capsys.readouterr().out
    assert list(minari.list_local_datasets()) == ["lab/swing-v1"]
    dataset, policy = minari.load_dataset("lab/swing-v1"), rltrain.load_policy(run)
    env = dataset.recover_environment()
    assert env.unwrapped.g == 3
    for episode in dataset:
        env.reset()
        cos, sin, speed = episode.observations[0]
        env.unwrapped.state = np.array([np.arctan2(sin, cos), speed], float)
        seen, rewards, terminations, truncations, _ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_allclose(episode.observations[1:], seen, atol=1e-4)
        np.testing.assert_allclose(episode.rewards, rewards, atol=1e-4)
        np.testing.assert_allclose(episode.actions, policy.batch(episode.observations[:-1]), atol=1e-5)
        assert (tuple(episode.terminations), tuple(episode.truncations)) == (terminations, truncations)


@pytest.mark.parametrize("stochastic", [False, True])
def test_a_seed_gives_the_episodes_of_an_evaluation_and_no_seed_gives_others(stochastic):
    run, how = undisturbed(*PENDULUM, "memory=gru", *NO_UPDATES), {"episodes": 3, "stochastic": stochastic}
    evaluated = rltrain.evaluate(run, seed=0, **how)["returns"]
    assert rltrain.collect(run, output="same", seed=0, **how)["returns"] == pytest.approx(evaluated)
    assert not np.isclose(rltrain.collect(run, output="others", **how)["returns"], evaluated).any()


def test_playing_writes_raw_lossless_observations_of_each_task():
    tasks = "env.tasks={low: {}, high: {kwargs: {offset: 40}}}"
    dataset, episodes = collect(stacked(), tasks, episodes=7, stochastic=True)
    assert (dataset.observation_space, dataset.env_spec) == (Steps.observation_space, None)
    assert sorted(episode.observations["state"][0, 1] >= 40 for episode in episodes) == [False] * 4 + [True] * 3
    assert {episode.terminations[-1] for episode in episodes} == {False, True}
    for episode in episodes:
        state = episode.observations["state"]
        assert assert_follows_steps(episode, state)
        assert (state[0, 0], state.dtype) == (0, np.float64)
        assert np.array_equal(episode.observations["image"], [noise(age, mark) for age, mark, _ in state])


def test_an_episode_that_reaches_max_steps_is_truncated(capsys):
    _, episodes = collect(undisturbed(*PENDULUM), "recorder.max_steps=7", episodes=2)
    assert [(len(episode), episode.truncations[-1]) for episode in episodes] == [(7, True)] * 2
    assert not np.array_equal(episodes[0].observations[-1], episodes[1].observations[0])
    assert "2 of 2 episodes were truncated" in capsys.readouterr().err


@pytest.mark.parametrize("replay", [False, True])
def test_masks_tuples_and_a_termination_without_reset_are_kept(replay):
    run = undisturbed(*tiny("dqn", 96), f"env.id={HERE}:Turns", "env.action_mask=true", *NO_UPDATES)
    _, (first, second, *_) = collect(run, episodes=2, replay=replay)
    assert (first.actions.tolist(), first.terminations[-1]) == ([5, 6], True)
    assert (second.actions.tolist(), second.terminations[-1]) == ([7, 5], False)
    assert second.observations["observation"]["a/b"][0].tolist() == [3, 4, 5]
    assert second.observations["action_mask"].tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("transforms", ["none", "frame_stack"])
def test_a_tensor_env_plays_more_episodes_than_it_has_rows(transforms):
    run = train(*tiny("ppo", 64), f"env.id={HERE}:Cart", "env.num_envs=4", f"transforms={transforms}", EAGER).folder
    _, episodes = collect(run, episodes=70)
    assert len({episode.observations[0, 0] for episode in episodes}) == len(episodes) == 70
    for episode in episodes:
        np.testing.assert_allclose(np.diff(episode.observations, axis=0), episode.actions, atol=1e-5)
        assert episode.terminations[-1] == (episode.observations[-1, 0] > 5)
        assert episode.terminations[-1] or len(episode) == 4
    with pytest.raises(InputError, match=r"last-64 holds no replay buffer"):
        rltrain.collect(run, output="other", replay=True)


def test_a_wrapped_replay_of_several_envs_gives_each_frame_once_with_its_stacked_images():
    run = stacked("env.num_envs=4", "replay_buffer.size=50")
    dataset, episodes = collect(run, replay=True)
    assert dataset.total_steps == 50
    assert sum(not assert_follows_steps(episode, episode.observations["state"]) for episode in episodes) in range(1, 5)
    assert sum(episode.observations["state"][0, 0] > 0 for episode in episodes) in range(1, 5)
    for episode in episodes:
        for (age, mark, _), image in zip(episode.observations["state"], episode.observations["image"], strict=True):
            assert np.array_equal(image, [noise(max(0, age - 1), mark), noise(age, mark)])
    _, latest = collect(run, output="latest", replay=True, episodes=5)
    assert [each.actions.tolist() for each in latest] == [each.actions.tolist() for each in episodes[-5:]]


def test_the_replay_of_each_rank_is_read_and_an_unmarked_jump_ends_an_episode():
    checkpoint = Path(shutil.copytree(undisturbed(*PENDULUM), "run"), "checkpoints", "last-96")
    parts = {part: read_checkpoint(checkpoint, part) for part in ("policy", "training")}
    parts["training-1"] = read_checkpoint(checkpoint, "training")
    parts["training-1"]["learning"]["buffer"]["ring"]["rows"]["truncated"][:] = False
    shutil.rmtree(checkpoint)
    write_checkpoint(checkpoint, parts)
    dataset, episodes = collect("run", replay=True)
    assert [len(episode) for episode in episodes] == [20] * 8 + [16] * 2
    assert dataset.env_spec.max_episode_steps == 20
    assert 1 < max(abs(episode.actions).max() for episode in episodes) <= 2
    (checkpoint / "training-1.json").unlink()
    with pytest.raises(InputError, match=r"training-1\.json is missing"):
        rltrain.collect("run", output="other", replay=True)


def test_replayed_observations_that_would_pass_for_raw_ones_are_refused():
    run = train(*PENDULUM, *NO_UPDATES, "transforms=none", f"+transforms.minus._target_={HERE}.Negate").folder
    with pytest.raises(InputError, match=r"after negate.*twice"):
        rltrain.collect(run, output="set-v0", replay=True)
    same_size = ["transforms=resize", "transforms.resize.height=32", "transforms.resize.width=32"]
    run = train(*tiny("sac", 96), f"env.id={HERE}:Steps", *same_size, *NO_UPDATES).folder
    assert collect(run, replay=True)[0].total_steps == 96


@pytest.mark.parametrize("name", ["dqn", "images"])
def test_a_run_of_the_first_format_gives_both_kinds_of_data(name):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", Path.cwd(), dirs_exist_ok=True)
    assert len(collect(name, episodes=2)[1]) == 2
    rows = read_checkpoint(Path(name, "checkpoints", "last-96"), "training")["learning"]["buffer"]["ring"]["rows"]
    _, episodes = collect(name, output="replay", replay=True)
    assert sorted(np.concatenate([each.rewards for each in episodes])) == sorted(rows["reward"].tolist())


def test_a_folder_with_content_is_kept_and_a_failure_leaves_nothing():
    Path("full").mkdir()
    Path("full/notes.json").write_text("1")
    with pytest.raises(InputError, match="full exists already"):
        rltrain.collect(stacked(), output="full")
    assert json.loads(Path("full/notes.json").read_text()) == 1
    with pytest.raises(RunError, match="reward"):
        rltrain.collect(stacked(), {"env.kwargs.fails_after": 15}, output="broken")
    assert not Path("broken").exists()
    with pytest.raises(InputError, match="--seed has no effect with --replay"):
        rltrain.collect(stacked(), output="other", replay=True, seed=0)


@pytest.mark.parametrize("replay", [False, True])
def test_an_offline_run_takes_the_data_and_has_a_policy_to_play_but_no_replay(replay):
    frames = rltrain.collect(stacked(), output="set-v0", episodes=4, replay=replay)["frames"]
    data = ["dataset=minari", "dataset.path=set-v0", "trainer.total_updates=1", "trainer.batch_size=4"]
    run = train("loss=bc", "model.hidden_sizes=[8]", f"env.id={HERE}:Steps", *STACK, *data, EAGER).folder
    assert re.search(rf"Read 4 episodes .* and {frames} frames", (run / "train.log").read_text())
    assert len(collect(run, output="played", episodes=2)[1]) == 2
    with pytest.raises(InputError, match="holds no replay buffer"):
        rltrain.collect(run, output="other", replay=True)
