"""Gives each run of a study a process of its own, several at once, as a sweep does for its jobs."""

import logging
import math
import re
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.core.errors import Interrupted, RunError
from rltrain.core.signals import StopSignals
from rltrain.runs.folder import OUTPUT, as_typed, locked, summary_so_far, write_config
from rltrain.studies.local import POLL_SECONDS, ProcessDiedError, RunningCall, interrupt
from rltrain.studies.tune.job import train
from rltrain.studies.unattended import record_failure

log = logging.getLogger("rltrain")


class Order(NamedTuple):
    config: dict[str, Any]
    folder: Path
    should_stop: Callable[[int, float], bool] | None = None  # given the frames and the score of each evaluation


class Outcome(NamedTuple):
    score: float | None
    cause: str = ""  # of a failure


Work = Generator[Order, Outcome, None]  # runs in turn, each chosen when the outcome of the one before is known


class Pool:
    def __init__(self, jobs: int, cpus: int | None, launch_dir: str) -> None:
        """``cpus`` is each run's share."""
        self._jobs, self._cpus, self._launch_dir = jobs, cpus, launch_dir
        self._running: dict[_Running, Work] = {}
        self._warnings: set[str] = set()
        self._signals, self._signal_to_a_run = StopSignals(), 0

    def do(self, works: Iterable[Work]) -> None:
        """On a signal, the runs save themselves before ``Interrupted`` is raised."""
        waiting = iter(works)
        try:
            with self._signals.handled():
                while True:
                    while self._has_room() and (work := next(waiting, None)) is not None:
                        self._advance(work, None)
                    if not self._running:
                        break
                    wait([run.link for run in self._running], POLL_SECONDS)
                    for run in list(self._running):
                        self._attend(run)
        finally:
            while self._running:
                self._running.popitem()[0].close()
        if self._stop_signal():
            interrupt(self._stop_signal())

    def _stop_signal(self) -> int:
        return self._signals.received or self._signal_to_a_run

    def _has_room(self) -> bool:
        return len(self._running) < self._jobs and not self._stop_signal()

    def _advance(self, work: Work, outcome: Outcome | None) -> None:
        """Start its next run, past those that ended before the study was last stopped."""
        with suppress(StopIteration):
            order = next(work) if outcome is None else work.send(outcome)
            while (outcome := _collect(order.folder)) is not None:
                order = work.send(outcome)
            if not (order.folder / "config.yaml").exists():
                with locked(order.folder):
                    write_config(order.folder, order.config | {"launch_dir": self._launch_dir})
            self._running[_Running(order, self._cpus)] = work

    def _attend(self, run: "_Running") -> None:
        ended = run.process.has_ended()  # first, so that all it sent before its end is still read
        run.answer(self._warn)
        run.process.pass_on(self._stop_signal())
        if not ended:
            return
        try:
            cause = run.process.result()
        except Interrupted as stop:
            cause, self._signal_to_a_run = None, stop.signal_number
        except ProcessDiedError as error:
            cause = str(error)
            if not self._stop_signal():  # a scheduler kills what is slow to save, which is no fault of the setting
                record_failure(run.order.folder, error)
        work = self._running.pop(run)
        run.close()
        if not self._stop_signal():
            if (outcome := _collect(run.order.folder)) is None:  # such as on a full disk, where every trial would fail
                raise RunError(f"The run in {run.order.folder} left no result. {cause}")
            self._advance(work, outcome)

    def _warn(self, message: str) -> None:
        """Once for each kind. Every run's ``train.log`` has its own."""
        if (kind := re.sub(r"\d+", "", message)) not in self._warnings:
            self._warnings.add(kind)
            log.warning(message)


class _Running:
    def __init__(self, order: Order, cpus: int | None) -> None:
        self.order = order
        self.link, theirs = Pipe()
        with theirs:
            function = partial(train, order.folder, cpus, order.should_stop is not None, theirs.fileno())
            self.process = RunningCall(function, [theirs.fileno()])

    def answer(self, warn: Callable[[str], None]) -> None:
        with suppress(EOFError, ConnectionError):
            while self.link.poll():
                if isinstance(message := self.link.recv(), str):
                    warn(message)
                elif self.order.should_stop:
                    self.link.send(self.order.should_stop(*message))

    def close(self) -> None:
        self.process.close()
        self.link.close()


def _collect(folder: Path) -> Outcome | None:
    """None unless the run is over. Then only its policies stay: the replay of hundreds of runs would fill the disk."""
    if (summary := summary_so_far(folder))["status"] not in ("finished", "failed"):
        return None
    for file in folder.glob("checkpoints/*/training.*"):
        file.unlink()
    if (output := folder / OUTPUT).exists() and not output.stat().st_size:
        output.unlink()
    if summary["status"] == "failed":
        return Outcome(None, f"{summary['cause'].splitlines()[0]} (see {as_typed(folder / 'train.log')})")
    score = summary["eval_return_mean"]
    return Outcome(score) if math.isfinite(score) else Outcome(None, f"Its score is {score}.")
