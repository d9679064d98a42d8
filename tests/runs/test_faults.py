"""Runs that go wrong, most of them with real processes and signals."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from tests import warm
from tests.support import COMMAND, QUICK_START, ROOT, assert_same_run, command, read_summary, tiny, train, undisturbed

QUIET = ["logger=none", "recorder.episodes=0", "recorder.interval=0"]


def faulty(fault):
    Path("fault").touch()
    env = ["env.id=tests.toy_envs:Faulty", f"+env.kwargs.fault={fault}", "+env.kwargs.at=75", "env.num_envs=2"]
    return [*env, *tiny("sac"), *QUIET, "trainer.checkpoint_interval=64", "hydra.run.dir=run"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("obs", "Env 0 (tests.toy_envs:Faulty) at frame 150: observation holds nan"),
        ("reward", "Env 0 (tests.toy_envs:Faulty) at frame 150: the reward is inf"),
        ("huge", "of tests.toy_envs:Faulty: loss/critic became"),
    ],
)
def test_a_value_that_is_not_finite_ends_the_run_and_keeps_the_last_checkpoint(fault, message, capsys):
    assert run_command(faulty(fault)) == 1
    said, summary = capsys.readouterr().err, read_summary("run")
    assert message in said
    assert "Traceback" not in said
    assert summary["status"] == "failed"
    assert message in summary["cause"]
    assert message in Path("run/train.log").read_text()
    assert Path("run/checkpoints/last-128").is_dir()
    assert rltrain.load_policy("run")([0.0]).shape == (1,)


def test_the_users_own_exception_keeps_its_traceback_and_the_run_resumes_once_it_is_mended(capsys):
    assert run_command(faulty("raise")) == 1
    for text in (capsys.readouterr().err, Path("run/train.log").read_text()):
        assert all(part in text for part in ("Traceback", "toy_envs.py", "the user's own mistake"))
    assert read_summary("run")["cause"] == "ZeroDivisionError: the user's own mistake"
    Path("fault").unlink()
    assert run_command(["resume", "run"]) == 0
    assert "cause" not in read_summary("run")


class Poison(rltrain.Hook):
    def on_iteration_end(self, trainer):
        if trainer.frames == 128:
            with torch.no_grad():
                next(trainer.loss.critic.parameters()).fill_(torch.nan)


@pytest.mark.slow
def test_weights_that_are_not_finite_are_never_saved(capsys):
    hook = f"+trainer.hooks.own._target_={__file__}:Poison"
    overrides = ["env.id=Pendulum-v1", *tiny("ppo"), *QUIET, hook, "trainer.checkpoint_interval=64"]
    assert run_command([*overrides, "hydra.run.dir=run"]) == 1
    assert "not finite" in capsys.readouterr().err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last-64"]


@pytest.mark.slow
def test_runs_of_the_same_second_get_two_folders_and_a_used_folder_is_refused():
    overrides = ["env.id=Pendulum-v1", *tiny("ppo", 64)]
    first, second = (train(*overrides, "hydra.run.dir='outputs/same-second-${unique:}'").folder for _ in range(2))
    assert first != second
    with pytest.raises(InputError, match=f"rltrain resume {first}"):
        train(*overrides, f"hydra.run.dir={first}")


@pytest.mark.slow
def test_a_new_run_never_mixes_its_checkpoints_with_another_runs():
    overrides = ["env.id=Pendulum-v1", *tiny("ppo", 64), "hydra.run.dir=run"]
    Path("run/checkpoints/.git").mkdir(parents=True)
    train(*overrides)
    assert Path("run/checkpoints/.git").exists()
    Path("run/config.yaml").unlink()
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="checkpoints of another run"):
        train(*overrides)
    envs = rltrain.make_env("CartPole-v1")
    loss = rltrain.make_ppo_loss(envs.specs)
    with pytest.raises(InputError, match="checkpoints of another run"):
        rltrain.make_trainer(rltrain.make_collector(envs, loss.actor), loss, total_frames=1, folder="run").train()
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


class Unsavable(rltrain.Hook):
    def state_dict(self):
        return {"seen": {1, 2}}


@pytest.mark.slow
def test_a_state_that_cannot_be_saved_is_found_in_the_first_iteration(capsys):
    hook = f"+trainer.hooks.own._target_={__file__}:Unsavable"
    assert run_command(["env.id=Pendulum-v1", *tiny("ppo"), *QUIET, hook, "hydra.run.dir=run"]) == 1
    assert "Unsavable-0/seen, a set" in capsys.readouterr().err
    assert read_summary("run")["frames"] == 64


class Leave(rltrain.Hook):
    def on_batch(self, trainer, batch):
        sys.exit(0)


@pytest.mark.slow
def test_a_call_of_sys_exit_does_not_pass_for_success():
    hook = f"+trainer.hooks.own._target_={__file__}:Leave"
    assert run_command(["env.id=Pendulum-v1", *tiny("ppo"), *QUIET, hook, "hydra.run.dir=run"]) == 1
    assert run_command(["resume", "run"]) == 1


def test_a_run_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, "env.id=Pendulum-v1", *tiny("ppo", 64)).result().summary["status"] == "finished"


class Wait(rltrain.Hook):
    """Holds the run at frame 160 while the file ``wait`` exists, so that a test can act at a known moment."""

    def on_batch(self, trainer, batch):
        while trainer.frames == 160 and Path("wait").exists():
            Path("waiting").touch()
            time.sleep(0.01)


WAITING = ["env.id=Pendulum-v1", "env.num_envs=2", *tiny("sac"), *QUIET, f"+trainer.hooks.own._target_={__file__}:Wait"]


@contextmanager
def held_run(*overrides):
    Path("wait").touch()
    arguments = [*COMMAND, *WAITING, *overrides, "hydra.run.dir=run"]
    with warm.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            while not Path("waiting").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


def assert_group_ends(process):
    """A zombie that waits for a container's init to collect it has ended too."""
    deadline = time.monotonic() + 30
    while True:
        table = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True).stdout.splitlines()
        if not [row for row in map(str.split, table) if int(row[0]) == process.pid and row[1][0] != "Z"]:
            return
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "send", "code"),
    [(signal.SIGINT, os.killpg, 130), (signal.SIGTERM, os.kill, 143), (signal.SIGKILL, os.kill, -9)],
)
def test_a_signalled_run_leaves_nothing_behind_and_resumes_exactly_in_a_new_process(number, send, code):
    overrides = ["collector=parallel", "collector.num_workers=2", "trainer.checkpoint_interval=128"]
    with held_run(*overrides) as process:
        assert "/dev/shm/" not in "".join(
            line for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines() if "(deleted)" not in line
        )
        send(process.pid, number)
        Path("wait").unlink()
        assert process.wait() == code
        assert_group_ends(process)
        if number != signal.SIGKILL:
            assert "Continue with: rltrain resume run" in process.stderr.read()
            summary = read_summary("run")
            assert (summary["status"], summary["cause"]) == ("interrupted", f"Stopped by {number.name} at frame 160.")
            assert number.name in Path("run/train.log").read_text()
    resumed = command("resume", "run")
    assert resumed.returncode == 0, resumed.stderr
    assert f"Resuming at frame {128 if number == signal.SIGKILL else 160}" in resumed.stdout
    assert_same_run("run", undisturbed(*WAITING, *overrides, f"collector.start_method={QUICK_START}"))


@pytest.mark.slow
def test_a_second_process_is_refused_and_a_second_signal_stops_at_once(capsys):
    with held_run() as process:
        assert run_command(["resume", "run"]) == 2
        assert "Another process is writing" in capsys.readouterr().err
        process.send_signal(signal.SIGINT)
        assert any("Repeat it to stop at once" in line for line in process.stderr)
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert "second signal" in read_summary("run")["cause"]
    assert not list(Path("run").glob("checkpoints/*"))


KILLED_WHILE_SAVING = """
import os, signal, sys
import safetensors.numpy
from rltrain.cli.main import main

def save_and_die(arrays, path, save=safetensors.numpy.save_file):
    save(arrays, path)
    if "last-128" in str(path) and path.stem == "training":
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

safetensors.numpy.save_file = save_and_die
main()
"""


@pytest.mark.slow
def test_a_run_killed_in_its_second_save_resumes_from_the_first(capsys):
    overrides = ["env.id=Pendulum-v1", *tiny("ddpg"), *QUIET, "trainer.checkpoint_interval=64"]
    assert warm.run([sys.executable, "-c", KILLED_WHILE_SAVING, *overrides, "hydra.run.dir=run"]).returncode == -9
    assert run_command(["resume", "run"]) == 0
    assert "Resuming at frame 64" in capsys.readouterr().out
    assert not list(Path("run/checkpoints").glob(".*"))
    assert_same_run("run", train(*overrides).folder)


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_the_previous_checkpoint_stays_whole():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own, for a small disk")
    overrides = ["env.id=Pendulum-v1", *tiny("ddpg"), *QUIET, "trainer.checkpoint_interval=64", "logger=tensorboard"]
    overrides.append("model.hidden_sizes=[128,128]")  # checkpoints of 0.7 MB
    Path("disk").mkdir()
    script = 'mount -t tmpfs -o size=1100k tmpfs disk && { "$@"; code=$?; cp -r disk/run run; exit $code; }'
    arguments = ["unshare", "-rm", "sh", "-c", script, "sh", *COMMAND, *overrides, "hydra.run.dir=disk/run"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 1
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    assert "Cannot write the checkpoint" in read_summary("run")["cause"]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last-64"]
    assert run_command(["resume", "run"]) == 0
    assert_same_run("run", train(*overrides).folder)


@pytest.mark.slow
def test_a_short_soak(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    soak = importlib.import_module("soak")
    monkeypatch.setattr(soak, "Popen", warm.Popen)
    shorter = [f"{run} trainer.total_frames={frames}" for run, frames in zip(soak.RUNS, (3072, 800), strict=True)]
    monkeypatch.setattr(soak, "RUNS", shorter)
    monkeypatch.setattr(sys, "argv", ["soak", "--kills", "4"])
    with pytest.raises(SystemExit, match="False"):
        soak.main()
    assert "4 of 4 identical" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output():
    """Ctrl-C ends the tee in ``rltrain ... 2>&1 | tee`` first."""
    reader, writer = os.pipe()
    os.close(reader)
    Path("signal").write_text("SIGINT")
    hook = ["+trainer.hooks.own._target_=tests.toy_envs:SignalAt", "+trainer.hooks.own.frames=128"]
    arguments = [*COMMAND, "env.id=Pendulum-v1", *tiny("ppo"), *QUIET, *hook, "hydra.run.dir=run"]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with os.fdopen(writer, "wb") as pipe:
        assert warm.run(arguments, stdout=pipe, stderr=pipe, env=buffered).returncode == 130
    assert Path("run/checkpoints/last-128").is_dir()


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    import pty

    main, side = pty.openpty()
    arguments = [*COMMAND, "env.id=tests.toy_envs:Wander", *tiny("ppo"), *QUIET]
    with warm.Popen(arguments, stdout=side, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(side)
        shown = b""
        while b"Next:" not in shown:
            shown += os.read(main, 4096)
    os.close(main)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "256/256 frames", "frames/s", "left", "return"))
