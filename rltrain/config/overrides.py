"""Reads ``key=value`` arguments, forgivingly where the meaning is certain, and applies them to plain settings."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rltrain.config.source import CONFIG_FOLDER, GROUPS, SET_GROUPS, checked_choice, options_in
from rltrain.core.errors import InputError, suggest
from rltrain.core.limits import Limit, bracket_depth
from rltrain.core.tree import ABSENT, KeyPath, by_dotted_key, value_at
from rltrain.core.yaml_file import read_settings
from rltrain.runs.resuming import WHAT_MAY_CHANGE

_NONE = ("none", None)
PARSER = OverridesParser.create()
_NAMED_ENTRIES = ("trainer.hooks", *SET_GROUPS)
# The keys in these are the user's to name.
_OPEN_SECTIONS = (
    "agents.groups.",
    "dataset.",
    "env.kwargs.",
    "env.log_info.",
    "env.tasks.",
    "env.wrappers.",
    "loss.encoders.",
    "loss.lr_scales.",
    "loss.schedules",
    "recorder.env.",
    "trainer.hooks.",
    "trainer.sampler.",
    "transforms.",
)


def parse_override(text: str) -> Override:
    """As Hydra does, but a path or a name may hold any character without quotes."""
    shown = text if len(text) < 80 else f"{text[:60]}..."
    Limit.OVERRIDE.check(f"'{shown}'", len(text))
    key, equals, value = text.partition("=")
    Limit.LEVELS.check(f"'{shown}'", key.count(".") + bracket_depth(value))
    if not key.strip("+~") or not (equals or key.startswith("~")):
        raise InputError(f"'{shown}' is not key=value. Leave no space around = or after a comma.")
    spellings = [text]
    if not re.search(r"[\[\]{}\"]|^'|\(.*,|^,|,,|,$", value):
        spellings.append(f"{key}={','.join(map(_quoted, value.split(',')))}")
    for spelling in spellings:
        try:
            return PARSER.parse_override(spelling)
        except HydraException:
            continue
    raise InputError(f"Cannot read '{shown}'. Write key=value, key=[a,b] or key={{a:1}}, and quote unusual text.")


def _quoted(text: str) -> str:
    return QuotedString(str(Path(text).expanduser()) if text.startswith("~/") else text, Quote.single).with_quotes()


def read_overrides(texts: Sequence[str], on_repeat: Callable[[str], None] | None = None) -> list[Override]:
    """Of two overrides of one key, the later wins."""
    latest: dict[str, Override] = {}
    for override in map(parse_override, texts):
        key = override.get_key_element()
        key = key if adds_to_set(override) else key.lstrip("+")
        if (earlier := latest.pop(key, None)) and on_repeat:
            on_repeat(f"{earlier.input_line} has no effect, because {override.input_line} follows it.")
        latest[key] = override
    return list(latest.values())


def adds_to_set(override: Override) -> bool:
    """``+logger=wandb`` keeps the loggers that are chosen already."""
    names_options = not (override.is_sweep_override() or override.package or holds_settings(override))
    return override.is_add() and override.key_or_group in SET_GROUPS and names_options and override.value() not in _NONE


def holds_settings(override: Override) -> bool:
    """Whether the value is a mapping or a list of them, which cannot be the name of an option."""
    value = override.value()
    return any(isinstance(part, dict) for part in (value if isinstance(value, list) else [value]))


def choice_for_hydra(override: Override) -> str:
    """The choice of a group's option, with a ``+`` exactly where Hydra wants one."""
    group = override.key_or_group
    if group not in (*GROUPS, "experiment") or override.package or override.is_delete() or override.is_sweep_override():
        return str(override.input_line)
    return spell_choice(group, override.value())


def spell_choice(group: str, given: Any) -> str:
    option = checked_choice(group, given)
    value = _quoted(option) if isinstance(option, str) else f"[{','.join(map(_quoted, option))}]"
    return f"{'+' * (group == 'experiment')}{group}={value}"


class UnknownKeyError(Exception):
    """Its argument is the key."""


def apply_override(settings: dict[str, Any], override: Override, add_any: bool) -> None:
    """A new key needs a ``+`` only where it could be a slip of the finger that nothing else would notice."""
    path = tuple(override.key_or_group.split("."))
    if override.is_delete():
        parent = _container(settings, path[:-1])
        if isinstance(parent, dict) and path[-1] not in parent and not add_any:
            raise UnknownKeyError(".".join(path))
        if isinstance(parent, list) or path[-1] in parent:
            del parent[_slot(parent, path)]
    else:
        _set(settings, path, override.value(), add_any or override.is_add() or override.is_force_add())


def _set(settings: dict[str, Any], path: KeyPath, value: Any, may_add: bool) -> None:
    key, old = ".".join(map(str, path)), value_at(settings, path)
    if isinstance(value, dict) and value and isinstance(old, dict):
        for name, part in value.items():
            _set(settings, (*path, name), part, may_add)
        return
    if old is ABSENT:
        switches_off = value is None and key.rpartition(".")[0] in _NAMED_ENTRIES
        if switches_off or not (may_add or key.startswith(_OPEN_SECTIONS) or _is_users_own(settings, path)):
            raise UnknownKeyError(key)
    parent = _container(settings, path[:-1])
    parent[_slot(parent, path)] = value


def _is_users_own(settings: dict[str, Any], path: KeyPath) -> bool:
    """Whether the key is an argument of the user's own class, whose signature will check it."""
    target = value_at(settings, (*path[:-1], "_target_"))
    return isinstance(target, str) and not target.startswith("rltrain.")


def _container(tree: Any, path: KeyPath) -> Any:
    """The mapping or list at ``path``, made if it is absent or null."""
    for depth in range(1, len(path) + 1):
        slot = _slot(tree, path[:depth])
        if isinstance(tree, dict) and tree.get(slot) is None:
            tree[slot] = {}
        if not isinstance(tree := tree[slot], dict | list):
            raise InputError(f"{'.'.join(path[:depth])} is a single value, so it has no keys to set.")
    return tree


def _slot(container: dict[str, Any] | list[Any], path: KeyPath) -> Any:
    if isinstance(container, dict):
        return path[-1]
    if not path[-1].isdecimal() or int(path[-1]) >= len(container):
        key = ".".join(path[:-1])
        raise InputError(f"{key} is a list of {len(container)}, with no place '{path[-1]}'. Give it whole: {key}=[...]")
    return int(path[-1])


def apply_overrides(saved: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """The saved config with the overrides in it. It is never composed again, since the YAML files may have changed."""
    config = copy.deepcopy(dict(saved))
    for override in sorted(map(_parse, overrides), key=lambda one: one.key_or_group != "logger"):  # before its keys
        key, value = override.key_or_group, override.value()
        if key == "logger":
            kept = [*config[key]] if adds_to_set(override) else []
            names = kept + [str(name) for name in (value if isinstance(value, list) else [value])]
            config[key] = _choose_loggers(names, saved[key])
        elif key == "launch_dir":
            if not Path(str(value)).is_dir():
                raise InputError(f"launch_dir={value} is not a folder. Give the one that holds the run's own files.")
            config[key] = str(Path(str(value)).resolve())
        elif key == "experiment" or isinstance(saved.get(key), Mapping) or key == "replay_buffer":
            raise InputError(f"{key} cannot be chosen again. {WHAT_MAY_CHANGE}")
        elif key.startswith(("recorder.env.", "trainer.hooks.")):
            _set(config, tuple(key.split(".")), value, may_add=True)
        else:
            *sections, name = key.split(".")
            section = config
            for part in sections:
                if not isinstance(section.get(part), dict):
                    raise InputError(f"The run has no setting '{key}'. {suggest(key, by_dotted_key(config))}")
                section = section[part]
            section[name] = value
    return config


def as_changes(overrides: Sequence[str]) -> dict[str, Any]:
    """Their values by dotted key."""
    return {override.key_or_group: override.value() for override in map(_parse, overrides)}


def _parse(text: str) -> Override:
    override = parse_override(text)
    if override.is_sweep_override() or override.is_delete():
        raise InputError(f"'{text}' must give one value. Write a list as [a,b].")
    return override


def _choose_loggers(names: Sequence[str], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A logger that the run had already keeps its settings."""
    files = options_in(CONFIG_FOLDER / "logger")
    chosen: dict[str, Any] = {}
    for name in names:
        if name not in files and name not in saved:
            raise InputError(f"There is no logger '{name}'. {suggest(name, files)}")
        chosen |= {name: dict(saved[name])} if name in saved else read_settings(files[name])
    return chosen
