"""Starts, watches and ends a child process. It imports no torch, so a new interpreter is tied to its parent at once."""

import fcntl
import gc
import os
import pickle
import re
import select
import signal
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NoReturn

import cloudpickle

from rltrain.core.errors import InputError
from rltrain.core.signals import blocked, stop_signals
from rltrain.core.startup import import_libraries

StartMethod = Literal["auto", "fork", "spawn"]
Main = Callable[[Connection], object]

THREAD_VARIABLES = ("VECLIB_MAXIMUM_THREADS", *(f"{n}_NUM_THREADS" for n in ("OMP", "MKL", "OPENBLAS", "NUMEXPR")))

_DRIVERS = re.compile(r"/lib(cuda|amdhip64|EGL|GL|OSMesa|vulkan)\.so")  # their state does not survive a fork
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from rltrain.distributed.process import run_spawned; run_spawned()"

_running: "weakref.WeakSet[Process]" = weakref.WeakSet()


def should_fork(method: StartMethod) -> bool:
    """A fork starts at once, where a new interpreter imports torch for seconds. It is only safe in a simple process."""
    import torch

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


class Process:
    """Calls ``main`` with the other end of ``connection``, and dies with this process however that ends.

    The stop signals are blocked until ``main`` unblocks them. Unless it is a ``fork``, ``main`` is pickled, and only
    ``descriptors`` are inherited. If it ``leads_group``, the programs that it starts end with it.
    """

    def __init__(
        self,
        main: Main,
        fork: bool,
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] = {},
        leads_group: bool = False,
    ) -> None:
        self.exit_code: int | None = None  # once `cause_of_end` has seen it end
        self._leads_group = leads_group
        pickled = b"" if fork else cloudpickle.dumps(main)
        flush(sys.stdout, sys.stderr)  # or a fork would print it again
        with blocked(stop_signals()), ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setblocking(True)
            self.connection = Connection(ours.detach())
            watched, held = os.pipe()
            stack.callback(os.close, watched)
            self._lifeline = Connection(held)  # never written to: the child dies when it closes
            _running.add(self)
            if fork:
                self.pid = self._fork(main, theirs.fileno(), watched, environment)
            else:
                self.pid = self._spawn([theirs.fileno(), watched, *descriptors], environment)
        if not fork:
            with suppress(OSError):  # it has ended, and `cause_of_end` says how
                self.connection.send_bytes(pickled)

    def cause_of_end(self) -> str | None:
        """What completes "The process ...", or None while it runs."""
        self._reap(os.WNOHANG)
        if self.exit_code is None:
            return None
        if self.exit_code >= 0:
            return f"exited with code {self.exit_code}"
        hint = ", as happens when memory runs out" if -self.exit_code == signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-self.exit_code).name}{hint}"

    def kill(self) -> None:
        """Also releases what an ended process holds."""
        if not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies
                if self._leads_group or not self.cause_of_end():
                    os.kill(-self.pid if self._leads_group else self.pid, signal.SIGKILL)
            self._reap(0)
            self.let_go()

    def let_go(self) -> None:
        self.connection.close()
        self._lifeline.close()

    def _fork(self, main: Main, connection: int, lifeline: int, environment: Mapping[str, str]) -> int:
        pid = os.fork()
        if self._leads_group:
            with suppress(ProcessLookupError):
                os.setpgid(pid, pid)  # in both processes, so that it holds whichever runs first
        if pid == 0:
            _run_child(main, connection, lifeline, environment)
        return pid

    def _spawn(self, descriptors: Sequence[int], environment: Mapping[str, str]) -> int:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        command = [sys.executable, "-c", _BOOT, *map(str, [*descriptors[:2], *sys.path])]
        group: dict[str, Any] = {"setpgroup": 0} if self._leads_group else {}
        return os.posix_spawn(sys.executable, command, {**os.environ, **environment}, **group)

    def _reap(self, options: int) -> None:
        if self.exit_code is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # SIGCHLD is ignored, so the system has reaped it
                pid, status = self.pid, 0
            self.exit_code = os.waitstatus_to_exitcode(status) if pid else None


def flush(*files: Any) -> None:
    for file in files:
        with suppress(Exception):
            file.flush()


def _let_go_of_all() -> None:
    for process in _running:
        process.let_go()


os.register_at_fork(after_in_child=_let_go_of_all)  # a lifeline must close when the parent alone ends


def run_spawned() -> NoReturn:
    def receive_main(connection: Connection) -> None:
        pickled = connection.recv_bytes()  # first, so that the parent need not wait for the imports
        import_libraries()
        pickle.loads(pickled)(connection)

    _run_child(receive_main, int(sys.argv[1]), int(sys.argv[2]), {})


def _run_child(main: Main, connection: int, lifeline: int, environment: Mapping[str, str]) -> NoReturn:
    """Never returns, so a fork runs none of its parent's code."""
    code = 1
    try:
        gc.freeze()  # the finalisers of inherited objects are the parent's to run
        _die_with(lifeline)
        os.environ.update(environment)
        os.set_inheritable(connection, False)
        end = Connection(connection)  # held, so that it closes only as the process ends
        main(end)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        flush(sys.stdout, sys.stderr)
        os._exit(code)


def _die_with(lifeline: int) -> None:
    """Kill this process, with the group that it may lead, when the pipe's other end closes."""
    victim = -os.getpid() if os.getpgrp() == os.getpid() else os.getpid()

    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(victim, signal.SIGKILL)

    if not hasattr(fcntl, "F_SETSIG"):
        threading.Thread(target=watch, daemon=True).start()
        return
    # Linux does it itself. That works while an env holds the GIL, and with no thread this process can still fork.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, victim)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(0):  # it closed before that
        watch()
