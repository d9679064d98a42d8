"""Calls functions in child processes, which share the CPUs. Neither their state nor their crashes reach the caller."""

import atexit
import faulthandler
import gc
import io
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from rltrain.core.console import console_logging, log
from rltrain.core.errors import Interrupted, RunError
from rltrain.core.signals import stop_signals
from rltrain.core.startup import import_libraries
from rltrain.distributed.process import THREAD_VARIABLES, Process, flush, should_fork
from rltrain.studies.executor import POLL_SECONDS, Allotment, Ends, Executor, Order, interrupt

Config = Mapping[str, Any]


class ProcessDiedError(RunError):
    pass


class LocalExecutor(Executor):
    def __init__(self, at_once: int = 1, cpus: int = 1) -> None:
        """The runs share ``cpus``, if there are several at once."""
        self.at_once, self._allotment = at_once, Allotment(max(1, cpus // at_once) if at_once > 1 else None)
        self._running: dict[Path, RunningCall] = {}

    def submit(self, orders: Sequence[Order]) -> None:
        for order in orders:
            call = partial(order.call, self._allotment._replace(seat=order.seat))
            self._running[order.folder] = RunningCall(call, order.environment)

    def poll(self) -> Ends:
        for folder in [folder for folder, call in self._running.items() if call.has_ended()]:
            with closing(self._running.pop(folder)) as call:
                yield folder, call.wait()

    def stop(self, number: int) -> None:
        for call in self._running.values():
            call.pass_on(number)

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()


class RunningCall:
    """Starts the call at once. A ``fresh`` process is never a fork, which spares the caller the imports."""

    def __init__(self, function: Callable[[], Any], environment: Mapping[str, str] = {}, fresh: bool = False) -> None:
        if not fresh:
            import_libraries()  # once here, rather than for seconds in each fork
        self._signalled = False
        self._result = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        main = partial(_serve, function, self._result.fileno())
        self._process = Process(main, not fresh and should_fork("auto"), [self._result.fileno()], environment)

    def has_ended(self) -> bool:
        return self._process.cause_of_end() is not None

    def pass_on(self, number: int) -> None:
        """Unless it has had a stop signal. Ctrl-C reaches the whole group, and on a second a run does not save."""
        connection = self._process.connection
        with suppress(ConnectionError):
            heard = os.read(connection.fileno(), 1 << 16) if connection.poll() else b""
            self._signalled |= any(received in stop_signals() for received in heard)
        if not self._signalled and not self.has_ended():
            os.kill(self._process.pid, number if number in stop_signals() else signal.SIGTERM)  # as under nohup
            self._signalled = True

    def wait(self, stop_signal: Callable[[], int | None] = lambda: None) -> Any:
        """The function's result, or an ``Interrupted`` or a ``ProcessDiedError`` if it did not return."""
        while not self.has_ended():
            if number := stop_signal():
                self.pass_on(number)
            time.sleep(POLL_SECONDS)
        self._result.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            return pickle.loads(self._result.read())
        early = " before its work was done" * ((self._process.exit_code or 0) >= 0)
        return ProcessDiedError(f"The process {self._process.cause_of_end()}{early}.")

    def close(self) -> None:
        """Kills the process if it still runs."""
        with self._result:
            self._process.kill()


def call_in_own_process(function: Callable[[], Any]) -> Any:
    with closing(RunningCall(function)) as call:
        if isinstance(result := call.wait(), Interrupted | ProcessDiedError):
            raise result
        return result


def _serve(function: Callable[[], object], result_file: int, connection: Connection) -> None:
    atexit._clear()  # the exit functions so far are the parent's to run
    faulthandler.enable(2)  # a crash shows where it happened
    os.set_blocking(connection.fileno(), False)
    signal.set_wakeup_fd(connection.fileno(), warn_on_full_buffer=False)  # tells the parent of each signal
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    try:
        try:
            for number in stop_signals():
                signal.signal(number, interrupt)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
            with console_logging():
                result = function()
        except Interrupted as error:
            result = error
        for number in stop_signals():  # ignored rather than blocked, since another thread would take them
            signal.signal(number, signal.SIG_IGN)
        os.pwrite(result_file, pickle.dumps(result), 0)
    finally:  # what Python does at its exit: the user's code may count on it, and wandb does
        atexit._run_exitfuncs()
        flush(*(each for each in gc.get_objects() if issubclass(type(each), io.IOBase)))


def local_cpus() -> int:
    from rltrain.core.devices import allowed_cpus  # only now, since it needs torch

    return allowed_cpus()


def cpus_needed(configs: Sequence[Config]) -> int:
    """By the job that needs the most."""
    return max(sum(_threads_and_workers(config, share=0)) for config in configs)


def jobs_at_once(asked: int, configs: Sequence[Config], cpus: int) -> int:
    """As many as fit, unless ``asked`` is a count. As in joblib, -1 stands for all CPUs and -2 for all but one."""
    needed = cpus_needed(configs)
    if asked < 0:
        asked = max(1, (cpus + 1 + asked) // needed)
    count = min(asked, len(configs))
    if len(configs) > 1:
        log.info(f"Jobs at once: {count}. Each needs {needed} of the {cpus} CPUs, for its threads and workers.")
    if count > 1 and count * needed > cpus:
        log.warning("The jobs will slow each other. Leave out hydra.launcher.n_jobs to run as many as fit.")
    return count


def limit_library_threads(share: int) -> None:
    """Those of numpy, and of what the user's code goes on to load."""
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, str(share))
    for pool in ThreadpoolController().select(user_api="blas").lib_controllers:
        pool.set_num_threads(min(pool.num_threads, share))


@contextmanager
def keep_within(share: int | None, config: Config) -> Iterator[None]:
    """Around the building of a job, which counts the CPUs for its workers. Its learner counts them as it trains."""
    from rltrain.core.devices import limit_cpus

    if share is None:
        yield
        return
    threads, workers = _threads_and_workers(config, share)
    limit_cpus(workers if (config["collector"] or {}).get("kind") == "parallel" else threads + workers)
    yield
    limit_cpus(max(threads, share - workers))


def _threads_and_workers(config: Config, share: int) -> tuple[int, int]:
    """The least threads that the learner needs, and the workers: as they are set, or else what is left of ``share``."""
    collector, threads = config["collector"] or {}, _count(config["threads"]) or 1
    if collector.get("kind", "sync") == "sync" or collector.get("address"):  # a cluster has CPUs of its own
        return threads, 0
    workers = _count(collector.get("num_workers")) or max(1, share - threads)
    return threads, min(workers, _count(config["env"].get("num_envs")) or workers)


def _count(value: object) -> int | None:
    return value if isinstance(value, int) else None
