"""D4RL: flat arrays in an HDF5 file, with a row for each step."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from rltrain.core.errors import InputError
from rltrain.core.settings import Count, checked
from rltrain.datasets.episode import Episode, split_episodes
from rltrain.datasets.formats.files import HDF5, entries, find_files, open_hdf5


@checked
def read_d4rl(path: str | Path, episode_length: Count | None = None) -> Iterator[Episode]:
    """The episodes of D4RL files.

    Args:
        path: An HDF5 file, or a folder of them.
        episode_length: The time limit, for old files that have no ``timeouts``.
    """
    for file in find_files(path, HDF5):
        with open_hdf5(file) as data:
            seen, actions, *columns = entries(data, file, "observations", "actions", "rewards", "terminals")
            rewards, terminals = map(np.ravel, columns)
            successors = data.get("next_observations")
            if "timeouts" in data:
                timeouts = np.ravel(data["timeouts"])
            elif episode_length is not None:
                timeouts = _timeouts(terminals, episode_length)
            elif successors is not None:
                timeouts = np.zeros(len(terminals), bool)
            else:
                raise InputError(
                    f"{file} has neither timeouts nor next_observations, so it does not say where episodes were cut "
                    "short. Set dataset.episode_length to the env's time limit, which is 1000 for locomotion."
                )
            stop = 0
            for episode in split_episodes(seen, actions, rewards, terminals, timeouts, successors, str(file)):
                stop += len(episode.actions)
                if timeouts[stop - 1]:  # as in D4RL's own loader: old Gym set `done` at the time limit too
                    episode.terminated = False
                yield episode


def _timeouts(terminals: np.ndarray, length: int) -> np.ndarray:
    timeouts = np.zeros(len(terminals), bool)
    for start, stop in pairwise([0, *np.flatnonzero(terminals) + 1, len(terminals)]):
        timeouts[start + length - 1 : stop : length] = True
    return timeouts
