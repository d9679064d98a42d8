"""What Hydra's joblib launcher needs to keep within the CPUs, to let jobs save on Ctrl-C, and to leave no process."""

import os
import signal
from collections.abc import Sequence
from typing import Any

from rltrain.core.errors import InputError
from rltrain.core.signals import STOP_SIGNALS
from rltrain.runs.folder import read_config
from rltrain.studies.local import die_with
from rltrain.studies.sweep.folder import Job

TARGET = "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher"


def fit_to_jobs(options: dict[str, Any], asked: object, jobs: Sequence[Job]) -> int | None:
    """Change the options of ``joblib.Parallel``. Return each job's share of the CPUs, or None if they run in turn."""
    import joblib

    from rltrain.core.devices import allowed_cpus
    from rltrain.studies.cpus import jobs_at_once, share_of

    cpus = min(allowed_cpus(), joblib.cpu_count())  # the latter knows a container's quota
    count = jobs_at_once(check_count(asked), [read_config(job.folder) for job in jobs], cpus)
    # In batches, a job would wait behind another while a worker is idle.
    options.update(n_jobs=count, batch_size=1, initializer=_prepare_worker, initargs=(os.getpid(),))
    return share_of(cpus, count)


def check_count(asked: object) -> int:
    if type(asked) is not int or asked == 0:
        raise InputError(f"hydra.launcher.n_jobs must be a count, or -1 for as many as fit, not {asked}.")
    return asked


def end_workers() -> None:
    """joblib would keep them for five minutes."""
    from joblib.externals.loky import reusable_executor

    if reusable_executor._executor is not None:
        reusable_executor._executor.shutdown()


def _prepare_worker(sweep_pid: int) -> None:
    die_with(sweep_pid)
    for number in STOP_SIGNALS:  # when one worker dies, joblib kills the others, with the jobs that are saving
        signal.signal(number, lambda *_: None)
