"""A checkpoint on disk: JSON and safetensors files for each part, and a manifest with the format and the checksums."""

import hashlib
import json
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from rltrain.core.errors import InputError, RunError
from rltrain.core.files import sync
from rltrain.core.transfers import to_numpy
from rltrain.distributed.ranks import ALONE, Ranks

FORMAT = 2
_MANIFEST = "checkpoint.json"


class DamagedCheckpointError(InputError):
    pass


def write_checkpoint(folder: Path, parts: Mapping[str, Any], ranks: Ranks = ALONE) -> None:
    """Each part is tensors, arrays and plain data in dicts, lists and tuples. The folder appears only when whole.

    Each of the ``ranks`` brings parts of its own.
    """
    draft = folder.with_name(f".{folder.name}.draft")
    try:
        with ranks.together(), _writing(folder):
            if ranks.is_first:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)
        with ranks.together(), _writing(folder):
            own = {file.name: _checksum(file) for part in parts for file in _write_part(draft, part, parts[part])}
        checksums = dict(sorted(item for theirs in ranks.gather(own) for item in theirs.items()))
        with ranks.together(), _writing(folder):
            if ranks.is_first:
                manifest = json.dumps({"format": FORMAT, "sha256": checksums}, indent=2)
                (draft / _MANIFEST).write_text(manifest, encoding="utf-8")
                sync(draft / _MANIFEST)
                sync(draft)
                draft.rename(folder)
                sync(folder.parent)
    finally:
        if ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)


def _write_part(folder: Path, part: str, state: Any) -> list[Path]:
    arrays: dict[str, np.ndarray] = {}
    text, numbers = folder / f"{part}.json", folder / f"{part}.safetensors"
    text.write_text(json.dumps(_pack(state, part, arrays)), encoding="utf-8")
    safetensors.numpy.save_file(arrays, numbers)  # streams from the live memory
    shutil.copymode(text, numbers)  # it would be private otherwise
    sync(text)
    sync(numbers)
    return [text, numbers]


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(
            f"Cannot write the checkpoint {folder}: {error}. The earlier ones are whole. "
            "Make room on the disk, and continue with rltrain resume."
        ) from error


def require_savable(part: str, state: Any) -> None:
    _pack(state, part, {})


def read_checkpoint(folder: Path, part: str, mapped: str | None = None) -> Any:
    """Arrays under the key ``mapped`` stay in the file, so that a large replay buffer is not held twice.

    The others are copies: a single view that is kept would hold on to the whole file, even once that is deleted.
    """
    verify(folder, part)
    packed = json.loads((folder / f"{part}.json").read_text(encoding="utf-8"))
    views = safetensors.torch.load_file(folder / f"{part}.safetensors")
    kept = {name: view if name.startswith(f"{part}/{mapped}/") else view.clone() for name, view in views.items()}
    return _unpack(packed, kept)


def verify(folder: Path, part: str) -> None:
    file = folder / _MANIFEST
    try:
        manifest = json.loads(file.read_text(encoding="utf-8"))
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{folder} has format {manifest['format']}, and this rltrain reads formats up to {FORMAT}. Upgrade it."
            )
        checksums = {folder / name: manifest["sha256"][name] for name in (f"{part}.json", f"{part}.safetensors")}
        for file, checksum in checksums.items():
            if _checksum(file) != checksum:
                raise DamagedCheckpointError(f"{file} is damaged: its checksum does not match.")
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{file} is missing.") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpointError(f"{file} is damaged: it is not a checkpoint's manifest.") from None


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _pack(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for ``value``, in which each object has a key that says what it stands for."""
    if isinstance(value, torch.Tensor):
        return {"tensor": _keep(to_numpy(value), name, arrays)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.type is np.longdouble:  # safetensors has no such type
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"longdouble": value.ravel().astype(str).tolist(), "shape": shape}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array" if isinstance(value, np.ndarray) else "scalar": _keep(value, name, arrays)}
    if isinstance(value, Mapping):
        return {
            "dict": [[_pack(key, name, arrays), _pack(item, f"{name}/{key}", arrays)] for key, item in value.items()]
        }
    if isinstance(value, list | tuple | deque):
        items = [_pack(item, f"{name}/{place}", arrays) for place, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": items, "maxlen": value.maxlen}
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise RunError(
        f"Cannot save {name}, a {type(value).__name__}. A state_dict holds only tensors, arrays of numbers and plain "
        "data, in dicts, lists and tuples."
    )


def _keep(array: Any, name: str, arrays: dict[str, np.ndarray]) -> str:
    while name in arrays:  # the keys 1 and "1", say
        name += "'"
    arrays[name] = np.asarray(array, order="C")
    return name


def _unpack(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"scalar": name}:
            return tensors[name].numpy()[()]
        case {"longdouble": digits, "shape": shape}:
            numbers = np.array(digits, np.longdouble)
            return numbers[0] if shape is None else numbers.reshape(shape)
        case {"dict": items}:
            return dict(_unpack(items, tensors))
        case {"tuple": items}:
            return tuple(_unpack(items, tensors))
        case {"deque": items, "maxlen": maxlen}:
            return deque(_unpack(items, tensors), maxlen)
        case list():
            return [_unpack(item, tensors) for item in value]
    return value
