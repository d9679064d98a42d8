"""Runs, a sweep and a study of format 1, stopped by SIGTERM at frame 96. Every later version must open them.

Never write them again. The JSON files beside them hold what the version that wrote them got: from each saved policy,
and from the same commands left alone.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import optuna
import pytest

import rltrain
from rltrain.cli.main import run_command
from tests.support import ROOT, read_metrics, series
from tests.warm import run_warm

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"
RUNS, MANY, ACTIONS = (
    json.loads((FIXTURES / f"{name}.json").read_text()) for name in ("expected", "expected-many", "actions")
)


@pytest.fixture(autouse=True)
def _copies(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


def assert_ends_as(run, undisturbed):
    assert series(run, "frames") == [32, 64, 96, 128, 160, 192]
    last = read_metrics(run)[-1]
    assert {tag: last[tag] for tag in undisturbed} == pytest.approx(undisturbed, rel=1e-2)  # CPUs round differently


@pytest.mark.parametrize("checkpoint", ["last", "best"])
@pytest.mark.parametrize("run", ACTIONS)
def test_a_policy_of_format_1_takes_the_actions_that_it_took(run, checkpoint):
    policy = rltrain.load_policy(run, checkpoint)
    observations = np.array(ACTIONS[run]["obs"], np.uint8 if run == "images" else np.float32)
    np.testing.assert_allclose([policy(obs) for obs in observations], ACTIONS[run][checkpoint], atol=1e-5)


@pytest.mark.slow
def test_a_policy_loads_and_acts_without_hydra():
    program = "import sys; sys.modules['hydra'] = None; import rltrain; print(rltrain.load_policy('dqn')({}))"
    done = subprocess.run([sys.executable, "-c", program.format(ACTIONS["dqn"]["obs"][0])], capture_output=True)
    assert json.loads(done.stdout) == ACTIONS["dqn"]["last"][0], done.stderr


@pytest.mark.parametrize("run", RUNS)
def test_a_run_of_format_1_evaluates_and_resumes(run, capsys):
    assert run_command(["eval", run, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(RUNS[run]["returns"], rel=1e-3)

    assert run_command(["resume", run]) == 0
    out, err = capsys.readouterr()
    assert "Resuming at frame 96" in out
    assert "Warning" not in err
    assert_ends_as(run, RUNS[run]["undisturbed"])


@pytest.mark.slow
def test_a_sweep_of_format_1_resumes_and_is_reported(capsys):
    assert run_warm("resume", "sweep") == 0
    assert "Resuming 2 of the 3 jobs" in capsys.readouterr().out
    for job, undisturbed in MANY["sweep"].items():
        assert_ends_as(f"sweep/{job}", undisturbed)
    assert run_command(["report", "sweep", "--json"]) == 0
    scores = [run["score"] for run in json.loads(capsys.readouterr().out)["runs"]]
    assert scores == pytest.approx([job["eval/return_mean"] for job in MANY["sweep"].values()], rel=1e-3)


@pytest.mark.slow
def test_a_study_of_format_1_goes_on_with_the_trials_that_it_would_have_had(tmp_path):
    assert run_warm("tune", "study") == 0
    trials = optuna.load_study(study_name="rltrain", storage=f"sqlite:///{tmp_path}/study/study.db").trials
    assert [trial.params for trial in trials] == [trial["params"] for trial in MANY["study"]]
    assert [trial.value for trial in trials] == pytest.approx([trial["value"] for trial in MANY["study"]], rel=1e-3)
    assert "Resuming at frame 96" in (tmp_path / "study/trials/1/seed-0/train.log").read_text()
