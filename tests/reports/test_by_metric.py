from pathlib import Path

import pytest

from tests.reports.folders import evaluations, write_run
from tests.reports.test_report import Page, report  # noqa: F401

COST = "eval/info/cost_sum"


def write_sweep(changes=()):
    """The higher learning rate has the higher return, and the higher cost."""
    for lr in (1, 2):
        for seed in range(4):
            lines = [
                {"frames": frames, "seconds": 1, "eval/return_mean": lr, COST: 10 * lr + seed, "loss/x": -lr * frames}
                for frames in (100, 950, 1000)
            ]
            write_run(f"sweep/{lr}/{seed}", lr, seed=seed, lines=lines, changes={"loss.lr": lr, **dict(changes)})


@pytest.mark.parametrize(
    ("changes", "flags", "winner", "iqm"),
    [
        ({}, f"--metric {COST}", 2, 21.5),
        ({}, f"--metric {COST} --goal min", 1, 11.5),
        ({}, "--metric loss/x", 1, -975),
        ({}, "--goal min", 1, 1),
        ({"recorder.metric": COST, "recorder.goal": "min"}, "", 1, 11.5),
        ({"recorder.metric": COST, "recorder.goal": "min"}, f"--metric {COST}", 1, 11.5),
        ({"recorder.metric": COST, "recorder.goal": "min"}, "--metric eval/return_mean", 2, 2),
    ],
)
def test_the_metric_and_its_goal_decide_the_verdict(changes, flags, winner, iqm, report):  # noqa: F811
    write_sweep(changes)
    result = report("sweep", "--json", *flags.split())
    assert (result["envs"][0]["winner"], result["groups"][0]["iqm"]) == (f"loss.lr={winner}", iqm)
    assert result["comparisons"][0]["probability"] == 1


@pytest.mark.slow
def test_the_table_and_the_page_say_what_is_compared(report):  # noqa: F811
    write_sweep()
    note = f"A score is a run's final {COST}, and lower is better."
    assert note in report("sweep", "--metric", COST, "--goal", "min")
    assert note in Page("report.html").text
    assert f">{COST}</text>" in Path("report.html").read_text()


def test_a_tag_that_no_run_has_is_refused_and_an_earlier_value_is_no_score(report):  # noqa: F811
    write_sweep()
    assert f"Did you mean '{COST}'?" in report("sweep", "--metric", "eval/info/cost", code=2)
    write_run("sweep/late", seed=9, lines=[*evaluations({100: 5}, tag=COST), *evaluations({200: 1})])
    assert [run["status"] for run in report("sweep", "--json", "--metric", COST)["runs"]][-1] == "unscored"


@pytest.mark.parametrize(
    ("changes", "envs", "groups"),
    [
        ({"recorder.env": {"kwargs": {"prices": "test.csv"}}}, 2, 2),
        ({"recorder.stochastic": True}, 2, 2),
        ({"recorder.metric": "train/length"}, 2, 2),
        ({"optimizer": {"_target_": "torch.optim.SGD"}}, 1, 2),
        ({"recorder.env": None, "recorder.stochastic": False, "optimizer": {"_target_": "torch.optim.Adam"}}, 1, 1),
    ],
)
def test_only_like_scores_are_compared_and_an_older_run_has_the_defaults(changes, envs, groups, report):  # noqa: F811
    write_run("runs/old")
    write_run("runs/new", seed=1, changes=changes)
    result = report("runs", "--json")
    assert (len(result["envs"]), len(result["groups"])) == (envs, groups)
