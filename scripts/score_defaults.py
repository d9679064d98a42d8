"""Runs each loss with its defaults on the small Gymnasium envs that it can take, and rewrites docs/defaults.md.

A run that is in docs/defaults.json is not repeated until one of its settings changes. So the script can be stopped.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.environment import ROOT, cpu
from benchmarks.tables import fill, markdown
from scoring.results import flat_settings, write_entries
from scoring.rows import short

from rltrain.config.compose import compose_run
from rltrain.core.files import replace_text

PAGE = ROOT / "docs/defaults.md"
SEEDS = (0, 1, 2)  # tune on those from 100 up
EPISODES = 50
# The mean return that counts as solved, by env, and each loss's frames.
SOLVED = {
    "discrete": {"CartPole-v1": 475, "Acrobot-v1": -100, "LunarLander-v3": 200},
    "continuous": {"Pendulum-v1": -200, "MountainCarContinuous-v0": 90, "InvertedPendulum-v5": 950, "Reacher-v5": -5},
}
_BUDGETS = {
    "discrete": {500_000: "ppo a2c pqn", 100_000: "dqn rainbow", 30_000: "sac", 7000: "droq redq"},
    "continuous": {500_000: "ppo a2c", 12_000: "ddpg td3 td7 sac tqc crossq", 7000: "droq redq"},
}
FRAMES = {kind: {loss: n for n, losses in own.items() for loss in losses.split()} for kind, own in _BUDGETS.items()}

Results = dict[str, dict[str, Any]]


class Run(NamedTuple):
    loss: str
    env: str
    frames: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.loss} {self.env} {self.seed}"

    @property
    def row(self) -> str:
        return f"{self.loss} {self.frames}"

    @property
    def overrides(self) -> list[str]:
        measured = ["recorder.interval=0", f"recorder.episodes={EPISODES}", "logger=none", "threads=1", "device=cpu"]
        return [f"loss={self.loss}", f"env.id={self.env}", f"trainer.total_frames={self.frames}", *measured]


RUNS = [
    Run(loss, env, frames, seed)
    for seed in SEEDS
    for kind in FRAMES
    for loss, frames in FRAMES[kind].items()
    for env in SOLVED[kind]
]


@cache
def settings_of(loss: str, frames: int) -> dict[str, Any]:
    return flat_settings(compose_run(Run(loss, "any", frames, 0).overrides)[0])


def read_results(file: Path) -> Results:
    """Without the runs whose row's settings have changed. One that rltrain has gained since is no change."""
    saved = json.loads(file.read_text())
    done = (run for run in RUNS if run.name in saved)
    return {
        run.name: saved[run.name] for run in done if saved[run.row].items() <= settings_of(run.loss, run.frames).items()
    }


def write_results(file: Path, results: Results) -> None:
    """A line for each run, and one for the settings of each row."""
    entries = results | {run.row: settings_of(run.loss, run.frames) for run in RUNS if run.name in results}
    write_entries(file, dict(sorted(entries.items())))


def train(run: Run) -> dict[str, Any]:
    """A run that fails has no score."""
    with tempfile.TemporaryDirectory() as folder:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        arguments = [*run.overrides, f"seed={run.seed}", "trainer.progress=false", f"hydra.run.dir={folder}"]
        done = subprocess.run([sys.executable, "-m", "rltrain", *arguments], capture_output=True, text=True)
        after, file = resource.getrusage(resource.RUSAGE_CHILDREN), Path(folder, "summary.json")
        summary = json.loads(file.read_text()) if file.exists() else {}
    if summary.get("status") not in ("finished", "failed"):
        raise RuntimeError(f"{run.name} did not run to its end. {done.stderr}")
    return {
        "score": summary["eval_return_mean"] if summary["status"] == "finished" else None,
        "cpu_seconds": round(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, 1),
        "signs": summary.get("signs", []),
        "cpu": cpu(),
    }


def table(kind: str, results: Results) -> Iterator[list[str]]:
    yield ["`loss=`", "Frames", *(f"{env} ({score})" for env, score in SOLVED[kind].items()), "CPU time"]
    for loss, frames in FRAMES[kind].items():
        found = {env: [results.get(Run(loss, env, frames, seed).name) for seed in SEEDS] for env in SOLVED[kind]}
        cells = [", ".join(_shown(each, SOLVED[kind][env]) for each in found[env] if each) for env in found]
        seconds = [each["cpu_seconds"] for own in found.values() for each in own if each]
        time = f"{median(seconds):.0f} s" if seconds else ""
        yield [f"`{loss}`", short(frames), *(cell or "*not run*" for cell in cells), time]


def _shown(result: dict[str, Any], solved: float) -> str:
    if (score := result["score"]) is None:
        return "crashed"
    text = f"{score:z,.{1 if abs(solved) < 10 else 0}f}"
    return f"**{text}**" if score >= solved else text


def page_with(results: Results) -> str:
    return fill(PAGE.read_text(), {kind: markdown(*table(kind, results)) for kind in FRAMES})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", help="only these (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", choices=SEEDS, default=SEEDS)
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side, on one core each (default: 1)")
    options, file = parser.parse_args(), PAGE.with_suffix(".json")
    if unknown := set(options.losses).difference(*FRAMES.values()):
        parser.error(f"the table has no loss {unknown.pop()}")
    results = read_results(file)
    wanted = [run for run in RUNS if run.seed in options.seeds and run.loss in (options.losses or [run.loss])]
    pool = ProcessPoolExecutor(options.jobs)
    try:
        tasks = {pool.submit(train, run): run for run in wanted if run.name not in results}
        for task in as_completed(tasks):
            results[tasks[task].name] = task.result()
            print(f"{tasks[task].name}: {task.result()['score']}", flush=True)
            write_results(file, results)
    finally:
        pool.shutdown(cancel_futures=True)
        replace_text(PAGE, page_with(results))


if __name__ == "__main__":
    main()
