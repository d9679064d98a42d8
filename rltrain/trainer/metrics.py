"""What a run measures: figures that are averaged until the next line of the log, and where the time goes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from time import perf_counter
from typing import Any, SupportsFloat

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.team import PLAYED, RETURN, TeamSpecs, group_returns
from rltrain.core.transfers import to_numpy, widened
from rltrain.distributed.ranks import Ranks
from rltrain.replay.ring import fixed_columns
from rltrain.runtime.shortcuts import squares_are_finite


class Metrics:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}
        self.frames = 0  # of the last line

    def add(self, tag: str, total: SupportsFloat, count: float = 1) -> None:
        """Add one value, or the total of ``count`` values."""
        if type(total) is not float and isinstance(total, Tensor):  # asking torch shows in the time of a frame
            total = total.detach()
        old_total, old_count = self._sums.get(tag, (0.0, 0.0))
        self._sums[tag] = old_total + float(total), old_count + count

    def add_sums(self, sums: Mapping[str, Sequence[float]]) -> None:
        """A total and a count for each tag."""
        for tag, (total, count) in sums.items():
            old_total, old_count = self._sums.get(tag, (0.0, 0.0))
            self._sums[tag] = old_total + total, old_count + count

    def add_each(self, tag: str, values: np.ndarray) -> None:
        """As ``add`` for one after the other, to the last bit."""
        total, count = self._sums.get(tag, (0.0, 0.0))
        self._sums[tag] = float(np.append(total, values).cumsum()[-1]), count + len(values)

    def pop_means(self, frames: int, ranks: Ranks) -> dict[str, float]:
        """Over the values of all ranks."""
        self._sums, *others = ranks.gather(self._sums)
        for theirs in others:
            self.add_sums(theirs)
        sums, self._sums, self.frames = self._sums, {}, frames
        return {tag: total / count for tag, (total, count) in sorted(sums.items())}

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums, "frames": self.frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self.frames = state["sums"], state["frames"]


class EpisodeMetrics:
    """Logs the episodes that end in a rollout. ``tasks`` has that of each env."""

    def __init__(self, metrics: Metrics, tasks: Sequence[str], team: TeamSpecs | None = None) -> None:
        self._team = team
        self._metrics, names = metrics, dict.fromkeys(tasks)
        self._envs_of = {name: np.asarray(tasks) == name for name in names if len(names) > 1}

    def add(self, rollout: TensorDict) -> None:
        if (columns := fixed_columns(rollout)) and not np.count_nonzero(columns["episode_length",]):
            return
        lengths = rollout["episode_length"]
        if self._team and (over := lengths > 0).any():
            for name, returns in group_returns(self._team, *(to_numpy(rollout[key][over]) for key in (RETURN, PLAYED))):
                self._metrics.add_each(f"train/return/{name}", returns)
        if not (lengths.is_cpu or self._envs_of):
            self._add_sums(lengths, rollout["episode_return"])
        elif np.count_nonzero(lengths := (lengths if lengths.is_cpu else lengths.cpu()).numpy()):
            returns, ended = rollout["episode_return"].numpy(force=True), lengths > 0
            self._metrics.add_each("train/return", returns[ended])
            self._metrics.add_each("train/length", lengths[ended])
            for task, envs in self._envs_of.items():
                if len(own := returns[ended & envs]):
                    self._metrics.add_each(f"train/return/{task}", own)

    def _add_sums(self, lengths: Tensor, returns: Tensor) -> None:
        """Only three numbers leave the device."""
        ended = lengths > 0
        values = torch.stack([widened(each) for each in (ended, lengths, torch.where(ended, returns, 0))])
        count, length, total = values.flatten(1).sum(1).tolist()
        if count:
            self._metrics.add("train/return", total, count)
            self._metrics.add("train/length", length, count)


class StepMetrics:
    """Sums what updates log in a tensor, since a step may not read a value back."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(_MOST_TAGS, 2, device=device)  # each tag's total, and how many values that holds
        self._view: Any = self._sums.numpy() if device.type == "cpu" else self._sums  # numpy is quicker to call

    def add(self, values: Mapping[str, Tensor], counts: Mapping[str, Tensor] | None = None) -> None:
        """``counts`` has 0 for a tag that is to be left out this time, or 1."""
        for tag, value in values.items():
            (total, count), counted = self._sums[_slot(tag)], (counts or {}).get(tag)
            total.add_(value if counted is None else torch.where(counted > 0, value, 0))
            count.add_(1 if counted is None else counted)

    def are_finite(self) -> bool:
        """A quick test, which very large sums fail too."""
        return math.isfinite(self._sums.square().sum()) if self._view is self._sums else squares_are_finite(self._view)

    def pop(self) -> dict[str, list[float]]:
        """The total and the count of each tag that was logged since the last call."""
        sums = self.state_dict()
        self._view[...] = 0
        return sums

    def state_dict(self) -> dict[str, list[float]]:
        return {tag: pair for tag, pair in zip(_tags, self._view[: len(_tags)].tolist(), strict=True) if pair[1]}

    def load_state_dict(self, state: Mapping[str, list[float]]) -> None:
        self._sums.zero_()
        for tag, pair in state.items():
            self._sums[_slot(tag)].copy_(torch.tensor(pair))


_MOST_TAGS = 256
_tags: list[str] = []


@cache
def _slot(tag: str) -> int:
    """A tag's row, the same in the whole process: a step may not change the state of the objects that it uses."""
    if len(_tags) == _MOST_TAGS:
        raise InputError(f"The loss logs more than {_MOST_TAGS} tags. Log fewer.")
    _tags.append(tag)
    return len(_tags) - 1


class Timers:
    """Seconds spent so far, by activity: ``with timers("collect"): ...``."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._running: list[tuple[str, float]] = []

    # By hand, because contextlib's generators show in the time of a frame.
    def __call__(self, activity: str) -> "Timers":
        self._running.append((activity, perf_counter()))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        activity, start = self._running.pop()
        self.seconds[activity] += perf_counter() - start

    def measure(self, activity: str, owner: object, method: str) -> None:
        """Time every later call of one object's method, so that code that is not measured pays nothing."""
        call = getattr(owner, method)

        def timed(*arguments: object) -> None:
            with self(activity):
                call(*arguments)

        setattr(owner, method, timed)
