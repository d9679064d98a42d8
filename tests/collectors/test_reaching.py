"""envs.call, get and set."""

import enum
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError, RunError
from rltrain.runs.storage import read_checkpoint, write_checkpoint
from tests import pages
from tests.collectors.worlds import KINDS, collecting
from tests.envs import levels
from tests.envs.levels import Forwarding, Levels, SavesItself
from tests.support import assert_same_run, collected_by, final_weights, read_summary, series, tiny, train

THREE = [partial(Levels, level) for level in (1.0, 2.0, 3.0)]


def stored(collector):
    """Its state, by way of a real checkpoint."""
    folder = Path(f"checkpoint{len(list(Path().glob('checkpoint*')))}")
    write_checkpoint(folder, {"state": collector.state_dict()})
    return read_checkpoint(folder, "state")


def rewards(collector):
    return collector.collect()["reward"][-1].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_each_env_is_reached_in_order_and_inside_its_wrappers(kind):
    envs = rltrain.make_env(THREE, wrappers=[Forwarding], max_episode_steps=9, log_info={"x": "sum"})
    with collecting(kind, envs, steps=2, **{"max_lag": 0} if kind == "async" else {}) as collector:
        assert (envs.get("level"), envs.call("level"), envs.get("doubled")) == ([1, 2, 3], [1, 2, 3], [2, 4, 6])
        assert envs.call("level_up", by=10) == rewards(collector) == [11, 12, 13]
        envs.set("level", per_env=np.array([7, 8, 9]))
        assert rewards(collector) == [7, 8, 9]
        envs.set("goals", [4, 5, 6])
        envs.call("goals.append", 7)
        envs.set("physics.wind", 2.0)
        envs.set("bonus", 1)
        assert envs.get("unwrapped.goals") == [[4, 5, 6, 7]] * 3
        assert [physics.wind for physics in envs.get("physics")] == [2] * 3
        assert (envs.get("bonus"), envs.call("progress")) == ([1] * 3, [0.8] * 3)
        with closing(envs.open_for_evaluation()) as batch:
            assert [env.unwrapped.level for env in batch.envs] == [1, 2, 3]
    with pytest.raises(InputError, match="not open"):
        envs.get("level")


class Locked(Levels):
    def __init__(self):
        super().__init__()
        self.lock, self.extra = threading.Lock(), 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_mistake_is_named_and_harms_no_env(kind):
    envs, colour = rltrain.make_env([Locked, Levels]), enum.IntEnum("Colour", "RED").RED
    mistakes = {
        "has no attribute 'levle'. Did you mean 'level'": lambda: envs.set("levle", 2),
        "Did you mean 'level_up'": lambda: envs.call("levelup"),
        "physics has no attribute 'wnd'. Did you mean 'wind'": lambda: envs.get("physics.wnd"),
        "Levels has no attribute 'extra'": lambda: envs.set("extra", 2),
        "doubled cannot be set": lambda: envs.set("doubled", 2),
        r"level_up is a method. Use envs.call\('level_up'\)": lambda: envs.set("level_up", 2),
        "level is no method": lambda: envs.call("level", 2),
        "3 values in per_env, for 2 envs": lambda: envs.set("level", per_env=[1, 2, 3]),
        "either a value for all envs": lambda: envs.set("level"),
        "cannot hold the function": lambda: envs.set("level", {"schedule": [rewards]}),
        "cannot hold the Colour": lambda: envs.call("level_up", by=colour),
        "would upset the episodes": lambda: envs.call("reset"),
    }
    with collecting(kind, envs) as collector:
        for message, mistake in mistakes.items():
            with pytest.raises(InputError, match=message):
                mistake()
        with pytest.raises(ValueError if kind == "sync" else RunError, match="the gate is jammed"):
            envs.call("jam")
        if kind != "sync":
            with pytest.raises(InputError, match="A worker cannot send what 'lock' gives"):
                envs.get("lock")
        assert rewards(collector) == [1, 1]


def start(envs):
    envs.set("level", 2.0)
    envs.call("strengthen_wind")


CHANGES = [
    lambda envs: envs.call("level_up"),
    lambda envs: envs.call("draw"),
    lambda envs: envs.set("level", per_env=torch.tensor([0.5, 0.25]).tolist()[: envs.num_envs]),
    lambda envs: envs.call("strengthen_wind"),
    lambda envs: envs.call("level_up", 3),
    lambda envs: envs.call("progress"),
]


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("sync", lambda: [Levels] * 2),
        ("sync", lambda: SavesItself),
        ("sync", Levels),
        pytest.param("parallel", lambda: [Levels, Levels()], marks=pytest.mark.slow),
    ],
)
def test_a_resume_is_exact_whenever_in_an_episode_the_changes_came(kind, given):
    def rollouts(is_disturbed):
        with collecting(kind, envs := rltrain.make_env(given()), steps=2) as collector:
            start(envs)
            for change in CHANGES:
                yield collector.collect()
                change(envs)
                if is_disturbed:
                    state = stored(collector)
                    collector.reopen()
                    start(envs)  # as a hook's on_start does
                    assert collector.load_state_dict(state) == {}
            yield collector.collect()

    expected, resumed = (torch.cat(list(rollouts(is_disturbed))) for is_disturbed in (False, True))
    assert expected["reward"][::2, 0].tolist() == [2, 3, 3, 0.5, 0.5, 3.5, 3.5]
    assert (expected == resumed).all()


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("sync", lambda: THREE),
        ("sync", lambda: lambda: SyncVectorEnv(THREE)),
        pytest.param("sync", lambda: lambda: AsyncVectorEnv(THREE), marks=pytest.mark.slow),
        ("async", lambda: THREE),
    ],
)
def test_the_saved_changes_win_over_those_of_a_new_start_which_may_add_others(kind, given):
    with collecting(kind, envs := rltrain.make_env(given())) as collector:
        envs.set("level", per_env=[4.0, 5.0, 6.0])
        collector.collect()
        assert envs.call("level_up") == [5, 6, 7]
        with pytest.raises(InputError, match="Did you mean 'level'"):
            envs.set("levle", 1)
        state = stored(collector)
    with collecting(kind, envs := rltrain.make_env(given())) as collector:
        envs.set("level", 9.0)
        envs.set("goals", [1])
        collector.load_state_dict(state)
        assert (rewards(collector), envs.get("goals")) == ([5, 6, 7], [[1]] * 3)


def test_a_change_follows_the_rollouts_that_are_ordered_already():
    with collecting("async", envs := rltrain.make_env(Levels, num_envs=2), max_lag=2) as collector:
        earned = []
        for level in range(2, 8):
            earned.append(collector.collect()["reward"].unique().item())
            envs.set("level", float(level))
    assert earned == [1, 1, 1, 2, 3, 4]


def test_a_checkpoint_grows_neither_with_each_set_nor_with_each_get():
    with collecting("sync", envs := rltrain.make_env(Levels), steps=1) as collector:
        for level in range(52):
            collector.collect()
            envs.set("level", level)
            envs.get("doubled")
        changes = collector.state_dict()["envs"][0]["log"]["changes"]
    assert (len(changes["earlier"]), [step for step, _ in changes["recent"]]) == (1, [0, 1, 2])


class Batched(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}  # noqa: RUF012
    single_observation_space, single_action_space = Levels.observation_space, Levels.action_space
    num_envs, levels = 2, np.ones(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros((2, 1)), {}

    def step(self, actions):
        return np.zeros((2, 1)), self.levels, np.zeros(2, bool), np.zeros(2, bool), {}

    def level_up(self):
        self.levels = self.levels + 1


def test_a_batched_vector_env_is_changed_once_for_all_its_envs():
    with collecting("sync", envs := rltrain.make_env(Batched)) as collector:
        envs.set("levels", np.array([2.0, 4.0]))
        assert envs.call("level_up") == [None] * 2
        with pytest.raises(InputError, match="one set of attributes"):
            envs.set("levels", per_env=[1, 2])
        state = stored(collector)
        collector.reopen()
        collector.load_state_dict(state)
        assert rewards(collector) == [3, 5]


@pytest.mark.slow
def test_a_curriculum_of_calls_and_sets_resumes_exactly():
    env = f"env.id={levels.__name__}:Levels", "env.num_envs=4", *collected_by("parallel"), "collector.num_workers=2"
    run = *tiny("sac"), *env, f"+trainer.hooks.curriculum._target_={levels.__name__}:Curriculum"
    run += "trainer.log_interval=16", "runtime=native"
    whole, part = train(*run).folder, train(*run, "trainer.total_frames=112").folder
    assert run_command(["resume", str(part), "trainer.total_frames=256"]) == 0
    assert_same_run(whole, part)
    assert series(whole, "train/level")[:6] == pytest.approx([0.5, 0.5, 0.75, 0.75, 0.15, 0.4])


@pytest.mark.slow
def test_the_manuals_curriculum_with_two_workers_is_native_and_resumes_exactly():
    pages.write_files("docs/envs.md")
    first, resume = next(block for block in pages.blocks("docs/envs.md") if "curriculum.py:" in block.text).commands
    first += [*collected_by("parallel"), "logger=none"]
    for command in first, resume, [*first, resume[-1]]:
        pages.run(command)
    resumed, whole = pages.runs()
    np.testing.assert_equal(final_weights(resumed), final_weights(whole))
    assert series(resumed, "curriculum/gravity") == [2, 4, 6, 8, 10]
    assert read_summary(resumed)["runtime"] == "native"
