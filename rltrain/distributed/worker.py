"""What runs inside a worker process."""

import os
import pickle
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch

from rltrain.core.console import divert_log
from rltrain.core.devices import use_gpu
from rltrain.core.errors import InputError, describe_fault
from rltrain.core.signals import stop_signals
from rltrain.distributed.shipping import unpack

# Waking a sleeping process costs as much as a step of a quick env, so a worker stays awake this long for its next call.
_AWAKE_SECONDS = 0.005


class WorkerJob(Protocol):
    """A worker's share of the work. The learner makes it, and the worker calls its methods when asked to."""

    indices: range  # the envs that it steps

    def open(self, report_progress: Callable[[], None]) -> None:
        """A call that may outlast the time-out must ``report_progress`` as it goes."""

    def close(self) -> None: ...


class Link:
    """The worker's end of its connection. It receives ``(method, arguments)`` and sends ``(kind, content)``."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._sending = threading.RLock()  # an env's own thread may log

    def send(self, kind: str, content: Any = None) -> None:
        message = pickle.dumps((kind, content))
        with self._sending:
            self.connection.send_bytes(message)

    def receive(self) -> Any:
        sleep_at = time.monotonic() + _AWAKE_SECONDS
        while not self._poller.poll(0) and time.monotonic() < sleep_at:
            os.sched_yield()
        return pickle.loads(self.connection.recv_bytes())


def run_worker(job: WorkerJob | None, gpu: int | None, connection: Connection) -> None:
    """Serve calls until the learner hangs up or one fails. Without a ``job``, the first message is a packed one."""
    _leave_stopping_to_the_learner()
    torch.set_num_threads(1)
    if gpu:  # the learner's, for an env that says "cuda"
        use_gpu(gpu)
    link = Link(connection)
    _forward_logs(link)
    try:
        job = unpack(link.receive()) if job is None else job
        link.send("done")
        job.open(_progress_reporter(link, interval=link.receive()))
        link.send("done")
        while True:
            method, arguments = link.receive()
            link.send("done", getattr(job, method)(*arguments))
    except BaseException as error:  # after the learner has hung up, this report goes nowhere
        with suppress(OSError):
            link.send("refused" if isinstance(error, InputError) else "failed", describe_fault(error))
    if job is not None:
        job.close()


def _progress_reporter(link: Link, interval: float) -> Callable[[], None]:
    last = time.monotonic()

    def report() -> None:
        nonlocal last
        if (now := time.monotonic()) > last + interval:
            link.send("progress")
            last = now

    return report


def _leave_stopping_to_the_learner() -> None:
    """A scheduler signals every process of a job, and the learner needs its workers for one last checkpoint."""
    for number in stop_signals():
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which the programs that an env starts would inherit
    signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())


def _forward_logs(link: Link) -> None:
    def forward(level: int, message: str) -> None:
        with suppress(OSError):
            link.send("log", (level, message))

    divert_log(forward)
