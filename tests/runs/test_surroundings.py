"""A run whose terminal closes, or whose folder is moved, while it trains."""

import os
import pty
import shutil
import signal
import time
from pathlib import Path

import pytest

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.signals import StopSignals
from tests import warm
from tests.support import COMMAND, assert_same_run, command, read_summary, tiny, train

RUN = ["env.id=Pendulum-v1", *tiny("ppo"), "trainer.log_interval=64", "recorder.episodes=1", "recorder.max_steps=3"]


def with_hook(name):
    return f"+trainer.hooks.own._target_={__file__}:{name}"


class Move(rltrain.Hook):
    """Does what the file ``order`` says, in the middle of the run."""

    def on_batch(self, trainer, batch):
        if trainer.frames == 128 and Path("order").exists():
            if (order := Path("order").read_text()) == "delete":
                shutil.rmtree("run")
            else:
                Path("run").rename("moved")
            if order == "replace":
                Path("run").mkdir()
            while order == "wait" and not trainer.signals.received:
                time.sleep(0.01)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="only Linux tells where a folder has gone")
@pytest.mark.parametrize("order", ["move", "replace"])
def test_a_run_goes_on_in_its_moved_folder(order):
    run = [*RUN, with_hook("Move"), "logger=tensorboard", "trainer.checkpoint_interval=64"]
    alone = train(*run).folder
    Path("order").write_text(order)
    moved = train(*run, "hydra.run.dir=run").folder
    assert moved == Path("moved").resolve()
    assert not list(Path("run").rglob("*"))
    assert read_summary(moved)["status"] == "finished"
    assert_same_run(moved, alone)
    assert "failed" not in (moved / "train.log").read_text()


def test_a_run_whose_folder_is_deleted_stops_with_the_cause(capsys):
    Path("order").write_text("delete")
    assert run_command([*RUN, with_hook("Move"), "hydra.run.dir=run"]) == 1
    assert "run was deleted or moved while it was being written" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"]])
def test_a_sweep_whose_folder_is_moved_saves_and_stops_there(launcher):
    Path("order").write_text("wait")
    ended = command("-m", *RUN, with_hook("Move"), "seed=0,1", "hydra.sweep.dir=run", *launcher)
    assert (ended.returncode, Path("run").exists()) == (1, False)
    assert f"was moved, so its runs have saved and stopped. Continue in {Path('moved').resolve()}" in ended.stderr
    assert Path("moved/0/checkpoints/last-128").exists()
    Path("order").unlink()
    assert command("resume", "moved").returncode == 0
    assert [read_summary(f"moved/{job}")["frames"] for job in (0, 1)] == [256, 256]


class PrintAfterHangUp(rltrain.Hook):
    def on_batch(self, trainer, batch):
        while trainer.frames == 128 and not trainer.signals.received:
            Path("waiting").touch()
            time.sleep(0.01)
        print("a hook's own line", flush=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "folder"), [(["hydra.run.dir=run"], "run"), (["-m", "seed=0,1", "hydra.sweep.dir=run"], "run/0")]
)
def test_a_run_saves_when_its_terminal_closes(arguments, folder):
    terminal, inside = pty.openpty()
    program = [*COMMAND, *RUN, with_hook("PrintAfterHangUp"), *arguments]
    with warm.Popen(program, stdout=inside, stderr=inside, process_group=0) as process:
        os.close(inside)
        while not Path("waiting").exists():
            assert process.poll() is None
            time.sleep(0.01)
        os.close(terminal)
        os.killpg(process.pid, signal.SIGHUP)
    assert process.returncode == 129
    assert read_summary(folder)["cause"] == "Stopped by SIGHUP at frame 128."
    assert Path(folder, "checkpoints/last-128").exists()


def test_a_second_hang_up_does_not_cut_the_save_short():
    with (signals := StopSignals()).handled():
        signal.raise_signal(signal.SIGHUP)
        time.sleep(0.05)
        signal.raise_signal(signal.SIGHUP)
    assert signals.received == signal.SIGHUP


def test_under_nohup_a_hang_up_stops_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with (signals := StopSignals()).handled():
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert signals.received is None
