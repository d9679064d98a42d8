"""robomimic: an HDF5 file with a group for each demonstration."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.core.errors import InputError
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


def read_robomimic(path: str | Path, obs: Sequence[str] | None = None, split: str | None = None) -> Iterator[Episode]:
    """The demonstrations in robomimic files.

    Args:
        path: An HDF5 file, or a folder of them.
        obs: The keys under ``obs`` that make up an observation. By default, all.
        split: A key under ``mask``, such as ``train``, that lists the demonstrations to read. By default, all.
    """
    for file in find_files(path, HDF5):
        with open_hdf5(file) as data:
            (demos,) = entries(data, file, "data")
            names = demos
            if split is not None:
                (masks,) = entries(data, file, "mask")
                names = entries(masks, f"{file}: mask", split)[0].asstr()[:]
            for name in in_natural_order(names):
                yield _episode(demos[name], obs, f"{file}: {name}")


def _episode(demo: Any, obs: Sequence[str] | None, name: str) -> Episode:
    if "obs" not in demo:
        raise InputError(f"{name} has no observations. robomimic's dataset_states_to_obs.py makes them from states.")
    seen = {key: demo["obs"][key][:] for key in choose_keys(obs, demo["obs"], demo["obs"], name)}
    if "next_obs" in demo:
        seen = {key: np.concatenate([rows, demo["next_obs"][key][-1:]]) for key, rows in seen.items()}
    (actions,) = entries(demo, name, "actions")
    rewards = demo["rewards"][:] if "rewards" in demo else None
    # `dones` marks every step of success, after which the env goes on, or a demo's last step for any cause, or both.
    terminated = None if "dones" in demo and demo["dones"][-1:].any() else False
    return Episode(as_observations(seen), actions[:], rewards, terminated, name)
