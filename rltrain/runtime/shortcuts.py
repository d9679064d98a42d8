"""C for the usual case of the work on each frame (``csrc/shortcuts.h``).

A shortcut returns None for any other case, and without the extension for all. Its caller then does the whole job.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def _shortcut(name: str, otherwise: Callable[..., Any] = lambda *_: None) -> Callable[..., bool | None]:
    try:
        from rltrain.runtime import _native
    except ImportError:
        return otherwise
    return getattr(_native, name, otherwise)  # a build that is older than the source


def _copy_in_numpy(pairs: tuple[tuple[np.ndarray, np.ndarray], ...], index: int) -> None:
    for rows, source in pairs:
        rows[index] = source


copy_into_row = _shortcut("copy_into_row", _copy_in_numpy)
scale_to_bounds, write_step = map(_shortcut, ("scale_to_bounds", "write_step"))
either, is_moderate, to_grey, resize = map(_shortcut, ("either", "is_moderate", "to_grey", "resize"))
draw_from_range, put_rows, take_rows = map(_shortcut, ("draw_from_range", "put_rows", "take_rows"))


def squares_are_finite(values: np.ndarray) -> bool:
    """Whether their sum is. No other test of a whole array is as quick."""
    return is_moderate(values) or math.isfinite(np.vdot(values, values))
