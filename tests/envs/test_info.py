import json
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rltrain import make_env
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError, Interrupted
from rltrain.transforms import FrameSkip, LifeLoss, NoopStart
from tests.envs.samples import OwnCounters, play
from tests.support import assert_same_run, collected_by, read_metrics, series, tiny, train
from tests.toy_envs import Reporting, Toy

ENV, HERE = "tests.toy_envs:Reporting", "tests.envs.test_info"
QUICK = [f"env.id={ENV}", *tiny("ppo", 80), "collector.frames_per_batch=10", "trainer.log_interval=40", "runtime=eager"]


def episodes(log_info, steps, env=ENV, **settings):
    """The values of the episodes that ended, in order of time."""
    frames = play(make_env(env, log_info=log_info, **settings).open(), steps)
    return frames["episode_info"][frames["episode_length"] > 0].tolist()


def test_each_reduction_covers_the_steps_of_one_episode():
    assert episodes({"step": ["sum", "mean", "last", "min", "max"]}, 10) == [[15, 3, 5, 1, 5]] * 2


def test_a_key_that_only_some_steps_give_is_reduced_over_those():
    assert episodes({"even": ["sum", "mean", "last"]}, 5) == [[6, 3, 4]]


@pytest.mark.parametrize("log_info", [{"cost": {"fuel": "sum"}}, {"cost.fuel": "sum"}])
def test_a_dot_leads_into_a_nested_info(log_info):
    assert episodes(log_info, 5) == [[2.5]]


class Giving(Toy):
    infos: ClassVar = {
        "dotted": {"TimeLimit.truncated": np.True_},
        "text": {"x": "3"},
        "array": {"x": np.ones(2)},
        "dict": {"x": {"y": 1}},
        "nan": {"x": np.nan},
    }

    def __init__(self, kind):
        super().__init__()
        self.info = self.infos[kind]

    def step(self, action):
        return *super().step(action)[:4], self.info


def test_a_dot_may_be_part_of_a_name():
    assert episodes({"TimeLimit": {"truncated": "sum"}}, 5, f"{HERE}:Giving", kwargs={"kind": "dotted"}) == [[5]]


@pytest.mark.parametrize("kind", ["text", "array", "dict", "nan"])
def test_what_is_no_number_is_named_once_and_left_out(kind, caplog):
    assert np.isnan(episodes({"x": "sum"}, 10, f"{HERE}:Giving", kwargs={"kind": kind}, num_envs=2)).all()
    (warning,) = caplog.messages
    assert "info 'x' is" in warning
    assert "not a finite number" in warning


@pytest.mark.parametrize("skip", [{"frame_skip": 2}, {"transforms": [FrameSkip(2)]}])
def test_skipped_steps_count(skip):
    assert episodes({"step": ["sum", "mean"], "even": "sum"}, 6, **skip) == [[15, 3, 6]] * 2


def test_a_key_that_a_wrapper_adds_outside_the_frame_skip_is_found():
    settings = {"frame_skip": 2, "wrappers": ["RecordEpisodeStatistics"]}
    assert episodes({"episode.l": "sum", "step": "sum"}, 3, **settings) == [[3, 15]]


def test_the_steps_of_a_noop_start_do_not_count():
    assert episodes({"step": "sum"}, 8, transforms=[NoopStart(1)]) == [[2 + 3 + 4 + 5]] * 2


def test_a_noop_start_outside_a_frame_skip_leaves_the_ended_episode_alone():
    assert episodes({"step": "sum"}, 4, frame_skip=2, transforms=[NoopStart(1)]) == [[3 + 4 + 5]] * 2


def test_a_lost_life_does_not_end_the_tally():
    assert episodes({"step": "sum"}, 5, transforms=[LifeLoss()]) == [[15]]


class Copying(gym.Wrapper):
    """Gymnasium's same-step reset keeps the final info without a copy."""

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, dict(info)


def gymnasiums(mode, own_processes=False):
    makers = [lambda: Copying(Reporting(3)), lambda: Copying(Reporting(5))]
    return (AsyncVectorEnv if own_processes else SyncVectorEnv)(makers, autoreset_mode=mode)


class OwnReporting(OwnCounters):
    def step(self, actions):
        *result, info = super().step(actions)
        steps = result[1] if self.mode == "SameStep" else self.count[:, 0]  # a view, which a reset clears
        values = {"step": steps, "even": steps, "_even": steps % 2 == 0, "cost": {"fuel": 0.5}}
        return *result, info | values


@pytest.mark.parametrize("mode", [mode.value for mode in AutoresetMode])
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("gymnasiums", {}),
        ("OwnReporting", {}),
        pytest.param("gymnasiums", {"own_processes": True}, marks=pytest.mark.slow),
    ],
)
def test_vector_envs_give_the_same_in_every_mode(env, kwargs, mode):
    wanted = {"step": "sum", "even": "sum", "cost.fuel": "sum"}
    found = episodes(wanted, 6, f"{HERE}:{env}", kwargs={"mode": mode, **kwargs})
    assert found == [[6, 2, 1.5], [15, 6, 2.5], [6, 2, 1.5]]


def test_frames_hold_nothing_more_when_nothing_is_asked_for():
    assert "episode_info" not in play(make_env(ENV, log_info={"step": None}).open(), 1)


def test_a_wrong_reduction_is_refused_by_name():
    with pytest.raises(InputError, match=r"env.log_info.cost.fuel must be sum or .* Did you mean 'mean'"):
        train(*QUICK, "env.log_info.cost.fuel=maen")


@pytest.mark.parametrize(
    "collector", ["sync", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("parallel", "async"))]
)
def test_a_success_that_is_given_only_when_true_makes_the_right_rate(collector):
    """The first win comes in the fourth batch, and the episodes before it count."""
    wanted = ["env.log_info.won=rate", "env.log_info.cost.fuel=sum", "env.log_info.step=[last,mean]"]
    run = train(*QUICK, *wanted, "env.num_envs=2", *collected_by(collector)).folder
    assert series(run, "train/info/won_rate") == [0.25, 0.25]
    assert series(run, "train/info/cost.fuel_sum") == [2.5, 2.5]
    assert (series(run, "train/info/step_last"), series(run, "train/info/step_mean")) == ([5, 5], [3, 3])


def test_a_key_that_never_comes_is_named_and_not_logged(capsys):
    run = train(*QUICK, "env.log_info.stpe=sum", "recorder.episodes=1").folder
    assert not [tag for line in read_metrics(run) for tag in line if "info" in tag]
    said = capsys.readouterr().err
    assert said.count("Did you mean 'step'?") == 1
    assert "'stpe', so it was never logged" in said


@pytest.mark.slow
def test_each_task_has_its_own_tags():
    tasks = "env.tasks={short:{kwargs:{length:2}},long:{}}"
    last = read_metrics(train(*QUICK, tasks, "env.log_info.step=sum", "recorder.episodes=2").folder)[-1]
    for phase in ("train", "eval"):
        assert (last[f"{phase}/info/step_sum/short"], last[f"{phase}/info/step_sum/long"]) == (3, 15)


def test_a_task_that_never_succeeds_has_a_rate_of_zero():
    tasks = "env.tasks={easy:{kwargs:{wins_every:1}},hard:{kwargs:{wins_every:1000}}}"
    last = read_metrics(train(*QUICK, tasks, "env.log_info.won=rate", "recorder.episodes=2").folder)[-1]
    for phase in ("train", "eval"):
        assert [last[f"{phase}/info/won_rate{task}"] for task in ("", "/easy", "/hard")] == [0.5, 1, 0]


@pytest.mark.slow
def test_evaluations_report_them(capsys):
    run = train(*QUICK, "env.log_info={won:rate,step:sum}", "recorder.episodes=8").folder
    assert (series(run, "eval/info/won_rate"), series(run, "eval/info/step_sum")) == ([0.25], [15])
    capsys.readouterr()
    assert run_command(["eval", str(run), "--json", "--episodes", "5"]) == 0
    assert json.loads(capsys.readouterr().out)["info/won_rate"] == 0.2
    assert run_command(["eval", str(run)]) == 0
    assert "info/step_sum: 15\n" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        ["env.frame_skip=2", "+env.kwargs.wins_every=1"],  # whose episode is replayed
        [f"env.id={ENV}WithState", "+env.kwargs.wins_every=3", "env.num_envs=2", *collected_by("parallel")],
    ],
)
def test_a_partial_sum_survives_a_resume(env):
    settings = [
        *QUICK,
        *env,
        "+env.kwargs.length=7",
        "env.log_info={place:[sum,max],won:rate}",
        "trainer.log_interval=80",
    ]
    undisturbed = train(*settings).folder
    Path("signal").write_text("SIGTERM")
    hook = "trainer.hooks.stop={_target_:tests.toy_envs:SignalAt,frames:30}"
    with pytest.raises(Interrupted):
        train(*settings, hook, "hydra.run.dir=run")
    assert run_command(["resume", "run"]) == 0
    assert series("run", "train/info/place_sum")
    assert_same_run("run", undisturbed)
