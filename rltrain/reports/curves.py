"""One learning curve from those of several seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rltrain.reports.statistics import SEEDS_FOR_INTERVAL, iqm, iqm_interval

Line = tuple[np.ndarray, np.ndarray]  # x, which rises, and y

_POINTS = 150


@dataclass(frozen=True)
class Curve:
    """It spans only what every run covers, so n is the same all along and nothing is extrapolated."""

    x: np.ndarray
    returns: np.ndarray  # a row for each run
    rest: list[Line]  # of single runs: what lies beyond x, or all of them if there is no interval

    @property
    def n(self) -> int:
        return len(self.returns)

    @property
    def iqm(self) -> np.ndarray:
        return iqm(self.returns)

    @cached_property
    def interval(self) -> np.ndarray | None:
        """The low and the high line. They are costly, and a chart of many groups shows only a few."""
        return iqm_interval(self.returns) if len(self.x) else None


def combine(lines: Sequence[Line]) -> Curve | None:
    if not (lines := [smooth(line) for line in lines if len(line[0])]):
        return None
    start, end = max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines)
    grid = np.unique(np.concatenate([x for x, _ in lines]))
    grid = grid[(start <= grid) & (grid <= end)]
    if len(grid) > _POINTS:
        grid = np.linspace(start, end, _POINTS)
    returns = np.stack([np.interp(grid, x, y) for x, y in lines])
    each_whole = not len(grid) or 1 < len(lines) < SEEDS_FOR_INTERVAL
    rest = list(lines) if each_whole else [_from(end, x, y) for x, y in lines if x[-1] > end]
    return Curve(grid, returns, rest)


def smooth(line: Line) -> Line:
    """Average neighbours where there are more points than a chart can show. Picking some would add noise."""
    x, y = line
    if len(x) <= _POINTS:
        return line
    starts = np.arange(0, len(x), math.ceil(len(x) / _POINTS))
    sizes = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes


def _from(start: float, x: np.ndarray, y: np.ndarray) -> Line:
    later = np.append(start, x[x > start])
    return later, np.interp(later, x, y)
