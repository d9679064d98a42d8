"""Calls functions in processes of their own, so that neither their state nor their crashes reach the caller."""

import atexit
import ctypes
import faulthandler
import gc
import io
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Generic, NoReturn, TypeVar

from rltrain.core.console import console_logging
from rltrain.core.errors import Interrupted, RunError
from rltrain.core.signals import STOP_SIGNALS
from rltrain.core.startup import import_libraries
from rltrain.distributed.process import Process, flush, should_fork

T = TypeVar("T")

POLL_SECONDS = 0.02

_PR_SET_PDEATHSIG = 1


class ProcessDiedError(RunError):
    pass


class RunningCall(Generic[T]):
    """Starts the call at once. The function and its result must pickle, and it may use ``descriptors``.

    A ``fresh`` process is never a fork, which spares the caller the imports.
    """

    def __init__(self, function: Callable[[], T], descriptors: Sequence[int] = (), fresh: bool = False) -> None:
        if not fresh:
            import_libraries()  # once here, rather than for seconds in each fork
        self._signalled = False
        self._result = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        main = partial(_serve, function, self._result.fileno())
        self._process = Process(main, not fresh and should_fork("auto"), [self._result.fileno(), *descriptors])

    def has_ended(self) -> bool:
        return self._process.cause_of_end() is not None

    def pass_on(self, number: int | None) -> None:
        """Unless it has had a stop signal. Ctrl-C reaches the whole group, and on a second a run does not save."""
        connection = self._process.connection
        with suppress(ConnectionError):
            heard = os.read(connection.fileno(), 1 << 16) if connection.poll() else b""
            self._signalled |= any(received in STOP_SIGNALS for received in heard)
        if number and not self._signalled and not self.has_ended():
            os.kill(self._process.pid, number)
            self._signalled = True

    def wait(self, stop_signal: Callable[[], int | None] = lambda: None) -> None:
        while not self.has_ended():
            self.pass_on(stop_signal())
            time.sleep(POLL_SECONDS)

    def result(self) -> T:
        """Once it has ended. Raises ``Interrupted`` or ``ProcessDiedError`` if the function did not return."""
        self._result.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            result: T | Interrupted = pickle.loads(self._result.read())
            if isinstance(result, Interrupted):
                raise result
            return result
        early = " before its work was done" * ((self._process.exit_code or 0) >= 0)
        raise ProcessDiedError(f"The process {self._process.cause_of_end()}{early}.")

    def close(self) -> None:
        """Kills the process if it still runs."""
        with self._result:
            self._process.kill()


def call_in_own_process(function: Callable[[], T]) -> T:
    with closing(RunningCall(function)) as process:
        process.wait()
        return process.result()


def die_with(parent: int) -> None:
    """However the parent ends. Only Linux offers this."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _serve(function: Callable[[], object], result_file: int, connection: Connection) -> None:
    atexit._clear()  # the exit functions so far are the parent's to run
    faulthandler.enable(2)  # a crash shows where it happened
    os.set_blocking(connection.fileno(), False)
    signal.set_wakeup_fd(connection.fileno(), warn_on_full_buffer=False)  # tells the parent of each signal
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    try:
        try:
            for number in STOP_SIGNALS:
                signal.signal(number, interrupt)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            with console_logging():
                result = function()
        except Interrupted as error:
            result = error
        for number in STOP_SIGNALS:  # ignored rather than blocked, since another thread would take them
            signal.signal(number, signal.SIG_IGN)
        os.pwrite(result_file, pickle.dumps(result), 0)
    finally:  # what Python does at its exit: the user's code may count on it, and wandb does
        atexit._run_exitfuncs()
        flush(*(each for each in gc.get_objects() if issubclass(type(each), io.IOBase)))


def interrupt(number: int, frame: object = None) -> NoReturn:
    raise Interrupted(number, f"Stopped by {signal.Signals(number).name}.")
