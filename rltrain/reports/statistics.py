"""Scores and curves over seeds, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations

import numpy as np
from scipy import optimize, stats

from rltrain.core.scoring import SEEDS_FOR_VERDICT

ERROR_RATE = 0.05
SEEDS_FOR_INTERVAL = 3
FEW_SEEDS, OVERLAP, FAILURES = "too few seeds", "overlapping evidence", "failed runs"

_RESAMPLES = 5000
_TRIM = 0.25
_Z = float(stats.norm.isf(ERROR_RATE / 2))
Line = tuple[np.ndarray, np.ndarray]  # x, which rises, and y

_POINTS = 150


def iqm(scores: np.ndarray) -> np.ndarray:
    """The interquartile mean over the first axis."""
    return stats.trim_mean(scores, _TRIM, axis=0)


def iqm_interval(scores: np.ndarray) -> np.ndarray | None:
    """The ends of the percentile bootstrap interval of ``iqm``, on a new first axis."""
    if len(scores) < SEEDS_FOR_INTERVAL:
        return None
    ordered = np.sort(scores, axis=0)
    resampled = (ordered - ordered[0]).T @ _resample_weights(len(scores))  # from the least, so equal scores stay exact
    tail = round(_RESAMPLES * ERROR_RATE / 2)
    return ordered[0] + np.sort(resampled)[..., [tail - 1, -tail]].T  # several times faster than np.quantile


@cache
def _resample_weights(n: int) -> np.ndarray:
    """A resample's IQM is a weighted sum of the sorted scores, so one product bootstraps a whole curve."""
    cut = int(_TRIM * n)
    kept = np.sort(np.random.default_rng(0).integers(n, size=(_RESAMPLES, n)))[:, cut : n - cut]
    return np.stack([(kept == rank).mean(axis=1) for rank in range(n)])


def probability_of_beating(first: np.ndarray, second: np.ndarray) -> float:
    """That a run of the first scores more than a run of the second. A tie counts half."""
    return float(np.sign(first[:, None] - second).mean() + 1) / 2


@cache
def probability_interval(probability: float, m: int, n: int) -> tuple[float, float]:
    """Newcombe's score interval (2006). A bootstrap would claim certainty whenever a few scores do not overlap."""

    def lowest(seen: float) -> float:
        def excess(true: float) -> float:
            spread = 1 + ((m + n) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
            return seen - true - _Z * math.sqrt(true * (1 - true) * spread / (m * n))

        return optimize.brentq(excess, 0, min(seen, 1 - 1e-12)) if seen else 0.0

    return lowest(probability), 1 - lowest(1 - probability)


@dataclass(frozen=True, eq=False)
class Sample:
    """A group's final scores, one for each seed."""

    scores: np.ndarray
    failures: int  # seeds that failed, and so have no score
    iqm: float
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, scores: Sequence[float], failures: int = 0) -> "Sample":
        array = np.array(scores, dtype=float)
        ends = iqm_interval(array)
        return cls(array, failures, float(iqm(array)), None if ends is None else (float(ends[0]), float(ends[1])))

    def negated(self) -> "Sample":
        """For a metric of which lower is better."""
        return Sample(-self.scores, self.failures, -self.iqm, self.interval and (-self.interval[1], -self.interval[0]))


@dataclass(frozen=True)
class Comparison:
    probability: float  # that a run of the first beats a run of the second
    interval: tuple[float, float]
    p_value: float | None  # adjusted for the number of pairs
    doubt: str | None  # why it is inconclusive, or None if the first is better


def compare(samples: Sequence[Sample]) -> dict[tuple[int, int], Comparison]:
    """Every pair of samples, which come in order of falling IQM."""
    pairs = {(i, j): (samples[i], samples[j]) for i, j in combinations(range(len(samples)), 2)}
    tested = [key for key, pair in pairs.items() if all(len(each.scores) >= SEEDS_FOR_VERDICT for each in pair)]
    adjusted = np.atleast_1d(stats.false_discovery_control([_rank_test(*pairs[key]) for key in tested]))
    p_values = dict(zip(tested, adjusted.tolist(), strict=True))
    return {key: _judge(*pair, p_values.get(key)) for key, pair in pairs.items()}


def _rank_test(first: Sample, second: Sample) -> float:
    """Mann and Whitney's two-sided p. The first's failures count as the worst scores, so it cannot win by them."""
    m, n = len(first.scores), len(second.scores)
    wins = round(2 * m * n * probability_of_beating(first.scores, second.scores)) // 2
    return min(1.0, 2 * _chance_of_winning(wins, m + first.failures, n))


@cache
def _chance_of_winning(wins: int, m: int, n: int) -> float:
    """Of at least so many pairs of runs, between equal groups. Any scores with that many wins give it."""
    scores = np.clip(wins - n * np.arange(m), 0, n) - np.linspace(0.1, 0.9, m)
    method = "exact" if m + n <= 100 else "asymptotic"
    return float(stats.mannwhitneyu(scores, np.arange(n), alternative="greater", method=method).pvalue)


def _judge(first: Sample, second: Sample, p_value: float | None) -> Comparison:
    probability = probability_of_beating(first.scores, second.scores)
    doubt: str | None
    if p_value is None or first.interval is None or second.interval is None:
        doubt = FEW_SEEDS
    elif first.interval[0] <= second.interval[1]:
        doubt = OVERLAP
    elif p_value <= ERROR_RATE:
        doubt = None
    else:
        doubt = FAILURES if first.failures else FEW_SEEDS if probability == 1 else OVERLAP
    interval = probability_interval(probability, len(first.scores), len(second.scores))
    return Comparison(probability, interval, p_value, doubt)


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
