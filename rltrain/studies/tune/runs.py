"""The runs of a study, as the study sees them: it orders each, and reads how it went from its folder."""

import math
import signal
from collections.abc import Generator, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.core.console import log
from rltrain.core.errors import RunError
from rltrain.runs.folder import OUTPUT, as_typed, locked, summary_so_far, write_config
from rltrain.studies.executor import Executor, Order, StopRequest, Work, drive
from rltrain.studies.local import ProcessDiedError
from rltrain.studies.scheduled import JobLostError
from rltrain.studies.tune.training import WARNINGS, TrialPruning, read_notes, train
from rltrain.studies.unattended import record_failure


class RunScore(NamedTuple):
    score: float | None
    cause: str = ""  # of a failure


class StudyRuns:
    def __init__(self, executor: Executor, stop: StopRequest, launch_dir: str) -> None:
        self._executor, self._stop, self._launch_dir = executor, stop, launch_dir
        self._warned: set[str] = set()
        self._fault: RunError | None = None

    def do(self, works: Iterable[Work]) -> None:
        """On a signal or a fault, the runs under way save before it is raised."""
        drive(self._executor, works, self._stop)
        if self._fault:
            raise self._fault
        self._stop.raise_if_made()

    def run(
        self, config: dict[str, Any], folder: Path, pruning: TrialPruning | None = None
    ) -> Generator[Order, Any, RunScore]:
        """A step of a work. It orders nothing if the run ended before the study was last stopped."""
        if not (folder / "config.yaml").exists():
            with locked(folder):
                write_config(folder, config | {"launch_dir": self._launch_dir})
        self._pass_on_warnings(folder)  # of a run that outlived the last command
        while (result := _collect(folder)) is None:  # after a stop, the order is not taken again
            before = _last_output(folder)
            end = yield Order(folder, partial(train, folder, pruning), watch=partial(self._pass_on_warnings, folder))
            if not self._stop.signal_number():  # a scheduler kills what is slow to save, which is no fault of a setting
                self._settle(folder, end, has_begun=_last_output(folder) != before)
        return result

    def _settle(self, folder: Path, end: Any, has_begun: bool) -> None:
        if isinstance(end, ProcessDiedError):
            record_failure(folder, end)
        elif isinstance(end, JobLostError):
            if has_begun and not _is_over(folder):
                (folder / "summary.json").unlink(missing_ok=True)  # of its last save
                record_failure(folder, RunError(end.cause))
            end = f"{end.cause} Continue with: rltrain tune {as_typed(self._stop.folder)}"
        if not _is_over(folder):  # as on a full disk or a node without the folder, where every trial would fail
            self._fault = RunError(f"The run in {folder} left no result. {end}")
            self._stop.make(signal.SIGTERM)

    def _pass_on_warnings(self, folder: Path) -> None:
        """Once for each kind. Every run's ``train.log`` has its own."""
        for kind, message in read_notes(folder / WARNINGS).items():
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning(message)


def _last_output(folder: Path) -> int | None:
    return output.stat().st_mtime_ns if (output := folder / OUTPUT).exists() else None


def _is_over(folder: Path) -> bool:
    return summary_so_far(folder)["status"] in ("finished", "failed")


def _collect(folder: Path) -> RunScore | None:
    """None unless the run is over. Then only its policies stay: the replay of hundreds of runs would fill the disk."""
    if not _is_over(folder):
        return None
    for file in (*folder.glob("checkpoints/*/training.*"), *folder.glob(WARNINGS)):
        file.unlink()
    if (output := folder / OUTPUT).exists() and not output.stat().st_size:
        output.unlink()
    if (summary := summary_so_far(folder))["status"] == "failed":
        return RunScore(None, f"{summary['cause'].splitlines()[0]} (see {as_typed(folder / 'train.log')})")
    score = summary["eval_return_mean"]
    return RunScore(score) if math.isfinite(score) else RunScore(None, f"Its score is {score}.")
