"""Whole runs on a dataset, alone or beside a collector."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rltrain
from rltrain import Dataset, Episode, InputError
from rltrain.transforms.normalisation import Statistics
from tests import pages
from tests.datasets.logs import counting, offline, pendulum, play
from tests.support import final_weights, read_metrics, read_summary

SMALL = {"model.hidden_sizes": [16], "trainer.batch_size": 16, "logger": "none", "recorder.episodes": 1}
ONLINE = {"env.id": "Pendulum-v1", "env.max_episode_steps": 20, "collector.init_random_frames": 10}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"transforms": "vecnorm", "replay_buffer": "prioritized", "replay_buffer.final_beta": 0.4},
        {"memory": "gru", "memory.size": 8, "memory.burn_in": 2, "memory.last_reward": True, "replay_buffer.n_step": 2},
        {**ONLINE, "dataset.share": 0.5, "env.num_envs": 2, "transforms": "vecnorm", "collector.frames_per_batch": 4},
        {**ONLINE, "dataset.share": 0.5, "memory": "gru", "memory.size": 8, "memory.burn_in": 2}
        | {"replay_buffer": "prioritized", "replay_buffer.final_beta": 0.4},
    ],
)
def test_a_resumed_run_equals_an_undisturbed_one(tmp_path, settings):
    key = "trainer.total_frames" if "dataset.share" in settings else "trainer.total_updates"
    settings, data = {"loss": "td3", **SMALL, **settings}, pendulum(4)
    whole = rltrain.train(settings | {key: 60}, dataset=data, folder=tmp_path / "whole")
    half = rltrain.train(settings | {key: 28}, dataset=data, folder=tmp_path / "half")
    with pytest.raises(InputError, match=r"dataset=\.\.\."):
        rltrain.resume(half, {key: 60})
    resumed = rltrain.resume(half, {key: 60}, dataset=data)
    np.testing.assert_equal(final_weights(whole), final_weights(resumed))
    assert whole.summary["score"] == resumed.summary["score"]
    assert whole.summary["runtime"] == "native"


class Hanging(gym.Env):
    """Pays the action."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-5, 9, (1,))

    def reset(self, *, seed=None, options=None):
        return np.ones(3, np.float32), {}

    def step(self, action):
        return np.ones(3, np.float32), action.item(), True, False, {}


@pytest.mark.slow
def test_a_run_without_an_env(tmp_path):
    data, settings = pendulum(10), {"loss": "td3", **SMALL, "trainer.total_updates": 40, "recorder.interval": 20}
    summary, folder = rltrain.train(settings, dataset=data, folder=tmp_path / "run")
    said = (folder / "train.log").read_text()
    assert "Read 10 episodes (0 terminated) and 200 frames" in said
    assert f"Returns: {np.mean([sum(each.rewards) for each in data]):.5g} on average" in said
    assert (summary["updates"], summary["metric"], summary["eval_return_mean"]) == (40, "eval/validation_loss", None)
    scores = {line["frames"]: line["eval/validation_loss"] for line in read_metrics(folder)}
    assert list(scores) == [20, 40]
    assert summary["best_score"] == min(scores.values())
    saved = (folder / "checkpoints" / "last-40" / "training.json").read_text()
    assert "next_obs" not in saved

    with pytest.raises(InputError, match=r"no env to play\. Add env\.id"):
        rltrain.evaluate(folder)
    # The env's bounds are wider than the data's, and the policy keeps its own.
    (played,) = play(Hanging(), 1, rltrain.load_policy(folder))
    assert rltrain.evaluate(folder, env=Hanging, episodes=1)["return_mean"] == pytest.approx(sum(played.rewards))

    with pytest.raises(InputError, match=r"Raise that, and not trainer\.total_frames"):
        rltrain.resume(folder, {"trainer.total_frames": 80}, dataset=data)
    data[3].rewards[5] += 1
    with pytest.raises(InputError, match="not those that the run was trained on"):
        rltrain.resume(folder, {"trainer.total_updates": 80}, dataset=data)
    assert read_summary(folder) == summary


class Constant(rltrain.Loss):
    """Its actor always gives 0.5, and its loss is the mean reward."""

    def __init__(self, specs, seed):
        super().__init__(lr=0)
        self.actor = rltrain.make_ddpg_loss(specs).actor
        for parameter in self.actor.parameters():
            parameter.detach().zero_()
        parameter.detach().fill_(np.arctanh(0.5))

    def objectives(self):
        weight = next(self.actor.parameters())
        return [rltrain.losses.Objective("mean", lambda batch: batch.reward.mean() + weight.sum(), self.actor)]


def test_validation_measures_the_held_out_episodes():
    episode = Episode(np.zeros((11, 3)), [[1.0]] * 8 + [[-2.0]] * 2, [3] * 8 + [7] * 2)
    recorder = rltrain.Recorder(episodes=1, max_steps=1, metric="eval/action_error")
    assert recorder.scoring.merit(1) > recorder.scoring.merit(2)
    trainer = offline(Dataset([episode], validation=0.2), make_loss=Constant, recorder=recorder, batch_size=4)
    assert trainer.train()["score"] == pytest.approx(1.5**2)
    assert trainer.evaluation["validation_loss/mean"] == trainer.evaluation["validation_loss"] == pytest.approx(7)


def test_parts_without_an_env_are_scored_by_the_validation_loss():
    data = Dataset(pendulum())
    assert offline(data, data.make_env(), recorder=rltrain.Recorder()).train()["metric"] == "eval/validation_loss"


def test_held_statistics_leave_an_input_that_never_moved_unscaled():
    statistics = Statistics((2,))
    statistics.add(np.array([[1.0, 5], [5, 5]]), 1.0)
    statistics.hold()
    statistics.add(np.full((100, 2), 9.0), 1.0)
    assert [statistics.mean.tolist(), statistics.std.tolist()] == [[3, 5], [2, 1]]


def online(dataset=None, num_envs=1, memory=False, hooks=(), batch_size=8, **replay):
    envs = rltrain.make_env("Pendulum-v1", num_envs=num_envs)
    specs = rltrain.with_memory(envs.specs, size=4, sequence_length=2, burn_in=1) if memory else envs.specs
    loss = rltrain.make_td3_loss(specs, partial(rltrain.models.MLP, hidden_sizes=[8]), seed=0)
    parts = {"replay_buffer": rltrain.make_replay_buffer(envs, **{"size": 12} | replay), "dataset": dataset}
    collector = rltrain.make_collector(envs, loss.actor, runtime=rltrain.runtime.Runtime("eager"))
    settings = {"total_frames": 30, "batch_size": batch_size, "hooks": hooks, "progress": False}
    return rltrain.make_trainer(collector, loss, **parts, **settings)


@pytest.mark.parametrize(("memory", "from_data"), [(False, [6, 7]), (True, [3, 7])])
def test_a_share_of_each_batch_is_the_datasets_after_replay_has_wrapped(memory, from_data):
    trainer = online(Dataset([counting(100, 5)], share=0.25), memory=memory)
    trainer.train()
    trainer.sampler.refill()
    batch = trainer.sampler.read()
    assert (batch.reward >= 100).nonzero().flatten().tolist() == from_data
    assert torch.equal(batch.obs[from_data, 0], batch.reward[from_data])


def test_each_side_of_a_mix_gets_its_own_errors_as_priorities():
    trainer = online(
        Dataset([Episode(np.zeros((3, 3)), [0.0, 0.0], [1000, 1000])], share=0.5), kind="prioritized", alpha=1.0
    )
    trainer.train()
    assert trainer.sampler.fixed.inner.buffer.priorities.min() > 900
    assert trainer.learning.buffer.priorities[-3:].max() < 100


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_hook_adds_episodes_that_no_sum_crosses(num_envs):
    def demonstrate(trainer):
        if trainer.frames == 10:
            trainer.add_episodes([counting(100, 3, True, action=1.0), counting(200, 4)])

    trainer = online(num_envs=num_envs, hooks=[demonstrate], size=100, n_step=2)
    assert trainer.train()["frames"] == 30
    sample = trainer.learning.buffer.sample(2000)
    added = sample[sample["obs"][:, 0] >= 100]
    assert set(added["obs"][:, 0].tolist()) == {100, 101, 102, 200, 201, 202, 203}
    assert torch.equal(added["next_obs"][:, 0], added["obs"][:, 0] + added["steps"])
    assert set(added[added["obs"][:, 0] < 200]["action"].flatten().tolist()) == {0.5}
    assert sample[sample["obs"][:, 0] < 100]["next_obs"].max() < 100


def test_a_buffer_warns_once_of_actions_in_the_envs_units(caplog):
    envs = rltrain.make_env("Pendulum-v1")
    buffer, rollout = rltrain.make_replay_buffer(envs, size=10), envs.zero_frames(2, 1)
    rollout["action"][:] = -1
    buffer.add(rollout)
    assert not caplog.text
    rollout["action"][1] = -2
    buffer.add(rollout)
    buffer.add(rollout)
    assert caplog.text.count("an action of size 2") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "ppo"}, "PPO learns from fresh rollouts only, and not from a dataset"),
        ({"dataset.share": 0.5}, r"Set env\.id"),
        ({"dataset.share": 1}, "below 1"),
        ({"collector": "parallel"}, "collector=parallel has no effect on a dataset alone"),
        ({**ONLINE, "dataset.share": 0.5, "trainer.total_updates": 5}, r"With a collector, set trainer\.total_frames"),
        ({**ONLINE, "dataset.share": 0.01}, "leaves one side no rows"),
        ({"env.id": "Pendulum-v1", "recorder.metric": "eval/action_error"}, r"Set dataset\.validation"),
        ({"recorder.video": True}, r"Set env\.id"),
    ],
)
def test_settings_that_do_not_go_together_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        rltrain.train({"loss": "sac", **SMALL, **settings}, dataset=pendulum(), folder=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_manuals_examples_run():
    scripts = pages.follow("docs/data.md")
    assert scripts["from_arrays.py"]["action"] == pytest.approx([0.75], abs=0.1)
    assert [read_summary(run)["runtime"] for run in pages.runs()] == ["native"] * 5
