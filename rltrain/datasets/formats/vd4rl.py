"""V-D4RL: an .npz file for each episode, or HDF5 shards of many.

A row's action and reward lead into its image, so those of an episode's first row are dummies.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from rltrain.datasets.episode import Episode, count_rows
from rltrain.datasets.formats.files import HDF5, entries, find_files, open_hdf5, open_npz

_FIRST = 0  # dm_env's StepType


def read_vd4rl(path: str | Path) -> Iterator[Episode]:
    """The episodes of V-D4RL files.

    Args:
        path: An ``.npz`` or HDF5 file, or a folder of them.
    """
    for file in find_files(path, "*.npz", HDF5):
        yield from _read_shard(file) if file.match(HDF5) else _read_npz(file)


def _read_npz(file: Path) -> Iterator[Episode]:
    with open_npz(file) as data:
        images, actions, rewards, discounts = entries(data, file, "image", "action", "reward", "discount")
        terminal = data.get("is_terminal", discounts == 0)  # old files lack the flag
        yield Episode(images, actions[1:], rewards[1:], bool(terminal[-1]), str(file))


def _read_shard(file: Path) -> Iterator[Episode]:
    with open_hdf5(file) as data:
        keys = "observation", "action", "reward", "discount", "step_type"
        images, actions, rewards, discounts, kinds = entries(data, file, *keys)
        count = count_rows({key: data[key] for key in keys}, str(file))
        # A shard may begin and end in mid-episode.
        for start, stop in pairwise([0, *np.flatnonzero(kinds[:] == _FIRST), count]):
            if stop - start > 1:
                yield Episode(
                    np.moveaxis(images[start:stop], 1, -1),
                    actions[start + 1 : stop],
                    rewards[start + 1 : stop],
                    bool(discounts[stop - 1] == 0),
                    f"{file}: the episode from row {start:,}",
                )
