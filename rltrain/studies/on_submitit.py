"""Runs through submitit, on Slurm or on this machine. Only the settings come from Hydra's submitit launchers."""

import ctypes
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

from rltrain.core.console import log
from rltrain.core.errors import InputError, import_extra
from rltrain.core.signals import blocked
from rltrain.runs.folder import as_typed
from rltrain.studies.executor import Ends, Order, StopRequest
from rltrain.studies.local import Config, local_cpus
from rltrain.studies.scheduled import VISIBLE_GPUS, JobLostError, ScheduledCall, ScheduledExecutor

SUBMITIT = ".submitit"

_PYTHON = f"{shlex.quote(sys.executable)} -P"  # or files in the current folder would replace libraries
_KEY = "hydra.launcher."
_SHARED = {"name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"}
_SHARED |= {"stderr_to_stdout"}  # submitit wants the executor's name before any other
_SUBMITTED = Path(SUBMITIT, "slurm_jobs")  # the ids of the jobs and arrays that were open at the last submission
_PR_SET_PDEATHSIG = 1


class _SubmititCall(ScheduledCall):
    def __call__(self) -> Any:
        import submitit

        job = submitit.JobEnvironment()
        self.requeue_signal = int(job._usr_sig())
        if job.cluster == "local":  # the job's id is that of its controller, which it must not outlive
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != int(job.job_id):
                os._exit(1)
        return super().__call__()

    def checkpoint(self) -> Any:
        """What submitit requeues."""
        return import_extra("submitit", "submitit").helpers.DelayedSubmission(self)

    def requeue(self) -> JobLostError:
        from submitit.core.utils import UncompletedJobError

        assert self.requeue_signal is not None
        try:
            signal.raise_signal(self.requeue_signal)
        except UncompletedJobError:
            remedy = f"It has saved. Resume the sweep, perhaps with a larger {_KEY}timeout_min."
            return JobLostError("It has reached its time limit too often to be requeued.", remedy)
        except subprocess.SubprocessError as error:  # Slurm may be requeueing it already, so it gives no result
            log.warning(error)
        sys.exit(1)


class _SubmititExecutor(ScheduledExecutor):
    def __init__(self, settings: dict[str, Any], configs: Sequence[Config], stop: StopRequest) -> None:
        super().__init__(settings, configs, stop)
        self._submitit = import_extra("submitit", "submitit")
        self._open: dict[Path, Any] = {}  # submitit's jobs, by their folders
        for key in ("nodes", "tasks_per_node"):
            if self.settings.get(key, 1) != 1:
                raise InputError(f"{_KEY}{key} must be 1: a job of a sweep is one learner, which each task would run.")
        exported = {name[7:].lower(): value for name, value in os.environ.items() if name.startswith("SBATCH_")}
        given = exported | self.settings | self.settings.get("additional_parameters", {})
        if gpus := [value for key, value in given.items() if key.startswith(("gpus", "gres"))]:
            self.asks_for_gpu = any(gpus)
        elif self.asks_for_gpu:
            self.settings["gpus_per_node"] = 1

    def _submit(self, orders: Sequence[Order], cpus: int | None, cluster: str, signal_delay: Any, python: str) -> None:
        settings = {key if key in _SHARED else f"{cluster}_{key}": value for key, value in self.settings.items()}
        folder = settings.pop(f"{cluster}_submitit_folder")
        first = {key: settings.pop(key) for key in settings.keys() & {"slurm_max_num_timeout"}}
        try:
            if settings["timeout_min"] * 60 <= signal_delay:
                raise ValueError(f"timeout_min must be longer than the {signal_delay} s that a job is given to save")
            executor = self._submitit.AutoExecutor(folder, cluster, **first, **{f"{cluster}_python": python})
            executor.update_parameters(**settings)
        except (AssertionError, KeyError, NameError, TypeError, ValueError) as error:
            raise InputError(f"A setting of hydra.launcher is wrong: {str(error).splitlines()[0]}.") from None
        jobs = executor.submit_array([_SubmititCall(order, cpus, self.stop_request) for order in orders])
        self._open.update(zip((order.folder for order in orders), jobs, strict=True))

    def _take(self, folders: Collection[Path], lost: str) -> Ends:
        return ((folder, self._end_of(self._open.pop(folder), lost)) for folder in folders)

    def _end_of(self, job: Any, lost: str) -> Any:
        if not job.paths.stdout.exists():
            shared = f"If it was not cancelled, check that all nodes see {job.paths.folder.parent}."
            return JobLostError(f"Job {job.job_id} left the queue without a log. {shared}")
        logs = f"See {as_typed(job.paths.folder)}, and resume the sweep to continue it."
        if not job.paths.result_pickle.exists():
            return JobLostError(lost, logs)
        try:
            return job.result()
        except self._submitit.core.utils.FailedJobError:
            return JobLostError("submitit could not run it.", logs)


class LocalSubmititExecutor(_SubmititExecutor):
    _SIGNAL_DELAY = 30  # seconds, fixed in submitit

    def __init__(self, settings: dict[str, Any], configs: Sequence[Config], stop: StopRequest) -> None:
        super().__init__(settings, configs, stop)
        cpus = local_cpus()
        self._cpus = self.cpus_each(self.settings.get("cpus_per_task"), f"{_KEY}cpus_per_task", cpus)
        self.at_once = min(self.at_once, max(1, cpus // self._cpus))  # submitit would start all at once
        log.info(f"Jobs at once: {self.at_once}. Each gets {min(self._cpus, cpus)} of the {cpus} CPUs.")

    def enqueue(self, orders: Sequence[Order]) -> None:
        import torch

        # submitit would show every job the first GPU alone.
        gpus = os.environ.get(VISIBLE_GPUS, ",".join(map(str, range(torch.cuda.device_count()))))
        orders = [order._replace(environment={VISIBLE_GPUS: gpus, **order.environment}) for order in orders]
        with blocked([signal.SIGINT, signal.SIGHUP]):  # submitit's controller would leave the job no time to save
            self._submit(orders, self._cpus, "local", self._SIGNAL_DELAY, _PYTHON)

    def poll(self) -> Ends:
        return self._take([folder for folder, job in self._open.items() if job.done()], "Its process was killed.")

    def close(self) -> None:
        for job in self._open.values():
            job._process.kill()  # the controller, with which the job dies
            job._process.wait()


class SlurmExecutor(_SubmititExecutor):
    """Asks ``squeue``. submitit asks ``sacct``, and waits for ever where a cluster keeps no accounts."""

    pause = 1.0

    def __init__(self, settings: dict[str, Any], configs: Sequence[Config], stop: StopRequest) -> None:
        super().__init__(settings, configs, stop)
        if missing := [tool for tool in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(tool)]:
            raise InputError(
                f"Slurm's {missing[0]} is not on the PATH. Run this on the cluster's login node, or choose "
                "hydra/launcher=submitit_local."
            )
        settings = self.settings
        cpus = self.cpus_each(settings.get("cpus_per_task"), f"{_KEY}cpus_per_task")
        if "cpus_per_gpu" in settings and "cpus_per_task" not in settings:  # Slurm takes only one of the two
            cpus = None
        # The job is the batch script's own process. srun would answer Slurm's SIGTERM by killing it, unsaved.
        self._delay = settings.get("signal_delay_s", 0)
        warning = {"signal": f"B:{self._submitit.JobEnvironment.USR_SIG}@{self._delay}"}
        settings |= {"cpus_per_task": cpus, "use_srun": False}
        settings["additional_parameters"] = warning | settings.get("additional_parameters", {})
        self._since = self._asked = time.monotonic()
        self._absent: set[str] = set()

    def enqueue(self, orders: Sequence[Order]) -> None:
        try:
            self._submit(orders, self.settings["cpus_per_task"], "slurm", self._delay, f"exec {_PYTHON}")
        except self._submitit.core.utils.FailedJobError:  # it has shown what sbatch said
            raise InputError(f"Slurm refuses the jobs. Change {_KEY}* to suit the cluster.") from None
        (self.stop_request.folder / SUBMITIT).mkdir(exist_ok=True)
        (self.stop_request.folder / _SUBMITTED).write_text(ids := " ".join(self._ids()))
        if not self.has_begun:
            self._since = self._asked = time.monotonic()
            log.info(f"Submitted to Slurm as job {ids}. If this command is killed, the jobs go on.")

    def poll(self) -> Ends:
        gone: set[str] = set()
        # Soon after the start or a stop, and then once a minute: the controller serves the whole cluster.
        if time.monotonic() - self._asked > min(60, (self._asked - self._since) / 10):
            if self.is_stopping:  # again, since a job may just have been requeued
                _slurm("scancel", "--state=PENDING", *self._ids())
            queued, self._asked = _queued(), time.monotonic()
            absent = set() if queued is None else {job.job_id for job in self._open.values()} - queued
            gone, self._absent = absent & self._absent, absent  # twice, which gives its result time to show up here
        over = [folder for folder, job in self._open.items() if job.job_id in gone or job.paths.result_pickle.exists()]
        return self._take(over, "Slurm ended it: it was cancelled, or ran out of memory or time.")

    def withdraw(self) -> None:
        self._since = self._asked = time.monotonic()

    def close(self) -> None:
        if self._open:
            _slurm("scancel", *self._ids())

    def _ids(self) -> list[str]:
        return _array_ids([job.job_id for job in self._open.values()])


def require_none_in_slurm(folder: Path, what: str) -> None:
    with suppress(FileNotFoundError):
        ids = (folder / _SUBMITTED).read_text().split()
        if left := [each for each in _queued() or () if each.partition("_")[0] in ids]:
            fix = f"Wait for them, or end them with: scancel {' '.join(_array_ids(left))}"
            raise InputError(f"Slurm still holds {len(left)} of this {what}'s jobs. {fix}")


def _array_ids(job_ids: Collection[str]) -> list[str]:
    """A job that is in no array stands for itself."""
    return sorted({each.partition("_")[0] for each in job_ids})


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
