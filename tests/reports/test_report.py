import csv
import json
import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from rltrain.cli.main import run_command
from tests.reports.folders import evaluations, write_group, write_run
from tests.support import ROOT, read_summary, tiny

NAMES = [
    '=1+1,"a";=2',
    "</title><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    r"_$\frac$ [bold]{{ 7 * 7 }}",
    "学習 é",
]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(Path(file).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert run_command(["report", *map(str, arguments)]) == code
        out, error = capsys.readouterr()
        return error if code else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def sweep():
    write_group("sweep/fast", [100, 110, 130, 190], changes={"loss.lr": 0.1})
    write_group("sweep/slow", [-4, -3, -2, -1])
    write_run("sweep/slow/4", seed=4, status="failed", cause="The loss is NaN.")
    return "sweep"


def read_csv(file):
    with Path(file).open(newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def test_it_prints_a_table_and_writes_a_page_that_needs_nothing_else(report, sweep):
    lines = [" ".join(line.split()) for line in report(sweep).splitlines()]
    assert "loss.lr=0.1 4 120.0 100.0 to 190.0 200 best" in lines
    assert "loss.lr=0.01 4 of 5 -2.5 -4.0 to -1.0 200 100% (58-100%) worse" in lines
    assert "failed: sweep/slow/4: The loss is NaN." in lines
    page = Page("report.html")
    for text in ("loss.lr=0.1 beats loss.lr=0.01.", "100.0 to 190.0", "Frames", "Wall time (s)", "The loss is NaN."):
        assert text in page.text
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not re.search(r"https?:|@import|url\((?!#)", Path("report.html").read_text(encoding="utf-8"))


def test_json_is_all_that_is_printed_and_writes_no_page(report, sweep):
    result = report(sweep, "--json")
    assert result["envs"][0]["winner"] == "loss.lr=0.1"
    assert result["groups"][0] == {
        "env": "Toy-v0",
        "group": "loss.lr=0.1",
        "n": 4,
        "left_out": 0,
        "settings": {"loss.lr": 0.1},
        "iqm": 120,
        "low": 100,
        "high": 190,
        "mean": 132.5,
        "frames": 200,
        "seconds": 2,
    }
    (pair,) = result["comparisons"]
    assert (pair["first"], pair["probability"], pair["verdict"], pair["reason"]) == ("loss.lr=0.1", 1, "better", None)
    assert [(run["status"], run["score"]) for run in result["runs"][-2:]] == [("finished", -1), ("failed", None)]
    assert not Path("report.html").exists()


def test_the_docs_name_every_field(report, sweep):
    result = report(sweep, "--json", "--output", "t.csv") | {"curves": read_csv("t-curves.csv")}
    docs = (ROOT / "docs" / "reports.md").read_text()
    for table, rows in result.items():
        (line,) = re.findall(rf"^\| `{table}` .*", docs, re.MULTILINE)
        assert set(rows[0]) <= set(re.findall(r"`(\w+)`", line))


def test_csv_holds_the_same_figures_as_numbers(report, sweep):
    report("--output", "paper/t.csv", sweep)
    assert [float(row["iqm"]) for row in read_csv("paper/t.csv")] == [120, -2.5]
    assert [row["verdict"] for row in read_csv("paper/t-comparisons.csv")] == ["better"]
    assert len(read_csv("paper/t-runs.csv")) == 9
    ends = [row for row in read_csv("paper/t-curves.csv") if (row["axis"], row["x"]) == ("frames", "200.0")]
    assert [(row["n"], float(row["iqm"]), float(row["low"])) for row in ends] == [("4", 120, 100), ("4", -2.5, -4)]


@pytest.mark.slow
def test_every_file_is_the_same_each_time_in_any_order_of_folders(report, sweep):
    kinds = [f"--output=FOLDER/r.{kind}" for kind in ("pdf", "svg", "png", "csv")]
    report("sweep/fast", "sweep/slow", *(kind.replace("FOLDER", "a") for kind in kinds))
    report("sweep/slow", "sweep/fast", *(kind.replace("FOLDER", "b") for kind in kinds))
    report(sweep, "--output=a/r.html", "--output=b/r.html")
    first, second = ({file.name: file.read_bytes() for file in Path(folder).iterdir()} for folder in "ab")
    assert len(first) == 3 * 3 + 4 + 1
    assert first == second
    assert first["r-scores.pdf"].startswith(b"%PDF")
    assert b"/Type3" not in first["r.pdf"]
    colours = np.asarray(Image.open("a/r.png").convert("RGB"), dtype=int)
    assert (np.ptp(colours, axis=-1) > 100).mean() > 0.002


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_names_stay_text_everywhere(report):
    for number, name in enumerate(NAMES):
        changes = {"name": name, "env.id": NAMES[1], **{f"loss.{key}{name}": number for key in "abcd"}}
        write_run(f"@out/{number}", number, changes=changes)
    write_run(
        "@out/\x1b[2J\udcff", changes={"name": NAMES[0], "env.id": "-\x00\u202e"}, status="failed", cause=NAMES[2]
    )
    shown = report("@out", *(f"--output=r.{kind}" for kind in ("html", "csv", "svg", "pdf")))
    page = Page("r.html")
    drawn = ["".join(ElementTree.parse(file).getroot().itertext()) for file in ("r.svg", "r-scores.svg")]
    for text in (shown, page.text, *drawn):
        assert all(name in text for name in NAMES)
        assert not set(text) & set("\x00\x1b\u202e")
    assert not {"script", "img"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    runs = read_csv("r-runs.csv")
    assert {row["group"] for row in runs} >= {f"'{NAMES[0]}", *NAMES[1:]}
    assert all(row["folder"].startswith("'@out") for row in runs)
    assert r"'-\x00\u202e" in {row["env"] for row in runs}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("readable", [True, False])
def test_runs_with_little_to_show_still_get_every_output(report, readable):
    (write_run("out/damaged") / "config.yaml").write_text("{")
    if readable:
        write_run("out/empty", status=None, lines=[], changes={"env.id": "A", "env.kwargs.x": math.nan})
        write_run("out/going", status=None, changes={"env.id": "B"})
        write_group("out/flat", [0, 0, 0], lines=evaluations({100: 0}), changes={"env.id": "B", "loss.lr": 1})
    result = report("out", "--json", *(f"--output=r.{kind}" for kind in ("html", "csv", "svg")))
    assert [env["winner"] for env in result["envs"]] == [None, None] * readable
    assert all("inconclusive" in env["conclusion"] for env in result["envs"])
    assert "config.yaml: it is damaged." in Page("r.html").text


@pytest.mark.slow
def test_a_plateau_can_be_read_off_a_figure(report):
    report(write_run("run", -160, lines=evaluations({100: -1700, 200: -160, 300: -160})), "--output=r.svg")
    texts = [text.strip().replace("\N{MINUS SIGN}", "-") for text in ElementTree.parse("r.svg").getroot().itertext()]
    assert "loss=ppo (n=1, final score -160.0)" in texts
    ticks = [float(text) for text in texts[texts.index("Frames") + 1 : texts.index("Evaluation return")] if text]
    assert min(ticks) <= -1700
    assert -160 <= max(ticks) <= 0


@pytest.mark.slow
def test_a_crowd_of_groups_names_only_the_best_in_its_charts(report):
    for rate in range(12):
        write_run(f"out/{rate}", rate, changes={"loss.lr": rate})
    report("out", "--output=r.svg", "--output=r.html")
    drawn = "".join(ElementTree.parse("r.svg").getroot().itertext())
    assert re.findall(r"loss.lr=(\d+)", drawn) == ["11", "10", "9", "8", "7"]
    assert "7 other groups" in drawn
    assert all(f"loss.lr={rate}" in Page("r.html").text for rate in range(12))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a folder"),
        (["run", "--output", "run/config.yaml"], "ends in one of .html, .csv"),
        (["run", "--output", "run/config.yaml/r.html"], "run/config.yaml is not a folder"),
        (["run", "--output", "r.csv", "--output", "r-runs.csv"], "r-runs.csv twice"),
    ],
)
def test_wrong_input_is_explained_and_writes_nothing(report, arguments, message):
    write_run("run")
    assert message in report(*arguments, code=2)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_the_default_page_replaces_only_an_earlier_report(report):
    write_run("run")
    Path("report.html").write_text("my thesis")
    assert "--output" in report("run", code=2)
    assert Path("report.html").read_text() == "my thesis"
    report("run", "--output", "report.html")
    write_run("other", changes={"env.id": "Other-v0"})
    report("other")
    assert "Other-v0" in Page("report.html").text


def test_a_missing_extra_is_named(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install '.[report]'" in report(write_run("run"), code=2)


@pytest.mark.slow
def test_it_never_imports_torch_or_hydra(sweep):
    code = "from rltrain.cli.main import *; assert not run_command(['report', 'sweep']); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert {"torch", "hydra", "matplotlib"} & set(result.stdout.split()) == {"matplotlib"}


@pytest.mark.slow
def test_a_real_sweep(report):
    settings = ["env.id=CartPole-v1", "logger=none", "recorder.interval=64", "recorder.episodes=1", "threads=1"]
    assert run_command(["-m", *tiny("ppo", 128), *settings, "seed=0,1", "loss.lr=1e-3,1e-2"]) == 0
    result = report("outputs", "--json")
    assert {(group["group"], group["n"]) for group in result["groups"]} == {("loss.lr=0.001", 2), ("loss.lr=0.01", 2)}
    assert all(run["score"] == read_summary(run["folder"])["eval_return_mean"] for run in result["runs"])
    assert [(pair["verdict"], pair["reason"]) for pair in result["comparisons"]] == [("inconclusive", "too few seeds")]
