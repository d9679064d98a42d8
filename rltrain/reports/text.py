"""Names and numbers as a report shows them."""

import math
from collections.abc import Iterable


def printable(value: object) -> str:
    """With escapes in place of control characters, which would steer a terminal or spoil a file."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def shorten(text: str, width: int) -> str:
    """Cut out of the middle, since paths and settings often differ at their ends."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def decimals(scores: Iterable[float]) -> int:
    """Enough to give a typical score four digits, and the gap between the extremes two."""
    values = sorted(scores) or [0.0]
    typical, gap = sorted(map(abs, values))[len(values) // 2], values[-1] - values[0]
    needed = [digits - 1 - math.floor(math.log10(size)) for size, digits in ((typical, 4), (gap, 2)) if size]
    return min(max([0, *needed]), 8)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def compact(number: float) -> str:
    """Such as 250k and 1.5M."""
    size, suffix = next((unit for unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if number >= 0.9995 * unit[0]), (1, ""))
    return f"{number / size:.3g}{suffix}"


def time_unit(seconds: float) -> tuple[int, str]:
    return (3600, "h") if seconds >= 3 * 3600 else (60, "min") if seconds >= 180 else (1, "s")


def duration(seconds: float) -> str:
    size, unit = time_unit(seconds)
    return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}"
