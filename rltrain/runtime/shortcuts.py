"""C for the usual case of the work on each frame (``csrc/shortcuts.h``).

A shortcut returns None for any other case, and without the extension for all. Its caller then does the whole job.
"""

import math
from collections.abc import Callable

import numpy as np


def _shortcut(name: str) -> Callable[..., bool | None]:
    try:
        from rltrain.runtime import _native
    except ImportError:
        return lambda *_: None
    return getattr(_native, name, lambda *_: None)  # a build that is older than the source


_copy_to_row, scale_to_bounds, write_step = map(_shortcut, ("copy_to_row", "scale_to_bounds", "write_step"))
either, _is_moderate, to_grey, resize = map(_shortcut, ("either", "is_moderate", "to_grey", "resize"))
draw_from_range, put_rows, take_rows = map(_shortcut, ("draw_from_range", "put_rows", "take_rows"))


def squares_are_finite(values: np.ndarray) -> bool:
    """Whether their sum is. No other test of a whole array is as quick."""
    return _is_moderate(values) or math.isfinite(np.vdot(values, values))


def copy_to_row(pairs: list[tuple[np.ndarray, np.ndarray]], index: int) -> None:
    """``rows[index] = source`` for each pair."""
    if not _copy_to_row(pairs, index):
        for rows, source in pairs:
            rows[index] = source
