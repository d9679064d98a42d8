"""Finds run folders and reads them, in whatever state they are."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.yaml_file import read_saved
from rltrain.reports.text import printable

EVALUATION, TRAINING = "evaluation", "training"
FRAMES, SECONDS = "frames", "seconds"

_TAGS = {EVALUATION: "eval/return_mean", TRAINING: "train/return"}
_RUN_FILES = {"config.yaml", "metrics.jsonl", "summary.json", "train.log"}
_INSIDE_A_RUN = {"checkpoints", "tensorboard", "videos", "wandb"}
_LAST_PART = 0.1  # of a run without evaluation, whose training returns make its score
_LINE = json.JSONDecoder(parse_float=str.encode)  # converting all of a line's floats would take half the time


@dataclass(eq=False)
class RunRecord:
    """What a report knows of a run, from the files in its folder."""

    folder: Path
    status: str  # only a finished run has a score
    cause: str | None = None  # why it has none
    config: dict[str, Any] = field(default_factory=dict)  # empty if unknown
    measure: str = EVALUATION  # which returns make its score
    score: float | None = None
    stopped_by: str | None = None  # what ended it before its total_frames
    lines: np.ndarray = field(default_factory=lambda: _table([]))

    @property
    def seed(self) -> int | None:
        return seed if isinstance(seed := self.config.get("seed"), int) else None

    @property
    def in_a_search(self) -> bool:
        """Whether it belongs to a trial of ``rltrain tune``."""
        trials = self.folder.resolve().parent.parent
        return trials.name == "trials" and (trials.parent / "study.db").is_file()

    def returns(self, measure: str, axis: str = FRAMES) -> tuple[np.ndarray, np.ndarray]:
        """The learning curve, as x and y."""
        x, y = self.lines[axis], self.lines[measure]
        known = np.isfinite(x) & np.isfinite(y)
        return x[known], y[known]

    def reached(self, axis: str) -> float:
        return float(np.nanmax(self.lines[axis], initial=0))

    def leave_out(self, status: str, cause: str) -> None:
        self.status, self.cause, self.score = status, cause, None


def read_runs(roots: Sequence[Path]) -> list[RunRecord]:
    """Every run in or under the folders, once, in the order of their paths."""
    runs: dict[Path, RunRecord] = {}
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{printable(root)} is not a folder. Give the folder of a run or a sweep, or one above.")
        if not (found := list(_search(root, set()))):
            raise InputError(f"There is no run in or under {printable(root)}. A run's folder holds its config.yaml.")
        runs = {run.folder.resolve(): run for run in found} | runs
    return [runs[folder] for folder in sorted(runs)]


def _search(folder: Path, seen: set[Path]) -> Iterator[RunRecord]:
    if (real := folder.resolve()) in seen:  # links may form a circle
        return
    seen.add(real)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        yield RunRecord(folder, "unreadable", f"{error.strerror}.")
        return
    if run := _read_run(folder, {entry.name for entry in entries} & _RUN_FILES):
        yield run
    for entry in entries:
        if os.path.isdir(entry) and not entry.name.startswith(".") and not (run and entry.name in _INSIDE_A_RUN):  # noqa: PTH112
            yield from _search(folder / entry.name, seen)


def _read_run(folder: Path, files: set[str]) -> RunRecord | None:
    if not files:
        return None
    run = RunRecord(folder, "unfinished", "It is still going, or it was killed.")
    if files == {"config.yaml"}:
        run.leave_out("pending", "It has not started.")
    file = folder / "config.yaml"
    try:
        config = read_saved(file)
        json.dumps(config, default=str)  # refuses what holds itself
        if not isinstance(config["env"], dict) or "seed" not in config:
            raise ValueError
        if files == {"config.yaml"} and "launch_dir" not in config:  # a file to compose from
            return None
        run.config = config
        if isinstance(recorder := config.get("recorder"), dict) and recorder.get("episodes") == 0:
            run.measure = TRAINING
        summary = None
        if "summary.json" in files:  # before the metrics, which are then whole if the run has just finished
            summary = json.loads((file := folder / "summary.json").read_bytes())
            run.leave_out(str(summary["status"]), str(summary.get("cause") or "It gave no cause."))
        if "metrics.jsonl" in files:
            run.lines = _read_metrics(file := folder / "metrics.jsonl")
    except (OSError, ValueError, TypeError, KeyError, RecursionError, InputError, yaml.YAMLError) as error:
        if len(files) == 1 and not run.config:  # another program's file of the same name
            return None
        run.leave_out("unreadable", f"{file.name}: {getattr(error, 'strerror', None) or 'it is damaged'}.")
        return run
    if summary and summary.get("stopped_by") == "pruning":
        run.leave_out("pruned", "Its study stopped it for scoring below other trials.")
    elif summary and run.status == "finished":
        run.stopped_by = None if (stop := summary.get("stopped_by")) in (None, "total_frames") else str(stop)
        _score(run, summary.get("eval_return_mean"))
    return run


def _score(run: RunRecord, last_evaluation: Any) -> None:
    if run.measure == EVALUATION and last_evaluation is not None:
        score = _number(last_evaluation)
    elif run.measure == EVALUATION and len(run.returns(EVALUATION)[0]):
        score = math.nan  # an earlier evaluation is no final score
    else:
        run.measure = TRAINING
        frames, returns = run.returns(TRAINING)
        if not len(frames):
            run.leave_out("unscored", "It was not evaluated, and no training episode ended.")
            return
        score = float(returns[frames >= min(frames[-1], (1 - _LAST_PART) * run.reached(FRAMES))].mean())
    if math.isfinite(score):
        run.score, run.cause = score, None
    else:
        run.leave_out("failed", "Its final score is not a finite number.")


def _read_metrics(file: Path) -> np.ndarray:
    rows: list[tuple[float, ...]] = []
    damaged = 0
    with file.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            try:
                values = _LINE.decode(line)
                row = tuple([_number(values.get(tag)) for tag in (FRAMES, SECONDS, *_TAGS.values())])
            except (ValueError, AttributeError, OverflowError, RecursionError):
                damaged += line.endswith("\n") and not line.isspace()  # the last line may still be on its way
                continue
            while rows and rows[-1][0] >= row[0]:  # frames that were played again
                rows.pop()
            if math.isfinite(row[0]):
                rows.append(row)
    if damaged:
        log.warning(f"{printable(file)} has damaged lines, which are skipped: {damaged}.")
    return _table(rows)


def _table(rows: Sequence[tuple[float, ...]]) -> np.ndarray:
    return np.array(rows, dtype=[(name, float) for name in (FRAMES, SECONDS, *_TAGS)])


def _number(value: Any) -> float:
    return float(value) if isinstance(value, (bytes, float, int)) else math.nan
