"""Sweeps and studies through a stand-in for Slurm's commands, which queues jobs for the test to run."""

import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from rltrain.cli.main import run_command
from tests import warm
from tests.distributed.sweeps import assert_continued_as_if_undisturbed, fates, study, table_of, wait_until
from tests.studies.test_tune import trials_of
from tests.support import read_summary

pytestmark = pytest.mark.slow

SLURM = "hydra/launcher=submitit_slurm"
TOOLS = {
    "sbatch": r"""
        grep -q partition=nowhere "$1" && { echo "sbatch: error: invalid partition specified" >&2; exit 1; }
        id=7; while [ -e script-$id ]; do id=$((id + 1)); done
        cp "$1" script-$id
        last=$(sed -n 's/.*--array=0-\([0-9]*\).*/\1/p' "$1")
        if [ "$last" ]; then seq -f "${id}_%g" 0 $last; else echo $id; fi >> queue
        echo "Submitted batch job $id"
    """,
    "squeue": "cat queue",
    "scancel": 'echo "$@" >> cancelled; : > queue',
    "scontrol": 'echo "$@" >> controlled',
    "srun": "exit 1",
}


@pytest.fixture
def slurm(_isolated, monkeypatch):
    Path("bin").mkdir()
    for name, text in TOOLS.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")


@contextmanager
def submitted(*arguments, number=7):
    """The command, once it has submitted the job or array of that number. It is killed on the way out."""
    with warm.started(*arguments) as command:
        wait_until(lambda: command.has_ended() or str(number) in held_ids())
        yield command


def held_ids():
    return [each for file in Path().glob("*/.submitit/slurm_jobs") for each in file.read_text().split()]


def run_job(job_id):
    number, _, index = job_id.partition("_")
    ids = {"SLURM_JOB_ID": number} | ({"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": index} if index else {})
    (folder,) = Path().glob(f"*/.submitit/{job_id}")
    with (folder / f"{job_id}_0_log.out").open("a") as log:
        warm.run(["bash", f"script-{number}"], env=os.environ | ids, stdout=log, stderr=log)


def asked_of_sbatch(number=7):
    return {line.removeprefix("#SBATCH --") for line in Path(f"script-{number}").read_text().splitlines()}


def test_a_preempted_job_is_requeued_and_a_cancelled_one_fails(slurm, capfd):
    with submitted(*fates("preempt", "pass"), SLURM) as sweep:
        run_job("7_0")
        assert Path("controlled").read_text() == "requeue 7_0\n"
        run_job("7_0")
        Path("queue").write_text("")  # the other is cancelled before it starts
        assert sweep.wait() == 1
    said, errors = capfd.readouterr()
    assert table_of(said) == ["finished", "failed"]
    assert "Job 7_1 left the queue without a log" in errors
    assert_continued_as_if_undisturbed(0)


def test_a_job_that_has_had_all_its_time_saves_and_fails(slurm, capfd):
    limits = ["hydra.launcher.timeout_min=3", "hydra.launcher.max_num_timeout=0"]
    with submitted(*fates("time_out", "pass"), SLURM, *limits) as sweep:
        run_job("7_0")
        Path("queue").write_text("")
        assert sweep.wait() == 1
    assert "reached its time limit too often" in capfd.readouterr().err
    assert Path("sweep/0/checkpoints/last-128").exists()
    assert not Path("controlled").exists()


def test_slurm_is_asked_for_what_the_jobs_need_and_ctrl_c_cancels_those_that_wait(slurm, capfd):
    needs = ["threads=2", "collector=parallel", "collector.num_workers=3", "env.num_envs=4", "device=cuda"]
    with submitted(*fates("pass", "raise"), SLURM, *needs, "hydra.launcher.partition=gpu") as sweep:
        os.kill(sweep.pid, signal.SIGINT)
        assert sweep.wait() == 130
    wanted = {"cpus-per-task=5", "gpus-per-node=1", "partition=gpu", "time=120", "requeue", "signal=B:USR2@120"}
    assert wanted <= asked_of_sbatch()
    assert Path("script-7").read_text().splitlines()[-1].startswith(f"exec {sys.executable} ")
    assert set(Path("cancelled").read_text().splitlines()) == {"--state=PENDING 7"}
    assert table_of(capfd.readouterr().out) == ["not started"] * 2


def test_the_jobs_outlive_the_command_and_resume_does_not_submit_them_twice(slurm, capfd):
    with submitted(*fates("pass", "raise"), SLURM):
        pass
    assert not Path("cancelled").exists()
    assert run_command(["resume", "sweep"]) == 2
    assert "Slurm still holds 2 of this sweep's jobs" in capfd.readouterr().err
    Path("queue").write_text("")
    changes = ["hydra.launcher.cpus_per_task=4", "+hydra.launcher.additional_parameters.nice=5"]
    with submitted("resume", "sweep", SLURM, *changes, number=8):
        assert {"cpus-per-task=4", "nice=5"} <= asked_of_sbatch(8)


@pytest.mark.parametrize("kind", ["sweep", "study"])
def test_what_sbatch_refuses_is_shown_and_leaves_no_folder(kind, slurm, capfd):
    arguments = fates("pass", "raise") if kind == "sweep" else study()
    assert warm.run_warm(*arguments, SLURM, "hydra.launcher.partition=nowhere") == 2
    said_by_sbatch, fix = capfd.readouterr().err.splitlines()
    assert said_by_sbatch == "sbatch: error: invalid partition specified"
    assert "Change hydra.launcher.*" in fix
    assert not Path(kind).exists()


def test_without_sbatch_one_line_names_the_way_out(monkeypatch, capfd):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert run_command([*fates("pass"), SLURM]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "sbatch is not on the PATH" in line
    assert "hydra/launcher=submitit_local" in line
    assert not Path("sweep").exists()


def test_a_study_keeps_its_launcher_and_prunes_a_preempted_trial_and_fails_a_lost_one(slurm, capfd):
    arguments = study("hydra/launcher=ours", "hydra.launcher.account=lab", "--trials", 4, "--jobs", 999)
    Path("conf/hydra/launcher").mkdir(parents=True)
    Path("conf/hydra/launcher/ours.yaml").write_text("defaults: [submitit_slurm]\npartition: big\n")
    with submitted(*arguments):
        assert {"array=0-3%4", "partition=big", "account=lab"} <= asked_of_sbatch()
    assert "no more fit" not in capfd.readouterr().err
    assert warm.run_warm("tune", "study") == 2
    assert "holds 4 of this study's jobs. Wait for them, or end them with: scancel 7" in capfd.readouterr().err
    Path("queue").write_text("")
    assert warm.run_warm("tune", "study", "hydra/launcher=basic") == 0

    Path("slump").touch()
    Path("fate-4").write_text("preempt")
    Path("fate-5").write_text("lose")
    with submitted("tune", "study", "--trials", 6, "hydra.launcher.mem_gb=3", number=8) as command:
        assert {"array=0-1%2", "partition=big", "account=lab", "mem=3GB"} <= asked_of_sbatch(8)
        for job_id in ("8_0", "8_0", "8_1"):
            run_job(job_id)
        Path("queue").write_text("")
        assert command.wait() == 0
    assert Path("controlled").read_text() == "requeue 8_0\n"
    assert "Trial 5 failed on seed 0. Slurm ended it" in capfd.readouterr().err
    *_, pruned, lost = trials_of("study")
    assert (pruned.state.name, lost.state.name) == ("PRUNED", "FAIL")
    assert pruned.intermediate_values == {2: pytest.approx(-100 - (pruned.params["env.kwargs.x"] - 3) ** 2)}
    summary = read_summary("study/trials/4/seed-0")
    assert (summary["frames"], summary["stopped_by"]) == (128, "pruning")


def test_a_study_asks_for_a_gpu_that_this_machine_lacks_and_fails_no_trial_for_a_job_that_never_began(slurm, capfd):
    with submitted(*study(SLURM, "device=cuda")) as command:
        assert "gpus-per-node=1" in asked_of_sbatch()
        Path("queue").write_text("")
        assert command.wait() == 1
    errors = capfd.readouterr().err
    assert "Job 7 left the queue without a log" in errors
    assert errors.endswith("Continue with: rltrain tune study\n")
    Path("study/trials/0/seed-0/output.log").write_text("of a job that was stopped")
    with submitted("tune", "study", number=8) as command:
        Path("queue").write_text("")
        assert command.wait() == 1
    assert [trial.state.name for trial in trials_of("study")] == ["WAITING"]
