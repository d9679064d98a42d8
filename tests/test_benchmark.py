import shutil
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

sys.path.append(str(ROOT / "scripts"))
from benchmarks import __main__ as benchmark
from benchmarks.results import Results

ROWS = {row.name: row for row in benchmark.all_rows(quick=False)}


@pytest.fixture
def run(monkeypatch):
    """The script, on a copy of its page."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmark", *arguments])
        benchmark.main()

    for suffix in ("md", "json"):
        shutil.copy(ROOT / f"docs/benchmarks.{suffix}", ".")
    monkeypatch.setattr(benchmark, "PAGE", Path("benchmarks.md").resolve())
    return run


def measured(name, *sides):
    """What the first sides of a row reported, added to newer.json."""
    results = Results(Path("newer.json"))
    for side, result in zip(ROWS[name].sides, sides, strict=False):
        results.add(ROWS[name], side, 0, {"CPU": "another"}, [{"megabytes": 1, "seconds": 1, **result}])
    return results


def test_the_page_and_chart_show_the_committed_results(run):
    run("--redraw")
    for file in ROOT.glob("docs/benchmarks.*"):
        assert Path(file.name).read_text() == file.read_text(), "Run scripts/benchmark --publish, or --redraw."


def test_publishing_replaces_whole_rows_and_names_the_machine_of_each(run, capsys):
    kept = Results(Path("benchmarks.json")).compare(ROWS["replay_memmap"]).ratio
    measured("replay_memory", {"rate": 30}, {"rate": 10})
    measured("gpu_ppo_tensor", {"rate": 20}, {"rate": 5})
    measured("replay_memmap", {"rate": 1})
    run("--publish-from", "newer.json")

    saved = Results(Path("benchmarks.json"))
    ratios = [saved.compare(ROWS[name]).ratio for name in ("replay_memory", "gpu_ppo_tensor", "replay_memmap")]
    assert ratios == [3, 4, kept]
    assert capsys.readouterr().out.endswith("unequal work: replay_memmap\n")
    names, _, cpus, *_ = (line.split(" | ") for line in benchmark.make_tables([], saved)["machine"].splitlines())
    machines = {cpu.strip(" |"): rows.strip(" |") for cpu, rows in zip(cpus, names, strict=True)}
    assert machines["another"] == "`replay_memory`, `gpu_ppo_tensor`"


@pytest.mark.parametrize(("frames", "compared"), [(100, True), (99, False)])
def test_a_peer_with_fewer_counters_must_agree_in_those_that_it_has(frames, compared):
    ours, theirs = {"frames": 100, "critic steps": 100}, {"frames": frames}
    results = measured("sac_small", {"rate": 2, "work": ours}, {"rate": 1, "work": theirs})
    assert (results.compare(ROWS["sac_small"]) is not None) == compared


@pytest.mark.parametrize(
    ("rate", "repeated"), [(1, ["rltrain", "SBX, inline"]), (3, ["rltrain", "SBX", "SBX, inline"])]
)
def test_a_peer_that_is_measured_once_is_repeated_if_it_is_the_fastest(rate, repeated):
    results = measured("tqc", {"rate": 5}, {"rate": rate}, {"rate": 2})
    assert [side.label for _, side, _ in benchmark.turns_left([ROWS["tqc"]], 2, results)] == repeated
