"""RoboSet: an HDF5 file with a group for each trial, as RoboHive logs it in simulation or on a real robot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.datasets.episode import Episode
from rltrain.datasets.formats.files import (
    HDF5,
    as_observations,
    choose_keys,
    entries,
    find_files,
    in_natural_order,
    open_hdf5,
)


def read_roboset(path: str | Path, obs: Sequence[str] | None = None) -> Iterator[Episode]:
    """The trials in RoboSet files.

    Args:
        path: An HDF5 file, or a folder of them.
        obs: The keys that make up an observation. By default, ``observations``. A real robot's are under ``data``,
            and by default its joints' positions and velocities.
    """
    for file in find_files(path, HDF5):
        with open_hdf5(file) as data:
            trials = [name for name in data if name[-1].isdigit()]
            for name in in_natural_order(trials or entries(data, file, "Trial0")):
                yield _episode(data[name], obs, f"{file}: {name}")


def _episode(trial: Any, obs: Sequence[str] | None, name: str) -> Episode:
    if "data" in trial:
        trial = trial["data"]
        actions = np.column_stack(entries(trial, name, "ctrl_arm", "ctrl_ee"))
        default, rewards, terminated = [key for key in trial if key.startswith(("qp_", "qv_"))], None, False
    else:
        actions, rewards, done = (rows[:] for rows in entries(trial, name, "actions", "rewards", "done"))
        default, terminated = ["observations"], bool(done[-1:].any())
    if np.isnan(actions[-1:]).all():  # a last row for the final state, and each reward in the row that it led to
        actions, rewards = actions[:-1], None if rewards is None else rewards[1:]
    seen = {key: trial[key][:] for key in choose_keys(obs, default, trial, name)}
    return Episode(as_observations(seen), actions, rewards, terminated, name)
