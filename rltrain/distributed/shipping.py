"""Carries a job to a fresh interpreter, with what it takes to find the user's code there."""

import importlib.util
import io
import pickle
import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.imports import adopt_files, code_folders, code_from, imported_files, legacy_gym

_for_life = ExitStack()


class Packed(NamedTuple):
    folders: list[Path]
    modules: dict[str, str | None]  # their files, by name
    named_files: dict[str, str]
    pickled: bytes


def pack(job: object, env_ids: Collection[str]) -> Packed:
    """The launching script is not run again: what it defines or registers is sent."""
    registered = {name: gym.registry[name] for name in env_ids if name in gym.registry}
    named = {*env_ids, *(str(spec.entry_point) for spec in registered.values())}
    defined = {name: value for name, value in vars(sys.modules["__main__"]).items() if f"__main__:{name}" in named}
    file = io.BytesIO()
    try:
        _Pickler(file).dump((job, registered, defined))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The env's settings, a transform or the policy cannot be sent to a worker: {error}. "
            "Make that object inside the env, or use collector=sync."
        ) from error
    return Packed(code_folders(), module_files(), imported_files.copy(), file.getvalue())


def unpack(packed: Packed, moved: Mapping[Path, Path] = {}) -> Any:
    """``moved`` leads from the learner's files and folders to this node's copies of them."""
    folders, modules, named_files, pickled = packed
    beside_files = [Path(file).parent for name in named_files.values() if (file := modules.get(name))]
    sys.path[:] = [str(moved.get(Path(entry), entry)) for entry in sys.path]
    _for_life.enter_context(code_from(*(moved.get(folder, folder) for folder in (*folders, *beside_files))))
    copies = {name: str(moved[Path(file)]) for name, file in modules.items() if file and Path(file) in moved}
    sys.meta_path[:] = _Finder(copies), *sys.meta_path, _Finder(modules)  # a copy comes before a stale original
    adopt_files({file: name for file, name in named_files.items() if name in modules})
    if "gym" in modules:
        legacy_gym()  # quietly, before shimmy or the user's module imports it
    job, registered, defined = pickle.loads(pickled)
    vars(sys.modules["__main__"]).update(defined)
    for name, spec in registered.items():
        if isinstance(spec.entry_point, str):  # first, since its package may register the id and warn of a duplicate
            load_env_creator(spec.entry_point)
        gym.registry[name] = spec
    return job


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and not value.is_cpu:  # workers leave the accelerator to the learner
            return value.detach().cpu().__reduce_ex__(self.proto)
        return super().reducer_override(value)


def module_files() -> dict[str, str | None]:
    specs = {name: getattr(module, "__dict__", {}).get("__spec__") for name, module in list(sys.modules.items())}
    return {name: spec.origin for name, spec in specs.items() if isinstance(spec, ModuleSpec)}


class _Finder:
    """Finds modules by their files, as the learner may have loaded them."""

    def __init__(self, files: Mapping[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        if (file := self._files[name]) is None:
            return ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_file_location(name, file) if Path(file).is_file() else None
