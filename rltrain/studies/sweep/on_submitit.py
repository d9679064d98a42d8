"""Hydra's submitit launchers: on Slurm, and on this machine."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn

from rltrain.core.errors import InputError, RunError, import_extra
from rltrain.core.signals import blocked
from rltrain.runs.folder import as_typed
from rltrain.studies.sweep.folder import SUBMITIT, Job
from rltrain.studies.sweep.queue import Ended, Queue

log = logging.getLogger("rltrain")

LOCAL_TARGET = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher"
SLURM_TARGET = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"

_PYTHON = f"{shlex.quote(sys.executable)} -P"  # or files in the current folder would replace libraries
_KEY = "hydra.launcher."
_SHARED = {"name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"}
_SHARED |= {"stderr_to_stdout"}  # submitit wants the executor's name before any other
_SUBMITTED = Path(SUBMITIT, "slurm_jobs")  # the ids of a sweep's latest batch


class _SubmititQueue(Queue):
    """What is submitted is the plugin's launcher, which runs the job and knows how to be requeued."""

    def __init__(self, launcher: Any, jobs: Sequence[Job]) -> None:
        super().__init__(launcher, jobs)
        self._submitit = import_extra("submitit", "submitit")
        self._open: list[tuple[Job, Any]] = []  # each with submitit's own job
        self._state = Singleton.get_state()
        self._settings = {key: value for key, value in launcher.params.items() if value is not None}
        self.task.requeue_signal = int(self._submitit.JobEnvironment._usr_sig())
        for key in ("nodes", "tasks_per_node"):
            if self._settings.get(key, 1) != 1:
                raise InputError(f"{_KEY}{key} must be 1: a job of a sweep is one learner, which each task would run.")
        keys = [*self._settings, *self._settings.get("additional_parameters", ())]
        if self.needs_gpu and not any(key.startswith(("gpus", "gres")) for key in keys):
            self._settings["gpus_per_node"] = 1

    def _executor(self, cluster: str, signal_delay: Any, **first: Any) -> Any:
        settings = {key if key in _SHARED else f"{cluster}_{key}": value for key, value in self._settings.items()}
        folder = settings.pop(f"{cluster}_submitit_folder")
        first |= {key: settings.pop(key) for key in settings.keys() & {"slurm_max_num_timeout"}}
        try:
            if settings["timeout_min"] * 60 <= signal_delay:
                raise ValueError(f"timeout_min must be longer than the {signal_delay} s that a job is given to save")
            executor = self._submitit.AutoExecutor(folder, cluster, **first)
            executor.update_parameters(**settings)
        except (AssertionError, KeyError, NameError, TypeError, ValueError) as error:
            raise InputError(f"A setting of hydra.launcher is wrong: {str(error).splitlines()[0]}.") from None
        return executor

    def _arguments(self, job: Job) -> tuple[Any, ...]:
        return [job.subdir(self.sweep)], "hydra.sweep.dir", job.number, str(job.number), self._state

    def _take(self, over: Collection[Any], lost: str) -> Ended:
        ended = [(job, each) for job, each in self._open if each in over]
        self._open = [(job, each) for job, each in self._open if each not in over]
        return ((job, self._result(submitted, lost)) for job, submitted in ended)

    def _result(self, submitted: Any, lost: str) -> JobReturn | RunError:
        if not submitted.paths.stdout.exists():
            shared = f"If it was not cancelled, check that all nodes see {submitted.paths.folder.parent}."
            return RunError(f"Job {submitted.job_id} left the queue without a log. {shared}")
        logs = f"See {as_typed(submitted.paths.folder)}, and resume the sweep to continue it."
        if not submitted.paths.result_pickle.exists():
            return RunError(f"{lost} {logs}")
        try:
            result: JobReturn = submitted.result()
        except self._submitit.core.utils.FailedJobError:
            return RunError(f"submitit could not run it. {logs}")
        return result


class LocalQueue(_SubmititQueue):
    """The local executor would start all jobs at once, so it is handed as many as fit."""

    _SIGNAL_DELAY = 30  # seconds, fixed in submitit

    def submit(self) -> None:
        from rltrain.core.devices import allowed_cpus

        cpus = allowed_cpus()
        self.task.cpus = each = self.cpus_each(self._settings.get("cpus_per_task"), f"{_KEY}cpus_per_task", cpus)
        self.task.parent_variable = "SUBMITIT_LOCAL_JOB_ID"
        self._local = self._executor("local", self._SIGNAL_DELAY, local_python=_PYTHON)
        self._waiting, self._at_once = list(self.jobs), min(len(self.jobs), max(1, cpus // each))
        log.info(f"Jobs at once: {self._at_once}. Each gets {min(each, cpus)} of the {cpus} CPUs.")

    def ended(self) -> Ended:
        yield from self._take([each for _, each in self._open if each.done()], "Its process was killed.")
        while self._waiting and self.task.stop.signal_number():
            yield self._waiting.pop(), RunError("It was withdrawn.")
        while self._waiting and len(self._open) < self._at_once:
            job = self._waiting.pop(0)
            with blocked([signal.SIGINT]):  # on Ctrl-C, submitit's controller would give the job one second to save
                self._open.append((job, self._local.submit(self.launcher, *self._arguments(job))))

    def withdraw(self) -> None:
        pass

    def close(self) -> None:
        for _, submitted in self._open:
            submitted._process.kill()  # the controller, with which the job dies
            submitted._process.wait()


class SlurmQueue(_SubmititQueue):
    """Asks ``squeue``. submitit asks ``sacct``, and waits for ever where a cluster keeps no accounts."""

    pause = 1.0

    def submit(self) -> None:
        if missing := [tool for tool in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(tool)]:
            raise InputError(
                f"Slurm's {missing[0]} is not on the PATH. Run this on the cluster's login node, or choose "
                "hydra/launcher=submitit_local."
            )
        settings = self._settings
        self.task.cpus = self.cpus_each(settings.get("cpus_per_task"), f"{_KEY}cpus_per_task")
        if "cpus_per_gpu" in settings and "cpus_per_task" not in settings:  # Slurm takes only one of the two
            self.task.cpus = None
        # The job is the batch script's own process. srun would answer Slurm's SIGTERM by killing it, unsaved.
        delay = settings.get("signal_delay_s", 0)
        warning = {"signal": f"B:{self._submitit.JobEnvironment.USR_SIG}@{delay}"}
        settings |= {"cpus_per_task": self.task.cpus, "use_srun": False}
        settings["additional_parameters"] = warning | settings.get("additional_parameters", {})
        executor = self._executor("slurm", delay, slurm_python=f"exec {_PYTHON}")
        try:
            submitted = executor.map_array(self.launcher, *zip(*map(self._arguments, self.jobs), strict=True))
        except self._submitit.core.utils.FailedJobError:  # it has shown what sbatch said
            raise InputError(f"Slurm refuses the jobs. Change {_KEY}* to suit the cluster.") from None
        self._open = list(zip(self.jobs, submitted, strict=True))
        self._id = submitted[0].job_id.partition("_")[0]
        self._since = self._asked = time.monotonic()
        self._absent: set[str] = set()
        (self.sweep / _SUBMITTED).parent.mkdir(exist_ok=True)
        (self.sweep / _SUBMITTED).write_text(self._id)
        log.info(f"Submitted to Slurm as job {self._id}. If this command is killed, the jobs go on.")

    def ended(self) -> Ended:
        gone: set[str] = set()
        # Soon after a start or a stop, and then once a minute: the controller serves the whole cluster.
        if time.monotonic() - self._asked > min(60, (self._asked - self._since) / 10):
            if self.task.stop.signal_number():  # again, since a job may just have been requeued
                _slurm("scancel", "--state=PENDING", self._id)
            queued, self._asked = _queued(), time.monotonic()
            absent = set() if queued is None else {each.job_id for _, each in self._open} - queued
            gone, self._absent = absent & self._absent, absent  # twice, which gives its result time to show up here
        over = [each for _, each in self._open if each.job_id in gone or each.paths.result_pickle.exists()]
        return self._take(over, "Slurm ended it: it was cancelled, or ran out of memory or time.")

    def withdraw(self) -> None:
        self._since = self._asked = time.monotonic()

    def close(self) -> None:
        if self._open:
            _slurm("scancel", self._id)


def require_none_in_slurm(sweep: Path) -> None:
    with suppress(FileNotFoundError):
        number = (sweep / _SUBMITTED).read_text()
        if left := [each for each in _queued() or () if each.partition("_")[0] == number]:
            raise InputError(
                f"Slurm still holds {len(left)} of this sweep's jobs. Wait for them, or end them with: scancel {number}"
            )


def _queued() -> set[str] | None:
    """The ids of the user's jobs that wait or run, or None if Slurm does not answer."""
    listed = _slurm("squeue", "--all", "--array", "--noheader", "--format=%i", f"--user={os.getuid()}")
    return None if listed is None else set(listed.split())


def _slurm(*command: str) -> str | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(command, capture_output=True, check=True, env=environment, text=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
