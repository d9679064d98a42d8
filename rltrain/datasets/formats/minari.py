"""Reads a Minari dataset, in any of its storage formats."""

import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.core.errors import InputError, import_extra
from rltrain.datasets.episode import Episode, as_tree, rows_between

# Minari checks a file's layout with assertions.
_DAMAGE = (OSError, LookupError, ValueError, TypeError, AttributeError, AssertionError, NotImplementedError)


def read_minari(path: str | Path) -> Iterator[Episode]:
    """The episodes of a Minari dataset. ``path`` is its folder, or its id in the local Minari root.

    Nothing is downloaded, and the env that the dataset names is neither imported nor made.
    """
    folder = _find(path)
    place = "its metadata.json"
    try:
        storage = _open(folder)
        spaces = storage.observation_space, storage.action_space
        count, place = storage.total_episodes, "episode 0"
        for number, steps in enumerate(storage.get_episodes(range(count))):
            yield from _episodes(steps, f"{folder}: {place}", None if None in spaces else spaces)
            place = f"episode {number + 1}"
    except _DAMAGE as error:
        raise InputError(f"Minari cannot read {place} of {folder}, which may be damaged: {error!r}") from None


def minari_root() -> Path:
    """Minari's own function for this would make the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def _find(path: str | Path) -> Path:
    given = Path(path).expanduser()
    given = given.parent if given.is_file() and given.parent.name == "data" else given
    for folder in (given / "data", given, minari_root() / given / "data"):
        if (folder / "metadata.json").is_file():
            return folder
    raise InputError(
        f"{path} is no Minari dataset: there is no data/metadata.json in it, and {minari_root()} holds no such id. "
        "Give the dataset's folder, or fetch a public one first with 'minari download ID'."
    )


def _open(folder: Path) -> Any:
    """Not by ``MinariStorage.read``, which runs the code that env_spec names if the metadata lack a space."""
    storages = import_extra("minari.dataset._storages", "datasets")
    deserialize = import_extra("minari.serialization", "datasets").deserialize_space
    metadata = storages.MinariStorage.read_raw_metadata(folder)
    spaces = (deserialize(metadata[key]) if key in metadata else None for key in ("observation_space", "action_space"))
    return storages.get_minari_storage(metadata["data_format"])(folder, *spaces, metadata.get("jpeg_encoding", True))


def _episodes(steps: dict[str, Any], name: str, spaces: Any) -> Iterator[Episode]:
    """One, unless the env played on after a termination: nothing may be bootstrapped across that."""
    observations, actions, rewards = as_tree(steps["observations"]), as_tree(steps["actions"]), steps["rewards"]
    terminations = np.ravel(steps["terminations"])
    starts = [0, *(np.flatnonzero(terminations[:-1]) + 1).tolist()]
    for start, stop in pairwise([*starts, None]):  # the last takes all that is left, so that wrong lengths show
        yield Episode(
            rows_between(observations, start, stop and stop + 1),
            rows_between(actions, start, stop),
            rewards[start:stop],
            bool(terminations[start:stop][-1]),
            name + f" from step {start:,}" * bool(start),
            spaces,
        )
