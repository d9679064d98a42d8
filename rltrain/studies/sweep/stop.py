"""Passes a signal on to the jobs of a sweep, by a file: launchers have no way to reach the processes that they use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rltrain.core.signals import StopSignals
from rltrain.core.startup import import_libraries


class StopRequest:
    def __init__(self, sweep: Path) -> None:
        self._file = sweep / ".stop"
        self._received: int | None = None  # in case the file cannot be written

    def make(self, number: int) -> None:
        self._received = number
        with suppress(OSError):
            self._file.write_text(str(int(number)))

    def signal_number(self) -> int | None:
        try:
            return self._received or int(self._file.read_text())
        except (OSError, ValueError):
            return None

    @contextmanager
    def made_by_signals(self) -> Iterator[None]:
        """The first signal lets the running jobs save. A second raises at once."""
        import_libraries()
        self._file.unlink(missing_ok=True)  # of a sweep that was killed while it stopped
        try:
            with StopSignals(on_first=self.make).handled():
                yield
        finally:
            self._file.unlink(missing_ok=True)
