"""What the user reads: news on standard output, warnings and errors on standard error."""

import logging
import os
import select
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from typing import Any, TextIO

from rltrain.core.errors import InputError, Interrupted, RLTrainError

log = logging.getLogger("rltrain")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        show_message(record.levelno, record.getMessage())


def show_message(level: int, message: str) -> None:
    """The streams are looked up each time, because a progress bar replaces them while it shows."""
    if level < logging.WARNING:
        _show(message, sys.stdout)
    elif level < logging.ERROR:  # report_failure shows an error, once the run has closed
        _show(f"Warning: {message}", sys.stderr)


def _show(text: str, stream: TextIO) -> None:
    """A run outlives the reader of its output. Ctrl-C ends a ``tee`` at once, while the run has yet to save."""
    try:
        print(text, file=stream, flush=True)
    except OSError:  # a full disk gets its own error
        discard_unread_output()


def discard_unread_output() -> None:
    """Once a terminal or a pipe has closed, the user's own prints and Python's last flush would fail too."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLHUP)
    for descriptor, event in poller.poll(0):
        if event & (select.POLLHUP | select.POLLERR):
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


class _Labelled:
    """A stream that several processes share. It is no terminal, or their progress bars would collide."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream, self._label, self._unfinished = stream, label, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self._stream.write("".join(f"{self._label}{line}\n" for line in lines))
        self._stream.flush()
        return len(text)

    def flush(self) -> None:
        self.write("\n" * bool(self._unfinished))

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def table(rows: Sequence[Sequence[str]], to_the_right: Collection[int] = ()) -> str:
    """``to_the_right`` are the places of the columns that hold numbers."""
    from rich.cells import cell_len  # some letters are two cells wide

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad(place: int, cell: str) -> str:
        space = " " * (widths[place] - cell_len(cell))
        return space + cell if place in to_the_right else cell + space

    return "\n".join("  ".join(starmap(pad, enumerate(row))).rstrip() for row in rows)


def label_output(label: str) -> None:
    """Begin each line that this process prints from now on with ``label``."""
    sys.stdout, sys.stderr = _Labelled(sys.stdout, label), _Labelled(sys.stderr, label)


@contextmanager
def labelled_output(label: str) -> Iterator[None]:
    streams = sys.stdout, sys.stderr
    label_output(label)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        sys.stdout, sys.stderr = streams


@contextmanager
def standard_output_reserved() -> Iterator[None]:
    """Within the block only ``sys.stdout`` reaches standard output, and afterwards nothing does.

    C code, child processes and whatever runs at exit print to standard error instead.
    """
    if sys.stdout is None or sys.stderr is None:  # closed by the caller
        yield
        return
    original = sys.stdout
    with os.fdopen(os.dup(1), "w", encoding=original.encoding, errors=original.errors) as sys.stdout:
        os.dup2(2, 1)
        try:
            yield
        finally:
            sys.stdout = original


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
        handler.close()


@contextmanager
def console_logging() -> Iterator[None]:
    if any(isinstance(handler, _Console) for handler in log.handlers):
        yield
    else:
        with logging_to(_Console()):
            yield


@contextmanager
def exit_is_a_fault() -> Iterator[None]:
    """A ``sys.exit`` in the user's code would end a whole sweep, and with code 0 look like success."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"The run was ended by sys.exit({error.code!r}).") from error


def explain(error: BaseException) -> str:
    """One message for a fault that rltrain understands, and the traceback for any other."""
    if isinstance(error, KeyboardInterrupt):
        return str(error) or "Interrupted."
    if isinstance(error, RLTrainError):
        return f"Error: {error}"
    return "".join(traceback.format_exception(error)).rstrip()


def report_failure(error: BaseException, heading: str = "") -> int:
    """Show the error, and return the exit code for it."""
    _show(heading + explain(error), sys.stderr)
    if isinstance(error, Interrupted):
        return 128 + error.signal_number
    return 130 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, InputError) else 1


def divert_log(take: Callable[[int, str], None]) -> None:
    """From now on, hand the level and the text of each of rltrain's messages to ``take``, and to nothing else."""

    class Diverted(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            take(record.levelno, record.getMessage())

    log.handlers, log.propagate = [Diverted()], False
    log.setLevel(logging.INFO)
