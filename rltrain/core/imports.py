"""Finds the code that a config names: ``package.Name``, ``module:Name`` or ``file.py:Name``."""

import importlib
import importlib.util
import inspect
import io
import site
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any

from rltrain.core.errors import InputError, import_extra, suggest

_code_folders: list[Path] = []
imported_files: dict[str, str] = {}  # the module that each file, as the config spells it, last became
_sent_files: dict[str, str] = {}


@contextmanager
def code_from(*folders: Path) -> Iterator[None]:
    """Look for the user's modules and files in these folders, in order."""
    before = list(_code_folders), list(sys.path)
    _code_folders[:] = folders
    sys.path += map(str, folders)  # last, so that a stray random.py cannot replace a library's import
    try:
        yield
    finally:
        _code_folders[:], sys.path[:] = before


def adopt_files(imported: Mapping[str, str]) -> None:
    """In a worker: take each file to mean the learner's module, wherever that lies here."""
    _sent_files.update(imported)


def locate(name: Any) -> Any:
    """The class or function that ``name`` stands for. From Python, it may be that thing already."""
    if not isinstance(name, str):
        return name
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source or attribute == "py":
        raise InputError(f"'{name}' names no class or function. Write file.py:Name or module.Name.")
    module = import_source(source)
    if not hasattr(module, attribute):
        public = [entry for entry in dir(module) if not entry.startswith("_")]
        raise InputError(f"{source} has no '{attribute}'. {suggest(attribute, public)}")
    return getattr(module, attribute)


def importable_name(thing: Any, folder: Path) -> str | None:
    """``module:Name`` or ``file.py:Name``, by which another process that starts in ``folder`` finds the same thing.

    None for all but the classes and functions at the top of a module. A script's own are no exception, since
    importing it would run it.
    """
    if not (isinstance(thing, type) or inspect.isroutine(thing)):
        return None
    name, module = getattr(thing, "__qualname__", ""), sys.modules.get(getattr(thing, "__module__", None) or "")
    if module is None or module.__spec__ is None or module.__name__ in ("__main__", "__mp_main__"):
        return None
    if getattr(module, name, None) is not thing:
        return None
    file = Path(getattr(module, "__file__", None) or sys.prefix).resolve()
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    if not module.__package__ and not any(file.is_relative_to(Path(root).resolve()) for root in installed):
        return f"{file.relative_to(folder) if file.is_relative_to(folder) else file}:{name}"
    # The shortest path is the public one, which outlives a library's reshuffles.
    packages = accumulate(module.__name__.split("."), lambda package, part: f"{package}.{part}")
    return next(f"{package}:{name}" for package in packages if getattr(sys.modules.get(package), name, None) is thing)


def import_source(source: str) -> ModuleType:
    """Import a module by its name or its file. An error inside the module keeps its traceback."""
    if source.endswith(".py"):
        return _import_file(source)
    if not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"'{source}' is neither a module's name nor a .py file.")
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        nearby = [path.stem for folder in code_folders() for path in folder.glob("*.py")]
        hint = suggest(source, nearby) if nearby else "Install it, or run from the folder that holds it."
        raise InputError(f"There is no module '{source}'. {hint}") from None


def code_folders() -> list[Path]:
    return _code_folders or [Path.cwd()]


def _import_file(file: str) -> ModuleType:
    if file in _sent_files:
        return importlib.import_module(_sent_files[file])
    candidates = [(folder / Path(file).expanduser()).resolve() for folder in code_folders()]
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        nearby = [sibling.name for sibling in candidates[0].parent.glob("*.py")]
        raise InputError(f"There is no file {candidates[0]}. {suggest(Path(file).name, nearby) if nearby else ''}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the file's imports of its neighbours
    name = imported_files[file] = _module_name(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _module_name(path: Path) -> str:
    """The file's own name, so that ``import name`` finds the same module, unless that means something else."""
    try:
        spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    except ValueError:  # a module of that name was made by hand
        spec = None
    if spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path:
        return path.stem
    return f"rltrain_user_{zlib.crc32(bytes(path)):08x}"


def legacy_gym() -> Any:
    with redirect_stderr(io.StringIO()):  # its plea to move to Gymnasium, once for each process
        return import_extra("gym", "gym")
