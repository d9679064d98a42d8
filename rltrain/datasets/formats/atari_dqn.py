"""Atari DQN Replay: snapshots of Dopamine's circular replay buffer, as a gzipped .npy file for each array."""

import gzip
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np

from rltrain.core.errors import InputError
from rltrain.core.settings import Whole, checked
from rltrain.datasets.episode import Episode
from rltrain.datasets.formats.files import find_files, reading

_PADDING = 3  # the blank rows that Dopamine puts before an episode, to fill its first stack of four
_TIME_LIMIT = 27_000  # steps, at which Dopamine sets `terminal` too


@checked
def read_atari_dqn(path: str | Path, shards: Sequence[Whole] | None = None) -> Iterator[Episode]:
    """The episodes of one run of the DQN Replay dataset, as single grey frames.

    Args:
        path: A ``replay_logs`` folder, or one shard's observation file.
        shards: The numbers of the shards to read from that folder. By default, all.
    """
    numbers = ["*"] if shards is None else list(map(str, shards))
    files = [file for number in numbers for file in find_files(path, f"$store$_observation_ckpt.{number}.gz")]
    for file in dict.fromkeys(files):
        yield from _read_shard(file)


def _read_shard(file: Path) -> Iterator[Episode]:
    if not file.name.startswith("$store$_observation"):
        raise InputError(f"{file} is not named $store$_observation_ckpt.N.gz. Set dataset.path to the shards' folder.")
    actions, rewards, terminals = (_load(_beside(file, f"$store$_{key}")) for key in ("action", "reward", "terminal"))
    capacity, counter = len(actions), _beside(file, "add_count")
    added = int(_load(counter)) if counter.exists() else capacity
    # The newest row is before the cursor. From there on, rows are the oldest, or unused if the ring is not full.
    ends = np.union1d(np.flatnonzero(terminals[:added]) + 1, [added % capacity, min(added, capacity)])
    with _unzipped(file) as stream:
        np.lib.format.read_magic(stream)
        (count, *shape), is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        if is_fortran or dtype != np.uint8 or not count == capacity == len(rewards) == len(terminals):
            raise InputError(f"{file} must hold a uint8 frame for each action, reward and terminal of its shard.")
        for start, stop in pairwise([0, *ends.tolist()]):
            frames = np.frombuffer(stream.read((stop - start) * math.prod(shape)), dtype).reshape(stop - start, *shape)
            blank = next((row for row, frame in enumerate(frames[:_PADDING]) if frame.any()), _PADDING)
            if (first := start + blank) < stop:
                terminated = bool(terminals[stop - 1]) and stop - first < _TIME_LIMIT
                name = f"{file}: the episode from row {first:,}"
                yield Episode(frames[blank:], actions[first:stop], rewards[first:stop], terminated, name)


def _beside(file: Path, name: str) -> Path:
    return file.with_name(file.name.replace("$store$_observation", name))


@contextmanager
def _unzipped(file: Path) -> Iterator[gzip.GzipFile]:
    with reading(file), gzip.GzipFile(file) as stream:
        yield stream
        stream.seek(0, os.SEEK_END)  # only there does gzip compare its checksum


def _load(file: Path) -> np.ndarray:
    with _unzipped(file) as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)
