"""Starts and ends one worker process."""

import os
import re
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NoReturn

import torch
from threadpoolctl import threadpool_limits

from rltrain.core.errors import InputError
from rltrain.core.signals import STOP_SIGNALS, blocked
from rltrain.distributed.shipping import unpack
from rltrain.distributed.worker import Job, run_worker

StartMethod = Literal["auto", "fork", "spawn"]

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"), "1"
)
_DRIVERS = re.compile(r"/lib(cuda|amdhip64|EGL|GL|OSMesa|vulkan)\.so")  # their state does not survive a fork
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from rltrain.distributed.processes import run_spawned; run_spawned()"

_running: "weakref.WeakSet[Process]" = weakref.WeakSet()


def should_fork(method: StartMethod) -> bool:
    """A fork starts at once, where a new interpreter imports torch for seconds. It is only safe in a simple process."""
    if method == "fork" and (torch.cuda.is_initialized() or sys.platform != "linux"):
        raise InputError("collector.start_method=fork needs Linux and a learner on the CPU. Use auto or spawn.")
    if method != "auto":
        return method == "fork"
    if sys.platform != "linux" or threading.active_count() > 1:
        return False
    try:
        # The pools of OpenMP and BLAS, which a worker never uses, keep the process's name. Others name their threads.
        names = {path.read_bytes() for path in Path("/proc/self/task").glob("*/comm")}
        return len(names) == 1 and not _DRIVERS.search(Path("/proc/self/maps").read_text(errors="replace"))
    except OSError:
        return False


@contextmanager
def starting_workers(fork: bool) -> Iterator[None]:
    """What a worker inherits: one thread for each library, and no stop signal until it is ready to ignore it."""
    with ExitStack() as stack:
        stack.enter_context(blocked(STOP_SIGNALS))
        if fork:
            stack.enter_context(threadpool_limits(1))
            sys.stdout.flush()  # or each fork would print it again
            sys.stderr.flush()
        yield


class Process:
    """A worker that leads its own process group, so that the programs which its envs start end with it.

    A fork has its ``job`` already. Without one, a new interpreter inherits ``descriptors`` and waits for a packed job.
    """

    def __init__(self, job: Job | None, descriptors: Sequence[int]) -> None:
        self._status: int | None = None
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setblocking(True)
            self.connection = Connection(ours.detach())
            watched, held = os.pipe()
            stack.callback(os.close, watched)
            self._lifeline = Connection(held)  # never written to: the worker dies when it closes
            _running.add(self)
            ends = theirs.fileno(), watched
            self.pid = _spawn(*ends, descriptors) if job is None else _fork(*ends, job)

    def cause_of_end(self) -> str | None:
        """None while it runs."""
        if self._status is None:
            self._reap(os.WNOHANG)
        if self._status is None:
            return None
        if (code := os.waitstatus_to_exitcode(self._status)) >= 0:
            return f"its process exited with code {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return f"its process was ended by {signal.Signals(-code).name}{hint}"

    def kill(self) -> None:
        if not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies
                os.killpg(self.pid, signal.SIGKILL)
            if self._status is None:
                self._reap(0)
            self.let_go()

    def let_go(self) -> None:
        self.connection.close()
        self._lifeline.close()

    def _reap(self, options: int) -> None:
        try:
            pid, status = os.waitpid(self.pid, options)
        except ChildProcessError:  # SIGCHLD is ignored, so the system has reaped it
            pid, status = self.pid, 0
        self._status = status if pid else None


def _let_go_of_all() -> None:
    for process in _running:
        process.let_go()


os.register_at_fork(after_in_child=_let_go_of_all)  # a lifeline must close when the learner alone ends


def _fork(connection: int, lifeline: int, job: Job) -> int:
    def inherit_job(link: object) -> Job:
        os.environ.update(_ONE_THREAD)
        return job

    if (pid := os.fork()) == 0:
        os.setpgid(0, 0)
        run_worker(connection, lifeline, inherit_job)
    with suppress(ProcessLookupError):
        os.setpgid(pid, pid)  # here too, so that it holds whichever process runs first
    return pid


def _spawn(connection: int, lifeline: int, descriptors: Sequence[int]) -> int:
    for descriptor in (connection, lifeline, *descriptors):
        os.set_inheritable(descriptor, True)
    command = [sys.executable, "-c", _BOOT, str(connection), str(lifeline), *map(str, sys.path)]
    return os.posix_spawn(sys.executable, command, {**os.environ, **_ONE_THREAD}, setpgroup=0)


def run_spawned() -> NoReturn:
    run_worker(int(sys.argv[1]), int(sys.argv[2]), lambda link: unpack(link.receive()))
