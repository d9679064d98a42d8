"""Writes a dataset of noise, in episodes that are cut at a time limit, for the process that is measured next."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.probes import report

EPISODE_LENGTH = 1000


class Steps(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray


def write(kind: str, path: str, frames: int, observation_size: int, action_size: int) -> None:
    random = np.random.default_rng(0)
    steps = Steps(
        random.standard_normal((frames, observation_size), np.float32),
        2 * random.random((frames, action_size), np.float32) - 1,
        random.standard_normal(frames, np.float32),
        np.zeros(frames, bool),
        np.arange(1, frames + 1) % EPISODE_LENGTH == 0,
    )
    {"d4rl": _as_d4rl, "minari": _as_minari, "table": _as_csv}[kind](steps, Path(path))
    report()


def _as_d4rl(steps: Steps, path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.update(steps._asdict())


def _as_minari(steps: Steps, path: Path) -> None:
    import minari
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer

    episodes = [
        EpisodeBuffer(None, None, None, np.concatenate([seen, seen[:1]]), *others)
        for seen, *others in zip(*(np.split(rows, len(rows) // EPISODE_LENGTH) for rows in steps), strict=True)
    ]
    os.environ["MINARI_DATASETS_PATH"] = str(path.absolute().parent)
    minari.create_dataset_from_buffers(
        path.name,
        episodes,
        observation_space=Box(-np.inf, np.inf, steps.observations.shape[1:]),
        action_space=Box(-1, 1, steps.actions.shape[1:]),
    )


def _as_csv(steps: Steps, path: Path) -> None:
    import pyarrow.csv

    columns = {
        "episode": np.arange(len(steps.rewards)) // EPISODE_LENGTH,
        **{f"obs{place}": column for place, column in enumerate(steps.observations.T)},
        **{f"action{place}": column for place, column in enumerate(steps.actions.T)},
        "reward": steps.rewards,
    }
    pyarrow.csv.write_csv(pyarrow.table(columns), path)
