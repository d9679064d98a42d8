"""Finds run folders and reads them, in whatever state they are."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.core.scoring import MEAN_RETURN, VALIDATION_LOSS, Goal, Metric
from rltrain.core.yaml_file import read_saved
from rltrain.reports.text import printable
from rltrain.runs.offline import is_measured_on_data

EVALUATION, TRAINING = "evaluation", "training"
FRAMES, SECONDS = "frames", "seconds"

_TAGS = {EVALUATION: MEAN_RETURN, TRAINING: "train/return"}
_OTHER = "other"  # the column of any other tag that makes a run's score
_TOTALS = (FRAMES, SECONDS, "train/updates")
_RUN_FILES = {"config.yaml", "metrics.jsonl", "summary.json", "train.log"}
_INSIDE_A_RUN = {"checkpoints", "tensorboard", "videos", "wandb"}
_LAST_PART = 0.1  # of a run, over which a training metric is averaged
_LINE = json.JSONDecoder(parse_float=str.encode)  # converting all of a line's floats would take half the time


@dataclass(eq=False)
class RunRecord:
    """What a report knows of a run, from the files in its folder."""

    folder: Path
    status: str  # only a finished run has a score
    cause: str | None = None  # why it has none
    config: dict[str, Any] = field(default_factory=dict)  # empty if unknown
    measure: str = EVALUATION  # what makes its score: one of the two kinds of return, or any other tag
    goal: Goal = "max"
    score: float | None = None
    stopped_by: str | None = None  # what ended it before its total_frames
    data_hash: str | None = None  # of its dataset's episodes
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
        x, y = self.lines[axis], self.lines[measure if measure in _TAGS else _OTHER]
        known = np.isfinite(x) & np.isfinite(y)
        return x[known], y[known]

    @property
    def is_scored_at_its_end(self) -> bool:
        """Or else by the mean over its last part."""
        return self.measure in (EVALUATION, *_TOTALS) or self.measure.startswith("eval/")

    def reached(self, axis: str) -> float:
        return float(np.nanmax(self.lines[axis], initial=0))

    def leave_out(self, status: str, cause: str) -> None:
        self.status, self.cause, self.score = status, cause, None


def read_runs(roots: Sequence[Path], tag: str | None = None, goal: Goal | None = None) -> list[RunRecord]:
    """Every run in or under the folders, once, in the order of their paths. Each is scored by its own metric and
    goal, unless those are given.
    """
    runs: dict[Path, RunRecord] = {}
    for root in roots:
        if not root.is_dir():
            raise InputError(f"{printable(root)} is not a folder. Give the folder of a run or a sweep, or one above.")
        if not (found := list(_search(root, set(), tag))):
            raise InputError(f"There is no run in or under {printable(root)}. A run's folder holds its config.yaml.")
        runs = {run.folder.resolve(): run for run in found} | runs
    ordered = [runs[folder] for folder in sorted(runs)]
    if tag is not None:
        _require_logged(tag, ordered)
    # A tag has one goal, which the runs that were trained for it know.
    lower = {own.tag for run in ordered if (own := _own_metric(run.config)).goal == "min"}
    for run in ordered:
        is_lower = _TAGS.get(run.measure, run.measure) in lower or is_measured_on_data(run.measure)
        run.goal = goal or ("min" if is_lower else "max")
    return ordered


def _own_metric(config: Mapping[str, Any]) -> Metric:
    recorder = config.get("recorder")
    metric = Metric.of(recorder) if isinstance(recorder, dict) and recorder.get("episodes") != 0 else Metric()
    has_no_returns = config.get("dataset") and config["env"].get("id") is None
    return Metric(VALIDATION_LOSS, "min") if has_no_returns and metric.tag == MEAN_RETURN else metric


def _require_logged(tag: str, runs: Sequence[RunRecord]) -> None:
    if tag == MEAN_RETURN or any(len(run.returns(tag)[0]) for run in runs):
        return
    logged = set[str]()
    for run in runs:
        with suppress(OSError):
            logged.update(re.findall(r'"([^"]+)": -?\d', (run.folder / "metrics.jsonl").read_text(errors="replace")))
    if logged:  # or else none has written a line yet
        hint = suggest(tag, logged)
        choices = f" Choose from: {', '.join(sorted(logged))}." * hint.startswith("Did")
        raise InputError(printable(f"No run has logged a number for --metric {tag}. {hint}{choices}"))


def _search(folder: Path, seen: set[Path], tag: str | None) -> Iterator[RunRecord]:
    if (real := folder.resolve()) in seen:  # links may form a circle
        return
    seen.add(real)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        yield RunRecord(folder, "unreadable", f"{error.strerror}.")
        return
    if run := _read_run(folder, {entry.name for entry in entries} & _RUN_FILES, tag):
        yield run
    for entry in entries:
        if os.path.isdir(entry) and not entry.name.startswith(".") and not (run and entry.name in _INSIDE_A_RUN):  # noqa: PTH112
            yield from _search(folder / entry.name, seen, tag)


def _read_run(folder: Path, files: set[str], tag: str | None) -> RunRecord | None:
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
        if (tag := tag or _own_metric(config).tag) != MEAN_RETURN:
            run.measure = tag
        elif isinstance(recorder := config.get("recorder"), dict) and recorder.get("episodes") == 0:
            run.measure = TRAINING
        summary = None
        if "summary.json" in files:  # before the metrics, which are then whole if the run has just finished
            summary = json.loads((file := folder / "summary.json").read_bytes())
            run.leave_out(str(summary["status"]), str(summary.get("cause") or "It gave no cause."))
            run.data_hash = summary.get("dataset") and str(summary["dataset"])
        if "metrics.jsonl" in files:
            run.lines = _read_metrics(file := folder / "metrics.jsonl", tag)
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
    if run.measure not in _TAGS:
        if (final := _final_value(run)) is None:
            run.leave_out("unscored", f"It has no final value of {run.measure}.")
            return
        score = final
    elif run.measure == EVALUATION and last_evaluation is not None:
        score = _number(last_evaluation)
    elif run.measure == EVALUATION and len(run.returns(EVALUATION)[0]):
        score = math.nan  # an earlier evaluation is no final score
    else:
        run.measure = TRAINING
        if not len(run.returns(TRAINING)[0]):
            run.leave_out("unscored", "It was not evaluated, and no training episode ended.")
            return
        score = _closing_mean(run)
    if math.isfinite(score):
        run.score, run.cause = score, None
    else:
        run.leave_out("failed", "Its final score is not a finite number.")


def _final_value(run: RunRecord) -> float | None:
    frames, values = run.returns(run.measure)
    if not len(frames):
        return None
    if run.measure.startswith("eval/"):  # an earlier evaluation is no final score
        last = max(run.returns(EVALUATION)[0], default=run.reached(FRAMES))
        return float(values[-1]) if frames[-1] >= last else None
    return float(values[-1]) if run.is_scored_at_its_end else _closing_mean(run)


def _closing_mean(run: RunRecord) -> float:
    frames, values = run.returns(run.measure)
    return float(values[frames >= min(frames[-1], (1 - _LAST_PART) * run.reached(FRAMES))].mean())


def _read_metrics(file: Path, other: str) -> np.ndarray:
    rows: list[tuple[float, ...]] = []
    damaged, tags = 0, (FRAMES, SECONDS, *_TAGS.values(), other)
    with file.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            try:
                values = _LINE.decode(line)
                row = tuple([_number(values.get(tag)) for tag in tags])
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
    return np.array(rows, dtype=[(name, float) for name in (FRAMES, SECONDS, *_TAGS, _OTHER)])


def _number(value: Any) -> float:
    return float(value) if isinstance(value, (bytes, float, int)) else math.nan
