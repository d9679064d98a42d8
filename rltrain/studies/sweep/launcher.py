"""Hands the jobs in a sweep's folder to one of Hydra's launchers, for a new sweep and a resumed one alike."""

import copy
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from rltrain.config.internals import Callbacks
from rltrain.core.errors import InputError, Interrupted, RunError
from rltrain.runs.folder import as_typed, read_config
from rltrain.studies.local import interrupt
from rltrain.studies.sweep import on_ray, on_submitit, side_by_side
from rltrain.studies.sweep.folder import Job
from rltrain.studies.sweep.job import Task
from rltrain.studies.sweep.queue import Queue, follow
from rltrain.studies.sweep.remote_job import RemoteTask
from rltrain.studies.sweep.stop import StopRequest
from rltrain.studies.sweep.table import show_table

# Their own launch would hide the jobs until the last has ended, drop all at the first that is lost, and cancel none.
_QUEUES: dict[str, Callable[[Any, Sequence[Job]], Queue]] = {
    on_ray.TARGET: on_ray.RayQueue,
    on_submitit.LOCAL_TARGET: on_submitit.LocalQueue,
    on_submitit.SLURM_TARGET: on_submitit.SlurmQueue,
}


class JobLauncher:
    def __init__(self, folder: Path, config: DictConfig, callbacks: Callbacks) -> None:
        self.folder, self.config = folder, config
        self.failures: dict[int, int] = {}  # exit codes, by job
        self.refused = False  # whether the launcher's settings turned out wrong
        target = OmegaConf.select(config, "hydra.launcher._target_")
        if target == on_ray.AWS_TARGET:
            raise InputError(on_ray.AWS_REFUSAL)
        self._on_joblib, self._queue = target == side_by_side.TARGET, _QUEUES.get(target)
        self.task = (RemoteTask if self._queue else Task)(StopRequest(folder))
        if self._on_joblib:
            side_by_side.check_count(config.hydra.launcher.n_jobs)
        loader: Any = _FromFolder()
        self._launcher: Any = Plugins.instance().instantiate_launcher(
            HydraContext(loader, callbacks), self.task, config
        )
        # It would list the jobs by what it is handed, which is only their folders.
        logging.getLogger(type(self._launcher).__module__.rpartition(".")[0]).setLevel(logging.WARNING)

    def launch(self, jobs: Sequence[Job]) -> list[JobReturn]:
        size = OmegaConf.select(self.config, "hydra.sweeper.max_batch_size") or -1
        size = size if size > 0 else max(1, len(jobs))
        with self.task.stop.made_by_signals():
            return [each for start in range(0, len(jobs), size) for each in self._launch(jobs[start : start + size])]

    def _launch(self, jobs: Sequence[Job]) -> Sequence[JobReturn]:
        if self._on_joblib:
            self.task.cpus = side_by_side.fit_to_jobs(self._launcher.joblib, self.config.hydra.launcher.n_jobs, jobs)
        try:
            if self._queue:
                returned = follow(self._queue(self._launcher, jobs), jobs, self.task.stop)
            else:
                folders = [[job.subdir(self.folder)] for job in jobs]
                returned = self._launcher.launch(folders, initial_job_idx=jobs[0].number)
            for job, each in zip(jobs, returned, strict=True):
                if failure := each.return_value.failure:
                    self.failures[job.number] = failure.exit_code
                each.return_value = float(each.return_value)
        except Exception as error:
            if not self.task.stop.signal_number():  # which may end a launcher's own processes too
                if isinstance(error, InputError):
                    self.refused = True
                    raise
                cause = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0].rstrip('.')}."
                raise RunError(f"The launcher failed. {cause} {self._how_to_go_on()}") from error
        if number := self.task.stop.signal_number():
            interrupt(number)
        return returned

    @contextmanager
    def closing_with_table(self, jobs: Sequence[Job]) -> Iterator[None]:
        """``jobs`` may grow meanwhile."""
        try:
            yield
        except Interrupted as error:
            error.message += f" {self._how_to_go_on()}" * bool(jobs)
            raise
        finally:
            if self._on_joblib:
                side_by_side.end_workers()
            if jobs:
                show_table(self.folder, jobs)
        if self.failures:
            kind = InputError if set(self.failures.values()) == {2} else RunError
            raise kind(f"Failed jobs, each shown above: {', '.join(f'#{number}' for number in self.failures)}.")

    def _how_to_go_on(self) -> str:
        return f"Continue with: rltrain resume {as_typed(self.folder)}"


class _FromFolder:
    """Takes the place of Hydra's config loader. A job's only override is its folder."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        hydra, (subdir,) = copy.deepcopy(master_config.hydra), sweep_overrides
        job = Job.read(Path(hydra.sweep.dir, subdir))
        hydra.sweep.subdir, hydra.overrides.task, hydra.job.env_set = _literal([subdir, job.overrides, job.env])
        return OmegaConf.create({"hydra": hydra, **_literal(read_config(job.folder))})


def _literal(resolved: Any) -> Any:
    """Plain data that OmegaConf will not resolve a second time."""
    return json.loads(json.dumps(resolved, default=str).replace("${", "\\\\${"))
