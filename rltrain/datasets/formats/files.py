"""What the readers share: finding files, opening them safely, and errors that name them."""

import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.core.errors import InputError, import_extra, suggest

HDF5 = "*.h*5"


def in_natural_order(names: Iterable[Any]) -> list[Any]:
    """So that demo_2 comes before demo_10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), str(name)))


def find_files(path: str | Path, *patterns: str) -> list[Path]:
    """The file at ``path``, or those in that folder that match the first pattern that matches any."""
    path = Path(path).expanduser()
    if path.is_file():
        return [path]
    if not path.exists():
        raise InputError(f"dataset.path: {path} does not exist.")
    for pattern in patterns:
        if files := [file for file in path.glob(pattern) if not file.name.startswith(".")]:
            return in_natural_order(files)
    raise InputError(f"{path} holds no file named {' or '.join(patterns)}. Check dataset and dataset.path.")


@contextmanager
def reading(file: str | Path) -> Iterator[None]:
    """Turns what a library raises on a damaged file, or one of another layout, into an error that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{file} does not exist. Check dataset.path, and that the dataset is complete.") from error
    except (OSError, EOFError, ValueError, TypeError, LookupError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{file} cannot be read ({type(error).__name__}: {error}).") from error


@contextmanager
def open_hdf5(file: Path) -> Iterator[Any]:
    # A compressed chunk spans many episodes. The cache keeps it from being unpacked again for each.
    with reading(file), import_extra("h5py", "datasets").File(file, rdcc_nbytes=2**27, rdcc_nslots=10_007) as data:
        yield data


@contextmanager
def open_npz(file: Path) -> Iterator[Any]:
    if not zipfile.is_zipfile(file):
        raise InputError(
            f"{file} is not a whole .npz file. Episodes in a .pkl or .npy file need pickle, which can run code, "
            "and are not read. If you trust such a file, load it yourself and save its arrays with numpy.savez."
        )
    with reading(file), np.load(file, allow_pickle=False) as data:
        yield data


def entries(group: Any, name: object, *keys: str) -> list[Any]:
    """The values under these keys, which the format requires."""
    for key in keys:
        if key not in group:
            raise InputError(f"{name} has no '{key}'. It holds: {', '.join(in_natural_order(group)):.200}.")
    return [group[key] for key in keys]


def choose_keys(chosen: Sequence[str] | None, default: Iterable[str], known: Iterable[str], name: object) -> list[str]:
    """The keys that make up an observation, by ``dataset.obs``."""
    keys = list(default if chosen is None else chosen)
    if not keys:
        raise InputError(f"Set dataset.obs to the keys of {name} that make up an observation. {suggest('', known)}")
    for key in keys:
        if key not in known:
            raise InputError(f"dataset.obs: {name} has no '{key}'. {suggest(key, known)}")
    return keys


def as_observations(arrays: dict[str, Any]) -> Any:
    """A lone array stands for itself, as an env would give it."""
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def from_arrow(column: Any) -> Any:
    """Nested Arrow lists as one array. Ragged ones stay lists, so that the check of episodes can name the row."""
    compute = import_extra("pyarrow.compute", "datasets")
    values, shape = column, [len(column)]
    while hasattr(values.type, "value_type"):
        lengths = compute.list_value_length(values).unique().to_pylist()
        if len(lengths) != 1 or None in lengths:
            return column.to_pylist()
        values, shape = compute.list_flatten(values), [*shape, *lengths]
    return np.array(values).reshape(shape)
