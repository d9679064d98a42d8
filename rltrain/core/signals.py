"""SIGINT, SIGTERM and SIGHUP: the first asks for a stop at the next safe point, and a second stops at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from rltrain.core.console import discard_unread_output
from rltrain.core.errors import Interrupted, PauseError

_ECHO = 0.02  # seconds; launchers such as timeout(1) send one signal to both the process and its group


def stop_signals() -> list[signal.Signals]:
    """Under ``nohup``, SIGHUP stays ignored."""
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)]


@contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """A process that is started meanwhile never gets these signals, unless it unblocks them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def say_in_handler(line: str) -> None:
    """Not through logging or print, whose buffers the interrupted code may be in the middle of using."""
    with suppress(OSError):
        os.write(2, f"{line}\n".encode())


def announce_stop(received: signal.Signals) -> None:
    hurry = "" if received == signal.SIGHUP else " Repeat it to stop at once."
    say_in_handler(f"\n{received.name}: saving after this iteration.{hurry}")


class StopSignals:
    def __init__(self, on_first: Callable[[signal.Signals], None] = announce_stop, patient: bool = False) -> None:
        """A ``patient`` one lets a scheduler repeat its SIGTERM, since that has SIGKILL to cut a save short."""
        self.received: signal.Signals | None = None
        self._on_first = on_first
        # A terminal that closes sends SIGHUP, and so does its shell.
        self._may_repeat = {signal.SIGHUP, *[signal.SIGTERM] * patient}

    @contextmanager
    def handled(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
            yield
            return
        before = {number: signal.signal(number, self._handle) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @staticmethod
    def ask_to_stop() -> None:
        """From any thread, with the effect of a first SIGTERM and never of a second."""
        handling = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if isinstance(handling, StopSignals) and handling.received is None:
            handling._handle(signal.SIGTERM, None)

    def pause_if_received(self) -> None:
        if self.received:
            raise PauseError(self.received)

    def _handle(self, number: int, frame: object) -> None:
        discard_unread_output()
        if self.received is None:
            self.received, self._time = signal.Signals(number), monotonic()
            self._on_first(self.received)
        elif monotonic() - self._time > _ECHO and number not in self._may_repeat:
            raise Interrupted(number, f"Stopped at once by a second signal ({signal.Signals(number).name}), unsaved.")
