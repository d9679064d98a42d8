"""One job of a sweep, wherever its launcher runs it."""

import logging
import math
import os
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from rltrain.core.console import console_logging, explain, label_output, report_failure
from rltrain.core.errors import Interrupted
from rltrain.core.signals import StopSignals
from rltrain.studies.local import ProcessDiedError, RunningCall, interrupt
from rltrain.studies.sweep.folder import Job
from rltrain.studies.sweep.stop import StopRequest

log = logging.getLogger("rltrain")


@dataclass
class Failure:
    exit_code: int
    explanation: str

    @classmethod
    def shown(cls, job: Job, error: Exception) -> "Failure":
        return cls(report_failure(error, heading=f"Job {job} failed:\n"), explain(error))

    @classmethod
    def recorded(cls, job: Job, error: Exception) -> "Failure":
        """And shown. For one that the job's own process did not live to see."""
        from rltrain.studies.unattended import record_failure

        record_failure(job.folder, error)
        return cls.shown(job, error)


class Outcome(float):
    """A job's score, or NaN if it has none. An exception would make Hydra drop the jobs that are still to come."""

    failure: Failure | None = None

    @classmethod
    def of(cls, job: Job, failure: Failure | None) -> "Outcome":
        summary = job.summary()
        score = summary["eval_return_mean"] if summary["status"] == "finished" else None
        outcome = cls(math.nan if score is None else score)
        outcome.failure = failure
        return outcome


@dataclass
class Task:
    """The function that Hydra's launcher calls for each job."""

    stop: StopRequest
    cpus: int | None = None  # a job's share, if several run side by side
    sweep_pid: int | None = field(default_factory=os.getpid)

    def __call__(self, _config: object) -> Outcome:
        job = self._job_in(Path(HydraConfig.get().runtime.output_dir))
        if number := self.stop.signal_number():
            if os.getpid() == self.sweep_pid:  # anywhere else, the launcher would kill the jobs that are saving
                interrupt(number)
            return Outcome("nan")
        with console_logging():
            log.info(f"Job {job}")
            return Outcome.of(job, self._supervise(job))

    def _job_in(self, folder: Path) -> Job:
        return Job.read(folder)

    def _supervise(self, job: Job) -> Failure | None:
        with closing(RunningCall(partial(_work_here, job, self.cpus))) as process:
            process.wait(self.stop.signal_number)
            try:
                return process.result()
            except ProcessDiedError as error:
                return Failure.recorded(job, error)
            except Interrupted as error:
                self.stop.make(error.signal_number)
                return None


def work(job: Job, cpus: int | None, signals: StopSignals | None = None) -> Failure | None:
    from rltrain.studies.unattended import finish_run

    try:
        finish_run(job.folder, cpus, signals=signals)
    except Exception as error:
        return Failure.shown(job, error)
    return None


def _work_here(job: Job, cpus: int | None) -> Failure | None:
    if cpus is not None:
        label_output(f"#{job.number} ")
    return work(job, cpus)
