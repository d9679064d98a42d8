"""The contract of a reader, which yields episodes, and the cutting of flat arrays into them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space

from rltrain.core.errors import InputError
from rltrain.core.transfers import as_array
from rltrain.core.tree import leaves, map_leaves

_BYTES_AT_ONCE = 2**25
_MOST_PARTS = 16  # a longer tuple is more likely one of steps, as zip gives


@dataclass
class Episode:
    """One episode, or a stretch of one, in the env's own units. Each array has time as its first axis.

    Args:
        observations: An array, or a dict or tuple of them. It has one row more than ``actions``, or as many if the
            final observation was not recorded. Then the last step is learned from only if it terminated.
        actions: Likewise, with a row for each step.
        rewards: One for each step, or None if the data have none.
        terminated: True if it ended in a final state, and False if it was cut short. None if the data do not tell
            the two apart: it then counts as cut short if it is as long as the time limit.
        name: Where it comes from, for messages.
        spaces: The observation and action spaces, if the data state them. They serve when there is no env.
        fields: An array for each frame field that the env or the actor adds, with a row for each step.
    """

    observations: Any
    actions: Any
    rewards: Any = None
    terminated: bool | None = False
    name: str = ""
    spaces: tuple[Space, Space] | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)


def split_episodes(
    observations: Any,
    actions: Any,
    rewards: Any = None,
    terminations: Any = None,
    truncations: Any = None,
    next_observations: Any = None,
    name: str = "",
) -> Iterator[Episode]:
    """The episodes in flat arrays that have a row for each step. Arrays in a file are read a piece at a time.

    An episode ends where a flag is set, where ``next_observations`` differs from the next row's observation, and at
    the last row. ``observations`` may have one more row, if the arrays hold a single episode.
    """
    observations, actions, next_observations = map(as_tree, (observations, actions, next_observations))
    where, count = f"{name}: " * bool(name), count_rows(actions, f"{name}: " * bool(name) + "actions")
    columns = {"rewards": rewards, "terminations": terminations, "truncations": truncations}
    for label, rows in (columns | {"next_observations": next_observations}).items():
        if rows is not None and (found := count_rows(rows, where + label)) != count:
            raise InputError(
                f"{where}{label} has {found:,} rows and actions has {count:,}. They need one for each step."
            )
    terminated, truncated = (
        read_flags(columns[label], count, where + label) for label in ("terminations", "truncations")
    )
    ends = terminated | truncated
    has_final = (found := count_rows(observations, f"{where}observations")) == count + 1 and not ends[:-1].any()
    if found != count and not has_final:
        raise InputError(f"{where}observations has {found:,} rows and actions has {count:,}. They need one a step.")
    if next_observations is not None:
        ends[:-1] |= _jumps(observations, next_observations, count, where)
    ends[-1:] = True
    start = 0
    for stop in (np.flatnonzero(ends) + 1).tolist():
        if next_observations is None:
            seen = rows_between(observations, start, stop + has_final)
        else:
            final = rows_between(next_observations, stop - 1, stop)
            seen = map_leaves(lambda *parts: np.concatenate(parts), rows_between(observations, start, stop), final)
        paid = None if rewards is None else rewards[start:stop]
        yield Episode(
            seen,
            rows_between(actions, start, stop),
            paid,
            bool(terminated[stop - 1]),
            f"{where}the episode from row {start:,}",
        )
        start = stop


def as_tree(rows: Any) -> Any:
    """With plain dicts for dicts, tuples and lists of dicts, under keys of text, as frames have them."""
    if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
        rows = {key: [row.get(key) for row in rows] for key in rows[0]}
    if isinstance(rows, tuple) and len(rows) > _MOST_PARTS:
        raise InputError(
            f"A tuple in a dataset holds the parts of a Tuple space, and one has {len(rows):,}. "
            "For steps, give a list or an array. For so many parts, give a dict with their places as keys."
        )
    if isinstance(rows, Mapping | tuple):
        parts = rows.items() if isinstance(rows, Mapping) else enumerate(rows)
        return {str(key): as_tree(part) for key, part in parts}
    return rows


def count_rows(tree: Any, name: str) -> int:
    """The length that all its arrays share."""
    try:
        counts = {".".join((name, *path)): len(rows) for path, rows in leaves(tree)}
    except TypeError:
        counts = {}
    if not counts:
        raise InputError(f"{name} must be an array with a row for each step, or a dict of such arrays.")
    (first, count), *others = counts.items()
    for other, found in others:
        if found != count:
            raise InputError(f"{first} has {count:,} rows, and {other} has {found:,}. They need as many.")
    return count


def as_numbers(rows: Any, name: str) -> np.ndarray:
    """One array, or an InputError that names the first row that is ragged or holds no numbers."""
    if (array := _numbers(rows)) is not None:
        return array
    shape = None
    for step, row in enumerate(rows):
        if (values := _numbers(row)) is None:
            raise InputError(f"{name} holds {row!r:.60} in row {step:,}, where numbers are needed.")
        if values.shape != (shape := values.shape if shape is None else shape):
            raise InputError(f"{name} is ragged: row {step:,} has shape {values.shape}, and those before it {shape}.")
    return np.array([as_array(row) for row in rows])


def _numbers(rows: Any) -> np.ndarray | None:
    try:
        array = as_array(rows)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def rows_between(tree: Any, start: int | None, stop: int | None) -> Any:
    return map_leaves(lambda rows: rows[start:stop], tree)


def read_flags(rows: Any, count: int, name: str) -> np.ndarray:
    """One for each step. A single flag is that of the last."""
    if rows is None or np.isscalar(rows):
        return (np.arange(count) == count - 1) & bool(rows)
    if len(flags := as_numbers(rows[:], name).ravel()) != count:
        raise InputError(
            f"{name} has {len(flags):,} values and actions has {count:,} rows. It needs one for each step."
        )
    if not np.isin(flags, (0, 1)).all():
        row = np.isin(flags, (0, 1)).argmin()
        raise InputError(f"{name} holds {rows[row]} in row {row:,}, where one flag is needed: 0 or 1.")
    return flags.astype(bool)


def _jumps(observations: Any, successors: Any, count: int, where: str) -> np.ndarray:
    """For each row but the last, whether its successor is another than the next row's observation."""
    jumps, following = np.zeros(max(0, count - 1), bool), dict(leaves(successors))
    for path, rows in leaves(observations):
        name = ".".join(("observations", *path))
        if path not in following:
            raise InputError(f"{where}next_{name} is missing, though there is {name}.")
        step = max(1, _BYTES_AT_ONCE // max(1, as_numbers(rows[:1], where + name).nbytes))
        for start in range(0, count - 1, step):
            stop = min(start + step, count - 1)
            now = as_numbers(rows[start : stop + 1], where + name)[1:]
            then = as_numbers(following[path][start:stop], f"{where}next_{name}")
            if now.shape != then.shape:
                raise InputError(
                    f"{where}the rows of {name} have shape {now.shape[1:]}, and of next_{name} {then.shape[1:]}."
                )
            jumps[start:stop] |= (now.astype(np.float32) != then.astype(np.float32)).reshape(len(now), -1).any(1)
    return jumps
