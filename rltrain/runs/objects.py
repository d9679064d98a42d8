"""A config may hold Python objects, and a run's folder holds no pickle.

So a class or function that can be imported is saved as its name, and anything else as a placeholder, for which the
user is asked when it is needed. The saved config's ``objects`` section says, by key, how each value is read back.
"""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.core.errors import InputError
from rltrain.core.imports import importable_name, locate
from rltrain.core.limits import SizeGuard, TooLargeError
from rltrain.core.origins import Remembered, arguments_now, unbound
from rltrain.core.settings import call_chain
from rltrain.core.tree import ABSENT, KeyPath, by_dotted_key, copy_containers, is_container, value_at
from rltrain.runs.folder import in_launch_dir, read_config

Config = Mapping[str, Any]

FOR_ACTING = ("loss", "model", "memory", "transforms")  # the sections that a policy is built from
FOR_PLAYING = (*FOR_ACTING, "env", "recorder")

_GIVEN = "given"
_READERS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "import": (str, locate),
    "path": (str, Path),
    "tuple": (list, tuple),
}
_MAIN_KEYS = {"env": "env.id", "model": "model._target_", "loss": "loss._target_"}  # for an object given as a section
_SETS_OF_PARTS = (("transforms",), ("logger",), ("trainer", "hooks"))


class _Saved(NamedTuple):
    value: Any
    kinds: dict[str, str] = {}  # noqa: RUF012 - never changed


def as_saved(config: Config, env_name: str = "") -> dict[str, Any]:
    """The config as plain data. ``env_name`` is for an env's placeholder, so that reports tell two lambdas apart."""
    launch_dir = Path(config.get("launch_dir") or ".").resolve()
    saved = _save({key: value for key, value in config.items() if key != "objects"}, (), launch_dir)
    if env_name and saved.kinds.get("env.id") == _GIVEN:
        saved.value["env"]["id"] = f"<{env_name}>"
    last = {key: saved.value.pop(key) for key in saved.value.keys() & {"launch_dir"}}  # it shows that a file is whole
    return {**saved.value, **({"objects": saved.kinds} if saved.kinds else {}), **last}


def _save(value: Any, path: KeyPath, launch_dir: Path, within: tuple[int, ...] = ()) -> _Saved:
    key = ".".join(path)
    if (key == "trainer.sampler" or path[:-1] in _SETS_OF_PARTS) and not isinstance(value, dict | None):
        value = section_of(value, is_hook=path[:-1] == ("trainer", "hooks"))
    elif path[:-1] == ("loss", "encoders") and isinstance(value, partial):
        value = section_of(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):  # --help does not wait for its import
        value = value.item()
    if is_container(value, within):
        saved = _save_container(value, path, launch_dir, (*within, id(value)))
    elif isinstance(value, Path):
        saved = _Saved(str(value), {key: "path"})
    elif name := importable_name(value, launch_dir):
        is_a_name_already = key == "env.id" or path[-1] == "_target_"
        dotted = name if key == "env.id" or ".py:" in name else name.replace(":", ".")
        saved = _Saved(dotted, {} if is_a_name_already else {key: "import"})
    else:
        saved = _Saved(value)
    return saved if len(path) < 2 or _can_be_read(saved.value) else _Saved(placeholder(value), {key: _GIVEN})


def _save_container(container: Any, path: KeyPath, launch_dir: Path, within: tuple[int, ...]) -> _Saved:
    entries = container if isinstance(container, dict) else dict(enumerate(container))
    parts = {name: _save(item, (*path, str(name)), launch_dir, within) for name, item in entries.items()}
    values, kinds = {name: part.value for name, part in parts.items()}, dict[str, str]()
    for name, part in parts.items():
        if part.kinds and entries is container and (not isinstance(name, str) or "." in name):
            return _Saved(container)  # no dotted key leads there
        kinds |= part.kinds
    own = {".".join(path): "tuple"} if isinstance(container, tuple) else {}  # after what is inside it
    return _Saved(values if entries is container else list(values.values()), kinds | own)


def _can_be_read(value: Any) -> bool:
    """Whether it is plain data, of a size that a config may have."""
    guard, waiting = SizeGuard(""), [value]
    while waiting:
        try:
            guard.add(item := waiting.pop())
        except TooLargeError:
            return False
        if type(item) in (dict, list):
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
        elif type(item) not in (type(None), bool, int, float, str):
            return False
    return True


def section_of(part: Any, is_hook: bool = False) -> Any:
    """The ``_target_`` and the arguments that make a part, as far as they are known."""
    if (arguments := arguments_now(part)) is not None:
        return {"_target_": type(part), **arguments}
    target, arguments = unbound(part)
    if is_hook and inspect.isfunction(target) and not takes_trainer(target, arguments):
        return part  # as a _target_, it would be taken for the maker of a hook
    takes_no_arguments = isinstance(part, Remembered) and not call_chain(type(part)) and not _has_settings(part)
    return {"_target_": type(part) if takes_no_arguments else target, **arguments}


def _has_settings(part: Any) -> bool:
    return any(name[0] != "_" and name != "training" for name in vars(part))


def by_label(parts: Iterable[Any], lowercase: bool = False) -> dict[str, Any]:
    """Hooks, transforms or loggers, under names that a config can hold."""
    named: dict[str, Any] = {}
    for part in parts:
        label = label_of(part).removesuffix("Logger").lower() if lowercase else label_of(part)
        named[next(name for place in count(1) if (name := label + f"_{place}" * (place > 1)) not in named)] = part
    return named


def takes_trainer(target: Any, arguments: Collection[str]) -> bool:
    """Whether a hook's ``_target_`` is a plain function to call after each iteration, and not the maker of a hook."""
    names = list(inspect.signature(target).parameters) if inspect.isfunction(target) else []
    return names[:1] == ["trainer"] and "trainer" not in arguments


def label_of(thing: Any) -> str:
    """What its owner would call it."""
    while isinstance(thing, partial):
        thing = thing.func
    if isinstance(thing, list | tuple) and thing and callable(thing[0]):
        return label_of(thing[0])
    kind = thing if isinstance(thing, type) or inspect.isroutine(thing) else type(getattr(thing, "unwrapped", thing))
    return str(kind.__name__).strip("<>")


def placeholder(thing: Any) -> str:
    return f"<{label_of(thing)}>"


@contextmanager
def open_config(run: Path, changes: Config, needed: Collection[str]) -> Iterator[dict[str, Any]]:
    """A run's config as ``with_objects`` gives it, in a block in which the user's files are found."""
    saved = read_config(run)
    with in_launch_dir(saved | {key: changes[key] for key in changes.keys() & {"launch_dir"}}):
        yield with_objects(saved, changes, needed)


def with_objects(saved: Config, changes: Config, needed: Collection[str] | None = None) -> dict[str, Any]:
    """A saved config with ``changes`` by dotted key, and its objects back in the ``needed`` sections (by default, all).

    Call it where the user's code can be imported.
    """
    config: dict[str, Any] = copy_containers(dict(saved))
    for key, value in changes.items():
        set_value(config, key, value)
    if missing := {key: value_at(config, key) for key in placeholders_in(config, needed)}:
        raise InputError(_ask_for(missing))
    for key, kind in _kinds_in(config, needed).items():
        if kind in _READERS and type(value := value_at(config, key)) is _READERS[kind][0]:
            set_value(config, key, _READERS[kind][1](value))
    config.pop("objects", None)
    return config


def by_keys(settings: Config, prefix: str = "") -> dict[str, Any]:
    """A user's nested settings by dotted key. A dict whose keys could not be part of one stays whole."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if not prefix and name in _MAIN_KEYS and not _can_be_read(value) and type(value) is not dict:
            name = _MAIN_KEYS[name]
        is_section = type(value) is dict and value and all(re.fullmatch(r"[A-Za-z_][\w./-]*", f"{k}") for k in value)
        is_data = ".kwargs." in f"{prefix}{name}"  # one argument of an env
        flat |= by_keys(value, f"{prefix}{name}.") if is_section and not is_data else {f"{prefix}{name}": value}
    return flat


def given_objects(env: Any = None, network: Any = None, hooks: Iterable[Any] = ()) -> dict[str, Any]:
    """The arguments of ``rltrain.train`` and its kin, by the dotted keys that they stand for."""
    objects = {}
    for key, arguments, given in ("env.id", "env.kwargs", env), ("model._target_", "model", network):
        if given is not None:
            objects[key], keywords = unbound(given)
            objects |= {f"{arguments}.{name}": value for name, value in keywords.items()}
    return objects | {f"trainer.hooks.{name}": hook for name, hook in by_label(hooks).items()}


@contextmanager
def saying_how_to_find_code(config: Config) -> Iterator[None]:
    """A run that was copied from another machine may lack its files. ``config`` has the names that may change."""
    try:
        yield
    except InputError as error:
        if not (missing := re.search(r"There is no (?:file|module) '?(.+?)'?\.(?: |$)", str(error))):
            raise
        source = Path(missing[1]).name
        named = (key for key, value in by_dotted_key(config).items() if source in str(value))
        keys = [key for key in named if key.endswith((".id", "._target_"))]
        naming = f"name its place now with {keys[0]}=FILE.py:Name, or " if keys else ""
        raise InputError(f"{str(error).strip()} If it has moved, {naming}give its folder as launch_dir=DIR.") from None


def set_value(config: dict[str, Any], key: str, value: Any) -> None:
    """A class that is given for a part takes the place of its ``_target_``, so that the arguments stay."""
    if isinstance(value, type) and value_at(config, f"{key}._target_") is not ABSENT:
        key += "._target_"
    *sections, name = key.split(".")
    section: Any = config
    for part in sections:
        if isinstance(section, dict) and section.get(part) is None:
            section[part] = {}
        if not isinstance(section := value_at(section, part), dict | list):
            raise InputError(f"Cannot set {key}: {part} is a single value, with no keys.")
    section[int(name) if isinstance(section, list) else name] = value


def placeholders_in(saved: Config, sections: Collection[str] | None = None) -> list[str]:
    """The keys whose objects could not be saved."""
    values = {key: value_at(saved, key) for key, kind in _kinds_in(saved, sections).items() if kind == _GIVEN}
    return [key for key, value in values.items() if isinstance(value, str) and value.startswith("<")]


def _kinds_in(saved: Config, sections: Collection[str] | None) -> dict[str, str]:
    kinds = saved.get("objects") or {}
    return {key: kinds[key] for key in kinds if sections is None or key.partition(".")[0] in sections}


def _ask_for(missing: Mapping[str, str]) -> str:
    named = ", ".join(f"{key.removesuffix('._target_')}={text}" for key, text in missing.items())
    return (
        f"The run was trained with Python objects that cannot be imported, so it could not save them: {named}. "
        f"From Python, pass {as_arguments(missing)}. "
        f"To a command, add {' '.join(f'{key}=file.py:Name' for key in missing)}."
    )


def as_arguments(keys: Collection[str], override: str = "") -> str:
    """How a call from Python gives the objects at these keys, and an ``override`` of a number or null."""
    shortcuts = {
        "env.id": "env=...",
        "model._target_": "network=...",
        "trainer.hooks": "hooks=[...]",
        "dataset._target_": "dataset=...",
    }
    short = {key: text for start, text in shortcuts.items() for key in keys if f"{key}.".startswith(f"{start}.")}
    entries = [(key.removesuffix("._target_"), "...") for key in keys if key not in short]
    entries += [override.replace("=null", "=None").partition("=")[::2]] * bool(override)
    others = ", ".join(f"'{key}': {value}" for key, value in entries)
    return ", ".join([*[f"{{{others}}}"] * bool(others), *dict.fromkeys(short.values())])


def comparable(first: Config, second: Config, ignored: Collection[str] = ()) -> tuple[Config, Config]:
    """Two saved configs without what cannot be compared: the ``ignored`` keys, and placeholders."""
    configs = copy_containers(dict(first)), copy_containers(dict(second))
    for key in ("objects", *ignored, *placeholders_in(first), *placeholders_in(second)):
        for config in configs:
            parent, _, name = key.rpartition(".")
            section = value_at(config, parent) if parent else config
            if isinstance(section, dict):
                section.pop(name, None)
            elif value_at(section, name) is not ABSENT:
                section[int(name)] = None
    return configs
