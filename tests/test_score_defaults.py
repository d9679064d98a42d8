import json
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

sys.path.append(str(ROOT / "scripts"))
from score_defaults import PAGE, Run, page_with, read_results, train, write_results


@pytest.mark.slow
def test_the_page_shows_the_committed_results_of_todays_defaults():
    page = page_with(read_results(PAGE.with_suffix(".json")))
    assert page == PAGE.read_text(), "Run scripts/score_defaults.py for the loss whose defaults have changed."


def test_a_result_outlives_a_new_setting_but_not_a_changed_one():
    file, results = Path("results.json"), {"dqn CartPole-v1 0": {"score": 500}}
    write_results(file, results)
    saved = json.loads(file.read_text())
    del saved["dqn 100000"]["loss.tau"]
    file.write_text(json.dumps(saved))
    assert read_results(file) == results
    saved["dqn 100000"]["loss.tau"] = 0.5
    file.write_text(json.dumps(saved))
    assert read_results(file) == {}


@pytest.mark.slow
def test_a_run_is_scored_and_shown_in_its_cell():
    result = train(Run("pqn", "CartPole-v1", 512, 0))
    assert 8 <= result["score"] < 475  # no episode of CartPole is shorter, and one rollout does not solve it
    assert f"| `pqn` | 500k | {result['score']:.0f} | *not run* |" in page_with({"pqn CartPole-v1 0": result})
