"""Reads a user's own log, with a row for each step, from CSV or Parquet files."""

import glob
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal

import numpy as np

from rltrain.core.errors import InputError, import_extra
from rltrain.datasets.episode import Episode
from rltrain.datasets.formats.files import in_natural_order

if TYPE_CHECKING:
    from rltrain.datasets.formats.table_cells import CellReader

Column = str | int  # a name that is all digits arrives from YAML as a number

_FLAGS = ("terminated", "truncated", "done")


def read_table(
    path: str | Path,
    obs: Column | Sequence[Column],
    action: Column | Sequence[Column],
    reward: Column | None = "auto",
    episode: Column | None = "auto",
    terminated: Column | None = "auto",
    truncated: Column | None = "auto",
    done: Column | None = "auto",
    next_obs: Column | Sequence[Column] | None = None,
    order: Column | None = None,
    decimal: Literal["auto", "point", "comma"] = "auto",
    encoding: str = "utf-8",
) -> Iterator[Episode]:
    """The episodes in a CSV or Parquet file, or in a folder or glob of them. No episode spans two files.

    Each row holds an observation, the action taken on it, and the reward and flags that followed. The arguments name
    their columns: "auto" is the column that is called like the argument, if there is one. ``done`` marks either
    kind of ending. Without ``next_obs`` the
    episode's next row gives the successor, and a last row may hold the final observation alone. ``order`` is a column
    of steps or times, for rows that are not in order.
    """
    import_extra("pyarrow", "datasets")
    from rltrain.datasets.formats.table_cells import CellReader
    from rltrain.datasets.formats.table_files import SUFFIXES, read_rows

    flags = dict(zip(_FLAGS, (terminated, truncated, done), strict=True))
    single = {"reward": reward, "episode": episode, **flags, "order": order}
    optional = [role for role, name in single.items() if name == "auto"]
    given = {"obs": obs, "action": action, "next_obs": next_obs} | single
    named = {role: _names(role, names) for role, names in given.items() if names is not None and role not in optional}
    needed = [name for names in named.values() for name in names]
    with ExitStack() as cleanup:
        log = _Log(cleanup)
        for file in _files(path, SUFFIXES):
            cells = CellReader(file, {"point": ".", "comma": ","}.get(decimal))
            for rows in read_rows(file, needed, [role for role in optional if role not in needed], encoding):
                columns = named | {role: [role] for role in optional if role in rows.cells and role not in needed}
                if len(rows.numbers):
                    cells.begin(rows, [name for role in columns.keys() - {"episode"} for name in columns[role]])
                    log.add(cells, columns, rows.numbers)
        if not log.episodes:
            raise InputError(f"{path} has no rows below its header.")
        yield from log.read()


def _names(role: str, given: Column | Sequence[Column]) -> list[str]:
    names = [str(given)] if isinstance(given, Column) else list(map(str, given))
    if not names:
        raise InputError(f"dataset.{role} names no column. Give at least one.")
    return names


def _files(path: str | Path, suffixes: tuple[str, ...]) -> list[Path]:
    given = Path(path).expanduser()
    if given.is_dir():  # hidden files, such as the lock of a spreadsheet, are no data
        names = glob.glob("**", root_dir=given, recursive=True)  # noqa: PTH207
        found = [given / name for name in names if name.lower().endswith(suffixes)]
    else:
        found = [given] if given.exists() else list(map(Path, glob.glob(str(given), recursive=True)))  # noqa: PTH207
    if not (files := [file for file in found if file.is_file()]):
        raise InputError(f"There is no CSV or Parquet file at {path}. Set dataset.path to a file, a folder or a glob.")
    return in_natural_order(files)


class _Log:
    """The rows of all files as numbers. They wait in scratch files, since any episode may go on in the last row."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.episodes: dict[tuple[Path, str], int] = {}  # a code for each, by its file and its name there
        self._spools = defaultdict[str, _Spool](lambda: _Spool(cleanup.enter_context(tempfile.TemporaryFile())))  # noqa: SIM115
        self._columns: dict[str, list[str]] = {}
        self._has_whole_actions = True

    def add(self, cells: "CellReader", columns: dict[str, list[str]], rows: np.ndarray) -> None:
        if self._columns and (odd := columns.keys() ^ self._columns.keys()):
            first = next(iter(self.episodes))[0]
            raise InputError(f"Only one of {first} and {cells.file} has a column '{min(odd)}'. Set it in both or none.")
        self._columns, values = columns, _read_numbers(cells, columns)
        labels, places = cells.labels(columns["episode"][0]) if "episode" in columns else ([""], np.zeros_like(rows))
        codes = np.array([self.episodes.setdefault((cells.file, label), len(self.episodes)) for label in labels])
        self._has_whole_actions &= not (values["action"] % 1 > 0).any()
        for role, array in (values | {"episode": codes[places], "row": rows}).items():
            self._spools[role].append(array, f"{cells.file}: dataset.{role}")

    def read(self) -> Iterator[Episode]:
        """By file and by name, so that it does not matter how the episodes are interleaved."""
        log = {role: spool.read() for role, spool in self._spools.items()}
        if "next_obs" in log and log["next_obs"].shape != log["obs"].shape:
            shapes = (f"dataset.{role} has shape {log[role].shape[1:]}" for role in ("obs", "next_obs"))
            raise InputError(f"{' and '.join(shapes)}. Name a column of next_obs for each of obs.")
        grouped, stops = np.argsort(log["episode"], kind="stable"), np.bincount(log["episode"]).cumsum()
        for file, label in in_natural_order(self.episodes):
            code = self.episodes[file, label]
            places = grouped[stops[code - 1] if code else 0 : stops[code]]
            if "order" in log:
                places = self._in_order(file, log, places)
            yield from self._split(f"{file}: " + f"episode {label}, " * bool(label), log, places)

    def _in_order(self, file: Path, log: dict[str, np.ndarray], places: np.ndarray) -> np.ndarray:
        places = places[np.argsort(log["order"][places], kind="stable")]
        for tie in np.flatnonzero(np.diff(log["order"][places]) == 0)[:1]:
            first, second = log["row"][places[tie : tie + 2]]
            raise InputError(
                f"{file}: rows {first:,} and {second:,} are of one episode and have the same "
                f"'{self._columns['order'][0]}'. Name the right dataset.episode, or leave out dataset.order."
            )
        return places

    def _split(self, where: str, log: dict[str, np.ndarray], places: np.ndarray) -> Iterator[Episode]:
        """Rows of the same name are several episodes if a flag is set, or if ``next_obs`` is not the next row's."""
        is_final, ends = log["is_final"][places], np.any([log[flag][places] for flag in _FLAGS], axis=0)
        if "next_obs" in log:
            ends[:-1] |= (log["next_obs"][places[:-1]] != log["obs"][places[1:]]).any(tuple(range(1, log["obs"].ndim)))
        ends[-1] = True
        ends[1:] |= ends[:-1] & is_final[1:]  # the flag may be on the last step, or on the final observation's row
        ends[:-1] &= is_final[:-1] | ~is_final[1:]
        for place in places[is_final & ~ends][:1]:
            raise InputError(
                f"{where}row {log['row'][place]:,}, column '{self._columns['action'][0]}' is blank, "
                "which only the last row of an episode may be."
            )
        for start, stop in pairwise([0, *(np.flatnonzero(ends) + 1).tolist()]):
            seen, steps = places[start:stop], places[start : stop - int(is_final[stop - 1])]
            observations, actions = log["obs"][seen], log["action"][steps]
            if "next_obs" in log:
                observations = np.concatenate([observations, log["next_obs"][seen[-1:]]])
            if len(steps):
                yield Episode(
                    observations,
                    actions.astype(np.int64) if self._has_whole_actions else actions,
                    log["reward"][steps] if "reward" in log else None,
                    self._terminated(*(bool(log[flag][seen].any()) for flag in _FLAGS)),
                    f"{where}from row {log['row'][seen[0]]:,}",
                )

    def _terminated(self, terminated: bool, truncated: bool, done: bool) -> bool | None:
        if "terminated" in self._columns or not done:
            return terminated
        return not truncated if "truncated" in self._columns else None


def _read_numbers(cells: "CellReader", columns: dict[str, list[str]]) -> dict[str, np.ndarray]:
    """An array for each role in a batch. ``is_final`` marks the rows that hold nothing but an observation."""
    roles = [role for role in columns if role != "episode"]
    read = {role: list(map(cells.times if role == "order" else cells.numbers, columns[role])) for role in roles}
    values = {role: _side_by_side(arrays) for role, arrays in read.items()}
    count = len(values["obs"])
    is_final = np.isnan(values["action"]).reshape(count, -1).all(1) & ("next_obs" not in values)
    if "reward" in values:
        is_final &= ~np.nan_to_num(values["reward"]).reshape(count, -1).any(1)
    for role in roles:
        for name, array in zip(columns[role], read[role], strict=True):
            is_good = np.isin(array, (0, 1)) if role in _FLAGS else np.isfinite(array)
            if role in ("action", "reward", *_FLAGS):
                is_good[is_final] |= np.isnan(array[is_final])
            cells.require(name, is_good, "true or false" if role in _FLAGS else "a number")
        if role in ("reward", "order", *_FLAGS):
            cells.require(name, np.array([values[role].size == count]), "a single value")
            values[role] = values[role].ravel()
    flags = {role: values.get(role, np.zeros(count)) == 1 for role in _FLAGS}
    floats = {role: values[role].astype(np.float64) for role in ("action", "reward") if role in values}
    return values | floats | flags | {"is_final": is_final}


def _side_by_side(arrays: list[np.ndarray]) -> np.ndarray:
    """A single column of lists keeps their shape."""
    if len(arrays) == 1 and arrays[0].ndim > 1:
        return arrays[0]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)


class _Spool:
    """An array that grows in a file without a name."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._like: np.ndarray | None = None

    def append(self, rows: np.ndarray, name: str) -> None:
        like = self._like = rows[:0].copy() if self._like is None else self._like
        if rows.shape[1:] != like.shape[1:]:
            raise InputError(f"{name} has shape {rows.shape[1:]} here, and {like.shape[1:]} in the rows before.")
        try:
            if (dtype := np.result_type(like, rows)) != like.dtype:  # as when only a later file has fractions
                earlier = self.read().astype(dtype)
                self._like = earlier[:0].copy()
                self._file.seek(0)
                self._file.write(earlier.tobytes())
            self._file.write(rows.astype(dtype, copy=False).tobytes())
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"{name} finds no room in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
            ) from None

    def read(self) -> np.ndarray:
        assert self._like is not None
        return np.asarray(np.memmap(self._file, self._like.dtype, "r")).reshape(-1, *self._like.shape[1:])
