"""Notices observations whose changes are lost in float32, such as a timestamp."""

import numpy as np

from rltrain.core.console import log

_CHECKS = (16, 32, 64, 128)  # numbers of samples
_FEW_LEVELS = 16
_ROUNDING = 1e-13  # a change by this share of a value is float64's own rounding


class Resolution:
    """Samples one field's values, ever more rarely, over its first ten thousand or so."""

    def __init__(self, name: str) -> None:
        self._name, self._wait = name, 0
        self._samples: list[np.ndarray] = []

    @property
    def is_done(self) -> bool:
        return self._wait < 0

    def watch(self, value: np.ndarray) -> None:
        self._wait -= 1
        if self._wait != -1:
            return
        self._samples.append(value.ravel()[:4096].astype(np.float64))
        count = len(self._samples)
        if count < _CHECKS[-1] and not (count in _CHECKS and self._warns()):
            self._wait = count**2 // 64
        elif count == _CHECKS[-1]:
            self._warns()

    @np.errstate(all="ignore")  # values that are not finite are refused elsewhere
    def _warns(self) -> bool:
        exact = np.sort(self._samples, axis=0)
        size, spread = np.abs(exact[-1]), exact[-1] - exact[0]
        step = np.spacing(size.astype(np.float32))
        merged = 2 * _count_distinct(exact.astype(np.float32)) <= _count_distinct(exact)
        for element in np.flatnonzero(merged & (_ROUNDING * size < spread) & (spread < _FEW_LEVELS * step)):
            log.warning(
                f"float32 cannot resolve element {element} of {self._name}: it varies by {spread[element]:.3g} around "
                f"{exact[0, element]:.3g}, where float32 has steps of {step[element]:.3g}. If the policy needs it, "
                "subtract the offset in the env."
            )
            return True
        return False


def _count_distinct(ordered: np.ndarray) -> np.ndarray:
    return np.asarray(1 + np.count_nonzero(np.diff(ordered, axis=0), axis=0))
