"""Trains runs through the real command, and turns each finished folder into a result."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from datetime import date
from importlib.metadata import version
from pathlib import Path

from benchmarks.environment import ROOT, commit, cpu

from rltrain.core.files import replace_text
from rltrain.runs.folder import read_config
from scoring.results import Result, Results, Run

RLTRAIN = [sys.executable, "-m", "rltrain"]


class TrainingError(Exception):
    pass


class Training:
    def __init__(self, outputs: Path, results: Results) -> None:
        self.outputs, self.results = outputs, results
        self.stopped_by: int | None = None
        self._processes: set[int] = set()

    def train(self, runs: list[Run], jobs: int) -> list[str]:
        """Returns the faults. One of them does not cost the other runs their results."""
        for run in runs:
            folder = self.outputs / run.name
            if (folder / "config.yaml").exists() and (changed := self.results.changes(run, read_config(folder))):
                print(f"{run.name}: {', '.join(changed)} changed, so it starts anew")
                self.forget(run)
        faults = []
        with self._passing_signals_on(), ThreadPoolExecutor(jobs) as pool:
            for task in as_completed([pool.submit(self._finish, run) for run in runs]):
                if fault := task.exception():
                    print(fault, flush=True)
                    faults.append(str(fault).splitlines()[0])
        return faults

    def forget(self, run: Run) -> None:
        self.results.file(run).unlink(missing_ok=True)
        if (folder := self.outputs / run.name).exists():
            aside = folder.rename(folder.with_name(f"{run.name}-{time.strftime('%Y-%m-%d_%H-%M-%S')}"))
            print(f"{run.name}: the earlier run is now in {aside}")

    def _finish(self, run: Run) -> None:
        folder = self.outputs / run.name
        if self.stopped_by:
            return
        if not _is_finished(folder):
            self._sit(run, folder)
        if _is_finished(folder):
            result = _read_result(folder)
            self.results.add(run, result)
            print(f"{run.name}: scored {result['score']:,.0f} in {result['seconds'] / 60:.1f} min", flush=True)
        elif not self.stopped_by:
            said = (folder / "console.log").read_text().splitlines()[-15:]
            raise TrainingError("\n    ".join([f"{run.name} did not finish. Its folder is {folder}.", *said]))

    def _sit(self, run: Run, folder: Path) -> None:
        """One sitting: from the start or the last checkpoint, until the end or a stop."""
        begun = (folder / "config.yaml").exists()
        print(f"{run.name}: {'resuming' if begun else 'starting'}", flush=True)
        arguments = ["resume", str(folder)] if begun else [*run.overrides, f"hydra.run.dir='{folder}'"]
        folder.mkdir(parents=True, exist_ok=True)
        with _sitting(folder) as sitting, (folder / "console.log").open("a") as log:
            # In a group of its own, or Ctrl-C would reach it twice, which means "stop without saving".
            process = subprocess.Popen([*RLTRAIN, *arguments], cwd=ROOT, stdout=log, stderr=log, process_group=0)
            self._processes.add(process.pid)
            if self.stopped_by:
                process.terminate()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            self._processes.remove(process.pid)
            sitting["cpu_seconds"] = round(usage.ru_utime + usage.ru_stime, 1)

    @contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        def stop(number: int, frame: object) -> None:
            if not self.stopped_by:
                self.stopped_by = number
                for process in list(self._processes):
                    os.kill(process, signal.SIGTERM)

        heeded = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
        before = {each: signal.signal(each, stop) for each in heeded if signal.getsignal(each) != signal.SIG_IGN}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def _sitting(folder: Path) -> Iterator[dict]:
    """Its entry is written first, so that one whose end this script never saw keeps an unknown CPU time."""
    file = folder / "sittings.json"
    edited = subprocess.run(["git", "status", "--porcelain", "rltrain"], cwd=ROOT, capture_output=True).stdout
    sitting = {
        "commit": commit() + " with edits" * bool(edited),
        "date": date.today().isoformat(),
        "cpu": cpu(),
        "cpu_seconds": None,
    }
    sittings = [*(json.loads(file.read_text()) if file.exists() else []), sitting]
    replace_text(file, json.dumps(sittings))
    yield sitting
    replace_text(file, json.dumps(sittings))


def _is_finished(folder: Path) -> bool:
    summary = folder / "summary.json"
    return summary.exists() and json.loads(summary.read_text())["status"] == "finished"


def _read_result(folder: Path) -> Result:
    summary = json.loads((folder / "summary.json").read_text())
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    evaluations = [line for line in metrics if "eval/return_mean" in line]
    return {
        "score": summary["eval_return_mean"],  # of the final policy
        "frames": summary["frames"],
        "seconds": round(metrics[-1]["seconds"], 1),
        "sittings": json.loads((folder / "sittings.json").read_text()),
        "versions": summary["versions"] | {"mujoco": version("mujoco")},
        "curve": [
            [line["frames"], round(line["seconds"], 1), round(line["eval/return_mean"], 1)] for line in evaluations
        ],
        "config": {key: value for key, value in read_config(folder).items() if key != "launch_dir"},
    }
