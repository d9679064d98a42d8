"""A run's folder: who may write to it, its config and its summary."""

import errno
import fcntl
import importlib.metadata
import json
import os
import platform
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from rltrain.core.console import explain
from rltrain.core.errors import InputError, RLTrainError, RunError
from rltrain.core.files import replace_text
from rltrain.core.imports import code_from
from rltrain.core.yaml_file import read_saved

OUTPUT = "output.log"  # what a run prints where there is no terminal for it

_PACKAGES = ("rltrain", "torch", "tensordict", "gymnasium", "numpy", "hydra-core")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only process that writes to the run. The system lifts the lock however the process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Use a folder that you can write to.") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not handed down to forked workers
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
                raise InputError(
                    f"Another process is writing the run in {folder}. Stop it, then use rltrain resume."
                ) from None
        yield


@contextmanager
def in_launch_dir(config: Mapping[str, Any]) -> Iterator[None]:
    """Find the user's files, and what their relative paths mean, where the run was launched, or else right here."""
    here, launch_dir = Path.cwd(), Path(config["launch_dir"])
    with code_from(launch_dir, here), chdir(launch_dir if launch_dir.is_dir() else here):
        yield


def as_typed(folder: Path) -> str:
    """The folder as the user would give it to a command."""
    return shlex.quote(os.path.relpath(folder) if folder.resolve().is_relative_to(Path.cwd()) else str(folder))


def require_unused(folder: Path) -> None:
    try:
        used = (folder / "config.yaml").exists()
    except OSError as error:  # such as a name that is too long
        raise cannot_write_to(folder, error) from None
    if used:
        raise InputError(
            f"{folder} holds a run already. Continue it with 'rltrain resume {folder}', or choose another folder."
        )


def cannot_write_to(path: object, error: OSError) -> InputError:
    return InputError(f"Cannot write to {path}: {error.strerror}. Choose another folder.")


def missing_folders(folder: Path) -> set[Path]:
    """Those that making ``folder`` would make."""
    return {path for path in (folder, *folder.parents) if not os.path.lexists(path)}


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in sorted(folders, reverse=True):  # the innermost first
        with suppress(OSError):
            folder.rmdir()


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    _write(folder / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.yaml"
    if not file.is_file():
        around = [parent / "config.yaml" for parent in folder.parents if (parent / "train.log").exists()]
        near = around[:1] or sorted(folder.glob("*/config.yaml"))
        hint = f"Did you mean {near[-1].parent}?" if near else "Give the folder that rltrain named at its start."
        raise InputError(f"{folder} is not a run's folder: it has no config.yaml. {hint}")
    try:
        config = read_saved(file)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not isinstance(config.get("launch_dir"), str):  # the last key that is written
        raise InputError(f"{file} is damaged, or is not the config of a run. Restore it from a copy.")
    return config


def write_summary(folder: Path, summary: Mapping[str, Any]) -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: importlib.metadata.version(name) for name in _PACKAGES}
    whole = {**summary, "versions": versions}
    write_json(folder / "summary.json", whole)
    return whole


def summary_so_far(folder: Path) -> dict[str, Any]:
    """Also for a run that wrote none."""
    with suppress(InputError):
        return read_json(folder / "summary.json")
    frames = 0
    with suppress(OSError), (folder / "metrics.jsonl").open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # the last may be half written
                frames = json.loads(line)["frames"]
    status = "cut off" if (folder / "train.log").exists() else "not started"
    return {"status": status, "frames": frames, "eval_return_mean": None, "eval_return_std": None}


def cause_of(error: BaseException) -> str:
    """For the summary of a run that did not finish."""
    known = isinstance(error, RLTrainError | KeyboardInterrupt)
    return explain(error).removeprefix("Error: ") if known else f"{type(error).__name__}: {error}"


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}. Restore it from a copy.") from None


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    _write(file, json.dumps(content, indent=2) + "\n")


def _write(file: Path, text: str) -> None:
    try:
        replace_text(file, text)
    except OSError as error:
        raise RunError(f"Cannot write {file}: {error.strerror}. Make room, then use rltrain resume.") from error
