"""Runs on a dataset: what they are compared with, and in which unit."""

from rltrain.reports.figures import as_html
from rltrain.reports.report import Report
from rltrain.reports.runs import read_runs
from rltrain.reports.tables import as_text
from tests.reports.folders import evaluations, report_of, write_run

LOSS, ERROR = "eval/validation_loss", "eval/action_error"
NO_ENV = {"env.id": None, "recorder.metric": LOSS, "recorder.goal": "min"}


def offline(folder, score, path="a", changes=(), tag="eval/return_mean", updates=200, **more):
    data = {"dataset._target_": "rltrain.datasets.read_minari", "dataset.path": path, "collector": None}
    lines = evaluations({100: 9.0, updates: score}, tag=tag)
    write_run(f"out/{folder}", score, loss="sac", changes=data | dict(changes), lines=lines, **more)


def labels(report):
    return {section.label: [group.label for group in section.groups] for section in report.sections}


def test_an_env_ranks_datasets_and_online_runs_together_and_names_the_unit_of_each():
    offline("a", 1.0, updates=5000)
    offline("b", 3.0, path="b", updates=5000)
    report = report_of("out")
    assert labels(report) == {"Toy-v0": ["dataset.path=b", "dataset.path=a"]}
    assert "Updates" in as_text(report)
    assert b"Frames" not in as_html(report, [])

    write_run("out/online", 2.0)
    (section,) = (report := report_of("out")).sections
    assert [group.unit for group in section.groups] == ["updates", "frames", "updates"]
    assert section.notes == ["The offline groups count updates, and the others frames."]
    assert "Frames or updates" in as_text(report)


def test_validation_losses_compare_only_on_one_dataset_and_under_one_loss():
    offline("a", 2.0, changes=NO_ENV, tag=LOSS)
    offline("a-myopic", 1.0, changes=NO_ENV | {"loss.gamma": 0.5}, tag=LOSS)
    offline("a-own", 1.0, changes=NO_ENV | {"loss._target_": "mine.py:make"}, tag=LOSS)
    offline("b", 1.0, path="b", changes=NO_ENV, tag=LOSS)
    assert labels(report := report_of("out")) == {
        f"a loss=mine.py:make ({LOSS})": ["loss=mine.py:make"],
        f"a loss=sac ({LOSS})": ["loss.gamma=0.5", "loss.gamma=0.99"],
        f"b ({LOSS})": ["loss=sac"],
    }
    assert [any("may change the scale" in note for note in each.notes) for each in report.sections] == [0, 1, 0]


def test_the_error_of_actions_compares_losses_and_lower_is_better(tmp_path):
    offline("near", 1.0, changes=NO_ENV, tag=ERROR)
    offline("far", 2.0, changes=NO_ENV | {"loss._target_": "mine.py:make"}, tag=ERROR)
    assert labels(Report.of(read_runs([tmp_path], ERROR))) == {f"a ({ERROR})": ["loss=sac", "loss=mine.py:make"]}


def test_other_episodes_under_the_same_path_are_no_further_seed():
    for seed, digest in enumerate(["aa", "bb", "aa"]):
        offline(seed, seed, seed=seed, dataset=digest)
    (section,) = report_of("out").sections
    seeds = {group.label: [run.seed for run in group.runs] for group in section.groups}
    assert seeds == {"dataset.hash=aa": [0, 2], "dataset.hash=bb": [1]}


def test_an_earlier_validation_is_no_final_score():
    offline("diverged", None, changes=NO_ENV, tag=LOSS)
    assert [run.status for run in report_of("out").runs] == ["unscored"]
