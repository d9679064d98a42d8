"""How large a config may be. The limits are far above real use, and turn a hang into a quick refusal."""

from rltrain.core.errors import InputError

MAX_TEXT = 250_000  # characters in a file, and in a config with its aliases and interpolations expanded
MAX_VALUE_TEXT = 10_000  # characters in one value or override
MAX_VALUES = 10_000
MAX_DEPTH = 32
MAX_INTERPOLATIONS = 1000
MAX_FILE_READS = 500  # Hydra reads a file about three times for each defaults list that names it
MAX_JOBS = 10_000


class TooLargeError(InputError):
    def __init__(self, subject: str, excess: str) -> None:
        super().__init__(f"{subject} is too large: it has {excess}.")


def too_deep(subject: str) -> TooLargeError:
    return TooLargeError(subject, f"more than {MAX_DEPTH} levels of nesting, or contains itself")


class Budget:
    """Counts what a walk over a config meets, and stops the walk at the first limit."""

    def __init__(self, subject: str) -> None:
        self._subject, self._values, self._text = subject, 0, 0

    def spend(self, depth: int, value: object) -> None:
        length = len(value) if isinstance(value, str) else 0
        self._values, self._text = self._values + 1, self._text + length
        if depth > MAX_DEPTH:
            raise too_deep(self._subject)
        if length > MAX_VALUE_TEXT:
            raise TooLargeError(self._subject, f"a value of more than {MAX_VALUE_TEXT:,} characters")
        if self._values > MAX_VALUES:
            raise TooLargeError(self._subject, f"more than {MAX_VALUES:,} values, once expanded")
        if self._text > MAX_TEXT:
            raise TooLargeError(self._subject, f"more than {MAX_TEXT:,} characters, once expanded")
