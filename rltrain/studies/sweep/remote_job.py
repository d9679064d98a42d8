"""A job under a scheduler, which may take its machine away at any time and start it again later."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rltrain.core.errors import InputError, Interrupted, RunError
from rltrain.core.signals import STOP_SIGNALS, StopSignals, blocked
from rltrain.runs.folder import OUTPUT
from rltrain.studies.local import POLL_SECONDS, ProcessDiedError, RunningCall, die_with
from rltrain.studies.sweep.folder import Job
from rltrain.studies.sweep.job import Failure, Task, work

log = logging.getLogger("rltrain")

_KILL_WAIT = 60.0  # seconds after a SIGTERM in which a job expects to be killed. Slurm's default is 30


@dataclass
class RemoteTask(Task):
    """A SIGTERM comes from the scheduler and is meant for this job alone, so it does not stop the sweep."""

    sweep_pid: int | None = None
    requeue_signal: int | None = None  # submitit's. Its handler requeues at once, so it is held back for the save
    parent_variable: str | None = None  # in the environment, with the id of a process that the job must not outlive

    def _job_in(self, folder: Path) -> Job:
        if not (folder / "job.json").exists():
            raise InputError(
                f"{socket.gethostname()} does not see {folder}. Set hydra.sweep.dir to a folder that all nodes share."
            )
        return Job.read(folder)

    def _supervise(self, job: Job) -> Failure | None:
        if self.parent_variable:
            die_with(int(os.environ[self.parent_variable]))
        while True:
            with _noted([*STOP_SIGNALS, *self._held_back()]) as heard:
                ended = self._attempt(job, heard)
                if job.summary()["status"] == "finished":
                    return None
                if not heard:  # or else even a failure may be the signal's doing, as when it ended a simulator
                    return Failure.recorded(job, ended) if isinstance(ended, ProcessDiedError) else ended
                self._wait_to_be_killed(heard)
            if signal.SIGINT in heard and not self.stop.signal_number():
                self.stop.make(signal.SIGINT)
            if self.stop.signal_number():
                return None
            if self.requeue_signal in heard:
                return self._requeue(job)
            log.info("The scheduler has not ended this job after its SIGTERM, so it trains on.")

    def _held_back(self) -> list[int]:
        return [self.requeue_signal] if self.requeue_signal else []

    def _attempt(self, job: Job, heard: set[int]) -> Failure | ProcessDiedError | None:
        def stop_signal() -> int | None:
            own = signal.SIGINT if signal.SIGINT in heard else signal.SIGTERM if heard else None
            return self.stop.signal_number() or own

        with blocked(self._held_back()):  # if it were sent to all of the job's processes, it would kill them
            process = RunningCall(partial(_work, job, self.cpus), fresh=True)
        with closing(process):
            process.wait(stop_signal)
            try:
                return process.result()
            except ProcessDiedError as error:
                return error
            except Interrupted as error:
                heard.add(error.signal_number)
                return None

    def _wait_to_be_killed(self, heard: set[int]) -> None:
        """Only the scheduler knows whether it has cancelled the job or will requeue it, and a return would end both."""
        deadline = time.monotonic() + _KILL_WAIT
        while heard == {signal.SIGTERM} and not self.stop.signal_number() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _requeue(self, job: Job) -> Failure:
        """Returns only if the job has had all its time."""
        from submitit.core.utils import UncompletedJobError

        assert self.requeue_signal is not None
        try:
            signal.raise_signal(self.requeue_signal)
        except UncompletedJobError:
            fix = "It has saved. Resume the sweep, perhaps with a larger hydra.launcher.timeout_min."
            return Failure.shown(job, RunError(f"It has reached its time limit too often to be requeued. {fix}"))
        except subprocess.SubprocessError as error:  # Slurm may be requeueing it already, so it gives no result
            log.warning(error)
        sys.exit(1)


def _work(job: Job, cpus: int | None) -> Failure | None:
    with (job.folder / OUTPUT).open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    return work(job, cpus, StopSignals(_announce, patient=True))


def _announce(_received: signal.Signals) -> None:
    with suppress(OSError):
        os.write(2, b"Asked to stop: saving after this iteration.\n")


@contextmanager
def _noted(numbers: Sequence[int]) -> Iterator[set[int]]:
    heard: set[int] = set()
    before = {number: signal.signal(number, lambda number, _: heard.add(number)) for number in numbers}
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: one that was set from C
