from pathlib import Path

import pytest

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError, Interrupted
from rltrain.hooks import stopping
from tests.support import assert_same_run, read_summary, series, tiny, train

QUICK = ["env.id=tests.toy_envs:Wander", *tiny("ppo", 200), "collector.frames_per_batch=10", "trainer.epochs=1"]
QUICK += ["runtime=eager", "recorder.interval=10", "recorder.episodes=1"]
QUICK += ["transforms.scores._target_=tests.toy_envs:ScoresFromFile"]


def scoring(scores, *overrides, folder="run"):
    Path("scores").write_text(scores)
    return train(*QUICK, *overrides, f"hydra.run.dir={folder}").summary


def resume(*overrides):
    assert run_command(["resume", "run", *overrides]) == 0
    return read_summary("run")["frames"], read_summary("run")["stopped_by"]


def interrupt(scores, *overrides, at):
    Path("signal").write_text("SIGTERM")
    with pytest.raises(Interrupted):
        scoring(scores, *overrides, f"trainer.hooks.stop={{_target_:tests.toy_envs:SignalAt,frames:{at}}}")
    assert read_summary("run")["stopped_by"] is None


class Clock(rltrain.Hook):
    """Each batch takes a minute."""

    seconds = 0.0

    def on_batch(self, trainer, batch):
        Clock.seconds += 60


@pytest.fixture
def minutes(monkeypatch):
    monkeypatch.setattr(stopping, "perf_counter", lambda: Clock.seconds)
    return f"trainer.hooks.clock._target_={__name__}:Clock"


@pytest.mark.slow
def test_it_stops_at_the_target_and_goes_on_only_when_that_is_raised_or_lifted(capsys):
    summary = scoring("1 2 5 3 7", "trainer.target_return=5", "trainer.total_frames=70")
    assert (summary["status"], summary["frames"], summary["stopped_by"]) == ("finished", 30, "target_return")
    assert Path("run/checkpoints/last-30").exists()
    said = capsys.readouterr().out
    assert "the score 5 reached trainer.target_return=5" in said
    assert "resume run trainer.target_return=null" in said

    assert resume("trainer.total_frames=100") == (30, "target_return")
    assert "To go on, raise trainer.target_return" in capsys.readouterr().out
    assert resume("trainer.target_return=6") == (50, "target_return")
    assert resume("trainer.target_return=null") == (70, "total_frames")
    scoring("1 2 5 3 7", "trainer.total_frames=70", folder="undisturbed")
    assert_same_run("run", "undisturbed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "margin", "frames"),
    [("1 2 2 1 9", 0, 40), ("1 0 2 0 3 0 0 9", 0, 70), ("1 1.4 1.8 9", 1, 30), ("1 1.6 2.2 2.2 2.2 9", 1, 50)],
)
def test_it_stops_after_so_many_evaluations_that_are_no_improvement(scores, margin, frames):
    summary = scoring(scores, "trainer.patience=2", f"trainer.min_improvement={margin}")
    assert (summary["frames"], summary["stopped_by"]) == (frames, "patience")


@pytest.mark.slow
def test_the_warm_up_is_no_plateau():
    assert scoring("1", "trainer.patience=1", "collector.init_random_frames=30")["frames"] == 50


@pytest.mark.slow
def test_a_plateau_is_counted_across_resumes():
    interrupt("5 1", "trainer.patience=4", at=30)
    assert resume() == (50, "patience")
    assert resume("trainer.patience=6") == (70, "patience")


@pytest.mark.slow
def test_scores_on_other_episodes_start_a_new_plateau():
    interrupt("9 1", "trainer.patience=3", at=30)
    assert resume("recorder.episodes=2") == (60, "patience")


def test_the_wall_time_ends_with_an_evaluation_and_a_checkpoint(minutes):
    summary = scoring("4", minutes, "trainer.max_time=2m30s", "recorder.interval=0")
    assert (summary["frames"], summary["stopped_by"], summary["eval_return_mean"]) == (30, "max_time", 4)
    assert series("run", "frames") == [30]
    assert Path("run/checkpoints/last-30").exists()


@pytest.mark.slow
def test_the_wall_time_counts_all_parts_of_a_run_and_not_the_pauses(minutes):
    interrupt("4", minutes, "recorder.interval=0", at=20)
    Clock.seconds += 1e6
    assert resume("trainer.max_time=290") == (50, "max_time")
    assert resume() == (50, "max_time")
    assert resume("trainer.max_time=0.11h") == (70, "max_time")


@pytest.mark.slow
def test_a_signal_in_the_closing_evaluation_costs_no_further_batch(minutes):
    interrupt("4", minutes, "recorder.interval=0", "trainer.max_time=90s", at=20)
    assert resume() == (20, "max_time")
    assert series("run", "eval/return_mean") == [4]


@pytest.mark.parametrize(("text", "seconds"), [(90, 90), ("90s", 90), ("1.5h", 5400), ("1d2h3m4s", 93_784)])
def test_durations(text, seconds):
    assert stopping.to_seconds(text) == seconds


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.target_return=1", "recorder.episodes=0"], "trainer.target_return goes by the evaluations"),
        (["trainer.patience=3", "recorder.interval=0"], "trainer.patience goes by the evaluations"),
        (["trainer.max_time=2hours"], "trainer.max_time must be .* 30m"),
        (["trainer.max_time=0"], "trainer.max_time must be above 0"),
    ],
)
def test_a_stop_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        scoring("1", *overrides)
    assert not Path("run").exists()
