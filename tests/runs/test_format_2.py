"""Runs of format 2, stopped by SIGTERM at frame 96. Every later version must open them.

Never write them again. The JSON files beside them hold what the version that wrote them got: from each saved policy,
and from the same runs left alone.
"""

import json
import shutil

import pytest

import rltrain
from rltrain.core.imports import locate
from tests.runs.test_format_1 import assert_ends_as
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "format-2"
RUNS, FEATURES = (json.loads((FIXTURES / f"{name}.json").read_text()) for name in ("expected", "expected-features"))


@pytest.fixture(autouse=True)
def _copies(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("checkpoint", ["last", "best"])
@pytest.mark.parametrize("run", RUNS)
def test_a_policy_of_format_2_gives_the_action_and_the_value_that_it_gave(run, checkpoint):
    policy, obs = rltrain.load_policy(run, checkpoint), RUNS[run]["obs"]
    assert {"action": policy(obs)[0], "value": policy.value(obs)} == pytest.approx(RUNS[run][checkpoint], abs=1e-5)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_of_format_2_resumes(run, capsys):
    rltrain.resume(run, env=locate("users_parts.py:Slope") if run == "objects" else None)
    out, err = capsys.readouterr()
    assert "Resuming at frame 96" in out
    assert "Warning" not in err
    assert_ends_as(run, RUNS[run]["undisturbed"])


@pytest.mark.slow
@pytest.mark.parametrize("run", FEATURES)
def test_a_run_of_format_2_with_a_memory_a_dataset_goals_or_agents_evaluates_and_resumes(run, capsys):
    for checkpoint in ("last", "best"):
        returns = rltrain.evaluate(run, checkpoint=checkpoint, episodes=4)["returns"]
        assert returns == pytest.approx(FEATURES[run][checkpoint], rel=1e-3)
    rltrain.resume(run)
    out, err = capsys.readouterr()
    assert f"Resuming at {'update' if run == 'iql-offline' else 'frame'} 96" in out
    assert "Warning" not in err
    assert_ends_as(run, FEATURES[run]["undisturbed"])
