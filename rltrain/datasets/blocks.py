"""Checks episodes and joins them into blocks, so that short ones cost no more for each frame than long ones."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import Space

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.tree import KeyPath, leaves
from rltrain.datasets.episode import Episode, as_numbers, as_tree, count_rows, read_flags, split_episodes

OBSERVATIONS, ACTIONS, REWARDS, FIELDS = "observations", "actions", "rewards", "fields"
UNTOLD = -1  # of an episode that may have terminated or reached its time limit

_BYTES_IN_A_BLOCK, _EPISODES_IN_A_BLOCK = 2**22, 4096
_SECONDS_BETWEEN_LINES = 5.0
# What the arrays of a dataset are called in rltrain's frames and in other libraries.
_NAMES = {
    "observations": ("observations", "obs", "observation", "states"),
    "actions": ("actions", "action", "acts"),
    "rewards": ("rewards", "reward", "rews"),
    "terminations": ("terminations", "terminated", "terminals", "terminal"),
    "truncations": ("truncations", "truncated", "timeouts"),
    "next_observations": ("next_observations", "next_obs", "next_observation", "next_states"),
    "dones": ("dones", "done"),
    "episode": ("episode", "episode_id", "episode_index"),
}


@dataclass
class Block:
    """Whole episodes, end to end. Each has one more observation than steps: its last again, without ``has_final``."""

    columns: dict[KeyPath, np.ndarray]
    lengths: np.ndarray
    terminated: np.ndarray  # 1, 0 or UNTOLD
    has_final: np.ndarray
    names: list[str]
    spaces: tuple[Space, Space] | None

    @cached_property
    def starts(self) -> np.ndarray:
        """The first step of each episode, among the block's."""
        return self.lengths.cumsum() - self.lengths

    def under(self, name: str) -> dict[KeyPath, np.ndarray]:
        return {path[1:]: column for path, column in self.columns.items() if path[0] == name}

    def refusal(self, name: str, row: int, fault: str) -> InputError:
        """For a ``row`` of the columns under ``name``."""
        starts = self.starts + np.arange(len(self.starts)) * (name == OBSERVATIONS)
        episode = starts.searchsorted(row, "right") - 1
        return InputError(f"{self.names[episode]}, step {row - starts[episode]:,}: {fault}.")


def read_blocks(source: Any, unused: set[str]) -> Iterator[Block]:
    """``source`` is an iterable of episodes, or a dict of arrays. The keys that mean nothing go into ``unused``."""
    waiting, size, first, layout = list[tuple[Episode, dict[KeyPath, np.ndarray]]](), 0, "", None
    for number, episode in enumerate(_episodes_in(source, unused)):
        name = episode.name or f"Episode {number:,}"
        if not count_rows(as_tree(episode.actions), f"{name}: {ACTIONS}"):
            continue
        columns = _columns_of(episode, name)
        shapes = {path: column.shape[1:] for path, column in columns.items()}
        first, layout = (first, layout) if layout else (name, shapes)
        if shapes != layout:
            path = next(path for path in layout | shapes if shapes.get(path) != layout.get(path))
            here, there = (f"of shape {each[path]}" if path in each else "missing" for each in (shapes, layout))
            raise InputError(f"{name}: {'.'.join(path)} are {here}, and {there} in the first ({first}).")
        waiting.append((Episode(None, None, None, episode.terminated, name, episode.spaces), columns))
        size += sum(column.nbytes for column in columns.values())
        if size >= _BYTES_IN_A_BLOCK or len(waiting) >= _EPISODES_IN_A_BLOCK:
            yield _join(waiting)
            waiting, size = [], 0
    if waiting:
        yield _join(waiting)


def with_progress(blocks: Iterable[Block], doing: str, total: int | None = None) -> Iterator[Block]:
    """A bar on a terminal, and elsewhere a line now and then."""
    from rich import progress  # slow to import

    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn(None)
    with progress.Progress(*columns, auto_refresh=False, transient=True, disable=not sys.stdout.isatty()) as bar:
        task, frames, shown = bar.add_task(doing, total=total), 0, perf_counter()
        for block in blocks:
            yield block
            frames += int(block.lengths.sum())
            text = f"{doing}: {frames:,}{f'/{total:,}' if total else ''} frames"
            bar.update(task, completed=frames, description=text, refresh=True)
            if bar.disable and perf_counter() - shown > _SECONDS_BETWEEN_LINES:
                log.info(text)
                shown = perf_counter()


def _episodes_in(source: Any, unused: set[str]) -> Iterator[Episode]:
    if isinstance(source, Mapping | Episode):
        source = [source]
    if isinstance(source, str) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise InputError(
            f"A dataset is an iterable of episodes or a dict of arrays, not a {type(source).__name__}. "
            "For a file, choose its format, as in dataset=minari dataset.path=DIR."
        )
    for number, given in enumerate(source):
        if isinstance(given, Episode):
            yield given
        else:
            yield from _split(given, f"Entry {number:,} of the dataset", unused)


def _split(given: Any, name: str, unused: set[str]) -> Iterator[Episode]:
    """From a dict of arrays, or an object that has them as attributes, as the episodes of other libraries do."""
    look_up = given.get if isinstance(given, Mapping) else partial(getattr, given)
    keys = {role: next((key for key in keys if look_up(key, None) is not None), "") for role, keys in _NAMES.items()}
    arrays = {role: look_up(key, None) if key else None for role, key in keys.items()}
    unused.update(map(str, given.keys() - keys.values()) if isinstance(given, Mapping) else ())
    for role in (role for role in (OBSERVATIONS, ACTIONS) if not keys[role]):
        raise InputError(f"{name} has no '{role}'. It may have: {', '.join(_NAMES)}.")
    dones, labels, count = arrays.pop("dones"), arrays.pop("episode"), count_rows(as_tree(arrays[ACTIONS]), name)
    ended, cut = (
        read_flags(flags, count, f"{name}: {key}")
        for flags, key in [(arrays["terminations"], keys["terminations"]), (arrays["truncations"], keys["truncations"])]
    )
    if labels is not None and len(labels := np.ravel(labels)) == count:
        cut[:-1] |= labels[1:] != labels[:-1]
    is_untold = keys["terminations"] == "terminal" or (dones is not None and not keys["terminations"])
    if dones is not None:
        over = read_flags(dones, count, f"{name}: {keys['dones']}")
        ended, cut = (ended, cut | over) if keys["terminations"] else (over, cut)
    if keys["truncations"] and (is_untold or keys["truncations"] == "timeouts"):  # a time-out may set both flags
        ended, is_untold = ended & ~read_flags(arrays["truncations"], count, name), False
    for episode in split_episodes(**arrays | {"terminations": ended, "truncations": cut}, name=name):
        yield replace(episode, terminated=None) if is_untold and episode.terminated else episode


def _columns_of(episode: Episode, name: str) -> dict[KeyPath, np.ndarray]:
    trees = {OBSERVATIONS: episode.observations, ACTIONS: episode.actions, FIELDS: episode.fields}
    trees |= {} if episode.rewards is None else {REWARDS: episode.rewards}
    trees = {key: as_tree(tree) for key, tree in trees.items()}
    steps, seen = (count_rows(trees[key], f"{name}: {key}") for key in (ACTIONS, OBSERVATIONS))
    if seen not in (steps, steps + 1):
        raise InputError(f"{name} has {seen:,} observations and {steps:,} actions. It needs as many, or one more.")
    # Copies, since a reader may fill the same arrays again.
    columns = {path: as_numbers(rows, f"{name}: {'.'.join(path)}").copy() for path, rows in leaves(trees)}
    for path, column in columns.items():
        if path[0] in (REWARDS, FIELDS) and column.shape[:1] != (steps,):
            raise InputError(f"{name} has {steps:,} actions, and {'.'.join(path)} of shape {column.shape}.")
    if (rewards := columns.get((REWARDS,))) is not None:
        if rewards.size != steps:
            raise InputError(f"{name}: rewards has shape {rewards.shape}, and a step's reward is one number.")
        columns[REWARDS,] = rewards.reshape(steps)
    return columns


def _join(episodes: list[tuple[Episode, dict[KeyPath, np.ndarray]]]) -> Block:
    paths = list(episodes[0][1])
    an_observation, an_action = (next(path for path in paths if path[0] == key) for key in (OBSERVATIONS, ACTIONS))
    lengths = np.array([len(columns[an_action]) for _, columns in episodes])
    has_final = np.array([len(columns[an_observation]) for _, columns in episodes]) > lengths

    def pieces(path: KeyPath) -> Iterator[np.ndarray]:
        for (_, columns), is_whole in zip(episodes, has_final, strict=True):
            yield columns[path]
            if path[0] == OBSERVATIONS and not is_whole:
                yield columns[path][-1:]

    terminated = np.array([UNTOLD if each.terminated is None else bool(each.terminated) for each, _ in episodes], int)
    columns = {path: np.concatenate([*pieces(path)]) for path in paths}
    block = Block(columns, lengths, terminated, has_final, [each.name for each, _ in episodes], episodes[0][0].spaces)
    for path, column in columns.items():
        if column.dtype.kind == "f" and not (fits := np.abs(column) <= np.finfo(np.float32).max).all():
            place = np.unravel_index(fits.argmin(), column.shape)
            element = f"[{', '.join(map(str, place[1:]))}]" * (column.ndim > 1)
            fault = f"{'.'.join(path)}{element} is {column[place]}, which is not finite in float32"
            raise block.refusal(path[0], int(place[0]), fault)
    return block
