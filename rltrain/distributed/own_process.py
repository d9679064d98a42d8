"""Calls a function in a process of its own, so that neither its state nor its crash reaches the caller."""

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
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Generic, NoReturn, TypeVar

from rltrain.core.console import console_logging
from rltrain.core.errors import Interrupted, RunError
from rltrain.core.signals import STOP_SIGNALS, blocked
from rltrain.core.startup import import_libraries

T = TypeVar("T")

POLL_SECONDS = 0.02

_PR_SET_PDEATHSIG = 1
_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from rltrain.distributed.own_process import serve_spawned as s; s()"


class ProcessDiedError(RunError):
    pass


class OwnProcess(Generic[T]):
    """Starts the call at once. The function and its result must pickle, and it may use ``descriptors``.

    A ``fresh`` process is never a fork, which spares the caller the imports.
    """

    def __init__(self, function: Callable[[], T], descriptors: Sequence[int] = (), fresh: bool = False) -> None:
        self._code: int | None = None
        self._signalled = False
        with ExitStack() as stack:
            self._message = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            self._heard, tells = os.pipe()  # the process writes the number of each signal that it gets
            for end in (self._heard, tells):
                os.set_blocking(end, False)
                stack.callback(os.close, end)
            self._pid = _start(function, self._message.fileno(), tells, descriptors, not fresh and _can_fork())
            self._files = stack.pop_all()

    def has_ended(self) -> bool:
        if self._code is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code is not None

    def pass_on(self, number: int | None) -> None:
        """Unless it has had a stop signal. Ctrl-C reaches the whole group, and on a second a run does not save."""
        with suppress(BlockingIOError):
            self._signalled |= any(received in STOP_SIGNALS for received in os.read(self._heard, 1 << 16))
        if number and not self._signalled and self._code is None:
            os.kill(self._pid, number)
            self._signalled = True

    def wait(self, stop_signal: Callable[[], int | None] = lambda: None) -> None:
        while not self.has_ended():
            self.pass_on(stop_signal())
            time.sleep(POLL_SECONDS)

    def result(self) -> T:
        """Once it has ended. Raises ``Interrupted`` or ``ProcessDiedError`` if the function did not return."""
        assert self._code is not None
        self._message.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            result: T | Interrupted = pickle.loads(self._message.read())
            if isinstance(result, Interrupted):
                raise result
            return result
        if self._code >= 0:
            raise ProcessDiedError(f"The process exited with code {self._code} before its work was done.")
        hint = ", as happens when memory runs out" if -self._code == signal.SIGKILL else ""
        raise ProcessDiedError(f"The process was ended by {signal.Signals(-self._code).name}{hint}.")

    def close(self) -> None:
        """Kills the process if it still runs."""
        with self._files, suppress(ProcessLookupError, ChildProcessError):
            if not self.has_ended():
                os.kill(self._pid, signal.SIGKILL)
                self._code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def call_in_own_process(function: Callable[[], T]) -> T:
    with closing(OwnProcess(function)) as process:
        process.wait()
        return process.result()


def die_with(parent: int) -> None:
    """However the parent ends. Only Linux offers this."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _can_fork() -> bool:
    import_libraries()  # once here, rather than for seconds in each fork
    from rltrain.distributed.processes import should_fork

    return should_fork("auto")


def _start(function: Callable[[], object], message: int, tells: int, descriptors: Sequence[int], fork: bool) -> int:
    parent = os.getpid()
    _flush(sys.stdout, sys.stderr)  # or a fork would print it again
    with blocked(STOP_SIGNALS):  # until the process is ready for them
        if fork:
            return os.fork() or _serve(function, message, tells, parent)
        os.pwrite(message, pickle.dumps(function), 0)
        for descriptor in (message, tells, *descriptors):
            os.set_inheritable(descriptor, True)
        command = [sys.executable, "-c", _BOOT, *map(str, [message, tells, parent, *sys.path])]
        return os.posix_spawn(sys.executable, command, os.environ)


def serve_spawned() -> NoReturn:
    message, tells, parent = map(int, sys.argv[1:4])
    request = os.pread(message, os.fstat(message).st_size, 0)
    os.ftruncate(message, 0)
    die_with(parent)  # already now, since the imports take seconds
    import_libraries()
    _serve(pickle.loads(request), message, tells, parent)


def _serve(function: Callable[[], object], message: int, tells: int, parent: int) -> NoReturn:
    """Never returns, so a fork runs none of its parent's code."""
    try:
        gc.freeze()  # the finalisers and exit functions so far are the parent's to run
        atexit._clear()
        die_with(parent)
        faulthandler.enable(2)  # a crash shows where it happened
        signal.set_wakeup_fd(tells, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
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
        os.pwrite(message, pickle.dumps(result), 0)
    except BaseException:
        traceback.print_exc()
    finally:
        try:  # what Python does at its exit: the user's code may count on it, and wandb does
            atexit._run_exitfuncs()
            _flush(*(each for each in gc.get_objects() if issubclass(type(each), io.IOBase)), sys.stdout, sys.stderr)
        finally:
            os._exit(1)


def interrupt(number: int, frame: object = None) -> NoReturn:
    raise Interrupted(number, f"Stopped by {signal.Signals(number).name}.")


def _flush(*files: object) -> None:
    for file in files:
        with suppress(Exception):
            file.flush()  # type: ignore[attr-defined]
