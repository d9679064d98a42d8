"""Follows the jobs that a scheduler runs, and says how each ends."""

import logging
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus

from rltrain.core.errors import InputError, RunError
from rltrain.runs.folder import OUTPUT, as_typed, read_config
from rltrain.studies.sweep.folder import Job
from rltrain.studies.sweep.job import Failure, Outcome
from rltrain.studies.sweep.remote_job import RemoteTask
from rltrain.studies.sweep.stop import StopRequest

log = logging.getLogger("rltrain")

Ended = Iterator[tuple[Job, JobReturn | RunError]]  # the error says how a job was lost


class Queue(ABC):
    """One batch of jobs, at one of Hydra's launchers."""

    pause = 0.1  # seconds between two looks at it

    def __init__(self, launcher: Any, jobs: Sequence[Job]) -> None:
        from rltrain.studies.cpus import cpus_needed  # only now, since it needs torch

        self.launcher, self.jobs = launcher, jobs
        self.task: RemoteTask = launcher.task_function
        self.sweep = Path(launcher.config.hydra.sweep.dir)
        configs = [read_config(job.folder) for job in jobs]
        self.needs_gpu = any(config["device"].startswith("cuda") for config in configs)
        self._needed_cpus = cpus_needed(configs)

    @abstractmethod
    def submit(self) -> None:
        pass

    @abstractmethod
    def ended(self) -> Ended:
        """The jobs that have ended since the last call."""

    @abstractmethod
    def withdraw(self) -> None:
        """Start no more jobs. Those that run are saving."""

    @abstractmethod
    def close(self) -> None:
        """End at once whatever is left."""

    def cpus_each(self, asked: Any, setting: str, spare: int = 0) -> Any:
        """As ``asked``, or else what the job that needs the most needs, and more if there are CPUs to ``spare``."""
        if asked is None:
            return max(self._needed_cpus, spare // len(self.jobs))
        if type(asked) not in (int, float) or asked <= 0:
            raise InputError(f"{setting} must be above 0, or null for what a job needs, not {asked}.")
        if asked < self._needed_cpus:
            log.warning(f"{setting} is {asked}, but a job's threads and workers need {self._needed_cpus} CPUs.")
        return asked


def follow(queue: Queue, jobs: Sequence[Job], stop: StopRequest) -> Sequence[JobReturn]:
    returned: dict[int, JobReturn] = {}
    with closing(queue):
        queue.submit()
        log.info(f"Each job prints to its own file, such as {as_typed(jobs[0].folder / OUTPUT)}.")
        stopping = False
        while len(returned) < len(jobs):
            if not stopping and (stopping := bool(stop.signal_number())):
                log.info("The running jobs are saving, and no other starts. Repeat the signal to stop at once.")
                queue.withdraw()
            for job, end in queue.ended():
                returned[job.number] = _conclude(job, end, bool(stop.signal_number()))
                if job.summary()["status"] == "finished":
                    log.info(f"Job {job} finished ({len(returned)} of {len(jobs)} have ended).")
            time.sleep(queue.pause)
    return [returned[job.number] for job in jobs]


def _conclude(job: Job, end: JobReturn | RunError, stopping: bool) -> JobReturn:
    if isinstance(end, JobReturn) and end.status == JobStatus.COMPLETED:
        if failure := end.return_value.failure:
            with suppress(OSError):
                print(f"Job {job} failed:\n{failure.explanation}", file=sys.stderr, flush=True)
        return end
    error = end._return_value if isinstance(end, JobReturn) else end
    expected = stopping or job.summary()["status"] == "finished"
    outcome = Outcome.of(job, None if expected else Failure.recorded(job, error))
    return JobReturn(overrides=job.overrides, status=JobStatus.COMPLETED, _return_value=outcome)
