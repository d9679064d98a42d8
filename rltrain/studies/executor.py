"""What runs the runs of a sweep or a study, each in a process of its own, and the loop that keeps it busy."""

import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count, filterfalse
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rltrain.core.errors import Interrupted, RunError
from rltrain.core.files import FollowedFolder
from rltrain.core.signals import StopSignals, announce_stop
from rltrain.core.startup import import_libraries

POLL_SECONDS = 0.02


class Allotment(NamedTuple):
    """What an executor gives a run."""

    cpus: int | None = None  # its share, if it does not have the machine to itself
    scheduled: bool = False  # by Slurm or Ray, out of the terminal's sight
    seat: int = 0  # the order's


class Order(NamedTuple):
    folder: Path
    call: Callable[[Allotment], Any]  # it and its result must pickle
    environment: Mapping[str, str] = {}
    watch: Callable[[], None] = lambda: None  # called by the loop, again and again until the call has ended
    seat: int = 0  # given by the loop: the lowest number that no other open order has


# How a call ended: its result, or `Interrupted` by a signal, or the RLTrainError that says how it was lost.
Ends = Iterator[tuple[Path, Any]]
Work = Generator[Order, Any, None]  # orders in turn, each made when the end of the one before has been sent in


class Executor(ABC):
    at_once = 1
    pause = POLL_SECONDS  # between two polls

    @abstractmethod
    def submit(self, orders: Sequence[Order]) -> None:
        pass

    @abstractmethod
    def poll(self) -> Ends:
        """The calls that have ended since the last time, by their folders."""

    @abstractmethod
    def stop(self, number: int) -> None:
        """Have the runs save, and withdraw those that wait. It is repeated until all have ended."""

    @abstractmethod
    def close(self) -> None:
        """End at once whatever is left."""


class StopRequest:
    """Kept in a file in the folder of the sweep or the study, since a signal cannot reach every launcher's jobs."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / ".stop"
        self._received: int | None = None  # in case the file cannot be written

    def make(self, number: int) -> None:
        self._received = self.signal_number() or int(number)
        with suppress(OSError):
            self._file.write_text(str(self._received))

    def signal_number(self) -> int | None:
        try:
            return self._received or int(self._file.read_text())
        except (OSError, ValueError):
            return None

    def raise_if_made(self) -> None:
        if number := self.signal_number():
            interrupt(number)

    @contextmanager
    def made_by_signals(self, announce: bool = False) -> Iterator[None]:
        """The first signal lets the runs save. A second raises at once."""

        def on_first(received: signal.Signals) -> None:
            self.make(received)
            if announce:
                announce_stop(received)

        import_libraries()
        self._file.unlink(missing_ok=True)  # of a command that was killed while it stopped
        followed = FollowedFolder(self.folder)
        try:
            with StopSignals(on_first).handled():
                yield
        finally:
            self._file.unlink(missing_ok=True)
            if (moved := followed.path()) != self.folder:
                raise RunError(f"{self.folder} was moved, so its runs have saved and stopped. Continue in {moved}.")


def drive(executor: Executor, works: Iterable[Work], stop: StopRequest) -> None:
    """Until all works are done, or the runs under way have saved after a ``stop``."""
    waiting, followed = iter(works), FollowedFolder(stop.folder)
    due: list[tuple[Order, Work]] = []
    running: dict[Path, tuple[Order, Work]] = {}

    def advance(work: Work, end: Any) -> None:
        with suppress(StopIteration):
            due.append((work.send(end), work))

    while True:
        while len(running) + len(due) < executor.at_once and not stop.signal_number() and (new := next(waiting, None)):
            advance(new, None)
        if due and not stop.signal_number():
            taken = {order.seat for order, _ in running.values()}
            free = filterfalse(taken.__contains__, count())
            due[:] = [(order._replace(seat=next(free)), work) for order, work in due]
            executor.submit([order for order, _ in due])
            running |= {order.folder: (order, work) for order, work in due}
        due.clear()
        if not running:
            return
        if number := stop.signal_number():
            executor.stop(number)
        time.sleep(executor.pause)
        ends = list(executor.poll())
        if followed.find() != stop.folder:  # the works know only the old paths
            stop.make(signal.SIGTERM)
            running = {folder: each for folder, each in running.items() if folder not in dict(ends)}
            continue
        for order, _ in running.values():
            order.watch()
        for folder, end in ends:
            if isinstance(end, Interrupted):  # a signal to one run is meant for all
                stop.make(end.signal_number)
            advance(running.pop(folder)[1], end)


def interrupt(number: int, frame: object = None) -> NoReturn:
    raise Interrupted(number, f"Stopped by {signal.Signals(number).name}.")
