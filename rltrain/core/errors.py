"""The errors that rltrain explains to its user in a line or two, without a traceback."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


class RLTrainError(Exception):
    """A fault whose message names the cause and the fix."""


class InputError(RLTrainError):
    """The user asked for something that cannot work. The command exits with 2."""


class RunError(RLTrainError):
    """A run cannot go on. The command exits with 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. The command exits with 128 plus the signal's number."""

    folder: Path | None = None  # of the run, to resume it from

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(signal_number, message)
        self.signal_number, self.message = signal_number, message

    def __str__(self) -> str:
        return self.message

    def _render_traceback_(self) -> list[str]:
        """What IPython shows."""
        return [self.message]


class PauseError(Exception):
    """Unwinds to the trainer from a point at which the whole run can be saved. Its argument is the signal."""


def describe_fault(error: BaseException) -> str:
    """For another process to report: the message of a known fault, and of any other the traceback too."""
    if isinstance(error, RLTrainError):
        return str(error)
    summary = traceback.format_exception_only(error)[0].strip()
    return f"{summary}\n{''.join(traceback.format_exception(error)).rstrip()}"


def brief_fault(error: BaseException) -> str:
    """One line, with the place that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} at {place.filename}:{place.lineno}"


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid choice, or all of them if none is near."""
    by_lowercase = {choice.lower(): choice for choice in sorted(choices)}
    if nearest := difflib.get_close_matches(str(wrong).lower(), by_lowercase, n=1):
        return f"Did you mean '{by_lowercase[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_lowercase.values())}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(module, extra) from error


def missing_extra(package: str, extra: str) -> InputError:
    return InputError(f"{package} is not installed. In your clone of rltrain, run: pip install '.[{extra}]'")
