"""A group of worker processes, as the learner sees it."""

import pickle
import select
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NoReturn

from threadpoolctl import threadpool_limits

from rltrain.core.console import log
from rltrain.core.devices import gpu_in_use
from rltrain.core.errors import InputError, RunError
from rltrain.distributed.process import THREAD_VARIABLES, Process, StartMethod, should_fork
from rltrain.distributed.shared import SharedTensors
from rltrain.distributed.shipping import pack
from rltrain.distributed.worker import WorkerJob, run_worker

PATIENT_SECONDS = 600.0  # the least time-out for importing libraries and for restoring episodes
CLOSING_SECONDS = 5.0  # for the envs to close, before their workers are killed
_CHECK_SECONDS = 0.2
_ONE_THREAD = dict.fromkeys(THREAD_VARIABLES, "1")


@dataclass(frozen=True)
class WorkerSettings:
    count: int
    timeout: float
    start_method: StartMethod


def share_out(num_envs: int, workers: int) -> list[range]:
    """The envs of each worker. Their numbers differ by one at most."""
    bounds = [worker * num_envs // workers for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def name_worker(number: int, indices: range) -> str:
    envs = f"env {indices[0]}" if len(indices) == 1 else f"envs {indices[0]} to {indices[-1]}"
    return f"Worker {number} ({envs})"


def log_relay() -> Callable[[int, str], None]:
    """Logs what workers say, but once: they all tend to say the same."""
    return lru_cache(maxsize=100)(log.log)


class Workers:
    """One process for each job. Calls go to all of them and are answered in order. Any fault closes them all."""

    def __init__(self, jobs: Sequence[WorkerJob], shared: Sequence[SharedTensors], settings: WorkerSettings) -> None:
        self._names = [name_worker(number, job.indices) for number, job in enumerate(jobs)]
        self._timeout, self._closed, self._next_check = settings.timeout, False, 0.0
        self._processes: list[Process] = []
        self._answers: list[deque[Any]] = [deque() for _ in jobs]
        self._numbers: dict[int, int] = {}  # of the workers, by the descriptor of their connection
        self._poller = select.poll()
        self._relay_log = log_relay()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._start(jobs, [memory.descriptor for memory in shared], should_fork(settings.start_method))
            self.wait(patient=True)
            # Opens the jobs, and tells them how often to report progress.
            self._send([min(1, self._timeout / 20)] * len(jobs))
            self.wait()
            on_failure.pop_all()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def call(self, method: str, *arguments: Any) -> list[Any]:
        self.ask(method, *arguments)
        return self.wait()

    def ask(self, method: str, *arguments: Any) -> None:
        """Start a call of each job's ``method``, to be ended by a ``wait``."""
        self._send([(method, arguments)] * len(self._processes))

    def ask_each(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> None:
        self._send((method, own) for own in arguments)

    def wait(self, patient: bool = False) -> list[Any]:
        """Each worker's answer to the oldest open call."""
        self._require_open()
        timeout = max(self._timeout, PATIENT_SECONDS) if patient else self._timeout
        silence = [0.0] * len(self._processes)
        while not all(self._answers):
            start = time.monotonic()
            ready = [self._numbers[descriptor] for descriptor, _ in self._poller.poll(_CHECK_SECONDS * 1000)]
            waited = min(time.monotonic() - start, _CHECK_SECONDS)  # a suspended run's pause is no worker's fault
            for number, process in enumerate(self._processes):
                if number in ready:
                    silence[number] = 0.0
                    self._read(number)
                elif not self._answers[number]:
                    silence[number] += waited
                    # A program that the env started may keep the connection of a dead worker open.
                    if not ready and process.cause_of_end():
                        self._fail_as_ended(number)
                    if silence[number] > timeout:
                        self._fail_as_stuck(number, timeout)
        return [answers.popleft() for answers in self._answers]

    def check(self) -> None:
        """Raise the fault of a worker that has failed or ended, without waiting. It looks a few times a second."""
        if self._closed or (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_SECONDS
        for number, process in enumerate(self._processes):
            ended = process.cause_of_end()  # asked first, so that its last report is read too
            while process.connection.poll():
                self._read(number)
            if ended:
                self._fail_as_ended(number)

    def close(self) -> None:
        self._closed = True
        try:
            for process in self._processes:
                process.connection.close()  # the worker then closes its envs and exits
            _await_end(self._processes, CLOSING_SECONDS)
        finally:
            for process in self._processes:
                process.kill()

    def _start(self, jobs: Sequence[WorkerJob], descriptors: list[int], fork: bool) -> None:
        packed = [] if fork else list(map(pack, jobs))
        try:
            with threadpool_limits(1) if fork else nullcontext():  # a fork has loaded its libraries already
                for number, job in enumerate(jobs):
                    main = partial(run_worker, job if fork else None, gpu_in_use())
                    self._processes.append(process := Process(main, fork, descriptors, _ONE_THREAD, leads_group=True))
                    self._numbers[process.connection.fileno()] = number
                    self._poller.register(process.connection, select.POLLIN)
        except OSError as error:
            raise RunError(
                f"{self._names[len(self._processes)]} could not start: {error}. Lower collector.num_workers."
            ) from error
        self._send(packed)

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("The collector's workers are closed. Make a new collector.")

    def _send(self, messages: Iterable[Any]) -> None:
        self._require_open()
        for process, message in zip(self._processes, messages, strict=False):
            try:
                process.connection.send_bytes(pickle.dumps(message))
            except OSError:  # it has ended, and `wait` will read why
                continue

    def _read(self, number: int) -> None:
        try:
            kind, content = pickle.loads(self._processes[number].connection.recv_bytes())
        except (EOFError, OSError):
            self._fail_as_ended(number)
        if kind == "done":
            self._answers[number].append(content)
        elif kind == "log":
            self._relay_log(*content)
        elif kind in ("failed", "refused"):
            self._fail(number, content, InputError if kind == "refused" else RunError)

    def _fail_as_ended(self, number: int) -> NoReturn:
        process = self._processes[number]
        _await_end([process], seconds=1)
        cause = f"process {ended}" if (ended := process.cause_of_end()) else "connection was closed"
        self._fail(number, f"its {cause}. Look for a crash in the env.")

    def _fail_as_stuck(self, number: int, timeout: float) -> NoReturn:
        for process, answers in zip(self._processes, self._answers, strict=True):
            if not answers:
                process.kill()
        cause = f"it is stuck, with no answer for {timeout:g} s. If an env is just slow, raise collector.timeout."
        self._fail(number, cause)

    def _fail(self, number: int, cause: str, kind: type[Exception] = RunError) -> NoReturn:
        self.close()
        raise kind(f"{self._names[number]} failed: {cause}") from None


def _await_end(processes: Sequence[Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not all(process.cause_of_end() for process in processes) and time.monotonic() < deadline:
        time.sleep(0.005)
