"""Carries a job to a fresh interpreter, with the user's code and data if that runs on a node without them."""

import dataclasses
import functools
import glob
import importlib.util
import io
import os
import pickle
import re
import site
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from torch import Tensor

from rltrain.core.errors import InputError
from rltrain.core.imports import adopt_files, code_folders, code_from, imported_files, legacy_gym

_for_life = ExitStack()
_MOST_BYTES = 500e6
_CACHED: Any = type(functools.cache(len))
_DATACLASS_MARKS = {
    id(getattr(dataclasses, name)): name for name in ("MISSING", "_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR")
}


class Packed(NamedTuple):
    folders: list[Path]
    modules: dict[str, str | None]  # their files, by name
    named_files: dict[str, str]
    pickled: bytes


def pack(job: object) -> Packed:
    """The launching script is not run again: what the job uses of its definitions and registrations is sent."""
    pickler = _JobPickler(file := io.BytesIO())
    try:
        pickler.dump(job)
        while pickler.unsent:  # each may mention others
            pickler.dump(pickler.unsent.pop())
    except Exception as error:
        raise InputError(
            f"The env's settings, a transform or the policy cannot be sent to a worker: {error}. Make that object "
            "inside the env, and not as a global of your script or notebook, or use collector=sync."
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
    reader = pickle.Unpickler(stream := io.BytesIO(pickled))
    job, mentioned = reader.load(), []
    while stream.tell() < len(pickled):
        mentioned.append(reader.load())
    vars(sys.modules["__main__"]).update((name, value) for name, value in mentioned if not isinstance(value, EnvSpec))
    for name, spec in (entry for entry in mentioned if isinstance(entry[1], EnvSpec)):
        if isinstance(spec.entry_point, str):  # first, since its package may register the id and warn of a duplicate
            with suppress(Exception):  # it may never be made
                load_env_creator(spec.entry_point)
        gym.registry[name] = spec
    return job


class _JobPickler(cloudpickle.Pickler):
    """Also finds what is mentioned by name, in a setting or in code: registered ids, and ``__main__:Name``."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.unsent, self._seen = list[tuple[str, Any]](), set[str]()

    def persistent_id(self, value: Any) -> None:
        if type(value) is str and value not in self._seen:
            self._seen.add(value)
            own, main = re.fullmatch(r"__main__[:.](.+)", value), vars(sys.modules["__main__"])
            if own and own[1] in main:
                self.unsent.append((own[1], main[own[1]]))
            elif (name := own[1] if own else value) in gym.registry:
                self.unsent.append((name, gym.registry[name]))

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and not value.is_cpu:  # workers leave the accelerator to the learner
            return value.detach().cpu().__reduce_ex__(self.proto)
        # What a script's classes often hold, and cloudpickle breaks or refuses.
        if id(value) in _DATACLASS_MARKS:
            return getattr, (dataclasses, _DATACLASS_MARKS[id(value)])
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is _CACHED and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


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


@dataclass(frozen=True)
class UserFiles:
    cwd: Path
    contents: dict[Path, bytes]

    @classmethod
    def gather(cls, patterns: Sequence[str]) -> "UserFiles":
        """The user's imported modules with the ones beside them, and the files and folders that ``patterns`` match."""
        paths = {*_code(), *(path for pattern in patterns for path in _matches(pattern))}
        if (size := sum(path.stat().st_size for path in paths)) > _MOST_BYTES:
            raise InputError(
                f"collector.files comes to {size / 1e6:,.0f} MB, and at most {_MOST_BYTES / 1e6:.0f} MB are sent. "
                "Put large data on a disk that all nodes share, and give the env its absolute path."
            )
        try:
            return cls(Path.cwd(), {path: path.read_bytes() for path in sorted(paths)})
        except OSError as error:
            raise InputError(f"Cannot read {error.filename} to send it to the workers: {error.strerror}.") from None

    def settle(self) -> dict[Path, Path]:
        """Enter the launch folder, or a copy unless this node has the same files. Says where folders are copied to."""
        if self.cwd.is_dir() and all(_holds(path, content) for path, content in self.contents.items()):
            os.chdir(self.cwd)
            return {}
        root = Path(tempfile.mkdtemp(prefix="rltrain"))
        moved = {path: root / path.relative_to(path.anchor) for path in (self.cwd, *self.contents)}
        for path, content in self.contents.items():
            moved[path].parent.mkdir(parents=True, exist_ok=True)
            moved[path].write_bytes(content)
        moved[self.cwd].mkdir(parents=True, exist_ok=True)
        os.chdir(moved[self.cwd])
        moved |= {parent: root / parent.relative_to(parent.anchor) for path in moved for parent in path.parents}
        for original, copy in moved.items():
            _link_the_rest(original, copy)
        return moved


def _link_the_rest(folder: Path, copy: Path) -> None:
    """A node that has the folder keeps what was not sent, such as data, when one file in it has been edited."""
    with suppress(OSError):
        for entry in folder.iterdir():
            if entry.name != "__pycache__" and not (copy / entry.name).exists():
                (copy / entry.name).symlink_to(entry)


def _code() -> Iterator[Path]:
    files = {name: Path(file) for name, file in module_files().items() if file and file.endswith(".py")}
    named = [files[name].parent for name in imported_files.values() if name in files]
    own = [folder.resolve() for folder in (*code_folders(), Path(sys.path[0]), *named)]
    libraries = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]
    installed = [Path(folder).resolve() for folder in libraries if folder != sysconfig.get_path("data")]
    installed.append(Path(__file__).parents[1].resolve())
    for folder in {file.parent for name, file in files.items() if name != "rltrain.configs"}:
        if _is_within(folder.resolve(), own) and not _is_within(folder.resolve(), installed):
            # Those that are not imported yet too: an env may import them only when it is stepped.
            found = folder.rglob("*.py") if (folder / "__init__.py").exists() else folder.glob("*.py")
            yield from (path.absolute() for path in found if path.is_file())


def _matches(pattern: str) -> Iterator[Path]:
    found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207 - it may be absolute
    if not found:
        raise InputError(f"collector.files: nothing matches {pattern} in {Path.cwd()}.")
    for match in (Path(os.path.abspath(name)) for name in found):  # noqa: PTH100 - links keep their names
        yield from (path for path in (match, *match.rglob("*")) if path.is_file())


def _is_within(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False
