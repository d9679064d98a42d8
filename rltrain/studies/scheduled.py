"""What Slurm and Ray have in common: a scheduler may take a run's machine away at any time and start it again later."""

import os
import pickle
import signal
import socket
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from rltrain.core.console import console_logging, log
from rltrain.core.errors import InputError, Interrupted, RunError
from rltrain.core.signals import blocked, stop_signals
from rltrain.core.tree import without_nulls
from rltrain.runs.folder import OUTPUT, as_typed, summary_so_far
from rltrain.studies.executor import POLL_SECONDS, Allotment, Executor, Order, StopRequest
from rltrain.studies.local import Config, ProcessDiedError, RunningCall, cpus_needed
from rltrain.studies.unattended import record_failure

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
_KILL_WAIT = 60.0  # seconds after a SIGTERM in which a job expects to be killed. Slurm's default is 30


class JobLostError(RunError):
    """The ``remedy`` is for a sweep, which can be resumed. A study counts the trial as failed."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self._remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause} {self._remedy}".replace(" \n", "\n").rstrip()


class UnseenFolderError(JobLostError, InputError):
    pass


class ScheduledExecutor(Executor):
    """``settings`` are those of Hydra's launcher, and ``configs`` stand for the runs that may be open at once."""

    pause = 0.1

    def __init__(self, settings: dict[str, Any], configs: Sequence[Config], stop: StopRequest) -> None:
        self.settings, self.stop_request, self.at_once = without_nulls(settings), stop, len(configs)
        self.asks_for_gpu = any(config["device"].startswith("cuda") for config in configs)
        self.has_begun = self.is_stopping = False
        self._needed_cpus = cpus_needed(configs)

    def submit(self, orders: Sequence[Order]) -> None:
        hidden = {} if self.asks_for_gpu else {VISIBLE_GPUS: ""}  # not every scheduler hides others' GPUs
        self.enqueue([order._replace(environment={**hidden, **order.environment}) for order in orders])
        if not self.has_begun:
            log.info(f"Each job prints to its own file, such as {as_typed(orders[0].folder / OUTPUT)}.")
        self.has_begun = True

    def stop(self, number: int) -> None:
        """The jobs that run read the request from its file."""
        if not self.is_stopping:
            log.info("The running jobs are saving, and no other starts. Repeat the signal to stop at once.")
            self.withdraw()
        self.is_stopping = True

    @abstractmethod
    def enqueue(self, orders: Sequence[Order]) -> None:
        """Hand the scheduler a ``ScheduledCall`` for each."""

    def withdraw(self) -> None:
        """Take the jobs that wait out of the scheduler's queue."""

    def cpus_each(self, asked: Any, setting: str, spare: int = 0) -> Any:
        """As ``asked``, or else what the job that needs the most needs, and more if there are CPUs to ``spare``."""
        if asked is None:
            return max(self._needed_cpus, spare // self.at_once)
        if type(asked) not in (int, float) or asked <= 0:
            raise InputError(f"{setting} must be above 0, or null for what a job needs, not {asked}.")
        if asked < self._needed_cpus:
            log.warning(f"{setting} is {asked}, but a job's threads and workers need {self._needed_cpus} CPUs.")
        return asked


class ScheduledCall:
    """What the scheduler runs: it makes the order's call in a child process, and deals with the scheduler's signals.

    A SIGTERM is meant for this job alone, so it stops no other.
    """

    requeue_signal: int | None = None  # its handler requeues at once, so it is held back until the run has saved

    def __init__(self, order: Order, cpus: int | None, stop: StopRequest) -> None:
        self._folder, self._environment, self._stop = order.folder, order.environment, stop
        allotment = Allotment(cpus, scheduled=True, seat=order.seat)
        self._pickled = cloudpickle.dumps(partial(order.call, allotment))  # it may need torch

    def __call__(self) -> Any:
        if not (self._folder / "config.yaml").exists():
            remedy = "Set hydra.sweep.dir to a folder that all nodes share."
            return UnseenFolderError(f"{socket.gethostname()} does not see {self._folder}.", remedy)
        with console_logging():
            while not self._stop.signal_number():
                with _noted(filter(None, [*stop_signals(), self.requeue_signal])) as heard:
                    end = self._attempt(heard)
                    if summary_so_far(self._folder)["status"] == "finished":
                        return None if isinstance(end, BaseException) else end
                    if not heard:  # or else even a failure may be the signal's doing, as when it ended a simulator
                        if isinstance(end, ProcessDiedError):
                            record_failure(self._folder, end)  # here, since the command may be gone
                        return end
                    self._wait_to_be_killed(heard)
                if signal.SIGINT in heard:
                    self._stop.make(signal.SIGINT)
                if not self._stop.signal_number():
                    if self.requeue_signal in heard:
                        return self.requeue()
                    log.info("The scheduler has not ended this job after its SIGTERM, so it trains on.")
        return None

    def requeue(self) -> JobLostError:
        """Returns only if the job has had all its time."""
        raise NotImplementedError

    def _attempt(self, heard: set[int]) -> Any:
        def stop_signal() -> int | None:
            own = signal.SIGINT if signal.SIGINT in heard else signal.SIGTERM if heard else None
            return self._stop.signal_number() or own

        with blocked(filter(None, [self.requeue_signal])):  # sent to all of the job's processes, it would kill them
            call = RunningCall(partial(_call_into_log, self._folder, self._pickled), self._environment, fresh=True)
        with closing(call):
            if isinstance(end := call.wait(stop_signal), Interrupted):
                heard.add(end.signal_number)
            return end

    def _wait_to_be_killed(self, heard: set[int]) -> None:
        """Only the scheduler knows whether it has cancelled the job or will requeue it, and a return would end both."""
        deadline = time.monotonic() + _KILL_WAIT
        while heard == {signal.SIGTERM} and not self._stop.signal_number() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def _call_into_log(folder: Path, pickled: bytes) -> Any:
    (folder / OUTPUT).touch()  # shows that the job has begun
    with (folder / OUTPUT).open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    return pickle.loads(pickled)()


@contextmanager
def _noted(numbers: Iterator[int]) -> Iterator[set[int]]:
    heard: set[int] = set()
    before = {number: signal.signal(number, lambda number, _: heard.add(number)) for number in numbers}
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None: one that was set from C
