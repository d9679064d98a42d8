import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rltrain.cli.main import run_command
from rltrain.collectors.sync import SyncCollector
from rltrain.core.errors import InputError, Interrupted, RunError
from rltrain.envs import make_env
from rltrain.hooks.evaluation import film
from rltrain.models import Policy
from tests.loggers.test_loggers import wandb_records
from tests.support import assert_same_run, command, series, shipped_loss, tiny, train
from tests.video.stage import FILMED, steps_shown, videos, watch

FIRST, SECOND = "eval-000000064.mp4", "eval-000000128.mp4"


def filmed(env="tests.video.stage:Stage", max_steps=100, **settings):
    """By an untrained policy, which is quicker than a run."""
    envs = make_env(env, **settings)
    film(Policy(envs.transforms, shipped_loss("ppo", envs.specs).actor), envs, Path("film.mp4"), max_steps, seed=0)
    return watch("film.mp4")


def shown_in_tensorboard(run):
    return EventAccumulator(str(run / "tensorboard"), {"images": 0}).Reload().Images("eval/video")


def test_each_evaluation_is_filmed_up_to_max_steps_and_shown_in_tensorboard():
    limit = "+env.kwargs.length=25", "recorder.max_steps=20"
    run = train(*FILMED, *limit, "recorder.interval=64", "logger=tensorboard").folder
    assert videos(run) == [FIRST, SECOND]
    images = shown_in_tensorboard(run)
    assert [image.step for image in images] == [64, 128]
    frames, seconds = watch(run / "videos" / SECOND)
    assert (steps_shown(frames), seconds) == (list(range(21)), pytest.approx(2.1))
    frames, seconds = watch(images[1].encoded_image_string)  # which lets a faint change wait for the next frame
    assert (steps_shown(frames), seconds) == (pytest.approx(list(range(21)), abs=1), pytest.approx(2.1))


PAINTED = {"env": "tests.toy_envs:Wander", "kwargs": {"length": 4}, "wrappers": ["tests.video.stage:Painter"]}
TASKS = {"a": {"kwargs": {"length": 2}}, "b": {"kwargs": {"length": 2, "fps": 5, "shape": [9, 9]}}}


@pytest.mark.parametrize(
    ("settings", "steps", "seconds"),
    [
        ({"frame_skip": 4}, range(21), 2.1),
        ({"kwargs": {"fps": 180}}, [*range(0, 21, 3), 20], 8 / 60),
        ({"kwargs": {"fps": 180, "length": 6}}, [0, 3, 6], 3 / 60),
        ({"kwargs": {"fps": None}}, range(21), 0.7),
        ({"max_steps": 5}, range(6), 0.6),
        ({"kwargs": {"shape": [9, 7]}}, range(21), 2.1),
        ({"kwargs": {"shape": [9, 7, 4]}}, range(21), 2.1),
        ({"env": "tests.video.stage:vector"}, range(21), 2.1),
        ({"tasks": TASKS}, [0, 1, 2, 0, 1, 1, 2, 2], 0.8),
        (PAINTED, range(5), 0.5),
        (PAINTED | {"frame_skip": 2}, [0, 0, 1, 1, 2], 0.5),
    ],
)
def test_a_video_shows_the_envs_steps_in_its_own_time(settings, steps, seconds):
    frames, duration = filmed(**settings)
    assert (steps_shown(frames), duration) == (list(steps), pytest.approx(seconds, abs=1e-3))


def test_filming_changes_no_score_and_nothing_that_is_learned():
    settings = [*FILMED, "env.id=tests.video.stage:Meddling", "recorder.interval=64"]
    assert_same_run(train(*settings).folder, train(*settings, "recorder.video=false").folder)


def test_a_failing_video_is_reported_and_never_ends_the_training(capsys):
    Path("trouble").write_text("raise")
    summary, run = train(*FILMED, "recorder.interval=64")
    assert (summary["status"], videos(run), len(series(run, "eval/return_mean"))) == ("finished", [SECOND], 2)
    assert "no video of frame 64, and training goes on. ZeroDivisionError: the lamp broke" in capsys.readouterr().err


def test_a_workers_fault_during_filming_does_end_it(monkeypatch):
    def check(collector):
        if Path("drawn").read_text() == "3":
            raise RunError("A worker died.")

    monkeypatch.setattr(SyncCollector, "check", check)
    with pytest.raises(RunError, match="A worker died"):
        train(*FILMED)


@pytest.mark.parametrize("interval", [64, pytest.param(0, marks=pytest.mark.slow)])
def test_a_signal_stops_the_filming_at_once_and_the_resumed_run_makes_up_for_it(interval):
    settings = [*FILMED, f"recorder.interval={interval}"]
    undisturbed = train(*settings).folder
    Path("trouble").write_text(signal.SIGTERM.name)
    with pytest.raises(Interrupted):
        train(*settings, "hydra.run.dir=run")
    assert (Path("drawn").read_text(), videos("run")) == ("3", [])
    assert run_command(["resume", "run"]) == 0
    assert_same_run("run", undisturbed)
    assert videos("run") == videos(undisturbed) == [FIRST, SECOND][not interval :]


@pytest.mark.slow
def test_the_videos_of_a_stretch_that_is_trained_again_are_replaced():
    Path("signal").write_text("crash")
    crash = ["+trainer.hooks.stop._target_=tests.toy_envs:SignalAt", "+trainer.hooks.stop.frames=256"]
    settings = ["trainer.total_frames=256", "recorder.interval=64", "trainer.checkpoint_interval=128"]
    with pytest.raises(RuntimeError):
        train(*FILMED, *crash, *settings, "logger=tensorboard", "hydra.run.dir=run")
    assert videos("run") == [FIRST, SECOND, "eval-000000192.mp4"]
    for name in ".eval-000000256.mp4.draft", ".eval-000000192.mp4.draft", "eval-999-mine.mp4":
        Path("run/videos", name).touch()
    assert run_command(["resume", "run", "recorder.interval=128"]) == 0
    assert videos("run") == [FIRST, SECOND, "eval-000000256.mp4", "eval-999-mine.mp4"]
    assert [image.step for image in shown_in_tensorboard(Path("run"))] == [64, 128, 256]


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ("env.id=tests.toy_envs:Wander", r"Wander has no render\(\).*takes the argument render_mode"),
        ("+env.kwargs.render_mode=ansi", "renders NoneType with render_mode='ansi'"),
        ("+env.kwargs.dtype=float32", "renders float32 of shape"),
        ("+env.kwargs.shape=[9,9,2]", r"renders uint8 of shape \(9, 9, 2\)"),
        ("recorder.episodes=0", "recorder.episodes=0 makes none"),
    ],
)
def test_what_cannot_be_filmed_is_refused_before_anything_is_written(setting, error):
    with pytest.raises(InputError, match=error):
        train(*FILMED, setting, "hydra.run.dir=run")
    assert not Path("run").exists()


def test_a_missing_extra_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"pip install '\.\[video\]'"):
        train(*FILMED)


def test_eval_films_the_first_episode_that_it_scores(capsys, monkeypatch):
    run = train(*FILMED, "env.id=tests.video.stage:Scored", "recorder.video=false").folder
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    results = []
    for video in [], ["--video", "new/agent.GIF"]:
        capsys.readouterr()
        assert run_command(["eval", str(run), "--seed", "7", "--json", *video]) == 0
        results.append(json.loads(capsys.readouterr().out))
    high, low, _ = watch("new/agent.GIF")[0][-1][0, 0].tolist()
    assert results[0] == results[1]
    assert 256 * high + low == round(-100 * results[0]["returns"][0])


@pytest.mark.parametrize(
    ("file", "error"), [("a.avi", ".mp4 or .gif"), ("folder.mp4", "must name a file"), ("file/a.gif", "not a folder")]
)
def test_eval_refuses_a_file_that_it_could_not_write(file, error, capsys):
    Path("folder.mp4").mkdir()
    Path("file").touch()
    assert run_command(["eval", "run", "--video", file]) == 2
    assert error in capsys.readouterr().err


@pytest.mark.slow
def test_wandb_gets_each_video_at_its_frame():
    run = train(*FILMED, "recorder.interval=64", "logger=wandb", "logger.wandb.mode=offline").folder
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(file)
    ]
    stored = {row["frames"]: file.parent / "files" / row["eval/video/path"] for row in rows if "eval/video/path" in row}
    assert {frames: path.read_bytes() for frames, path in stored.items()} == {
        64: (run / "videos" / FIRST).read_bytes(),
        128: (run / "videos" / SECOND).read_bytes(),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "fps", "settings"),
    [
        ("Pendulum-v1", 30, {}),
        ("Pendulum-v1", 30, {"from_pixels": True}),
        ("Hopper-v5", 125 / 3, {"kwargs": {"width": 160, "height": 120}}),
        ("LunarLander-v3", 50, {}),
        ("ALE/Breakout-v5", 15, {"kwargs": {"obs_type": "ram"}}),
        ("dm_control/cartpole-swingup-v0", 50, {}),
    ],
)
def test_real_envs_are_filmed_with_no_display(env, fps, settings, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    frames, seconds = filmed(env, max_steps=12, **settings)
    assert len(frames) / seconds == pytest.approx(fps, rel=1e-3)
    assert min(frame.std() for frame in frames) > 5
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 20


@pytest.mark.slow
def test_a_machine_on_which_mujoco_cannot_render_is_told_the_fix():
    no_display = {name: value for name, value in os.environ.items() if not name.endswith("DISPLAY")}
    result = command("env.id=Hopper-v5", "recorder.video=true", env=no_display | {"MUJOCO_GL": "glfw"})
    assert (result.returncode, "unset MUJOCO_GL" in result.stderr) == (2, True), result.stderr
    assert not list(Path().glob("outputs/*/*"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_twenty_videos_of_500_frames():
    stage = ["+env.kwargs.length=500", "+env.kwargs.shape=[48,130]", "+env.kwargs.fps=1", "recorder.episodes=1"]
    probe = ["+trainer.hooks.memory._target_=tests.video.stage:Memory", "logger=tensorboard"]
    run = train(*FILMED, *tiny("ppo", 20 * 64), "recorder.interval=64", *stage, *probe).folder
    megabytes = series(run, "megabytes")
    assert len(videos(run)) == len(megabytes) == 20
    assert megabytes[-1] - megabytes[1] < 50  # the frames of these eighteen come to 168 MB
