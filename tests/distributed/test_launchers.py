"""Choosing a launcher, and sweeps through submitit's local executor."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from rltrain.cli.main import run_command
from tests.distributed.sweeps import (
    RUN,
    assert_continued_as_if_undisturbed,
    fates,
    recorded_by_callback,
    study,
    table_of,
    wait_until,
)
from tests.support import command, read_summary
from tests.warm import run_warm, started

LOCAL = "hydra/launcher=submitit_local"
ONE_AT_A_TIME = "hydra.launcher.cpus_per_task=999"


@pytest.mark.slow
def test_a_timed_out_job_saves_is_requeued_and_ends_as_if_undisturbed(capfd):
    assert run_warm(*fates("time_out", "raise"), LOCAL, *recorded_by_callback()) == 1
    said, errors = capfd.readouterr()
    assert table_of(said) == ["finished", "failed"]
    assert "ValueError: the hook broke" in errors
    assert errors.endswith("Failed jobs, each shown above: #1.\n")
    assert "printed by the hook" in Path("sweep/0/output.log").read_text()
    logs = [file.read_text() for file in Path("sweep/.submitit").glob("*/*_log.out")]
    assert sorted(log.count("Requeued job") for log in logs) == [0, 1]
    assert not Path("sweep/.stop").exists()
    assert_continued_as_if_undisturbed(0)
    assert Path("sweep/1/calls").read_text() == "start 1 job1 seed 1\nend nan seed 1\n"


THIRD_PARTY = """
from hydra.core.config_store import ConfigStore
from hydra.core.utils import run_job
from hydra.plugins.launcher import Launcher

class Backwards(Launcher):
    def setup(self, *, hydra_context, task_function, config):
        self.context, self.task, self.config = hydra_context, task_function, config

    def launch(self, job_overrides, initial_job_idx):
        configs = [self.context.config_loader.load_sweep_config(self.config, each) for each in job_overrides]
        keys = "hydra.sweep.dir", "hydra.sweep.subdir"
        return [run_job(self.task, config, *keys, self.context) for config in configs[::-1]][::-1]

ConfigStore.instance().store("backwards", {"_target_": "hydra_plugins.backwards.Backwards"}, "hydra/launcher")
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "joblib", "backwards"])
def test_hydra_does_its_part_for_each_job_also_for_one_whose_process_dies(launcher):
    Path("hydra_plugins").mkdir()
    Path("hydra_plugins/backwards.py").write_text(THIRD_PARTY)
    arguments = [*fates("pass", "die"), f"hydra/launcher={launcher}", "recorder.episodes=1", *recorded_by_callback()]
    done = command(*arguments, env=os.environ | ({"PYTHONPATH": str(Path.cwd())} if launcher == "backwards" else {}))
    assert (done.returncode, table_of(done.stdout)) == (1, ["finished", "failed"])
    assert (done.stdout.index("Job #1") < done.stdout.index("Job #0")) == (launcher == "backwards")
    score = read_summary("sweep/0")["eval_return_mean"]
    assert Path("sweep/0/calls").read_text() == f"start 0 job0 seed 0\nend {score} seed 0\n"
    assert Path("sweep/1/calls").read_text() == "start 1 job1 seed 1\nend nan seed 1\n"


@pytest.mark.slow
def test_a_lost_job_costs_only_itself_ctrl_c_saves_and_another_launcher_resumes(capfd):
    with started(*fates("lose", "wait", "pass"), LOCAL, ONE_AT_A_TIME) as sweep:
        wait_until(lambda: sweep.has_ended() or Path("sweep/1/struck").exists())
        os.killpg(sweep.pid, signal.SIGINT)
        assert sweep.wait() == 130
    said, errors = capfd.readouterr()
    assert table_of(said) == ["failed", "interrupted", "not started"]
    assert "Its process was killed. See sweep/.submitit/" in errors
    assert errors.endswith("Stopped by SIGINT. Continue with: rltrain resume sweep\n")
    assert "Traceback" not in errors
    assert not Path("sweep/.stop").exists()
    assert run_warm("resume", "sweep", "hydra/launcher=basic") == 0
    assert_continued_as_if_undisturbed(1)


@pytest.mark.slow
def test_a_second_signal_ends_a_job_that_hangs():
    with started(*fates("hang"), LOCAL) as sweep:
        wait_until(lambda: sweep.has_ended() or Path("sweep/0/struck").exists())
        os.kill(sweep.pid, signal.SIGTERM)
        wait_until(Path("sweep/.stop").exists)
        time.sleep(0.1)  # or it would count as an echo of the first
        os.kill(sweep.pid, signal.SIGTERM)
        assert sweep.wait() == 143
    with Path("sweep/0/.lock").open("w") as lock:
        wait_until(lambda: is_free(lock))


def is_free(lock):
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@pytest.mark.slow
def test_resume_refuses_while_a_job_of_the_sweep_still_trains(capfd):
    assert run_warm(*fates("pass")) == 0
    Path("sweep/0/summary.json").unlink()
    hold = "import fcntl; fcntl.lockf(lock := open('sweep/0/.lock', 'w'), fcntl.LOCK_EX); input('\\n')"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert run_command(["resume", "sweep"]) == 2
        job.communicate(b"\n")
    assert "cannot be resumed yet" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("launcher", "extra"), [("ray", "ray-launcher"), ("submitit_slurm", "submitit"), ("submitit_local", "submitit")]
)
def test_without_its_plugin_one_line_says_how_to_install_a_launcher(launcher, extra, monkeypatch, capfd):
    Plugins.instance()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], f"{launcher}.yaml", raising=False)
    assert run_command([*fates("pass"), f"hydra/launcher={launcher}", "hydra.launcher.name=mine"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert f"pip install '.[{extra}]'" in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cpus_per_task=0", "cpus_per_task must be above 0"),
        ("tasks_per_node=2", "tasks_per_node must be 1"),
        ("timeout_min=0", "timeout_min must be longer than the 30 s"),
        ("timeout_min=soon", "'soon'"),
        ("partition=big", "has no setting hydra.launcher.partition"),
    ],
)
def test_a_wrong_setting_of_the_launcher_leaves_no_folder(setting, message, capfd):
    assert run_warm(*fates("pass"), LOCAL, f"hydra.launcher.{setting}") == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not Path("sweep").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hydra/launcher=joblib", "use --jobs"),
        ("hydra.launcher.partition=big", "has no setting hydra.launcher.partition"),
        (f"{LOCAL} hydra.launcher.timeout_min=0", "timeout_min must be longer than the 30 s"),
        (f"{LOCAL} hydra.sweep.dir=here", "takes no hydra.sweep.dir"),
    ],
)
def test_a_wrong_launcher_for_a_study_leaves_no_folder(overrides, message, capfd):
    assert run_warm(*study(*overrides.split())) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not Path("study").exists()


@pytest.mark.filterwarnings("error")
def test_a_users_own_launcher_builds_on_a_shipped_one(capsys):
    Path("conf/hydra/launcher").mkdir(parents=True)
    Path("conf/hydra/launcher/ours.yaml").write_text("# Our cluster.\ndefaults: [submitit_slurm]\npartition: big\n")
    assert run_command(["--config-dir", "conf", "hydra/launcher=ours", "--cfg", "hydra", "-p", "hydra.launcher"]) == 0
    assert {"partition: big", "max_num_timeout: 24", "qos: null"} <= set(capsys.readouterr().out.splitlines())


def test_a_single_run_says_that_it_does_not_use_the_launcher(capfd):
    assert run_command([*RUN, "hydra/launcher=submitit_slurm", "trainer.total_frames=64"]) == 0
    assert "hydra/launcher=submitit_slurm has no effect on a single run" in capfd.readouterr().err
