import json
import math
from pathlib import Path

import pytest

from rltrain.core.errors import InputError
from rltrain.reports.runs import read_runs
from tests.reports.folders import FIXTURES, evaluations, write_run


def read(folder):
    (run,) = read_runs([Path(folder)])
    return run


def test_runs_are_found_at_any_depth_and_once():
    for folder in ("a", "a/inner", "sweeps/x/0", "studies/s/trials/3/seed-0"):
        write_run(f"out/{folder}")
    Path("out/sweeps/circle").symlink_to(Path("out").resolve())
    Path("out/sweeps/broken").symlink_to("nowhere")
    Path("alias").symlink_to("out/a")
    runs = read_runs([Path("out"), Path("out/sweeps/x"), Path("alias"), Path("out").resolve()])
    assert [str(run.folder) for run in runs] == [
        "out/a",
        "out/a/inner",
        "out/studies/s/trials/3/seed-0",
        "out/sweeps/x/0",
    ]


@pytest.mark.parametrize("text", ["a: [", "- 1", "", "env: {id: X}\nseed: 0", "model: big"])
def test_other_files_named_config_yaml_are_no_runs(text):
    write_run("out/run")
    for folder in map(Path, ("out/conf", "out/run/wandb/offline/files")):
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(text)
    assert read("out").folder == Path("out/run")


def test_a_folder_without_runs_is_refused_even_beside_one_with():
    write_run("run")
    Path("empty").mkdir()
    with pytest.raises(InputError, match="no run in or under empty"):
        read_runs([Path("run"), Path("empty")])


def test_the_score_is_the_last_evaluation_and_not_the_best():
    assert read(write_run("run", 3.0, lines=evaluations({100: 1, 200: 99, 300: 3}))).score == 3


def test_an_interrupted_run_has_its_cause_and_no_score():
    run = read(FIXTURES / "ppo")
    assert (run.status, run.cause, run.score) == ("interrupted", "Stopped by SIGTERM at frame 96.", None)
    assert [values.tolist() for values in run.returns("evaluation")] == [[64], [17.5]]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"status": None}, "unfinished"),
        ({"status": "failed", "cause": "NaN"}, "failed"),
        ({"score": math.nan}, "failed"),
        ({"score": -math.inf}, "failed"),
        ({"score": None}, "failed"),
        ({"score": None, "lines": []}, "unscored"),
        ({"stopped_by": "pruning"}, "pruned"),
    ],
)
def test_a_run_without_a_final_score_says_why(options, status):
    run = read(write_run("run", **options))
    assert (run.status, run.score) == (status, None)
    assert run.cause


@pytest.mark.parametrize("stop", ["hook", "target_return"])
def test_a_run_that_stopped_early_by_its_own_rule_counts(stop):
    assert read(write_run("run", 5.0, stopped_by=stop)).score == 5


def test_a_job_that_never_started_is_pending():
    (write_run("job", status=None) / "metrics.jsonl").unlink()
    assert read("job").status == "pending"


@pytest.mark.parametrize("name", ["config.yaml", "summary.json"])
@pytest.mark.parametrize("content", [b"", b"{", b"[1]", b"{}", b"\xff\x00", b"seed: 0\nenv: &a {id: *a}", b"[" * 5000])
def test_a_damaged_file_is_named(name, content):
    (write_run("run") / name).write_bytes(content)
    run = read("run")
    assert (run.status, run.cause, run.score) == ("unreadable", f"{name}: it is damaged.", None)


def test_a_log_can_be_cut_at_any_byte(caplog):
    file = write_run("run", status=None, lines=evaluations({100: 11, 200: 22})) / "metrics.jsonl"
    whole = file.read_bytes()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        assert read("run").returns("evaluation")[1].tolist() == [11, 22][: whole[:size].count(b"}")]
    assert not caplog.records


def test_damaged_lines_and_values_that_are_no_numbers_are_skipped(caplog):
    lines = evaluations({100: 1, 200: None, 300: math.nan, 400: "x", 450: 10**400, 500: 5})
    first, *rest = (json.dumps(line).encode() for line in lines)
    (write_run("run") / "metrics.jsonl").write_bytes(b"\n".join([first, b"\x00\xff", b"[]", b"{}", b"", *rest]))
    assert [values.tolist() for values in read("run").returns("evaluation")] == [[100, 500], [1, 5]]
    assert "damaged lines, which are skipped: 3" in caplog.text


def test_frames_that_were_played_again_count_as_played_last():
    run = read(write_run("run", lines=evaluations({100: 1, 200: 2, 300: 3}) + evaluations({200: 20, 400: 40})))
    assert [values.tolist() for values in run.returns("evaluation")] == [[100, 200, 400], [1, 20, 40]]


def test_without_evaluation_the_score_is_the_training_return_of_the_last_tenth():
    lines = evaluations({100: 0, 890: 1000, 950: 4, 1000: 8}, tag="train/return")
    run = read(write_run("run", None, lines=lines, changes={"recorder.episodes": 0}))
    assert (run.measure, run.score) == ("training", 6)
