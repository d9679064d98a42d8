"""Writes episodes as a Minari dataset."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec

from rltrain.core.errors import InputError, RunError, import_extra
from rltrain.core.files import require_writable, sync
from rltrain.core.tree import leaf_at
from rltrain.datasets.episode import Episode, as_tree
from rltrain.datasets.formats.minari import minari_root
from rltrain.transforms.arrays import arrange, parts_of

_DRAFT = ".draft-"


def require_unused(folder: Path) -> None:
    """Refuse, before the work is done, a place where no dataset can be written."""
    import_extra("minari", "datasets")
    if folder.is_file() or any(not entry.name.startswith(_DRAFT) for entry in folder.glob("*")):
        raise InputError(f"{folder} exists already and is no empty folder. Remove it, or set another --output.")
    require_writable(folder / "data", "--output")


def write_minari(
    folder: Path,
    episodes: Iterable[Episode],
    observation_space: Space,
    action_space: Space,
    env_spec: EnvSpec | None = None,
    description: str = "",
) -> None:
    """One episode at a time, each with its final observation and rewards. The dataset appears only when whole."""
    require_unused(folder)
    minari, is_new = import_extra("minari", "datasets"), not folder.exists()
    both = _with_text_keys(observation_space), _with_text_keys(action_space)
    # HDF5 would take a key with a slash for a path.
    has_slash = any("/" in str(key) for space in both for place, _ in parts_of(space) for key in place)
    draft = folder.absolute() / f"{_DRAFT}{os.getpid()}"  # inside, since the folder may be a mount point
    try:
        draft.mkdir(parents=True)
        storage = minari.dataset.minari_storage.MinariStorage.new(
            draft, *both, env_spec, "arrow" if has_slash else "hdf5", jpeg_encoding=False
        )
        storage.update_episodes(minari.data_collector.EpisodeBuffer(**_steps(episode, *both)) for episode in episodes)
        storage.update_metadata(
            {"dataset_id": _id_of(folder), "minari_version": minari.__version__, "description": description}
        )
        for path in (*draft.rglob("*"), draft):
            sync(path)
        draft.rename(folder / "data")
    except OSError as error:
        raise RunError(f"Cannot write the dataset {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # unless it holds the dataset
                folder.rmdir()


def _steps(episode: Episode, observation_space: Space, action_space: Space) -> dict[str, Any]:
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        "observations": _as_elements(observation_space, as_tree(episode.observations)),
        "actions": _as_elements(action_space, as_tree(episode.actions)),
        "rewards": np.asarray(episode.rewards, np.float64),
        "terminations": is_last & bool(episode.terminated),
        "truncations": is_last & (not episode.terminated),
    }


def _as_elements(space: Space, tree: Any) -> Any:
    """In the dicts, tuples and dtypes of the space."""
    parts = ((leaf_at(tree, tuple(map(str, place))), part) for place, part in parts_of(space))
    return arrange(space, (np.asarray(rows, part.dtype).reshape(-1, *part.shape or ()) for rows, part in parts))


def _with_text_keys(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(str(key), _with_text_keys(part)) for key, part in space.spaces.items()])
    return spaces.Tuple(map(_with_text_keys, space.spaces)) if isinstance(space, spaces.Tuple) else space


def _id_of(folder: Path) -> str:
    """Minari lists a dataset in its root only if the id is its place there, and every id needs a version."""
    root = minari_root().resolve()
    name = re.sub(r"[^-\w/]", "_", folder.relative_to(root).as_posix() if root in folder.parents else folder.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
