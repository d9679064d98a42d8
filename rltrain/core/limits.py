"""How large a config may be. The limits are far above real use, and turn a hang into a quick refusal."""

from enum import Enum
from itertools import accumulate

from rltrain.core.errors import InputError

MAX_JOBS = 10_000


class TooLargeError(InputError):
    def __init__(self, subject: str, excess: str) -> None:
        super().__init__(f"{subject} is too large: it has {excess}.")


class Limit(Enum):
    BYTES = 250_000, "more than {:,} bytes"
    SAVED_BYTES = 2_500_000, "more than {:,} bytes"  # saving adds indentation and escapes
    OVERRIDE = 10_000, "more than {:,} characters"
    LENGTH = 10_000, "a value of more than {:,} characters"
    LEVELS = 32, "more than {} levels of nesting, or contains itself"
    VALUES = 10_000, "more than {:,} values, once expanded"
    CHARACTERS = 250_000, "more than {:,} characters, once expanded"
    INTERPOLATIONS = 1000, "more than {:,} interpolations, once expanded"
    READS = 500, "too many files, or one that includes itself"  # about three for each defaults list that names a file

    def __init__(self, most: int, excess: str) -> None:
        self.most, self.excess = most, excess.format(most)

    def check(self, subject: str, amount: int) -> None:
        if amount > self.most:
            raise TooLargeError(subject, self.excess)


class SizeGuard:
    """Adds up what a config expands to, and stops at the first limit. It may have ``spare`` more values and text."""

    def __init__(self, subject: str, spare: int = 0) -> None:
        self._subject, self._values, self._characters = subject, -spare, -spare

    def add(self, value: object, depth: int = 0) -> None:
        text = value if isinstance(value, str) else ""
        self._values, self._characters = self._values + 1, self._characters + len(text)
        # OmegaConf parses an interpolation by recursion.
        Limit.LEVELS.check(self._subject, max(depth, bracket_depth(text)) if "${" in text else depth)
        Limit.LENGTH.check(self._subject, len(text))
        Limit.VALUES.check(self._subject, self._values)
        Limit.CHARACTERS.check(self._subject, self._characters)


def bracket_depth(text: str) -> int:
    return max(accumulate(((char in "[{(") - (char in "]})") for char in text), initial=0))
