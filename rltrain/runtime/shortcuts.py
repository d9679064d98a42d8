"""C for the usual case of the work on each frame (``csrc/shortcuts.h``).

A shortcut returns None for any other case, and without the extension for all. Its caller then does the whole job.
"""

from collections.abc import Callable

import numpy as np


def _shortcut(name: str) -> Callable[..., bool | None]:
    try:
        from rltrain.runtime import _native
    except ImportError:
        return lambda *_: None
    return getattr(_native, name, lambda *_: None)  # a build that is older than the source


_copy_to_row, scale_to_bounds, write_step = map(_shortcut, ("copy_to_row", "scale_to_bounds", "write_step"))
to_grey, resize = map(_shortcut, ("to_grey", "resize"))


def copy_to_row(pairs: list[tuple[memoryview, memoryview]], index: int) -> None:
    """``rows[index] = source`` for each pair."""
    if not _copy_to_row(pairs, index):
        for rows, source in pairs:
            np.asarray(rows)[index] = source
