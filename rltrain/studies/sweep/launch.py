"""Runs the jobs in a sweep's folder, for a new sweep and a resumed one alike."""

import copy
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobRuntime, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from rltrain.config.compose import own_hydra_state
from rltrain.config.internals import Callbacks
from rltrain.core.console import console_logging, explain, label_output, log, report_failure
from rltrain.core.errors import InputError, Interrupted, RLTrainError, RunError
from rltrain.core.scoring import score_of_run
from rltrain.runs.folder import as_typed, read_config
from rltrain.studies.executor import Allotment, Executor, Order, StopRequest, Work, drive
from rltrain.studies.launchers import executor_maker
from rltrain.studies.local import LocalExecutor, ProcessDiedError, limit_library_threads
from rltrain.studies.scheduled import ScheduledExecutor
from rltrain.studies.sweep.folder import Job, show_table
from rltrain.studies.unattended import finish_run, record_failure


class JobScore(float):
    """NaN if the job has none. An exception would make Hydra drop the jobs that are still to come."""

    exit_code = 0
    explanation = ""  # of a failure

    @classmethod
    def of(cls, job: Job, error: Exception | None = None) -> "JobScore":
        """Also shows the ``error``."""
        summary = job.summary()
        score = score_of_run(summary) if summary["status"] == "finished" else None
        made = cls(math.nan if score is None else score)
        if error is not None:
            made.exit_code, made.explanation = report_failure(error, f"Job {job} failed:\n"), explain(error)
        return made


class JobLauncher:
    def __init__(self, folder: Path, config: DictConfig, callbacks: Callbacks) -> None:
        self.folder, self.config = folder, config
        self.failures: dict[int, int] = {}  # exit codes, by job
        self.refused = False  # whether the launcher's settings turned out wrong
        self._callbacks, self._stop, self._make_executor = callbacks, StopRequest(folder), executor_maker(config)
        self.task = LauncherTask(self._stop)
        if self._make_executor is None:
            self._plugin: Any = Plugins.instance().instantiate_launcher(_context(callbacks), self.task, config)
            # It would list the jobs by what it is handed, which is only their folders.
            logging.getLogger(type(self._plugin).__module__.rpartition(".")[0]).setLevel(logging.WARNING)

    def launch(self, jobs: Sequence[Job]) -> list[JobReturn]:
        size = OmegaConf.select(self.config, "hydra.sweeper.max_batch_size") or -1
        size = size if size > 0 else max(1, len(jobs))
        with self._stop.made_by_signals():
            return [each for start in range(0, len(jobs), size) for each in self._launch(jobs[start : start + size])]

    @contextmanager
    def closing_with_table(self, jobs: Sequence[Job]) -> Iterator[None]:
        """``jobs`` may grow meanwhile."""
        try:
            yield
        except Interrupted as error:
            error.message += f" {self._how_to_go_on()}" * bool(jobs)
            raise
        finally:
            if jobs and self.folder.exists():  # it may have been moved
                show_table(self.folder, jobs)
        if self.failures:
            kind = InputError if set(self.failures.values()) == {2} else RunError
            raise kind(f"Failed jobs, each shown above: {', '.join(f'#{number}' for number in sorted(self.failures))}.")

    def _launch(self, jobs: Sequence[Job]) -> list[JobReturn]:
        returned: dict[int, JobReturn] = {}
        try:
            if self._make_executor is None:
                folders = [[job.subdir(self.folder)] for job in jobs]
                results = self._plugin.launch(folders, initial_job_idx=jobs[0].number)
                returned.update(zip((job.number for job in jobs), results, strict=True))
            else:
                with closing(self._make_executor([read_config(job.folder) for job in jobs], self._stop)) as executor:
                    drive(executor, (self._work(job, executor, returned, len(jobs)) for job in jobs), self._stop)
            for number, each in returned.items():
                if each.return_value.exit_code:
                    self.failures[number] = each.return_value.exit_code
                each.return_value = float(each.return_value)
        except Exception as error:
            if not self._stop.signal_number():  # which may end a launcher's own processes too
                if isinstance(error, InputError):
                    self.refused = True
                    raise
                cause = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0].rstrip('.')}."
                raise RunError(f"The launcher failed. {cause} {self._how_to_go_on()}") from error
        self._stop.raise_if_made()
        return [returned[job.number] for job in jobs]

    def _work(self, job: Job, executor: Executor, returned: dict[int, JobReturn], count: int) -> Work:
        if not (scheduled := isinstance(executor, ScheduledExecutor)):
            log.info(f"Job {job}")
        end = yield Order(job.folder, partial(_train_as_hydra_job, job, self.config, self._callbacks), job.env)
        status = job.summary()["status"]
        if not isinstance(end, JobReturn):
            if status == "not started" and self._stop.signal_number():
                return
            # Hydra did not see the job end, so its result is made up for here.
            score, config = _score_unreturned(job, end, self._stop), _job_config(self.config, job)
            end = _run_job(lambda _: score, config, Callbacks(), configure_logging=False)
            self._callbacks.on_job_end(config=config, job_return=end)
        elif scheduled and end.return_value.exit_code:
            with suppress(OSError):
                print(f"Job {job} failed:\n{end.return_value.explanation}", file=sys.stderr, flush=True)
        returned[job.number] = end
        if scheduled and status == "finished":
            log.info(f"Job {job} finished ({len(returned)} of {count} have ended).")

    def _how_to_go_on(self) -> str:
        return f"Continue with: rltrain resume {as_typed(self.folder)}"


@dataclass
class LauncherTask:
    """The function that Hydra's basic launcher, or a plugin that rltrain does not know, calls for each job."""

    stop: StopRequest
    sweep_pid: int = field(default_factory=os.getpid)

    def __call__(self, _config: object) -> JobScore:
        job, scores = Job.read(Path(HydraConfig.get().runtime.output_dir)), []

        def work() -> Work:
            log.info(f"Job {job}")
            end = yield Order(job.folder, partial(_train, job))
            scores.append(end if isinstance(end, JobScore) else _score_unreturned(job, end, self.stop))

        with console_logging(), closing(LocalExecutor()) as executor:
            drive(executor, [work()], self.stop)
        if not scores and os.getpid() == self.sweep_pid:  # anywhere else, the launcher would kill the jobs that save
            self.stop.raise_if_made()
        return scores[0] if scores else JobScore("nan")


def _train(job: Job, allotment: Allotment) -> JobScore:
    if allotment.cpus is not None and not allotment.scheduled:  # side by side
        label_output(f"#{job.number} ")
        limit_library_threads(allotment.cpus)
    try:
        finish_run(job.folder, allotment)
    except Exception as error:
        return JobScore.of(job, error)
    return JobScore.of(job)


def _train_as_hydra_job(job: Job, config: DictConfig, callbacks: Callbacks, allotment: Allotment) -> JobReturn:
    """With what Hydra does around a job: its callbacks, its logging, its working folder and ``HydraConfig``."""
    with own_hydra_state():
        JobRuntime().set("name", config.hydra.job.name)
        returned = _run_job(lambda _: _train(job, allotment), _job_config(config, job), callbacks)
    os.chdir(str(returned.working_dir))  # for the user's exit functions
    return returned


def _score_unreturned(job: Job, end: object, stop: StopRequest) -> JobScore:
    """For a job that was stopped, lost or killed. A scheduler loses the jobs that a stop withdraws."""
    expected = stop.signal_number() or job.summary()["status"] == "finished"
    if isinstance(end, ProcessDiedError) or (isinstance(end, RLTrainError) and not expected):
        record_failure(job.folder, end)
        return JobScore.of(job, end)
    return JobScore.of(job)


def _run_job(task: Callable[[Any], JobScore], config: DictConfig, callbacks: Callbacks, **options: Any) -> JobReturn:
    return run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", _context(callbacks), **options)


def _context(callbacks: Callbacks) -> HydraContext:
    loader: Any = _FromFolder()
    return HydraContext(loader, callbacks)


class _FromFolder:
    """Takes the place of Hydra's config loader. A job's only override is its folder."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        return _job_config(master_config, Job.read(Path(master_config.hydra.sweep.dir, *sweep_overrides)))


def _job_config(sweep_config: DictConfig, job: Job) -> DictConfig:
    hydra = copy.deepcopy(sweep_config.hydra)
    subdir = job.subdir(Path(hydra.sweep.dir))
    hydra.sweep.subdir, hydra.overrides.task, hydra.job.env_set = _literal([subdir, job.overrides, job.env])
    hydra.job.id, hydra.job.num = str(job.number), job.number
    return OmegaConf.create({"hydra": hydra, **_literal(read_config(job.folder))})


def _literal(resolved: Any) -> Any:
    """Plain data that OmegaConf will not resolve a second time."""
    return json.loads(json.dumps(resolved, default=str).replace("${", "\\\\${"))
