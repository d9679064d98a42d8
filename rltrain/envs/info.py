"""Reduces chosen values of an env's ``info`` to one number for each episode."""

import math
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.core.console import log
from rltrain.core.errors import suggest
from rltrain.core.settings import check_value
from rltrain.core.tree import leaves

Reduction = Literal["sum", "mean", "last", "min", "max", "rate"]

# From an episode's value so far and a step's, to the next value so far.
_FOLDS: dict[Reduction, Callable[[float, float], float]] = {
    "sum": operator.add,
    "mean": operator.add,
    "last": lambda _, new: new,
    "min": min,
    "max": max,
    "rate": lambda _, new: new,
}


class Column(NamedTuple):
    key: str
    reduction: Reduction

    @property
    def name(self) -> str:
        return f"info/{self.key}_{self.reduction}"


class LoggedInfo:
    """What ``env.log_info`` asks for. An episode is a row with a value for each column: NaN if it never had the key."""

    def __init__(self, wanted: Mapping[str, Any] | None = None) -> None:
        self.columns = list(dict.fromkeys(_read_columns(wanted or {})))
        self.given: set[str] = set()  # the names that some episode has had a value for
        self.last_keys: list[str] = []  # of the info that ended an episode without a wanted key
        self._said: set[tuple[str, str]] = set()

    def __len__(self) -> int:
        return len(self.columns)

    def totals(self, episodes: np.ndarray, tasks: Sequence[str] | None = None) -> dict[str, tuple[float, int]]:
        """By name, the total over the episodes that count and their number; also by task, given each episode's.

        An episode without the key counts as 0 in a sum or a rate. That is true only for a name in ``given``: any
        other may be a slip of the finger.
        """
        groups: dict[str, Any] = {"": episodes}
        if tasks is not None:
            groups |= {f"/{task}": episodes[np.asarray(tasks) == task] for task in dict.fromkeys(tasks)}
        totals = {}
        for suffix, rows in groups.items():
            for column, values in zip(self.columns, rows.T, strict=True):
                known = values[~np.isnan(values)]
                if len(known) or column.name in self.given:  # a task that never succeeds has a rate too
                    self.given.add(column.name + suffix)
                if count := len(values if column.reduction in ("sum", "rate") else known):
                    totals[column.name + suffix] = float(known.sum()), count
        return totals

    def means(self, episodes: np.ndarray, tasks: Sequence[str] | None = None) -> dict[str, float]:
        totals = self.totals(episodes, tasks)
        return {name: total / count for name, (total, count) in totals.items() if name in self.given}

    def is_first(self, occasion: str, key: str) -> bool:
        """So that all the envs of a process say a thing once."""
        first = (occasion, key) not in self._said
        self._said.add((occasion, key))
        return first

    def warn_of_absent(self, key: str, last_info: Mapping[str, Any]) -> None:
        keys = self.last_keys = [".".join(map(str, path)) for path, _ in leaves(last_info)]
        hint = suggest(key, keys) if keys else "Its last info was empty."
        log.warning(f"env.log_info: an episode had no info '{key}', so it is not logged until one has. {hint}")

    def warn_of_value(self, key: str, given: Any) -> None:
        if self.is_first("value", key):  # a metric for the log is not worth a run
            shown = " ".join(reprlib.repr(given).split())
            inside = f" Name one of its keys, as in '{key}.{next(iter(given))}'." if _has_keys(given) else ""
            log.warning(
                f"env.log_info: info '{key}' is {shown}, not a finite number. Such values are left out.{inside}"
            )


class Tally:
    """One env's episode so far, which ``write`` puts into ``row``."""

    def __init__(self, wanted: LoggedInfo, row: np.ndarray) -> None:
        self._wanted, self._row = wanted, row
        self.clear()

    def clear(self) -> None:
        self.values, self.counts = [0.0] * len(self._wanted), [0] * len(self._wanted)

    def add(self, info: Mapping[str, Any], counts_before: list[int]) -> None:
        """Take what has not been taken since ``counts_before``, as it has by a tap inside a frame skip."""
        for place, (key, reduction) in enumerate(self._wanted.columns):
            count = self.counts[place]
            if count == counts_before[place] and (value := self._number(info, key)) is not None:
                self.values[place] = _FOLDS[reduction](self.values[place], value) if count else value
                self.counts[place] += 1

    def write(self) -> None:
        for place, ((_, reduction), count) in enumerate(zip(self._wanted.columns, self.counts, strict=True)):
            so_far = self.values[place] if count else math.nan
            if count and reduction in ("mean", "rate"):
                so_far = so_far / count if reduction == "mean" else so_far != 0
            self._row[place] = so_far

    def warn_of_absent_keys(self, last_info: Mapping[str, Any]) -> None:
        for (key, _), count in zip(self._wanted.columns, self.counts, strict=True):
            if self._wanted.is_first("episode", key) and not count and look_up(last_info, key) is None:
                self._wanted.warn_of_absent(key, last_info)

    def _number(self, info: Mapping[str, Any], key: str) -> float | None:
        given = value = look_up(info, key)
        if given is None:
            return None
        if not isinstance(value, float | int):
            with suppress(ValueError, TypeError, RuntimeError, AttributeError):
                value = value.item()  # numpy's and torch's, with one element
        if isinstance(value, float | int) and math.isfinite(value):
            return float(value)
        self._wanted.warn_of_value(key, given)
        return None


class Tap(gym.Wrapper):
    """Shows each step's info to a tally. The ``outermost`` tap sees whole episodes, as the agent does."""

    def __init__(self, env: gym.Env, tally: Tally, outermost: bool = False) -> None:
        super().__init__(env)
        self._tally, self._outermost = tally, outermost

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        self._tally.clear()  # afterwards, since the steps of a noop start do not count
        return result

    def step(self, action: Any) -> Any:
        counts_before = self._tally.counts.copy()
        result = self.env.step(action)
        match result:  # the batch explains any other form
            case [_, _, terminated, truncated, info]:
                self._tally.add(info or {}, counts_before)
                if self._outermost:  # an inner tap also sees a noop start, when the row still holds the last episode
                    self._tally.write()
                    if terminated or truncated:
                        self._tally.warn_of_absent_keys(info or {})
        return result

    def state_dict(self) -> dict[str, Any]:
        return {"values": self._tally.values.copy(), "counts": self._tally.counts.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tally.values, self._tally.counts = state["values"], state["counts"]


def _read_columns(wanted: Mapping[str, Any]) -> list[Column]:
    columns = []
    for path, reductions in leaves(wanted):
        key = ".".join(map(str, path))
        if reductions is not None:
            for reduction in reductions if isinstance(reductions, list | tuple) else [reductions]:
                columns.append(Column(key, check_value(reduction, Reduction, f"env.log_info.{key}")))
    return columns


def look_up(info: Mapping[str, Any], key: str) -> Any:
    """A dot leads into a nested dict, or is part of a name, as in ``TimeLimit.truncated``."""
    if key in info or "." not in key:
        return info.get(key)
    for name, part in info.items():
        if isinstance(part, Mapping) and key.startswith(f"{name}."):
            return look_up(part, key.removeprefix(f"{name}."))
    return None


def _has_keys(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value)
