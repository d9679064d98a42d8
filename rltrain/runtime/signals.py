"""Keeps signal handlers, such as a timer's or a profiler's, from passing for part of a step."""

import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rltrain.core.signals import stop_signals


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """Python's handlers run when the block ends, as they do after a long call of C. Signals to stop do not wait.

    Blocking the signals would not do: another thread would take them, and Python would still call the handler here.
    """
    received: set[int] = set()

    def call_if_received(number: int) -> None:
        if number in received and callable(handler := signal.getsignal(number)):
            handler(number, inspect.currentframe())

    with ExitStack() as calls, ExitStack() as restorers:
        if threading.current_thread() is threading.main_thread():  # which alone runs handlers
            for number in signal.valid_signals().difference(stop_signals()):
                if callable(handler := signal.getsignal(number)):
                    calls.callback(call_if_received, number)
                    restorers.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: received.add(number))
        yield
